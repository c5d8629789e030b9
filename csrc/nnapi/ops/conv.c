/* Convolutions: plain, depthwise, grouped and transposed, in float32 and quint8. */
#include <string.h>

#include "nnapi/node.h"
#include "nnapi/ops/window.h"
#include "nnapi/steps.h"

typedef struct {
    nn_constant weight; /* as PyTorch holds it */
    nn_value bias;
    nn_window windows[2];
    int64_t dilation[2];
    int64_t output_padding[2];
    int64_t groups;
    bool transposed;
    nn_grid grid;
} convolution;

/* The arguments after the input, in the order of aten::convolution. Packed parameters are a list
 * in this order too. */
enum { WEIGHT, BIAS, STRIDE, PADDING, DILATION, TRANSPOSED, OUTPUT_PADDING, GROUPS, FIELD_COUNT };

static bool is_text(nn_value value, const char *text) {
    return value.kind == NN_IS_TEXT && strcmp(value.text, text) == 0;
}

static convolution read_convolution(const nn_node *node, const nn_value *fields) {
    nn_model *model = node->model;
    convolution conv = {.weight = nn_as_constant(node, fields[WEIGHT]), .bias = fields[BIAS]};
    conv.groups = nn_as_int(node, fields[GROUPS]);
    conv.transposed = nn_as_int(node, fields[TRANSPOSED]);
    (void)NN_CHECK(model, conv.weight.rank == NN_MAX_RANK,
                   "NNAPI has only 2-D convolutions, but the weight has rank %d", conv.weight.rank);
    for (int axis = 0; axis < conv.weight.rank; axis++) {
        (void)NN_CHECK(model, conv.weight.shape[axis] > 0 && conv.weight.shape[axis] <= INT32_MAX,
                       "a size of the weight is 0 or beyond int32");
    }
    (void)NN_CHECK(model, conv.groups > 0 && conv.weight.shape[0] % conv.groups == 0,
                   "the groups do not divide the channels");
    for (size_t axis = 0; axis < 2 && !nn_failed(model); axis++) {
        nn_window *window = &conv.windows[axis];
        conv.dilation[axis] = nn_pair_int(node, fields[DILATION], axis, 1);
        const int64_t reach = (conv.weight.shape[2 + axis] - 1) * conv.dilation[axis];
        window->extent = nn_fixed(reach + 1);
        window->stride = nn_fixed(nn_pair_int(node, fields[STRIDE], axis, 1));
        if (is_text(fields[PADDING], "same")) {
            window->before = nn_fixed(reach / 2);
            window->after = nn_fixed(reach - (reach / 2));
        } else if (!is_text(fields[PADDING], "valid")) {
            window->before = window->after = nn_fixed(nn_pair_int(node, fields[PADDING], axis, 0));
        }
        if (conv.transposed) {
            conv.output_padding[axis] = nn_pair_int(node, fields[OUTPUT_PADDING], axis, 0);
        }
    }
    return conv;
}

/* Spreads the weight with zeros, to express what NNAPI's operation lacks. They go between its cells
 * for dilation, after them up to the window's extent, and, if transposed, between the channels of
 * different groups. */
static nn_constant spread_weight(nn_model *model, const convolution *conv) {
    const nn_constant *weight = &conv->weight;
    nn_constant spread = *weight;
    spread.shape[1] *= conv->transposed ? conv->groups : 1;
    spread.shape[2] = conv->windows[0].extent.offset;
    spread.shape[3] = conv->windows[1].extent.offset;
    if (memcmp(spread.shape, weight->shape, sizeof spread.shape) == 0) {
        return spread;
    }
    char *data = nn_allocate_constant(model, &spread);
    const size_t item_size = nn_item_size(weight->type);
    const ptrdiff_t *from = weight->strides;
    const ptrdiff_t *to = spread.strides;
    const ptrdiff_t cells = weight->shape[2] * weight->shape[3];
    for (ptrdiff_t pair = 0; data && pair < weight->shape[0] * weight->shape[1]; pair++) {
        const ptrdiff_t outer = pair / weight->shape[1];
        const ptrdiff_t inner = pair % weight->shape[1];
        const ptrdiff_t group = conv->transposed ? outer / (weight->shape[0] / conv->groups) : 0;
        const char *source = weight->data + (outer * from[0]) + (inner * from[1]);
        char *target = data + (outer * to[0]) + (((group * weight->shape[1]) + inner) * to[1]);
        for (ptrdiff_t cell = 0; cell < cells; cell++) {
            const ptrdiff_t row = cell / weight->shape[3];
            const ptrdiff_t column = cell % weight->shape[3];
            memcpy(target + (row * conv->dilation[0] * to[2]) +
                       (column * conv->dilation[1] * to[3]),
                   source + (row * from[2]) + (column * from[3]), item_size);
        }
    }
    return spread;
}

