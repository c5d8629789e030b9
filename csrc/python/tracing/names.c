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

/* A candidate such as `add_3`: where its base ends, and its number, which is -1 if it has none. */
typedef struct {
    Py_ssize_t base_length, number;
} name_parts;

/* Returns false for one that the namespace must first make into an identifier. */
static bool split_name(const char *text, Py_ssize_t length, name_parts *parts) {
    enum { MOST_DIGITS = 9 };
    Py_ssize_t digits = 0;
    for (Py_ssize_t at = 0; at < length; at++) {
        const char letter = text[at];
        const bool is_digit = letter >= '0' && letter <= '9';
        const bool is_letter = (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z');
        if (!is_letter && letter != '_' && !(is_digit && at)) {
            return false;
        }
        digits = is_digit ? digits + 1 : 0;
    }
    const Py_ssize_t mark = length - digits - 1;
    *parts = (name_parts){length, -1};
    if (digits && digits <= MOST_DIGITS && mark > 0 && text[mark] == '_') {
        *parts = (name_parts){mark, 0};
        for (Py_ssize_t at = mark + 1; at < length; at++) {
            parts->number = 10 * parts->number + (text[at] - '0');
        }
    }
    return length && digits <= MOST_DIGITS;
}

static PyObject *take_as_it_is(PyObject *used, PyObject *counts, PyObject *candidate,
                               PyObject *base, Py_ssize_t number) {
    const int keeps_count = number < 0 ? PyDict_Contains(counts, base) : 0;
    PyObject *count = keeps_count == 0 ? PyLong_FromSsize_t(number < 0 ? 0 : number) : NULL;
    const bool is_counted = keeps_count > 0 || (count && PyDict_SetItem(counts, base, count) == 0);
    Py_XDECREF(count);
    return is_counted && PySet_Add(used, candidate) == 0 ? Py_NewRef(candidate) : NULL;
}

static PyObject *take_name(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 4 || !PyDict_Check(args[0]) || !PySet_Check(args[1]) || !PyDict_Check(args[2])) {
        return PyErr_Format(PyExc_TypeError, "take_name takes a dict, a set, a dict and a name");
    }
    PyObject *reserved = args[0];
    PyObject *used = args[1];
    PyObject *counts = args[2];
    PyObject *candidate = args[3];
    Py_ssize_t length = 0;
    const char *text =
        PyUnicode_CheckExact(candidate) ? PyUnicode_AsUTF8AndSize(candidate, &length) : NULL;
    name_parts parts;
    if (!text || !split_name(text, length, &parts)) {
        PyErr_Clear();
        return Py_NewRef(Py_None);
    }
    int is_taken = PySet_Contains(used, candidate);
    if (is_taken == 0 && parts.number < 0) {
        is_taken = PyDict_Contains(reserved, candidate);
    }
    PyObject *base = is_taken < 0 ? NULL : PyUnicode_Substring(candidate, 0, parts.base_length);
    if (!base) {
        return NULL;
    }
    PyObject *name = is_taken ? take_numbered(used, counts, base)
                              : take_as_it_is(used, counts, candidate, base, parts.number);
    Py_DECREF(base);
    return name;
}

static PyMethodDef functions[] = {
    {"take_name", (PyCFunction)(void (*)(void))take_name, METH_FASTCALL, NULL},
    {"take_names", take_names, METH_VARARGS, NULL},
    {0},
};

bool lk_add_names(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }
