/* What the files of the opset area share. All that can fail return null with an exception set. */
#ifndef LK_PYTHON_OPSET_LOWERING_H
#define LK_PYTHON_OPSET_LOWERING_H

#include "python/host.h"

#include "opset/rule.h"

/* What the rules know of TorchScript. onnx/_opset13/interpreter.py supplies the parts by name. */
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

typedef struct lk_emitter lk_emitter;

/* One call from an exporter. It borrows everything. */
typedef struct {
    const lk_emitter *emitter;
    PyObject *context; /* stock's `g`, or an Emitter of onnx/_fixes/emitter.py */
    PyObject *fired;   /* a list that takes (procedure, rule title), or None */
    /* For TorchScript alone. */
    const lk_opset_host *host;
    const lk_operator *lowered;
} lk_lowering;

/* All that the interpreter does to a graph. */
struct lk_emitter {
    /* `inputs` is a tuple, and `attributes` a dict or null. */
    PyObject *(*add_node)(const lk_lowering *lowering, PyObject *name, PyObject *inputs,
                          Py_ssize_t outputs, PyObject *attributes);
    /* One from LK_FACT_GIVEN on. */
    PyObject *(*fact)(const lk_lowering *lowering, lk_fact fact, PyObject *const *operands);
    /* The function that a CALL names, which takes the context first. */
    PyObject *(*helper)(const lk_lowering *lowering, PyObject *name);
    /* The exception for this cause. `value` may be None. */
    PyObject *(*refusal)(const lk_lowering *lowering, PyObject *cause, PyObject *value);
};

extern const lk_emitter lk_torchscript_emitter;
extern const lk_emitter lk_ir_emitter;

/* Stock's g.op. */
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

/* Raises the emitter's refusal. */
PyObject *lk_refuse(const lk_lowering *lowering, PyObject *value, const char *format, ...);

/* Runs the operator on a tuple of arguments. */
PyObject *lk_lower(const lk_lowering *lowering, PyObject *arguments);

/* The value of a fix's guard or body, for a dict of the call's arguments. */
PyObject *lk_evaluate_for(const lk_lowering *lowering, const lk_term *term, PyObject *arguments);

/* A term as nested tuples. The procedures that it uses go into the dict. */
PyObject *lk_describe_term(PyObject *procedures, const lk_term *term);

bool lk_add_fix_functions(PyObject *module);

#endif
