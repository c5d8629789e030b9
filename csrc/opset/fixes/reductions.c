/* Reductions, sorting and counting. */
#include "opset/fixes/notation.h"

NAME(op);
NAME(result);
NAME(self);
NAME(inp);
NAME(x);
NAME(dim);
NAME(dims);
NAME(axis);
NAME(keepdim);
NAME(dtype);
NAME(ord);
NAME(correction);
NAME(count);
NAME(descending);
NAME(rows);
NAME(starts);
NAME(is_new);
NAME(weights);
NAME(minlength);
NAME(bins);
NAME(min);
NAME(max);
NAME(is_flat);
NAME(places);

#define DIMS_OR_ALL(listed, value) ANY(listed, AXES_OF(value))
#define NOT_A_NUMBER SUBTRACT(INFINITE, INFINITE)

/* Adds each weight to its place in a vector of zeros. */
static const lk_procedure tally =
    PROCEDURE("tally", TAKES(places, weights, count),
              RULE("always", OTHERWISE,
                   EMIT("ScatterElements", FULL(N(0), weights, LIST(count)), places, weights,
                        WITH("reduction_s", TEXT("add")))));

/* The runs of equal rows: their first rows, each row's run, and their lengths. */
static const lk_procedure runs =
    PROCEDURE("runs", TAKES(x, dim),
              RULE("always", OTHERWISE, LET(count, EXTENT(x, dim)),
                   LET(rows, Gather(x, Max(Sub(UP_TO(count), N(1)), N(0)), dim)),
                   LET(is_new, CAST(Not(Equal(x, rows)), T(INT64))),
                   LET(is_new, IF(LESS(N(1), RANK(x)),
                                  Reduce("Sum", is_new, WITHOUT(AXES_OF(x), dim), N(0)), is_new)),
                   LET(is_new, Or(Greater(is_new, N(0)), Equal(UP_TO(count), N(0)))),
                   LET(starts, SQUEEZE(EMIT("NonZero", is_new), N(0))),
                   LET(places, Concat(N(0), starts, LIST(count))),
                   LIST(Gather(x, starts, dim),
                        Sub(EMIT("CumSum", CAST(is_new, T(INT64)), AS(N(0), T(INT64))), N(1)),
                        Sub(Slice(places, N(1), N(INT64_MAX), N(0)), starts))));

