/* Pooling. */
#include "opset/fixes/notation.h"

NAME(op);
NAME(self);
NAME(result);
NAME(x);
NAME(count);
NAME(at);
NAME(axis);
NAME(kernel_size);
NAME(stride);
NAME(padding);
NAME(dilation);
NAME(ceil_mode);
NAME(count_include_pad);
NAME(divisor_override);
NAME(ends);
NAME(size);
NAME(reach);
NAME(windows);
NAME(spatial);
NAME(mask);
NAME(output_size);
NAME(starts);
NAME(stops);
NAME(places);
NAME(is_max);

#define IS_POOL(rank)                                                                              \
    ONE_OF(op, TEXT("avg_pool" rank "d"), TEXT("max_pool" rank "d"),                               \
           TEXT("max_pool" rank "d_with_indices"))
#define COUNT IF(IS_POOL("1"), N(1), IF(IS_POOL("2"), N(2), N(3)))
#define WINDOW_LISTS                                                                               \
    LET(count, COUNT), LET(kernel_size, PER_AXIS(kernel_size, count)),                             \
        LET(stride, IF(stride, PER_AXIS(stride, count), kernel_size)),                             \
        LET(padding, PER_AXIS(padding, count)),                                                    \
        LET(dilation, PER_AXIS(ANY(dilation, LIST(N(1))), count))
#define REACH ADD(MULTIPLY(ITEM(dilation, at), SUBTRACT(ITEM(kernel_size, at), N(1))), N(1))
#define FROM_END SUBTRACT(at, count)
#define WINDOW_AXES RANGE(N(0), count)

/* torch drops a last window that would start in the padding, and ONNX counts it until opset 22. */
#define DROPS_A_WINDOW                                                                             \
    ALL(ceil_mode,                                                                                 \
        STEPS(WINDOW_LISTS,                                                                        \
              SOME(at, WINDOW_AXES,                                                                \
                   LESS(ADD(MULTIPLY(SUBTRACT(SIZE(result, FROM_END), N(1)), ITEM(stride, at)),    \
                            REACH),                                                                \
                        ADD(SIZE(self, FROM_END), MULTIPLY(ITEM(padding, at), N(2)))))))

/* The padding after an axis that ends with its last window. It is negative if elements are left
 * over. */
static const lk_procedure end_padding = PROCEDURE(
    "end_padding", TAKES(size, reach, stride, padding, ceil_mode),
    RULE("always", OTHERWISE, LET(size, Add(size, padding)),
         LET(windows, Div(Add(size, ADD(SUBTRACT(padding, reach),
                                        IF(ceil_mode, SUBTRACT(stride, N(1)), N(0)))),
                          stride)),
         LET(starts, Mul(windows, stride)),
         LET(starts, IF(ceil_mode, Where(Less(starts, size), starts, Sub(starts, stride)), starts)),
         Sub(Add(starts, reach), size)));

#define IS_BATCHED EQUAL(RANK(self), ADD(count, N(2)))
#define BATCHED(value) IF(IS_BATCHED, value, UNSQUEEZE(value, N(0)))
#define UNBATCHED(value) IF(IS_BATCHED, value, SQUEEZE(value, N(0)))
#define PADDED(value, before, after, fill)                                                         \
    EMIT("Pad", value, Concat(N(0), before, after), fill, spatial)
#define WINDOW_MEANS(value)                                                                        \
    EMIT("AveragePool", value, WITH("kernel_shape_i", kernel_size), WITH("strides_i", stride))

#define WHOLE_SUM(means) EMIT("Round", Mul(means, size))

/* Gathers each window of one axis into a row as long as the longest, and masks what is beyond it.
 */
static const lk_procedure pool_axis = PROCEDURE(
    "pool_axis", TAKES(x, axis, windows, is_max),
    RULE("always", OTHERWISE, LET(size, EXTENT(x, axis)),
         LET(starts, Div(Mul(UP_TO(windows), size), windows)),
         LET(stops, Div(Sub(Add(Mul(Add(UP_TO(windows), N(1)), size), windows), N(1)), windows)),
         LET(places,
             Add(ALONG(starts, N(1)), UP_TO(Reduce("Max", Sub(stops, starts), NOTHING, N(0))))),
         /* The last element of a window stands in for those beyond it. */
         LET(x, Gather(x, Min(places, Sub(ALONG(stops, N(1)), N(1))), axis)),
         LET(count, SUBTRACT(N(-1), axis)), LET(mask, Less(places, ALONG(stops, N(1)))),
         LET(mask, IF(count, EMIT("Unsqueeze", mask, RANGE(N(2), ADD(count, N(2)))), mask)),
         IF(is_max, Reduce("Max", x, LIST(axis), N(0)),
            Div(Reduce("Sum", Where(mask, x, N(0)), LIST(axis), N(0)),
                ALONG(LIKE(Sub(stops, starts), x), count)))));

