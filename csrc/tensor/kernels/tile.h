/* The steps that the vector transposes share. */
#ifndef LK_TENSOR_KERNELS_TILE_H
#define LK_TENSOR_KERNELS_TILE_H

#include "core/sizes.h"
#include "tensor/kernels/vector.h"

/* The most elements that a lane holds. */
#define LK_MAX_SIDE LK_LANE

/* The start of the tile after the one at `at`, or `extent` when none is left. A ragged edge gets a
 * last tile that overlaps the one before it, so `extent` must hold one tile at least. */
LK_ALWAYS_INLINE size_t lk_next_tile(size_t at, size_t tile, size_t extent) {
    if (LK_LIKELY(at + tile < extent - tile)) {
        return at + tile;
    }
    return at == extent - tile ? extent : extent - tile;
}

/* Interleaves the elements of `count` vectors, lane by lane. If a lane holds `count` elements, this
 * is a transpose. The compiler drops the steps that feed no vector that is used. */
LK_VECTOR_INLINE void lk_zip_all(lk_vector *vectors, size_t count, size_t width) {
    LK_UNROLL
    for (size_t round = 1; round < count; round *= 2) {
        lk_vector zipped[LK_MAX_SIDE];
        LK_UNROLL
        for (size_t index = 0; index < count; index++) {
            zipped[index] =
                lk_zip(vectors[index / 2], vectors[(index + count) / 2], width, index % 2);
        }
        LK_UNROLL
        for (size_t index = 0; index < count; index++) {
            vectors[index] = zipped[index];
        }
    }
}

/* Copies the first `rows` rows of a tile whose squares lie side by side. It reads a whole lane of
 * each column. */
LK_VECTOR_INLINE void lk_wide_tile(const char *src, ptrdiff_t src_col, char *dst, ptrdiff_t dst_row,
                                   size_t width, size_t rows) {
    const size_t side = LK_LANE / width;
    lk_vector square[LK_MAX_SIDE];
    LK_UNROLL
    for (size_t index = 0; index < side; index++) {
        square[index] = lk_load_lanes(src + lk_steps(index, src_col), lk_steps(side, src_col));
    }
    lk_zip_all(square, side, width);
    LK_UNROLL
    for (size_t index = 0; index < rows; index++) {
        lk_store(dst + lk_steps(index, dst_row), square[index]);
    }
}

/* The same for as many tiles as fill a cache line of each row. */
LK_VECTOR_INLINE void lk_wide_line(const char *src, ptrdiff_t src_col, char *dst, ptrdiff_t dst_row,
                                   size_t width, size_t rows) {
    LK_UNROLL
    for (size_t at = 0; at < LK_CACHE_LINE; at += sizeof(lk_vector)) {
        lk_wide_tile(src + lk_steps(at / width, src_col), src_col, dst + at, dst_row, width, rows);
    }
}

/* Prefetches one line of each of `count` runs. */
LK_ALWAYS_INLINE void lk_prefetch_across(const char *base, size_t offset, ptrdiff_t stride,
                                         size_t count) {
    LK_UNROLL
    for (size_t index = 0; index < count; index++) {
        LK_PREFETCH(base, offset + index * (size_t)stride);
    }
}

#endif