const lk_fix lk_reduction_fixes[] = {
    FIX("scalar_reduction", "amax amin prod.dim_int all.dim all.dims any.dim any.dims",
        "gives the dim of a scalar to ONNX, which has none", IS_SCALAR(self),
        IF(ONE_OF(op, TEXT("amax"), TEXT("amin"), TEXT("prod.dim_int")), self, AS(self, T(BOOL)))),
    FIX("scalar_reduction", "topk", "gives the dim of a scalar to ONNX, which has none",
        IS_SCALAR(self), LIST(self, AS(N(0), T(INT64)))),
    FIX("absent_dims", "all.dims any.dims",
        "reduces everything for `dim=()`, where torch reduces nothing", EQUAL(dim, EMPTY_LIST),
        AS(self, T(BOOL))),
    FIX("absent_dims", "amax amin", "refuses a call without `dim`", NOT(dim),
        STOCK(self, AXES_OF(self))),
    FIX("absent_dims", "argmax argmin", "ignores `keepdim` without `dim`",
        WHEN(UNKNOWN(dim), keepdim, LESS(N(1), RANK(self))),
        RESHAPE(STOCK(self), TIMES(RANK(self), N(1)))),
    FIX("absent_dims", "linalg_vector_norm",
        "ignores `keepdim` without `dim`, and is invalid for a scalar",
        ANY(ALL(UNKNOWN(dim), keepdim, RANK(self)), ALL(dim, IS_SCALAR(self))),
        USE(lk_vector_norm, TEXT("stock"), self, ord, dim, keepdim, dtype)),
    FIX("empty_reduction", "any any.dim any.dims",
        "gives True for no elements, as a dynamic axis may have",
        SOME(axis, IF(KNOWN(dim), AS_LIST(dim), AXES_OF(self)), NOT(SIZE(self, axis))),
        LET(x, CAST(AS(self, T(BOOL)), T(INT32))),
        Greater(Reduce("Max", x, IF(KNOWN(dim), AS_LIST(dim), AXES_OF(self)), ANY(keepdim, N(0))),
                N(0))),
    FIX("empty_reduction", "mean mean.dim",
        "gives 0 for no elements in onnxruntime, where torch gives NaN",
        WHEN(IS_EMPTY(self), NOT(IS_EMPTY(result))),
        Add(Reduce("Sum", LIKE(self, result), DIMS_OR_ALL(dim, self), ANY(keepdim, N(0))),
            NOT_A_NUMBER)),
    FIX("dtype_first", "mean.dim",
        "casts to `dtype` last, so a mean of integers is rounded; is invalid for `dim=None`",
        WHEN(RANK(self), ANY(DIFFERENT(TYPE(self), TYPE(result)), NOT(dim))),
        Reduce("Mean", LIKE(self, result), DIMS_OR_ALL(dim, self), keepdim)),
    FIX("dtype_first", "softmax.int special_softmax log_softmax.int special_log_softmax",
        "casts to `dtype` last, which loses precision or is invalid",
        WHEN(dtype, DIFFERENT(TYPE(self), dtype)),
        USE(lk_softmax,
            IF(ONE_OF(op, TEXT("softmax.int"), TEXT("special_softmax")), TEXT("Softmax"),
               TEXT("LogSoftmax")),
            self, dim, dtype)),
    FIX("variance", "prims::var",
        "is invalid without dims, negative where `correction` exceeds the count, and 0 for no "
        "elements",
        ANY(NOT(dims), IS_EMPTY(inp), NOT(ONE_OF(correction, N(0), N(1)))),
        LET(dims, DIMS_OR_ALL(dims, inp)), LET(x, Sub(inp, Reduce("Mean", inp, dims, N(1)))),
        LET(count, Reduce("Prod", Concat(N(0), LIST(N(1)), Gather(Shape(inp), dims, N(0))), NOTHING,
                          N(0))),
        Div(Reduce("Sum", Mul(x, x), dims, N(0)),
            Max(Sub(LIKE(count, x), IF(KNOWN(correction), correction, N(1))), N(0)))),
    FIX("stable_sort", "sort.stable", "refuses `stable=`", ALWAYS,
        IF(IS_SCALAR(self), LIST(self, AS(N(0), T(INT64))),
           EMIT("TopK", self, LIST(EXTENT(self, dim)), AXIS(dim), WITH("largest_i", descending),
                OUTPUTS(N(2))))),
    FIX("unique_consecutive", "unique_consecutive",
        "refuses most types and `dim`, and drops a first element of 2**31 - 1", ALWAYS,
        IF(ALL(KNOWN(dim), DIFFERENT(RANK(result), RANK(self))),
           REFUSE("torch.export has the wrong shape for `dim=-1`; count the dim from the front",
                  self),
           NOTHING),
        IF(KNOWN(dim), USE(runs, self, FROM_FRONT(dim, self)),
           STEPS(LET(x, USE(runs, FLAT(self), N(0))),
                 REPLACED(x, N(1), LIST(RESHAPE(ITEM(x, N(1)), Shape(self))))))),
    FIX("counting", "bincount", "refuses `weights`", KNOWN(weights), LET(x, AS(self, T(INT64))),
        USE(tally, x, LIKE(weights, result),
            Max(Add(Reduce("Max", Concat(N(0), x, LIST(N(-1))), NOTHING, N(0)), N(1)), minlength))),
    FIX("counting", "histc", "refuses to take the range from the data", EQUAL(min, max),
        LET(x, FLAT(WIDE(self))), LET(min, Reduce("Min", x, NOTHING, N(0))),
        LET(max, Reduce("Max", x, NOTHING, N(0))), LET(is_flat, LIKE(Equal(min, max), x)),
        LET(min, Sub(min, is_flat)), LET(max, Add(max, is_flat)),
        LET(places, CAST(Div(Mul(Sub(x, min), bins), Sub(max, min)), T(INT64))),
        USE(tally, Max(Min(places, SUBTRACT(bins, N(1))), N(0)), FULL(N(1), x, Shape(x)), bins)),
    {0},
};
