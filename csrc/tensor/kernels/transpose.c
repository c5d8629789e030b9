/* Transposes written once on vector.h, for AVX2 and NEON alike.
 *
 * A lane holds `side` elements, and a square of side * side elements is turned inside one lane of
 * `side` vectors. The lanes hold different squares. A ragged edge is covered by a last tile that
 * overlaps the one before it. Everything is inlined into the entry points, so that `width` and the
 * counts that bound the unrolled loops are constants. */
#include "tensor/kernels/transpose.h"

#include "core/cpu.h"

#if defined(LK_BUILDS_AVX2) || defined(LK_BUILDS_NEON)

#include <string.h>

#include "core/sizes.h"
#include "tensor/kernels/tile.h"

enum {
    MAX_CHANNELS = 4,
    TAPS_AHEAD = 2048,   /* bytes of conv weights that are prefetched in the source */
    TAP_ROW_AHEAD = 128, /* and in each row of the output */
};

/* Copies the first `rows` rows of a strip, in tiles whose squares lie side by side. It needs a
 * whole tile of columns, and reads a whole lane of each column. */
LK_VECTOR_INLINE void wide_strip(const lk_plane p, size_t width, size_t rows) {
    const size_t side = LK_LANE / width;
    for (size_t col = 0; col < p.cols; col = lk_next_tile(col, side * LK_LANES, p.cols)) {
        const char *src = p.src + lk_steps(col, p.src_col);
        char *dst = p.dst + col * width;
        lk_wide_tile(src, p.src_col, dst, p.dst_row, width, rows);
        if (p.dst_ahead && col * width % LK_CACHE_LINE == 0) {
            lk_prefetch_across(dst, p.dst_ahead, p.dst_row, rows);
            lk_prefetch_across(dst, p.src_ahead, p.dst_row, rows);
        }
    }
}

/* Copies a strip with fewer rows than a square has. Conv kernels such as 3x3 spend most of their
 * time here. */
LK_VECTOR_INLINE void short_wide_strip(const lk_plane p, size_t width) {
#define ROWS(count)                                                                                \
    case count:                                                                                    \
        if ((count) * width < LK_LANE) {                                                           \
            wide_strip(p, width, count);                                                           \
        }                                                                                          \
        break;
    switch (p.rows) {
        // clang-format off
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8)
        ROWS(9) ROWS(10) ROWS(11) ROWS(12) ROWS(13) ROWS(14) ROWS(15)
            // clang-format on
            default : break;
    }
#undef ROWS
}

LK_ALWAYS_INLINE lk_plane rows_from(lk_plane p, size_t row) {
    p.src += lk_steps(row, p.src_row);
    p.dst += lk_steps(row, p.dst_row);
    p.rows -= row;
    return p;
}

/* Whether a whole lane can be read from the first row of every column. */
LK_ALWAYS_INLINE bool lanes_are_readable(const lk_plane p) {
    const char *highest = p.src + (p.src_col > 0 ? lk_steps(p.cols - 1, p.src_col) : 0);
    return (size_t)(p.src_end - highest) >= LK_LANE;
}

/* Copies the last columns one element at a time, where reading a whole lane would pass the tensor's
 * end. `row` is where the last lane starts. Returns the plane without them. */
LK_ALWAYS_INLINE lk_plane trim_unreadable(lk_plane p, size_t row) {
    while (p.cols > 0 && !lanes_are_readable(rows_from(p, row))) {
        p.cols--;
        lk_plane column = p;
        column.src += lk_steps(p.cols, p.src_col);
        column.dst += p.cols * p.width;
        column.cols = 1;
        lk_gather(&column, LK_ONE_PLANE);
    }
    return p;
}

/* Copies the first `rows` rows of a strip that is narrower than a tile, so that its squares
 * overlap. */
LK_VECTOR_INLINE void ragged_tile(const lk_plane p, size_t width, size_t rows) {
    const size_t side = LK_LANE / width;
    const size_t shift = p.cols - side;
    lk_vector square[LK_MAX_SIDE];
    LK_UNROLL
    for (size_t index = 0; index < side; index++) {
        square[index] =
            lk_load_lanes(p.src + lk_steps(index, p.src_col), lk_steps(shift, p.src_col));
    }
    lk_zip_all(square, side, width);
    LK_UNROLL
    for (size_t index = 0; index < side; index++) {
        for (size_t lane = 0; lane < LK_LANES && index < rows; lane++) {
            lk_store_lane(p.dst + lk_steps(index, p.dst_row) + lane * shift * width, square[index],
                          lane);
        }
    }
}

