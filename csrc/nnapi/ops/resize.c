/* Resizing. NNAPI always steps through the input by the ratio of the two sizes. PyTorch steps by
 * the inverse of the scale factor, if it was given one. Where they part, we gather by a table. */
#include <math.h>

#include "nnapi/memory_format.h"
#include "nnapi/steps.h"

/* The longest table of positions. Past it, float32 no longer tells neighbours apart. */
#define LONGEST_TABLE (1 << 24)

typedef struct {
    nn_size from;
    nn_size to;
    double factor;    /* 0 if none was given */
    bool is_by_ratio; /* PyTorch ignores the factor */
} stretch;

/* Reads how one axis is resized. The factors are one list, or else two arguments that go with a
 * size. */
static stretch stretch_of(const nn_node *node, const nn_tensor *x, size_t factors, size_t axis) {
    stretch along = {.from = x->shape[2 + axis]};
    const bool is_list = node->count == factors + 1;
    if (!nn_is_none(node, is_list ? factors : factors + axis)) {
        along.factor = nn_as_real(node, is_list ? nn_pair_item(node, nn_arg(node, factors), axis)
                                                : nn_arg(node, factors + axis));
    }
    along.to = nn_is_none(node, 1) ? nn_scaled(node->model, along.from, along.factor)
                                   : nn_as_size(node, nn_pair_item(node, nn_arg(node, 1), axis));
    nn_require_at_least(node->model, along.to, 1, "the result would be empty");
    return along;
}

static bool is_fixed(const stretch *along) {
    return nn_is_fixed(along->from) && nn_is_fixed(along->to);
}

static float ratio_of(const stretch *along) {
    return (float)along->from.offset / (float)along->to.offset;
}

static float step_of(const stretch *along) {
    return along->factor > 0 ? (float)(1 / along->factor) : ratio_of(along);
}

static int32_t nearest_source(const stretch *along, float step, int64_t index) {
    return (int32_t)fmin(floorf((float)index * step), (double)(along->from.offset - 1));
}

/* Whether NNAPI's own operation samples where PyTorch does. For flexible sizes the script checks.
 */
static bool is_native(nn_model *model, const stretch *along, bool is_nearest) {
    if (!(along->factor > 0) || along->is_by_ratio || nn_failed(model)) {
        return true;
    }
    if (!is_fixed(along)) {
        const char *cause = "a flexible size times the scale factor must be a whole number";
        nn_require_whole_multiple(model, along->from, along->factor, cause);
        nn_require_equal(model, along->to, nn_scaled(model, along->from, along->factor), cause);
        return true;
    }
    if (step_of(along) == ratio_of(along) ||
        !NN_CHECK(model, along->to.offset <= LONGEST_TABLE,
                  "with a fractional scale factor, a size of the result is 2^24 at most")) {
        return true;
    }
    if (!is_nearest) {
        return nn_same(along->from, along->to);
    }
    for (int64_t index = 0; index < along->to.offset; index++) {
        if (nearest_source(along, step_of(along), index) !=
            nearest_source(along, ratio_of(along), index)) {
            return false;
        }
    }
    return true;
}

static nn_tensor gather(nn_model *model, nn_tensor x, int axis, nn_constant table) {
    nn_feed(model, x.id);
    nn_feed_int(model, nn_physical_axis(&x, axis));
    nn_feed(model, nn_weight(model, table, false).id);
    x.shape[axis] = nn_fixed(table.shape[0]);
    return nn_emit(model, NN_GATHER, x);
}

static nn_tensor gather_nearest(nn_model *model, nn_tensor x, int axis, const stretch *along) {
    nn_constant table = {.type = NN_INT, .rank = 1, .shape = {along->to.offset}};
    int32_t *sources = nn_allocate_constant(model, &table);
    for (int64_t index = 0; sources && index < along->to.offset; index++) {
        sources[index] = nearest_source(along, step_of(along), index);
    }
    return gather(model, x, axis, table);
}

static nn_tensor gather_and_blend(nn_model *model, nn_tensor x, int axis, const stretch *along) {
    nn_tensor terms[2];
    for (int side = 0; side < 2; side++) {
        nn_constant table = {.type = NN_INT, .rank = 1, .shape = {along->to.offset}};
        nn_constant shares = {.type = NN_FLOAT, .rank = 1, .shape = {along->to.offset}};
        int32_t *source = nn_allocate_constant(model, &table);
        float *share = nn_allocate_constant(model, &shares);
        const double last = (double)(along->from.offset - 1);
        for (int64_t index = 0; source && share && index < along->to.offset; index++) {
            const float centre = (step_of(along) * ((float)index + 0.5F)) - 0.5F;
            const double place = fmin(fmax(centre, 0), last);
            source[index] = (int32_t)fmin(floor(place) + side, last);
            share[index] = (float)(side ? place - floor(place) : 1 - (place - floor(place)));
        }
        const nn_tensor picked = gather(model, x, axis, table);
        const nn_tensor weight = nn_weight(model, nn_padded_constant(shares, 0, 3 - axis), x.nhwc);
        terms[side] = nn_combine(model, NN_MUL, NN_FUSE_NONE, picked, weight, NULL);
    }
    return nn_combine(model, NN_ADD, NN_FUSE_NONE, terms[0], terms[1], NULL);
}

