/* Functions of one tensor that keep its shape. */
#include <math.h>

#include "nnapi/node.h"
#include "nnapi/steps.h"

/* NNAPI prescribes these for results between 0 and 1, and between -1 and 1. PyTorch agrees. */
static const nn_grid unit_grid = {1.0 / 256, 0};
static const nn_grid signed_unit_grid = {1.0 / 128, 128};

/* PyTorch computes these functions of integers in float32. */
static nn_tensor real_input(const nn_node *node) {
    const nn_tensor x = nn_tensor_arg(node, 0);
    return x.type == NN_INT ? nn_cast(node->model, x, NN_FLOAT) : x;
}

static nn_tensor on_grid(nn_tensor x, nn_grid grid) {
    x.grid = x.type == NN_QUANT8 ? grid : x.grid;
    return x;
}

static nn_tensor plain(const nn_node *node) {
    return nn_apply(node->model, (nn_opcode)node->op->code, nn_tensor_arg(node, 0));
}

static nn_tensor real_function(const nn_node *node) {
    const nn_opcode code = (nn_opcode)node->op->code;
    const nn_tensor x = real_input(node);
    return nn_apply(node->model, code, on_grid(x, code == NN_TANH ? signed_unit_grid : unit_grid));
}

static nn_tensor bound_like(nn_model *model, const nn_tensor *x, double bound) {
    if (x->type == NN_INT) {
        const nn_size whole = nn_fixed((int64_t)fmin(fmax(bound, INT32_MIN), INT32_MAX));
        return nn_integers(model, (nn_tensor){.type = NN_INT}, &whole);
    }
    if (x->type != NN_QUANT8) {
        return nn_float_tensor(model, bound);
    }
    nn_constant constant = {.type = NN_QUANT8, .rank = 1, .shape = {1}, .grid = x->grid};
    uint8_t *step = nn_allocate_constant(model, &constant);
    if (step) {
        *step = nn_quantize_number(bound, x->grid);
    }
    nn_tensor operand = nn_weight(model, constant, false);
    operand.rank = 0;
    return operand;
}

static nn_tensor clamp_between(nn_model *model, nn_tensor x, double low, double high) {
    static const struct {
        double low, high;
        nn_opcode code;
    } native[] = {{0, INFINITY, NN_RELU}, {-1, 1, NN_RELU1}, {0, 6, NN_RELU6}};
    for (size_t index = 0; x.type != NN_INT && index < LK_COUNT_OF(native); index++) {
        if (low == native[index].low && high == native[index].high) {
            return nn_apply(model, native[index].code, x);
        }
    }
    if (low != -INFINITY) {
        x = nn_combine(model, NN_MAXIMUM, NN_FUSE_NONE, x, bound_like(model, &x, low), NULL);
    }
    if (high != INFINITY) {
        x = nn_combine(model, NN_MINIMUM, NN_FUSE_NONE, x, bound_like(model, &x, high), NULL);
    }
    return x;
}

static nn_tensor relu(const nn_node *node) {
    const double high = node->op->code == NN_RELU6 ? 6 : INFINITY;
    return clamp_between(node->model, nn_tensor_arg(node, 0), 0, high);
}

static bool needs_operand(nn_value bound) {
    return nn_is_tensor(bound) || (bound.kind == NN_IS_INT && !nn_is_fixed(bound.size));
}

enum { LOW_ONLY = 1, HIGH_ONLY, KEEPS_TYPE };

static nn_tensor clamp(const nn_node *node) {
    const int form = node->op->code;
    const nn_value low = nn_arg(node, form == HIGH_ONLY ? 2 : 1);
    const nn_value high = nn_arg(node, form == HIGH_ONLY ? 1 : 2);
    if (form != KEEPS_TYPE && (needs_operand(low) || needs_operand(high))) {
        return nn_clamp_to_tensors(node, low, high);
    }
    const double lowest = low.kind == NN_IS_NONE ? -INFINITY : nn_as_real(node, low);
    const double highest = high.kind == NN_IS_NONE ? INFINITY : nn_as_real(node, high);
    (void)NN_CHECK(node->model, !isnan(lowest) && !isnan(highest), "a bound is NaN");
    const bool promotes =
        form != KEEPS_TYPE && (low.kind == NN_IS_FLOAT || high.kind == NN_IS_FLOAT);
    const nn_tensor x = promotes ? real_input(node) : nn_tensor_arg(node, 0);
    return clamp_between(node->model, x, lowest, highest);
}

