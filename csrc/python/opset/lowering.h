/* What the files of the opset area share. All that can fail return null with an exception set. */
#ifndef LK_PYTHON_OPSET_LOWERING_H
#define LK_PYTHON_OPSET_LOWERING_H

#include "bindings/bindings.h"

#include "opset/rule.h"

/* The items of the tuple through which we reach torch: lowerkit.onnx.lowering.Host. */
typedef enum {
    LK_HOST_CORE, /* torch._C */
    LK_HOST_SETTINGS,
    LK_HOST_VALUE,
    LK_HOST_BLOCK,
    LK_HOST_TENSOR_TYPE,
    LK_HOST_ITERABLE,
    LK_HOST_TENSOR,
    LK_HOST_MAKE_TENSOR,
    LK_HOST_PROMOTE_TYPES,
    LK_HOST_DEFAULT_DTYPE,
    LK_HOST_ONNX_TYPES,
    LK_HOST_DTYPES,
    LK_HOST_REFUSAL,
    LK_HOST_HELPERS,
    LK_HOST_COUNT,
} lk_host_item;

/* One call from the exporter. It borrows everything. */
typedef struct {
    PyObject *host;
    PyObject *context; /* stock's `g` */
    const lk_operator *lowered;
    PyObject *fired; /* a list that takes (procedure, rule title), or None */
} lk_lowering;

static inline PyObject *lk_host(const lk_lowering *lowering, lk_host_item item) {
    return PyTuple_GetItem(lowering->host, item);
}

/* Whether its type derives from the host's. Unlike isinstance, it runs no code and cannot fail. */
static inline bool lk_host_made(const lk_lowering *lowering, PyObject *object, lk_host_item item) {
    PyObject *type = lk_host(lowering, item);
    return PyType_Check(type) && PyObject_TypeCheck(object, (PyTypeObject *)type);
}

/* These pass a null owner on, so that they chain. Arguments that are not needed are null. */
PyObject *lk_get(PyObject *owner, const char *name);
PyObject *lk_call(PyObject *owner, const char *method, PyObject *first, PyObject *second);
PyObject *lk_call_at(PyObject *owner, const char *method, Py_ssize_t index);

/* lk_call without arguments, on a reference that it takes. */
PyObject *lk_then(PyObject *owner, const char *method);

/* Appends a reference that it takes, which may be null. False with an exception set. */
bool lk_append(PyObject *list, PyObject *item);

/* Stock's g.op. `inputs` is a tuple, and `attributes` a dict or null. */
PyObject *lk_add_node(const lk_lowering *lowering, PyObject *name, PyObject *inputs,
                      Py_ssize_t outputs, PyObject *attributes);

#define LK_MOST_FACT_OPERANDS 3

typedef struct {
    const char *name;
    size_t operands;
    size_t strict; /* how many of them, from the first, make it nothing by being nothing */
    PyObject *(*of)(const lk_lowering *lowering, PyObject *const *operands);
} lk_fact_entry;

extern const lk_fact_entry lk_facts[LK_FACT_COUNT];

/* The fact, of as many operands as its entry says. */
PyObject *lk_fact_of(const lk_lowering *lowering, lk_fact fact, PyObject *const *operands);

/* Raises the exporter's error, with the operator's name before the cause. `value` may be None. */
PyObject *lk_refuse(const lk_lowering *lowering, PyObject *value, const char *format, ...);

/* Runs the operator on a tuple of arguments. */
PyObject *lk_lower(const lk_lowering *lowering, PyObject *arguments);

#endif
