/* Fake quantization, and the quantized linear and convolution layers. */
#include "opset/notation.h"

NAME(x);
NAME(scale);
NAME(zero);
NAME(axis);
NAME(low);
NAME(high);
NAME(type);
NAME(level);
NAME(floor_level);
NAME(weight);
NAME(bias);
NAME(stride);
NAME(padding);
NAME(output_padding);
NAME(dilation);
NAME(groups);
NAME(relu);
NAME(channels);

#define WITHIN(least, most) ALL(NOT(LESS(low, N(least))), NOT(LESS(N(most), high)))
#define FRACTIONAL_ZERO ALL(KNOWN(axis), IS_FLOATING(TYPE(zero)))

static const lk_procedure clamp = PROCEDURE(
    "clamp", TAKES(x, low, high, type),
    RULE("the type's whole range", EQUAL(SUBTRACT(high, low), N(255)), x),
    RULE("a range from 0", EQUAL(low, N(0)),
         EMIT("Clip", x, CALL_NAMED(TEXT("no_input")), CONST_OF(high, type))),
    RULE("any other range", OTHERWISE, EMIT("Clip", x, CONST_OF(low, type), CONST_OF(high, type))));

static const lk_procedure float_scale =
    PROCEDURE("float_scale", TAKES(scale, axis),
              RULE("a float already", ANY(KNOWN(axis), EQUAL(TYPE(scale), T(FLOAT))), scale),
              RULE("a Python number", OTHERWISE, CAST(scale, T(FLOAT))));

static const lk_procedure round_trip = PROCEDURE(
    "round_trip", TAKES(x, scale, zero, axis, low, high, type),
    RULE(
        "always", OTHERWISE, LET(zero, CAST(zero, type)), LET(scale, USE(float_scale, scale, axis)),
        LET(level, USE(clamp, EMIT("QuantizeLinear", x, scale, zero, AXIS(axis)), low, high, type)),
        EMIT("DequantizeLinear", level, scale, zero, AXIS(axis))));

/* A scale or a zero point as floats that broadcast against `x`. */
static const lk_procedure against = PROCEDURE(
    "against", TAKES(level, x, axis),
    RULE("one for the tensor", UNKNOWN(axis), AS_SCALAR(CAST(level, T(FLOAT)))),
    RULE("an unknown rank", UNKNOWN(RANK(x)),
         REFUSE("with this range or zero point, the input's rank must be known at export", x)),
    RULE("one for each channel", OTHERWISE,
         CALL("reshape", CAST(level, T(FLOAT)),
              ADD(LIST(N(-1)),
                  TIMES(SUBTRACT(SUBTRACT(RANK(x), FROM_FRONT(axis, x)), N(1)), N(1))))));

static const lk_procedure rounded =
    PROCEDURE("rounded", TAKES(x, zero, type),
              RULE("a fractional zero point is added first", IS_FLOATING(type),
                   EMIT("Round", EMIT("Add", x, zero))),
              RULE("an integer is added last", OTHERWISE, EMIT("Add", EMIT("Round", x), zero)));

static const lk_procedure compute_levels = PROCEDURE(
    "compute_levels", TAKES(x, scale, zero, axis, low, high),
    RULE("one float zero point, which torch truncates",
         WHEN(UNKNOWN(axis), IS_FLOATING(TYPE(zero))),
         USE(compute_levels, x, scale, CAST(zero, T(INT32)), axis, low, high)),
    RULE("any other zero point", OTHERWISE, LET(type, TYPE(zero)),
         LET(scale, USE(against, scale, x, axis)), LET(zero, USE(against, zero, x, axis)),
         LET(level, EMIT("Mul", x, CAST(EMIT("Reciprocal", scale), ANY(TYPE(x), T(FLOAT))))),
         LET(level, USE(rounded, level, CAST(zero, ANY(TYPE(x), T(FLOAT))), type)),
         LET(level, CAST(level, T(FLOAT))), LET(floor_level, CONST_OF(low, T(FLOAT))),
         /* As in torch, NaN goes to the lowest level. */
         LET(level, EMIT("Where", EMIT("Greater", level, floor_level),
                         EMIT("Min", level, CONST_OF(high, T(FLOAT))), floor_level)),
         EMIT("Mul", EMIT("Sub", level, zero), scale)));

