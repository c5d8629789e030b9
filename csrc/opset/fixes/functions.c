/* Elementwise functions whose textbook formula overflows, cancels or misses a case. */
#include "opset/fixes/notation.h"

NAME(op);
NAME(result);
NAME(self);
NAME(other);
NAME(x);
NAME(y);
NAME(u);
NAME(turn);
NAME(dim);
NAME(axes);
NAME(step);
NAME(eps);
NAME(alpha);
NAME(scale);
NAME(input_scale);
NAME(negative_slope);
NAME(approximate);

#define INPUT LET(x, LIKE(self, result)), LET(x, WIDE(x))
#define INPUTS INPUT, LET(y, LIKE(LIKE(other, result), x))
#define LN2 R(0.69314718055994530942)

/* These two scale the plain formula by the share of x that its rounding has kept. */
static const lk_procedure log_of_1_plus = PROCEDURE(
    "log_of_1_plus", TAKES(x),
    RULE("always", OTHERWISE, LET(u, Add(x, N(1))),
         Where(Or(Equal(u, N(1)), Equal(u, INFINITE)), x, Mul(Log(u), Div(x, Sub(u, N(1)))))));

static const lk_procedure exp_minus_1 = PROCEDURE(
    "exp_minus_1", TAKES(x),
    RULE("always", OTHERWISE, LET(u, Exp(x)), LET(y, Sub(u, N(1))),
         Where(Less(Abs(x), R(0.5)), Where(Equal(u, N(1)), x, Mul(y, Div(x, Log(u)))), y)));

/* Two equal infinities have no difference. */
static const lk_procedure log_of_sum =
    PROCEDURE("log_of_sum", TAKES(x, y),
              RULE("always", OTHERWISE, LET(u, Where(Equal(x, y), N(0), Abs(Sub(x, y)))),
                   Add(Max(x, y), USE(log_of_1_plus, Exp(Neg(u))))));

static const lk_procedure has_minus =
    PROCEDURE("has_minus", TAKES(x),
              RULE("a float, whose zero has a sign", IS_FLOAT(x),
                   Or(Less(x, N(0)), Less(EMIT("Reciprocal", x), N(0)))),
              RULE("an integer", OTHERWISE, Less(AS(x, T(INT64)), N(0))));

/* Laplace's continued fraction for exp(x * x) * erfc(x), which converges fast from 2.5 on. */
static const lk_procedure scaled_tail = PROCEDURE(
    "scaled_tail", TAKES(x),
    RULE("always", OTHERWISE, LET(u, x),
         EACH(step, RANGE(N(0), IF(IS_DOUBLE(x), N(48), N(12))),
              LET(u, Add(x, Div(RATIO(SUBTRACT(IF(IS_DOUBLE(x), N(48), N(12)), step), N(2)), u)))),
         Div(R(0.56418958354775628695), u)));

static const lk_procedure exponential_unit = PROCEDURE(
    "exponential_unit", TAKES(x, alpha, scale, input_scale),
    RULE(
        "always", OTHERWISE,
        Mul(Where(Greater(x, N(0)), x, Mul(USE(exp_minus_1, Mul(x, input_scale)), alpha)), scale)));

#define HARD_GATE Div(Min(Max(Add(self, N(3)), N(0)), N(6)), N(6))
#define ROUNDED_ATTRIBUTE "keeps the constants of a float64 activation in float32"

