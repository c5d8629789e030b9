/* Division, powers, rounding, signs and comparisons. */
#include "opset/fixes/notation.h"

NAME(op);
NAME(result);
NAME(self);
NAME(other);
NAME(x);
NAME(y);
NAME(rest);
NAME(quotient);
NAME(rounding_mode);
NAME(exponent);
NAME(decimals);
NAME(values);
NAME(step);
NAME(rtol);
NAME(atol);
NAME(equal_nan);
NAME(alpha);
NAME(beta);
NAME(batch1);
NAME(batch2);
NAME(mat1);
NAME(mat2);

#define OPERANDS LET(x, LIKE(self, result)), LET(y, LIKE(other, result))
#define WIDE_OPERANDS OPERANDS, LET(x, WIDE(x)), LET(y, WIDE(y))
#define FMOD(a, b) EMIT("Mod", a, b, WITH("fmod_i", N(1)))
/* Whether a remainder lies on the other side of zero than its divisor. */
#define IS_ACROSS(left, divisor)                                                                   \
    And(Not(Equal(left, N(0))), EMIT("Xor", Less(left, N(0)), Less(divisor, N(0))))

/* Div truncates integers. onnxruntime's truncating Mod goes through doubles. */
static const lk_procedure floor_of_integers = PROCEDURE(
    "floor_of_integers", TAKES(x, y),
    RULE("always", OTHERWISE, LET(quotient, Div(x, y)), LET(rest, Sub(x, Mul(quotient, y))),
         Sub(quotient, LIKE(IS_ACROSS(rest, y), x))));

/* The quotient of what is left after the remainder is a whole number, up to rounding. */
static const lk_procedure floor_of_floats =
    PROCEDURE("floor_of_floats", TAKES(x, y),
              RULE("always", OTHERWISE, LET(rest, FMOD(x, y)),
                   LET(quotient, Sub(Div(Sub(x, rest), y), LIKE(IS_ACROSS(rest, y), x))),
                   Where(Equal(y, N(0)), Div(x, y), EMIT("Round", quotient))));

#define SCAN_STEP(at) ITEM(step, N(at))

/* Squares the base for each bit of the exponent, and wraps around as torch does. */
static const lk_procedure integer_power = PROCEDURE(
    "integer_power", TAKES(x, y),
    RULE("always", OTHERWISE, LET(x, Add(x, Mul(y, N(0)))), LET(y, Expand(y, Shape(x))),
         LET(step, CALL("begin_scan", LIST(FULL(N(1), x, Shape(x)), x, Abs(y)), UP_TO(N(63)))),
         LET(rest, Where(Equal(Mod(SCAN_STEP(2), N(2)), N(1)), SCAN_STEP(1), N(1))),
         LET(step, CALL("end_scan",
                        LIST(Mul(SCAN_STEP(0), rest), Mul(SCAN_STEP(1), SCAN_STEP(1)),
                             Div(SCAN_STEP(2), N(2))),
                        SCAN_STEP(3), N(0))),
         Where(And(Less(y, N(0)), Not(Equal(Abs(x), N(1)))), N(0), SCAN_STEP(0))));

#define NUMBER_AT(position) CALL("promoted_number", N(position))

static const lk_procedure escapes_half =
    PROCEDURE("escapes_half", TAKES(x),
              RULE("always", OTHERWISE,
                   ALL(x, ANY(LESS(MAGNITUDE(x), R(6.2e-5)), LESS(R(65504), MAGNITUDE(x))))));

#define DIVISIONS "div.Tensor_mode div.Scalar_mode floor_divide floor_divide.Scalar"
#define ROUNDS_DOWN                                                                                \
    ANY(EQUAL(rounding_mode, TEXT("floor")), IS_OP("floor_divide"), IS_OP("floor_divide.Scalar"))
#define IS_ROUNDED(number) ALL(IS_REAL(number), REMAINDER(MULTIPLY(number, N(1024)), N(1)))

