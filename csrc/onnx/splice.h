/* Turns the stubs of a skeleton into real tensors. A stub is a tensor whose raw_data is a random
 * marker, then its index among the fills as 8 little-endian bytes, then 8 bytes of padding. */
#ifndef LK_ONNX_SPLICE_H
#define LK_ONNX_SPLICE_H

#include "onnx/rewrite.h"

#define LK_STUB_SIZE 32

typedef struct {
    const char *dims; /* int64 values, not aligned; null keeps the stub's */
    size_t rank;
    size_t size; /* of the data */
    /* Null leaves a hole for the data, whose id is the fill's index. Otherwise the tensor names
     * this file, and the data's offset and size in it. */
    const char *location;
    size_t location_size;
    uint64_t offset;
    uint32_t field; /* the number of the field that holds the hole; 0 for raw_data */
} lk_fill;

bool lk_onnx_splice(const uint8_t *skeleton, size_t size, const uint8_t marker[LK_MARKER_SIZE],
                    const lk_fill *fills, size_t fill_count, lk_rewritten *result,
                    lk_status *status);

#endif