const lk_fix lk_function_fixes[] = {
    FIX("log_sigmoid", "log_sigmoid", "underflows to -inf below about -90", ALWAYS, INPUT,
        Sub(Min(x, N(0)), USE(log_of_1_plus, Exp(Neg(Abs(x)))))),
    FIX("small_argument", "log1p", "adds 1 first, so the result for 1e-9 is 0", ALWAYS, INPUT,
        USE(log_of_1_plus, x)),
    FIX("small_argument", "expm1 special_expm1", "subtracts 1 last, with the same loss", ALWAYS,
        INPUT, USE(exp_minus_1, x)),
    FIX("log_of_sum", "logaddexp", "overflows above about 88", ALWAYS, INPUTS,
        USE(log_of_sum, x, y)),
    FIX("log_of_sum", "logaddexp2", "overflows above 127", ALWAYS, INPUTS,
        Div(USE(log_of_sum, Mul(x, LN2), Mul(y, LN2)), LN2)),
    FIX("log_of_sum", "logcumsumexp",
        "gives -inf before a much larger element, and NaN beside an infinity",
        WHEN(RANK(self), NOT(IS_EMPTY(self))), INPUT, LET(dim, FROM_FRONT(dim, self)),
        LET(axes, REPLACED(REPLACED(AXES_OF(self), dim, LIST(N(0))), N(0), LIST(dim))),
        LET(x, Transpose(x, axes)),
        LET(y, CALL("shaped", FULL(NEGATED(INFINITE), x, SHAPE_FROM(x, N(1))), x,
                    FROM(SIZES(x), N(1)))),
        LET(step, CALL("begin_scan", LIST(y), x)),
        LET(y, USE(log_of_sum, ITEM(step, N(0)), ITEM(step, N(1)))),
        Transpose(ITEM(CALL("end_scan", LIST(y), y, N(0)), N(1)), axes)),
    FIX("erfc_tail", "special_erfcx", "cancels to 0 or NaN above about 4", ALWAYS, INPUT,
        Where(Greater(x, R(2.5)), USE(scaled_tail, x), STOCK(x))),
    FIX("erfc_tail", "erfc special_erfc", "cancels to 0 above about 4", ALWAYS, INPUT,
        Where(Greater(x, R(2.5)), Mul(USE(scaled_tail, x), Exp(Neg(Mul(x, x)))), STOCK(x))),
    FIX("atan2", "atan2", "gives the wrong sign on an axis, and 0 for NaN or two infinities",
        ALWAYS, INPUTS, LET(u, Abs(x)),
        LET(turn, Where(Equal(u, Abs(y)), Mul(LIKE(Greater(u, N(0)), x), R(PI / 4)),
                        EMIT("Atan", Div(u, Abs(y))))),
        LET(turn, Where(USE(has_minus, y), Sub(R(PI), turn), turn)),
        Mul(turn, Where(USE(has_minus, x), LIKE(N(-1), x), N(1)))),
    FIX("negative_zero", "signbit prims::signbit",
        "misses the sign of -0.0, and gives a scalar a dim", ALWAYS, USE(has_minus, self)),
    FIX("nan_argument", "logit", "clamps NaN to `1 - eps`", KNOWN(eps), INPUT,
        Where(IsNaN(x), x, STOCK(x))),
    FIX("nan_argument", "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other",
        "gives 0 for `xlogy(0, nan)`", ALWAYS, INPUTS,
        Where(And(Equal(x, N(0)), Not(IsNaN(y))), N(0), Mul(x, Log(y)))),
    FIX("double_precision", "special_sinc sinc",
        "rounds pi to float32, and is invalid for bfloat16",
        ONE_OF(TYPE(result), T(DOUBLE), T(BFLOAT16)), INPUT, LET(turn, Mul(x, R(PI))),
        Where(Equal(x, N(0)), N(1), Div(EMIT("Sin", turn), turn))),
    FIX("integer_argument", "special_erf special_sinc sinc logcumsumexp",
        "computes in the type of an integer input", NOT(IS_FLOAT(self)), STOCK(LIKE(self, result))),
    FIX("elu_input_scale", "elu", "also scales the positive inputs", DIFFERENT(input_scale, N(1)),
        USE(exponential_unit, WIDE(self), alpha, scale, input_scale)),
    FIX("double_precision", "elu", ROUNDED_ATTRIBUTE, IS_DOUBLE(self),
        USE(exponential_unit, self, alpha, scale, N(1))),
    FIX("double_precision", "celu", ROUNDED_ATTRIBUTE, IS_DOUBLE(self),
        USE(exponential_unit, self, alpha, N(1), RATIO(N(1), alpha))),
    FIX("double_precision", "selu", ROUNDED_ATTRIBUTE, IS_DOUBLE(self),
        USE(exponential_unit, self, R(1.6732632423543772848), R(1.0507009873554804934), N(1))),
    FIX("double_precision", "leaky_relu", ROUNDED_ATTRIBUTE, IS_DOUBLE(self),
        Where(Greater(self, N(0)), self, Mul(self, negative_slope))),
    FIX("double_precision", "hardsigmoid hardswish", ROUNDED_ATTRIBUTE, IS_DOUBLE(self),
        IF(IS_OP("hardswish"), Mul(self, HARD_GATE), HARD_GATE)),
    FIX("double_precision", "gelu", ROUNDED_ATTRIBUTE, IS_DOUBLE(self),
        LET(u, IF(EQUAL(approximate, TEXT("tanh")),
                  EMIT("Tanh", Mul(Add(self, Mul(Mul(Mul(self, self), self), R(0.044715))),
                                   R(0.79788456080286535588))),
                  EMIT("Erf", Mul(self, R(0.70710678118654752440))))),
        Mul(Mul(self, R(0.5)), Add(u, N(1)))),
    {0},
};
