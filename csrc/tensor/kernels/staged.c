/* The transpose of a block whose source columns lie far apart.
 *
 * Read a lane at a time, such columns miss the prefetcher, and at a power-of-two stride they evict
 * each other. So the work is cut in two, and each half keeps only four distant runs going. The
 * first reads four columns at a time and interleaves them into the stage, which makes elements four
 * times as wide. The second transposes those, and finds all its input at fixed offsets. Each half
 * prefetches for the other, so that memory is never idle. */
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
    LK_UNROLL
    for (size_t index = 0; index < lines; index++) {
        LK_PREFETCH(runs->base, runs->start + index * runs->stride + runs->at);
    }
    runs->at += LK_CACHE_LINE;
    if (runs->at >= runs->length) {
        runs->at = 0;
        runs->start += lines * runs->stride;
        runs->count -= lk_min(lines, runs->count);
    }
}

LK_VECTOR_INLINE void stage_group(const char *src, ptrdiff_t src_col, size_t run, size_t width,
                                  char *stage, prefetcher *output) {
    for (size_t at = 0; at < run; at = lk_next_tile(at, VECTOR, run)) {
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

/* Writes the rows that one lane of every staged group holds: four, two or one of them. */
LK_VECTOR_INLINE void emit_rows(const char *stage, size_t width, size_t run, char *dst,
                                ptrdiff_t dst_row, prefetcher *next_source) {
    const size_t rows = LK_LANE / (GROUP * width);
    for (size_t at = 0; at < run; at = lk_next_tile(at, VECTOR, run)) {
        if (at % LK_CACHE_LINE == 0) {
            prefetch_lines(next_source, rows);
        }
        lk_vector square[GROUP];
        LK_UNROLL
        for (size_t index = 0; index < rows; index++) {
            square[index] =
                lk_load_lanes(stage + index * LK_STAGE_STRIDE, (ptrdiff_t)(rows * LK_STAGE_STRIDE));
        }
        stage += rows * LK_LANES * LK_STAGE_STRIDE;
        lk_zip_all(square, rows, GROUP * width);
        LK_UNROLL
        for (size_t index = 0; index < rows; index++) {
            lk_store(dst + lk_steps(index, dst_row) + at, square[index]);
        }
    }
}

LK_VECTOR_INLINE void transpose_staged(const lk_plane *block, char *stage, size_t next,
                                       size_t width) {
    const lk_plane p = *block;
    const size_t tile = VECTOR / width;
    prefetcher output = {p.dst, 0, (size_t)p.dst_row, p.cols * width, p.rows, 0};
    prefetcher next_source = {p.src, next, (size_t)p.src_col, p.rows * width, p.cols, 0};
    char *next_group = stage;
    for (size_t col = 0; col < p.cols; col = lk_next_tile(col, tile, p.cols)) {
        LK_NO_UNROLL
        for (size_t first = col; first < col + tile; first += GROUP) {
            stage_group(p.src + lk_steps(first, p.src_col), p.src_col, p.rows * width, width,
                        next_group, &output);
            next_group += LK_STAGE_STRIDE;
        }
    }
    for (size_t row = 0; row < p.rows; row = lk_next_tile(row, tile, p.rows)) {
        LK_NO_UNROLL
        for (size_t part = 0; part < GROUP * LK_LANES; part++) {
            const char *lane = stage + part % GROUP * VECTOR + part / GROUP * LK_LANE;
            const size_t first = row + part * (LK_LANE / (GROUP * width));
            emit_rows(lane, width, p.cols * width, p.dst + lk_steps(first, p.dst_row), p.dst_row,
                      &next_source);
        }
        stage += GROUP * VECTOR;
    }
}

LK_VECTOR_CODE void lk_transpose_staged_1(const lk_plane *block, char *stage, size_t next) {
    transpose_staged(block, stage, next, 1);
}

LK_VECTOR_CODE void lk_transpose_staged_2(const lk_plane *block, char *stage, size_t next) {
    transpose_staged(block, stage, next, 2);
}

LK_VECTOR_CODE void lk_transpose_staged_4(const lk_plane *block, char *stage, size_t next) {
    transpose_staged(block, stage, next, 4);
}

#endif
