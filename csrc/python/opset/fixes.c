/* The emitter for onnx_ir, and the functions that run the default exporter's fixes. */
#include "python/opset/lowering.h"

static PyObject *add_node(const lk_lowering *lowering, PyObject *name, PyObject *inputs,
                          Py_ssize_t outputs, PyObject *attributes) {
    return PyObject_CallMethod(lowering->context, "add_node", "OOnO", name, inputs, outputs,
                               attributes);
}

/* The context's method that finds each fact. The others mean something only in TorchScript. */
static const char *const methods[LK_FACT_COUNT] = {
    [LK_FACT_SIZES] = "sizes",   [LK_FACT_TYPE] = "type",     [LK_FACT_CONSTANT] = "constant",
    [LK_FACT_SHAPED] = "shaped", [LK_FACT_TENSOR] = "tensor", [LK_FACT_OPSET] = "opset",
};

static PyObject *graph_fact(const lk_lowering *lowering, lk_fact fact, PyObject *const *operands) {
    if (fact == LK_FACT_GIVEN) {
        return PyBool_FromLong(operands[0] != Py_None);
    }
    if (!methods[fact]) {
        return Py_NewRef(Py_None);
    }
    /* The operands that a fact does not take are null. */
    PyObject *method = lk_get(lowering->context, methods[fact]);
    PyObject *found =
        method ? PyObject_CallFunctionObjArgs(method, operands[0], operands[1], operands[2], NULL)
               : NULL;
    Py_XDECREF(method);
    return found;
}

static PyObject *helper(const lk_lowering *lowering, PyObject *name) {
    return PyObject_GetAttr((PyObject *)Py_TYPE(lowering->context), name);
}

static PyObject *refusal(const lk_lowering *lowering, PyObject *cause, PyObject *value) {
    (void)value;
    return lk_call(lowering->context, "refusal", cause, NULL);
}

const lk_emitter lk_ir_emitter = {add_node, graph_fact, helper, refusal};

/* Fixes are numbered through all their files. Null if there is none of that number. */
static const lk_fix *fix_at(Py_ssize_t number) {
    for (const lk_fix *const *file = lk_fixes; *file; file++) {
        for (const lk_fix *fix = *file; fix->name; fix++) {
            if (number-- == 0) {
                return fix;
            }
        }
    }
    return NULL;
}

static PyObject *apply(PyObject *module, PyObject *args) {
    (void)module;
    lk_lowering lowering = {.emitter = &lk_ir_emitter, .fired = Py_None};
    Py_ssize_t number;
    PyObject *arguments;
    if (!PyArg_ParseTuple(args, "nOO!|O!:fix_apply", &number, &lowering.context, &PyDict_Type,
                          &arguments, &PyList_Type, &lowering.fired)) {
        return NULL;
    }
    const lk_fix *fix = fix_at(number);
    if (!fix) {
        return PyErr_Format(PyExc_ValueError, "there is no fix number %zd", number);
    }
    PyObject *answer = lk_evaluate_for(&lowering, fix->guard, arguments);
    const int holds = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    if (holds <= 0) {
        return holds < 0 ? NULL : Py_NewRef(Py_None);
    }
    return lk_evaluate_for(&lowering, fix->body, arguments);
}

static PyObject *list_fixes(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    PyObject *list = PyList_New(0);
    for (const lk_fix *fix; list && (fix = fix_at(PyList_Size(list))) != NULL;) {
        if (!lk_append(list, Py_BuildValue("sss", fix->name, fix->operators, fix->fault))) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *describe_fixes(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    PyObject *procedures = PyDict_New();
    PyObject *list = procedures ? PyList_New(0) : NULL;
    for (const lk_fix *fix; list && (fix = fix_at(PyList_Size(list))) != NULL;) {
        PyObject *body = lk_describe_term(procedures, fix->body);
        PyObject *guard = body ? lk_describe_term(procedures, fix->guard) : NULL;
        if (!lk_append(list, Py_BuildValue("NN", body, guard))) {
            Py_CLEAR(list);
        }
    }
    PyObject *tables = list ? Py_BuildValue("NN", list, PyDict_Values(procedures)) : NULL;
    Py_XDECREF(procedures);
    return tables;
}

bool lk_add_fix_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"fix_apply", apply, METH_VARARGS, NULL},
        {"fix_list", list_fixes, METH_NOARGS, NULL},
        {"fix_tables", describe_fixes, METH_NOARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
