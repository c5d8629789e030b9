/* A box is a rectangular part of a copy, and the work of one thread. */
#ifndef LK_TENSOR_BOX_H
#define LK_TENSOR_BOX_H

#include "core/sizes.h"
#include "tensor/copy.h"

/* The output is contiguous along the last axis. The rank is 1 or more, and no extent is 0. */
typedef struct {
    const char *src;
    const char *src_end;
    char *dst;
    size_t item_size;
    size_t
        whole_bytes; /* before it was cut into slices: whether it can be in cache hangs on this */
    size_t rank;
    lk_copy_axis axes[LK_MAX_RANK];
} lk_box;

/* Copies the box, and casts its items if asked. It fails only when memory runs out. */
bool lk_box_copy(const lk_box *box, const lk_kernels *kernels, const lk_cast *cast,
                 lk_status *status);

#endif
