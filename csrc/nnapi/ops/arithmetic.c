/* Broadcasting arithmetic, and batch norm, which comes down to it. */
#include <math.h>

#include "nnapi/node.h"
#include "nnapi/steps.h"

static bool is_float(const nn_node *node, nn_value value) {
    if (value.kind == NN_IS_TENSOR) {
        return nn_as_tensor(node, value, false).type == NN_FLOAT;
    }
    return value.kind == NN_IS_FLOAT ||
           (value.kind == NN_IS_CONSTANT && nn_as_constant(node, value).type == NN_FLOAT);
}

static bool is_nhwc(const nn_node *node, nn_value value) {
    return value.kind == NN_IS_TENSOR && nn_as_tensor(node, value, false).nhwc;
}

static nn_tensor operand_of(const nn_node *node, nn_value value, bool as_float, bool nhwc) {
    if (as_float && value.kind != NN_IS_FLOAT && nn_is_number(value) && nn_is_fixed(value.size)) {
        return nn_float_tensor(node->model, (double)value.size.offset);
    }
    const nn_tensor operand = nn_as_tensor(node, value, nhwc);
    return as_float ? nn_cast(node->model, operand, NN_FLOAT) : operand;
}

/* Whether the value is a float tensor of rank 1 or more. Such a tensor keeps its dtype beside any
 * float of rank 0. */
static bool is_float_with_axes(const nn_node *node, nn_value value) {
    return !nn_is_number(value) && is_float(node, value) &&
           (value.kind == NN_IS_CONSTANT || nn_as_tensor(node, value, false).rank > 0);
}

/* What PyTorch promotes the operands of one operator to, and the layout that they share. */
typedef struct {
    bool as_float;
    bool keeps_float32;
    bool nhwc;
} promotion;

static promotion promotion_of(const nn_node *node, const nn_value *values, size_t count) {
    promotion to = {0};
    for (size_t index = 0; index < count; index++) {
        to.as_float = to.as_float || is_float(node, values[index]);
        to.keeps_float32 = to.keeps_float32 || is_float_with_axes(node, values[index]);
        to.nhwc = to.nhwc || is_nhwc(node, values[index]);
    }
    return to;
}

static nn_tensor promoted(const nn_node *node, nn_value value, promotion to) {
    if (!to.keeps_float32) {
        nn_require_float32(node, value);
    }
    return operand_of(node, value, to.as_float, to.nhwc);
}

/* Reads the first two arguments as operands of one type. */
static void read_operands(const nn_node *node, bool as_float, nn_tensor operands[2]) {
    const nn_value values[] = {nn_arg(node, 0), nn_arg(node, 1)};
    promotion to = promotion_of(node, values, LK_COUNT_OF(values));
    to.as_float = to.as_float || as_float;
    operands[0] = promoted(node, values[0], to);
    operands[1] = promoted(node, values[1], to);
}

static nn_tensor binary(const nn_node *node) {
    nn_model *model = node->model;
    const bool is_reversed = node->op->code == NN_REVERSED_SUB;
    const bool has_alpha = node->count > 2 && nn_real_arg(node, 2) != 1;
    nn_tensor operands[2];
    read_operands(node, false, operands);
    nn_tensor second = operands[!is_reversed];
    if (has_alpha) {
        const nn_tensor alpha = operand_of(node, nn_arg(node, 2), second.type == NN_FLOAT, false);
        second = nn_combine(model, NN_MUL, NN_FUSE_NONE, second, alpha, NULL);
    }
    const nn_opcode code = is_reversed ? NN_SUB : (nn_opcode)node->op->code;
    return nn_combine(model, code, NN_FUSE_NONE, operands[is_reversed], second, NULL);
}

nn_tensor nn_clamp_to_tensors(const nn_node *node, nn_value low, nn_value high) {
    const nn_value values[] = {nn_arg(node, 0), low, high};
    const promotion to = promotion_of(node, values, LK_COUNT_OF(values));
    nn_tensor x = promoted(node, values[0], to);
    (void)NN_CHECK(node->model, !nn_is_quantized(x.type),
                   "a quantized tensor needs numbers as bounds");
    for (size_t index = 1; index < LK_COUNT_OF(values); index++) {
        if (values[index].kind != NN_IS_NONE) {
            const nn_tensor bound = promoted(node, values[index], to);
            x = nn_combine(node->model, index == 1 ? NN_MAXIMUM : NN_MINIMUM, NN_FUSE_NONE, x,
                           bound, NULL);
        }
    }
    return x;
}

