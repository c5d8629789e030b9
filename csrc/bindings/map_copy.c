#include "bindings/map_copy.h"

#include <string.h>

#include "bindings/dl_tensor.h"

enum { EXCHANGE_VERSION = 1 };

/* The start of DLPack's DLPackExchangeAPI. */
struct lk_tensor_exchange {
    uint32_t major;
    uint32_t minor;
    const void *older;
    void (*owning[3])(void);
    int (*borrow)(void *tensor, lk_dl_tensor *out);
};

const lk_tensor_exchange *lk_tensor_exchange_of(PyObject *capsule) {
    static const char name[] = "dlpack_exchange_api";
    if (!PyCapsule_IsValid(capsule, name)) {
        return NULL;
    }
    const lk_tensor_exchange *exchange = PyCapsule_GetPointer(capsule, name);
    return exchange->major == EXCHANGE_VERSION && exchange->borrow ? exchange : NULL;
}

/* The tensor's size in bytes, or 0 unless it lies in C order in CPU memory. */
static size_t borrow_dense(const lk_tensor_exchange *exchange, PyObject *object,
                           lk_dl_tensor *tensor) {
    if (exchange->borrow(object, tensor) != 0) {
        PyErr_Clear();
        return 0;
    }
    if (tensor->device_type != LK_DL_CPU || !tensor->data || tensor->type.bits % 8 != 0 ||
        (tensor->rank > 0 && !tensor->strides)) {
        return 0;
    }
    size_t items = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        if (tensor->shape[axis] != 1 && (size_t)tensor->strides[axis] != items) {
            return 0;
        }
        items *= (size_t)tensor->shape[axis];
    }
    tensor->data += tensor->byte_offset;
    return items * (tensor->type.bits / 8U) * tensor->type.lanes;
}

bool lk_copy_row(const lk_tensor_exchange *exchange, PyObject *whole, Py_ssize_t index,
                 PyObject *row) {
    lk_dl_tensor from;
    lk_dl_tensor to;
    const size_t bytes = borrow_dense(exchange, row, &from);
    if (!bytes || !borrow_dense(exchange, whole, &to) || to.rank != from.rank + 1 || index < 0 ||
        index >= to.shape[0] || memcmp(&to.type, &from.type, sizeof to.type) != 0) {
        return false;
    }
    for (int axis = 0; axis < from.rank; axis++) {
        if (to.shape[axis + 1] != from.shape[axis]) {
            return false;
        }
    }
    memmove(to.data + ((size_t)index * bytes), from.data, bytes);
    return true;
}
