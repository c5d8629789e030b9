#include "nnapi/steps.h"

nn_tensor nn_apply(nn_model *model, nn_opcode code, nn_tensor x) {
    nn_feed(model, x.id);
    return nn_emit(model, code, x);
}

nn_tensor nn_copy(nn_model *model, nn_tensor x) {
    /* Other types are copied by CAST, since RESHAPE takes them only on newer devices. */
    if (x.type != NN_FLOAT && x.type != NN_QUANT8) {
        return nn_apply(model, NN_CAST, x);
    }
    nn_size shape[NN_MAX_RANK];
    for (int axis = 0; axis < x.rank; axis++) {
        shape[axis] = x.shape[nn_logical_axis(&x, axis)];
    }
    nn_feed(model, x.id);
    nn_feed_vector(model, shape, x.rank);
    return nn_emit(model, NN_RESHAPE, x);
}

/* Axis n of `result` is axis order[n] of x. */
static nn_tensor transpose(nn_model *model, nn_tensor x, const int *order, nn_tensor result) {
    nn_size physical[NN_MAX_RANK];
    bool moves = false;
    for (int axis = 0; axis < x.rank; axis++) {
        result.shape[axis] = x.shape[order[axis]];
        physical[axis] = nn_fixed(nn_physical_axis(&x, order[nn_logical_axis(&result, axis)]));
        moves = moves || !nn_is(physical[axis], axis);
    }
    if (!moves) {
        return result;
    }
    nn_feed(model, x.id);
    nn_feed_vector(model, physical, x.rank);
    return nn_emit(model, NN_TRANSPOSE, result);
}

nn_tensor nn_to_layout(nn_model *model, nn_tensor x, bool nhwc) {
    if (x.rank != NN_MAX_RANK) {
        return x;
    }
    nn_tensor result = x;
    result.nhwc = nhwc;
    return transpose(model, x, (const int[]){0, 1, 2, 3}, result);
}

nn_tensor nn_permute(nn_model *model, nn_tensor x, const int *order) {
    nn_tensor result = x;
    result.nhwc = false;
    return transpose(model, x, order, result);
}

static nn_tensor convert(nn_model *model, nn_opcode code, nn_tensor x, nn_type type, nn_grid grid) {
    nn_feed(model, x.id);
    x.type = type;
    x.grid = grid;
    return nn_emit(model, code, x);
}

nn_tensor nn_cast(nn_model *model, nn_tensor x, nn_type type) {
    if (x.type == type ||
        !NN_CHECK(model, !nn_is_quantized(x.type) && !nn_is_quantized(type),
                  "NNAPI cannot cast %s to %s", nn_type_name(x.type), nn_type_name(type))) {
        return x;
    }
    return convert(model, NN_CAST, x, type, (nn_grid){0});
}

nn_tensor nn_dequantize(nn_model *model, nn_tensor x) {
    return nn_is_quantized(x.type) ? convert(model, NN_DEQUANTIZE, x, NN_FLOAT, (nn_grid){0}) : x;
}

nn_tensor nn_quantize(nn_model *model, nn_tensor x, nn_grid grid) {
    return convert(model, NN_QUANTIZE, x, NN_QUANT8, grid);
}

nn_tensor nn_quantize_like(nn_model *model, nn_tensor x, const nn_tensor *like) {
    (void)NN_CHECK(model, like->type == NN_FLOAT || like->type == NN_QUANT8,
                   "NNAPI cannot do this to %s tensors", nn_type_name(like->type));
    return like->type == NN_QUANT8 ? nn_quantize(model, x, like->grid) : x;
}

nn_tensor nn_in_element_order(nn_model *model, nn_tensor x) {
    const bool is_alike = nn_is(x.shape[1], 1) || (nn_is(x.shape[2], 1) && nn_is(x.shape[3], 1));
    return is_alike ? x : nn_to_layout(model, x, false);
}

nn_tensor nn_with_shape(nn_tensor x, const nn_size *shape, int rank) {
    x.nhwc = false;
    x.rank = rank;
    for (int axis = 0; axis < NN_MAX_RANK; axis++) {
        x.shape[axis] = axis < rank ? shape[axis] : nn_fixed(0);
    }
    return x;
}