/* Copies the rows that are left below the last whole strip. */
LK_VECTOR_INLINE void last_strip(lk_plane p, size_t width) {
    const size_t side = LK_LANE / width;
    p = trim_unreadable(p, 0);
    if (p.cols < side) {
        const lk_plane rest = p;
        lk_gather(&rest, LK_ONE_PLANE);
    } else if (p.cols < side * LK_LANES) {
        ragged_tile(p, width, p.rows);
    } else {
        short_wide_strip(p, width);
    }
}

/* Transposes a plane that has at least `side` columns, strip by strip. */
LK_VECTOR_INLINE void transpose_strips(const lk_plane p, size_t width) {
    const size_t side = LK_LANE / width;
    const size_t whole_rows = p.rows - p.rows % side;
    LK_NO_UNROLL
    for (size_t row = 0; row < whole_rows; row += side) {
        if (p.cols < side * LK_LANES) {
            ragged_tile(rows_from(p, row), width, side);
        } else {
            wide_strip(rows_from(p, row), width, side);
        }
    }
    if (whole_rows < p.rows) {
        last_strip(rows_from(p, whole_rows), width);
    }
}

/* Copies one tile whose squares lie one below the other, from the first `cols` columns. It stores a
 * whole lane for each row, from the top row down. */
LK_VECTOR_INLINE void tall_tile(const lk_plane p, size_t width, size_t cols) {
    const size_t side = LK_LANE / width;
    lk_vector square[LK_MAX_SIDE];
    LK_UNROLL
    for (size_t index = 0; index < side; index++) {
        square[index] = lk_load(p.src + lk_steps(lk_min(index, cols - 1), p.src_col));
    }
    lk_zip_all(square, side, width);
    LK_UNROLL
    for (size_t lane = 0; lane < LK_LANES; lane++) {
        LK_UNROLL
        for (size_t index = 0; index < side; index++) {
            lk_store_lane(p.dst + lk_steps(lane * side + index, p.dst_row), square[index], lane);
        }
    }
}

/* Transposes a plane in tall tiles. It needs as many rows as one has, and `side` columns. */
LK_VECTOR_INLINE void transpose_tall(const lk_plane p, size_t width) {
    const size_t side = LK_LANE / width;
    for (size_t row = 0; row < p.rows; row = lk_next_tile(row, side * LK_LANES, p.rows)) {
        for (size_t col = 0; col < p.cols; col = lk_next_tile(col, side, p.cols)) {
            lk_plane tile = rows_from(p, row);
            tile.src += lk_steps(col, p.src_col);
            tile.dst += col * width;
            tall_tile(tile, width, side);
        }
    }
}

/* Transposes into adjacent output rows that are from a quarter of a lane to a lane long. Each store
 * spills into later rows, whose own stores then overwrite that. Nothing follows the last rows, so
 * the last tile goes through a buffer. It needs a tall tile of rows. */
LK_VECTOR_INLINE void transpose_narrow(const lk_plane p, size_t width) {
    const size_t tile_rows = LK_LANE / width * LK_LANES;
    const size_t spilled_rows = (LK_LANE - 1) / (p.cols * width);
    size_t row = 0;
    while (row + tile_rows + spilled_rows <= p.rows) {
        tall_tile(rows_from(p, row), width, p.cols);
        row += tile_rows;
    }
    while (row < p.rows) {
        char buffer[(LK_MAX_SIDE * LK_LANES + 1) * LK_LANE];
        row = lk_min(row, p.rows - tile_rows);
        lk_plane tile = rows_from(p, row);
        char *dst = tile.dst;
        tile.dst = buffer;
        tall_tile(tile, width, p.cols);
        memcpy(dst, buffer, tile_rows * p.cols * width);
        row += tile_rows;
    }
}

/* With a few channels, `channels` lanes hold `side` whole pixels. This is the lk_pick that moves
 * bytes of input lane `from` to output lane `to`. It folds to a constant. */
