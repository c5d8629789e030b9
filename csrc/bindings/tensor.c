#include "bindings/bindings.h"

#include "core/checksum.h"
#include "core/sizes.h"
#include "tensor/kernels/narrow_float.h"

/* A large copy is cut into runs of this size, with a look for Ctrl-C after each. */
#define INTERRUPTIBLE_BYTES (256 * LK_MIB)

#define SMALLEST_ALIGNED (16 * LK_KIB)

_Static_assert(sizeof(npy_intp) == sizeof(ptrdiff_t), "NumPy's sizes are passed on as they are");

bool lk_view_of_array(PyObject *object, lk_view *view) {
    if (!PyArray_Check(object)) {
        PyErr_Format(PyExc_TypeError, "expected an ndarray, not %R", (PyObject *)Py_TYPE(object));
        return false;
    }
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyDataType_REFCHK(PyArray_DESCR(array))) {
        PyErr_Format(PyExc_TypeError, "an array of %R holds references, not plain values",
                     (PyObject *)PyArray_DESCR(array));
        return false;
    }
    lk_status status;
    if (!lk_view_init(view, PyArray_DATA(array), (size_t)PyArray_ITEMSIZE(array),
                      (size_t)PyArray_NDIM(array), (const ptrdiff_t *)PyArray_DIMS(array),
                      (const ptrdiff_t *)PyArray_STRIDES(array), &status)) {
        lk_raise(&status);
        return false;
    }
    return true;
}

PyObject *lk_array_over(PyArray_Descr *type, int rank, const npy_intp *shape, char *data,
                        PyObject *owner) {
    Py_INCREF((PyObject *)type);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, type, rank, shape, NULL, data,
                                           data ? NPY_ARRAY_CARRAY : 0, NULL);
    if (!array) {
        Py_XDECREF(owner);
    } else if (owner && PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) {
        Py_CLEAR(array);
    }
    return array;
}

/* NumPy aligns to 16 bytes, which makes every other vector store straddle two cache lines. */
PyObject *lk_new_array(PyArray_Descr *type, int rank, const npy_intp *shape, size_t bytes) {
    if (bytes < SMALLEST_ALIGNED || bytes > LK_SIZE_LIMIT - LK_CACHE_LINE) {
        return lk_array_over(type, rank, shape, NULL, NULL);
    }
    npy_intp padded = (npy_intp)(bytes + LK_CACHE_LINE);
    PyObject *memory = PyArray_SimpleNew(1, &padded, NPY_UINT8);
    if (!memory) {
        return NULL;
    }
    char *data = PyArray_DATA((PyArrayObject *)memory);
    return lk_array_over(type, rank, shape, data + (0 - (uintptr_t)data) % LK_CACHE_LINE, memory);
}

bool lk_copy_all(const lk_engine *engine, const lk_view *view, const lk_cast *cast, char *dst) {
    const size_t out_size = cast ? cast->item_size : view->item_size;
    const bool is_small = lk_view_bytes(view) <= INTERRUPTIBLE_BYTES;
    size_t count;
    for (size_t first = 0; first < view->count; first += count) {
        count = is_small ? view->count
                         : lk_view_next_run(view, first,
                                            lk_max(INTERRUPTIBLE_BYTES / view->item_size, 1));
        lk_status status;
        PyThreadState *thread = lk_release_gil_for(count * view->item_size);
        const size_t bytes = count * lk_max(out_size, view->item_size);
        const lk_engine now = {engine->kernels, lk_useful_threads(engine->threads, bytes)};
        bool copied = lk_copy(&now, view, first, count, cast, dst + first * out_size, &status);
        lk_restore_gil(thread);
        if (!copied) {
            lk_raise(&status);
            return false;
        }
        if (!is_small && PyErr_CheckSignals() < 0) {
            return false;
        }
    }
    return true;
}

/* Cast numbers count the narrowing casts in the order of lk_narrow, and then the widening ones. */
static bool find_cast(const lk_kernels *kernels, Py_ssize_t number, size_t from_size,
                      lk_cast *cast) {
    if (number < 0 || number >= 2 * (Py_ssize_t)LK_NARROW_COUNT) {
        return false;
    }
    const lk_narrow type = (lk_narrow)(number % LK_NARROW_COUNT);
    const bool widens = number >= LK_NARROW_COUNT;
    const size_t narrow_size = lk_format_of(type).bytes;
    cast->kernel = widens ? kernels->widen[type] : kernels->narrow[type];
    cast->item_size = widens ? 4 : narrow_size;
    return from_size == (widens ? narrow_size : 4);
}

