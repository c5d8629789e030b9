/* Operators that cut along an axis, join along one or add to its ends. */
#include <stdlib.h>

#include "nnapi/node.h"
#include "nnapi/steps.h"

/* Slices one axis. NNAPI lets `stop` lie past the end. */
static nn_tensor cut(nn_model *model, nn_tensor x, int axis, nn_size start, nn_size stop,
                     int64_t step) {
    nn_tensor result = x;
    const nn_size span = nn_subtract(model, nn_least(model, stop, x.shape[axis]), start);
    result.shape[axis] = nn_floor_divide(model, nn_plus(model, span, step - 1), nn_fixed(step));
    result = nn_declare(model, result);
    nn_size bounds[3][NN_MAX_RANK];
    int to_the_end = 0;
    for (int place = 0; place < x.rank; place++) {
        const int other = nn_logical_axis(&x, place);
        const bool is_open = other != axis && !nn_is_fixed(x.shape[other]);
        const nn_size whole = is_open ? nn_fixed(0) : x.shape[other];
        bounds[0][place] = other == axis ? start : nn_fixed(0);
        bounds[1][place] = other == axis ? stop : whole;
        bounds[2][place] = nn_fixed(other == axis ? step : 1);
        to_the_end |= is_open << place;
    }
    nn_feed(model, x.id);
    for (size_t index = 0; index < LK_COUNT_OF(bounds); index++) {
        nn_feed_vector(model, bounds[index], x.rank);
    }
    nn_feed_int(model, 0);
    nn_feed_int(model, to_the_end);
    nn_feed_int(model, 0);
    return nn_emit_into(model, NN_STRIDED_SLICE, result);
}

/* A bound of a Python slice, counted from the front. */
static nn_size bound_of(nn_model *model, nn_size bound, nn_size length) {
    if (!nn_is_fixed(bound)) {
        /* The length is added if the bound turns out to be negative. */
        const nn_size sign = nn_greatest(model, nn_least(model, bound, nn_fixed(0)), nn_fixed(-1));
        bound = nn_subtract(model, bound, nn_multiply(model, sign, length));
    } else if (bound.offset >= 0) {
        return bound.offset > INT32_MAX ? length : bound;
    } else {
        bound = nn_plus(model, length, bound.offset < INT32_MIN ? INT32_MIN : bound.offset);
    }
    return nn_greatest(model, bound, nn_fixed(0));
}

static nn_size size_arg_or(const nn_node *node, size_t index, int64_t absent) {
    return nn_is_none(node, index) ? nn_fixed(absent) : nn_as_size(node, nn_arg(node, index));
}

static nn_tensor slice_tensor(const nn_node *node) {
    nn_model *model = node->model;
    const int64_t step = nn_int_arg(node, 4);
    const bool steps_forward = NN_CHECK(model, step > 0, "the step must be positive");
    const nn_tensor x = nn_tensor_arg(node, 0);
    const int axis = nn_as_axis(node, nn_arg(node, 1), x.rank);
    const nn_size start = bound_of(model, size_arg_or(node, 2, 0), x.shape[axis]);
    const nn_size stop = size_arg_or(node, 3, INT64_MAX);
    if (!steps_forward || (nn_is(start, 0) && nn_is(stop, INT64_MAX) && step == 1)) {
        return x;
    }
    return cut(model, x, axis, start, bound_of(model, stop, x.shape[axis]),
               step > INT32_MAX ? INT32_MAX : step);
}

static nn_value slice(const nn_node *node) {
    const nn_value list = nn_arg(node, 0);
    if (node->count == 5) {
        return nn_tensor_value(node->graph, slice_tensor(node), list);
    }
    const nn_size length = nn_fixed((int64_t)nn_as_length(node, list));
    const nn_size start = bound_of(node->model, size_arg_or(node, 1, 0), length);
    const nn_size stop = bound_of(node->model, size_arg_or(node, 2, INT64_MAX), length);
    const int64_t end = nn_as_int(node, nn_size_value(nn_least(node->model, stop, length)));
    const int64_t first = nn_as_int(node, nn_size_value(nn_least(node->model, start, length)));
    nn_value part = nn_new_list(node);
    (void)NN_CHECK(node->model, nn_int_arg(node, 3) == 1, "a list is sliced with a step");
    for (int64_t index = first; index < end && !nn_failed(node->model); index++) {
        nn_extend(node, &part, nn_item(node, list, (size_t)index));
    }
    return part;
}

