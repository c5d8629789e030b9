/* Operators that rearrange or reduce whole axes. */
#include "nnapi/node.h"
#include "nnapi/steps.h"

static nn_tensor unsqueeze(const nn_node *node) {
    nn_model *model = node->model;
    const nn_tensor x = nn_tensor_arg(node, 0);
    const int added = nn_as_axis(node, nn_arg(node, 1), x.rank + 1);
    if (!NN_CHECK(model, x.rank < NN_MAX_RANK, "the result has rank 5; NNAPI allows 4 at most")) {
        return x;
    }
    nn_size shape[NN_MAX_RANK];
    for (int axis = 0, old = 0; axis <= x.rank; axis++) {
        shape[axis] = axis == added ? nn_fixed(1) : x.shape[old++];
    }
    const nn_tensor result = nn_with_shape(x, shape, x.rank + 1);
    if (x.rank == 0) {
        return result;
    }
    nn_feed(model, x.id);
    nn_feed_int(model, nn_int_arg(node, 1));
    return nn_emit(model, NN_EXPAND_DIMS, result);
}

/* A bit for each axis that the argument names: one, a list, or None for all. */
static unsigned axes_arg(const nn_node *node, size_t index, int rank) {
    const nn_value axes = nn_arg(node, index);
    if (axes.kind == NN_IS_NONE) {
        return (1U << rank) - 1;
    }
    if (axes.kind != NN_IS_LIST) {
        return 1U << nn_as_axis(node, axes, rank);
    }
    unsigned bits = 0;
    for (size_t item = 0; item < axes.list.count; item++) {
        const unsigned bit = 1U << nn_as_axis(node, nn_item(node, axes, item), rank);
        (void)NN_CHECK(node->model, !(bits & bit), "a dimension is named twice");
        bits |= bit;
    }
    return bits;
}

static nn_tensor squeeze(const nn_node *node) {
    const nn_tensor x = nn_tensor_arg(node, 0);
    const unsigned named = axes_arg(node, 1, x.rank);
    nn_size shape[NN_MAX_RANK];
    int rank = 0;
    for (int axis = 0; axis < x.rank; axis++) {
        const bool is_named = named >> axis & 1;
        /* The rank must be known now. A flexible size is taken to be 1 only if it is picked out. */
        const bool is_flexible = is_named && !nn_is_fixed(x.shape[axis]);
        const bool is_picked = is_flexible && node->count > 1;
        if (is_picked) {
            nn_require_equal(node->model, x.shape[axis], nn_fixed(1),
                             "a flexible size that is squeezed must be 1");
        } else if (is_flexible) {
            nn_require_at_least(node->model, x.shape[axis], 2,
                                "a flexible size of 1 would change the rank of the result");
        }
        if (!is_picked && (!is_named || !nn_is(x.shape[axis], 1))) {
            shape[rank++] = x.shape[axis];
        }
    }
    return rank == x.rank ? x : nn_reshape(node->model, x, shape, rank);
}

/* Puts a size in place of the -1 in `shape`, if it has one, and checks the count of elements. */
static void resolve_shape(nn_model *model, const nn_size *sizes, int count, nn_size *shape,
                          int rank) {
    nn_size old[NN_MAX_RANK];
    for (int index = 0; index < count; index++) {
        old[index] = sizes[index];
    }
    nn_size known = nn_fixed(1);
    int wildcard = -1;
    for (int axis = 0; axis < rank; axis++) {
        if (nn_is(shape[axis], -1) && wildcard < 0) {
            wildcard = axis;
            continue;
        }
        nn_require_at_least(model, shape[axis], 1, "a size must be positive, or the only -1");
        /* Sizes on both sides cancel, so that view(x.size(0), -1) has a fixed second size. */
        int twin = 0;
        while (twin < count && !nn_same(old[twin], shape[axis])) {
            twin++;
        }
        if (twin < count) {
            old[twin] = nn_fixed(1);
        } else {
            known = nn_multiply(model, known, shape[axis]);
        }
    }
    const nn_size total = nn_product(model, old, count);
    if (wildcard >= 0) {
        shape[wildcard] = nn_floor_divide(model, total, known);
        known = nn_multiply(model, known, shape[wildcard]);
    }
    nn_require_equal(model, total, known, "the new shape has another number of elements");
}

