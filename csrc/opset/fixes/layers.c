/* Convolutions, normalizations, resizing and quantization. */
#include "opset/fixes/notation.h"

NAME(op);
NAME(self);
NAME(input);
NAME(x);
NAME(weight);
NAME(bias);
NAME(stride);
NAME(padding);
NAME(dilation);
NAME(transposed);
NAME(output_padding);
NAME(spatial);
NAME(at);
NAME(axes);
NAME(mean);
NAME(variance);
NAME(count);
NAME(running_mean);
NAME(running_var);
NAME(training);
NAME(use_input_stats);
NAME(momentum);
NAME(eps);
NAME(normalized_shape);
NAME(scale);
NAME(scales);
NAME(scales_d);
NAME(scales_h);
NAME(scales_w);
NAME(scale_factors);
NAME(align_corners);
NAME(factor);
NAME(factors);
NAME(output_size);
NAME(is_cubic);
NAME(zero_point);
NAME(axis);
NAME(quant_min);
NAME(quant_max);
NAME(dtype);

#define SPATIAL SUBTRACT(RANK(weight), N(2))
#define EXPANDED(list) PER_AXIS(list, SPATIAL)
#define IS_SHORT(list) LESS(LENGTH(list), SPATIAL)
#define PER_CHANNEL(vector) ALONG(LIKE(vector, x), SUBTRACT(RANK(x), N(2)))

static const lk_procedure affine =
    PROCEDURE("affine", TAKES(x, weight, bias),
              RULE("always", OTHERWISE, LET(scale, IF(weight, Mul(x, PER_CHANNEL(weight)), x)),
                   IF(bias, Add(scale, PER_CHANNEL(bias)), scale)));

/* The normalized input, and its mean and variance over the axes. */
static const lk_procedure standardize =
    PROCEDURE("standardize", TAKES(x, axes, eps),
              RULE("always", OTHERWISE, LET(mean, Reduce("Mean", x, axes, N(1))),
                   LET(x, Sub(x, mean)), LET(variance, Reduce("Mean", Mul(x, x), axes, N(1))),
                   LIST(Div(x, Sqrt(Add(variance, eps))), FLAT(mean), FLAT(variance))));

#define BLEND(old, new) Add(Mul(LIKE(old, new), SUBTRACT(N(1), momentum)), Mul(new, momentum))
#define NO_STATISTICS LIKE(EMPTY_LIST, x)
#define BATCH_NORMS                                                                                \
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats "                \
    "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training"
#define WITH_RUNNING(list, new_mean, new_variance)                                                 \
    IF(IS_OP("_native_batch_norm_legit_functional"), ADD(list, LIST(new_mean, new_variance)), list)

#define CENTRES(size) Add(LIKE(UP_TO(size), x), R(0.5))

/* A row of weights for each element of the result, from a triangle or from Keys' cubic. */
static const lk_procedure filter_weights = PROCEDURE(
    "filter_weights", TAKES(x, axis, count, is_cubic, factor),
    RULE(
        "always", OTHERWISE, LET(at, EXTENT(x, axis)),
        LET(scale, IF(factor, LIKE(RATIO(N(1), factor), x),
                      Div(LIKE(Mul(Sub(at, N(1)), Min(Sub(count, N(1)), N(1))), x),
                          LIKE(Max(Sub(count, N(1)), N(1)), x)))),
        LET(at,
            Div(Abs(Sub(CENTRES(at), ALONG(Mul(CENTRES(count), scale), N(1)))), Max(scale, N(1)))),
        LET(weight,
            IF(is_cubic,
               Where(Less(at, N(1)), Add(Mul(Mul(Sub(Mul(at, R(1.5)), R(2.5)), at), at), N(1)),
                     Mul(Mul(Sub(N(1), at), Mul(Max(Sub(N(2), at), N(0)), Sub(N(2), at))), R(0.5))),
               Max(Sub(N(1), at), N(0)))),
        Div(weight, Reduce("Sum", weight, LIST(N(1)), N(1)))));

#define IMAGE ANY(input, self)
#define GIVEN_FACTORS                                                                              \
    ANY(scale_factors, WITHOUT(LIST(scales, scales_d, scales_h, scales_w), NOTHING))
#define IS_NEAREST                                                                                 \
    ONE_OF(op, TEXT("upsample_nearest1d.vec"), TEXT("upsample_nearest2d.vec"),                     \
           TEXT("upsample_nearest3d.vec"))
#define IS_CUBIC                                                                                   \
    ONE_OF(op, TEXT("upsample_bicubic2d"), TEXT("upsample_bicubic2d.vec"),                         \
           TEXT("_upsample_bicubic2d_aa"))
