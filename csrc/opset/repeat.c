/* repeat_interleave. Stock has three graphs, each of which ends in a Reshape that is right only
 * while no other dim can be empty. The rest is one Gather. */
#include "opset/notation.h"

NAME(x);
NAME(repeats);
NAME(dim);
NAME(flatten);
NAME(size);
NAME(ends);
NAME(total);
NAME(kept);
NAME(starts);
NAME(marks);
NAME(counts);
NAME(slices);
NAME(at);
NAME(piece);
NAME(ones);
NAME(head);
NAME(tail);

#define IS_SINGLE(repeats) ONE_OF(SIZES(repeats), EMPTY_LIST, LIST(N(1)))
#define RUNNING_SUM(vector) EMIT("CumSum", vector, CONST(N(0)))
#define FLAT(value) CALL("reshape", value, VECTOR(N(-1)))
/* What stock's graphs expand one slice by, before and after its count. */
#define SIZES_BEFORE ADD(SLICE(SIZES(x), N(0), dim), LIST(N(1)))
#define SIZES_AFTER FROM(SIZES(x), ADD(dim, N(1)))

/* i, counts[i] times over, for each i. It marks where each run starts and counts the marks, in
 * linear time. Empty runs are set aside, since they would start where the next one does. */
const lk_procedure lk_run_indices = PROCEDURE(
    "run_indices", TAKES(counts),
    RULE("always", OTHERWISE, LET(ends, RUNNING_SUM(counts)),
         LET(total, EMIT("ReduceSum", counts, WITH("keepdims_i", N(1)))),
         LET(kept, SQUEEZE(EMIT("NonZero", counts), N(0))),
         LET(starts, PICK(EMIT("Sub", ends, counts), kept)),
         LET(marks, EMIT("ScatterElements", FILLED(total, 0), starts,
                         FILLED(EMIT("Shape", starts), 1), AXIS(N(0)))),
         SHAPED(PICK(kept, EMIT("Sub", RUNNING_SUM(marks), CONST(N(1)))), counts, LIST(NOTHING))));

const lk_procedure lk_gather_repeats = PROCEDURE(
    "gather_repeats", TAKES(x, repeats, dim),
    RULE("one count for all", IS_SINGLE(repeats),
         LET(size, MULTIPLY(SIZE(x, dim), ITEM(AS_LIST(CONSTANT(repeats)), N(0)))),
         LET(counts, AS_SCALAR(CAST(repeats, T(INT64)))),
         LET(total, EMIT("Mul", RUNTIME_SIZE(x, CONST(dim)), counts)),
         SHAPED(EMIT("Gather", x, EMIT("Div", COUNT_TO(total), EMIT("Max", counts, CONST(N(1)))),
                     AXIS(dim)),
                x, SIZES_WITH(x, dim, size))),
    RULE("a count for each", OTHERWISE,
         LET(counts, EMIT("Expand", CAST(repeats, T(INT64)), RUNTIME_SIZE(x, VECTOR(dim)))),
         SHAPED(EMIT("Gather", x, USE(lk_run_indices, counts), AXIS(dim)), x,
                SIZES_WITH(x, dim, NOTHING))));

static const lk_procedure flattened =
    PROCEDURE("flattened", TAKES(x, flatten), RULE("no dim is given", flatten, FLAT(x)),
              RULE("a dim is given", OTHERWISE, x));

#define UNIT_SLICES(value, axis) USE(lk_split, value, CONST(TIMES(size, N(1))), axis, size)

static const lk_procedure expand_each = PROCEDURE(
    "expand_each", TAKES(x, repeats, dim),
    RULE("always", OTHERWISE, LET(size, SIZE(repeats, N(0))),
         LET(counts, UNIT_SLICES(repeats, N(0))), LET(slices, UNIT_SLICES(x, dim)),
         EMIT("Concat",
              EACH(at, RANGE(N(0), size), LET(piece, UNSQUEEZE(ITEM(slices, at), ADD(dim, N(1)))),
                   LET(head, CONST(SIZES_BEFORE)), LET(tail, CONST(SIZES_AFTER)),
                   CALL("reshape",
                        CALL("expand", piece, JOIN(head, ITEM(counts, at), tail), NOTHING),
                        CONST(SIZES_WITH(x, dim, N(-1))))),
              AXIS(dim))));

