#include "nnapi/weights.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "nnapi/sizes.h"

enum { SIGN_BIT = 128 };

/* Counts a constant's bytes, and fails above int32, in which PyTorch's loader holds the size. */
static bool count_bytes(nn_model *model, const nn_constant *constant, size_t *bytes) {
    *bytes = nn_item_size(constant->type);
    bool fits = true;
    for (int axis = 0; axis < constant->rank; axis++) {
        fits = fits && lk_checked_multiply(*bytes, (size_t)constant->shape[axis], bytes);
    }
    return NN_CHECK(model, fits && *bytes <= INT32_MAX,
                    "a weight's size in bytes is beyond int32: each must stay under 2 GiB");
}

void *nn_allocate_constant(nn_model *model, nn_constant *description) {
    size_t bytes;
    void *data =
        count_bytes(model, description, &bytes) ? lk_allocate(bytes, 1, &model->status) : NULL;
    if (!data || !nn_append(model, &model->allocations, (const void *)&data, sizeof data)) {
        free(data);
        return NULL;
    }
    memset(data, description->type == NN_QUANT8 ? (uint8_t)description->grid.zero_point : 0, bytes);
    description->data = data;
    description->owner = NULL;
    size_t stride = nn_item_size(description->type);
    for (int axis = description->rank; axis-- > 0;) {
        description->strides[axis] = (ptrdiff_t)stride;
        stride *= (size_t)description->shape[axis];
    }
    return data;
}

nn_constant nn_permuted_constant(nn_constant constant, const int *order) {
    nn_constant result = constant;
    for (int axis = 0; axis < constant.rank; axis++) {
        result.shape[axis] = constant.shape[order[axis]];
        result.strides[axis] = constant.strides[order[axis]];
    }
    return result;
}

nn_constant nn_padded_constant(nn_constant constant, int before, int after) {
    nn_constant result = constant;
    result.rank = before + constant.rank + after;
    for (int axis = 0; axis < result.rank; axis++) {
        const bool is_old = axis >= before && axis < before + constant.rank;
        result.shape[axis] = is_old ? constant.shape[axis - before] : 1;
        result.strides[axis] = is_old ? constant.strides[axis - before] : 0;
    }
    return result;
}

float nn_float_at(const nn_constant *vector, ptrdiff_t index) {
    float item;
    memcpy(&item, vector->data + (index * vector->strides[0]), sizeof item);
    return item;
}

nn_tensor nn_weight(nn_model *model, nn_constant constant, bool nhwc) {
    if (nhwc) {
        constant = nn_padded_constant(constant, NN_MAX_RANK - constant.rank, 0);
    }
    constant.grid.zero_point += constant.is_signed ? SIGN_BIT : 0;
    nn_tensor tensor = {
        .type = constant.type, .rank = constant.rank, .nhwc = nhwc, .grid = constant.grid};
    for (int axis = 0; axis < constant.rank; axis++) {
        tensor.shape[axis] = nn_fixed(constant.shape[axis]);
    }
    size_t bytes;
    if (!count_bytes(model, &constant, &bytes)) {
        return tensor;
    }
    tensor = nn_declare(model, tensor);
    const int32_t place[] = {(int32_t)NN_COUNT(nn_constant, model->weights), 0, (int32_t)bytes};
    nn_set_value(model, tensor.id, NN_NUMBERED_BUFFER, place, sizeof place);
    if (nhwc) {
        constant = nn_permuted_constant(constant, (const int[]){0, 2, 3, 1});
    }
    nn_append(model, &model->weights, &constant, sizeof constant);
    return tensor;
}

/* PyTorch multiplies by the inverse scale in float32, and rounds ties to even. */
static float steps_of(float number, double scale) { return rintf(number * (1.0F / (float)scale)); }

static void quantize_bias(nn_model *model, const nn_constant *bias, double scale, int32_t *result) {
    for (ptrdiff_t index = 0; index < bias->shape[0]; index++) {
        const float steps = steps_of(nn_float_at(bias, index), scale);
        if (!NN_CHECK(model, fabsf(steps) < 0x1p31F,
                      "a bias of %g is beyond int32 at the scale %g of its input times its weight",
                      nn_float_at(bias, index), scale)) {
            return;
        }
        result[index] = (int32_t)steps;
    }
}

nn_tensor nn_bias(nn_model *model, const nn_constant *bias, ptrdiff_t count, const nn_tensor *input,
                  double weight_scale) {
    nn_constant result = {.type = NN_FLOAT, .rank = 1, .shape = {count}};
    (void)NN_CHECK(model,
                   !bias || (bias->type == NN_FLOAT && bias->rank == 1 && bias->shape[0] == count),
                   "the bias must be a float32 vector of %td values", count);
    if (input->type == NN_QUANT8) {
        result.type = NN_INT;
        result.grid.scale = input->grid.scale * weight_scale;
        int32_t *steps = nn_allocate_constant(model, &result);
        if (steps && bias) {
            quantize_bias(model, bias, result.grid.scale, steps);
        }
    } else if (bias) {
        result = *bias;
    } else {
        nn_allocate_constant(model, &result);
    }
    return nn_weight(model, result, false);
}

uint8_t nn_quantize_number(double number, nn_grid grid) {
    const float step = steps_of((float)number, grid.scale) + (float)grid.zero_point;
    return (uint8_t)fminf(fmaxf(step, 0), UINT8_MAX);
}

bool nn_weight_view(const nn_constant *weight, lk_view *view, lk_status *status) {
    return lk_view_init(view, weight->data, nn_item_size(weight->type), (size_t)weight->rank,
                        weight->shape, weight->strides, status);
}

static void flip_sign_bits(const char *src, char *dst, size_t count) {
    for (size_t index = 0; index < count; index++) {
        dst[index] = (char)(src[index] ^ SIGN_BIT);
    }
}

const lk_cast *nn_weight_cast(const nn_constant *weight) {
    static const lk_cast to_unsigned = {.kernel = flip_sign_bits, .item_size = 1};
    return weight->is_signed ? &to_unsigned : NULL;
}