/* Whether NNAPI, which multiplies in float32, gets the size from the factor. */
static bool factor_gives_size(const stretch *along) {
    const float factor = (float)along->factor;
    return is_fixed(along) ? floorf((float)along->from.offset * factor) == (float)along->to.offset
                           : factor == along->factor;
}

static nn_tensor resize(const nn_node *node, nn_tensor x, const stretch along[2], bool by_factor,
                        bool aligns_corners) {
    nn_model *model = node->model;
    int32_t targets[2];
    nn_tensor result = x;
    for (size_t axis = 0; axis < 2; axis++) {
        targets[axis] = by_factor ? nn_float_scalar(model, along[axis].factor)
                                  : nn_size_scalar(model, along[axis].to);
        result.shape[2 + axis] = along[axis].to;
    }
    nn_feed(model, x.id);
    nn_feed(model, targets[1]);
    nn_feed(model, targets[0]);
    nn_feed_bool(model, !x.nhwc);
    if (node->op->code == NN_RESIZE_BILINEAR) {
        nn_feed_bool(model, aligns_corners);
        nn_feed_bool(model, !aligns_corners);
    }
    return nn_emit(model, (nn_opcode)node->op->code, result);
}

static int64_t at_least(nn_size size) { return nn_is_fixed(size) ? size.offset : 1; }

/* One of PyTorch's two float kernels ignores the factor for a size that stays or doubles. It serves
 * small images, and channels-last ones with many channels. The quantized kernel ignores it only if
 * both sizes stay. */
static void forget_small_factors(const nn_node *node, const nn_tensor *x, stretch along[2]) {
    if (x->type != NN_FLOAT) {
        along[0].is_by_ratio = along[1].is_by_ratio =
            nn_same(along[0].from, along[0].to) && nn_same(along[1].from, along[1].to);
        return;
    }
    const nn_memory_format format = nn_format_of(node->graph, nn_arg(node, 0));
    const bool is_deep = at_least(x->shape[1]) > 3;
    const bool may_be_deep = is_deep || !nn_is_fixed(x->shape[1]);
    const bool may_be_small = at_least(along[0].to) <= 128 - at_least(along[1].to);
    const bool is_small = may_be_small && is_fixed(&along[0]) && is_fixed(&along[1]);
    const bool ignores = is_small || (is_deep && format & NN_CHANNELS_LAST);
    const bool may_ignore = may_be_small || (may_be_deep && !(format & NN_CONTIGUOUS));
    for (size_t axis = 0; axis < 2; axis++) {
        const int64_t from = along[axis].from.offset;
        if (may_ignore && is_fixed(&along[axis]) &&
            (nn_is(along[axis].to, from) || nn_is(along[axis].to, 2 * from))) {
            along[axis].is_by_ratio = ignores;
            const bool is_certain = is_native(node->model, &along[axis], true);
            (void)NN_CHECK(node->model, is_certain,
                           "with this scale factor, the pixels that PyTorch picks depend on a "
                           "memory format or a flexible size that is not known; give a size, or "
                           "recompute_scale_factor=True");
        }
    }
}

static nn_tensor upsample(const nn_node *node) {
    nn_model *model = node->model;
    const bool is_nearest = node->op->code == NN_RESIZE_NEAREST_NEIGHBOR;
    const bool aligns_corners = !is_nearest && nn_int_arg(node, 2);
    const nn_tensor input = nn_image_arg(node, 0);
    stretch along[2];
    bool native[2];
    for (size_t axis = 0; axis < 2; axis++) {
        along[axis] = stretch_of(node, &input, is_nearest ? 2 : 3, axis);
    }
    if (is_nearest && !nn_failed(model)) {
        forget_small_factors(node, &input, along);
    }
    for (size_t axis = 0; axis < 2; axis++) {
        native[axis] = aligns_corners || is_native(model, &along[axis], is_nearest);
    }
    if (native[0] && native[1]) {
        const bool by_factor = is_nearest && nn_is_none(node, 1) && factor_gives_size(&along[0]) &&
                               factor_gives_size(&along[1]);
        return resize(node, input, along, by_factor, aligns_corners);
    }
    nn_tensor x = is_nearest ? input : nn_dequantize(model, input);
    for (int axis = 0; axis < 2; axis++) {
        if (!native[axis]) {
            x = (is_nearest ? gather_nearest : gather_and_blend)(model, x, 2 + axis, &along[axis]);
        }
    }
    if (!nn_same(x.shape[2], along[0].to) || !nn_same(x.shape[3], along[1].to)) {
        x = resize(node, x, along, false, false);
    }
    return is_nearest ? x : nn_quantize_like(model, x, &input);
}

const nn_operator nn_resize_operators[] = {
    {"aten::upsample_nearest2d", 3, 4, upsample, .code = NN_RESIZE_NEAREST_NEIGHBOR,
     .flags = NN_KEEPS_FORMAT},
    {"aten::upsample_bilinear2d", 4, 5, upsample, .code = NN_RESIZE_BILINEAR,
     .flags = NN_KEEPS_FORMAT},
    {0},
};