LK_VECTOR_INLINE lk_vector channel_picks(size_t width, size_t channels, bool to_pixels, size_t to,
                                         size_t from) {
    uint8_t indices[LK_LANES][LK_LANE];
    LK_UNROLL
    for (size_t byte = 0; byte < LK_LANE; byte++) {
        size_t element = (to * LK_LANE + byte) / width;
        size_t source = to_pixels ? element % channels * LK_LANE + element / channels * width
                                  : (byte / width * channels + to) * width;
        source += byte % width;
        LK_UNROLL
        for (size_t lane = 0; lane < LK_LANES; lane++) {
            indices[lane][byte] = source / LK_LANE == from ? (uint8_t)(source % LK_LANE) : 128;
        }
    }
    return lk_load((const char *)indices);
}

/* Turns planes into pixels (NCHW to NHWC), or back. It needs enough pixels to fill a vector. */
LK_VECTOR_INLINE void shuffle_channels(const lk_plane p, size_t width, size_t channels,
                                       bool to_pixels) {
    const size_t pixels = to_pixels ? p.rows : p.cols;
    const size_t stores = to_pixels ? channels * LK_LANES : channels;
    const size_t lane_step = channels * LK_LANE;
    lk_vector picks[MAX_CHANNELS][MAX_CHANNELS];
    LK_UNROLL
    for (size_t pair = 0; pair < channels * channels; pair++) {
        picks[pair / channels][pair % channels] =
            channel_picks(width, channels, to_pixels, pair / channels, pair % channels);
    }
    for (size_t at = 0; at < pixels; at = lk_next_tile(at, LK_LANE / width * LK_LANES, pixels)) {
        lk_vector in[MAX_CHANNELS];
        lk_vector out[MAX_CHANNELS];
        LK_UNROLL
        for (size_t from = 0; from < channels; from++) {
            in[from] = to_pixels ? lk_load(p.src + lk_steps(from, p.src_col) + at * width)
                                 : lk_load_lanes(p.src + at * channels * width + from * LK_LANE,
                                                 (ptrdiff_t)lane_step);
        }
        LK_UNROLL
        for (size_t to = 0; to < channels; to++) {
            out[to] = lk_pick(in[0], picks[to][0]);
            LK_UNROLL
            for (size_t from = 1; from < channels; from++) {
                out[to] = lk_or(out[to], lk_pick(in[from], picks[to][from]));
            }
        }
        LK_UNROLL
        for (size_t index = 0; index < stores; index++) {
            if (to_pixels) {
                lk_store_lane(p.dst + at * channels * width + index * LK_LANE,
                              out[index % channels], index / channels);
            } else {
                lk_store(p.dst + lk_steps(index, p.dst_row) + at * width, out[index]);
            }
        }
    }
}

LK_ALWAYS_INLINE lk_plane plane_at(lk_plane p, const lk_copy_axis batch, size_t step) {
    p.src += lk_steps(step, batch.src);
    p.dst += lk_steps(step, batch.dst);
    return p;
}

#define FOR_EACH_PLANE(kernel, ...)                                                                \
    for (size_t step = 0; step < batch.extent; step++) {                                           \
        kernel(plane_at(p, batch, step), __VA_ARGS__);                                             \
    }

/* Copies a plane that is a run of pixels of this many channels, in the source or the output.
 * Returns false for any other. */
LK_VECTOR_INLINE bool try_channels(const lk_plane p, const lk_copy_axis batch, size_t width,
                                   size_t channels) {
    const size_t side = LK_LANE / width;
    const ptrdiff_t pixel = (ptrdiff_t)(channels * width);
    if (channels >= side) {
        return false;
    }
    if (p.cols == channels && p.dst_row == pixel && p.rows >= side * LK_LANES) {
        FOR_EACH_PLANE(shuffle_channels, width, channels, true)
        return true;
    }
    if (p.rows == channels && p.src_col == pixel && p.cols >= side * LK_LANES) {
        FOR_EACH_PLANE(shuffle_channels, width, channels, false)
        return true;
    }
    return false;
}

