#include "nnapi/memory_format.h"

#include <string.h>

/* The numbers of c10::MemoryFormat. */
enum { TORCH_CONTIGUOUS = 0, TORCH_CHANNELS_LAST = 2 };

nn_memory_format nn_format_of(const nn_graph *graph, nn_value value) {
    return value.kind == NN_IS_TENSOR ? NN_ITEMS(nn_live_tensor, graph->tensors)[value.index].format
                                      : NN_FORMAT_UNKNOWN;
}

nn_value nn_with_format(nn_graph *graph, nn_value value, nn_memory_format format) {
    if (value.kind == NN_IS_TENSOR) {
        NN_ITEMS(nn_live_tensor, graph->tensors)[value.index].format = format;
    }
    return value;
}

static bool is_integer(nn_value value, int64_t number) {
    return value.kind == NN_IS_INT && nn_is(value.size, number);
}

nn_memory_format nn_format_of_input(nn_value slot) {
    if (is_integer(slot, NN_CONTIGUOUS)) {
        return NN_CONTIGUOUS;
    }
    return is_integer(slot, NN_CHANNELS_LAST) ? NN_CHANNELS_LAST : NN_FORMAT_UNKNOWN;
}

static bool moves_last_axis_to_channels(const nn_node *node) {
    const int order[] = {0, 3, 1, 2};
    bool matches = nn_as_length(node, nn_arg(node, 1)) == NN_MAX_RANK;
    for (size_t axis = 0; matches && axis < NN_MAX_RANK; axis++) {
        const nn_value item = nn_item(node, nn_arg(node, 1), axis);
        matches = nn_as_axis(node, item, NN_MAX_RANK) == order[axis];
    }
    return matches;
}

/* The operators that have an in-place form work item by item. A second tensor has a say in the
 * format, and quantized kernels choose their own. */
static bool maps_one_float_tensor(const nn_node *node) {
    for (size_t index = 1; index < node->count; index++) {
        const nn_kind kind = nn_arg(node, index).kind;
        if (kind == NN_IS_TENSOR || kind == NN_IS_CONSTANT) {
            return false;
        }
    }
    return node->op->flags & NN_IN_PLACE && nn_tensor_arg(node, 0).type == NN_FLOAT;
}

nn_memory_format nn_format_of_result(const nn_node *node) {
    const nn_memory_format format = nn_format_of(node->graph, nn_arg(node, 0));
    if (node->op->flags & NN_TAKES_FORMAT) {
        if (is_integer(nn_arg(node, 1), TORCH_CONTIGUOUS)) {
            return NN_CONTIGUOUS;
        }
        return is_integer(nn_arg(node, 1), TORCH_CHANNELS_LAST) ? NN_CHANNELS_LAST : format;
    }
    if (format == NN_CONTIGUOUS && strcmp(node->op->name, "aten::permute") == 0) {
        return moves_last_axis_to_channels(node) ? NN_CHANNELS_LAST : NN_FORMAT_UNKNOWN;
    }
    return format != NN_FORMAT_UNKNOWN && maps_one_float_tensor(node) ? format : NN_FORMAT_UNKNOWN;
}
