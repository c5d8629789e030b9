#include "python/map/results.h"

static bool is_tensor(const lk_map_results *results, PyObject *leaf) {
    return lk_is_a(leaf, results->host->tensor_type);
}

static bool start_columns(lk_map_results *results, PyObject *result) {
    PyObject *leaves = PyList_New(0);
    results->layout = leaves ? lk_tree_describe(results->host, result, leaves) : NULL;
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
    const int same = lk_tree_deal(results->host, results->layout, result, results->columns);
    if (same == 0 && lk_succeeded(PyObject_CallFunction(results->host->refuse_row, "OOn",
                                                        results->layout, result, results->rows))) {
        PyErr_Format(PyExc_RuntimeError, "map: row %zd has another structure", results->rows);
    }
    return same == 1;
}

static bool move_if_due(const lk_map_results *results) {
    return results->rows != lk_results_next_check(results) || lk_early_copies_move(results->early);
}

bool lk_results_add(lk_map_results *results, PyObject *result) {
    const bool ok = result && (results->rows ? extend_columns : start_columns)(results, result);
    Py_XDECREF(result);
    results->rows++;
    return ok && move_if_due(results);
}

/* Has Python stack one column. `whole` is None, or the output that already holds the rows which are
 * None in the column. */
static PyObject *stack_in_python(const lk_map_results *results, Py_ssize_t index, PyObject *whole) {
    return PyObject_CallFunction(results->host->stack_column, "OOOn",
                                 PyTuple_GetItem(results->columns, index), whole, results->layout,
                                 index);
}

bool lk_results_plan(lk_map_results *results, Py_ssize_t count) {
    for (Py_ssize_t index = 0; index < PyTuple_Size(results->columns); index++) {
        PyObject *leaf = PyList_GetItem(PyTuple_GetItem(results->columns, index), 0);
        const bool is_foreign =
            leaf && leaf != Py_None && !is_tensor(results, leaf) && !PyLong_Check(leaf);
        /* A leaf that cannot be stacked is refused now, and not after the last row. */
        if (!leaf || (is_foreign && !lk_succeeded(stack_in_python(results, index, Py_None)))) {
            return false;
        }
    }
    results->early = lk_early_copies_open(results->host, results->columns, count);
    return results->early ? move_if_due(results) : !PyErr_Occurred();
}

static PyObject *stack_column(const lk_map_results *results, Py_ssize_t index) {
    bool is_full = false;
    PyObject *whole =
        results->early ? lk_early_copies_whole(results->early, index, &is_full) : NULL;
    if (whole) {
        return is_full ? Py_NewRef(whole) : stack_in_python(results, index, whole);
    }
    PyObject *column = PyTuple_GetItem(results->columns, index);
    PyObject *first = PyList_GetItem(column, 0);
    if (!first || first == Py_None) {
        return Py_XNewRef(first);
    }
    if (is_tensor(results, first)) {
        whole = PyObject_CallFunctionObjArgs(results->host->stack, column, NULL);
        if (whole || !PyErr_ExceptionMatches(PyExc_RuntimeError)) {
            return whole;
        }
        PyErr_Clear(); /* Python tries again, and says which row is at fault */
    }
    return stack_in_python(results, index, Py_None);
}

PyObject *lk_results_stack(lk_map_results *results) {
    if (results->early && !lk_early_copies_drain(results->early)) {
        return NULL;
    }
    const Py_ssize_t width = PyTuple_Size(results->columns);
    PyObject *leaves = PyTuple_New(width);
    for (Py_ssize_t index = 0; leaves && index < width; index++) {
        PyObject *whole = stack_column(results, index);
        if (!whole || PyTuple_SetItem(leaves, index, whole) < 0) {
            Py_CLEAR(leaves);
        }
    }
    PyObject *tree = leaves ? lk_tree_build(results->layout, leaves) : NULL;
    Py_XDECREF(leaves);
    return tree;
}

void lk_results_release(lk_map_results *results) {
    lk_early_copies_close(results->early);
    Py_XDECREF(results->layout);
    Py_XDECREF(results->columns);
}
