#include "nnapi/memory_format.h"

#include <string.h>

/* The numbers of c10::MemoryFormat. */
enum { TORCH_CONTIGUOUS = 0, TORCH_CHANNELS_LAST = 2 };

/* From this batch size on, a PyTorch without oneDNN convolves with NNPACK, whose results are
 * contiguous. */
enum { NNPACK_BATCH = 16 };

static nn_live_tensor *live(const nn_graph *graph, nn_value value) {
    return &NN_ITEMS(nn_live_tensor, graph->tensors)[value.index];
}

nn_memory_format nn_format_of(const nn_graph *graph, nn_value value) {
    return value.kind == NN_IS_TENSOR ? live(graph, value)->format : value.format;
}

static bool is_many(nn_size size) { return nn_is_fixed(size) && size.offset > 1; }

/* With one channel or one pixel, a tensor is in both formats, and operators take it to be
 * contiguous. Only a size of 1 can have a misleading stride. */
nn_value nn_with_format(nn_graph *graph, nn_value value, nn_memory_format format) {
    if (value.kind != NN_IS_TENSOR || live(graph, value)->operand.rank != NN_MAX_RANK) {
        return value;
    }
    const nn_size *shape = live(graph, value)->operand.shape;
    const bool formats_differ = is_many(shape[1]) && (is_many(shape[2]) || is_many(shape[3]));
    const bool has_no_unit =
        is_many(shape[0]) && is_many(shape[1]) && is_many(shape[2]) && is_many(shape[3]);
    if (format & NN_CHANNELS_LAST && !formats_differ) {
        format = NN_CHANNELS_LAST;
    } else if (format && (format & NN_CONTIGUOUS ? formats_differ : has_no_unit)) {
        format |= NN_EXACT;
    }
    live(graph, value)->format = format;
    return value;
}

static bool is_integer(nn_value value, int64_t number) {
    return value.kind == NN_IS_INT && nn_is(value.size, number);
}

nn_memory_format nn_format_of_input(nn_value slot) {
    return slot.kind == NN_IS_INT ? (nn_memory_format)slot.size.offset : NN_FORMAT_UNKNOWN;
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

/* An operator that works item by item follows its first tensor, unless that is broadcast. */
static nn_memory_format format_of_map(const nn_node *node, const nn_tensor *result) {
    const nn_memory_format format = nn_format_of(node->graph, nn_arg(node, 0));
    if (!nn_is_tensor(nn_arg(node, 1)) && !nn_is_tensor(nn_arg(node, 2))) {
        return format;
    }
    bool leads = format & NN_EXACT && nn_arg(node, 0).kind == NN_IS_TENSOR;
    for (int axis = 0; leads && axis < result->rank; axis++) {
        const nn_tensor *first = &live(node->graph, nn_arg(node, 0))->operand;
        leads = nn_same(first->shape[axis], result->shape[axis]);
    }
    return leads ? format : NN_FORMAT_UNKNOWN;
}

/* The format that the node's images share. They are a list, or the first argument. A weight can
 * only turn the result to channels-last. */
static nn_memory_format shared_format(const nn_node *node) {
    const nn_graph *graph = node->graph;
    const nn_value images = nn_arg(node, 0);
    const bool is_list = images.kind == NN_IS_LIST;
    const nn_memory_format format =
        nn_format_of(graph, is_list ? nn_item(node, images, 0) : images);
    bool is_shared = format & NN_EXACT && images.kind != NN_IS_CONSTANT;
    for (size_t index = 0; is_list && index < images.list.count; index++) {
        const nn_value item = nn_item(node, images, index);
        is_shared = is_shared && item.kind == NN_IS_TENSOR && nn_format_of(graph, item) == format;
    }
    const nn_value weight = nn_arg(node, 1);
    if (is_shared && !is_list && weight.kind == NN_IS_CONSTANT &&
        nn_as_constant(node, weight).rank == NN_MAX_RANK) {
        const nn_size batch = nn_as_tensor(node, images, false).shape[0];
        is_shared = format & NN_CONTIGUOUS ? weight.format == format
                                           : nn_is_fixed(batch) && batch.offset < NNPACK_BATCH;
    }
    return is_shared ? format : NN_FORMAT_UNKNOWN;
}

nn_memory_format nn_format_of_result(const nn_node *node, const nn_tensor *result) {
    const nn_memory_format format = nn_format_of(node->graph, nn_arg(node, 0));
    const unsigned flags = node->op->flags;
    if (flags & NN_TAKES_FORMAT) {
        if (is_integer(nn_arg(node, 1), TORCH_CONTIGUOUS) && !(format & NN_CONTIGUOUS)) {
            return NN_CONTIGUOUS;
        }
        const bool changes =
            is_integer(nn_arg(node, 1), TORCH_CHANNELS_LAST) && !(format & NN_CHANNELS_LAST);
        return changes ? NN_CHANNELS_LAST : format;
    }
    if (format & NN_CONTIGUOUS && strcmp(node->op->name, "aten::permute") == 0) {
        return moves_last_axis_to_channels(node) ? NN_CHANNELS_LAST : NN_FORMAT_UNKNOWN;
    }
    /* Quantized kernels choose a format of their own, which we do not follow. */
    if (result->type != NN_FLOAT) {
        return NN_FORMAT_UNKNOWN;
    }
    if (flags & NN_KEEPS_FORMAT) {
        return shared_format(node);
    }
    return flags & NN_IN_PLACE ? format_of_map(node, result) : NN_FORMAT_UNKNOWN;
}
