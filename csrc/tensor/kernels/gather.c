#include <string.h>

#include "core/sizes.h"
#include "tensor/kernels/kernels.h"

/* Moves each element as one chunk, or as two that overlap. With constant arguments, each memcpy
 * is a load and a store. */
LK_ALWAYS_INLINE void move_line(const char *src, char *dst, const lk_copy_axis line, size_t width,
                                size_t chunk) {
    for (size_t index = 0; index < line.extent; index++) {
        const char *from = src + lk_steps(index, line.src);
        char *to = dst + lk_steps(index, line.dst);
        memcpy(to, from, chunk);
        if (chunk != width) {
            memcpy(to + width - chunk, from + width - chunk, chunk);
        }
    }
}

LK_ALWAYS_INLINE void gather(const lk_plane *plane, const lk_copy_axis *batch, size_t width,
                             size_t chunk) {
    enum { SHORT_LINE = 8 };
    const lk_plane p = *plane;
    const lk_copy_axis planes = *batch;
    const lk_copy_axis rows = {p.rows, p.src_row, p.dst_row};
    const lk_copy_axis cols = {p.cols, p.src_col, (ptrdiff_t)width};
    /* Puts the longer axis innermost, since a short inner loop spends its time starting and
     * ending. */
    const bool by_column = p.cols < SHORT_LINE && p.cols < p.rows && width < SHORT_LINE;
    const lk_copy_axis outer = by_column ? cols : rows;
    for (size_t step = 0; step < planes.extent; step++) {
        for (size_t line = 0; line < outer.extent; line++) {
            const char *src = p.src + lk_steps(step, planes.src) + lk_steps(line, outer.src);
            char *dst = p.dst + lk_steps(step, planes.dst) + lk_steps(line, outer.dst);
            move_line(src, dst, by_column ? rows : cols, width, chunk);
        }
    }
}

void lk_gather(const lk_plane *plane, const lk_copy_axis *batch) {
    const size_t width = plane->width;
    if (width == 1) {
        gather(plane, batch, 1, 1);
    } else if (width == 2) {
        gather(plane, batch, 2, 2);
    } else if (width == 3) {
        gather(plane, batch, 3, 2);
    } else if (width == 4) {
        gather(plane, batch, 4, 4);
    } else if (width < 8) {
        gather(plane, batch, width, 4);
    } else if (width == 8) {
        gather(plane, batch, 8, 8);
    } else if (width < 16) {
        gather(plane, batch, width, 8);
    } else if (width <= 32) {
        gather(plane, batch, width, 16);
    } else if (width <= 64) {
        gather(plane, batch, width, 32);
    } else {
        gather(plane, batch, width, width);
    }
}