static nn_tensor reshape(const nn_node *node) {
    nn_model *model = node->model;
    nn_size given[NN_MAX_RANK] = {{0}};
    const int rank = nn_shape_arg(node, 1, given);
    const nn_tensor x = nn_in_element_order(model, nn_tensor_arg(node, 0));
    nn_tensor result = nn_with_shape(x, given, rank);
    resolve_shape(model, x.shape, x.rank, result.shape, rank);
    if (rank == 0) {
        return nn_reshape(model, x, given, 0);
    }
    nn_feed(model, x.id);
    nn_feed_vector(model, given, rank);
    return nn_emit(model, NN_RESHAPE, result);
}

static nn_tensor reshape_as(const nn_node *node) {
    const nn_tensor x = nn_tensor_arg(node, 0);
    nn_tensor other = nn_described(node, 1);
    resolve_shape(node->model, x.shape, x.rank, other.shape, other.rank);
    return nn_reshape(node->model, x, other.shape, other.rank);
}

/* Reshapes axes `first` to `last` into the `count` sizes of `middle`. */
static nn_tensor replace_axes(nn_model *model, nn_tensor x, int first, int last,
                              const nn_size *middle, int count) {
    const int rank = x.rank - (last - first + 1) + count;
    if (!NN_CHECK(model, rank <= NN_MAX_RANK, "the result has rank %d; NNAPI allows 4 at most",
                  rank)) {
        return x;
    }
    nn_size shape[NN_MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        const bool is_new = axis >= first && axis < first + count;
        shape[axis] =
            is_new ? middle[axis - first] : x.shape[axis < first ? axis : axis + x.rank - rank];
    }
    return nn_reshape(model, x, shape, rank);
}

static nn_tensor flatten(const nn_node *node) {
    nn_model *model = node->model;
    const nn_tensor x = nn_raise_rank(model, nn_tensor_arg(node, 0), 1);
    const int first = nn_as_axis(node, nn_arg(node, 1), x.rank);
    const int last = nn_as_axis(node, nn_arg(node, 2), x.rank);
    (void)NN_CHECK(model, first <= last, "the first dimension comes after the last");
    const nn_size merged = nn_product(model, x.shape + first, last - first + 1);
    return replace_axes(model, x, first, last, &merged, 1);
}

static nn_tensor unflatten(const nn_node *node) {
    nn_size sizes[NN_MAX_RANK] = {{0}};
    const int count = nn_shape_arg(node, 2, sizes);
    const nn_tensor x = nn_tensor_arg(node, 0);
    const int axis = nn_as_axis(node, nn_arg(node, 1), x.rank);
    resolve_shape(node->model, x.shape + axis, 1, sizes, count);
    return replace_axes(node->model, x, axis, axis, sizes, count);
}

static nn_tensor permute(const nn_node *node) {
    const nn_tensor x = nn_tensor_arg(node, 0);
    const nn_value list = nn_arg(node, 1);
    int order[NN_MAX_RANK];
    for (int axis = 0; axis < x.rank; axis++) {
        order[axis] = nn_as_axis(node, nn_item(node, list, (size_t)axis), x.rank);
    }
    (void)NN_CHECK(node->model, axes_arg(node, 1, x.rank) == (1U << x.rank) - 1,
                   "the order must name every dimension");
    return nn_permute(node->model, x, order);
}

static nn_tensor reverse_axes(const nn_node *node) {
    const nn_tensor x = nn_tensor_arg(node, 0);
    const int backwards[] = {3, 2, 1, 0};
    return nn_permute(node->model, x, backwards + (NN_MAX_RANK - x.rank));
}

/* The source and the destination are two axes, or two lists of them. */
static nn_tensor move_axes(const nn_node *node) {
    const nn_tensor x = nn_tensor_arg(node, 0);
    const nn_value from = nn_arg(node, 1);
    const nn_value to = nn_arg(node, 2);
    const bool has_lists = from.kind == NN_IS_LIST;
    const size_t count = has_lists ? from.list.count : 1;
    (void)NN_CHECK(node->model, !has_lists || count == nn_as_length(node, to),
                   "the source and the destination differ in length");
    int order[NN_MAX_RANK] = {0};
    for (size_t index = 0; index < count; index++) {
        const int place = nn_as_axis(node, has_lists ? nn_item(node, to, index) : to, x.rank);
        order[place] = nn_as_axis(node, has_lists ? nn_item(node, from, index) : from, x.rank);
    }
    const unsigned moved = axes_arg(node, 1, x.rank);
    const unsigned filled = axes_arg(node, 2, x.rank);
    if (nn_failed(node->model)) {
        return x;
    }
    for (int place = 0, axis = 0; place < x.rank; place++) {
        if (!(filled >> place & 1)) {
            while (moved >> axis & 1) {
                axis++;
            }
            order[place] = axis++;
        }
    }
    return nn_permute(node->model, x, order);
}

