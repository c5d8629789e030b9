#ifndef LK_BINDINGS_NNAPI_RECORDS_H
#define LK_BINDINGS_NNAPI_RECORDS_H

#include "bindings/bindings.h"
#include "nnapi/graph.h"

/* Fills the graph from the tuples that _C.pyi describes, and borrows their arrays and strings.
 * False with an exception set. */
bool lk_read_nnapi_graph(nn_graph *graph, PyObject *values, PyObject *inputs, PyObject *nodes,
                         Py_ssize_t result);

#endif
