/* The eager loop of map. It knows torch only through a Host of higher_order_ops/eager.py. */
#include "bindings/map_copy.h"
#include "bindings/map_tree.h"

/* The fields of a Host. The first few are the names of a tensor's attributes. */
enum {
    SHAPE,
    NBYTES,
    REQUIRES_GRAD,
    TENSOR_TYPE,
    IS_NEG,
    UNBIND,
    STACK,
    EXCHANGE,
    REGISTRY,
    ROWS_OF,
    STACK_COLUMN,
    PLAN_BLOCKS,
    REFUSE_ROW,
    HOST_FIELDS
};

/* More rows than this are sliced in pieces, by Python. */
#define VIEWS_AT_A_TIME 128

/* So few and so small results are simply kept: making a plan for them would take longer. */
#define FEW_ROWS 16
#define FEW_BYTES ((Py_ssize_t)256 << 10)

typedef struct {
    PyObject *fields[HOST_FIELDS];
    lk_tree_types types;
} torch_host;

static PyObject *field(const torch_host *host, int index) { return host->fields[index]; }

static bool read_host(PyObject *fields, torch_host *host) {
    if (!PyTuple_Check(fields) || PyTuple_Size(fields) != HOST_FIELDS ||
        !PyType_Check(PyTuple_GetItem(fields, TENSOR_TYPE))) {
        PyErr_SetString(PyExc_TypeError, "the first argument must be a Host");
        return false;
    }
    for (int index = 0; index < HOST_FIELDS; index++) {
        host->fields[index] = PyTuple_GetItem(fields, index);
    }
    host->types.tensor = (PyTypeObject *)field(host, TENSOR_TYPE);
    host->types.registry = field(host, REGISTRY);
    return true;
}

static PyObject *call_host(const torch_host *host, int function, PyObject *argument) {
    return PyObject_CallFunctionObjArgs(field(host, function), argument, NULL);
}

