/* Runs each node through the operator table. A refusal is noted, and the walk goes on. */
#include <stdlib.h>
#include <string.h>

#include "nnapi/memory_format.h"
#include "nnapi/node.h"
#include "nnapi/steps.h"

enum { DEEPEST_BRANCH = 64, ROWS_PER_FAMILY = 256 };

static const nn_operator *const families[] = {
    nn_activation_operators, nn_arithmetic_operators, nn_conv_operators,   nn_convert_operators,
    nn_linear_operators,     nn_pool_operators,       nn_resize_operators, nn_shape_operators,
    nn_slice_operators,      nn_value_operators,
};

static const nn_value lost = {.kind = NN_IS_LOST};
static const nn_value no_base = {.kind = NN_IS_NONE};

static bool index_operators(nn_graph *graph) {
    for (int32_t family = 0; family < (int32_t)LK_COUNT_OF(families); family++) {
        for (int32_t row = 0; families[family][row].name; row++) {
            const char *name = families[family][row].name;
            if (!nn_map_add(&graph->operators, name, strlen(name), (family * ROWS_PER_FAMILY) + row,
                            &graph->model.status)) {
                return false;
            }
        }
    }
    return true;
}

static const nn_operator *find_operator(const nn_graph *graph, const char *name, size_t length) {
    const int32_t place = nn_map_find(&graph->operators, name, length);
    return place == NN_ABSENT ? NULL : &families[place / ROWS_PER_FAMILY][place % ROWS_PER_FAMILY];
}

/* Moves a refusal from the model's status to the list of problems, so that the walk can go on.
 * Running out of memory is not moved, and ends the walk. */
static void settle(nn_graph *graph, nn_place place, size_t index) {
    nn_model *model = &graph->model;
    const lk_code code = model->status.code;
    if (code == LK_OK || code == LK_NO_MEMORY) {
        return;
    }
    const nn_problem problem = {place, index, model->status};
    model->status.code = LK_OK;
    model->first_fed = NN_COUNT(int32_t, model->arguments);
    if (code != LK_STOPPED) {
        nn_append(model, &graph->problems, &problem, sizeof problem);
    }
}

static void add_input(nn_graph *graph, size_t index) {
    nn_model *model = &graph->model;
    nn_value *slot = &NN_ITEMS(nn_value, graph->slots)[index];
    nn_tensor input = NN_ITEMS(nn_tensor, graph->inputs)[index];
    (void)NN_CHECK(model, slot->kind != NN_IS_UNSUPPORTED, "%s", slot->text);
    (void)NN_CHECK(model, input.rank > 0,
                   "it has rank 0, which NNAPI reads as unknown; give it the shape [1]");
    (void)NN_CHECK(model, !input.nhwc || input.rank == NN_MAX_RANK,
                   "nnapi_nhwc needs rank 4, but the tensor has rank %d", input.rank);
    for (int axis = 0; axis < input.rank; axis++) {
        if (nn_is(input.shape[axis], 0)) {
            input.shape[axis] = nn_input_size(model, index, axis);
        }
    }
    input = nn_declare(model, input);
    nn_append(model, &model->inputs, &input.id, sizeof input.id);
    *slot =
        nn_with_format(graph, nn_tensor_value(graph, input, no_base), nn_format_of_input(*slot));
}

static bool can_write(const nn_node *node, nn_value target) {
    const nn_live_tensor *tensors = NN_ITEMS(nn_live_tensor, node->graph->tensors);
    const bool is_stored = target.kind == NN_IS_TENSOR
                               ? tensors[target.index].is_stored
                               : target.kind == NN_IS_CONSTANT || target.is_stored;
    return NN_CHECK(node->model, !is_stored,
                    "it changes a constant or a buffer, and an NNAPI model has no state");
}

static nn_value write_in_place(const nn_node *node, nn_tensor result) {
    const nn_value target = nn_arg(node, 0);
    if (!can_write(node, target) || !nn_expect(node, target, NN_IS_TENSOR)) {
        return lost;
    }
    nn_live_tensor *tensors = NN_ITEMS(nn_live_tensor, node->graph->tensors);
    nn_live_tensor *tensor = &tensors[target.index];
    if (!NN_CHECK(node->model,
                  result.type == tensor->operand.type && result.rank == tensor->operand.rank,
                  "the result does not have the type and rank of the tensor that it is put in")) {
        return lost;
    }
    tensor->operand = result;
    tensor->writes_seen = ++tensors[tensor->storage].writes;
    return target;
}

