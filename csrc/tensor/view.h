/* A strided tensor in memory, in the form with the fewest axes. Its items are read in C order. */
#ifndef LK_TENSOR_VIEW_H
#define LK_TENSOR_VIEW_H

#include <stddef.h>

#include "core/status.h"

#define LK_MAX_RANK 64

typedef struct {
    size_t extent;
    ptrdiff_t stride; /* in bytes; zero and negative strides are fine */
} lk_axis;

typedef struct {
    const char *data; /* the first item */
    const char *end;  /* one past the highest byte of any item: kernels may read up to here */
    size_t item_size;
    size_t count; /* of items; count * item_size fits a ptrdiff_t */
    size_t rank;  /* 0 for one item or none; otherwise every extent is above 1 */
    lk_axis axes[LK_MAX_RANK];
} lk_view;

/* Drops unit axes and merges neighbours that step as one, so that few kernels serve all shapes. */
bool lk_view_init(lk_view *view, const void *data, size_t item_size, size_t rank,
                  const ptrdiff_t *shape, const ptrdiff_t *strides, lk_status *status);

static inline size_t lk_view_bytes(const lk_view *view) { return view->count * view->item_size; }

static inline bool lk_view_is_contiguous(const lk_view *view) {
    return view->rank == 0 ||
           (view->rank == 1 && view->axes[0].stride == (ptrdiff_t)view->item_size);
}

/* How many items, `limit` at most, to read next from item `first` on. The run ends on the edge of
 * the largest slab that fits, since a ragged edge is read one item at a time. */
size_t lk_view_next_run(const lk_view *view, size_t first, size_t limit);

#endif
