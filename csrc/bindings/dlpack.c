/* Permutes a small torch tensor straight from its DLPack capsule, since making an ndarray of it
 * would cost more than the work. It returns None for anything unusual. The caller then goes through
 * an ndarray, and that path explains what is wrong. */
#include "bindings/bindings.h"

#include "bindings/dl_tensor.h"
#include "core/sizes.h"

/* A larger copy goes through an ndarray: it may use threads there, and the extra cost is slight. */
#define LARGEST_BYTES (2 * LK_BYTES_PER_THREAD)

enum { MOST_AXES = 8 };

static bool read_order(PyObject *order, int rank, int axes[MOST_AXES]) {
    const bool is_tuple = PyTuple_CheckExact(order);
    if (order != Py_None && (!(is_tuple || PyList_CheckExact(order)) || Py_SIZE(order) != rank)) {
        return false;
    }
    unsigned seen = 0;
    for (int index = 0; index < rank; index++) {
        Py_ssize_t axis = index;
        if (order != Py_None) {
            PyObject *item =
                is_tuple ? PyTuple_GetItem(order, index) : PyList_GetItem(order, index);
            axis = PyLong_CheckExact(item) ? PyNumber_AsSsize_t(item, NULL) : rank;
        }
        if (axis < -rank || axis >= rank) {
            return false;
        }
        axes[index] = (int)(axis < 0 ? axis + rank : axis);
        seen |= 1U << axes[index];
    }
    return seen == (1U << rank) - 1;
}

static bool view_of(const lk_dl_tensor *tensor, PyObject *order, size_t item_size, npy_intp *shape,
                    lk_view *view) {
    const int rank = tensor->rank;
    int axes[MOST_AXES];
    if (tensor->device_type != LK_DL_CPU || !tensor->data || !tensor->strides || rank < 0 ||
        rank > MOST_AXES || !read_order(order, rank, axes)) {
        return false;
    }
    ptrdiff_t strides[MOST_AXES];
    for (int index = 0; index < rank; index++) {
        const int64_t extent = tensor->shape[axes[index]];
        const int64_t stride = tensor->strides[axes[index]];
        if (extent > INT32_MAX || stride < 0 || stride > (int64_t)(LK_SIZE_LIMIT / 16)) {
            return false;
        }
        shape[index] = (npy_intp)extent;
        strides[index] = (ptrdiff_t)stride * (ptrdiff_t)item_size;
    }
    lk_status ignored;
    return lk_view_init(view, tensor->data + tensor->byte_offset, item_size, (size_t)rank,
                        (const ptrdiff_t *)shape, strides, &ignored);
}

static PyObject *permute_small(PyObject *module, PyObject *const *args, Py_ssize_t arg_count) {
    if (arg_count != 6 || !PyArray_DescrCheck(args[2])) {
        PyErr_SetString(
            PyExc_TypeError,
            "permute_small takes a capsule, an order, a dtype, a storage, its size and an offset");
        return NULL;
    }
    const lk_dl_tensor *tensor = PyCapsule_GetPointer(args[0], "dltensor");
    const size_t held = tensor ? PyLong_AsSize_t(args[4]) : 0;
    const size_t offset = PyErr_Occurred() ? 0 : PyLong_AsSize_t(args[5]);
    if (!tensor || PyErr_Occurred()) {
        return NULL;
    }
    PyArray_Descr *type = (PyArray_Descr *)args[2];
    const size_t item_size = (size_t)PyDataType_ELSIZE(type);
    npy_intp shape[MOST_AXES];
    lk_view view;
    size_t skipped;
    /* Declines a tensor that reaches past its storage. A freed storage has the address zero, but
     * torch still adds the offset, so the pointer alone does not show it. */
    if (item_size > 16 || PyDataType_REFCHK(type) ||
        !lk_checked_multiply(offset, item_size, &skipped) || skipped > held ||
        !view_of(tensor, args[1], item_size, shape, &view) || (uintptr_t)view.data == skipped ||
        (size_t)(view.end - view.data) > held - skipped) {
        return Py_NewRef(Py_None);
    }
    if (lk_view_is_contiguous(&view)) {
        return lk_array_over(type, tensor->rank, shape, (char *)view.data, Py_NewRef(args[3]));
    }
    if (lk_view_bytes(&view) >= LARGEST_BYTES) {
        return Py_NewRef(Py_None);
    }
    const lk_engine engine = lk_engine_of(module, 1);
    PyObject *result = lk_new_array(type, tensor->rank, shape, lk_view_bytes(&view));
    if (result && !lk_copy_all(&engine, &view, NULL, PyArray_DATA((PyArrayObject *)result))) {
        Py_CLEAR(result);
    }
    return result;
}

int lk_add_dlpack_area(PyObject *module) {
    static PyMethodDef functions[] = {
        {"permute_small", (PyCFunction)(void (*)(void))permute_small, METH_FASTCALL, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
