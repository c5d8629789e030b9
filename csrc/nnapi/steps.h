/* Single operations on tensors, from which the lowerings of all families are put together.
 * Axes and shapes are PyTorch's, whatever the layout. */
#ifndef LK_NNAPI_STEPS_H
#define LK_NNAPI_STEPS_H

#include "nnapi/sizes.h"

/* An operation with one input, and a result of the same description. */
nn_tensor nn_apply(nn_model *model, nn_opcode code, nn_tensor x);

/* The same values in a new operand. */
nn_tensor nn_copy(nn_model *model, nn_tensor x);

/* These four emit nothing where there is nothing to change. */
nn_tensor nn_to_layout(nn_model *model, nn_tensor x, bool nhwc);
nn_tensor nn_cast(nn_model *model, nn_tensor x, nn_type type);
nn_tensor nn_dequantize(nn_model *model, nn_tensor x);
nn_tensor nn_raise_rank(nn_model *model, nn_tensor x, int rank);

nn_tensor nn_quantize(nn_model *model, nn_tensor x, nn_grid grid);

/* Ends a detour through float32: quantizes x as `like` is quantized, if it is. */
nn_tensor nn_quantize_like(nn_model *model, nn_tensor x, const nn_tensor *like);

/* x with its elements in PyTorch's order, which some NHWC tensors have already. */
nn_tensor nn_in_element_order(nn_model *model, nn_tensor x);

/* The description of a contiguous tensor like x, of another shape. */
nn_tensor nn_with_shape(nn_tensor x, const nn_size *shape, int rank);

nn_tensor nn_reshape(nn_model *model, nn_tensor x, const nn_size *shape, int rank);
nn_tensor nn_permute(nn_model *model, nn_tensor x, const int *order);

/* What to add before and after each axis. */
typedef struct {
    nn_size sides[NN_MAX_RANK][2];
} nn_margins;

/* Feeds x and its table of margins to a kind of PAD, and describes the result. */
nn_tensor nn_feed_margins(nn_model *model, nn_tensor x, const nn_margins *margins);

/* Pads with zeros. Emits nothing if the margins are all 0. */
nn_tensor nn_pad(nn_model *model, nn_tensor x, const nn_margins *margins);

/* A broadcasting operation on two tensors of one type. A quantized result is on `grid`, or on that
 * of `a` if this is null. */
nn_tensor nn_combine(nn_model *model, nn_opcode code, nn_fuse fuse, nn_tensor a, nn_tensor b,
                     const nn_grid *grid);

/* nn_combine of a float32 tensor and a number. */
nn_tensor nn_combine_number(nn_model *model, nn_opcode code, nn_tensor x, double number);

#endif
