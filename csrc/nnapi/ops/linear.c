/* Linear layers and matrix products. */
#include "nnapi/node.h"
#include "nnapi/steps.h"

static const int swapped[] = {1, 0};
static const nn_value no_bias = {.kind = NN_IS_NONE};

typedef struct {
    nn_value weight;
    bool is_transposed; /* the weight is [inputs, outputs] */
    nn_value bias;
    nn_grid grid;
} layer;

static int rank_of(const nn_node *node, nn_value value) {
    return value.kind == NN_IS_CONSTANT ? nn_as_constant(node, value).rank
                                        : nn_as_tensor(node, value, false).rank;
}

static bool is_bias_vector(const nn_node *node, nn_value bias, nn_size outputs) {
    if (bias.kind != NN_IS_CONSTANT) {
        return false;
    }
    const nn_constant vector = nn_as_constant(node, bias);
    return vector.rank == 1 && nn_is(outputs, vector.shape[0]);
}

static nn_tensor add_term(const nn_node *node, nn_tensor x, nn_value term, double factor) {
    nn_tensor added = nn_as_tensor(node, term, false);
    added = factor == 1 ? added : nn_combine_number(node->model, NN_MUL, added, factor);
    return nn_combine(node->model, NN_ADD, NN_FUSE_NONE, x, added, NULL);
}

/* Feeds the input, the weight and the bias. Returns the number of outputs. */
static nn_size feed_layer(const nn_node *node, const nn_tensor *x, layer *spec) {
    nn_model *model = node->model;
    const bool is_constant = spec->weight.kind == NN_IS_CONSTANT;
    nn_constant matrix = {0};
    nn_tensor weight = {0};
    if (is_constant) {
        matrix = nn_as_constant(node, spec->weight);
        matrix = spec->is_transposed ? nn_permuted_constant(matrix, swapped) : matrix;
        weight.shape[0] = nn_fixed(matrix.shape[0]);
    } else {
        weight = nn_as_tensor(node, spec->weight, false);
        weight = spec->is_transposed ? nn_permute(model, weight, swapped) : weight;
    }
    const nn_size outputs = weight.shape[0];
    (void)NN_CHECK(model, nn_is_fixed(outputs), "the number of outputs cannot be flexible");
    const bool fuses_bias = is_bias_vector(node, spec->bias, outputs);
    const nn_constant bias = fuses_bias ? nn_as_constant(node, spec->bias) : (nn_constant){0};
    const int32_t bias_id =
        nn_bias(model, fuses_bias ? &bias : NULL, outputs.offset, x, matrix.grid.scale).id;
    spec->bias = fuses_bias ? no_bias : spec->bias;
    weight = is_constant ? nn_weight(model, matrix, false) : weight;
    (void)NN_CHECK(model, x->type == weight.type, "the input is %s, but the weight is %s",
                   nn_type_name(x->type), nn_type_name(weight.type));
    nn_require_equal(model, x->shape[x->rank - 1], weight.shape[1],
                     "the features of the input do not match the weight");
    nn_feed(model, x->id);
    nn_feed(model, weight.id);
    nn_feed(model, bias_id);
    return outputs;
}

static nn_tensor fully_connected(const nn_node *node, nn_tensor input, layer spec) {
    nn_model *model = node->model;
    const int weight_rank = rank_of(node, spec.weight);
    if (!NN_CHECK(model, weight_rank == 2 && input.rank > 0,
                  "it needs a weight of rank 2 and an input of rank 1 or more")) {
        return input;
    }
    /* NNAPI merges the leading axes by itself, but does not bring them back. */
    const nn_tensor x = nn_raise_rank(model, nn_to_layout(model, input, false), 2);
    const nn_size outputs = feed_layer(node, &x, &spec);
    const nn_size flat[] = {nn_product(model, x.shape, x.rank - 1), outputs};
    nn_tensor result = nn_with_shape(x, flat, 2);
    result.grid = spec.grid;
    if (x.type == NN_FLOAT) {
        result = nn_declare(model, result);
    }
    nn_feed_int(model, node->op->fuse);
    result = x.type == NN_FLOAT ? nn_emit_into(model, NN_FULLY_CONNECTED, result)
                                : nn_emit(model, NN_FULLY_CONNECTED, result);
    if (input.rank != 2) {
        input.shape[input.rank - 1] = outputs;
        result = nn_reshape(model, result, input.shape, input.rank);
    }
    return spec.bias.kind == NN_IS_NONE ? result : add_term(node, result, spec.bias, 1);
}

static nn_tensor linear(const nn_node *node) {
    const layer spec = {.weight = nn_arg(node, 1), .bias = nn_arg(node, 2)};
    return fully_connected(node, nn_tensor_arg(node, 0), spec);
}

static nn_tensor quantized_linear(const nn_node *node) {
    layer spec = {.weight = nn_item(node, nn_arg(node, 1), 0)};
    nn_expect(node, spec.weight, NN_IS_CONSTANT);
    spec.bias = nn_item(node, nn_arg(node, 1), 1);
    spec.grid = nn_grid_arg(node, 2);
    return fully_connected(node, nn_tensor_arg(node, 0), spec);
}

