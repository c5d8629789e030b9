/* Cuts a run of items into boxes, and each large box into slices that threads share. */
#include "tensor/copy.h"

#include "core/thread.h"
#include "tensor/box.h"

/* The least work for a thread that has no core of its own, and so may be kept waiting for
 * milliseconds. */
#define BYTES_PER_WAITING_THREAD (24 * LK_MIB)
/* Below this, starting a second thread costs more than it saves on some shapes. */
#define LEAST_SHARED_BYTES (8 * LK_MIB)
/* The least work in a slice, and the least of its runs in the source. */
#define SLICE_BYTES (512 * LK_KIB)
#define SLICE_RUN ((size_t)512)

/* Positions on the shared axis that nobody has taken yet. */
typedef struct {
    size_t start;
    size_t end;
} range;

typedef struct {
    const lk_box *box;
    const lk_kernels *kernels;
    const lk_cast *cast;
    size_t axis;
    size_t slice; /* its length on that axis */
    size_t parts;
    lk_monitor monitor; /* guards the rest */
    range left[LK_MAX_THREADS];
    lk_status status;
} shared_box;

/* The shortest slice of this axis that is copied at full speed. */
static size_t least_slice(const lk_copy_axis *axis, size_t bytes) {
    const size_t for_runs = SLICE_RUN / lk_max(lk_magnitude(axis->src), 1);
    const size_t for_output = SLICE_RUN / lk_magnitude(axis->dst);
    const size_t step = lk_max(lk_max(for_runs, for_output), 1);
    const size_t steps = SLICE_BYTES / (bytes / axis->extent) / step;
    return lk_max(steps, 1) * step;
}

/* Picks the axis that threads share: the outermost with a few slices for each, or else the one with
 * the most slices. */
static size_t axis_to_share(const lk_box *box, size_t bytes, size_t parts) {
    size_t chosen = 0;
    size_t most = 0;
    for (size_t index = 0; index < box->rank && most < 2 * parts; index++) {
        const size_t slices = box->axes[index].extent / least_slice(&box->axes[index], bytes);
        if (slices > most) {
            chosen = index;
            most = slices;
        }
    }
    return chosen;
}

/* A thread works through its own range from the front, so that threads do not fault in the same
 * pages. Then it takes from the back of the others, so that it never waits for one that is late. */
static range take_slice(shared_box *shared, size_t part) {
    range slice = {0, 0};
    lk_monitor_enter(&shared->monitor);
    for (size_t turn = 0; turn < shared->parts && slice.start == slice.end; turn++) {
        range *left = &shared->left[(part + turn) % shared->parts];
        slice = *left;
        if (left->end - left->start < 2 * shared->slice) {
            left->start = left->end;
        } else if (turn == 0) {
            slice.end = left->start += shared->slice;
        } else {
            slice.start = left->end -= shared->slice;
        }
    }
    lk_monitor_leave(&shared->monitor);
    return slice;
}

static void copy_slices(void *context, size_t part) {
    shared_box *shared = context;
    lk_box box = *shared->box;
    lk_copy_axis *axis = &box.axes[shared->axis];
    for (range slice = take_slice(shared, part); slice.start < slice.end;
         slice = take_slice(shared, part)) {
        box.src = shared->box->src + lk_steps(slice.start, axis->src);
        box.dst = shared->box->dst + lk_steps(slice.start, axis->dst);
        axis->extent = slice.end - slice.start;
        lk_status status;
        if (!lk_box_copy(&box, shared->kernels, shared->cast, &status)) {
            lk_monitor_enter(&shared->monitor);
            shared->status = status;
            lk_monitor_leave(&shared->monitor);
        }
    }
}

static bool copy_box(const lk_engine *engine, const lk_box *box, const lk_cast *cast,
                     lk_status *status) {
    const size_t bytes = box->whole_bytes;
    const size_t parts =
        lk_min(lk_min(engine->threads, LK_MAX_THREADS), bytes / LK_BYTES_PER_THREAD);
    if (parts <= 1) {
        return lk_box_copy(box, engine->kernels, cast, status);
    }
    shared_box shared = {.box = box,
                         .kernels = engine->kernels,
                         .cast = cast,
                         .axis = axis_to_share(box, bytes, parts),
                         .monitor = LK_MONITOR_INITIALIZER,
                         .status = {.code = LK_OK}};
    const size_t extent = box->axes[shared.axis].extent;
    shared.slice = least_slice(&box->axes[shared.axis], bytes);
    const size_t slices = lk_max(extent / shared.slice, 1);
    shared.parts = lk_min(parts, slices);
    for (size_t part = 0; part < shared.parts; part++) {
        shared.left[part].start = slices * part / shared.parts * shared.slice;
        shared.left[part].end = slices * (part + 1) / shared.parts * shared.slice;
    }
    shared.left[shared.parts - 1].end = extent;
    lk_parallel_for(shared.parts, copy_slices, &shared);
    lk_monitor_destroy(&shared.monitor);
    if (shared.status.code != LK_OK) {
        *status = shared.status;
    }
    return shared.status.code == LK_OK;
}

size_t lk_useful_threads(size_t most, size_t bytes) {
    if (bytes < LEAST_SHARED_BYTES) {
        return 1;
    }
    const size_t wanted = lk_max(lk_min(most, bytes / LK_BYTES_PER_THREAD), 1);
    const size_t anyway = lk_max(bytes / BYTES_PER_WAITING_THREAD, 1);
    return wanted <= anyway ? wanted : lk_max(1 + lk_min(wanted - 1, lk_idle_cores()), anyway);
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
        box.whole_bytes = items * lk_max(out_size, view->item_size);
        if (!copy_box(engine, &box, cast, status)) {
            return false;
        }
        done += items;
    }
    return true;
}
