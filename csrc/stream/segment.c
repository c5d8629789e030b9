#include "stream/segment.h"

#include "core/file.h"
#include "core/sizes.h"

bool lk_segment_of_bytes(lk_segment *segment, const void *data, size_t size, lk_status *status) {
    const ptrdiff_t extent = (ptrdiff_t)size;
    const ptrdiff_t stride = 1;
    return lk_view_init(&segment->view, data, 1, 1, &extent, &stride, status) &&
           lk_segment_of_view(segment, NULL, status);
}

bool lk_segment_of_view(lk_segment *segment, const lk_packing *packing, lk_status *status) {
    if (!packing) {
        segment->kind = LK_SEGMENT_TENSOR;
        segment->size = lk_view_bytes(&segment->view);
        return true;
    }
    segment->kind = LK_SEGMENT_PACKED;
    segment->packing = *packing;
    return lk_pack_size(&segment->view, packing, &segment->size, status);
}

void lk_segment_of_file(lk_segment *segment, int file, uint64_t offset, size_t size) {
    segment->kind = LK_SEGMENT_FILE;
    segment->size = size;
    segment->file = file;
    segment->file_offset = offset;
}

const char *lk_segment_memory(const lk_segment *segment) {
    bool in_order = segment->kind == LK_SEGMENT_TENSOR && lk_view_is_contiguous(&segment->view);
    return in_order ? segment->view.data : NULL;
}

size_t lk_segment_least_piece(const lk_segment *segment) {
    if (segment->kind == LK_SEGMENT_FILE) {
        return 1;
    }
    /* A piece should hold enough steps along the densest axis to read whole cache lines. */
    enum { RUN_BYTES = 256 };
    const lk_view *view = &segment->view;
    const size_t steps = lk_max(RUN_BYTES / view->item_size, 1);
    size_t densest = SIZE_MAX;
    size_t slab = view->item_size;
    size_t least = slab;
    for (size_t index = view->rank; index-- > 0; slab *= view->axes[index].extent) {
        const lk_axis *axis = &view->axes[index];
        if (axis->stride != 0 && lk_magnitude(axis->stride) < densest) {
            densest = lk_magnitude(axis->stride);
            least = slab * lk_min(axis->extent, steps);
        }
    }
    return least;
}

size_t lk_segment_next_piece(const lk_segment *segment, size_t offset, size_t room) {
    if (segment->size - offset <= room) {
        return segment->size - offset;
    }
    switch (segment->kind) {
    case LK_SEGMENT_TENSOR: {
        const size_t item_size = segment->view.item_size;
        return lk_view_next_run(&segment->view, offset / item_size, room / item_size) * item_size;
    }
    case LK_SEGMENT_PACKED:
        /* Rounds down to whole groups of eight fields. A group takes as many bytes as one field has
         * bits. */
        return room - room % segment->packing.bits;
    default:
        return room;
    }
}

bool lk_segment_read(const lk_engine *engine, const lk_segment *segment, size_t offset, size_t size,
                     char *dst, lk_status *status) {
    const lk_view *view = &segment->view;
    if (size == 0) {
        return true;
    }
    switch (segment->kind) {
    case LK_SEGMENT_TENSOR:
        return lk_copy(engine, view, offset / view->item_size, size / view->item_size, NULL, dst,
                       status);
    case LK_SEGMENT_PACKED: {
        const size_t bits = segment->packing.bits;
        const size_t first = offset / bits * LK_PACK_GROUP;
        const bool is_last = offset + size == segment->size;
        const size_t count = is_last ? view->count - first : size / bits * LK_PACK_GROUP;
        return lk_pack(engine, view, &segment->packing, first, count, dst, status);
    }
    default:
        return lk_file_read_at(segment->file, segment->file_offset + offset, dst, size, status);
    }
}