#define POOL_EACH_AXIS(is_maximum)                                                                 \
    LET(x, WIDE(self)), LET(count, LENGTH(output_size)),                                           \
        EACH(at, WINDOW_AXES,                                                                      \
             LET(x, USE(pool_axis, x, FROM_END, ITEM(output_size, at), N(is_maximum))))
#define MAX_POOLS                                                                                  \
    "max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices "            \
    "max_pool3d_with_indices"
#define HAS_SHORT_LIST SOME(x, LIST(kernel_size, stride, dilation), ALL(x, LESS(LENGTH(x), COUNT)))

const lk_fix lk_pooling_fixes[] = {
    FIX("average_divisor", "avg_pool1d avg_pool2d avg_pool3d",
        "ignores `divisor_override`; is invalid where `ceil_mode` drops a last window, and for "
        "short lists",
        ANY(KNOWN(divisor_override), DROPS_A_WINDOW, HAS_SHORT_LIST, NOT(IS_FLOAT(self))),
        WINDOW_LISTS, LET(x, IF(IS_FLOAT(self), WIDE(self), CAST(self, T(DOUBLE)))),
        LET(x, BATCHED(x)), LET(spatial, AS(RANGE(N(2), ADD(count, N(2))), T(INT64))),
        LET(ends, AS(EACH(at, WINDOW_AXES,
                          USE(end_padding, EXTENT(x, FROM_END), REACH, ITEM(stride, at),
                              ITEM(padding, at), ceil_mode)),
                     T(INT64))),
        LET(padding, AS(padding, T(INT64))), LET(size, N(1)),
        EACH(at, kernel_size, LET(size, MULTIPLY(size, at))),
        LET(mask,
            IF(KNOWN(divisor_override), RATIO(divisor_override, size),
               STEPS(LET(mask, FULL(N(1), x, Concat(N(0), LIST(N(1), N(1)), SHAPE_FROM(x, N(2))))),
                     LET(mask, PADDED(mask, padding, padding, count_include_pad)),
                     WINDOW_MEANS(PADDED(mask, Mul(padding, N(0)), Sub(ends, padding), N(0)))))),
        LET(x, WINDOW_MEANS(PADDED(x, padding, ends, N(0)))),
        /* A quotient of integers is truncated, so its terms must be whole again. */
        LET(x, IF(IS_FLOAT(self), Div(x, mask), Div(WHOLE_SUM(x), WHOLE_SUM(LIKE(mask, x))))),
        UNBATCHED(x)),
    FIX("last_window", MAX_POOLS, "is invalid where `ceil_mode` drops a last window",
        WHEN(DROPS_A_WINDOW, ALL_KNOWN(FROM(SIZES(self), NEGATED(COUNT)))), WINDOW_LISTS,
        LET(ends, EACH(at, WINDOW_AXES,
                       LET(size, SUBTRACT(ADD(MULTIPLY(SUBTRACT(SIZE(result, FROM_END), N(1)),
                                                       ITEM(stride, at)),
                                              REACH),
                                          ADD(SIZE(self, FROM_END), ITEM(padding, at)))),
                       IF(POSITIVE(size), size, N(0)))),
        LET(x, EMIT("MaxPool", BATCHED(self), WITH("kernel_shape_i", kernel_size),
                    WITH("strides_i", stride), WITH("pads_i", ADD(padding, ends)),
                    WITH("dilations_i", dilation), OUTPUTS(N(2)))),
        LET(places,
            Mod(ITEM(x, N(1)), Reduce("Prod", SHAPE_FROM(self, NEGATED(count)), NOTHING, N(0)))),
        LET(x, UNBATCHED(ITEM(x, N(0)))),
        IF(EQUAL(CALL_NAMED(TEXT("result_count")), N(1)), x, LIST(x, UNBATCHED(places)))),
    FIX("short_lists", MAX_POOLS, "is invalid for a list of one number that stands for all axes",
        HAS_SHORT_LIST, WINDOW_LISTS, STOCK(self, kernel_size, stride, padding, dilation)),
    FIX("adaptive_pooling", "_adaptive_avg_pool2d _adaptive_avg_pool3d",
        "keeps the windows of the traced size on a dynamic axis", ALWAYS, POOL_EACH_AXIS(0), x),
    FIX("adaptive_pooling", "adaptive_max_pool2d adaptive_max_pool3d",
        "keeps the windows of the traced size on a dynamic axis", ALWAYS,
        IF(IS_USED(1),
           REFUSE("the indices of windows that are uneven or dynamic are not supported", self),
           NOTHING),
        POOL_EACH_AXIS(1), LIST(x, x)),
    {0},
};