/* narrow has a length after the index; select has none, and drops the axis. */
static nn_tensor narrow(const nn_node *node) {
    nn_model *model = node->model;
    nn_tensor x = nn_tensor_arg(node, 0);
    const int axis = nn_as_axis(node, nn_arg(node, 1), x.rank);
    const nn_size index = nn_as_size(node, nn_arg(node, 2));
    const nn_size start = bound_of(model, index, x.shape[axis]);
    const nn_size stop = nn_add(model, start, size_arg_or(node, 3, 1));
    nn_require_at_least(model, nn_add(model, x.shape[axis], index), 0, "the index is out of range");
    nn_require_at_least(model, nn_subtract(model, x.shape[axis], stop), 0,
                        "the index is out of range");
    x = cut(model, x, axis, start, stop, 1);
    if (node->count == 4 || nn_failed(model)) {
        return x;
    }
    nn_size shape[NN_MAX_RANK];
    for (int other = 0; other < x.rank - 1; other++) {
        shape[other] = x.shape[other + (other >= axis)];
    }
    return nn_reshape(model, x, shape, x.rank - 1);
}

enum { BY_LENGTH, BY_COUNT };
enum { MOST_PIECES = 1 << 16 };

static nn_value split(const nn_node *node) {
    nn_model *model = node->model;
    const nn_tensor x = nn_tensor_arg(node, 0);
    const int axis = nn_as_axis(node, nn_arg(node, 2), x.rank);
    const nn_size total = x.shape[axis];
    const nn_value how = nn_arg(node, 1);
    nn_size length = nn_fixed(1);
    int64_t count = how.kind == NN_IS_LIST ? (int64_t)how.list.count : 0;
    if (how.kind != NN_IS_LIST) {
        length = nn_as_size(node, how);
        nn_require_at_least(model, length, 1, "a length or count of pieces is not positive");
        const nn_size before_last = nn_plus(model, total, -1);
        if (node->op->code == BY_COUNT) {
            length = nn_plus(model, nn_floor_divide(model, before_last, length), 1);
        }
        const nn_size pieces = nn_plus(model, nn_floor_divide(model, before_last, length), 1);
        const bool trusts_count = node->op->code == BY_COUNT && !nn_is_fixed(pieces);
        count = nn_as_int(node, trusts_count ? how : nn_size_value(pieces));
    }
    (void)NN_CHECK(model, count <= MOST_PIECES, "it makes more than %d pieces", MOST_PIECES);
    nn_value list = nn_new_list(node);
    nn_size start = nn_fixed(0);
    for (int64_t index = 0; index < count && !nn_failed(model); index++) {
        if (how.kind == NN_IS_LIST) {
            length = nn_as_size(node, nn_item(node, how, (size_t)index));
        }
        const nn_size stop = nn_add(model, start, length);
        const nn_tensor piece = cut(model, x, axis, start, stop, 1);
        nn_extend(node, &list, nn_tensor_value(node->graph, piece, nn_arg(node, 0)));
        start = stop;
    }
    if (how.kind == NN_IS_LIST) {
        nn_require_equal(model, start, total, "the lengths do not add up to the size");
    }
    return list;
}

/* The type and layout that all the parts are brought to. */
static nn_tensor common_form(const nn_node *node, nn_value list) {
    nn_tensor form = {.type = NN_INT};
    for (size_t index = 0; index < nn_as_length(node, list); index++) {
        const nn_value part = nn_item(node, list, index);
        const nn_tensor found = part.kind == NN_IS_CONSTANT
                                    ? (nn_tensor){.type = nn_as_constant(node, part).type}
                                    : nn_as_tensor(node, part, false);
        form.type = form.type == NN_INT ? found.type : form.type;
        form.nhwc = form.nhwc || found.nhwc;
    }
    return form;
}

static void join_shape(nn_model *model, nn_tensor *result, const nn_tensor *part, int axis) {
    (void)NN_CHECK(model, part->rank == result->rank, "the tensors differ in rank");
    for (int other = 0; other < part->rank; other++) {
        nn_size *size = &result->shape[other];
        if (other == axis) {
            *size = nn_add(model, *size, part->shape[other]);
        } else {
            nn_require_equal(model, *size, part->shape[other], "the other sizes do not match");
            *size = nn_is_fixed(part->shape[other]) ? part->shape[other] : *size;
        }
    }
}

/* The quantized operator may have a scale and a zero point after the axis. */
static nn_tensor concatenate(const nn_node *node) {
    nn_model *model = node->model;
    const nn_value list = nn_arg(node, 0);
    const size_t count = nn_as_length(node, list);
    nn_tensor result = common_form(node, list);
    const nn_tensor form = result;
    int32_t *ids = NN_CHECK(model, count > 0, "the list of tensors is empty")
                       ? lk_allocate(count, sizeof *ids, &model->status)
                       : NULL;
    if (!ids) {
        return result;
    }
    int axis = 0;
    for (size_t index = 0; index < count; index++) {
        nn_tensor part = nn_as_tensor(node, nn_item(node, list, index), form.nhwc);
        part = nn_to_layout(model, nn_cast(model, part, form.type), form.nhwc);
        ids[index] = part.id;
        if (index == 0) {
            result = part;
            axis = nn_as_axis(node, nn_arg(node, 1), part.rank);
        } else {
            join_shape(model, &result, &part, axis);
        }
    }
    result.grid.scale = nn_is_none(node, 2) ? result.grid.scale : nn_real_arg(node, 2);
    result.grid.zero_point = nn_is_none(node, 3) ? result.grid.zero_point : nn_int_arg(node, 3);
    result = nn_declare(model, result);
    nn_append(model, &model->arguments, ids, count * sizeof *ids);
    free(ids);
    nn_feed_int(model, nn_physical_axis(&result, axis));
    result = nn_emit_into(model, NN_CONCATENATION, result);
    return node->op->fuse ? nn_apply(model, NN_RELU, result) : result;
}

