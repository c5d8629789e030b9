#include "nnapi/node.h"

#include <inttypes.h>
#include <string.h>

static const nn_value none = {.kind = NN_IS_NONE};

static const char *const kind_names[] = {
    [NN_IS_OPAQUE] = "an object of another type",
    [NN_IS_NONE] = "None",
    [NN_IS_BOOL] = "a bool",
    [NN_IS_INT] = "an integer",
    [NN_IS_FLOAT] = "a float",
    [NN_IS_TEXT] = "a string",
    [NN_IS_LIST] = "a list",
    [NN_IS_CONSTANT] = "a constant tensor",
    [NN_IS_TENSOR] = "a tensor that depends on the inputs",
};

/* Finds the place that holds a list's successor. A list that a node made has a spare item ahead of
 * its first. Once the list is changed, that item holds the new list, so every name of the list sees
 * the change. */
static nn_value *successor_of(const nn_node *node, nn_value list) {
    return &NN_ITEMS(nn_value, node->graph->items)[list.list.first - 1];
}

static nn_value latest(const nn_node *node, nn_value value) {
    while (value.kind == NN_IS_LIST && !value.is_stored &&
           successor_of(node, value)->kind != NN_IS_NONE) {
        value = *successor_of(node, value);
    }
    return value;
}

nn_value nn_arg(const nn_node *node, size_t index) {
    return index < node->count
               ? latest(node, NN_ITEMS(nn_value, node->graph->slots)[node->wires[index]])
               : none;
}

nn_value nn_item(const nn_node *node, nn_value list, size_t index) {
    return index < nn_as_length(node, list)
               ? latest(node, NN_ITEMS(nn_value, node->graph->items)[list.list.first + index])
               : none;
}

bool nn_expect(const nn_node *node, nn_value value, nn_kind kind) {
    nn_model *model = node->model;
    if (value.kind == NN_IS_LOST && !nn_failed(model)) {
        return LK_FAIL(&model->status, LK_STOPPED, "an earlier node was refused");
    }
    return NN_CHECK(model, value.kind != NN_IS_UNSUPPORTED, "%s", value.text) &&
           NN_CHECK(model, value.kind == kind, "an argument is %s, where %s is needed",
                    kind_names[value.kind], kind_names[kind]);
}

nn_size nn_as_size(const nn_node *node, nn_value value) {
    return value.kind == NN_IS_BOOL || nn_expect(node, value, NN_IS_INT) ? value.size : nn_fixed(1);
}

int64_t nn_as_int(const nn_node *node, nn_value value) {
    const nn_size size = nn_as_size(node, value);
    return NN_CHECK(node->model, nn_is_fixed(size),
                    "an argument depends on a flexible size, but must be known when converting")
               ? size.offset
               : 1;
}

double nn_as_real(const nn_node *node, nn_value value) {
    return value.kind == NN_IS_FLOAT ? value.real : (double)nn_as_int(node, value);
}

size_t nn_as_length(const nn_node *node, nn_value list) {
    return nn_expect(node, list, NN_IS_LIST) ? list.list.count : 0;
}

nn_constant nn_as_constant(const nn_node *node, nn_value value) {
    return nn_expect(node, value, NN_IS_CONSTANT)
               ? NN_ITEMS(nn_constant, node->graph->constants)[value.index]
               : (nn_constant){.type = NN_FLOAT};
}

nn_tensor nn_as_tensor(const nn_node *node, nn_value value, bool nhwc) {
    if (value.kind == NN_IS_CONSTANT) {
        return nn_weight(node->model, nn_as_constant(node, value), nhwc);
    }
    if (value.kind == NN_IS_FLOAT) {
        return nn_float_tensor(node->model, value.real);
    }
    if (nn_is_number(value)) {
        return nn_integers(node->model, (nn_tensor){.type = NN_INT}, &value.size);
    }
    if (!nn_expect(node, value, NN_IS_TENSOR)) {
        return (nn_tensor){.type = NN_FLOAT};
    }
    const nn_live_tensor *tensors = NN_ITEMS(nn_live_tensor, node->graph->tensors);
    const nn_live_tensor *tensor = &tensors[value.index];
    (void)NN_CHECK(node->model, tensor->writes_seen == tensors[tensor->storage].writes,
                   "it reads a tensor that was changed in place through another view of its "
                   "memory; use the operator's out-of-place form");
    return tensor->operand;
}

void nn_require_float32(const nn_node *node, nn_value value) {
    (void)NN_CHECK(node->model, value.kind != NN_IS_FLOAT || !value.is_boxed || value.bits == 32,
                   "PyTorch computes this in a float of %d bits, and NNAPI in float32; "
                   "call float() on the tensor of rank 0",
                   value.bits);
}

int nn_as_axis(const nn_node *node, nn_value value, int rank) {
    const int64_t axis = nn_as_int(node, value);
    if (!NN_CHECK(node->model, axis >= -rank && axis < rank,
                  "dimension %" PRId64 " is out of range for rank %d", axis, rank)) {
        return 0;
    }
    return (int)(axis < 0 ? axis + rank : axis);
}