static nn_tensor addmm(const nn_node *node) {
    const double beta = nn_real_arg(node, 3);
    const double alpha = nn_real_arg(node, 4);
    const bool is_plain = alpha == 1 && beta == 1;
    const layer spec = {.weight = nn_arg(node, 2),
                        .is_transposed = true,
                        .bias = is_plain ? nn_arg(node, 0) : no_bias};
    nn_tensor x = fully_connected(node, nn_tensor_arg(node, 1), spec);
    x = alpha == 1 ? x : nn_combine_number(node->model, NN_MUL, x, alpha);
    return is_plain || beta == 0 ? x : add_term(node, x, nn_arg(node, 0), beta);
}

/* BATCH_MATMUL does not broadcast, so a batch of 1 is repeated. */
static nn_tensor repeat_batches(nn_model *model, nn_tensor x, const nn_size *shape) {
    nn_tensor result = x;
    nn_size repeats[NN_MAX_RANK];
    bool grows = false;
    for (int axis = 0; axis < x.rank; axis++) {
        const bool stays = axis >= x.rank - 2 || nn_same(shape[axis], x.shape[axis]);
        repeats[axis] = stays ? nn_fixed(1) : nn_floor_divide(model, shape[axis], x.shape[axis]);
        result.shape[axis] = stays ? x.shape[axis] : shape[axis];
        grows = grows || !stays;
    }
    if (!grows) {
        return x;
    }
    nn_feed(model, x.id);
    nn_feed_vector(model, repeats, x.rank);
    return nn_emit(model, NN_TILE, result);
}

static nn_tensor batch_matmul(nn_model *model, nn_tensor a, nn_tensor b) {
    const int rank = a.rank > b.rank ? a.rank : b.rank;
    a = nn_raise_rank(model, nn_to_layout(model, a, false), rank);
    b = nn_raise_rank(model, nn_to_layout(model, b, false), rank);
    if (!NN_CHECK(model, a.type == b.type, "the matrices differ in type")) {
        return a;
    }
    nn_require_equal(model, a.shape[rank - 1], b.shape[rank - 2], "the inner sizes do not match");
    nn_tensor result = a;
    result.shape[rank - 1] = b.shape[rank - 1];
    for (int axis = 0; axis < rank - 2; axis++) {
        result.shape[axis] = nn_broadcast(model, a.shape[axis], b.shape[axis]);
    }
    a = repeat_batches(model, a, result.shape);
    b = repeat_batches(model, b, result.shape);
    nn_feed(model, a.id);
    nn_feed(model, b.id);
    nn_feed_bool(model, false);
    nn_feed_bool(model, false);
    return nn_emit(model, NN_BATCH_MATMUL, result);
}

static nn_tensor multiply(nn_model *model, nn_tensor a, nn_tensor b) {
    if (!NN_CHECK(model, a.rank > 0 && b.rank > 0, "an operand has rank 0")) {
        return a;
    }
    /* A vector is a row on the left and a column on the right, and its axis is dropped after. */
    const nn_size column[] = {b.shape[0], nn_fixed(1)};
    const nn_tensor rows = nn_raise_rank(model, a, 2);
    const nn_tensor product =
        batch_matmul(model, rows, b.rank == 1 ? nn_reshape(model, b, column, 2) : b);
    nn_size shape[NN_MAX_RANK];
    int rank = 0;
    for (int axis = 0; axis < product.rank; axis++) {
        if (!(a.rank == 1 && axis == product.rank - 2) &&
            !(b.rank == 1 && axis == product.rank - 1)) {
            shape[rank++] = product.shape[axis];
        }
    }
    return rank == product.rank ? product : nn_reshape(model, product, shape, rank);
}

static nn_tensor matmul(const nn_node *node) {
    const nn_value right = nn_arg(node, 1);
    const nn_tensor a = nn_tensor_arg(node, 0);
    /* A constant matrix becomes FULLY_CONNECTED, which runs on far more devices than
     * BATCH_MATMUL. */
    if (right.kind == NN_IS_CONSTANT && rank_of(node, right) == 2 && a.type == NN_FLOAT) {
        return fully_connected(node, a, (layer){right, true, no_bias, {0, 0}});
    }
    const nn_tensor b = nn_tensor_arg(node, 1);
    if (b.rank == 2 && nn_is_fixed(b.shape[1]) && a.type == NN_FLOAT) {
        return fully_connected(node, a, (layer){right, true, no_bias, {0, 0}});
    }
    return multiply(node->model, a, b);
}

/* Multiplies in float32, since BATCH_MATMUL takes no quint8. */
static nn_tensor quantized_matmul(const nn_node *node) {
    nn_model *model = node->model;
    const nn_grid grid = nn_grid_arg(node, 2);
    const nn_tensor a = nn_dequantize(model, nn_tensor_arg(node, 0));
    const nn_tensor b = nn_dequantize(model, nn_tensor_arg(node, 1));
    return nn_quantize(model, multiply(model, a, b), grid);
}

const nn_operator nn_linear_operators[] = {
    {"aten::linear", 3, 3, .lower = linear},
    {"aten::addmm", 5, 5, .lower = addmm},
    {"aten::matmul", 2, 2, .lower = matmul},
    {"aten::mm", 2, 2, .lower = matmul},
    {"aten::bmm", 2, 2, .lower = matmul},
    {"quantized::matmul", 4, 4, .lower = quantized_matmul},
    {"quantized::linear", 4, 4, .lower = quantized_linear},
    {"quantized::linear_relu", 4, 4, quantized_linear, .fuse = NN_FUSE_RELU},
    {0},
};
