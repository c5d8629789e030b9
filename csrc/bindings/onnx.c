#include "bindings/bindings.h"

#include <stdlib.h>

#include "onnx/scan.h"
#include "onnx/splice.h"

/* Reads a fill from a tuple. The fill borrows the tuple's items, which are all immutable. */
static bool parse_fill(PyObject *tuple, lk_fill *fill) {
    const char *dims;
    Py_ssize_t dims_size;
    Py_ssize_t size;
    Py_ssize_t location_size;
    Py_ssize_t offset;
    int field = 0;
    if (!PyTuple_Check(tuple)) {
        PyErr_SetString(PyExc_TypeError, "a fill must be a tuple");
        return false;
    }
    if (!PyArg_ParseTuple(tuple, "z#nz#n|i:Fill", &dims, &dims_size, &size, &fill->location,
                          &location_size, &offset, &field)) {
        return false;
    }
    if (size < 0 || offset < 0) {
        PyErr_SetString(PyExc_ValueError, "a fill has a negative size or offset");
        return false;
    }
    if (field != 0 && !lk_onnx_holds_numbers((uint32_t)field)) {
        PyErr_Format(PyExc_ValueError, "field %d of a tensor holds no numbers", field);
        return false;
    }
    fill->field = (uint32_t)field;
    fill->dims = dims;
    fill->rank = (size_t)dims_size / sizeof(int64_t);
    fill->size = (size_t)size;
    fill->location_size = (size_t)location_size;
    fill->offset = (uint64_t)offset;
    return true;
}

/* Returns (bytes, [(offset, id), ...]). */
static PyObject *rewritten_to_python(const lk_rewritten *result) {
    const lk_hole *holes = (const lk_hole *)result->holes.data;
    const size_t count = result->holes.size / sizeof *holes;
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t index = 0; list && index < count; index++) {
        PyObject *hole =
            Py_BuildValue("nn", (Py_ssize_t)holes[index].offset, (Py_ssize_t)holes[index].id);
        if (!hole || PyList_SetItem(list, (Py_ssize_t)index, hole) < 0) {
            Py_CLEAR(list);
        }
    }
    const char *bytes = result->bytes.data ? result->bytes.data : "";
    return list ? Py_BuildValue("y#N", bytes, (Py_ssize_t)result->bytes.size, list) : NULL;
}

static bool check_marker(Py_ssize_t size) {
    if (size != LK_MARKER_SIZE) {
        PyErr_Format(PyExc_ValueError, "a marker has %d bytes", LK_MARKER_SIZE);
    }
    return size == LK_MARKER_SIZE;
}

static PyObject *splice_stubs(PyObject *module, PyObject *args) {
    (void)module;
    const char *skeleton;
    Py_ssize_t size;
    const char *marker;
    Py_ssize_t marker_size;
    PyObject *tuples;
    if (!PyArg_ParseTuple(args, "y#y#O!:onnx_splice", &skeleton, &size, &marker, &marker_size,
                          &PyTuple_Type, &tuples)) {
        return NULL;
    }
    if (!check_marker(marker_size)) {
        return NULL;
    }
    lk_rewritten result = {0};
    lk_status status = {.code = LK_STOPPED};
    const size_t count = (size_t)PyTuple_Size(tuples);
    lk_fill *fills = lk_allocate(count, sizeof *fills, &status);
    bool ok = fills != NULL;
    for (size_t index = 0; ok && index < count; index++) {
        ok = parse_fill(PyTuple_GetItem(tuples, (Py_ssize_t)index), &fills[index]);
    }
    ok = ok && lk_onnx_splice((const uint8_t *)skeleton, (size_t)size, (const uint8_t *)marker,
                              fills, count, &result, &status);
    PyObject *answer = ok ? rewritten_to_python(&result) : lk_raise(&status);
    free(fills);
    free(result.bytes.data);
    free(result.holes.data);
    return answer;
}

static PyObject *scan_file(PyObject *module, PyObject *args) {
    (void)module;
    int file;
    Py_ssize_t size;
    const char *marker;
    Py_ssize_t marker_size;
    Py_ssize_t smallest;
    Py_ssize_t largest = -1;
    if (!PyArg_ParseTuple(args, "iny#n|n:onnx_scan", &file, &size, &marker, &marker_size, &smallest,
                          &largest) ||
        !check_marker(marker_size)) {
        return NULL;
    }
    if (size < 0 || smallest < 0) {
        return PyErr_Format(PyExc_ValueError, "a size is negative");
    }
    lk_buffer skeleton = {0};
    lk_status status;
    PyThreadState *thread = lk_release_gil_for((size_t)size);
    const uint8_t *bytes = (const uint8_t *)marker;
    const bool ok =
        largest < 0 ? lk_onnx_scan(file, (size_t)size, bytes, (size_t)smallest, &skeleton, &status)
                    : lk_onnx_scan_exactly(file, (size_t)size, bytes, (size_t)smallest,
                                           (size_t)largest, &skeleton, &status);
    lk_restore_gil(thread);
    PyObject *answer = ok ? PyBytes_FromStringAndSize(skeleton.data, (Py_ssize_t)skeleton.size)
                          : lk_raise(&status);
    free(skeleton.data);
    return answer;
}

int lk_add_onnx_area(PyObject *module) {
    static PyMethodDef functions[] = {
        {"onnx_splice", splice_stubs, METH_VARARGS, NULL},
        {"onnx_scan", scan_file, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