static const lk_procedure broadcast_repeats =
    PROCEDURE("broadcast_repeats", TAKES(repeats, size),
              RULE("a static length", KNOWN(SIZE(repeats, N(0))), repeats),
              RULE("a dynamic length, which may be 1", OTHERWISE,
                   EMIT("Where", EMIT("Equal", CALL("size", repeats, VECTOR(N(0))), VECTOR(N(1))),
                        EMIT("Expand", repeats, size), repeats)));

static const lk_procedure expand_in_a_loop =
    PROCEDURE("expand_in_a_loop", TAKES(x, repeats, dim, flatten),
              RULE("always", OTHERWISE, LET(piece, USE(flattened, x, flatten)),
                   LET(size, UNSQUEEZE(CALL("size", piece, TENSOR(dim, T(INT64))), N(0))),
                   LET(repeats, USE(broadcast_repeats, repeats, size)),
                   LET(ones, FILLED(EMIT("Shape", repeats), 1)),
                   LET(counts, EMIT("SplitToSequence", repeats, ones, AXIS(N(0)))),
                   LET(slices, EMIT("SplitToSequence", piece, ones, AXIS(dim))),
                   EMIT("ConcatFromSequence",
                        CALL("expanding_loop", slices, counts, size, CAST(CONST(N(1)), T(BOOL)),
                             SIZES_BEFORE, SIZES_AFTER, SIZES_WITH(x, dim, N(-1))),
                        AXIS(dim))));

#define SLICES_ARE_STATIC ALL(POSITIVE(SIZE(x, dim)), LESS(N(1), SIZE(repeats, N(0))))
/* onnxruntime's optimizer takes an Expand from 1 to a constant 0 for one that does nothing. */
#define SLICES_EXPAND                                                                              \
    ALL(EQUAL(RANK(repeats), N(1)), NEVER_EMPTY(OTHER_SIZES(x, dim)),                              \
        NOT(ALL(SLICES_ARE_STATIC, CALL("may_fold_to_zero", repeats))))

static const lk_procedure repeat_along = PROCEDURE(
    "repeat_along", TAKES(x, repeats, dim, flatten),
    RULE("one count for all, and no other dim that can be empty",
         WHEN(IS_SINGLE(repeats), KNOWN(TYPE(x)), KNOWN(RANK(x)),
              ANY(flatten, EQUAL(RANK(x), N(2)), NEVER_EMPTY(OTHER_SIZES(x, dim)))),
         CALL("repeat_each_alike", USE(flattened, x, flatten), repeats, TENSOR(dim, T(INT64)))),
    RULE("a count for each of a static number of slices", WHEN(SLICES_EXPAND, SLICES_ARE_STATIC),
         USE(expand_each, USE(flattened, USE(flattened, x, flatten), flatten), repeats, dim)),
    /* That graph goes by the sizes that the input had before it was flattened. */
    RULE("a count for each of a dynamic number of slices, which is never 0",
         WHEN(SLICES_EXPAND, SPLITS_TO_SEQUENCE(x), ANY(NOT(flatten), EQUAL(RANK(x), N(1))),
              ANY(POSITIVE(SIZE(x, dim)), LESS(N(1), SIZE(repeats, N(0)))), NOT(IS_IN_A_FUNCTION)),
         USE(expand_in_a_loop, x, repeats, dim, flatten)),
    RULE("any other input, flattened", flatten,
         USE(lk_gather_repeats, SQUEEZE(EMIT("Flatten", x, AXIS(N(0))), N(0)), repeats, dim)),
    RULE("any other input", OTHERWISE, USE(lk_gather_repeats, x, repeats, dim)));

static const lk_procedure repeat_interleave = PROCEDURE(
    "repeat_interleave", TAKES(x, repeats, dim),
    /* This overload's second argument is the size of its output. */
    RULE("the counts alone", ANY(NOT(GIVEN(repeats)), EQUAL(LENGTH(SOURCE_INPUTS), N(2))),
         CAST(USE(lk_run_indices, CAST(x, T(INT64))), ANY(TYPE(x), T(INT64)))),
    RULE("no dim", UNKNOWN(dim), USE(repeat_along, x, repeats, N(0), N(1))),
    RULE("a dim of a known rank", RANK(x), USE(repeat_along, x, repeats, FROM_FRONT(dim, x), N(0))),
    RULE("a dim of an unknown rank", OTHERWISE, USE(lk_gather_repeats, x, repeats, dim)));

const lk_operator lk_repeat_operators[] = {
    {"aten::repeat_interleave", TAKES(x, repeats, DECODED(dim)),
     USE(repeat_interleave, x, repeats, dim)},
    {0},
};
