#include "bindings/bindings.h"

#include <stdlib.h>

#include "core/buffer.h"
#include "tosa/splice.h"

static bool parse_sizes(PyObject *sizes, lk_tosa_fill *fills, size_t count) {
    for (size_t index = 0; index < count; index++) {
        fills[index].size = PyLong_AsSize_t(PyTuple_GetItem(sizes, (Py_ssize_t)index));
        if (PyErr_Occurred()) {
            return false;
        }
    }
    return true;
}

/* Returns [(start, end, index), ...]. */
static PyObject *stub_places(const lk_tosa_fill *fills, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (Py_ssize_t index = 0; list && index < (Py_ssize_t)count; index++) {
        const Py_ssize_t start = (Py_ssize_t)fills[index].stub_start;
        PyObject *place =
            Py_BuildValue("nnn", start, start + (Py_ssize_t)fills[index].stub_size, index);
        if (!place || PyList_SetItem(list, index, place) < 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *make_room(PyObject *module, PyObject *args) {
    (void)module;
    const char *skeleton;
    Py_ssize_t size;
    const char *marker;
    Py_ssize_t marker_size;
    PyObject *sizes;
    if (!PyArg_ParseTuple(args, "y#y#O!:tosa_splice", &skeleton, &size, &marker, &marker_size,
                          &PyTuple_Type, &sizes)) {
        return NULL;
    }
    if (marker_size != LK_TOSA_MARKER_SIZE) {
        return PyErr_Format(PyExc_ValueError, "a marker has %d bytes", LK_TOSA_MARKER_SIZE);
    }
    lk_status status = {.code = LK_STOPPED};
    const size_t count = (size_t)PyTuple_Size(sizes);
    PyObject *moved = PyBytes_FromStringAndSize(NULL, size);
    lk_tosa_fill *fills = moved ? lk_allocate(count, sizeof *fills, &status) : NULL;
    const bool ok = fills && parse_sizes(sizes, fills, count) &&
                    lk_tosa_splice((const uint8_t *)skeleton, (size_t)size, (const uint8_t *)marker,
                                   fills, count, (uint8_t *)PyBytes_AsString(moved), &status);
    PyObject *places = ok ? stub_places(fills, count) : lk_raise(&status);
    PyObject *answer = places ? PyTuple_Pack(2, moved, places) : NULL;
    Py_XDECREF(places);
    Py_XDECREF(moved);
    free(fills);
    return answer;
}

int lk_add_tosa_area(PyObject *module) {
    static PyMethodDef functions[] = {
        {"tosa_splice", make_room, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