const lk_fix lk_arithmetic_fixes[] = {
    FIX("integer_division", "div.Tensor_mode div.Scalar_mode floor_divide.Scalar",
        "divides integers in float32, which is inexact above 2**24", WHEN(IS_INTEGER(result)),
        OPERANDS, IF(ROUNDS_DOWN, USE(floor_of_integers, x, y), Div(x, y))),
    FIX("floor_division", DIVISIONS,
        "rounds the quotient of floats first, so `1 // 0.1` is 10; refuses integers by a float",
        WHEN(IS_FLOAT(result), ROUNDS_DOWN), WIDE_OPERANDS, USE(floor_of_floats, x, y)),
    FIX("size_division", "_operator::floordiv", "rounds a negative quotient of sizes toward zero",
        WHEN(IS_INTEGER(result), ANY(CALL("may_be_negative", N(0)), CALL("may_be_negative", N(1)))),
        OPERANDS, USE(floor_of_integers, x, y)),
    FIX("float_remainder",
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor prims::remainder",
        "loses the remainder of a large quotient, and gives NaN for an infinite divisor",
        IS_FLOAT(result), WIDE_OPERANDS, LET(rest, FMOD(x, y)),
        Where(IS_ACROSS(rest, y), Add(rest, y), rest)),
    FIX("size_remainder", "remainder.Scalar", "takes a dynamic size for a constant, or refuses it",
        IS_VALUE(other), OPERANDS, Mod(x, y)),
    FIX("integer_power", "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar",
        "computes in floats, and so is inexact above 2**53 and wrong for a negative exponent",
        WHEN(IS_INTEGER(result), NOT(ONE_OF(exponent, N(0), N(1), N(2), N(3)))),
        USE(integer_power, AS(self, T(INT64)), AS(exponent, T(INT64)))),
    FIX("half_scalar", "mul.Tensor div.Tensor",
        "rounds a Python number to float16, where it may vanish or become infinite",
        WHEN(EQUAL(TYPE(result), T(FLOAT16)), USE(escapes_half, NUMBER_AT(1))),
        EMIT_NAMED(IF(IS_OP("mul.Tensor"), TEXT("Mul"), TEXT("Div")), WIDE(self), NUMBER_AT(1))),
    FIX("rounded_integers", "floor ceil round trunc", "gives integers to an operator for floats",
        IS_INTEGER(self), self),
    FIX("round_decimals", "round.decimals",
        "scales by an inexact power of ten, and overflows in float16",
        WHEN(IS_FLOAT(self), ANY(LESS(decimals, N(0)), IS_HALF(self))), LET(x, WIDE(self)),
        LET(y, EMIT("Pow", AS(N(10), T(DOUBLE)), MAGNITUDE(decimals))), LET(y, LIKE(y, x)),
        IF(LESS(decimals, N(0)), Mul(EMIT("Round", Div(x, y)), y),
           Div(EMIT("Round", Mul(x, y)), y))),
    FIX("sign_of_nan", "sign", "gives NaN for NaN, where torch gives 0", IS_FLOAT(self),
        Sub(LIKE(Greater(self, N(0)), self), LIKE(Less(self, N(0)), self))),
    FIX("sign_of_nan", "heaviside", "gives 1 for NaN", IS_FLOAT(result),
        Where(Equal(self, N(0)), values, LIKE(Greater(self, N(0)), self))),
    FIX("sign_of_nan", "angle", "gives 0 for NaN, and rounds pi for integers", ALWAYS,
        LET(x, LIKE(self, result)), Where(IsNaN(x), x, Mul(LIKE(Less(x, N(0)), x), R(PI)))),
    FIX("infinite_double", "isinf isposinf isneginf", "takes any double above 3.4e38 for infinite",
        IS_DOUBLE(self),
        EMIT("IsInf", self, WITH("detect_positive_i", NOT(IS_OP("isneginf"))),
             WITH("detect_negative_i", NOT(IS_OP("isposinf"))))),
    FIX("closeness", "isclose",
        "rounds the tolerances for integers, and takes any number for close to an infinity", ALWAYS,
        LET(x, IF(IS_FLOAT(self), self, CAST(self, T(FLOAT)))), LET(y, LIKE(other, x)),
        LET(rest, Abs(Sub(x, y))),
        LET(rest,
            And(Less(rest, INFINITE), EMIT("LessOrEqual", rest, Add(Abs(Mul(y, rtol)), atol)))),
        LET(rest, Or(Equal(self, other), rest)),
        IF(equal_nan, Or(rest, And(IsNaN(x), IsNaN(y))), rest)),
    FIX("ignored_addend", "addmv addbmm baddbmm",
        "lets a NaN through from an input that `beta=0` ignores",
        WHEN(EQUAL(beta, N(0)), IS_FLOAT(self)), STOCK(FULL(N(0), self, Shape(self)))),
    FIX("integer_argument", "addbmm", "scales integers by a fraction that torch truncates",
        IS_INTEGER(self),
        Add(Mul(self, beta), Mul(Reduce("Sum", MatMul(batch1, batch2), LIST(N(0)), N(0)), alpha))),
    FIX("double_precision", "addmm", "rounds `alpha` and `beta` to float32",
        WHEN(IS_DOUBLE(result), ANY(IS_ROUNDED(alpha), IS_ROUNDED(beta))),
        LET(x, Mul(MatMul(mat1, mat2), alpha)), IF(beta, Add(x, Mul(self, beta)), x)),
    {0},
};
