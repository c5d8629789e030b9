/* where, nonzero_numpy and diagonal. */
#include "opset/notation.h"

NAME(condition);
NAME(x);
NAME(y);
NAME(count);
NAME(type);
NAME(result);
NAME(offset);
NAME(dim1);
NAME(dim2);
NAME(others);
NAME(corner);
NAME(length);
NAME(cells);
NAME(dim);
NAME(traced);
NAME(x_at);
NAME(y_at);

#define TRANSPOSE(value, order) EMIT("Transpose", value, WITH("perm_i", order))

static const lk_procedure nonzero = PROCEDURE(
    "nonzero", TAKES(x),
    RULE("a scalar, which counts as a vector", IS_SCALAR(x), USE(nonzero, UNSQUEEZE(x, N(0)))),
    RULE("a type that onnxruntime's NonZero lacks", ONE_OF(TYPE(x), T(DOUBLE), T(INT8), T(INT16)),
         USE(nonzero, CAST(x, T(BOOL)))),
    RULE("a tensor", OTHERWISE, TRANSPOSE(EMIT("NonZero", x), LIST(N(1), N(0)))));

/* torch's promotion: an operand of lower standing counts only if it is of a higher kind. */
static const lk_procedure standing =
    PROCEDURE("standing", TAKES(x), RULE("a tensor", NOT(IS_SCALAR(x)), N(2)),
              RULE("a Python number",
                   WHEN(ONE_OF(TYPE(x), T(BOOL), T(INT64), T(DOUBLE)), KNOWN(CONSTANT(x))), N(0)),
              RULE("a scalar tensor", OTHERWISE, N(1)));

static const lk_procedure own_type = PROCEDURE(
    "own_type", TAKES(x),
    RULE("a Python float", WHEN(EQUAL(TYPE(x), T(DOUBLE)), NOT(USE(standing, x))), DEFAULT_FLOAT),
    RULE("anything else", OTHERWISE, TYPE(x)));

static const lk_procedure common_type = PROCEDURE(
    "common_type", TAKES(x, y),
    RULE("the second stands higher", LESS(USE(standing, x), USE(standing, y)),
         USE(common_type, y, x)),
    RULE("the first stands higher, and its kind is no lower",
         WHEN(LESS(USE(standing, y), USE(standing, x)), KNOWN(TYPE(y)), DIFFERENT(TYPE(x), T(BOOL)),
              ANY(IS_FLOATING(TYPE(x)), NOT(IS_FLOATING(TYPE(y))))),
         TYPE(x)),
    RULE("both count", OTHERWISE, PROMOTED(USE(own_type, x), USE(own_type, y))));

#define IS_FLOATING_TENSOR(value) ALL(NOT(IS_SCALAR(value)), IS_FLOATING(TYPE(value)))

#define IS_MADE_OF_SIZES(at) CALL("is_made_of_sizes", ITEM(SOURCE_INPUTS, at))

/* A trace holds a size as a scalar tensor, but eager has a Python number, which stands lower. */
static const lk_procedure beside_a_size =
    PROCEDURE("beside_a_size", TAKES(x, y, x_at, y_at),
              RULE("a scalar tensor, and a size whose kind is no higher",
                   WHEN(EQUAL(USE(standing, x), N(1)), IS_SCALAR(y), DIFFERENT(TYPE(x), T(BOOL)),
                        ANY(IS_FLOATING(TYPE(x)), NOT(IS_FLOATING(TYPE(y)))),
                        IS_MADE_OF_SIZES(y_at), NOT(IS_MADE_OF_SIZES(x_at))),
                   TYPE(x)),
              RULE("any other operands", OTHERWISE, NOTHING));

/* The graph does not tell a constant scalar tensor from a Python number, but the traced type does.
 * It counts for nothing else: a function may have been traced earlier, at another dtype. */
static const lk_procedure result_type =
    PROCEDURE("result_type", TAKES(x, y, traced),
              RULE("traced with scalars that were tensors",
                   WHEN(traced, EQUAL(traced, PROMOTED(TYPE(x), TYPE(y))),
                        ANY(ALL(IS_SCALAR(x), IS_SCALAR(y)),
                            ALL(EQUAL(traced, T(DOUBLE)),
                                NOT(ANY(IS_FLOATING_TENSOR(x), IS_FLOATING_TENSOR(y)))))),
                   traced),
              RULE("any other operands", OTHERWISE, ANY(USE(common_type, x, y), traced)));

#define WHERE_IN(wide)                                                                             \
    CAST(EMIT("Where", condition, CAST(CAST(x, type), wide), CAST(CAST(y, type), wide)), type)

