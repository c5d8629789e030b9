/* softmax, log_softmax, the norms and sum. */
#include "opset/notation.h"

NAME(op);
NAME(x);
NAME(dim);
NAME(dims);
NAME(keepdim);
NAME(dtype);
NAME(type);
NAME(norm);
NAME(order);

/* An empty list means every dim, and a scalar's only dim is one that ONNX does not have. */
#define MEANS_ALL(dims, x) ANY(UNKNOWN(dims), EQUAL(CONSTANT(dims), EMPTY_LIST), IS_SCALAR(x))
/* A direct caller may give a Python list. */
#define AS_VALUE(dims) ANY(ALL(IS_LIST(dims), CONST(dims)), dims)
#define KEEPDIMS(flag) WITH("keepdims_i", ANY(flag, N(0)))

static const lk_procedure convert = PROCEDURE(
    "convert", TAKES(x, type),
    RULE("no type is asked for, or it has that type", ANY(UNKNOWN(type), EQUAL(TYPE(x), type)), x),
    RULE("another type", OTHERWISE, CAST(x, type)));

/* torch converts the input before it computes. */
static const lk_procedure operand = PROCEDURE(
    "operand", TAKES(x, type),
    RULE("rounded to bfloat16, which torch computes with in float",
         WHEN(EQUAL(type, T(BFLOAT16)), DIFFERENT(TYPE(x), type)), CAST(CAST(x, type), T(FLOAT))),
    RULE("another dtype", OTHERWISE, CAST(x, type)));

static const lk_procedure normalize = PROCEDURE(
    "normalize", TAKES(op, x, dim),
    RULE("a scalar", IS_SCALAR(x), SQUEEZE(EMIT_NAMED(op, UNSQUEEZE(x, N(0)), AXIS(N(0))), N(0))),
    RULE("a tensor", OTHERWISE, EMIT_NAMED(op, x, AXIS(dim))));

const lk_procedure lk_softmax = PROCEDURE(
    "softmax", TAKES(op, x, dim, type), RULE("no dtype", UNKNOWN(type), USE(normalize, op, x, dim)),
    RULE("the input's own dtype", EQUAL(TYPE(x), type), CAST(USE(normalize, op, x, dim), type)),
    RULE("another dtype", OTHERWISE,
         USE(convert, USE(normalize, op, USE(operand, x, type), dim), type)));

static const lk_procedure frobenius_norm =
    PROCEDURE("frobenius_norm", TAKES(x, dims, keepdim),
              RULE("a scalar", IS_SCALAR(x), EMIT("ReduceL2", x, KEEPDIMS(N(0)))),
              RULE("every dim", MEANS_ALL(dims, x), EMIT("ReduceL2", x, KEEPDIMS(keepdim))),
              RULE("some dims", OTHERWISE,
                   EMIT("Sqrt", EMIT("ReduceSum", EMIT("Mul", x, x), AS_VALUE(dims),
                                     KEEPDIMS(keepdim), WITH("noop_with_empty_axes_i", N(0))))));

/* torch.norm(x, "fro") is traced as this. `norm` is stock's helper, which ignores `keepdim` when
 * it reduces every dim. */
const lk_procedure lk_vector_norm =
    PROCEDURE("vector_norm", TAKES(norm, x, order, dims, keepdim, dtype),
              RULE("the dim of a scalar", WHEN(dims, IS_SCALAR(x)),
                   USE(lk_vector_norm, norm, x, order, NOTHING, keepdim, dtype)),
              RULE("every dim, kept", WHEN(UNKNOWN(dims), keepdim, NOT(IS_SCALAR(x))),
                   LET(norm, CALL_NAMED(norm, x, order, dims, N(0), dtype)),
                   SHAPED(EMIT("Expand", norm, FILLED(EMIT("Shape", EMIT("Shape", x)), 1)), norm,
                          TIMES(RANK(x), N(1)))),
              RULE("any other", OTHERWISE, CALL_NAMED(norm, x, order, dims, keepdim, dtype)));

static const lk_procedure reduce = PROCEDURE(
    "reduce", TAKES(op, x, dims, keepdim),
    RULE("complex numbers", ONE_OF(TYPE(x), T(COMPLEX64), T(COMPLEX128)),
         REFUSE("ONNX has no reduction of complex numbers", x)),
    RULE("booleans and narrow integers",
         WHEN(KNOWN(TYPE(x)), NOT(IS_FLOATING(TYPE(x))), DIFFERENT(TYPE(x), T(INT64))),
         USE(reduce, op, CAST(x, T(INT64)), dims, keepdim)),
    /* The graph's None is an input that is left out. */
    RULE("every dim", WHEN(ANY(GIVEN(dims), UNKNOWN(dims)), MEANS_ALL(dims, x)),
         EMIT_NAMED(op, x, KEEPDIMS(keepdim))),
    RULE("some dims, or `dim=None`", OTHERWISE, EMIT_NAMED(op, x, dims, KEEPDIMS(keepdim))));

static const lk_procedure sum =
    PROCEDURE("sum", TAKES(op, x, dims, keepdim, type),
              RULE("no dtype", UNKNOWN(type), USE(reduce, op, x, dims, keepdim)),
              RULE("a dtype", OTHERWISE,
                   USE(convert, USE(reduce, op, USE(operand, x, type), dims, keepdim), type)));

#define SOFTMAX(name, onnx)                                                                        \
    {name, TAKES(x, DECODED(dim), DECODED(dtype)),                                                 \
     USE(lk_softmax, TEXT(onnx), x, dim, ONNX_TYPE(dtype))}

const lk_operator lk_reduce_operators[] = {
    SOFTMAX("aten::softmax", "Softmax"),
    SOFTMAX("aten::log_softmax", "LogSoftmax"),
    {"aten::frobenius_norm", TAKES(x, dims, DECODED(keepdim)),
     USE(frobenius_norm, x, dims, keepdim)},
    {"aten::linalg_vector_norm", TAKES(norm, x, order, dims, keepdim, dtype),
     USE(lk_vector_norm, norm, x, order, dims, keepdim, dtype)},
    {"aten::sum", TAKES(x, dims, DECODED(keepdim), DECODED(dtype), op),
     USE(sum, ANY(op, TEXT("ReduceSum")), x, dims, keepdim, ONNX_TYPE(dtype))},
    {0},
};