int64_t nn_int_arg(const nn_node *node, size_t index) {
    return nn_as_int(node, nn_arg(node, index));
}

double nn_real_arg(const nn_node *node, size_t index) {
    return nn_as_real(node, nn_arg(node, index));
}

nn_tensor nn_tensor_arg(const nn_node *node, size_t index) {
    nn_require_float32(node, nn_arg(node, index));
    return nn_as_tensor(node, nn_arg(node, index), false);
}

nn_tensor nn_described(const nn_node *node, size_t index) {
    const nn_value value = nn_arg(node, index);
    nn_tensor description = {0};
    if (value.kind == NN_IS_CONSTANT) {
        const nn_constant constant = nn_as_constant(node, value);
        description.type = constant.type;
        description.grid = constant.grid;
        for (; description.rank < constant.rank; description.rank++) {
            description.shape[description.rank] = nn_fixed(constant.shape[description.rank]);
        }
    } else if (nn_expect(node, value, NN_IS_TENSOR)) {
        description = NN_ITEMS(nn_live_tensor, node->graph->tensors)[value.index].operand;
    }
    return description;
}

bool nn_text_arg_is(const nn_node *node, size_t index, const char *text) {
    const nn_value value = nn_arg(node, index);
    return value.kind == NN_IS_TEXT && strcmp(value.text, text) == 0;
}

nn_tensor nn_image_arg(const nn_node *node, size_t index) {
    const nn_tensor image = nn_tensor_arg(node, index);
    (void)NN_CHECK(node->model, image.rank == NN_MAX_RANK,
                   "the input has rank %d, but NNAPI needs a batch of images, of rank 4",
                   image.rank);
    return image;
}

nn_grid nn_grid_arg(const nn_node *node, size_t index) {
    const double scale = nn_real_arg(node, index);
    return (nn_grid){scale, nn_int_arg(node, index + 1)};
}

nn_value nn_pair_item(const nn_node *node, nn_value list, size_t axis) {
    const size_t count = nn_as_length(node, list);
    (void)NN_CHECK(node->model, count == 1 || count == 2,
                   "a list has %zu entries, but NNAPI works on 2 spatial dimensions", count);
    return nn_item(node, list, count == 1 ? 0 : axis);
}

int64_t nn_pair_int(const nn_node *node, nn_value list, size_t axis, int64_t least) {
    const int64_t number = nn_as_int(node, nn_pair_item(node, list, axis));
    return NN_CHECK(node->model, number >= least && number <= INT32_MAX,
                    "a kernel size, stride, padding or dilation of %" PRId64 " is below %" PRId64
                    " or beyond int32",
                    number, least)
               ? number
               : 1;
}

int nn_shape_arg(const nn_node *node, size_t index, nn_size *shape) {
    const nn_value list = nn_arg(node, index);
    const size_t rank = nn_as_length(node, list);
    if (!NN_CHECK(node->model, rank <= NN_MAX_RANK,
                  "the result has rank %zu; NNAPI allows 4 at most", rank)) {
        return 0;
    }
    for (size_t axis = 0; axis < rank; axis++) {
        shape[axis] = nn_as_size(node, nn_item(node, list, axis));
    }
    return (int)rank;
}

nn_value nn_tensor_value(nn_graph *graph, nn_tensor operand, nn_value viewed) {
    const size_t index = NN_COUNT(nn_live_tensor, graph->tensors);
    nn_live_tensor tensor = {
        .operand = operand, .storage = index, .is_stored = viewed.kind == NN_IS_CONSTANT};
    if (viewed.kind == NN_IS_TENSOR) {
        const nn_live_tensor *base = &NN_ITEMS(nn_live_tensor, graph->tensors)[viewed.index];
        tensor.storage = base->storage;
        tensor.writes_seen = base->writes_seen;
        tensor.is_stored = base->is_stored;
    }
    return nn_append(&graph->model, &graph->tensors, &tensor, sizeof tensor)
               ? (nn_value){.kind = NN_IS_TENSOR, .index = index}
               : (nn_value){.kind = NN_IS_LOST};
}

nn_value nn_new_list(const nn_node *node) {
    if (!nn_append(node->model, &node->graph->items, &none, sizeof none)) {
        return (nn_value){.kind = NN_IS_LOST};
    }
    return (nn_value){.kind = NN_IS_LIST, .list = {NN_COUNT(nn_value, node->graph->items), 0}};
}

void nn_extend(const nn_node *node, nn_value *list, nn_value item) {
    list->list.count += nn_append(node->model, &node->graph->items, &item, sizeof item);
}

nn_value nn_change_list(const nn_node *node, nn_value list, nn_value changed) {
    if (list.kind != NN_IS_LIST || list.is_stored) {
        (void)NN_CHECK(node->model, !list.is_stored,
                       "it changes a list of the module, and an NNAPI model has no state");
        nn_expect(node, list, NN_IS_LIST);
        return changed;
    }
    *successor_of(node, list) = nn_failed(node->model) ? (nn_value){.kind = NN_IS_LOST} : changed;
    return changed;
}
