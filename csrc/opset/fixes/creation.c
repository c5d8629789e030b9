/* Operators that make a tensor from numbers, or draw one at random. */
#include "opset/fixes/notation.h"

NAME(op);
NAME(result);
NAME(self);
NAME(input);
NAME(x);
NAME(start);
NAME(end);
NAME(step);
NAME(count);
NAME(window_length);
NAME(periodic);
NAME(alpha);
NAME(beta);
NAME(turn);
NAME(mean);
NAME(std);
NAME(p);
NAME(train);
NAME(num_samples);
NAME(replacement);

#define IS_INEXACT(number) ALL(IS_REAL(number), REMAINDER(MULTIPLY(number, N(1024)), N(1)))
#define OR_ELSE(item, fallback) IF(KNOWN(item), item, fallback)
#define COSINE(times) EMIT("Cos", Mul(turn, N(times)))
#define IS_WINDOW(kind) ONE_OF(op, TEXT(kind "_window"), TEXT(kind "_window.periodic"))
#define DRAW(kind, shape) EMIT("Random" kind "Like", Expand(AS(N(0), T(FLOAT)), shape))

const lk_fix lk_creation_fixes[] = {
    FIX("arange", "arange arange.start arange.start_step",
        "counts in float32, which gives another length for a step such as 0.1, and rounds int32 "
        "and float64",
        ANY(ALL(IS_FLOAT(result), SOME(x, LIST(start, end, step), IS_INEXACT(x))),
            ALL(IS_OP("arange.start_step"), ONE_OF(TYPE(result), T(DOUBLE), T(INT32)),
                ANY(IS_DOUBLE(result), NOT(SOME(x, LIST(start, end, step), IS_REAL(x)))))),
        LET(start, AS(ANY(start, N(0)), T(DOUBLE))), LET(step, AS(ANY(step, N(1)), T(DOUBLE))),
        LET(count,
            OR_ELSE(SIZE(result, N(0)),
                    CAST(EMIT("Ceil", Div(Sub(AS(end, T(DOUBLE)), start), step)), T(INT64)))),
        Add(start, Mul(CAST(UP_TO(count), T(DOUBLE)), step))),
    FIX("window",
        "hamming_window hamming_window.periodic hamming_window.periodic_alpha "
        "hamming_window.periodic_alpha_beta "
        "hann_window hann_window.periodic blackman_window blackman_window.periodic",
        "has ONNX's coefficients for Hamming's window and not torch's, gives no 1 for a length of "
        "1, and refuses `periodic`",
        ANY(NOT(ANY(IS_OP("hann_window"), IS_OP("blackman_window"))), EQUAL(window_length, N(1))),
        LET(count, Sub(window_length, EQUAL(periodic, N(0)))),
        LET(turn,
            Div(Mul(CAST(UP_TO(window_length), T(DOUBLE)), R(2 * PI)), CAST(count, T(DOUBLE)))),
        LET(turn, IF(IS_DOUBLE(result), turn, CAST(turn, T(FLOAT)))),
        LET(x, IF(IS_WINDOW("blackman"),
                  Add(Sub(R(0.42), Mul(COSINE(1), R(0.5))), Mul(COSINE(2), R(0.08))),
                  IF(IS_WINDOW("hann"), Sub(R(0.5), Mul(COSINE(1), R(0.5))),
                     Sub(OR_ELSE(alpha, R(0.54)), Mul(COSINE(1), OR_ELSE(beta, R(0.46))))))),
        Where(Equal(window_length, N(1)), N(1), x)),
    FIX("random_draws", "normal.float_Tensor normal.Tensor_Tensor",
        "draws once for all the elements that share a mean",
        ANY(IS_NUMBER(mean), NOT(CALL("have_one_shape", mean, std))), LET(x, LIKE(std, result)),
        LET(mean, LIKE(mean, result)),
        Add(mean, Mul(x, LIKE(DRAW("Normal", Shape(Add(mean, x))), x)))),
    FIX("random_draws", "geometric", "is invalid for integers", ALWAYS,
        LET(x, Log(Max(DRAW("Uniform", Shape(self)), R(1e-30)))),
        Add(Floor(Div(x, LIKE(Log(AS(SUBTRACT(N(1), p), T(DOUBLE))), x))), N(1))),
    FIX("random_draws", "normal_functional", "gives a scalar a dim", IS_SCALAR(self),
        RESHAPE(STOCK(self), EMPTY_LIST)),
    /* The largest of weight / an exponential draw are a sample without replacement. */
    FIX("random_draws", "multinomial", "draws with replacement, and drops the dim of a single draw",
        ANY(ALL(NOT(replacement), DIFFERENT(num_samples, N(1))),
            ALL(EQUAL(RANK(self), N(1)), EQUAL(num_samples, N(1)))),
        LET(x, Div(AS(self, T(FLOAT)), Neg(Log(Max(DRAW("Uniform", Shape(self)), R(1e-30)))))),
        ITEM(EMIT("TopK", x, LIST(num_samples), OUTPUTS(N(2))), N(1))),
    FIX("full_dropout", "dropout native_dropout", "gives Dropout a ratio of 1, which it refuses",
        WHEN(EQUAL(p, N(1)), DIFFERENT(train, N(0))), LET(x, Mul(input, N(0))),
        IF(IS_OP("dropout"), x, LIST(x, Expand(AS(N(0), T(BOOL)), Shape(x))))),
    {0},
};
