/* What the loop knows of torch: the fields of the Host in higher_order_ops/eager.py. */
#ifndef LK_PYTHON_MAP_HOST_H
#define LK_PYTHON_MAP_HOST_H

#include "python/map/tree.h"

enum {
    /* The names of attributes. */
    LK_HOST_SHAPE,
    LK_HOST_REQUIRES_GRAD,
    LK_HOST_IS_CPU,
    LK_HOST_BASE,
    LK_HOST_ADDRESS,
    /* Types and functions. */
    LK_HOST_TENSOR,
    LK_HOST_PARAMETER,
    LK_HOST_FUNCTION,
    LK_HOST_STORAGE,
    LK_HOST_STORAGE_BYTES,
    LK_HOST_IS_RESIZABLE,
    LK_HOST_TENSOR_USERS,
    LK_HOST_STORAGE_USERS,
    LK_HOST_PINS,
    LK_HOST_UNBIND,
    LK_HOST_STACK,
    LK_HOST_REGISTRY,
    LK_HOST_PIECES_OF,
    LK_HOST_STACK_COLUMN,
    LK_HOST_SHIELD,
    LK_HOST_POUR,
    LK_HOST_REFUSE_ROW,
    LK_HOST_FIELDS
};

/* Borrowed from the Host's tuple. */
typedef struct {
    PyObject *fields[LK_HOST_FIELDS];
    lk_tree_types types;
} lk_map_host;

/* Takes the reference of a call's answer. */
static inline bool lk_succeeded(PyObject *answer) {
    Py_XDECREF(answer);
    return answer != NULL;
}

/* An attribute of the object, or a function's answer for it. Null if torch will not tell, as for a
 * sparse tensor's storage: only such as Ctrl-C then stays set. The object may be null. */
static inline PyObject *lk_ask(const lk_map_host *host, int field, PyObject *object) {
    if (!object || PyErr_Occurred()) {
        return NULL;
    }
    PyObject *answer = field < LK_HOST_TENSOR
                           ? PyObject_GetAttr(object, host->fields[field])
                           : PyObject_CallFunctionObjArgs(host->fields[field], object, NULL);
    if (!answer && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
    }
    return answer;
}

static inline bool lk_answers(const lk_map_host *host, int field, PyObject *object,
                              const PyObject *expected) {
    PyObject *answer = lk_ask(host, field, object);
    Py_XDECREF(answer);
    return answer == expected;
}

/* Negative if unknown. */
static inline Py_ssize_t lk_ask_number(const lk_map_host *host, int field, PyObject *object) {
    PyObject *answer = lk_ask(host, field, object);
    const Py_ssize_t number = answer && PyLong_CheckExact(answer) ? PyLong_AsSsize_t(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

#endif
