/* The transpose of a block whose source columns lie far apart.
 *
 * Read a lane at a time, such columns miss the prefetcher, and at a power-of-two stride they evict
 * each other. So the work is cut in two, and each half keeps only four distant runs going. The
 * first reads four columns at a time and interleaves them into the stage, which makes elements four
 * times as wide. The second transposes those, and finds all its input at fixed offsets. */
#include "tensor/kernels/transpose.h"

#if defined(LK_BUILDS_AVX2) || defined(LK_BUILDS_NEON)

#include "tensor/kernels/tile.h"

enum { GROUP = 4, COLUMNS_AHEAD = 8, ROWS_AHEAD = 4 };

#define VECTOR sizeof(lk_vector)

LK_VECTOR_INLINE void stage_group(const char *src, ptrdiff_t src_col, size_t run, size_t width,
                                  char *stage) {
    const size_t ahead = COLUMNS_AHEAD * (size_t)src_col;
    for (size_t at = 0; at < run; at = lk_next_tile(at, VECTOR, run)) {
        lk_vector columns[GROUP];
        LK_UNROLL
        for (size_t index = 0; index < GROUP; index++) {
            columns[index] = lk_load(src + lk_steps(index, src_col) + at);
        }
        if (at % LK_CACHE_LINE == 0) {
            LK_UNROLL
            for (size_t index = 0; index < GROUP; index++) {
                LK_PREFETCH(src + lk_steps(index, src_col) + at, ahead);
            }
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
                                ptrdiff_t dst_row) {
    const size_t rows = LK_LANE / (GROUP * width);
    const size_t ahead = ROWS_AHEAD * (size_t)dst_row;
    for (size_t at = 0; at < run; at += LK_CACHE_LINE) {
        LK_UNROLL
        for (size_t index = 0; index < rows; index++) {
            LK_PREFETCH(dst + lk_steps(index, dst_row) + at, ahead);
        }
    }
    for (size_t at = 0; at < run; at = lk_next_tile(at, VECTOR, run)) {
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

LK_VECTOR_INLINE void transpose_staged(const lk_plane *block, char *stage, size_t width) {
    const lk_plane p = *block;
    const size_t tile = VECTOR / width;
    char *next_group = stage;
    for (size_t col = 0; col < p.cols; col = lk_next_tile(col, tile, p.cols)) {
        LK_NO_UNROLL
        for (size_t first = col; first < col + tile; first += GROUP) {
            stage_group(p.src + lk_steps(first, p.src_col), p.src_col, p.rows * width, width,
                        next_group);
            next_group += LK_STAGE_STRIDE;
        }
    }
    for (size_t row = 0; row < p.rows; row = lk_next_tile(row, tile, p.rows)) {
        LK_NO_UNROLL
        for (size_t part = 0; part < GROUP * LK_LANES; part++) {
            const char *lane = stage + part % GROUP * VECTOR + part / GROUP * LK_LANE;
            const size_t first = row + part * (LK_LANE / (GROUP * width));
            emit_rows(lane, width, p.cols * width, p.dst + lk_steps(first, p.dst_row), p.dst_row);
        }
        stage += GROUP * VECTOR;
    }
}

LK_VECTOR_CODE void lk_transpose_staged_1(const lk_plane *block, char *stage) {
    transpose_staged(block, stage, 1);
}

LK_VECTOR_CODE void lk_transpose_staged_2(const lk_plane *block, char *stage) {
    transpose_staged(block, stage, 2);
}

LK_VECTOR_CODE void lk_transpose_staged_4(const lk_plane *block, char *stage) {
    transpose_staged(block, stage, 4);
}

#endif
