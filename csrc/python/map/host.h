/* What the loop knows of torch. higher_order_ops/_eager/loop.py supplies the parts by name. */
#ifndef LK_PYTHON_MAP_HOST_H
#define LK_PYTHON_MAP_HOST_H

#include "python/host.h"

typedef struct {
    /* Names of attributes. */
    PyObject *shape;
    PyObject *requires_grad;
    PyObject *is_cpu;
    PyObject *base;
    PyObject *address; /* of a storage */
    /* Types. */
    PyObject *tensor_type;
    PyObject *parameter_type;
    PyObject *function_type;
    /* Questions about a tensor or a storage. */
    PyObject *storage;
    PyObject *storage_bytes;
    PyObject *is_resizable;
    PyObject *tensor_users;
    PyObject *storage_users;
    PyObject *pins; /* True if torch keeps a reference to the Python object of whatever C++ uses */
    /* Steps that are left to torch or to Python. */
    PyObject *unbind;
    PyObject *stack;
    PyObject *node_functions;
    PyObject *pieces_of;
    PyObject *stack_column;
    PyObject *shield;
    PyObject *copy_rows;
    PyObject *refuse_row;
} lk_map_host;

#endif
