/* The transpose of a block whose distant source columns spread over the cache's sets.
 *
 * A line of each column then stays in the cache until its last strip, so no stage is needed. Each
 * strip prefetches the output of the next one, and as much of the next block's source as it reads
 * itself, in whole runs. */
#include "tensor/kernels/transpose.h"

#if defined(LK_BUILDS_AVX2) || defined(LK_BUILDS_NEON)

#include "tensor/kernels/tile.h"

LK_VECTOR_INLINE void transpose_direct(const lk_plane *block, lk_next_block next, size_t width) {
    const lk_plane p = *block;
    const size_t side = LK_LANE / width;
    const size_t line = LK_CACHE_LINE / width;
    size_t columns_ahead = next.src;
    size_t fetched = 0; /* bytes of each of those columns */
    for (size_t row = 0; row < p.rows; row = lk_next_tile(row, side, p.rows)) {
        const char *src = p.src + row * width;
        char *dst = p.dst + lk_steps(row, p.dst_row);
        size_t src_ahead = columns_ahead + fetched;
        size_t dst_ahead = row + side < p.rows ? (row + side) * (size_t)p.dst_row : next.dst;
        /* A run that starts inside a line ends in one more. */
        if (fetched == 0) {
            lk_prefetch_across(p.src, src_ahead, p.src_col, side);
        }
        fetched += p.cols * width;
        if (fetched >= p.rows * width) {
            fetched = 0;
            columns_ahead += side * (size_t)p.src_col;
        }
        for (size_t col = 0; col < p.cols; col = lk_next_tile(col, line, p.cols)) {
            src_ahead += LK_CACHE_LINE;
            dst_ahead += LK_CACHE_LINE;
            lk_prefetch_across(p.src, src_ahead - 1, p.src_col, side);
            lk_wide_line(src + lk_steps(col, p.src_col), p.src_col, dst + col * width, p.dst_row,
                         width, side);
            /* Single bytes wait for the shuffles, and not for the output. */
            if (width > 1) {
                lk_prefetch_across(p.dst, dst_ahead - 1, p.dst_row, side);
            }
        }
    }
}

LK_VECTOR_CODE void lk_transpose_direct_1(const lk_plane *block, lk_next_block next) {
    transpose_direct(block, next, 1);
}

LK_VECTOR_CODE void lk_transpose_direct_2(const lk_plane *block, lk_next_block next) {
    transpose_direct(block, next, 2);
}

LK_VECTOR_CODE void lk_transpose_direct_4(const lk_plane *block, lk_next_block next) {
    transpose_direct(block, next, 4);
}

#endif
