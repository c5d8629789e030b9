/* The part of onnx.proto that leads from a model to its tensors. */
#ifndef LK_ONNX_SCHEMA_H
#define LK_ONNX_SCHEMA_H

#include "onnx/wire.h"

typedef enum {
    LK_ONNX_OTHER,
    LK_ONNX_MODEL,
    LK_ONNX_TRAINING,
    LK_ONNX_FUNCTION,
    LK_ONNX_GRAPH,
    LK_ONNX_NODE,
    LK_ONNX_ATTRIBUTE,
    LK_ONNX_SPARSE,
    LK_ONNX_TENSOR,
} lk_onnx_message;

/* TensorProto's field numbers. */
enum {
    LK_TENSOR_DIMS = 1,
    LK_TENSOR_FLOAT_DATA = 4,
    LK_TENSOR_INT32_DATA = 5,
    LK_TENSOR_STRING_DATA = 6,
    LK_TENSOR_INT64_DATA = 7,
    LK_TENSOR_RAW_DATA = 9,
    LK_TENSOR_DOUBLE_DATA = 10,
    LK_TENSOR_UINT64_DATA = 11,
    LK_TENSOR_EXTERNAL_DATA = 13,
    LK_TENSOR_DATA_LOCATION = 14,
};

/* A stub's raw_data begins with this many random bytes, so that no real tensor passes for one. */
#define LK_MARKER_SIZE 16

/* What a field of `parent` holds, or LK_ONNX_OTHER if no tensor can be in it. */
lk_onnx_message lk_onnx_child(lk_onnx_message parent, const lk_field *field);

/* Whether this field of a tensor holds its numbers. */
bool lk_onnx_holds_numbers(uint32_t number);

bool lk_onnx_check_depth(size_t depth, lk_status *status);

#endif
