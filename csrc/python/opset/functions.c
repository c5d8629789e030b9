/* The opset area's functions: nodes, lowering, the registry's look-up, and a view of the tables. */
#include "python/opset/lowering.h"

#include "python/areas.h"

static const lk_part host_parts[] = {
    LK_PART(lk_opset_host, core, OBJECT),
    LK_PART(lk_opset_host, settings, OBJECT),
    LK_PART(lk_opset_host, value, TYPE),
    LK_PART(lk_opset_host, block, TYPE),
    LK_PART(lk_opset_host, tensor_type, TYPE),
    LK_PART(lk_opset_host, iterable, TYPE),
    LK_PART(lk_opset_host, tensor, TYPE),
    LK_PART(lk_opset_host, make_tensor, OBJECT),
    LK_PART(lk_opset_host, promote_types, OBJECT),
    LK_PART(lk_opset_host, default_dtype, OBJECT),
    LK_PART(lk_opset_host, refusal, OBJECT),
    LK_PART(lk_opset_host, note_retyped, OBJECT),
    LK_PART(lk_opset_host, call_inference, OBJECT),
    LK_PART(lk_opset_host, onnx_types, OBJECT),
    LK_PART(lk_opset_host, dtypes, OBJECT),
    LK_PART(lk_opset_host, helpers, OBJECT),
    {0},
};
static const lk_host_kind host_kind = {"opset_host", sizeof(lk_opset_host), host_parts};

static PyObject *make_host(PyObject *module, PyObject *entries) {
    (void)module;
    return lk_host_new(&host_kind, entries);
}

/* A converter for PyArg_ParseTuple. */
static int read_host(PyObject *capsule, lk_lowering *lowering) {
    lowering->emitter = &lk_torchscript_emitter;
    lowering->host = lk_host_open(&host_kind, capsule);
    return lowering->host != NULL;
}

static PyObject *add_node(PyObject *module, PyObject *args) {
    (void)module;
    lk_lowering lowering = {0};
    PyObject *name;
    PyObject *inputs;
    Py_ssize_t outputs;
    PyObject *attributes;
    if (!PyArg_ParseTuple(args, "O&OOO!nO!:opset_add_node", read_host, &lowering, &lowering.context,
                          &name, &PyTuple_Type, &inputs, &outputs, &PyDict_Type, &attributes)) {
        return NULL;
    }
    return lk_add_node(&lowering, name, inputs, outputs, attributes);
}

static PyObject *lower(PyObject *module, PyObject *args) {
    (void)module;
    lk_lowering lowering = {.fired = Py_None};
    const char *name;
    PyObject *arguments;
    if (!PyArg_ParseTuple(args, "O&OsO!|O!:opset_lower", read_host, &lowering, &lowering.context,
                          &name, &PyTuple_Type, &arguments, &PyList_Type, &lowering.fired)) {
        return NULL;
    }
    lowering.lowered = lk_opset13_find(name);
    return lowering.lowered ? lk_lower(&lowering, arguments)
                            : PyErr_Format(PyExc_ValueError, "there are no rules for %s", name);
}

/* From the base opset on, the newest version that is not too new serves. Below the base, it is the
 * oldest version from the target up to the base. */
static PyObject *find_version(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *versions;
    Py_ssize_t target;
    Py_ssize_t base;
    if (!PyArg_ParseTuple(args, "O!nn:opset_find", &PyDict_Type, &versions, &target, &base)) {
        return NULL;
    }
    const bool looks_down = target >= base;
    Py_ssize_t best = 0;
    PyObject *found = NULL;
    PyObject *key;
    PyObject *function;
    for (Py_ssize_t position = 0; PyDict_Next(versions, &position, &key, &function);) {
        /* This runs no Python code, which could change the dict. */
        const Py_ssize_t version = PyLong_AsSsize_t(key);
        if (version == -1 && PyErr_Occurred()) {
            return NULL;
        }
        const bool serves = looks_down ? version <= target : target <= version && version <= base;
        if (serves && (!found || (version > best) == looks_down)) {
            best = version;
            found = function;
        }
    }
    return Py_NewRef(found ? found : Py_None);
}