static nn_tensor divide(const nn_node *node) {
    const bool floors = node->op->code == NN_FLOOR_DIV || nn_text_arg_is(node, 2, "floor");
    (void)NN_CHECK(node->model, floors || nn_is_none(node, 2),
                   "NNAPI has no division that rounds towards zero");
    nn_tensor operands[2];
    read_operands(node, !floors, operands);
    /* Floats have no floor division here. FLOOR after DIV would differ: 1 // 0.1 is 9, not 10. */
    (void)NN_CHECK(node->model, !floors || operands[0].type == NN_INT,
                   "NNAPI has floor division only for int32");
    return nn_combine(node->model, NN_DIV, NN_FUSE_NONE, operands[0], operands[1], NULL);
}

static nn_tensor reciprocal(const nn_node *node) {
    nn_require_float32(node, nn_arg(node, 0));
    const nn_tensor x = operand_of(node, nn_arg(node, 0), true, false);
    return nn_combine(node->model, NN_DIV, NN_FUSE_NONE, nn_float_tensor(node->model, 1), x, NULL);
}

/* The grids that PyTorch picks for a quantized tensor plus or times a number. */
static nn_grid shifted_grid(nn_grid grid, double steps) {
    const double zero = (double)grid.zero_point - steps;
    if (zero >= 0 && zero <= UINT8_MAX) {
        return (nn_grid){grid.scale, (int64_t)zero};
    }
    return zero < 0 ? (nn_grid){(UINT8_MAX - zero) / UINT8_MAX * grid.scale, 0}
                    : (nn_grid){zero / UINT8_MAX * grid.scale, UINT8_MAX};
}

static nn_grid scaled_grid(nn_grid grid, double factor) {
    const int64_t zero_point = factor < 0 ? UINT8_MAX - grid.zero_point : grid.zero_point;
    return factor == 0 ? (nn_grid){1, 0} : (nn_grid){grid.scale * fabs(factor), zero_point};
}

static nn_tensor quantized_with_number(const nn_node *node) {
    nn_model *model = node->model;
    const bool number_is_first = nn_is_number(nn_arg(node, 0));
    double number = nn_real_arg(node, !number_is_first);
    const nn_tensor x = nn_tensor_arg(node, number_is_first);
    nn_grid grid = scaled_grid(x.grid, number);
    if (node->op->code == NN_ADD) {
        const double steps = rint(number / x.grid.scale);
        grid = shifted_grid(x.grid, steps);
        number = steps * x.grid.scale;
    }
    const nn_tensor real = nn_dequantize(model, x);
    const nn_tensor result = nn_combine(model, (nn_opcode)node->op->code, node->op->fuse, real,
                                        nn_float_tensor(model, number), NULL);
    return nn_quantize(model, result, grid);
}

static nn_tensor quantized_binary(const nn_node *node) {
    if (node->count == 2) {
        return quantized_with_number(node);
    }
    nn_model *model = node->model;
    const nn_opcode code = (nn_opcode)node->op->code;
    const nn_grid grid = nn_grid_arg(node, 2);
    nn_tensor operands[2];
    read_operands(node, false, operands);
    (void)NN_CHECK(model, nn_is_quantized(operands[0].type), "the operands are not quantized");
    /* NNAPI's quantized MUL needs a result's scale above the product of its inputs'. Otherwise we
     * multiply in float32. */
    if (code != NN_MUL ||
        (float)grid.scale > (float)operands[0].grid.scale * (float)operands[1].grid.scale) {
        return nn_combine(model, code, node->op->fuse, operands[0], operands[1], &grid);
    }
    const nn_tensor a = nn_dequantize(model, operands[0]);
    const nn_tensor b = nn_dequantize(model, operands[1]);
    return nn_quantize(model, nn_combine(model, code, node->op->fuse, a, b, NULL), grid);
}

/* The arguments that batch norm has in both of its forms. */
enum { GAIN = 1, SHIFT, MEAN, VARIANCE };

static double statistic(const nn_node *node, size_t index, ptrdiff_t channel, double absent) {
    if (nn_is_none(node, index)) {
        return absent;
    }
    const nn_constant vector = nn_as_constant(node, nn_arg(node, index));
    return NN_CHECK(node->model,
                    vector.type == NN_FLOAT && vector.rank == 1 && channel < vector.shape[0],
                    "the statistics must be float32 vectors of one length")
               ? nn_float_at(&vector, channel)
               : absent;
}