static nn_tensor hardsigmoid(const nn_node *node) {
    nn_model *model = node->model;
    const nn_tensor like = on_grid(nn_tensor_arg(node, 0), unit_grid);
    nn_tensor x = nn_dequantize(model, like);
    x = nn_combine(model, NN_ADD, NN_FUSE_RELU6, x, nn_float_tensor(model, 3), NULL);
    return nn_quantize_like(model, nn_combine_number(model, NN_MUL, x, 1.0 / 6), &like);
}

static nn_tensor quantized_hardswish(const nn_node *node) {
    nn_model *model = node->model;
    const nn_grid grid = nn_grid_arg(node, 1);
    const nn_tensor x = nn_tensor_arg(node, 0);
    /* Android's kernel works in 128ths of the input's step, and can only scale those down. */
    if (x.type != NN_QUANT8 || (float)x.grid.scale / 128 < (float)grid.scale) {
        return nn_apply(model, NN_HARD_SWISH, on_grid(x, grid));
    }
    return nn_quantize(model, nn_apply(model, NN_HARD_SWISH, nn_dequantize(model, x)), grid);
}

static nn_tensor quantized_sigmoid(const nn_node *node) {
    nn_model *model = node->model;
    const nn_grid grid = nn_grid_arg(node, 1);
    const nn_tensor x = nn_tensor_arg(node, 0);
    if (grid.scale == unit_grid.scale && grid.zero_point == 0) {
        return nn_apply(model, NN_LOGISTIC, on_grid(x, grid));
    }
    return nn_quantize(model, nn_apply(model, NN_LOGISTIC, nn_dequantize(model, x)), grid);
}

static nn_tensor silu(const nn_node *node) {
    const nn_tensor x = nn_tensor_arg(node, 0);
    (void)NN_CHECK(node->model, x.type == NN_FLOAT, "the input must be float32");
    const nn_tensor gate = nn_apply(node->model, NN_LOGISTIC, x);
    return nn_combine(node->model, NN_MUL, NN_FUSE_NONE, x, gate, NULL);
}

/* The quantized operator has a scale and a zero point ahead of alpha. */
static nn_tensor elu(const nn_node *node) {
    nn_model *model = node->model;
    const size_t first = node->count - 3;
    const double alpha = nn_real_arg(node, first);
    (void)NN_CHECK(model, nn_real_arg(node, first + 1) == 1 && nn_real_arg(node, first + 2) == 1,
                   "NNAPI's ELU has no scale and no input scale");
    nn_tensor like = nn_tensor_arg(node, 0);
    nn_tensor x = nn_dequantize(model, like);
    like.grid = first > 1 ? nn_grid_arg(node, 1) : like.grid;
    nn_feed(model, x.id);
    /* NNAPI's ELU cuts off what a negative alpha would make positive. */
    nn_feed(model, nn_float_scalar(model, alpha < 0 ? 1 : alpha));
    x = nn_emit(model, NN_ELU, x);
    return nn_quantize_like(model, alpha < 0 ? nn_combine_number(model, NN_PRELU, x, alpha) : x,
                            &like);
}

/* The quantized operator has (in place, scale, zero point) after the slope. */
static nn_tensor leaky_relu(const nn_node *node) {
    nn_model *model = node->model;
    const double slope = nn_real_arg(node, 1);
    nn_tensor like = nn_tensor_arg(node, 0);
    const nn_tensor x = nn_combine_number(model, NN_PRELU, nn_dequantize(model, like), slope);
    like.grid = node->count > 2 ? nn_grid_arg(node, 3) : like.grid;
    return nn_quantize_like(model, x, &like);
}

static nn_tensor prelu(const nn_node *node) {
    nn_model *model = node->model;
    nn_constant slopes = nn_as_constant(node, nn_arg(node, 1));
    nn_tensor x = nn_tensor_arg(node, 0);
    if (!NN_CHECK(model, slopes.rank == 1 && slopes.type == x.type,
                  "the slopes must be a vector of the input's type")) {
        return x;
    }
    if (slopes.shape[0] > 1 && NN_CHECK(model, x.rank > 1, "the input has no channels")) {
        nn_require_equal(model, x.shape[1], nn_fixed(slopes.shape[0]), "the channels do not match");
        slopes = nn_padded_constant(slopes, 0, x.nhwc ? 0 : x.rank - 2);
    }
    nn_feed(model, x.id);
    nn_feed(model, nn_weight(model, slopes, false).id);
    x.grid = node->count > 2 ? nn_grid_arg(node, 2) : x.grid;
    return nn_emit(model, NN_PRELU, x);
}