nn_tensor nn_reshape(nn_model *model, nn_tensor x, const nn_size *shape, int rank) {
    x = nn_in_element_order(model, x);
    const nn_tensor result = nn_declare(model, nn_with_shape(x, shape, rank));
    /* NNAPI works out one size by itself. The script fills in any others. */
    nn_size target[NN_MAX_RANK] = {nn_fixed(1)};
    bool has_wildcard = false;
    for (int axis = 0; axis < rank; axis++) {
        const bool is_wildcard = !has_wildcard && !nn_is_fixed(shape[axis]);
        target[axis] = is_wildcard ? nn_fixed(-1) : shape[axis];
        has_wildcard = has_wildcard || is_wildcard;
    }
    nn_feed(model, x.id);
    nn_feed_vector(model, target, rank ? rank : 1);
    return nn_emit_into(model, NN_RESHAPE, result);
}

nn_tensor nn_raise_rank(nn_model *model, nn_tensor x, int rank) {
    if (x.rank >= rank) {
        return x;
    }
    nn_size shape[NN_MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        shape[axis] = axis < rank - x.rank ? nn_fixed(1) : x.shape[axis - (rank - x.rank)];
    }
    return nn_reshape(model, x, shape, rank);
}

nn_tensor nn_feed_margins(nn_model *model, nn_tensor x, const nn_margins *margins) {
    nn_size table[2 * NN_MAX_RANK];
    nn_feed(model, x.id);
    for (int axis = 0; axis < x.rank; axis++) {
        for (int side = 0; side < 2; side++) {
            table[(2 * nn_physical_axis(&x, axis)) + side] = margins->sides[axis][side];
            x.shape[axis] = nn_add(model, x.shape[axis], margins->sides[axis][side]);
        }
    }
    const nn_tensor rows = {.type = NN_INT, .rank = 2, .shape = {nn_fixed(x.rank), nn_fixed(2)}};
    nn_feed(model, nn_integers(model, rows, table).id);
    return x;
}

nn_tensor nn_pad(nn_model *model, nn_tensor x, const nn_margins *margins) {
    for (int axis = 0; axis < x.rank; axis++) {
        if (!nn_is(margins->sides[axis][0], 0) || !nn_is(margins->sides[axis][1], 0)) {
            return nn_emit(model, NN_PAD, nn_feed_margins(model, x, margins));
        }
    }
    return x;
}

/* Lays an operand out to broadcast against an NHWC tensor. NNAPI aligns the last axes, which are
 * other ones in NHWC. A lone number suits any layout. */
static nn_tensor beside_nhwc(nn_model *model, nn_tensor x) {
    if (x.rank == 0 || (x.rank == 1 && nn_is(x.shape[0], 1))) {
        return x;
    }
    return nn_to_layout(model, nn_raise_rank(model, x, NN_MAX_RANK), true);
}

static nn_size from_end(const nn_tensor *x, int place) {
    return place <= x->rank ? x->shape[x->rank - place] : nn_fixed(1);
}

nn_tensor nn_combine(nn_model *model, nn_opcode code, nn_fuse fuse, nn_tensor a, nn_tensor b,
                     const nn_grid *grid) {
    (void)NN_CHECK(model, a.type == b.type, "NNAPI cannot combine %s with %s", nn_type_name(a.type),
                   nn_type_name(b.type));
    const bool nhwc = a.nhwc || b.nhwc;
    if (nhwc) {
        a = beside_nhwc(model, a);
        b = beside_nhwc(model, b);
    }
    nn_tensor result = {.type = a.type, .rank = a.rank > b.rank ? a.rank : b.rank, .nhwc = nhwc};
    result.grid = grid ? *grid : a.grid;
    for (int axis = 0; axis < result.rank; axis++) {
        const int place = result.rank - axis;
        result.shape[axis] = nn_broadcast(model, from_end(&a, place), from_end(&b, place));
    }
    result = nn_declare(model, result);
    nn_feed(model, a.id);
    nn_feed(model, b.id);
    if (code == NN_ADD || code == NN_SUB || code == NN_MUL || code == NN_DIV) {
        nn_feed_int(model, fuse);
    }
    return nn_emit_into(model, code, result);
}

nn_tensor nn_combine_number(nn_model *model, nn_opcode code, nn_tensor x, double number) {
    return nn_combine(model, code, NN_FUSE_NONE, x, nn_float_tensor(model, number), NULL);
}
