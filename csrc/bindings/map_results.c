#include "bindings/map_results.h"

#include "bindings/map_private.h"

/* So few and so small results are simply kept: making a plan for them would take longer. */
#define FEW_ROWS 16
#define FEW_BYTES ((Py_ssize_t)256 << 10)

/* An Outlet of higher_order_ops/stacking.py, whose tuple owns the objects. */
struct lk_outlet {
    PyObject *rows;
    PyObject *whole;
    PyObject *late;
    PyObject *pour; /* None if the rows are ours to copy */
};

static PyObject *from_host(const lk_map_results *results, int field) {
    return results->host->fields[field];
}

static bool is_tensor(const lk_map_results *results, PyObject *leaf) {
    return PyObject_TypeCheck(leaf, results->host->types.tensor);
}

/* These two take the answer's reference. */
static bool is_false(PyObject *answer) {
    Py_XDECREF(answer);
    return answer == Py_False;
}

static bool succeeded(PyObject *answer) {
    Py_XDECREF(answer);
    return answer != NULL;
}

static bool copy_row(const lk_map_results *results, const lk_outlet *to, PyObject *row,
                     Py_ssize_t index) {
    return results->exchange && Py_IS_TYPE(row, results->host->types.tensor) &&
           is_false(PyObject_GetAttr(row, from_host(results, LK_HOST_REQUIRES_GRAD))) &&
           is_false(PyObject_CallFunctionObjArgs(from_host(results, LK_HOST_IS_NEG), row, NULL)) &&
           is_false(PyObject_CallFunctionObjArgs(from_host(results, LK_HOST_IS_ZERO), row, NULL)) &&
           lk_copy_row(results->exchange, to->whole, index, row);
}

/* The rows that came since the last block, outlet after outlet. */
static PyObject *fresh_rows(const lk_map_results *results) {
    const Py_ssize_t count = results->rows - results->block_start;
    PyObject *fresh = PyList_New(0);
    for (Py_ssize_t index = 0; fresh && index < results->outlet_count; index++) {
        const lk_outlet *to = &results->outlets[index];
        for (Py_ssize_t offset = 0; fresh && offset < count; offset++) {
            PyObject *row = PyList_GetItem(to->rows, PyList_Size(to->late) + offset);
            if (!row || PyList_Append(fresh, row) < 0) {
                Py_CLEAR(fresh);
            }
        }
    }
    return fresh;
}

/* Has torch copy a whole block, which lies at `at` in the lists. Says whether it did. */
static bool pour_by_torch(const lk_map_results *results, const lk_outlet *to, PyObject *fresh,
                          PyObject *private, Py_ssize_t at) {
    const Py_ssize_t end = at + results->rows - results->block_start;
    for (Py_ssize_t index = at; index < end; index++) {
        if (PyList_GetItem(private, index) != Py_True) {
            return false;
        }
    }
    PyObject *done = PyObject_CallFunction(to->pour, "ONn", to->whole,
                                           PyList_GetSlice(fresh, at, end), results->block_start);
    return done && !is_false(done);
}

/* Moves the newest rows into their places. One that cannot go stays in its list, as late. */
static bool pour(const lk_map_results *results, const lk_outlet *to, PyObject *fresh,
                 PyObject *private, Py_ssize_t at) {
    bool ok = PyList_SetSlice(to->rows, PyList_Size(to->late), PY_SSIZE_T_MAX, NULL) == 0;
    if (ok && to->pour != Py_None && pour_by_torch(results, to, fresh, private, at)) {
        return true;
    }
    ok = ok && !PyErr_Occurred();
    for (Py_ssize_t index = results->block_start; ok && index < results->rows; index++, at++) {
        PyObject *row = PyList_GetItem(fresh, at);
        const bool may_copy = to->pour == Py_None && PyList_GetItem(private, at) == Py_True;
        if (!may_copy || !copy_row(results, to, row, index)) {
            PyObject *number = PyErr_Occurred() ? NULL : PyLong_FromSsize_t(index);
            ok =
                number && PyList_Append(to->late, number) == 0 && PyList_Append(to->rows, row) == 0;
            Py_XDECREF(number);
        }
    }
    return ok;
}

