/* Rewrites the tensors of a serialized model, wherever they are, and copies all else untouched.
 * The result has holes where weights go, and every length around a hole already counts it. */
#ifndef LK_ONNX_REWRITE_H
#define LK_ONNX_REWRITE_H

#include "onnx/schema.h"

typedef struct {
    size_t offset; /* of the hole, in the rewritten bytes */
    size_t size;
    size_t id; /* chosen by the callback that made the hole */
} lk_hole;

/* The new content of one TensorProto. */
typedef struct {
    bool changed;
    bool has_hole;
    lk_buffer *bytes; /* the callback appends the new fields here */
    lk_hole hole;     /* its offset is in `bytes` */
} lk_tensor_edit;

typedef bool (*lk_tensor_editor)(void *context, lk_cursor tensor, lk_tensor_edit *edit,
                                 lk_status *status);

/* Starts as {0}. The caller frees both buffers, after a failure too. */
typedef struct {
    lk_buffer bytes;
    lk_buffer holes; /* of lk_hole, in order */
} lk_rewritten;

bool lk_onnx_rewrite(const uint8_t *model, size_t size, lk_tensor_editor editor, void *context,
                     lk_rewritten *result, lk_status *status);

#endif
