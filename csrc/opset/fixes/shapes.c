/* Operators that change a tensor's shape, or move its elements. */
#include "opset/fixes/notation.h"

NAME(op);
NAME(result);
NAME(self);
NAME(input);
NAME(x);
NAME(src);
NAME(tensors);
NAME(group);
NAME(dim);
NAME(dims);
NAME(axis);
NAME(at);
NAME(size);
NAME(stride);
NAME(storage_offset);
NAME(order);
NAME(shifts);
NAME(pad);
NAME(padding);
NAME(mode);
NAME(before);
NAME(places);
NAME(kernel_size);
NAME(dilation);

#define PAD_AT(side) ITEM(pad, ADD(MULTIPLY(at, N(2)), N(side)))
#define IS_WRAPPED EQUAL(mode, TEXT("circular"))
#define IS_REFLECTED                                                                               \
    ANY(EQUAL(mode, TEXT("reflect")),                                                              \
        ONE_OF(op, TEXT("reflection_pad1d"), TEXT("reflection_pad2d"), TEXT("reflection_pad3d")))

/* Where each element of a padded axis comes from. `places` counts from the first real one. */
static const lk_procedure source_of =
    PROCEDURE("source_of", TAKES(places, size, mode),
              RULE("circular", EQUAL(mode, TEXT("circular")), Mod(places, size)),
              RULE("reflected", EQUAL(mode, TEXT("reflect")), LET(size, Sub(size, N(1))),
                   Sub(size, Abs(Sub(size, Abs(places))))),
              RULE("replicated", OTHERWISE, Max(Min(places, Sub(size, N(1))), N(0))));

/* The elements of each window along one of the last two axes: a row for each place in a window. */
#define WINDOW(list) ITEM(PER_AXIS(list, N(2)), at)
static const lk_procedure window_places = PROCEDURE(
    "window_places", TAKES(x, at, kernel_size, dilation, stride),
    RULE("always", OTHERWISE,
         LET(size, MULTIPLY(WINDOW(dilation), SUBTRACT(WINDOW(kernel_size), N(1)))),
         Add(ALONG(Mul(UP_TO(WINDOW(kernel_size)), WINDOW(dilation)), N(1)),
             EMIT("Range", N(0), Sub(EXTENT(x, SUBTRACT(at, N(2))), size), WINDOW(stride)))));

#define WINDOWS(value, which) USE(window_places, value, N(which), kernel_size, dilation, stride)
#define EMPTY_OPERATORS                                                                            \
    "cat gather pixel_shuffle pixel_unshuffle flatten.using_ints reshape view_copy pad "           \
    "prims::broadcast_in_dim prims::reshape"
#define IS_LEGACY_EMPTY(value) EQUAL(SIZES(value), LIST(N(0)))
#define OTHER_TENSORS WITHOUT(EACH(x, tensors, IF(IS_LEGACY_EMPTY(x), NOTHING, x)), NOTHING)