static bool end_block(lk_map_results *results) {
    const Py_ssize_t count = results->rows - results->block_start;
    PyObject *fresh = fresh_rows(results);
    PyObject *private = fresh ? lk_find_private(results->host, fresh) : NULL;
    bool ok = private != NULL;
    for (Py_ssize_t index = 0; ok && count > 0 && index < results->outlet_count; index++) {
        ok = pour(results, &results->outlets[index], fresh, private, index * count);
    }
    Py_XDECREF(private);
    Py_XDECREF(fresh);
    results->block_start = results->rows;
    results->block_end = results->rows + results->block;
    return ok;
}

static bool start_columns(lk_map_results *results, PyObject *result) {
    PyObject *leaves = PyList_New(0);
    results->layout = leaves ? lk_tree_describe(&results->host->types, result, leaves) : NULL;
    const Py_ssize_t width = results->layout ? PyList_Size(leaves) : 0;
    results->columns = results->layout ? PyTuple_New(width) : NULL;
    for (Py_ssize_t index = 0; results->columns && index < width; index++) {
        PyObject *column = PyList_GetSlice(leaves, index, index + 1);
        if (!column || PyTuple_SetItem(results->columns, index, column) < 0) {
            Py_CLEAR(results->columns);
        }
    }
    Py_XDECREF(leaves);
    if (results->columns && lk_tree_is_tensor(results->layout)) {
        results->lone_column = PyTuple_GetItem(results->columns, 0);
    }
    return results->columns != NULL;
}

static bool extend_columns(lk_map_results *results, PyObject *result) {
    if (results->lone_column && is_tensor(results, result)) {
        return PyList_Append(results->lone_column, result) == 0;
    }
    const int same = lk_tree_deal(&results->host->types, results->layout, result, results->columns);
    if (same == 0 && succeeded(PyObject_CallFunction(from_host(results, LK_HOST_REFUSE_ROW), "OOn",
                                                     results->layout, result, results->rows))) {
        PyErr_Format(PyExc_RuntimeError, "map: row %zd has another structure", results->rows);
    }
    return same == 1;
}

bool lk_results_add(lk_map_results *results, PyObject *result) {
    const bool ok = result && (results->rows ? extend_columns : start_columns)(results, result);
    Py_XDECREF(result);
    results->rows++;
    /* A body written in C never looks for Ctrl-C itself. */
    return ok && PyErr_CheckSignals() == 0 &&
           (results->rows != results->block_end || end_block(results));
}

/* Negative if unknown. */
static Py_ssize_t size_of(const lk_map_results *results, PyObject *leaf) {
    if (leaf && (leaf == Py_None || PyLong_Check(leaf))) {
        return 0;
    }
    PyObject *bytes = leaf && is_tensor(results, leaf)
                          ? PyObject_GetAttr(leaf, from_host(results, LK_HOST_NBYTES))
                          : NULL;
    const Py_ssize_t size = bytes ? PyLong_AsSsize_t(bytes) : -1;
    Py_XDECREF(bytes);
    if (size < 0) {
        PyErr_Clear();
    }
    return size;
}

static bool are_few(const lk_map_results *results, Py_ssize_t count) {
    Py_ssize_t room = count <= FEW_ROWS ? FEW_BYTES / count : -1;
    for (Py_ssize_t index = 0; room >= 0 && index < PyTuple_Size(results->columns); index++) {
        PyObject *column = PyTuple_GetItem(results->columns, index);
        const Py_ssize_t size = size_of(results, PyList_GetItem(column, 0));
        room = size < 0 ? -1 : room - size;
    }
    return room >= 0;
}