/* The Python layer explains a bad `out` to users. This check only keeps memory safe. */
static PyObject *result_for(PyObject *out, PyArrayObject *source, size_t count, size_t item_size) {
    size_t bytes;
    if (!lk_checked_multiply(count, item_size, &bytes)) {
        PyErr_SetString(PyExc_OverflowError, "the result's size in bytes overflows");
        return NULL;
    }
    if (PyArray_DescrCheck(out)) {
        PyArray_Descr *type = (PyArray_Descr *)out;
        if ((size_t)PyDataType_ELSIZE(type) == item_size && !PyDataType_REFCHK(type)) {
            return lk_new_array(type, PyArray_NDIM(source), PyArray_DIMS(source), bytes);
        }
    } else if (PyArray_Check(out)) {
        PyArrayObject *array = (PyArrayObject *)out;
        if (PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISWRITEABLE(array) &&
            (size_t)PyArray_NBYTES(array) == bytes && !PyDataType_REFCHK(PyArray_DESCR(array))) {
            return Py_NewRef(out);
        }
    }
    PyErr_SetString(PyExc_ValueError, "the destination does not suit the result");
    return NULL;
}

static PyObject *copy(PyObject *module, PyObject *const *args, Py_ssize_t arg_count) {
    if (arg_count != 4) {
        PyErr_SetString(PyExc_TypeError, "copy takes an array, a destination, a cast and threads");
        return NULL;
    }
    const bool casts = args[2] != Py_None;
    const Py_ssize_t number = casts ? PyLong_AsSsize_t(args[2]) : 0;
    const lk_engine engine = lk_engine_of(module, PyLong_AsSsize_t(args[3]));
    lk_view view;
    if (PyErr_Occurred() || !lk_view_of_array(args[0], &view)) {
        return NULL;
    }
    lk_cast cast = {.item_size = view.item_size};
    if (casts && !find_cast(engine.kernels, number, view.item_size, &cast)) {
        PyErr_Format(PyExc_ValueError, "cast %zd does not apply to this array", number);
        return NULL;
    }
    PyObject *result = result_for(args[1], (PyArrayObject *)args[0], view.count, cast.item_size);
    if (result &&
        !lk_copy_all(&engine, &view, casts ? &cast : NULL, PyArray_DATA((PyArrayObject *)result))) {
        Py_CLEAR(result);
    }
    return result;
}

static PyObject *reach(PyObject *module, PyObject *const *args, Py_ssize_t arg_count) {
    (void)module;
    if (arg_count != 3 || !PyTuple_Check(args[0]) || !PyTuple_Check(args[1]) ||
        PyTuple_Size(args[0]) != PyTuple_Size(args[1])) {
        PyErr_SetString(PyExc_TypeError, "reach takes two tuples of one length, and an offset");
        return NULL;
    }
    size_t last = PyLong_AsSize_t(args[2]);
    bool fits = true;
    bool empty = false;
    for (Py_ssize_t axis = PyTuple_Size(args[0]); axis-- > 0;) {
        const size_t extent = PyLong_AsSize_t(PyTuple_GetItem(args[0], axis));
        const size_t stride = PyLong_AsSize_t(PyTuple_GetItem(args[1], axis));
        size_t length;
        empty = empty || extent == 0;
        fits = fits && lk_checked_multiply(extent - 1, stride, &length) &&
               lk_checked_add(last, length, &last);
    }
    if (PyErr_Occurred()) {
        return NULL;
    }
    if (!fits && !empty) {
        PyErr_SetString(PyExc_OverflowError, "the tensor's strides overflow");
        return NULL;
    }
    return PyLong_FromSize_t(empty ? 0 : last + 1);
}

static PyObject *checksum(PyObject *module, PyObject *args) {
    (void)module;
    PyArrayObject *array;
    Py_ssize_t seed;
    if (!PyArg_ParseTuple(args, "O!n:checksum", &PyArray_Type, &array, &seed)) {
        return NULL;
    }
    if (!PyArray_IS_C_CONTIGUOUS(array)) {
        PyErr_SetString(PyExc_ValueError, "checksum takes a contiguous array");
        return NULL;
    }
    const char *bytes = PyArray_DATA(array);
    const size_t size = (size_t)PyArray_NBYTES(array);
    PyThreadState *thread = lk_release_gil_for(size);
    const uint64_t sum = lk_checksum(bytes, size, (uint64_t)seed);
    lk_restore_gil(thread);
    return PyLong_FromSsize_t((Py_ssize_t)sum);
}

int lk_add_tensor_area(PyObject *module) {
    static PyMethodDef functions[] = {
        {"copy", (PyCFunction)(void (*)(void))copy, METH_FASTCALL, NULL},
        {"reach", (PyCFunction)(void (*)(void))reach, METH_FASTCALL, NULL},
        {"checksum", checksum, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
