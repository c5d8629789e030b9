/* What the bindings share. Include it first: it brings in Python.h. */
#ifndef LK_BINDINGS_BINDINGS_H
#define LK_BINDINGS_BINDINGS_H

#include "python/objects.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL lk_numpy_api
#ifndef LK_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "tensor/copy.h"

typedef struct {
    const lk_kernels *kernels;
} lk_module_state;

/* Each area adds its functions and types to the module. They return -1 with an exception set. */
int lk_add_tensor_area(PyObject *module);
int lk_add_dlpack_area(PyObject *module);
int lk_add_stream_area(PyObject *module);
int lk_add_onnx_area(PyObject *module);
int lk_add_tosa_area(PyObject *module);
int lk_add_nnapi_area(PyObject *module);

/* Sets the exception for a failed status, unless a callback already has. Returns null. */
PyObject *lk_raise(const lk_status *status);

lk_engine lk_engine_of(PyObject *module, Py_ssize_t threads);

/* Describes an ndarray as a view, which borrows its memory. Returns false with an exception set. */
bool lk_view_of_array(PyObject *array, lk_view *view);

/* Makes a C-contiguous array on `data`, which `owner` keeps alive. It takes the reference of
 * `owner`. If both are null, NumPy allocates the memory. */
PyObject *lk_array_over(PyArray_Descr *type, int rank, const npy_intp *shape, char *data,
                        PyObject *owner);

/* A new C-contiguous array, uninitialised. */
PyObject *lk_new_array(PyArray_Descr *type, int rank, const npy_intp *shape, size_t bytes);

/* Copies a whole view as lk_copy does, but releases the GIL and looks for Ctrl-C. Returns false
 * with an exception set. */
bool lk_copy_all(const lk_engine *engine, const lk_view *view, const lk_cast *cast, char *dst);

/* Below this many bytes, giving up the GIL costs more than the work. */
#define LK_GIL_FREE_BYTES 65536

static inline PyThreadState *lk_release_gil_for(size_t bytes) {
    return bytes >= LK_GIL_FREE_BYTES ? PyEval_SaveThread() : NULL;
}

static inline void lk_restore_gil(PyThreadState *thread) {
    if (thread) {
        PyEval_RestoreThread(thread);
    }
}

#endif