/* `result` is stock's node, whose operands the exporter promotes later, by rules of its own. */
static const lk_procedure choose = PROCEDURE(
    "choose", TAKES(condition, x, y, type, result),
    RULE("a type that onnxruntime's Where lacks", ONE_OF(type, T(BOOL), T(INT16)),
         WHERE_IN(T(INT32))),
    RULE("bfloat16, before Where has it", WHEN(EQUAL(type, T(BFLOAT16)), LESS(OPSET, N(16))),
         WHERE_IN(T(FLOAT))),
    RULE("the exporter promotes as torch does",
         ANY(UNKNOWN(type), UNKNOWN(TYPE(result)), EQUAL(TYPE(result), type)), result),
    /* The exporter takes any scalar double for a Python float, but leaves vectors alone. */
    RULE("it would narrow two scalars", WHEN(IS_SCALAR(x), IS_SCALAR(y), IS_SCALAR(condition)),
         SQUEEZE(EMIT("Where", condition, UNSQUEEZE(CAST(x, type), N(0)), CAST(y, type)), N(0))),
    RULE("it would give another type", OTHERWISE,
         EMIT("Where", condition, EMIT("Expand", CAST(x, type), EMIT("Shape", condition)),
              CAST(y, type))));

static const lk_procedure where = PROCEDURE(
    "where", TAKES(condition, x, y, count),
    RULE("a condition that is not boolean", DIFFERENT(TYPE(condition), T(BOOL)),
         USE(where, CAST(condition, T(BOOL)), x, y, count)),
    RULE("a condition alone", UNKNOWN(x), LET(result, USE(nonzero, condition)),
         /* Dead, as in stock's graph, but the names that follow depend on it. */
         CONST(N(1)), USE(lk_unbind, result, N(1), count)),
    RULE("two operands", OTHERWISE,
         USE(choose, condition, x, y,
             ANY(USE(beside_a_size, x, y, N(1), N(2)), USE(beside_a_size, y, x, N(2), N(1)),
                 USE(result_type, x, y, TYPE(SOURCE_OUTPUT))),
             EMIT("Where", condition, x, y))));

static const lk_procedure first_cell = PROCEDURE(
    "first_cell", TAKES(offset),
    RULE("below the main diagonal", LESS(offset, N(0)), LIST(SUBTRACT(N(0), offset), N(0))),
    RULE("on or above it", OTHERWISE, LIST(N(0), offset)));

#define ROOM(dim, at) EMIT("Sub", RUNTIME_SIZE(x, CONST(dim)), CONST(ITEM(corner, N(at))))

/* Picks the cells and does no arithmetic on them, so that every value and type survives. */
const lk_procedure lk_diagonal = PROCEDURE(
    "diagonal", TAKES(x, offset, dim1, dim2),
    RULE("an unknown rank", UNKNOWN(RANK(x)),
         REFUSE("the input's rank must be known at export", x)),
    RULE("a known rank", OTHERWISE, LET(dim1, FROM_FRONT(dim1, x)), LET(dim2, FROM_FRONT(dim2, x)),
         LET(others, WITHOUT(WITHOUT(RANGE(N(0), RANK(x)), dim1), dim2)),
         LET(corner, USE(first_cell, offset)),
         LET(length, EMIT("Max", EMIT("Min", ROOM(dim1, 0), ROOM(dim2, 1)), CONST(N(0)))),
         LET(cells, EMIT("Add", UNSQUEEZE(COUNT_TO(length), N(1)), CONST(corner))),
         LET(result, EMIT("GatherND", TRANSPOSE(x, ADD(LIST(dim1, dim2), others)), cells)),
         SHAPED(TRANSPOSE(result, ADD(RANGE(N(1), SUBTRACT(RANK(x), N(1))), LIST(N(0)))), x,
                ANY(ALL(NOT(ALL_KNOWN(SIZES(x))), HAS_FIXED_SHAPE(x), SIZES(SOURCE_OUTPUT)),
                    ADD(EACH(dim, others, SIZE(x, dim)), LIST(NOTHING))))));

const lk_operator lk_select_operators[] = {
    {"aten::where", TAKES(condition, x, y, DECODED(count)), USE(where, condition, x, y, count)},
    {"aten::nonzero_numpy", TAKES(x, DECODED(count)), USE(lk_unbind, USE(nonzero, x), N(1), count)},
    {"aten::diagonal", TAKES(x, DECODED(offset), DECODED(dim1), DECODED(dim2)),
     USE(lk_diagonal, x, offset, dim1, dim2)},
    {0},
};