/* The size of a transposed convolution's result. Output padding crops the far side less, and where
 * that is not enough, the kernel grows. */
static nn_size transposed_size(nn_model *model, convolution *conv, size_t axis, nn_size size) {
    nn_window *window = &conv->windows[axis];
    window->after.offset -= conv->output_padding[axis];
    if (window->after.offset < 0) {
        window->extent.offset -= window->after.offset;
        window->after.offset = 0;
    }
    const nn_size last = nn_multiply(model, nn_plus(model, size, -1), window->stride);
    return nn_plus(model, last,
                   window->extent.offset - window->before.offset - window->after.offset);
}

/* Pads the input in an operation of its own where needed, since NNAPI's convolution takes only
 * padding below the kernel's extent. */
static nn_tensor pad_ahead(nn_model *model, convolution *conv, nn_tensor x) {
    nn_margins margins = {0};
    for (size_t axis = 0; axis < 2; axis++) {
        nn_window *window = &conv->windows[axis];
        if (window->after.offset >= window->extent.offset) {
            margins.sides[2 + axis][0] = window->before;
            margins.sides[2 + axis][1] = window->after;
            window->before = window->after = nn_fixed(0);
        }
    }
    return nn_pad(model, x, &margins);
}

/* A transposed convolution that only scales each channel is the same as the forward one. */
static bool only_scales(const convolution *conv) {
    bool is_pointwise =
        conv->groups > 1 && conv->weight.shape[0] == conv->groups && conv->weight.shape[1] == 1;
    for (size_t axis = 0; axis < 2; axis++) {
        const nn_window *window = &conv->windows[axis];
        is_pointwise = is_pointwise && nn_is(window->extent, 1) && nn_is(window->stride, 1) &&
                       nn_is(window->before, 0) && conv->output_padding[axis] == 0;
    }
    return is_pointwise;
}

static nn_opcode opcode_of(const convolution *conv) {
    if (conv->transposed && !only_scales(conv)) {
        return NN_TRANSPOSE_CONV_2D;
    }
    if (conv->groups == 1) {
        return NN_CONV_2D;
    }
    return conv->weight.shape[1] == 1 ? NN_DEPTHWISE_CONV_2D : NN_GROUPED_CONV_2D;
}

