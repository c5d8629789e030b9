#include "onnx/schema.h"

enum { FIELD_LIMIT = 26 };

static const uint8_t CHILDREN[LK_ONNX_TENSOR + 1][FIELD_LIMIT] = {
    [LK_ONNX_MODEL] = {[7] = LK_ONNX_GRAPH, [20] = LK_ONNX_TRAINING, [25] = LK_ONNX_FUNCTION},
    [LK_ONNX_TRAINING] = {[1] = LK_ONNX_GRAPH, [2] = LK_ONNX_GRAPH},
    [LK_ONNX_FUNCTION] = {[7] = LK_ONNX_NODE, [11] = LK_ONNX_ATTRIBUTE},
    [LK_ONNX_GRAPH] = {[1] = LK_ONNX_NODE, [5] = LK_ONNX_TENSOR, [15] = LK_ONNX_SPARSE},
    [LK_ONNX_NODE] = {[5] = LK_ONNX_ATTRIBUTE},
    [LK_ONNX_ATTRIBUTE] = {[5] = LK_ONNX_TENSOR,
                           [6] = LK_ONNX_GRAPH,
                           [10] = LK_ONNX_TENSOR,
                           [11] = LK_ONNX_GRAPH,
                           [22] = LK_ONNX_SPARSE,
                           [23] = LK_ONNX_SPARSE},
    [LK_ONNX_SPARSE] = {[1] = LK_ONNX_TENSOR, [2] = LK_ONNX_TENSOR},
};

lk_onnx_message lk_onnx_child(lk_onnx_message parent, const lk_field *field) {
    const bool is_listed = field->type == LK_WIRE_BYTES && field->number < FIELD_LIMIT;
    return is_listed ? CHILDREN[parent][field->number] : LK_ONNX_OTHER;
}

bool lk_onnx_holds_numbers(uint32_t number) {
    switch (number) {
    case LK_TENSOR_FLOAT_DATA:
    case LK_TENSOR_INT32_DATA:
    case LK_TENSOR_INT64_DATA:
    case LK_TENSOR_RAW_DATA:
    case LK_TENSOR_DOUBLE_DATA:
    case LK_TENSOR_UINT64_DATA:
        return true;
    default:
        return false;
    }
}

bool lk_onnx_check_depth(size_t depth, lk_status *status) {
    return depth <= LK_WIRE_MAX_DEPTH ||
           LK_FAIL(status, LK_INVALID, "messages are nested more than %d deep", LK_WIRE_MAX_DEPTH);
}