static bool can_be_folded(const nn_node *node) {
    const nn_value first = nn_arg(node, 0);
    const nn_value second = nn_arg(node, 1);
    if (first.kind == NN_IS_LIST) {
        return second.kind == NN_IS_LIST && node->op->code == NN_ADD;
    }
    return nn_is_number(first) && !nn_is_tensor(second);
}

static bool may_be_view(const nn_node *node, const nn_tensor *result) {
    const unsigned flags = node->op->flags;
    if (!(flags & NN_CASTS) || nn_is_number(nn_arg(node, 0))) {
        return flags & NN_VIEW;
    }
    /* `copy` is the last argument, or the one before a memory format. */
    const nn_value last = nn_arg(node, node->count - 1);
    const nn_value copy = last.kind == NN_IS_BOOL ? last : nn_arg(node, node->count - 2);
    const bool copies = copy.kind == NN_IS_BOOL && nn_is(copy.size, 1);
    return !copies && nn_described(node, 0).type == result->type;
}

static nn_value result_of(nn_node *node, const char *kind) {
    nn_model *model = node->model;
    const size_t length = strlen(kind);
    node->op = find_operator(node->graph, kind, length);
    const bool in_place = !node->op && length > 0 && kind[length - 1] == '_';
    if (in_place) {
        node->op = find_operator(node->graph, kind, length - 1);
    }
    const nn_operator *op = node->op;
    if (!NN_CHECK(model, op && (!in_place || op->flags & NN_IN_PLACE),
                  "this operator has no NNAPI lowering") ||
        !NN_CHECK(model, node->count >= op->fewest_args && node->count <= op->most_args,
                  "its overload with %zu arguments has no NNAPI lowering", node->count)) {
        return lost;
    }
    model->subject = op->name;
    for (size_t index = 0; op->lower && index < node->count; index++) {
        const nn_value arg = nn_arg(node, index);
        (void)NN_CHECK(model, arg.kind != NN_IS_UNSUPPORTED, "%s", arg.text);
    }
    if (!op->lower || (op->evaluate && can_be_folded(node))) {
        nn_value result = op->evaluate(node);
        const nn_value target = nn_arg(node, 0);
        if (in_place && target.kind == NN_IS_LIST) {
            return nn_change_list(node, target, result);
        }
        if (in_place && can_write(node, target)) {
            result = target.kind == NN_IS_FLOAT
                         ? nn_boxed_real(nn_as_real(node, result), target.bits)
                         : result;
            NN_ITEMS(nn_value, node->graph->slots)[node->wires[0]] = result;
        }
        return result;
    }
    const nn_tensor result = op->lower(node);
    if (in_place || (op->flags & NN_IN_PLACE_IF_ASKED && node->count > 1 && nn_int_arg(node, 1))) {
        return write_in_place(node, result);
    }
    const nn_value base = may_be_view(node, &result) ? nn_arg(node, 0) : no_base;
    return nn_with_format(node->graph, nn_tensor_value(node->graph, result, base),
                          nn_format_of_result(node, &result));
}

static void set_outputs(const nn_node *node, const nn_record *record, nn_value result) {
    const bool spreads = node->op && node->op->flags & NN_SPREAD;
    const size_t count = spreads ? nn_as_length(node, result) : 1;
    const bool is_whole =
        NN_CHECK(node->model, count == record->output_count,
                 "it gives %zu results, where %zu are expected", count, record->output_count);
    for (size_t index = 0; index < record->output_count; index++) {
        const nn_value output = spreads && is_whole ? nn_item(node, result, index) : result;
        const size_t slot = NN_ITEMS(size_t, node->graph->wires)[record->first_output + index];
        NN_ITEMS(nn_value, node->graph->slots)[slot] = is_whole ? output : lost;
    }
}

static void lower_nodes(nn_graph *graph, size_t first, size_t end, int depth);

/* Lowers the branch of a prim::If that is taken, which ranks or fixed sizes must decide. Returns
 * the number of nodes in both branches. */
