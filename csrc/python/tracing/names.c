/* Takes names in an FX graph's namespace, as making nodes would. */
#include "python/tracing/tracing.h"

/* PyUnicode_FromFormat is slower than Python's own formatting. */
static PyObject *numbered(PyObject *base, size_t number) {
    char text[3 * sizeof number + 1];
    size_t start = sizeof text;
    do {
        text[--start] = (char)('0' + number % 10);
        number /= 10;
    } while (number);
    text[--start] = '_';
    PyObject *suffix = PyUnicode_FromStringAndSize(text + start, (Py_ssize_t)(sizeof text - start));
    PyObject *name = suffix ? PyUnicode_Concat(base, suffix) : NULL;
    Py_XDECREF(suffix);
    return name;
}

/* The first of base_1, base_2 and so on that is free and comes after the last that was given. */
static PyObject *take_numbered(PyObject *used, PyObject *counts, PyObject *base) {
    PyObject *last = PyDict_GetItemWithError(counts, base);
    Py_ssize_t number = last ? PyLong_AsSsize_t(last) : 0;
    PyObject *name = NULL;
    int is_used = PyErr_Occurred() ? -1 : 1;
    while (is_used > 0 && number < PY_SSIZE_T_MAX) {
        Py_XDECREF(name);
        name = numbered(base, (size_t)++number);
        is_used = name ? PySet_Contains(used, name) : -1;
    }
    if (is_used > 0) {
        PyErr_Format(PyExc_OverflowError, "no name is left for %U", base);
    }
    PyObject *count = is_used == 0 ? PyLong_FromSsize_t(number) : NULL;
    if (!count || PyDict_SetItem(counts, base, count) < 0 || PySet_Add(used, name) < 0) {
        Py_CLEAR(name);
    }
    Py_XDECREF(count);
    return name;
}

static PyObject *take_one(PyObject *namespace, PyObject *used, PyObject *counts, PyObject *base) {
    if (!PyUnicode_Check(base)) {
        return PyErr_Format(PyExc_TypeError, "a name must be a str");
    }
    const int is_used = PySet_Contains(used, base);
    if (is_used < 0) {
        return NULL;
    }
    /* The namespace knows which bare names are allowed. */
    return is_used ? take_numbered(used, counts, base)
                   : lk_call(namespace, "create_name", base, Py_None);
}

static PyObject *take_names(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *namespace = NULL;
    PyObject *used = NULL;
    PyObject *counts = NULL;
    PyObject *bases = NULL;
    if (!PyArg_ParseTuple(args, "OO!O!O!:take_names", &namespace, &PySet_Type, &used, &PyDict_Type,
                          &counts, &PyTuple_Type, &bases)) {
        return NULL;
    }
    PyObject *name = Py_NewRef(Py_None);
    for (Py_ssize_t at = 0; name && at < PyTuple_Size(bases); at++) {
        Py_DECREF(name);
        name = take_one(namespace, used, counts, PyTuple_GetItem(bases, at));
    }
    return name;
}

static PyMethodDef functions[] = {
    {"take_names", take_names, METH_VARARGS, NULL},
    {0},
};

bool lk_add_names(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }
