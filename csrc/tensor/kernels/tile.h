/* The two steps that all vector transposes share. */
#ifndef LK_TENSOR_KERNELS_TILE_H
#define LK_TENSOR_KERNELS_TILE_H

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

#endif