static nn_tensor softmax_of(const nn_node *node, nn_tensor x) {
    nn_model *model = node->model;
    const nn_opcode code = (nn_opcode)node->op->code;
    const int axis = nn_as_axis(node, nn_arg(node, 1), x.rank);
    const int physical = nn_physical_axis(&x, axis);
    nn_tensor result = on_grid(x, unit_grid);
    if (code == NN_SOFTMAX) {
        result = nn_declare(model, result);
    }
    nn_feed(model, x.id);
    nn_feed(model, nn_float_scalar(model, 1));
    nn_feed_int(model, physical == axis ? nn_int_arg(node, 1) : physical);
    return code == NN_SOFTMAX ? nn_emit_into(model, code, result) : nn_emit(model, code, result);
}

static nn_tensor softmax(const nn_node *node) {
    (void)NN_CHECK(node->model, nn_is_none(node, 2) || nn_int_arg(node, 2) == TORCH_FLOAT32,
                   "its dtype must be float32");
    return softmax_of(node, real_input(node));
}

static nn_tensor quantized_softmax(const nn_node *node) {
    const nn_grid grid = nn_grid_arg(node, 2);
    const nn_tensor x = nn_tensor_arg(node, 0);
    if (grid.scale == unit_grid.scale && grid.zero_point == 0) {
        return softmax_of(node, x);
    }
    return nn_quantize(node->model, softmax_of(node, nn_dequantize(node->model, x)), grid);
}

const nn_operator nn_activation_operators[] = {
    {"aten::relu", 1, 1, relu, .code = NN_RELU, .flags = NN_IN_PLACE},
    {"aten::relu6", 1, 1, relu, .code = NN_RELU6, .flags = NN_IN_PLACE},
    {"aten::hardtanh", 3, 3, clamp, .code = KEEPS_TYPE, .flags = NN_IN_PLACE},
    {"aten::clamp", 3, 3, clamp, .flags = NN_IN_PLACE},
    {"aten::clip", 3, 3, clamp, .flags = NN_IN_PLACE},
    {"aten::clamp_min", 2, 2, clamp, .code = LOW_ONLY, .flags = NN_IN_PLACE},
    {"aten::clamp_max", 2, 2, clamp, .code = HIGH_ONLY, .flags = NN_IN_PLACE},
    {"aten::sigmoid", 1, 1, real_function, .code = NN_LOGISTIC, .flags = NN_IN_PLACE},
    {"aten::tanh", 1, 1, real_function, .code = NN_TANH, .flags = NN_IN_PLACE},
    {"aten::exp", 1, 1, real_function, .code = NN_EXP, .flags = NN_IN_PLACE},
    {"aten::log", 1, 1, real_function, .code = NN_LOG, .flags = NN_IN_PLACE},
    {"aten::sqrt", 1, 1, real_function, nn_fold, NN_SQRT, .flags = NN_IN_PLACE},
    {"aten::rsqrt", 1, 1, real_function, .code = NN_RSQRT, .flags = NN_IN_PLACE},
    {"aten::abs", 1, 1, plain, .code = NN_ABS, .flags = NN_IN_PLACE},
    {"aten::neg", 1, 1, plain, nn_fold, NN_NEG, .flags = NN_IN_PLACE},
    {"aten::floor", 1, 1, plain, nn_fold, NN_FLOOR, .flags = NN_IN_PLACE},
    {"aten::hardswish", 1, 1, plain, .code = NN_HARD_SWISH, .flags = NN_IN_PLACE},
    {"aten::hardsigmoid", 1, 1, hardsigmoid, .flags = NN_IN_PLACE},
    {"aten::silu", 1, 1, silu, .flags = NN_IN_PLACE},
    {"aten::elu", 4, 4, elu, .flags = NN_IN_PLACE},
    {"aten::leaky_relu", 2, 2, leaky_relu, .flags = NN_IN_PLACE},
    {"aten::prelu", 2, 2, .lower = prelu},
    {"aten::softmax", 3, 3, softmax, .code = NN_SOFTMAX},
    {"aten::log_softmax", 3, 3, softmax, .code = NN_LOG_SOFTMAX},
    {"quantized::relu6", 1, 2, relu, .code = NN_RELU6, .flags = NN_IN_PLACE_IF_ASKED},
    {"quantized::hardswish", 3, 3, .lower = quantized_hardswish},
    {"quantized::sigmoid", 3, 3, .lower = quantized_sigmoid},
    {"quantized::leaky_relu", 5, 5, .lower = leaky_relu},
    {"quantized::elu", 6, 6, .lower = elu},
    {"quantized::prelu", 4, 4, .lower = prelu},
    {"quantized::clamp", 3, 3, .lower = clamp},
    {"quantized::softmax", 4, 4, quantized_softmax, .code = NN_SOFTMAX},
    {0},
};
