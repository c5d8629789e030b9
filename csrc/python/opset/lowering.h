/* What the files of the opset area share. All that can fail return null with an exception set. */
#ifndef LK_PYTHON_OPSET_LOWERING_H
#define LK_PYTHON_OPSET_LOWERING_H

#include "python/host.h"

#include "opset/rule.h"

/* What the rules know of torch. onnx/_opset13/interpreter.py supplies the parts by name. */
typedef struct {
    PyObject *core; /* torch._C */
    PyObject *settings;
    /* Classes. */
    PyObject *value;
    PyObject *block;
    PyObject *tensor_type;
    PyObject *iterable;
    PyObject *tensor;
    /* Functions. */
    PyObject *make_tensor;
    PyObject *promote_types;
    PyObject *default_dtype;
    PyObject *refusal;
    PyObject *note_retyped;   /* (g): a rule has typed a value of the node that is being lowered */
    PyObject *call_inference; /* (function, arguments...) */
    /* Mappings. */
    PyObject *onnx_types; /* by dtype, and by torch's number for it */
    PyObject *dtypes;     /* by ONNX type */
    PyObject *helpers;    /* by the name that a rule's CALL gives */
} lk_opset_host;

/* One call from the exporter. It borrows everything. */
typedef struct {
    const lk_opset_host *host;
    PyObject *context; /* stock's `g` */
    const lk_operator *lowered;
    PyObject *fired; /* a list that takes (procedure, rule title), or None */
} lk_lowering;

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