#define IS_ANTIALIASED ANY(IS_OP("_upsample_bilinear2d_aa"), IS_OP("_upsample_bicubic2d_aa"))
#define SMOOTH_RESIZES                                                                             \
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d "               \
    "_upsample_bilinear2d_aa "                                                                     \
    "_upsample_bicubic2d_aa upsample_bilinear2d.vec upsample_bicubic2d.vec "                       \
    "upsample_trilinear3d.vec"
#define INPUT_SIZE SIZE(IMAGE, ADD(at, N(2)))
#define FITTING_FACTOR CALL("fitting_factor", INPUT_SIZE, ITEM(GIVEN_FACTORS, at))
#define FACTOR_PLACES RANGE(N(0), LENGTH(GIVEN_FACTORS))
#define MISSES_THE_SIZE                                                                            \
    ALL(INPUT_SIZE, IS_NUMBER(ITEM(output_size, at)),                                              \
        LESS(N(1), MAGNITUDE(SUBTRACT(MULTIPLY(INPUT_SIZE, ITEM(GIVEN_FACTORS, at)),               \
                                      ITEM(output_size, at)))))
#define IS_RANGE(low, high) ALL(EQUAL(quant_min, N(low)), EQUAL(quant_max, N(high)))

const lk_fix lk_layer_fixes[] = {
    FIX("short_lists", "conv1d conv2d conv3d",
        "is invalid for a list of one number that stands for all axes; gives a conv3d a bias of "
        "the wrong shape",
        ANY(SOME(x, LIST(stride, padding, dilation), IS_SHORT(x)),
            ALL(IS_OP("conv3d"), UNKNOWN(bias))),
        STOCK(input, weight, ANY(bias, FULL(N(0), input, SHAPE_TO(weight, N(1)))), EXPANDED(stride),
              EXPANDED(padding), EXPANDED(dilation))),
    FIX("conv_padding", "convolution",
        "is invalid for an `output_padding` that is not below the stride, and refuses a padding "
        "that is a dynamic size",
        ANY(SOME(x, padding, IS_VALUE(x)),
            ALL(transposed,
                ANY(IS_SHORT(output_padding),
                    SOME(at, RANGE(N(0), SPATIAL),
                         NOT(LESS(ITEM(output_padding, at), ITEM(EXPANDED(stride), at))))))),
        LET(spatial, AS(RANGE(NEGATED(SPATIAL), N(0)), T(INT64))),
        LET(padding, AS(EXPANDED(padding), T(INT64))),
        LET(x, IF(transposed, input,
                  EMIT("Pad", input, Concat(N(0), padding, padding), NOTHING, spatial))),
        LET(x, CALL("shaped", x, x, TIMES(RANK(input), NOTHING))),
        LET(x, STOCK(x, weight, NOTHING, stride, LIST(N(0)), dilation, transposed,
                     TIMES(SPATIAL, N(0)))),
        LET(x, IF(transposed,
                  EMIT("Pad", x, Concat(N(0), Neg(padding), Sub(EXPANDED(output_padding), padding)),
                       NOTHING, spatial),
                  x)),
        IF(bias, Add(x, ALONG(bias, SPATIAL)), x)),
    FIX("linear_of_a_vector", "linear", "refuses a bias beside a weight of one dim",
        WHEN(EQUAL(RANK(weight), N(1)), KNOWN(bias)), Add(MatMul(input, weight), bias)),
    FIX("batch_statistics", BATCH_NORMS,
        "normalizes by the running statistics while training, and does not update them",
        WHEN(training, ANY(KNOWN(running_mean), IS_USED(2), IS_DOUBLE(input))), LET(x, WIDE(input)),
        LET(count, LIKE(Div(EMIT("Size", x), EXTENT(x, N(1))), x)),
        LET(x, USE(standardize, x, WITHOUT(AXES_OF(x), N(1)), eps)), LET(mean, ITEM(x, N(1))),
        LET(variance, ITEM(x, N(2))),
        WITH_RUNNING(LIST(USE(affine, ITEM(x, N(0)), weight, bias), mean,
                          EMIT("Reciprocal", Sqrt(Add(variance, eps)))),
                     BLEND(running_mean, mean),
                     STEPS(LET(variance, Mul(variance, Div(count, Sub(count, N(1))))),
                           BLEND(running_var, variance)))),
    FIX("batch_statistics", BATCH_NORMS,
        "returns statistics where torch returns none, and rounds `eps` for float64",
        WHEN(NOT(training), ANY(IS_USED(1), IS_USED(2), IS_DOUBLE(input))), LET(x, WIDE(input)),
        LET(x, Div(Sub(x, PER_CHANNEL(running_mean)), Sqrt(Add(PER_CHANNEL(running_var), eps)))),
        WITH_RUNNING(LIST(USE(affine, x, weight, bias), NO_STATISTICS, NO_STATISTICS), running_mean,
                     running_var)),
    FIX("double_precision", "instance_norm", "rounds `eps` to float32",
        WHEN(IS_DOUBLE(input), use_input_stats),
        USE(affine, ITEM(USE(standardize, input, FROM(AXES_OF(input), N(2)), eps), N(0)), weight,
            bias)),
    FIX("double_precision", "native_layer_norm", "gives the statistics in float32",
        WHEN(IS_DOUBLE(input), ANY(IS_USED(1), IS_USED(2))), LET(count, LENGTH(normalized_shape)),
        LET(x, USE(standardize, input, RANGE(NEGATED(count), N(0)), eps)),
        LET(axes, Concat(N(0), SHAPE_TO(input, NEGATED(count)), TIMES(count, N(1)))),
        LET(scale, IF(weight, Mul(ITEM(x, N(0)), weight), ITEM(x, N(0)))),
        LIST(IF(bias, Add(scale, bias), scale), RESHAPE(ITEM(x, N(1)), axes),
             RESHAPE(EMIT("Reciprocal", Sqrt(Add(ITEM(x, N(2)), eps))), axes))),
    FIX("resized_bytes", SMOOTH_RESIZES, "truncates the result for uint8, or is invalid",
        EQUAL(TYPE(IMAGE), T(UINT8)), LET(x, CALL("relower", CAST(IMAGE, T(FLOAT)))),
        Min(Max(Floor(Add(x, R(0.5))), N(0)), N(255))),
    FIX("antialiased_corners", "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
        "centres the filter on other points than torch does with `align_corners`, or with a factor "
        "that does not give the size",
        ANY(align_corners, ALL(scales_h, scales_w, SOME(at, FACTOR_PLACES, MISSES_THE_SIZE))),
        LET(x, WIDE(self)), LET(at, IS_CUBIC),
        LET(x, MatMul(x, Transpose(USE(filter_weights, x, N(3), ITEM(output_size, N(1)), at,
                                       ALL(NOT(align_corners), scales_w)),
                                   LIST(N(1), N(0))))),
        MatMul(USE(filter_weights, x, N(2), ITEM(output_size, N(0)), at,
                   ALL(NOT(align_corners), scales_h)),
               x)),
    FIX("resize_factor",
        SMOOTH_RESIZES " upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec",
        "samples by the ratio of the rounded sizes and not by `scale_factor`, or gets another size "
        "from it in float32",
        WHEN(EQUAL(LENGTH(GIVEN_FACTORS), SUBTRACT(RANK(IMAGE), N(2))),
             SOME(at, FACTOR_PLACES,
                  ANY(DIFFERENT(FITTING_FACTOR, ITEM(GIVEN_FACTORS, at)),
                      ALL(NOT(scale_factors), NOT(align_corners),
                          REMAINDER(MULTIPLY(ANY(INPUT_SIZE, N(1)), ITEM(GIVEN_FACTORS, at)),
                                    N(1)))))),
        LET(factors, ADD(LIST(R(1), R(1)), EACH(at, FACTOR_PLACES, FITTING_FACTOR))),
        EMIT("Resize", IMAGE, NOTHING, factors,
             WITH("mode_s",
                  IF(IS_NEAREST, TEXT("nearest"), IF(IS_CUBIC, TEXT("cubic"), TEXT("linear")))),
             WITH("coordinate_transformation_mode_s",
                  IF(IS_NEAREST, TEXT("asymmetric"),
                     IF(align_corners, TEXT("align_corners"), TEXT("half_pixel")))),
             WITH("nearest_mode_s", TEXT("floor")),
             WITH("cubic_coeff_a_f", IF(IS_ANTIALIASED, R(-0.5), R(-0.75))),
             WITH("antialias_i", IS_ANTIALIASED), WITH("exclude_outside_i", IS_ANTIALIASED))),
    FIX("fake_quantize",
        "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams "
        "fake_quantize_per_channel_affine",
        "refuses all but three ranges, and a zero point that is a float; rounds float64",
        ANY(NOT(ANY(IS_RANGE(0, 255), IS_RANGE(-128, 127), IS_RANGE(0, 127))), IS_DOUBLE(self),
            IS_FLOAT(zero_point)),
        LET(scale, AS(scale, T(FLOAT))), LET(zero_point, AS(zero_point, NOTHING)),
        USE(lk_fake_quantize, self, IF(KNOWN(axis), scale, RESHAPE(scale, EMPTY_LIST)),
            IF(KNOWN(axis), zero_point, RESHAPE(zero_point, EMPTY_LIST)), axis, quant_min,
            quant_max)),
    FIX("quantize_range", "quantized_decomposed::quantize_per_tensor",
        "ignores a range that is narrower than the type's",
        WHEN(ONE_OF(dtype, T(INT8), T(UINT8)), LESS(SUBTRACT(quant_max, quant_min), N(255)),
             CALL("is_stock_from", TEXT("onnxscript"))),
        EMIT("Clip", STOCK(input), quant_min, quant_max)),
    {0},
};