/* PyTorch lists the last axis first, and crops where an amount is negative. */
static nn_margins margins_of(const nn_node *node, nn_tensor *x, bool may_crop) {
    nn_model *model = node->model;
    const nn_value list = nn_arg(node, 1);
    const size_t count = nn_as_length(node, list);
    nn_margins margins = {0};
    if (!NN_CHECK(model, count % 2 == 0 && count / 2 <= (size_t)x->rank && x->rank > 0,
                  "%zu amounts of padding do not suit rank %d", count, x->rank)) {
        return margins;
    }
    for (size_t pair = 0; pair < count / 2; pair++) {
        const int axis = x->rank - 1 - (int)pair;
        nn_size crops[2];
        for (size_t side = 0; side < 2; side++) {
            const nn_size amount = nn_as_size(node, nn_item(node, list, (2 * pair) + side));
            margins.sides[axis][side] = nn_greatest(model, amount, nn_fixed(0));
            crops[side] = nn_subtract(model, margins.sides[axis][side], amount);
            if (!may_crop) {
                nn_require_at_least(model, amount, 0, "a reflection has a negative width");
                nn_require_at_least(model, nn_subtract(model, x->shape[axis], amount), 1,
                                    "a reflection must be narrower than the input");
            }
        }
        if (may_crop && !(nn_is(crops[0], 0) && nn_is(crops[1], 0))) {
            *x = cut(model, *x, axis, crops[0], nn_subtract(model, x->shape[axis], crops[1]), 1);
        }
    }
    return margins;
}

static nn_tensor pad_with(const nn_node *node, size_t value_index) {
    nn_model *model = node->model;
    const double value = nn_is_none(node, value_index) ? 0 : nn_real_arg(node, value_index);
    nn_tensor x = nn_tensor_arg(node, 0);
    const nn_margins margins = margins_of(node, &x, true);
    if (value == 0) {
        return nn_pad(model, x, &margins);
    }
    (void)NN_CHECK(model, nn_item_size(x.type) != 2, "int16 can be padded only with 0");
    const nn_tensor result = nn_feed_margins(model, x, &margins);
    if (x.type == NN_QUANT8) {
        nn_feed_int(model, nn_quantize_number(value, x.grid));
    } else {
        nn_feed(model, nn_float_scalar(model, value));
    }
    return nn_emit(model, NN_PAD_V2, result);
}

static nn_tensor constant_pad(const nn_node *node) { return pad_with(node, 2); }

static nn_tensor reflection_pad(const nn_node *node) {
    nn_tensor x = nn_tensor_arg(node, 0);
    const nn_margins margins = margins_of(node, &x, false);
    const nn_tensor result = nn_feed_margins(node->model, x, &margins);
    nn_feed_int(node->model, 0);
    return nn_emit(node->model, NN_MIRROR_PAD, result);
}

static nn_tensor pad(const nn_node *node) {
    const bool reflects = nn_text_arg_is(node, 2, "reflect");
    (void)NN_CHECK(node->model, reflects || nn_text_arg_is(node, 2, "constant"),
                   "NNAPI has constant and reflect padding, but not replicate or circular");
    return reflects ? reflection_pad(node) : pad_with(node, 3);
}

const nn_operator nn_slice_operators[] = {
    {"aten::slice", 4, 5, .evaluate = slice},
    {"aten::narrow", 4, 4, narrow, .flags = NN_VIEW},
    {"aten::select", 3, 3, narrow, .flags = NN_VIEW},
    {"aten::split", 3, 3, .evaluate = split, .code = BY_LENGTH},
    {"aten::split_with_sizes", 3, 3, .evaluate = split, .code = BY_LENGTH},
    {"aten::chunk", 3, 3, .evaluate = split, .code = BY_COUNT},
    {"aten::cat", 2, 2, .lower = concatenate, .flags = NN_KEEPS_FORMAT},
    {"aten::concat", 2, 2, .lower = concatenate, .flags = NN_KEEPS_FORMAT},
    {"aten::concatenate", 2, 2, .lower = concatenate, .flags = NN_KEEPS_FORMAT},
    {"quantized::cat", 4, 4, .lower = concatenate},
    {"quantized::cat_relu", 4, 4, concatenate, .fuse = NN_FUSE_RELU},
    {"aten::pad", 4, 4, .lower = pad},
    {"aten::constant_pad_nd", 3, 3, .lower = constant_pad},
    {"aten::reflection_pad1d", 2, 2, .lower = reflection_pad},
    {"aten::reflection_pad2d", 2, 2, .lower = reflection_pad},
    {0},
};
