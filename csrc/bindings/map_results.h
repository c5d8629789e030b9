/* Gathers the rows' results and stacks them. It knows torch only through a Host, which
 * higher_order_ops/eager.py makes. */
#ifndef LK_BINDINGS_MAP_RESULTS_H
#define LK_BINDINGS_MAP_RESULTS_H

#include "bindings/map_copy.h"
#include "bindings/map_tree.h"

enum {
    LK_HOST_SHAPE,
    LK_HOST_NBYTES,
    LK_HOST_REQUIRES_GRAD,
    LK_HOST_BASE,
    LK_HOST_ADDRESS,
    LK_HOST_TENSOR,
    LK_HOST_PARAMETER,
    LK_HOST_IS_NEG,
    LK_HOST_IS_ZERO,
    LK_HOST_STORAGE,
    LK_HOST_IS_RESIZABLE,
    LK_HOST_TENSOR_USERS,
    LK_HOST_STORAGE_USERS,
    LK_HOST_PINS,
    LK_HOST_UNBIND,
    LK_HOST_STACK,
    LK_HOST_EXCHANGE,
    LK_HOST_REGISTRY,
    LK_HOST_ROWS_OF,
    LK_HOST_STACK_COLUMN,
    LK_HOST_PLAN,
    LK_HOST_REFUSE_ROW,
    LK_HOST_FIELDS
};

/* Borrowed from the Host's tuple. */
typedef struct {
    PyObject *fields[LK_HOST_FIELDS];
    lk_tree_types types;
} lk_map_host;

typedef struct lk_outlet lk_outlet;

/* Start with only `host` set. */
typedef struct {
    const lk_map_host *host;
    Py_ssize_t rows;
    PyObject *layout;
    PyObject *columns;     /* a tuple with a list for each leaf: the rows that are still held */
    PyObject *lone_column; /* of those, if each result is a bare tensor */
    /* A Plan of higher_order_ops/stacking.py and what it holds. Without one, every row is kept. */
    PyObject *plan;
    Py_ssize_t block;
    Py_ssize_t block_start;
    Py_ssize_t block_end;
    PyObject *finish;
    lk_outlet *outlets;
    Py_ssize_t outlet_count;
    const lk_tensor_exchange *exchange;
} lk_map_results;

/* These give false or null with an exception set. */

/* Takes the reference of the result, which is null if the body failed. */
bool lk_results_add(lk_map_results *results, PyObject *result);

/* After the first row of `count`: arranges to let go of the rows early, if that is worthwhile. */
bool lk_results_plan(lk_map_results *results, Py_ssize_t count);

PyObject *lk_results_stack(lk_map_results *results);
void lk_results_release(lk_map_results *results);

#endif