static bool read_outlets(lk_map_results *results, PyObject *outlets) {
    results->outlet_count = PyTuple_Size(outlets);
    results->outlets = PyMem_Calloc((size_t)results->outlet_count, sizeof(lk_outlet));
    if (!results->outlets) {
        PyErr_NoMemory();
        return false;
    }
    bool ok = true;
    for (Py_ssize_t index = 0; ok && index < results->outlet_count; index++) {
        lk_outlet *to = &results->outlets[index];
        ok = PyArg_ParseTuple(PyTuple_GetItem(outlets, index), "O!O!O!O:Outlet", &PyList_Type,
                              &to->rows, results->host->types.tensor, &to->whole, &PyList_Type,
                              &to->late, &to->pour);
    }
    return ok;
}

/* For each leaf of row 0, whether it is private. */
static PyObject *judge_first_row(const lk_map_results *results) {
    PyObject *leaves = PyList_New(0);
    for (Py_ssize_t index = 0; leaves && index < PyTuple_Size(results->columns); index++) {
        PyObject *leaf = PyList_GetItem(PyTuple_GetItem(results->columns, index), 0);
        if (!leaf || PyList_Append(leaves, leaf) < 0) {
            Py_CLEAR(leaves);
        }
    }
    PyObject *private = leaves ? lk_find_private(results->host, leaves) : NULL;
    Py_XDECREF(leaves);
    return private;
}

bool lk_results_plan(lk_map_results *results, Py_ssize_t count) {
    if (are_few(results, count)) {
        return true;
    }
    PyObject *plan =
        PyObject_CallFunction(from_host(results, LK_HOST_PLAN), "OONn", results->layout,
                              results->columns, judge_first_row(results), count);
    if (!plan || plan == Py_None) {
        return succeeded(plan);
    }
    results->plan = plan;
    PyObject *outlets;
    if (!PyArg_ParseTuple(plan, "nO!O:Plan", &results->block, &PyTuple_Type, &outlets,
                          &results->finish) ||
        !read_outlets(results, outlets)) {
        return false;
    }
    results->exchange = lk_tensor_exchange_of(from_host(results, LK_HOST_EXCHANGE));
    results->block = results->block < 1 ? 1 : Py_MIN(results->block, count);
    results->block_end = results->block;
    return results->rows < results->block_end || end_block(results);
}

static PyObject *stack_column(const lk_map_results *results, Py_ssize_t index) {
    PyObject *column = PyTuple_GetItem(results->columns, index);
    PyObject *first = PyList_GetItem(column, 0);
    if (!first || first == Py_None) {
        return Py_XNewRef(first);
    }
    if (is_tensor(results, first)) {
        PyObject *whole =
            PyObject_CallFunctionObjArgs(from_host(results, LK_HOST_STACK), column, NULL);
        if (whole || !PyErr_ExceptionMatches(PyExc_RuntimeError)) {
            return whole;
        }
        PyErr_Clear(); /* Python tries again, and says which row is at fault */
    }
    return PyObject_CallFunction(from_host(results, LK_HOST_STACK_COLUMN), "OOn", column,
                                 results->layout, index);
}

static PyObject *stack_columns(lk_map_results *results) {
    if (results->plan) {
        return end_block(results) ? PyObject_CallNoArgs(results->finish) : NULL;
    }
    const Py_ssize_t width = PyTuple_Size(results->columns);
    PyObject *leaves = PyTuple_New(width);
    for (Py_ssize_t index = 0; leaves && index < width; index++) {
        PyObject *whole = stack_column(results, index);
        if (!whole || PyTuple_SetItem(leaves, index, whole) < 0) {
            Py_CLEAR(leaves);
        }
    }
    return leaves;
}

PyObject *lk_results_stack(lk_map_results *results) {
    PyObject *leaves = stack_columns(results);
    PyObject *tree = leaves ? lk_tree_build(results->layout, leaves) : NULL;
    Py_XDECREF(leaves);
    return tree;
}

void lk_results_release(lk_map_results *results) {
    Py_XDECREF(results->layout);
    Py_XDECREF(results->columns);
    Py_XDECREF(results->plan);
    PyMem_Free(results->outlets);
}
