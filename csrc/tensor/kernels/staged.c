/* The transpose of a block whose distant source columns share a few of the cache's sets.
 *
 * Read a lane at a time, such columns, as at a power-of-two stride, would evict each other. So the
 * work is cut in two, and each half keeps only four distant runs going. The first reads four
 * columns at a time and interleaves them into the stage, which makes elements four times as wide.
 * The second transposes those, and finds all its input at fixed offsets. Each half prefetches for
 * the other, so that memory is never idle. */
#include "tensor/kernels/transpose.h"

#if defined(LK_BUILDS_AVX2) || defined(LK_BUILDS_NEON)

#include "tensor/kernels/tile.h"

enum { GROUP = 4 };

#define VECTOR sizeof(lk_vector)

/* Runs of memory that are being prefetched, a few side by side. */
typedef struct {
    const char *base;
    size_t start; /* of the first run left, from base */
    size_t stride;
    size_t length;
    size_t count; /* of runs left */
    size_t at;
} prefetcher;

LK_ALWAYS_INLINE void prefetch_lines(prefetcher *runs, size_t lines) {
    if (runs->count == 0) {
        return;
    }
    lk_prefetch_across(runs->base, runs->start + runs->at, (ptrdiff_t)runs->stride, lines);
    runs->at += LK_CACHE_LINE;
    if (runs->at >= runs->length) {
        runs->at = 0;
        runs->start += lines * runs->stride;
        runs->count -= lk_min(lines, runs->count);
    }
}

LK_VECTOR_INLINE void stage_group(const char *src, ptrdiff_t src_col, size_t run, size_t width,
                                  char *stage, prefetcher *output) {
    LK_UNROLL
    for (size_t at = 0; at < run; at += VECTOR) {
        lk_vector columns[GROUP];
        LK_UNROLL
        for (size_t index = 0; index < GROUP; index++) {
            columns[index] = lk_load(src + lk_steps(index, src_col) + at);
        }
        if (at % LK_CACHE_LINE == 0) {
            prefetch_lines(output, GROUP);
        }
        lk_zip_all(columns, GROUP, width);
        LK_UNROLL
        for (size_t index = 0; index < GROUP; index++) {
            lk_store(stage, columns[index]);
            stage += VECTOR;
        }
    }
}

/* Writes a vector of each row that one lane of the staged groups holds: of four, two or one. */
LK_VECTOR_INLINE const char *emit_tile(const char *stage, size_t width, char *dst,
                                       ptrdiff_t dst_row) {
    const size_t rows = LK_LANE / (GROUP * width);
    lk_vector square[GROUP];
    LK_UNROLL
    for (size_t index = 0; index < rows; index++) {
        square[index] =
            lk_load_lanes(stage + index * LK_STAGE_STRIDE, (ptrdiff_t)(rows * LK_STAGE_STRIDE));
    }
    lk_zip_all(square, rows, GROUP * width);
    LK_UNROLL
    for (size_t index = 0; index < rows; index++) {
        lk_store(dst + lk_steps(index, dst_row), square[index]);
    }
    return stage + rows * LK_LANES * LK_STAGE_STRIDE;
}

LK_VECTOR_INLINE void emit_rows(const char *stage, size_t width, size_t run, char *dst,
                                ptrdiff_t dst_row, prefetcher *next_source) {
    size_t at = 0;
    for (; at + LK_CACHE_LINE <= run; at += LK_CACHE_LINE) {
        prefetch_lines(next_source, LK_LANE / (GROUP * width));
        LK_UNROLL
        for (size_t part = 0; part < LK_CACHE_LINE; part += VECTOR) {
            stage = emit_tile(stage, width, dst + at + part, dst_row);
        }
    }
    for (; at < run; at += VECTOR) {
        stage = emit_tile(stage, width, dst + lk_min(at, run - VECTOR), dst_row);
    }
}

/* Copies the first `run` bytes of each column, which are whole vectors. */
LK_VECTOR_INLINE void transpose_slice(const lk_plane p, size_t run, size_t width, char *stage,
                                      prefetcher *output, prefetcher *next_source) {
    const size_t tile = VECTOR / width;
    char *next_group = stage;
    for (size_t col = 0; col < p.cols; col = lk_next_tile(col, tile, p.cols)) {
        LK_NO_UNROLL
        for (size_t first = col; first < col + tile; first += GROUP) {
            stage_group(p.src + lk_steps(first, p.src_col), p.src_col, run, width, next_group,
                        output);
            next_group += LK_STAGE_STRIDE;
        }
    }
    for (size_t row = 0; row < run / width; row += tile) {
        LK_NO_UNROLL
        for (size_t part = 0; part < GROUP * LK_LANES; part++) {
            const char *lane = stage + part % GROUP * VECTOR + part / GROUP * LK_LANE;
            const size_t first = row + part * (LK_LANE / (GROUP * width));
            emit_rows(lane, width, p.cols * width, p.dst + lk_steps(first, p.dst_row), p.dst_row,
                      next_source);
        }
        stage += GROUP * VECTOR;
    }
}

LK_VECTOR_INLINE void slices(const lk_plane p, char *stage, lk_next_block next, size_t width,
                             size_t run) {
    const size_t rows = run / width;
    prefetcher next_source = {p.src, next.src, (size_t)p.src_col, p.rows * width, p.cols, 0};
    for (size_t row = 0; row < p.rows; row = lk_next_tile(row, rows, p.rows)) {
        const size_t ahead = row + rows < p.rows ? (row + rows) * (size_t)p.dst_row : next.dst;
        /* A line that a row shares with the block on its left is in the cache already. */
        prefetcher output = {
            p.dst, ahead + LK_CACHE_LINE - 1, (size_t)p.dst_row, p.cols * width, rows, 0};
        lk_plane slice = p;
        slice.src += row * width;
        slice.dst += lk_steps(row, p.dst_row);
        transpose_slice(slice, run, width, stage, &output, &next_source);
    }
}

LK_VECTOR_INLINE void transpose_staged(const lk_plane *block, char *stage, lk_next_block next,
                                       size_t width) {
    if (block->rows * width >= LK_STAGED_RUN) {
        slices(*block, stage, next, width, LK_STAGED_RUN);
    } else {
        slices(*block, stage, next, width, LK_TILE_BYTES);
    }
}

LK_VECTOR_CODE void lk_transpose_staged_1(const lk_plane *block, char *stage, lk_next_block next) {
    transpose_staged(block, stage, next, 1);
}

LK_VECTOR_CODE void lk_transpose_staged_2(const lk_plane *block, char *stage, lk_next_block next) {
    transpose_staged(block, stage, next, 2);
}

LK_VECTOR_CODE void lk_transpose_staged_4(const lk_plane *block, char *stage, lk_next_block next) {
    transpose_staged(block, stage, next, 4);
}

#endif
