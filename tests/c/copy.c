#include "naive_copy.h"

#include "core/sizes.h"

enum { MOST_AXES = 5 };

static void check_random_run(const lk_engine *engine, const layout *form, const lk_cast *cast,
                             bool whole) {
    const size_t total = count_items(form);
    const size_t first = whole ? 0 : random_below(total);
    const size_t count = whole ? total : 1 + random_below(total - first);
    check_copy(engine, form, cast, (item_run){first, count, count, random_below(4)});
}

/* Every size up to two tiles and a tail in each direction, so every kernel and every edge. */
void test_planes(const lk_kernels *kernels) {
    const lk_engine engine = {kernels, 1};
    for (ptrdiff_t width = 1; width <= 8; width *= 2) {
        const ptrdiff_t most = 64 / width + 3;
        for (ptrdiff_t rows = 1; rows <= most; rows++) {
            for (ptrdiff_t cols = 1; cols <= most; cols++) {
                const layout dense = {(size_t)width, 2, {rows, cols}, {width, rows * width}};
                const layout flipped = {
                    (size_t)width, 2, {rows, cols}, {width, -(rows + 1) * width}};
                check_random_run(&engine, &dense, NULL, true);
                if ((rows + cols) % 3 == 0) {
                    check_random_run(&engine, &flipped, NULL, true);
                }
            }
        }
    }
}

static void check_planes(const lk_engine *engine, ptrdiff_t width, ptrdiff_t planes, ptrdiff_t rows,
                         ptrdiff_t cols, ptrdiff_t src_col) {
    const layout form = {(size_t)width,
                         3,
                         {planes, rows, cols},
                         {cols * (ptrdiff_t)lk_magnitude(src_col), width, src_col}};
    check_random_run(engine, &form, NULL, true);
}

/* Conv weights on both sides of a cache line of channels. They end where their memory does. */
void test_taps(const lk_kernels *kernels) {
    static const ptrdiff_t taps[] = {9, 25, 27, 49};
    const lk_engine engine = {kernels, 1};
    for (ptrdiff_t width = 1; width <= 4; width *= 2) {
        for (size_t index = 0; index < LK_COUNT_OF(taps); index++) {
            const ptrdiff_t line = 64 / width;
            const ptrdiff_t counts[] = {line - 1, line, line + 1, line + 2, 2 * line, 3 * line - 1};
            for (size_t at = 0; at < LK_COUNT_OF(counts); at++) {
                check_planes(&engine, width, 2, taps[index], counts[at], taps[index] * width);
            }
        }
    }
}

/* Distant columns that crowd the cache's sets and ones that do not, with ragged blocks. */
void test_distant_columns(const lk_kernels *kernels) {
    static const ptrdiff_t strides[] = {1024, 1036, -1036, 4096};
    const lk_engine engine = {kernels, 1};
    for (size_t round = 0; round < 72; round++) {
        const ptrdiff_t width = (ptrdiff_t)1 << round % 3;
        const ptrdiff_t rows = (32 + (ptrdiff_t)random_below(round % 5 ? 900 : 100)) / width;
        const ptrdiff_t cols = 33000 / (rows * width) + 1 + (ptrdiff_t)random_below(140);
        check_planes(&engine, width, 1, rows, cols, strides[round % LK_COUNT_OF(strides)]);
    }
}

/* Threads that share an outer axis, the rows or the columns. */
void test_shared_boxes(const lk_kernels *kernels) {
    const lk_engine engine = {kernels, 3};
    check_planes(&engine, 8, 41, 101, 199, 808);
    check_planes(&engine, 8, 1, 20011, 41, 160088);
    check_planes(&engine, 8, 2, 3, 140001, 24);
    CHECK(lk_useful_threads(8, 7 * LK_MIB) == 1, "too little to share");
    CHECK(lk_useful_threads(3, 1024 * LK_MIB) == 3, "enough to wait for a core");
    CHECK(lk_useful_threads(0, 1024 * LK_MIB) == 1, "always one");
    const size_t now = lk_useful_threads(2, 8 * LK_MIB);
    CHECK(now == 1 || now == 2, "as many as there are idle cores");
}

/* A permuted tensor of about `items` items, in which some axes skip, run backward or repeat. */
static layout random_layout(size_t item_size, size_t items) {
    static const size_t extents[] = {1, 2, 3, 4, 5, 7, 9, 16, 25, 33, 64, 130, 257, 1024};
    layout form = {.item_size = item_size, .rank = 1 + random_below(MOST_AXES)};
    const bool plain = random_below(3) != 0;
    ptrdiff_t stride = (ptrdiff_t)item_size;
    for (size_t axis = 0; axis < form.rank; axis++) {
        size_t extent = axis + 1 < form.rank ? extents[random_below(LK_COUNT_OF(extents))] : items;
        extent = lk_max(lk_min(extent, items), 1);
        items /= extent;
        static const ptrdiff_t steps[] = {1, 1, 1, 2, -1, 0};
        const ptrdiff_t step = plain ? 1 : steps[random_below(LK_COUNT_OF(steps))];
        const size_t place = random_below(axis + 1);
        form.shape[axis] = form.shape[place];
        form.strides[axis] = form.strides[place];
        form.shape[place] = (ptrdiff_t)extent;
        form.strides[place] = stride * step;
        stride *= (ptrdiff_t)(extent * lk_max(lk_magnitude(step), 1));
    }
    return form;
}

void test_random_views(const lk_kernels *kernels) {
    static const size_t item_sizes[] = {1, 1, 2, 2, 4, 4, 8, 3, 6, 16, 40};
    for (size_t round = 0; round < 600; round++) {
        const size_t item_size = item_sizes[random_below(LK_COUNT_OF(item_sizes))];
        const size_t bytes = round % 60 == 0 ? 4 * LK_MIB : round % 6 == 0 ? 200000 : 6000;
        const layout form =
            random_layout(item_size, 1 + (bytes + random_below(bytes / 2)) / item_size);
        const lk_engine engine = {kernels, 1 + random_below(5)};
        const lk_cast casts[] = {[1] = {kernels->widen[LK_FLOAT8_E5M2], 4},
                                 [2] = {kernels->widen[LK_FLOAT16], 4},
                                 [4] = {kernels->narrow[LK_BFLOAT16], 2}};
        const bool casting = item_size <= 4 && casts[item_size].kernel && random_below(2);
        check_random_run(&engine, &form, casting ? &casts[item_size] : NULL, random_below(3) != 0);
    }
}

void test_view_limits(const lk_kernels *kernels) {
    (void)kernels;
    lk_view view;
    lk_status status;
    const char byte = 0;
    const ptrdiff_t none[] = {0, 0, 0};
    const ptrdiff_t huge[] = {PTRDIFF_MAX / 2, 8, 0};
    const ptrdiff_t small[] = {3, 3, -1};
    CHECK(!lk_view_init(&view, &byte, 1, 2, huge, none, &status) && status.code == LK_OVERFLOW,
          "size");
    CHECK(!lk_view_init(&view, &byte, 1, 2, small, huge, &status) && status.code == LK_OVERFLOW,
          "stride");
    CHECK(!lk_view_init(&view, &byte, 1, 3, small, none, &status) && status.code == LK_INVALID,
          "extent");
    CHECK(!lk_view_init(&view, &byte, 1, LK_MAX_RANK + 1, small, none, &status), "rank");
    CHECK(lk_view_init(&view, &byte, 1, 3, huge, none, &status) && view.count == 0, "empty");
}