const lk_procedure lk_fake_quantize = PROCEDURE(
    "fake_quantize", TAKES(x, scale, zero, axis, low, high),
    RULE("a 16-bit float", ONE_OF(TYPE(x), T(FLOAT16), T(BFLOAT16)),
         CAST(USE(lk_fake_quantize, CAST(x, T(FLOAT)), scale, zero, axis, low, high), TYPE(x))),
    RULE("a double", EQUAL(TYPE(x), T(DOUBLE)),
         CAST(USE(compute_levels, x, scale, zero, axis, low, high), T(DOUBLE))),
    RULE("a range within uint8", WHEN(WITHIN(0, 255), NOT(FRACTIONAL_ZERO)),
         USE(round_trip, x, scale, zero, axis, low, high, T(UINT8))),
    RULE("a range within int8", WHEN(WITHIN(-128, 127), NOT(FRACTIONAL_ZERO)),
         USE(round_trip, x, scale, zero, axis, low, high, T(INT8))),
    RULE("a wider range, or a fractional zero point", OTHERWISE,
         USE(compute_levels, x, scale, zero, axis, low, high)));

/* Stock's helper gives (the floats, the scale, the zero point, the axis). */
#define DEQUANTIZED(value) CALL("dequantize", value)
#define FLOATS(dequantized) ITEM(dequantized, N(0))
#define SCALE(dequantized) ITEM(dequantized, N(1))

/* For a missing bias the exporter makes up zeros, one for each row of the weight. A transposed
 * convolution's rows are its input's channels. */
static const lk_procedure float_bias = PROCEDURE(
    "float_bias", TAKES(bias, x, weight, channels),
    RULE("made up, with the wrong length",
         WHEN(KNOWN(channels), KNOWN(SIZE(bias, N(0))), DIFFERENT(SIZE(bias, N(0)), channels)),
         NOTHING),
    RULE("a bias", OTHERWISE,
         FLOATS(DEQUANTIZED(
             CALL("requantize_bias", bias, SCALE(x), SCALE(weight), ITEM(weight, N(3)))))));

static const lk_procedure finish =
    PROCEDURE("finish", TAKES(x, relu, scale, zero),
              RULE("with relu", relu, CALL("quantize", CALL("relu", x), scale, zero)),
              RULE("without", OTHERWISE, CALL("quantize", x, scale, zero)));

/* Each layer runs in floats, between a DequantizeLinear and a QuantizeLinear. */
#define LAYER(fused, outputs, call)                                                                \
    STEPS(LET(x, DEQUANTIZED(x)), LET(weight, DEQUANTIZED(weight)),                                \
          LET(bias, USE(float_bias, bias, x, weight, outputs)),                                    \
          USE(finish, call, N(fused), scale, zero))
#define OPERANDS FLOATS(x), FLOATS(weight), bias

#define LINEAR(name, fused)                                                                        \
    {"quantized::" name, TAKES(x, weight, bias, scale, zero),                                      \
     LAYER(fused, NOTHING, CALL("linear", OPERANDS))}
#define CONV(name, helper, fused)                                                                  \
    {"quantized::" name, TAKES(x, weight, bias, stride, padding, dilation, groups, scale, zero),   \
     LAYER(fused, NOTHING, CALL(helper, OPERANDS, stride, padding, dilation, groups))}
#define CONV_TRANSPOSE(name)                                                                       \
    {"quantized::" name,                                                                           \
     TAKES(x, weight, bias, stride, padding, output_padding, dilation, DECODED(groups), scale,     \
           zero),                                                                                  \
     LAYER(0, MULTIPLY(SIZE(FLOATS(weight), N(1)), groups),                                        \
           CALL(name, OPERANDS, stride, padding, output_padding, groups, dilation))}

const lk_operator lk_quantize_operators[] = {
    {"aten::fake_quantize_per_tensor_affine", TAKES(x, scale, zero, DECODED(low), DECODED(high)),
     USE(lk_fake_quantize, x, scale, zero, NOTHING, low, high)},
    {"aten::fake_quantize_per_channel_affine",
     TAKES(x, scale, zero, DECODED(axis), DECODED(low), DECODED(high)),
     USE(lk_fake_quantize, x, scale, zero, axis, low, high)},
    LINEAR("linear", 0),
    LINEAR("linear_relu", 1),
    CONV("conv1d", "conv1d", 0),
    CONV("conv2d", "conv2d", 0),
    CONV("conv3d", "conv3d", 0),
    CONV("conv1d_relu", "conv1d", 1),
    CONV("conv2d_relu", "conv2d", 1),
    CONV("conv3d_relu", "conv3d", 1),
    CONV_TRANSPOSE("conv_transpose1d"),
    CONV_TRANSPOSE("conv_transpose2d"),
    CONV_TRANSPOSE("conv_transpose3d"),
    {0},
};