static nn_tensor convolve(const nn_node *node, convolution *conv) {
    nn_model *model = node->model;
    nn_tensor x = nn_image_arg(node, 0);
    if (!NN_CHECK(model, x.type == conv->weight.type, "the input is %s, but the weight is %s",
                  nn_type_name(x.type), nn_type_name(conv->weight.type))) {
        return x;
    }
    const nn_opcode code = opcode_of(conv);
    const bool is_transposed = code == NN_TRANSPOSE_CONV_2D;
    const bool can_dilate = code == NN_CONV_2D || code == NN_DEPTHWISE_CONV_2D;
    const ptrdiff_t channels[] = {conv->weight.shape[0], conv->weight.shape[1] * conv->groups};
    const ptrdiff_t outputs = channels[is_transposed];
    nn_require_equal(model, x.shape[1], nn_fixed(channels[!is_transposed]),
                     "the channels of the input do not match the weight");
    x = is_transposed ? x : pad_ahead(model, conv, x);

    nn_tensor result = x;
    result.grid = conv->grid;
    result.shape[1] = nn_fixed(outputs);
    for (size_t axis = 0; axis < 2; axis++) {
        const nn_size size = x.shape[2 + axis];
        result.shape[2 + axis] = is_transposed
                                     ? transposed_size(model, conv, axis, size)
                                     : nn_window_places(model, &conv->windows[axis], size);
    }
    const bool has_bias = conv->bias.kind != NN_IS_NONE;
    const nn_constant bias = has_bias ? nn_as_constant(node, conv->bias) : (nn_constant){0};
    const int32_t bias_id =
        nn_bias(model, has_bias ? &bias : NULL, outputs, &x, conv->weight.grid.scale).id;
    const int first_axis_last[] = {1, 2, 3, 0};
    const int second_axis_last[] = {0, 2, 3, 1};
    const nn_constant weight = nn_permuted_constant(
        can_dilate ? conv->weight : spread_weight(model, conv),
        is_transposed || code == NN_DEPTHWISE_CONV_2D ? first_axis_last : second_axis_last);

    nn_feed(model, x.id);
    nn_feed(model, nn_weight(model, weight, false).id);
    nn_feed(model, bias_id);
    nn_feed_windows(model, conv->windows);
    if (code == NN_DEPTHWISE_CONV_2D || code == NN_GROUPED_CONV_2D) {
        nn_feed_int(model, code == NN_GROUPED_CONV_2D ? conv->groups : outputs / conv->groups);
    }
    nn_feed_int(model, node->op->fuse);
    nn_feed_bool(model, !x.nhwc);
    if (can_dilate && (conv->dilation[0] > 1 || conv->dilation[1] > 1)) {
        nn_feed_int(model, conv->dilation[1]);
        nn_feed_int(model, conv->dilation[0]);
    }
    return nn_emit(model, code, result);
}

enum { GENERAL, FORWARD, BACKWARD };

static nn_tensor float_conv(const nn_node *node) {
    /* The position of each field among each operator's arguments. 0 means that the operator lacks
     * the field, which is then true for a transposed convolution and otherwise false. */
    static const size_t places[][FIELD_COUNT] = {
        [GENERAL] = {1, 2, 3, 4, 5, 6, 7, 8},
        [FORWARD] = {1, 2, 3, 4, 5, 0, 0, 6},
        [BACKWARD] = {1, 2, 3, 4, 7, 0, 5, 6},
    };
    nn_value fields[FIELD_COUNT];
    for (size_t field = 0; field < FIELD_COUNT; field++) {
        const size_t place = places[node->op->code][field];
        fields[field] =
            place ? nn_arg(node, place) : nn_size_value(nn_fixed(node->op->code == BACKWARD));
    }
    convolution conv = read_convolution(node, fields);
    return convolve(node, &conv);
}

static nn_tensor quantized_conv(const nn_node *node) {
    nn_value fields[FIELD_COUNT];
    for (size_t field = 0; field < FIELD_COUNT; field++) {
        fields[field] = nn_item(node, nn_arg(node, 1), field);
    }
    convolution conv = read_convolution(node, fields);
    conv.grid = nn_grid_arg(node, 2);
    return convolve(node, &conv);
}

const nn_operator nn_conv_operators[] = {
    {"aten::_convolution", 9, 13, float_conv, .code = GENERAL, .flags = NN_KEEPS_FORMAT},
    {"aten::convolution", 9, 9, float_conv, .code = GENERAL, .flags = NN_KEEPS_FORMAT},
    {"aten::conv2d", 7, 7, float_conv, .code = FORWARD, .flags = NN_KEEPS_FORMAT},
    {"aten::_convolution_mode", 7, 7, float_conv, .code = FORWARD, .flags = NN_KEEPS_FORMAT},
    {"aten::conv_transpose2d", 8, 8, float_conv, .code = BACKWARD, .flags = NN_KEEPS_FORMAT},
    {"quantized::conv2d", 4, 4, .lower = quantized_conv},
    {"quantized::conv2d_relu", 4, 4, quantized_conv, .fuse = NN_FUSE_RELU},
    {"quantized::conv_transpose2d", 4, 4, .lower = quantized_conv},
    {0},
};
