#include <string.h>

#include "core/sizes.h"
#include "tensor/kernels/kernels.h"

/* Moves each element as one chunk, or as two that overlap. With constant arguments, each memcpy
 * is a load and a store. */
LK_ALWAYS_INLINE void gather(const lk_plane *plane, size_t width, size_t chunk) {
    const lk_plane p = *plane;
    for (size_t row = 0; row < p.rows; row++) {
        const char *src = p.src + lk_steps(row, p.src_row);
        char *dst = p.dst + lk_steps(row, p.dst_row);
        for (size_t col = 0; col < p.cols; col++) {
            const char *from = src + lk_steps(col, p.src_col);
            char *to = dst + col * width;
            memcpy(to, from, chunk);
            if (chunk != width) {
                memcpy(to + width - chunk, from + width - chunk, chunk);
            }
        }
    }
}

void lk_gather(const lk_plane *plane) {
    const size_t width = plane->width;
    if (width == 1) {
        gather(plane, 1, 1);
    } else if (width == 2) {
        gather(plane, 2, 2);
    } else if (width == 3) {
        gather(plane, 3, 2);
    } else if (width == 4) {
        gather(plane, 4, 4);
    } else if (width < 8) {
        gather(plane, width, 4);
    } else if (width == 8) {
        gather(plane, 8, 8);
    } else if (width < 16) {
        gather(plane, width, 8);
    } else if (width <= 32) {
        gather(plane, width, 16);
    } else if (width <= 64) {
        gather(plane, width, 32);
    } else {
        gather(plane, width, width);
    }
}
