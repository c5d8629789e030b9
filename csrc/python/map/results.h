/* Gathers the rows' results and stacks them. */
#ifndef LK_PYTHON_MAP_RESULTS_H
#define LK_PYTHON_MAP_RESULTS_H

#include "python/map/early_copies.h"
#include "python/map/tree.h"

/* Start with only `host` set. */
typedef struct {
    const lk_map_host *host;
    Py_ssize_t rows;
    PyObject *layout;
    PyObject *columns;      /* a tuple with a list of rows for each leaf */
    PyObject *lone_column;  /* the only column, if each result is a bare tensor */
    lk_early_copies *early; /* null if every row is kept to the end */
} lk_map_results;

/* The number of rows at which early copies are next due. That row must go through lk_results_add,
 * and not through the fast loop. */
static inline Py_ssize_t lk_results_next_check(const lk_map_results *results) {
    return results->early ? lk_early_copies_next_check(results->early) : PY_SSIZE_T_MAX;
}

/* These give false or null with an exception set. */

/* Adds one row's result, and takes its reference. It is null if the body failed. */
bool lk_results_add(lk_map_results *results, PyObject *result);

/* After the first row of `count`: arranges to let go of the rows early, where it may. */
bool lk_results_plan(lk_map_results *results, Py_ssize_t count);

PyObject *lk_results_stack(lk_map_results *results);
void lk_results_release(lk_map_results *results);

#endif