/* ---- The tables as tuples, which onnx/_opset13/rule_tables.py reads */

static PyObject *describe_terms(PyObject *procedures, const lk_term *const *terms) {
    PyObject *list = PyList_New(0);
    for (; list && terms && *terms; terms++) {
        if (!lk_append(list, lk_describe_term(procedures, *terms))) {
            Py_CLEAR(list);
        }
    }
    return list;
}

/* Enters it in `procedures` before its rules are read, since they may use it again. */
static bool describe_procedure(PyObject *procedures, const lk_procedure *procedure) {
    PyObject *key = PyLong_FromVoidPtr((void *)procedure);
    const int seen = key ? PyDict_Contains(procedures, key) : -1;
    PyObject *rules = seen == 0 ? PyList_New(0) : NULL;
    PyObject *entry = rules
                          ? Py_BuildValue("sNO", procedure->name,
                                          describe_terms(procedures, procedure->parameters), rules)
                          : NULL;
    bool ok = entry && PyDict_SetItem(procedures, key, entry) == 0;
    for (const lk_rule *rule = procedure->rules; ok && rule->body; rule++) {
        const lk_term *const parts[] = {rule->body, rule->guard, NULL};
        ok = lk_append(rules, Py_BuildValue("sN", rule->title, describe_terms(procedures, parts)));
    }
    Py_XDECREF(key);
    Py_XDECREF(rules);
    Py_XDECREF(entry);
    return ok || seen == 1;
}

PyObject *lk_describe_term(PyObject *procedures, const lk_term *term) {
#define KIND(name) [LK_TERM_##name] = #name
    static const char *const kinds[LK_TERM_KIND_COUNT] = {
        KIND(NAME), KIND(NOTHING),   KIND(INTEGER), KIND(TEXT),   KIND(LIST),    KIND(FACT),
        KIND(ALL),  KIND(ANY),       KIND(STEPS),   KIND(LET),    KIND(EACH),    KIND(EMIT),
        KIND(USE),  KIND(ATTRIBUTE), KIND(CALL),    KIND(REFUSE), KIND(DECODED), KIND(REAL),
    };
    const char *text = term->text;
    int64_t number = term->number;
    if (term->kind == LK_TERM_FACT) {
        text = lk_facts[term->number].name;
        number = (int64_t)lk_facts[term->number].operands;
    } else if (term->kind == LK_TERM_USE) {
        text = term->procedure->name;
        if (!describe_procedure(procedures, term->procedure)) {
            return NULL;
        }
    }
    return Py_BuildValue("ssNN", kinds[term->kind], text ? text : "", PyLong_FromLongLong(number),
                         describe_terms(procedures, term->operands));
}

static PyObject *describe_tables(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    PyObject *procedures = PyDict_New();
    PyObject *operators = procedures ? PyList_New(0) : NULL;
    for (const lk_operator *const *file = lk_opset13; operators && *file; file++) {
        for (const lk_operator *each = *file; operators && each->name; each++) {
            PyObject *parameters = describe_terms(procedures, each->parameters);
            PyObject *body = parameters ? lk_describe_term(procedures, each->body) : NULL;
            if (!lk_append(operators, Py_BuildValue("sNN", each->name, parameters, body))) {
                Py_CLEAR(operators);
            }
        }
    }
    PyObject *tables =
        operators ? Py_BuildValue("NNi", operators, PyDict_Values(procedures), LK_MOST_NAMES)
                  : NULL;
    Py_XDECREF(procedures);
    return tables;
}

int lk_add_opset_area(PyObject *module) {
    static PyMethodDef functions[] = {
        {"opset_host", make_host, METH_O, NULL},
        {"opset_add_node", add_node, METH_VARARGS, NULL},
        {"opset_lower", lower, METH_VARARGS, NULL},
        {"opset_find", find_version, METH_VARARGS, NULL},
        {"opset_tables", describe_tables, METH_NOARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return lk_add_fix_functions(module) ? PyModule_AddFunctions(module, functions) : -1;
}
