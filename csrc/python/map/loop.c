/* The eager loop of map. */
#include "python/map/results.h"

#include "python/areas.h"

/* Up to this many rows are made with one unbind. More are sliced piece by piece, in Python. */
#define MOST_UNBOUND 1024
/* The body is called without building a tuple if it has at most this many arguments after the
 * row. */
#define FEW_EXTRAS 4

/* Returns the leading size that the leaves share, if all are plain tensors. Otherwise returns 0,
 * and Python looks into it. */
static Py_ssize_t count_plain_rows(const lk_map_host *host, PyObject *leaves) {
    Py_ssize_t count = 0;
    for (Py_ssize_t index = 0; index < PyList_Size(leaves); index++) {
        PyObject *leaf = PyList_GetItem(leaves, index);
        if (!lk_is_exactly(leaf, host->tensor_type) && !lk_is_exactly(leaf, host->parameter_type)) {
            return 0;
        }
        PyObject *shape = PyObject_GetAttr(leaf, host->shape);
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

/* The rows of one leaf. It owns both objects. */
typedef struct {
    PyObject *pieces; /* an iterator over tuples of rows, if there is more than one */
    PyObject *piece;
    Py_ssize_t next;
    Py_ssize_t end;
} slicer;

/* Makes a tuple of rows the slicer's current piece, and takes its reference. */
static bool load_piece(slicer *from, PyObject *piece) {
    if (piece && !PyTuple_Check(piece)) {
        PyErr_SetString(PyExc_TypeError, "map: what unbind gives must be a tuple");
        Py_CLEAR(piece);
    }
    from->piece = piece;
    from->next = 0;
    from->end = piece ? PyTuple_Size(piece) : 0;
    if (from->end == 0 && !PyErr_Occurred()) {
        PyErr_SetString(PyExc_ValueError, "map: a tensor has fewer rows than its shape says");
    }
    return from->end > 0;
}

static PyObject *take_row(void *slicers, Py_ssize_t index) {
    slicer *from = (slicer *)slicers + index;
    if (from->next == from->end) {
        Py_CLEAR(from->piece);
        if (!load_piece(from, from->pieces ? PyIter_Next(from->pieces) : NULL)) {
            return NULL;
        }
    }
    return Py_XNewRef(PyTuple_GetItem(from->piece, from->next++));
}

static bool start_slicer(const lk_map_host *host, slicer *from, PyObject *leaf, Py_ssize_t count) {
    if (count <= MOST_UNBOUND) {
        return load_piece(from, PyObject_CallFunctionObjArgs(host->unbind, leaf, NULL));
    }
    PyObject *pieces = PyObject_CallFunctionObjArgs(host->pieces_of, leaf, NULL);
    from->pieces = pieces ? PyObject_GetIter(pieces) : NULL;
    Py_XDECREF(pieces);
    return from->pieces != NULL;
}

typedef struct {
    PyObject *function;
    PyObject *extras; /* a tuple */
    bool spreads;     /* function(*row, *extras), not function(row, *extras) */
    PyObject *layout;
    slicer *slicers;
    bool needs_tuple;
    bool sees_signals;         /* it is Python code, which looks for Ctrl-C by itself */
    PyObject *few[FEW_EXTRAS]; /* the extras, and then nulls */
} body;

static void study_body(const lk_map_host *host, body *called) {
    const Py_ssize_t extras = PyTuple_Size(called->extras);
    called->needs_tuple = called->spreads || extras > FEW_EXTRAS;
    called->sees_signals = lk_is_exactly(called->function, host->function_type);
    for (Py_ssize_t index = 0; !called->needs_tuple && index < extras; index++) {
        called->few[index] = PyTuple_GetItem(called->extras, index);
    }
}

static PyObject *call_body(const body *called, PyObject *row) {
    if (!called->needs_tuple) {
        PyObject *const *few = called->few;
        return PyObject_CallFunctionObjArgs(called->function, row, few[0], few[1], few[2], few[3],
                                            NULL);
    }
    PyObject *head = called->spreads ? PySequence_Tuple(row) : PyTuple_Pack(1, row);
    PyObject *arguments = head ? PySequence_Concat(head, called->extras) : NULL;
    PyObject *result = arguments ? PyObject_Call(called->function, arguments, NULL) : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(head);
    return result;
}

static bool run_row(const body *called, lk_map_results *results) {
    PyObject *row = lk_tree_draw(called->layout, take_row, called->slicers);
    PyObject *result = row ? call_body(called, row) : NULL;
    Py_XDECREF(row);
    return lk_results_add(results, result) && (called->sees_signals || PyErr_CheckSignals() == 0);
}

/* The fast loop, for a body from one tensor to one tensor. It runs until a row needs more than to
 * have its result kept. A body pushes our code out of the processor's caches, so even a few more
 * branches would show. */
static bool run_bare_rows(const body *called, lk_map_results *results, Py_ssize_t count) {
    slicer *from = called->slicers;
    const Py_ssize_t rows = Py_MIN(count, lk_results_next_check(results) - 1) - results->rows;
    const Py_ssize_t end = Py_MIN(from->end, from->next + rows);
    PyObject *const *few = called->few;
    while (from->next < end) {
        PyObject *row = PyTuple_GetItem(from->piece, from->next++);
        PyObject *result = PyObject_CallFunctionObjArgs(called->function, row, few[0], few[1],
                                                        few[2], few[3], NULL);
        if (!result || !lk_is_exactly(result, results->host->tensor_type)) {
            return lk_results_add(results, result);
        }
        const int failed = PyList_Append(results->lone_column, result);
        Py_DECREF(result);
        if (failed) {
            return false;
        }
        results->rows++;
    }
    return true;
}

static PyObject *run_rows(const lk_map_host *host, body *called, PyObject *leaves,
                          Py_ssize_t count) {
    const Py_ssize_t width = PyList_Size(leaves);
    called->slicers = PyMem_Calloc((size_t)width, sizeof(slicer));
    if (!called->slicers) {
        return PyErr_NoMemory();
    }
    bool ok = true;
    for (Py_ssize_t index = 0; ok && index < width; index++) {
        PyObject *leaf = PyList_GetItem(leaves, index);
        ok = leaf && start_slicer(host, &called->slicers[index], leaf, count);
    }
    study_body(host, called);
    lk_map_results results = {.host = host};
    ok = ok && run_row(called, &results) && lk_results_plan(&results, count);
    const bool is_bare = results.lone_column && lk_tree_is_tensor(called->layout) &&
                         called->sees_signals && !called->needs_tuple;
    while (ok && results.rows < count) {
        ok = (!is_bare || run_bare_rows(called, &results, count)) &&
             (results.rows == count || run_row(called, &results));
    }
    for (Py_ssize_t index = 0; index < width; index++) {
        Py_XDECREF(called->slicers[index].piece);
        Py_XDECREF(called->slicers[index].pieces);
    }
    PyMem_Free(called->slicers);
    PyObject *tree = ok ? lk_results_stack(&results) : NULL;
    lk_results_release(&results);
    return tree;
}

static const lk_part host_parts[] = {
    LK_NAME(lk_map_host, shape, "shape"),
    LK_NAME(lk_map_host, requires_grad, "requires_grad"),
    LK_NAME(lk_map_host, is_cpu, "is_cpu"),
    LK_NAME(lk_map_host, base, "_base"),
    LK_NAME(lk_map_host, address, "_cdata"),
    LK_PART(lk_map_host, tensor_type, TYPE),
    LK_PART(lk_map_host, parameter_type, TYPE),
    LK_PART(lk_map_host, function_type, TYPE),
    LK_PART(lk_map_host, storage, OBJECT),
    LK_PART(lk_map_host, storage_bytes, OBJECT),
    LK_PART(lk_map_host, is_resizable, OBJECT),
    LK_PART(lk_map_host, tensor_users, OBJECT),
    LK_PART(lk_map_host, storage_users, OBJECT),
    LK_PART(lk_map_host, pins, OBJECT),
    LK_PART(lk_map_host, unbind, OBJECT),
    LK_PART(lk_map_host, stack, OBJECT),
    LK_PART(lk_map_host, node_functions, OBJECT),
    LK_PART(lk_map_host, pieces_of, OBJECT),
    LK_PART(lk_map_host, stack_column, OBJECT),
    LK_PART(lk_map_host, shield, OBJECT),
    LK_PART(lk_map_host, copy_rows, OBJECT),
    LK_PART(lk_map_host, refuse_row, OBJECT),
    {0},
};
static const lk_host_kind host_kind = {"map_host", sizeof(lk_map_host), host_parts};

static PyObject *make_host(PyObject *module, PyObject *entries) {
    (void)module;
    return lk_host_new(&host_kind, entries);
}

/* A converter for PyArg_ParseTuple. */
static int read_host(PyObject *capsule, const lk_map_host **host) {
    *host = lk_host_open(&host_kind, capsule);
    return *host != NULL;
}

static PyObject *map_rows(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    const lk_map_host *host;
    if (given != 6 || !PyTuple_CheckExact(args[3]) || !PyBool_Check(args[4])) {
        PyErr_SetString(PyExc_TypeError, "map_rows takes (host, f, xs, tuple, bool, count)");
        return NULL;
    }
    Py_ssize_t count = PyLong_AsSsize_t(args[5]);
    if ((count == -1 && PyErr_Occurred()) || !read_host(args[0], &host)) {
        return NULL;
    }
    body called = {.function = args[1], .extras = args[3], .spreads = args[4] == Py_True};
    PyObject *tree = NULL;
    PyObject *leaves = PyList_New(0);
    called.layout = leaves ? lk_tree_describe(host, args[2], leaves) : NULL;
    if (called.layout) {
        count = count > 0 ? count : count_plain_rows(host, leaves);
        tree = count ? run_rows(host, &called, leaves, count) : Py_NewRef(Py_NotImplemented);
    }
    Py_XDECREF(called.layout);
    Py_XDECREF(leaves);
    return tree;
}

static PyObject *map_stack(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *trees;
    const lk_map_host *host;
    if (!PyArg_ParseTuple(args, "O&O!:map_stack", read_host, &host, &PyTuple_Type, &trees)) {
        return NULL;
    }
    lk_map_results results = {.host = host};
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
    PyObject *tree;
    const lk_map_host *host;
    if (!PyArg_ParseTuple(args, "O&O:map_flatten", read_host, &host, &tree)) {
        return NULL;
    }
    PyObject *leaves = PyList_New(0);
    PyObject *layout = leaves ? lk_tree_describe(host, tree, leaves) : NULL;
    PyObject *pair = layout ? PyTuple_Pack(2, leaves, layout) : NULL;
    Py_XDECREF(layout);
    Py_XDECREF(leaves);
    return pair;
}

int lk_add_map_area(PyObject *module) {
    static PyMethodDef functions[] = {
        {"map_host", make_host, METH_O, NULL},
        {"map_rows", (PyCFunction)(void (*)(void))map_rows, METH_FASTCALL, NULL},
        {"map_stack", map_stack, METH_VARARGS, NULL},
        {"map_flatten", map_flatten, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