/* Copies `rows` taps, from tap `row` on, of a cache line of columns. */
LK_VECTOR_INLINE void line_of_taps(const char *src, char *dst, ptrdiff_t dst_row, size_t width,
                                   size_t taps, size_t row, size_t rows) {
    lk_wide_line(src + row * width, (ptrdiff_t)(taps * width), dst, dst_row, width, rows);
    lk_prefetch_across(src, TAPS_AHEAD + row * LK_CACHE_LINE, LK_CACHE_LINE, rows);
    /* Narrower elements wait for the shuffles, and not for memory. */
    if (width == 4) {
        lk_prefetch_across(dst, TAP_ROW_AHEAD, dst_row, rows);
    }
}

/* Takes all taps of a cache line of columns before the next, so that the source is read in order.
 */
LK_VECTOR_INLINE void transpose_taps(lk_plane p, size_t width, size_t taps) {
    const size_t side = LK_LANE / width;
    const size_t line = LK_CACHE_LINE / width;
    /* A column is over half a lane long, so only the last one can be unreadable. */
    if (p.cols < line + !lanes_are_readable(rows_from(p, taps - taps % side))) {
        transpose_strips(p, width);
        return;
    }
    p.cols = trim_unreadable(p, taps - taps % side).cols;
    for (size_t col = 0; col < p.cols; col = lk_next_tile(col, line, p.cols)) {
        const char *src = p.src + col * taps * width;
        char *dst = p.dst + col * width;
        size_t row = 0;
        LK_NO_UNROLL
        for (; row + side <= taps; row += side) {
            line_of_taps(src, dst, p.dst_row, width, taps, row, side);
            dst += lk_steps(side, p.dst_row);
        }
        line_of_taps(src, dst, p.dst_row, width, taps, row, taps % side);
    }
}

/* Copies conv weights from channels first to channels last. With the kernel's size as a constant,
 * every load has a fixed offset. Returns false for any other plane. */
LK_VECTOR_INLINE bool try_conv_kernel(lk_plane p, const lk_copy_axis batch, size_t width,
                                      size_t taps) {
    if (p.rows != taps || p.src_col != (ptrdiff_t)(taps * width) || p.cols * width < LK_LANE) {
        return false;
    }
    p.rows = taps;
    p.src_row = (ptrdiff_t)width;
    p.src_col = (ptrdiff_t)(taps * width);
    FOR_EACH_PLANE(transpose_taps, width, taps)
    return true;
}

LK_VECTOR_INLINE void transpose(const lk_plane *plane, const lk_copy_axis *planes, size_t width) {
    const lk_plane p = *plane;
    const lk_copy_axis batch = *planes;
    const size_t side = LK_LANE / width;
    const bool tall = p.rows >= side * LK_LANES;
    if (try_channels(p, batch, width, 3) || try_channels(p, batch, width, 2) ||
        try_channels(p, batch, width, 4)) {
        return;
    }
    if (width < 8 &&
        (try_conv_kernel(p, batch, width, 9) || try_conv_kernel(p, batch, width, 25) ||
         try_conv_kernel(p, batch, width, 27) || try_conv_kernel(p, batch, width, 49))) {
        return;
    }
    if (tall && p.cols >= side && p.cols < side * LK_LANES) {
        FOR_EACH_PLANE(transpose_tall, width)
    } else if (p.cols >= side) {
        FOR_EACH_PLANE(transpose_strips, width)
    } else if (tall && p.cols > MAX_CHANNELS && p.dst_row == (ptrdiff_t)(p.cols * width)) {
        FOR_EACH_PLANE(transpose_narrow, width)
    } else {
        lk_gather(plane, planes);
    }
}

LK_VECTOR_CODE void lk_transpose_1(const lk_plane *plane, const lk_copy_axis *batch) {
    transpose(plane, batch, 1);
}

LK_VECTOR_CODE void lk_transpose_2(const lk_plane *plane, const lk_copy_axis *batch) {
    transpose(plane, batch, 2);
}

LK_VECTOR_CODE void lk_transpose_4(const lk_plane *plane, const lk_copy_axis *batch) {
    transpose(plane, batch, 4);
}

LK_VECTOR_CODE void lk_transpose_8(const lk_plane *plane, const lk_copy_axis *batch) {
    transpose(plane, batch, 8);
}

#endif
