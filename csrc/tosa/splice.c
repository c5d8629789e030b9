/* One walk finds the stubs, and a second one rewrites every offset that now spans a grown stub. */
#include "tosa/splice.h"

#include <stdlib.h>
#include <string.h>

#include "core/buffer.h"
#include "core/sizes.h"
#include "tosa/schema.h"

enum { OFFSET_SIZE = 4, VTABLE_HEADER = 4, SLOT_SIZE = 2, STUB_HEADER = LK_TOSA_MARKER_SIZE + 8 };

#define LARGEST_FLATBUFFER ((uint64_t)INT32_MAX)

/* Everything from `position` on moves by `distance`, unless a later shift moves it further. */
typedef struct {
    size_t position;
    size_t stub_size;
    size_t distance;
} shift;

typedef struct {
    const uint8_t *skeleton;
    size_t size;
    const uint8_t *marker;
    lk_tosa_fill *fills;
    size_t fill_count;
    shift *shifts;  /* one for each fill, by position */
    uint8_t *moved; /* null in the first walk */
    size_t steps_left;
    lk_status *status;
} walk;

static bool holds(const walk *w, uint64_t at, uint64_t length) {
    return (at <= w->size && length <= w->size - at) ||
           LK_FAIL(w->status, LK_INVALID, "an offset leads outside the flatbuffer");
}

static bool read_number(const walk *w, size_t at, size_t width, uint64_t *value) {
    if (!holds(w, at, width)) {
        return false;
    }
    *value = 0;
    for (size_t byte = 0; byte < width; byte++) {
        *value |= (uint64_t)w->skeleton[at + byte] << (8 * byte);
    }
    return true;
}

/* Overwrites a number in the moved copy. There is no bounds check, so it must have been read from
 * there before. */
static void write_number(const walk *w, size_t at, size_t width, uint64_t value) {
    for (size_t byte = 0; w->moved && byte < width; byte++) {
        w->moved[at + byte] = (uint8_t)(value >> (8 * byte));
    }
}

static uint64_t new_position(const walk *w, size_t position) {
    size_t low = 0;
    size_t high = w->moved ? w->fill_count : 0;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (w->shifts[middle].position <= position) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return (uint64_t)position + (low ? w->shifts[low - 1].distance : 0);
}

static bool fits_flatbuffer(const walk *w, uint64_t end) {
    return end <= LARGEST_FLATBUFFER ||
           LK_FAIL(w->status, LK_OVERFLOW, "a flatbuffer holds 2 GiB at most");
}

/* Reads the offset at `at`, and rewrites it. What it leads to begins with four bytes or more. */
static bool follow(walk *w, size_t at, size_t *target) {
    uint64_t distance;
    /* Limits the work. A builder uses each offset once, but a damaged file could share tables and
     * multiply the steps. */
    if (w->steps_left-- == 0) {
        return LK_FAIL(w->status, LK_INVALID, "the flatbuffer has more offsets than it can hold");
    }
    if (!read_number(w, at, OFFSET_SIZE, &distance) || !holds(w, at + distance, OFFSET_SIZE)) {
        return false;
    }
    *target = at + (size_t)distance;
    write_number(w, at, OFFSET_SIZE, new_position(w, *target) - new_position(w, at));
    return fits_flatbuffer(w, new_position(w, *target) + OFFSET_SIZE);
}

/* Visits a tensor's data. If it is a stub, the number at `length_at` becomes the real length. */
static bool visit_data(walk *w, uint64_t start, size_t length_at, size_t length_width) {
    uint64_t length;
    uint64_t index;
    if (!read_number(w, length_at, length_width, &length) || !holds(w, start, length)) {
        return false;
    }
    if (length < STUB_HEADER || memcmp(w->skeleton + start, w->marker, LK_TOSA_MARKER_SIZE) != 0) {
        return true;
    }
    if (!read_number(w, (size_t)start + LK_TOSA_MARKER_SIZE, 8, &index)) {
        return false;
    }
    lk_tosa_fill *fill = index < w->fill_count ? &w->fills[index] : NULL;
    if (!fill || (!w->moved && fill->stub_size) || fill->size < length ||
        (fill->size - length) % LK_TOSA_ALIGNMENT != 0) {
        return LK_FAIL(w->status, LK_INVALID, "a stub does not suit its constant");
    }
    fill->stub_start = (size_t)start;
    fill->stub_size = (size_t)length;
    write_number(w, length_at, length_width, fill->size);
    return true;
}

static bool visit_table(walk *w, size_t table, const lk_tosa_table *layout);

/* Visits a vector of offsets. They lead to tables, or to strings if there is no layout. */
// NOLINTNEXTLINE(misc-no-recursion): the schema has no cycle, and is five tables deep
static bool visit_list(walk *w, size_t list, const lk_tosa_table *layout) {
    uint64_t count;
    if (!read_number(w, list, OFFSET_SIZE, &count) || !holds(w, list, (count + 1) * OFFSET_SIZE)) {
        return false;
    }
    for (size_t index = 1; index <= count; index++) {
        size_t item;
        if (!follow(w, list + index * OFFSET_SIZE, &item) ||
            (layout && !visit_table(w, item, layout))) {
            return false;
        }
    }
    return true;
}

