/* Constant tensors. Lowering only rearranges their strides; no weight is copied until the whole
 * model is known to convert. */
#ifndef LK_NNAPI_WEIGHTS_H
#define LK_NNAPI_WEIGHTS_H

#include "nnapi/model.h"
#include "tensor/copy.h"

typedef struct {
    const char *data;
    void *owner; /* the caller's handle on the data; null if we computed it */
    nn_type type;
    bool is_signed; /* qint8, which becomes quint8 on the way out */
    int rank;
    ptrdiff_t shape[NN_MAX_RANK];
    ptrdiff_t strides[NN_MAX_RANK]; /* in bytes */
    nn_grid grid;
} nn_constant;

/* Allocates the data of a contiguous constant with this description, and fills it with the value
 * that stands for 0. Null on failure. */
void *nn_allocate_constant(nn_model *model, nn_constant *description);

/* Axis n of the result is axis order[n] of the constant. */
nn_constant nn_permuted_constant(nn_constant constant, const int *order);

/* The same values with axes of size 1 before and after theirs. */
nn_constant nn_padded_constant(nn_constant constant, int before, int after);

/* An item of a float32 vector. */
float nn_float_at(const nn_constant *vector, ptrdiff_t index);

/* An operand that holds the constant. For `nhwc`, its rank is raised to 4 as in a broadcast. */
nn_tensor nn_weight(nn_model *model, nn_constant constant, bool nhwc);

/* The bias of a convolution or a linear layer, as int32 if the input is quantized. `bias` may be
 * null. */
nn_tensor nn_bias(nn_model *model, const nn_constant *bias, ptrdiff_t count, const nn_tensor *input,
                  double weight_scale);

/* The nearest step of a quint8 grid, as PyTorch rounds. */
uint8_t nn_quantize_number(double number, nn_grid grid);

/* These two serve the entries of model->weights. */
bool nn_weight_view(const nn_constant *weight, lk_view *view, lk_status *status);
const lk_cast *nn_weight_cast(const nn_constant *weight);

#endif
