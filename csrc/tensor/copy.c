/* Cuts a run of items into boxes, and each large box into one part for each thread. */
#include "tensor/copy.h"

#include "core/thread.h"
#include "tensor/box.h"

/* The least work for one thread. Below it, starting a thread costs more than it saves. */
#define BYTES_PER_THREAD LK_MIB

typedef struct {
    const lk_box *box;
    const lk_kernels *kernels;
    const lk_cast *cast;
    size_t axis;
    size_t parts;
    lk_status statuses[LK_MAX_THREADS];
} shared_box;

/* Picks the axis along which threads share a box: the outermost that leaves each whole tiles and
 * cache lines, or else the longest. */
static size_t axis_to_share(const lk_box *box, size_t parts) {
    size_t longest = 0;
    for (size_t index = 0; index < box->rank; index++) {
        const lk_copy_axis *axis = &box->axes[index];
        bool even = axis->extent % parts == 0 || axis->extent >= 8 * parts;
        if (even && lk_magnitude(axis->src) * (axis->extent / parts) >= 256) {
            return index;
        }
        longest = axis->extent > box->axes[longest].extent ? index : longest;
    }
    return longest;
}

static void copy_part(void *context, size_t part) {
    shared_box *shared = context;
    lk_box box = *shared->box;
    lk_copy_axis *axis = &box.axes[shared->axis];
    const size_t share = axis->extent / shared->parts;
    const size_t longer_parts = axis->extent % shared->parts;
    const size_t start = part * share + lk_min(part, longer_parts);
    box.src += lk_steps(start, axis->src);
    box.dst += lk_steps(start, axis->dst);
    axis->extent = share + (part < longer_parts);
    shared->statuses[part].code = LK_OK;
    (void)lk_box_copy(&box, shared->kernels, shared->cast, &shared->statuses[part]);
}

static bool copy_box(const lk_engine *engine, const lk_box *box, size_t bytes, const lk_cast *cast,
                     lk_status *status) {
    size_t parts = lk_min(lk_min(engine->threads, LK_MAX_THREADS), bytes / BYTES_PER_THREAD);
    if (parts <= 1) {
        return lk_box_copy(box, engine->kernels, cast, status);
    }
    shared_box shared = {.box = box, .kernels = engine->kernels, .cast = cast};
    shared.axis = axis_to_share(box, parts);
    shared.parts = lk_min(parts, box->axes[shared.axis].extent);
    lk_parallel_for(shared.parts, copy_part, &shared);
    for (size_t part = 0; part < shared.parts; part++) {
        if (shared.statuses[part].code != LK_OK) {
            *status = shared.statuses[part];
            return false;
        }
    }
    return true;
}

/* The largest box that starts at item `first` and holds `limit` items at most. Returns its count.
 */
static size_t next_box(const lk_view *view, size_t first, size_t limit, size_t out_size,
                       lk_box *box) {
    const lk_axis single = {.extent = 1, .stride = (ptrdiff_t)view->item_size};
    const lk_axis *axes = view->rank ? view->axes : &single;
    const size_t rank = lk_max(view->rank, 1);
    size_t outer = rank - 1;
    size_t slab = 1;
    while (outer > 0 && slab * axes[outer].extent <= limit &&
           (first == 0 || first % (slab * axes[outer].extent) == 0)) {
        slab *= axes[outer--].extent;
    }
    box->src = view->data;
    box->src_end = view->end;
    box->item_size = view->item_size;
    box->rank = rank - outer;
    size_t step = out_size;
    for (size_t index = rank; index-- > outer;) {
        box->axes[index - outer] =
            (lk_copy_axis){axes[index].extent, axes[index].stride, (ptrdiff_t)step};
        step *= axes[index].extent;
    }
    size_t position = first / slab;
    box->axes[0].extent = lk_min(axes[outer].extent - position % axes[outer].extent, limit / slab);
    for (size_t index = outer + 1; position > 0 && index-- > 0; position /= axes[index].extent) {
        box->src += lk_steps(position % axes[index].extent, axes[index].stride);
    }
    return box->axes[0].extent * slab;
}

bool lk_copy(const lk_engine *engine, const lk_view *view, size_t first, size_t count,
             const lk_cast *cast, char *dst, lk_status *status) {
    const size_t out_size = cast ? cast->item_size : view->item_size;
    for (size_t done = 0; done < count;) {
        lk_box box;
        size_t items = next_box(view, first + done, count - done, out_size, &box);
        box.dst = dst + done * out_size;
        if (!copy_box(engine, &box, items * lk_max(out_size, view->item_size), cast, status)) {
            return false;
        }
        done += items;
    }
    return true;
}