const lk_fix lk_shape_fixes[] = {
    FIX("empty_result", EMPTY_OPERATORS, "is invalid or refused where the result has no elements",
        WHEN(IS_EMPTY(result), ALL_KNOWN(SIZES(result)),
             ANY(NOT(IS_OP("cat")), NOT(SOME(x, tensors, NOT(IS_LEGACY_EMPTY(x)))))),
        RESHAPE(LIKE(EMPTY_LIST, result), SIZES(result))),
    FIX("empty_result", "cat", "keeps an empty vector among tensors of another rank",
        WHEN(LESS(N(1), RANK(result)), SOME(x, tensors, IS_LEGACY_EMPTY(x)),
             LESS(N(1), LENGTH(OTHER_TENSORS))),
        STOCK(OTHER_TENSORS)),
    FIX("empty_result", "group_norm", "is invalid where the result has no elements",
        IS_EMPTY(input), input),
    FIX("empty_result", "native_group_norm", "is invalid where the result has no elements",
        EQUAL(SIZE(input, N(0)), N(0)), LET(x, RESHAPE(LIKE(EMPTY_LIST, input), LIST(N(0), group))),
        LIST(input, x, x)),
    FIX("squeeze", "squeeze.dim", "is invalid for a dim whose size is not 1, which torch keeps",
        WHEN(RANK(self), EQUAL(RANK(self), RANK(result))),
        IF(EQUAL(CALL("traced_size", N(0), dim), N(1)),
           REFUSE("torch.export keeps this dynamic axis, which eager PyTorch drops at the traced "
                  "size of 1; "
                  "make the axis static",
                  self),
           self)),
    FIX("broadcast_copy", "copy", "does not broadcast the source",
        NOT(CALL("have_one_shape", self, src)), LET(x, LIKE(src, self)),
        LET(x, IF(LESS(RANK(self), RANK(x)),
                  EMIT("Squeeze", x, RANGE(N(0), SUBTRACT(RANK(x), RANK(self)))), x)),
        Expand(x, Shape(self))),
    FIX("as_strided", "as_strided", "reads a transposed or sliced input as if it were contiguous",
        NOT(CALL("starts_its_memory_in_order", N(0))), LET(order, CALL("memory_order", N(0))),
        IF(UNKNOWN(order), REFUSE("its input does not fill one stretch of memory", self), NOTHING),
        STOCK(Transpose(self, ITEM(order, N(0))), size, stride,
              IF(KNOWN(storage_offset), Sub(storage_offset, ITEM(order, N(1))), N(0)))),
    FIX("dynamic_roll", "roll", "refuses a shift that is a dynamic size",
        SOME(at, shifts, IS_VALUE(at)), LET(x, IF(dims, self, FLAT(self))),
        EACH(at, RANGE(N(0), LENGTH(shifts)), LET(axis, IF(dims, ITEM(dims, at), N(0))),
             LET(size, EXTENT(x, axis)),
             LET(x, Gather(x, Mod(Sub(UP_TO(size), ITEM(shifts, at)), Max(size, N(1))), axis))),
        IF(dims, x, RESHAPE(x, Shape(self)))),
    FIX("padding",
        "pad reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
        "replication_pad2d replication_pad3d",
        "crops before it pads, where a negative pad stands beside a positive one; wraps in opset "
        "18, which cannot",
        WHEN(DIFFERENT(mode, TEXT("constant")),
             ANY(SOME(at, ANY(pad, padding), IS_NEGATIVE(at)),
                 ALL(IS_WRAPPED, ANY(LESS(OPSET, N(19)), IS_EMPTY(self))))),
        LET(x, self), LET(pad, ANY(pad, padding)),
        LET(mode, IF(IS_REFLECTED, TEXT("reflect"), mode)),
        EACH(at, RANGE(N(0), DIVIDE(LENGTH(pad), N(2))), LET(axis, SUBTRACT(N(-1), at)),
             LET(size, EXTENT(x, axis)),
             /* A circle closes after the crop. */
             LET(before, IF(IS_WRAPPED, Max(Neg(PAD_AT(0)), N(0)), N(0))),
             LET(places, EMIT("Range", Neg(PAD_AT(0)), Add(size, PAD_AT(1)), N(1))),
             LET(size, IF(IS_WRAPPED, Add(Sub(size, before), Min(PAD_AT(1), N(0))), size)),
             LET(x, Gather(x, Add(USE(source_of, Sub(places, before), size, mode), before), axis))),
        x),
    FIX("unfold", "im2col",
        "is invalid for an input without a batch or without elements, and for one number as a size",
        ANY(EQUAL(RANK(self), N(3)), IS_EMPTY(self),
            SOME(x, LIST(kernel_size, dilation, padding, stride), EQUAL(LENGTH(x), N(1)))),
        LET(at, SUBTRACT(RANK(self), N(3))), LET(padding, PER_AXIS(padding, N(2))),
        LET(x, EMIT("Pad", self, ADD(padding, padding), NOTHING, AS(LIST(N(-2), N(-1)), T(INT64)))),
        LET(places, WINDOWS(x, 1)), LET(x, Gather(Gather(x, WINDOWS(x, 0), N(-2)), places, N(-1))),
        LET(x, Transpose(x, ADD(RANGE(N(0), ADD(at, N(2))),
                                EACH(axis, LIST(N(3), N(2), N(4)), ADD(at, axis))))),
        RESHAPE(x,
                Concat(N(0), SHAPE_TO(x, at),
                       Reduce("Prod", EMIT("Shape", x, WITH("start_i", at), WITH("end_i", N(-2))),
                              NOTHING, N(1)),
                       Reduce("Prod", SHAPE_FROM(x, N(-2)), NOTHING, N(1))))),
    {0},
};
