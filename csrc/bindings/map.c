/* The eager loop of map. */
#include "bindings/map_results.h"

/* More rows than this are sliced piece by piece, by the host. */
#define VIEWS_AT_A_TIME 128

static bool read_host(PyObject *fields, lk_map_host *host) {
    if (!PyTuple_Check(fields) || PyTuple_Size(fields) != LK_HOST_FIELDS ||
        !PyType_Check(PyTuple_GetItem(fields, LK_HOST_TENSOR))) {
        PyErr_SetString(PyExc_TypeError, "the first argument must be a Host");
        return false;
    }
    for (int index = 0; index < LK_HOST_FIELDS; index++) {
        host->fields[index] = PyTuple_GetItem(fields, index);
    }
    host->types.tensor = (PyTypeObject *)host->fields[LK_HOST_TENSOR];
    host->types.registry = host->fields[LK_HOST_REGISTRY];
    return true;
}

/* The leading size that plain tensors share. Anything else gives 0, for Python to look into. */
static Py_ssize_t count_plain_rows(const lk_map_host *host, PyObject *leaves) {
    Py_ssize_t count = 0;
    for (Py_ssize_t index = 0; index < PyList_Size(leaves); index++) {
        PyObject *leaf = PyList_GetItem(leaves, index);
        if (!Py_IS_TYPE(leaf, host->types.tensor) &&
            (PyObject *)Py_TYPE(leaf) != host->fields[LK_HOST_PARAMETER]) {
            return 0;
        }
        PyObject *shape = PyObject_GetAttr(leaf, host->fields[LK_HOST_SHAPE]);
        PyObject *first = shape ? PyTuple_GetItem(shape, 0) : NULL;
        const Py_ssize_t size = first ? PyLong_AsSsize_t(first) : -1;
        Py_XDECREF(shape);
        if (size <= 0 || (index > 0 && size != count)) {
            PyErr_Clear();
            return 0;
        }
        count = size;
    }
    return count;
}

/* A tuple of iterators, each over the rows of one leaf. */
static PyObject *slice_rows(const lk_map_host *host, PyObject *leaves, Py_ssize_t count) {
    const Py_ssize_t width = PyList_Size(leaves);
    PyObject *slice = host->fields[count <= VIEWS_AT_A_TIME ? LK_HOST_UNBIND : LK_HOST_ROWS_OF];
    PyObject *iterators = PyTuple_New(width);
    for (Py_ssize_t index = 0; iterators && index < width; index++) {
        PyObject *leaf = PyList_GetItem(leaves, index);
        PyObject *rows = PyObject_CallFunctionObjArgs(slice, leaf, NULL);
        PyObject *iterator = rows ? PyObject_GetIter(rows) : NULL;
        Py_XDECREF(rows);
        if (!iterator || PyTuple_SetItem(iterators, index, iterator) < 0) {
            Py_CLEAR(iterators);
        }
    }
    return iterators;
}

typedef struct {
    PyObject *function;
    PyObject *extras; /* a tuple */
    bool spreads;     /* function(*row, *extras), not function(row, *extras) */
    PyObject *layout;
    PyObject *iterators;
    PyObject *arguments; /* of the last call: owned, and used again if the function let go of it */
} body;

/* Takes the reference of the row. */
static bool set_arguments(body *called, PyObject *row) {
    if (!called->spreads && called->arguments && Py_REFCNT(called->arguments) == 1) {
        return PyTuple_SetItem(called->arguments, 0, row) == 0;
    }
    PyObject *head = called->spreads ? PySequence_Tuple(row) : PyTuple_Pack(1, row);
    Py_DECREF(row);
    Py_XDECREF(called->arguments);
    called->arguments = head ? PySequence_Concat(head, called->extras) : NULL;
    Py_XDECREF(head);
    return called->arguments != NULL;
}

static bool run_row(body *called, lk_map_results *results) {
    PyObject *row = lk_tree_draw(called->layout, called->iterators);
    return row && set_arguments(called, row) &&
           lk_results_add(results, PyObject_Call(called->function, called->arguments, NULL));
}

static PyObject *run_rows(body *called, Py_ssize_t count, lk_map_results *results) {
    bool ok = run_row(called, results) && lk_results_plan(results, count);
    while (ok && results->rows < count) {
        ok = run_row(called, results);
    }
    Py_CLEAR(called->arguments);
    Py_CLEAR(called->iterators);
    return ok ? lk_results_stack(results) : NULL;
}

static PyObject *map_rows(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    lk_map_host host;
    if (given != 6 || !PyTuple_CheckExact(args[3]) || !PyBool_Check(args[4])) {
        PyErr_SetString(PyExc_TypeError, "map_rows takes (host, f, xs, tuple, bool, count)");
        return NULL;
    }
    Py_ssize_t count = PyLong_AsSsize_t(args[5]);
    if ((count == -1 && PyErr_Occurred()) || !read_host(args[0], &host)) {
        return NULL;
    }
    body called = {.function = args[1], .extras = args[3], .spreads = args[4] == Py_True};
    lk_map_results results = {.host = &host};
    PyObject *tree = NULL;
    PyObject *leaves = PyList_New(0);
    called.layout = leaves ? lk_tree_describe(&host.types, args[2], leaves) : NULL;
    if (!called.layout) {
        goto done;
    }
    count = count > 0 ? count : count_plain_rows(&host, leaves);
    if (count == 0) {
        tree = Py_NewRef(Py_NotImplemented);
        goto done;
    }
    called.iterators = slice_rows(&host, leaves, count);
    tree = called.iterators ? run_rows(&called, count, &results) : NULL;
done:
    lk_results_release(&results);
    Py_XDECREF(called.layout);
    Py_XDECREF(leaves);
    return tree;
}

static PyObject *map_stack(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *fields;
    PyObject *trees;
    lk_map_host host;
    if (!PyArg_ParseTuple(args, "OO!:map_stack", &fields, &PyTuple_Type, &trees) ||
        !read_host(fields, &host)) {
        return NULL;
    }
    lk_map_results results = {.host = &host};
    bool ok;
    do {
        ok = lk_results_add(&results, Py_XNewRef(PyTuple_GetItem(trees, results.rows)));
    } while (ok && results.rows < PyTuple_Size(trees));
    PyObject *tree = ok ? lk_results_stack(&results) : NULL;
    lk_results_release(&results);
    return tree;
}

static PyObject *map_flatten(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *fields;
    PyObject *tree;
    lk_map_host host;
    if (!PyArg_ParseTuple(args, "OO:map_flatten", &fields, &tree) || !read_host(fields, &host)) {
        return NULL;
    }
    PyObject *leaves = PyList_New(0);
    PyObject *layout = leaves ? lk_tree_describe(&host.types, tree, leaves) : NULL;
    PyObject *pair = layout ? PyTuple_Pack(2, leaves, layout) : NULL;
    Py_XDECREF(layout);
    Py_XDECREF(leaves);
    return pair;
}

int lk_add_map_area(PyObject *module) {
    static PyMethodDef functions[] = {
        {"map_rows", (PyCFunction)(void (*)(void))map_rows, METH_FASTCALL, NULL},
        {"map_stack", map_stack, METH_VARARGS, NULL},
        {"map_flatten", map_flatten, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