/* The leading size that plain tensors share. Anything else gives 0, for Python to look into. */
static Py_ssize_t count_plain_rows(const torch_host *host, PyObject *leaves) {
    Py_ssize_t count = 0;
    for (Py_ssize_t index = 0; index < PyList_Size(leaves); index++) {
        PyObject *leaf = PyList_GetItem(leaves, index);
        if (!Py_IS_TYPE(leaf, host->types.tensor)) {
            return 0;
        }
        PyObject *shape = PyObject_GetAttr(leaf, field(host, SHAPE));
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
static PyObject *slice_rows(const torch_host *host, PyObject *leaves, Py_ssize_t count) {
    const Py_ssize_t width = PyList_Size(leaves);
    PyObject *iterators = PyTuple_New(width);
    for (Py_ssize_t index = 0; iterators && index < width; index++) {
        PyObject *leaf = PyList_GetItem(leaves, index);
        PyObject *rows = call_host(host, count <= VIEWS_AT_A_TIME ? UNBIND : ROWS_OF, leaf);
        PyObject *iterator = rows ? PyObject_GetIter(rows) : NULL;
        Py_XDECREF(rows);
        if (!iterator || PyTuple_SetItem(iterators, index, iterator) < 0) {
            Py_CLEAR(iterators);
        }
    }
    return iterators;
}

/* An Outlet of higher_order_ops/stacking.py, whose tuple owns the objects. */
typedef struct {
    PyObject *rows;
    PyObject *whole;
    PyObject *late;
    Py_ssize_t references;
} outlet;

/* The results so far. Every object is owned, and null before the first row. */
typedef struct {
    const torch_host *host;
    PyObject *layout;
    PyObject *columns; /* a tuple with a list for each leaf: the rows not yet handed to `drain` */
    PyObject *drain;   /* of the plan; null if all the rows are stacked at once */
    PyObject *plan;
    outlet *outlets; /* those that we copy rows into ourselves */
    Py_ssize_t outlet_count;
    const lk_tensor_exchange *exchange;
    Py_ssize_t block;  /* how many rows go to `drain` at a time */
    Py_ssize_t rows;
} results;

static void release_results(results *found) {
    Py_XDECREF(found->layout);
    Py_XDECREF(found->columns);
    Py_XDECREF(found->plan);
    PyMem_Free(found->outlets);
}

static bool start_columns(results *found, PyObject *result) {
    PyObject *leaves = PyList_New(0);
    found->layout = leaves ? lk_tree_describe(&found->host->types, result, leaves) : NULL;
    found->columns = found->layout ? PyTuple_New(PyList_Size(leaves)) : NULL;
    for (Py_ssize_t index = 0; found->columns && index < PyList_Size(leaves); index++) {
        PyObject *column = PyList_GetSlice(leaves, index, index + 1);
        if (!column || PyTuple_SetItem(found->columns, index, column) < 0) {
            Py_CLEAR(found->columns);
        }
    }
    Py_XDECREF(leaves);
    return found->columns != NULL;
}

static bool extend_columns(results *found, PyObject *result) {
    const int same = lk_tree_deal(&found->host->types, found->layout, result, found->columns);
    if (same == 0) {
        Py_XDECREF(PyObject_CallFunction(field(found->host, REFUSE_ROW), "OOn", found->layout,
                                         result, found->rows));
        if (!PyErr_Occurred()) {
            PyErr_SetString(PyExc_ValueError, "map: the rows' results differ in structure");
        }
    }
    return same == 1;
}

/* Takes the reference of the result, which is null if the body failed. */
static bool add_result(results *found, PyObject *result) {
    const bool ok = result && (found->rows ? extend_columns : start_columns)(found, result);
    Py_XDECREF(result);
    found->rows++;
    /* A body written in C never looks for Ctrl-C itself. */
    return ok && PyErr_CheckSignals() == 0;
}

static bool are_few(const results *found, Py_ssize_t count) {
    Py_ssize_t room = count <= FEW_ROWS ? FEW_BYTES / count : -1;
    for (Py_ssize_t index = 0; room >= 0 && index < PyTuple_Size(found->columns); index++) {
        PyObject *leaf = PyList_GetItem(PyTuple_GetItem(found->columns, index), 0);
        PyObject *bytes = leaf && PyObject_TypeCheck(leaf, found->host->types.tensor)
                              ? PyObject_GetAttr(leaf, field(found->host, NBYTES))
                              : NULL;
        const Py_ssize_t size = bytes ? PyLong_AsSsize_t(bytes) : -1;
        Py_XDECREF(bytes);
        room = size < 0 ? -1 : room - size;
    }
    if (room < 0) {
        PyErr_Clear();
    }
    return room >= 0;
}

static bool read_outlets(results *found, PyObject *outlets) {
    found->outlet_count = PyTuple_Size(outlets);
    found->outlets = PyMem_Calloc((size_t)found->outlet_count, sizeof(outlet));
    if (!found->outlets) {
        PyErr_NoMemory();
        return false;
    }
    bool ok = true;
    for (Py_ssize_t index = 0; ok && index < found->outlet_count; index++) {
        outlet *to = &found->outlets[index];
        ok = PyArg_ParseTuple(PyTuple_GetItem(outlets, index), "O!O!O!n:Outlet", &PyList_Type,
                              &to->rows, found->host->types.tensor, &to->whole, &PyList_Type,
                              &to->late, &to->references);
    }
    return ok;
}

static bool plan_blocks(results *found, Py_ssize_t count) {
    found->plan = PyObject_CallFunction(field(found->host, PLAN_BLOCKS), "OOn", found->layout,
                                        found->columns, count);
    if (!found->plan || found->plan == Py_None) {
        return found->plan != NULL;
    }
    PyObject *outlets;
    if (!PyArg_ParseTuple(found->plan, "nOO!:plan", &found->block, &found->drain, &PyTuple_Type,
                          &outlets)) {
        return false;
    }
    found->block = found->block > 1 ? found->block : 1;
    found->exchange = lk_tensor_exchange_of(field(found->host, EXCHANGE));
    return read_outlets(found, outlets);
}

/* Takes the answer's reference. */
static bool is_false(PyObject *answer) {
    Py_XDECREF(answer);
    return answer == Py_False;
}

static bool copy_row(const results *found, const outlet *to, PyObject *row, Py_ssize_t index) {
    const torch_host *host = found->host;
    return found->exchange && Py_IS_TYPE(row, host->types.tensor) &&
           Py_REFCNT(row) <= to->references &&
           is_false(PyObject_GetAttr(row, field(host, REQUIRES_GRAD))) &&
           is_false(call_host(host, IS_NEG, row)) &&
           lk_copy_row(found->exchange, to->whole, index, row);
}

/* Moves the newest rows into their places. One that cannot go stays in its list, as late. */
static bool pour(const results *found, const outlet *to) {
    const Py_ssize_t first = PyList_Size(to->late);
    PyObject *fresh = PyList_GetSlice(to->rows, first, PY_SSIZE_T_MAX);
    bool ok = fresh && PyList_SetSlice(to->rows, first, PY_SSIZE_T_MAX, NULL) == 0;
    const Py_ssize_t count = ok ? PyList_Size(fresh) : 0;
    for (Py_ssize_t offset = 0; ok && offset < count; offset++) {
        const Py_ssize_t index = found->rows - count + offset;
        PyObject *row = Py_XNewRef(PyList_GetItem(fresh, offset));
        if (!row || !copy_row(found, to, row, index)) {
            PyObject *number = PyErr_Occurred() ? NULL : PyLong_FromSsize_t(index);
            ok = number && PyList_Append(to->late, number) == 0 &&
                 PyList_Append(to->rows, row) == 0;
            Py_XDECREF(number);
        }
        Py_XDECREF(row);
    }
    Py_XDECREF(fresh);
    return ok;
}

/* Lets go of the block's rows. After the last one, `drain` gives the finished leaves. */
static PyObject *pass_on(const results *found, bool is_last) {
    for (Py_ssize_t index = 0; index < found->outlet_count; index++) {
        if (!pour(found, &found->outlets[index])) {
            return NULL;
        }
    }
    return PyObject_CallFunctionObjArgs(found->drain, is_last ? Py_True : Py_False, NULL);
}

static PyObject *stack_column(const results *found, Py_ssize_t index) {
    PyObject *column = PyTuple_GetItem(found->columns, index);
    PyObject *first = PyList_GetItem(column, 0);
    if (!first || first == Py_None) {
        return Py_XNewRef(first);
    }
    if (PyObject_TypeCheck(first, found->host->types.tensor)) {
        PyObject *stacked = call_host(found->host, STACK, column);
        if (stacked || !PyErr_ExceptionMatches(PyExc_RuntimeError)) {
            return stacked;
        }
        PyErr_Clear(); /* Python tries again, and says which row is at fault */
    }
    return PyObject_CallFunction(field(found->host, STACK_COLUMN), "OOn", column, found->layout,
                                 index);
}

static PyObject *stack_columns(const results *found) {
    const Py_ssize_t width = PyTuple_Size(found->columns);
    PyObject *leaves = PyList_New(width);
    for (Py_ssize_t index = 0; leaves && index < width; index++) {
        PyObject *stacked = stack_column(found, index);
        if (!stacked || PyList_SetItem(leaves, index, stacked) < 0) {
            Py_CLEAR(leaves);
        }
    }
    return leaves;
}

static PyObject *finish(const results *found) {
    PyObject *leaves = found->drain ? pass_on(found, true) : stack_columns(found);
    PyObject *tree = leaves ? lk_tree_build(found->layout, leaves) : NULL;
    Py_XDECREF(leaves);
    return tree;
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

static bool run_row(body *called, results *found) {
    PyObject *row = lk_tree_draw(called->layout, called->iterators);
    return row && set_arguments(called, row) &&
           add_result(found, PyObject_Call(called->function, called->arguments, NULL));
}

static PyObject *run_rows(body *called, Py_ssize_t count, results *found) {
    bool ok = run_row(called, found) && (are_few(found, count) || plan_blocks(found, count));
    Py_ssize_t block_end = found->drain ? found->block : count;
    while (ok && found->rows < count) {
        if (found->rows == block_end) {
            PyObject *nothing = pass_on(found, false);
            ok = nothing != NULL;
            Py_XDECREF(nothing);
            block_end += found->block;
        }
        ok = ok && run_row(called, found);
    }
    Py_CLEAR(called->arguments);
    Py_CLEAR(called->iterators);
    return ok ? finish(found) : NULL;
}

static PyObject *map_rows(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    (void)module;
    torch_host host;
    if (given != 6 || !PyTuple_CheckExact(args[3]) || !PyBool_Check(args[4])) {
        PyErr_SetString(PyExc_TypeError, "map_rows takes (host, f, xs, tuple, bool, count)");
        return NULL;
    }
    Py_ssize_t count = PyLong_AsSsize_t(args[5]);
    if ((count == -1 && PyErr_Occurred()) || !read_host(args[0], &host)) {
        return NULL;
    }
    body called = {.function = args[1], .extras = args[3], .spreads = args[4] == Py_True};
    results found = {.host = &host};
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
    tree = called.iterators ? run_rows(&called, count, &found) : NULL;
done:
    release_results(&found);
    Py_XDECREF(called.layout);
    Py_XDECREF(leaves);
    return tree;
}

static PyObject *map_stack(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *fields;
    PyObject *trees;
    torch_host host;
    if (!PyArg_ParseTuple(args, "OO!:map_stack", &fields, &PyTuple_Type, &trees) ||
        !read_host(fields, &host)) {
        return NULL;
    }
    results found = {.host = &host};
    bool ok;
    do {
        ok = add_result(&found, Py_XNewRef(PyTuple_GetItem(trees, found.rows)));
    } while (ok && found.rows < PyTuple_Size(trees));
    PyObject *tree = ok ? finish(&found) : NULL;
    release_results(&found);
    return tree;
}

static PyObject *map_flatten(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *fields;
    PyObject *tree;
    torch_host host;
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