static size_t lower_branch(const nn_node *node, size_t index, size_t end, int depth) {
    nn_model *model = node->model;
    const size_t room = end - index - 1;
    const uint64_t when_true = (uint64_t)nn_int_arg(node, 1);
    const uint64_t when_false = (uint64_t)nn_int_arg(node, 2);
    if (!NN_CHECK(model, when_true <= room && when_false <= room - when_true,
                  "its branches are longer than the graph")) {
        return 0;
    }
    const bool holds = nn_int_arg(node, 0) != 0;
    if (NN_CHECK(model, depth < DEEPEST_BRANCH, "branches nest more than %d deep", depth)) {
        const size_t first = index + 1 + (holds ? 0 : when_true);
        lower_nodes(node->graph, first, first + (holds ? when_true : when_false), depth + 1);
    }
    return when_true + when_false;
}

static void lower_nodes(nn_graph *graph, size_t first, size_t end, int depth) {
    for (size_t index = first; index < end && !nn_failed(&graph->model); index++) {
        const nn_record *record = &NN_ITEMS(nn_record, graph->nodes)[index];
        nn_node node = {.graph = graph, .model = &graph->model, .count = record->input_count};
        node.wires = node.count ? NN_ITEMS(size_t, graph->wires) + record->first_input : NULL;
        const bool branches = strcmp(record->kind, "prim::If") == 0;
        const size_t skipped = branches ? lower_branch(&node, index, end, depth) : 0;
        if (!branches || nn_failed(node.model)) {
            set_outputs(&node, record, branches ? lost : result_of(&node, record->kind));
        }
        settle(graph, NN_AT_NODE, index);
        index += skipped;
    }
}

static void add_output(const nn_node *node, nn_value value) {
    nn_model *model = node->model;
    (void)NN_CHECK(model,
                   value.kind != NN_IS_LIST && value.kind != NN_IS_NONE && !nn_is_number(value),
                   "a model must return a tensor or a flat tuple of tensors");
    nn_tensor output = nn_as_tensor(node, value, false);
    if (NN_CHECK(model, output.rank > 0,
                 "it has rank 0, which NNAPI cannot return; use keepdim=True or reshape(1)") &&
        !NN_ITEMS(nn_tensor, model->operands)[output.id].can_be_output) {
        output = nn_copy(model, output);
    }
    nn_append(model, &node->graph->outputs, &output, sizeof output);
    if (nn_append(model, &model->outputs, &output.id, sizeof output.id)) {
        NN_ITEMS(nn_tensor, model->operands)[output.id].can_be_output = false;
    }
}

static void add_outputs(nn_graph *graph) {
    const nn_node node = {
        .graph = graph, .model = &graph->model, .wires = &graph->result, .count = 1};
    const nn_value result = nn_arg(&node, 0);
    const bool is_tuple = result.kind == NN_IS_LIST && result.list.count > 0;
    for (size_t index = 0; index < (is_tuple ? result.list.count : 1); index++) {
        add_output(&node, is_tuple ? nn_item(&node, result, index) : result);
        settle(graph, NN_AT_OUTPUT, index);
    }
}

bool nn_lower(nn_graph *graph) {
    nn_model *model = &graph->model;
    if (!index_operators(graph)) {
        return false;
    }
    nn_bool_scalar(model, false);
    nn_bool_scalar(model, true);
    model->subject = "input";
    for (size_t index = 0; index < NN_COUNT(nn_tensor, graph->inputs); index++) {
        add_input(graph, index);
        settle(graph, NN_AT_INPUT, index);
    }
    lower_nodes(graph, 0, NN_COUNT(nn_record, graph->nodes), 0);
    add_outputs(graph);
    return !nn_failed(model);
}

void nn_graph_free(nn_graph *graph) {
    const lk_buffer *buffers[] = {&graph->slots,   &graph->items,   &graph->constants,
                                  &graph->inputs,  &graph->nodes,   &graph->wires,
                                  &graph->tensors, &graph->outputs, &graph->problems};
    for (size_t index = 0; index < LK_COUNT_OF(buffers); index++) {
        free(buffers[index]->data);
    }
    nn_map_free(&graph->operators);
    nn_model_free(&graph->model);
}
