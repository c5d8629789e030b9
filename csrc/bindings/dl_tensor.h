/* DLPack's DLTensor, with which the content of a "dltensor" capsule begins. */
#ifndef LK_BINDINGS_DL_TENSOR_H
#define LK_BINDINGS_DL_TENSOR_H

#include <stdint.h>

enum { LK_DL_CPU = 1 };

typedef struct {
    char *data;
    int32_t device_type;
    int32_t device_id;
    int32_t rank;
    struct {
        uint8_t code;
        uint8_t bits;
        uint16_t lanes;
    } type;
    const int64_t *shape;
    const int64_t *strides; /* in items */
    uint64_t byte_offset;
} lk_dl_tensor;

#endif