static nn_tensor normalize(const nn_node *node, nn_tensor x, double epsilon) {
    nn_model *model = node->model;
    const ptrdiff_t channels = nn_as_constant(node, nn_arg(node, MEAN)).shape[0];
    if (!NN_CHECK(model, x.rank >= 2, "the input has no dimension of channels")) {
        return x;
    }
    nn_require_equal(model, x.shape[1], nn_fixed(channels), "the channels do not match");
    nn_constant factors = {.type = NN_FLOAT, .rank = 1, .shape = {channels}};
    nn_constant offsets = factors;
    float *factor = nn_allocate_constant(model, &factors);
    float *offset = nn_allocate_constant(model, &offsets);
    for (ptrdiff_t channel = 0; factor && offset && channel < channels; channel++) {
        const double gain = statistic(node, GAIN, channel, 1) /
                            sqrt(statistic(node, VARIANCE, channel, 1) + epsilon);
        factor[channel] = (float)gain;
        offset[channel] = (float)(statistic(node, SHIFT, channel, 0) -
                                  (statistic(node, MEAN, channel, 0) * gain));
    }
    const nn_tensor a = nn_weight(model, nn_padded_constant(factors, 0, x.rank - 2), x.nhwc);
    const nn_tensor b = nn_weight(model, nn_padded_constant(offsets, 0, x.rank - 2), x.nhwc);
    x = nn_combine(model, NN_MUL, NN_FUSE_NONE, x, a, NULL);
    return nn_combine(model, NN_ADD, node->op->fuse, x, b, NULL);
}

static nn_tensor batch_norm(const nn_node *node) {
    (void)NN_CHECK(node->model, !nn_int_arg(node, 5) && !nn_is_none(node, MEAN),
                   "it takes its statistics from the batch; NNAPI needs running statistics");
    const double epsilon = nn_real_arg(node, 7);
    return normalize(node, nn_tensor_arg(node, 0), epsilon);
}

static nn_tensor quantized_batch_norm(const nn_node *node) {
    const double epsilon = nn_real_arg(node, 5);
    const nn_grid grid = nn_grid_arg(node, 6);
    const nn_tensor x = nn_dequantize(node->model, nn_tensor_arg(node, 0));
    return nn_quantize(node->model, normalize(node, x, epsilon), grid);
}

const nn_operator nn_arithmetic_operators[] = {
    {"aten::add", 2, 3, binary, nn_fold, NN_ADD, .flags = NN_IN_PLACE},
    {"aten::sub", 2, 3, binary, nn_fold, NN_SUB, .flags = NN_IN_PLACE},
    {"aten::rsub", 3, 3, binary, nn_fold, .code = NN_REVERSED_SUB},
    {"aten::mul", 2, 2, binary, nn_fold, NN_MUL, .flags = NN_IN_PLACE},
    {"aten::div", 2, 3, divide, nn_fold, NN_DIV, .flags = NN_IN_PLACE},
    {"aten::floor_divide", 2, 2, divide, nn_fold, NN_FLOOR_DIV, .flags = NN_IN_PLACE},
    {"aten::reciprocal", 1, 1, reciprocal, .flags = NN_IN_PLACE},
    {"aten::maximum", 2, 2, binary, .code = NN_MAXIMUM},
    {"aten::minimum", 2, 2, binary, .code = NN_MINIMUM},
    {"aten::max", 2, 2, binary, .code = NN_MAXIMUM},
    {"aten::min", 2, 2, binary, .code = NN_MINIMUM},
    {"quantized::add", 2, 4, quantized_binary, .code = NN_ADD},
    {"quantized::add_relu", 2, 4, quantized_binary, .code = NN_ADD, .fuse = NN_FUSE_RELU},
    {"quantized::mul", 2, 4, quantized_binary, .code = NN_MUL},
    {"quantized::mul_relu", 2, 4, quantized_binary, .code = NN_MUL, .fuse = NN_FUSE_RELU},
    {"quantized::add_scalar", 2, 2, quantized_with_number, .code = NN_ADD},
    {"quantized::mul_scalar", 2, 2, quantized_with_number, .code = NN_MUL},
    {"quantized::add_scalar_relu", 2, 2, quantized_with_number, .code = NN_ADD,
     .fuse = NN_FUSE_RELU},
    {"quantized::mul_scalar_relu", 2, 2, quantized_with_number, .code = NN_MUL,
     .fuse = NN_FUSE_RELU},
    {"aten::batch_norm", 9, 9, .lower = batch_norm, .flags = NN_KEEPS_FORMAT},
    {"quantized::batch_norm", 8, 8, .lower = quantized_batch_norm},
    {"quantized::batch_norm1d", 8, 8, .lower = quantized_batch_norm},
    {"quantized::batch_norm2d", 8, 8, .lower = quantized_batch_norm},
    {"quantized::batch_norm_relu", 8, 8, quantized_batch_norm, .fuse = NN_FUSE_RELU},
    {"quantized::batch_norm1d_relu", 8, 8, quantized_batch_norm, .fuse = NN_FUSE_RELU},
    {"quantized::batch_norm2d_relu", 8, 8, quantized_batch_norm, .fuse = NN_FUSE_RELU},
    {0},
};