/* `before` is the position of the field before this one, and zero if that is absent. */
// NOLINTNEXTLINE(misc-no-recursion)
static bool visit_field(walk *w, size_t at, size_t before, lk_tosa_kind kind,
                        const lk_tosa_table *child) {
    uint64_t number = 0;
    size_t target;
    lk_tosa_table attribute;
    switch (kind) {
    case LK_TOSA_SCALAR:
        return holds(w, at, 1);
    case LK_TOSA_VECTOR:
        return follow(w, at, &target);
    case LK_TOSA_STRINGS:
    case LK_TOSA_TABLES:
        return follow(w, at, &target) && visit_list(w, target, child);
    case LK_TOSA_TABLE:
        return follow(w, at, &target) && visit_table(w, target, child);
    case LK_TOSA_ATTRIBUTE:
        if (before && !read_number(w, before, 1, &number)) {
            return false;
        }
        if (!lk_tosa_attribute((uint8_t)number, &attribute)) {
            return LK_FAIL(w->status, LK_INVALID, "attribute kind %d is unknown", (int)number);
        }
        return follow(w, at, &target) && visit_table(w, target, &attribute);
    case LK_TOSA_DATA:
        return follow(w, at, &target) && visit_data(w, target + OFFSET_SIZE, target, OFFSET_SIZE);
    case LK_TOSA_FILE_OFFSET:
        if (!read_number(w, at, 8, &number) || !holds(w, number, 0)) {
            return false;
        }
        write_number(w, at, 8, new_position(w, (size_t)number));
        return true;
    case LK_TOSA_FILE_SIZE:
        return !before || (read_number(w, before, 8, &number) && visit_data(w, number, at, 8));
    default:
        return LK_FAIL(w->status, LK_INVALID, "a table has an unknown field");
    }
}

/* A table begins with its signed distance back to a vtable, which lists its fields' places. */
// NOLINTNEXTLINE(misc-no-recursion)
static bool visit_table(walk *w, size_t table, const lk_tosa_table *layout) {
    uint64_t distance;
    uint64_t vtable_size;
    if (!read_number(w, table, OFFSET_SIZE, &distance)) {
        return false;
    }
    const uint64_t sign = (uint64_t)1 << 31;
    const uint64_t vtable = table - ((distance ^ sign) - sign);
    if (!holds(w, vtable, VTABLE_HEADER) ||
        !read_number(w, (size_t)vtable, SLOT_SIZE, &vtable_size)) {
        return false;
    }
    if (vtable_size > VTABLE_HEADER + LK_TOSA_MOST_FIELDS * SLOT_SIZE) {
        return LK_FAIL(w->status, LK_INVALID, "a table has an unknown field");
    }
    write_number(w, table, OFFSET_SIZE, new_position(w, table) - new_position(w, (size_t)vtable));
    size_t before = 0;
    for (size_t slot = 0; VTABLE_HEADER + (slot + 1) * SLOT_SIZE <= vtable_size; slot++) {
        uint64_t place;
        if (!read_number(w, (size_t)vtable + VTABLE_HEADER + slot * SLOT_SIZE, SLOT_SIZE, &place)) {
            return false;
        }
        const size_t at = place ? table + (size_t)place : 0;
        if (at &&
            !visit_field(w, at, before, layout->fields[slot].kind, layout->fields[slot].child)) {
            return false;
        }
        before = at;
    }
    return true;
}

static bool visit_graph(walk *w) {
    size_t root;
    w->steps_left = w->size / OFFSET_SIZE;
    return follow(w, 0, &root) && visit_table(w, root, &lk_tosa_graph);
}

static int by_position(const void *first, const void *second) {
    const size_t a = ((const shift *)first)->position;
    const size_t b = ((const shift *)second)->position;
    return (a > b) - (a < b);
}

static bool plan_shifts(walk *w) {
    for (size_t index = 0; index < w->fill_count; index++) {
        const lk_tosa_fill *fill = &w->fills[index];
        if (!fill->stub_size) {
            return LK_FAIL(w->status, LK_INVALID, "a constant has no stub");
        }
        w->shifts[index] = (shift){.position = fill->stub_start + fill->stub_size,
                                   .stub_size = fill->stub_size,
                                   .distance = fill->size - fill->stub_size};
    }
    qsort(w->shifts, w->fill_count, sizeof *w->shifts, by_position);
    shift previous = {0};
    for (shift *next = w->shifts; next < w->shifts + w->fill_count; previous = *next++) {
        if (next->position - next->stub_size < previous.position) {
            return LK_FAIL(w->status, LK_INVALID, "two stubs overlap");
        }
        if (!lk_checked_add(next->distance, previous.distance, &next->distance)) {
            return LK_FAIL(w->status, LK_OVERFLOW, "the constants' size overflows");
        }
    }
    return true;
}

bool lk_tosa_splice(const uint8_t *skeleton, size_t size, const uint8_t marker[LK_TOSA_MARKER_SIZE],
                    lk_tosa_fill *fills, size_t fill_count, uint8_t *moved, lk_status *status) {
    if (size < 8 || memcmp(skeleton + OFFSET_SIZE, "TOSA", 4) != 0) {
        return LK_FAIL(status, LK_INVALID, "this is not a TOSA flatbuffer");
    }
    for (size_t index = 0; index < fill_count; index++) {
        fills[index].stub_size = 0;
    }
    walk w = {.skeleton = skeleton,
              .size = size,
              .marker = marker,
              .fills = fills,
              .fill_count = fill_count,
              .shifts = lk_allocate(fill_count, sizeof(shift), status),
              .status = status};
    bool ok = w.shifts && visit_graph(&w) && plan_shifts(&w);
    w.moved = memcpy(moved, skeleton, size);
    ok = ok && visit_graph(&w);
    free(w.shifts);
    return ok;
}
