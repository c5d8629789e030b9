#include "tensor/view.h"

#include "core/sizes.h"

static bool count_items(lk_view *view, size_t rank, const ptrdiff_t *shape, lk_status *status) {
    bool empty = view->item_size == 0;
    bool fits = true;
    view->count = 1;
    for (size_t axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0) {
            return LK_FAIL(status, LK_INVALID, "axis %zu has a negative extent", axis);
        }
        empty = empty || shape[axis] == 0;
        fits = fits && lk_checked_multiply(view->count, (size_t)shape[axis], &view->count);
    }
    if (empty) {
        view->count = 0;
        return true;
    }
    size_t bytes;
    return (fits && lk_checked_multiply(view->count, view->item_size, &bytes)) ||
           LK_FAIL(status, LK_OVERFLOW, "the tensor's size in bytes overflows");
}

static void append_axis(lk_view *view, lk_axis axis) {
    lk_axis *outer = view->rank ? &view->axes[view->rank - 1] : NULL;
    if (outer && outer->stride == lk_steps(axis.extent, axis.stride)) {
        outer->extent *= axis.extent;
        outer->stride = axis.stride;
    } else {
        view->axes[view->rank++] = axis;
    }
}

bool lk_view_init(lk_view *view, const void *data, size_t item_size, size_t rank,
                  const ptrdiff_t *shape, const ptrdiff_t *strides, lk_status *status) {
    if (rank > LK_MAX_RANK) {
        return LK_FAIL(status, LK_INVALID, "rank %zu is above the limit of %d", rank, LK_MAX_RANK);
    }
    view->data = data;
    view->end = data;
    view->item_size = item_size;
    view->rank = 0;
    if (!count_items(view, rank, shape, status)) {
        return false;
    }
    if (view->count == 0) {
        return true;
    }
    /* `reach` allows one step past each axis, which is as far as any loop over it goes. */
    size_t reach = item_size;
    size_t ahead = item_size;
    for (size_t index = 0; index < rank; index++) {
        lk_axis axis = {.extent = (size_t)shape[index], .stride = strides[index]};
        if (axis.extent == 1) {
            continue;
        }
        size_t length;
        if (!lk_checked_multiply(axis.extent, lk_magnitude(axis.stride), &length) ||
            !lk_checked_add(reach, length, &reach)) {
            return LK_FAIL(status, LK_OVERFLOW, "the stride of axis %zu overflows", index);
        }
        ahead += axis.stride > 0 ? length - (size_t)axis.stride : 0;
        append_axis(view, axis);
    }
    view->end += ahead;
    return true;
}

size_t lk_view_next_run(const lk_view *view, size_t first, size_t limit) {
    if (view->count - first <= limit) {
        return view->count - first;
    }
    size_t slab = 1;
    for (size_t axis = view->rank; axis > 0 && view->axes[axis - 1].extent <= limit / slab;
         axis--) {
        slab *= view->axes[axis - 1].extent;
    }
    /* Ends the run on a multiple of this many slabs if it can, since that fills the kernels'
     * tiles. */
    enum { GROUP = 64 };
    if (slab <= limit / GROUP) {
        slab *= GROUP;
    }
    return limit - (first + limit) % slab;
}