/* Swaps two axes, which are the last two if none are given. */
static nn_tensor transpose(const nn_node *node) {
    const nn_tensor x = nn_tensor_arg(node, 0);
    if (x.rank < 2) {
        return x;
    }
    const int first = node->count > 1 ? nn_as_axis(node, nn_arg(node, 1), x.rank) : x.rank - 2;
    const int second = node->count > 1 ? nn_as_axis(node, nn_arg(node, 2), x.rank) : x.rank - 1;
    int order[] = {0, 1, 2, 3};
    order[first] = second;
    order[second] = first;
    return nn_permute(node->model, x, order);
}

/* Feeds the axes to reduce. They stay as the caller wrote them, where NNAPI can take them so. */
static void feed_axes(const nn_node *node, const nn_tensor *x, nn_value list) {
    const bool is_given = list.kind == NN_IS_LIST && list.list.count > 0;
    const int count = is_given ? (int)lk_min(list.list.count, NN_MAX_RANK) : x->rank;
    nn_size axes[NN_MAX_RANK];
    for (int index = 0; index < count; index++) {
        const nn_value axis =
            is_given ? nn_item(node, list, (size_t)index) : nn_size_value(nn_fixed(index));
        axes[index] = x->nhwc ? nn_fixed(nn_physical_axis(x, nn_as_axis(node, axis, x->rank)))
                              : nn_as_size(node, axis);
    }
    nn_feed_vector(node->model, axes, count);
}

static nn_tensor mean(const nn_node *node) {
    nn_model *model = node->model;
    const size_t dtype = node->count - 1;
    (void)NN_CHECK(model, nn_is_none(node, dtype) || nn_int_arg(node, dtype) == TORCH_FLOAT32,
                   "its dtype must be float32");
    const bool has_axes = node->count == 4;
    const bool keeps = has_axes && nn_int_arg(node, 2);
    nn_tensor x = nn_tensor_arg(node, 0);
    x = nn_is_none(node, dtype) ? x : nn_cast(model, x, NN_FLOAT);
    if (x.rank == 0) {
        return x;
    }
    unsigned reduced = has_axes ? axes_arg(node, 1, x.rank) : 0;
    reduced = reduced ? reduced : (1U << x.rank) - 1;
    /* What is left of NHWC is in PyTorch's order unless it holds both C and a spatial axis. */
    if (!keeps && !(reduced >> 1 & 1) && reduced >> 2 != 3) {
        x = nn_to_layout(model, x, false);
    }
    nn_tensor kept = x;
    nn_size left[NN_MAX_RANK];
    int rank = 0;
    for (int axis = 0; axis < x.rank; axis++) {
        if (reduced >> axis & 1) {
            kept.shape[axis] = nn_fixed(1);
        } else {
            left[rank++] = x.shape[axis];
        }
    }
    nn_feed(model, x.id);
    feed_axes(node, &x, nn_arg(node, 1));
    nn_feed_int(model, keeps || rank == 0);
    if (!keeps && rank > 0) {
        return nn_emit(model, NN_MEAN, nn_with_shape(x, left, rank));
    }
    kept = nn_emit(model, NN_MEAN, kept);
    return keeps ? kept : nn_reshape(model, kept, left, 0);
}

const nn_operator nn_shape_operators[] = {
    {"aten::unsqueeze", 2, 2, unsqueeze, .flags = NN_VIEW},
    {"aten::squeeze", 1, 2, squeeze, .flags = NN_VIEW},
    {"aten::reshape", 2, 2, reshape, .flags = NN_VIEW},
    {"aten::view", 2, 2, reshape, .flags = NN_VIEW},
    {"aten::reshape_as", 2, 2, reshape_as, .flags = NN_VIEW},
    {"aten::view_as", 2, 2, reshape_as, .flags = NN_VIEW},
    {"aten::flatten", 3, 3, flatten, .flags = NN_VIEW},
    {"aten::unflatten", 3, 3, unflatten, .flags = NN_VIEW},
    {"aten::permute", 2, 2, permute, .flags = NN_VIEW},
    {"aten::transpose", 3, 3, transpose, .flags = NN_VIEW},
    {"aten::t", 1, 1, transpose, .flags = NN_VIEW},
    {"aten::mT", 1, 1, transpose, .flags = NN_VIEW},
    {"aten::numpy_T", 1, 1, reverse_axes, .flags = NN_VIEW},
    {"aten::movedim", 3, 3, move_axes, .flags = NN_VIEW},
    {"aten::moveaxis", 3, 3, move_axes, .flags = NN_VIEW},
    {"aten::mean", 2, 4, .lower = mean},
    {0},
};
