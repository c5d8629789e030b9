/* Methods of torch's SymNode that remember their results, so that sympy sees each case once.
 *
 * A result is always one that stock's method gave. Its key holds the operands and the state of
 * their ShapeEnv, and it is kept only if the call left that state as it was. So a call that adds a
 * guard is never skipped. */
#include "python/tracing/tracing.h"

#include "python/host.h"

#include <stdint.h>
#include <string.h>
#include <structmember.h>

typedef struct {
    PyObject *sym_node, *method_type, *this_thread, *table_class, *proxy_mode, *true_, *false_;
    PyObject *scope, *results, *range_changes, *mood, *trace, *script;
    PyObject *expr, *shape_env, *pytype, *hint, *constant, *fx_node, *summation;
    PyObject *version, *replacements, *guards, *asserts;
} size_host;

static const lk_part size_parts[] = {
    LK_PART(size_host, sym_node, TYPE),
    LK_PART(size_host, method_type, TYPE),
    LK_PART(size_host, this_thread, OBJECT),
    LK_PART(size_host, table_class, OBJECT),
    LK_PART(size_host, proxy_mode, OBJECT),
    LK_PART(size_host, true_, OBJECT),
    LK_PART(size_host, false_, OBJECT),
    LK_NAME(size_host, scope, "scope"),
    LK_NAME(size_host, results, "results"),
    LK_NAME(size_host, range_changes, "range_changes"),
    LK_NAME(size_host, mood, "mood"),
    LK_NAME(size_host, trace, "trace"),
    LK_NAME(size_host, script, "script"),
    LK_NAME(size_host, expr, "_expr"),
    LK_NAME(size_host, shape_env, "shape_env"),
    LK_NAME(size_host, pytype, "pytype"),
    LK_NAME(size_host, hint, "_hint"),
    LK_NAME(size_host, constant, "constant"),
    LK_NAME(size_host, fx_node, "fx_node"),
    LK_NAME(size_host, summation, "_optimized_summation"),
    LK_NAME(size_host, version, "_version_counter"),
    LK_NAME(size_host, replacements, "_replacements_version_counter"),
    LK_NAME(size_host, guards, "guards"),
    LK_NAME(size_host, asserts, "num_deferred_runtime_asserts"),
    {0},
};
static const lk_host_kind size_kind = {"size_host", sizeof(size_host), size_parts};

/* What a method takes and gives, as `Kind` in _tracing/sizes.py lists them. */
typedef enum { WRAPS, READS, COMPUTES, COMPUTES_FROM_RANGES, ASKS, KIND_COUNT } method_kind;

typedef struct {
    PyObject_HEAD PyObject *capsule, *stock, *operation;
    const size_host *host;
    int kind;
} size_method;

typedef struct {
    const void *expr;
    int64_t hint, traits;
} operand_key;

/* All members have eight bytes on the platforms that torch runs on, so there is no padding. */
typedef struct {
    const void *method, *shape_env;
    operand_key operands[2];
    int64_t version, replacements, range_changes, guards, asserts, mood, is_traced;
} size_key;

/* One call. The table is owned and the rest is borrowed. */
typedef struct {
    const size_method *method;
    const size_host *host;
    PyObject *args, *table, *shape_env, *mode;
    PyObject *operands[2], *exprs[2];
} size_call;

/* How a remembered result is given again. */
enum { AS_IT_IS, FIRST_OPERAND, SECOND_OPERAND, NEW_NODE, NEW_TRACED_NODE };
/* The items of an entry. The rest keep alive what the key names by address. */
enum { ENTRY_HOW, ENTRY_VALUE };

/* The functions that fill a key return false if there can be none, with or without an exception. */

static bool read_int(PyObject *value, int64_t *number) {
    int overflow = 0;
    if (!value || !(PyLong_CheckExact(value) || PyBool_Check(value))) {
        return false;
    }
    *number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
}

static bool take_int(PyObject *value, int64_t *number) {
    const bool is_int = read_int(value, number);
    Py_XDECREF(value);
    return is_int;
}

static bool read_operand(size_call *call, size_t index, operand_key *key) {
    const size_host *host = call->host;
    PyObject *node = call->operands[index];
    PyObject *fields =
        lk_is_exactly(node, host->sym_node) ? PyObject_GenericGetDict(node, NULL) : NULL;
    if (!fields) {
        return false;
    }
    Py_DECREF(fields); /* the node keeps it */
    PyObject *shape_env = PyDict_GetItem(fields, host->shape_env);
    const PyObject *pytype = PyDict_GetItem(fields, host->pytype);
    const bool is_bool = pytype == (PyObject *)&PyBool_Type;
    if (!shape_env || shape_env == Py_None || (index && shape_env != call->shape_env) ||
        !(is_bool || pytype == (PyObject *)&PyLong_Type) ||
        PyDict_GetItem(fields, host->fx_node) != Py_False) {
        return false;
    }
    call->shape_env = shape_env;
    key->expr = call->exprs[index] = PyDict_GetItem(fields, host->expr);
    key->traits = (is_bool ? 1 : 0) | (PyDict_GetItem(fields, host->constant) != Py_None ? 2 : 0) |
                  (PyDict_GetItem(fields, host->summation) == Py_True ? 4 : 0) |
                  (index && node == call->operands[0] ? 8 : 0);
    /* A size that depends on data has no hint, and stays with stock. */
    return key->expr && read_int(PyDict_GetItem(fields, host->hint), &key->hint);
}

static bool read_state(const size_call *call, size_key *key) {
    const size_host *host = call->host;
    const int kind = call->method->kind;
    PyObject *env = call->shape_env;
    if (kind == WRAPS) {
        return true;
    }
    if (!take_int(PyObject_GetAttr(env, host->replacements), &key->replacements) ||
        !take_int(PyObject_GetAttr(env, host->version), &key->version) ||
        !take_int(PyObject_GetAttr(call->table, host->range_changes), &key->range_changes)) {
        return false;
    }
    if (kind == READS || kind == COMPUTES) {
        return true;
    }
    PyObject *guards = PyObject_GetAttr(env, host->guards);
    key->guards = guards ? PyObject_Length(guards) : -1;
    Py_XDECREF(guards);
    return key->guards >= 0 && take_int(PyObject_GetAttr(env, host->asserts), &key->asserts) &&
           take_int(PyObject_CallMethodObjArgs(call->table, host->mood, env, NULL), &key->mood);
}

static bool is_arithmetic(const size_method *method) {
    return method->kind == COMPUTES || method->kind == COMPUTES_FROM_RANGES;
}

static bool read_operands(size_call *call, size_key *key) {
    const Py_ssize_t count = PyTuple_Size(call->args);
    const int kind = call->method->kind;
    /* A question's other arguments say only where it was asked. */
    if (count < 1 || (kind != ASKS && count > 2)) {
        return false;
    }
    call->operands[0] = PyTuple_GetItem(call->args, 0);
    if (!read_operand(call, 0, &key->operands[0])) {
        return false;
    }
    key->method = call->method;
    key->shape_env = call->shape_env;
    if (kind == ASKS || count == 1) {
        return kind != WRAPS;
    }
    PyObject *second = PyTuple_GetItem(call->args, 1);
    if (kind == WRAPS) {
        key->operands[0] = (operand_key){.traits = PyBool_Check(second) ? 1 : 0};
        return read_int(second, &key->operands[0].hint);
    }
    call->operands[1] = second;
    return kind != READS && read_operand(call, 1, &key->operands[1]);
}

/* Sets each field, because Python 3.13.0 can overlook a `__dict__` that is put in whole. */
static PyObject *new_node(const size_host *host, PyObject *fields) {
    PyObject *node = PyType_GenericAlloc((PyTypeObject *)host->sym_node, 0);
    PyObject *name = NULL;
    PyObject *value = NULL;
    for (Py_ssize_t at = 0; node && PyDict_Next(fields, &at, &name, &value);) {
        if (PyObject_GenericSetAttr(node, name, value) < 0) {
            Py_CLEAR(node);
        }
    }
    return node;
}

static PyObject *give_again(const size_call *call, PyObject *entry) {
    const Py_ssize_t how = PyLong_AsSsize_t(PyTuple_GetItem(entry, ENTRY_HOW));
    PyObject *value = PyTuple_GetItem(entry, ENTRY_VALUE);
    if (how == AS_IT_IS) {
        return Py_NewRef(value);
    }
    if (how == FIRST_OPERAND || how == SECOND_OPERAND) {
        return Py_XNewRef(call->operands[how - FIRST_OPERAND]);
    }
    /* Each result is a node of its own, because the tracer tells sizes apart by identity. */
    PyObject *node = new_node(call->host, value);
    if (node && how == NEW_TRACED_NODE &&
        !lk_succeeded(PyObject_CallMethodObjArgs(call->table, call->host->trace, call->mode,
                                                 call->method->operation, call->args, node,
                                                 NULL))) {
        Py_CLEAR(node);
    }
    return node;
}

static bool remember(const size_call *call, PyObject *results, PyObject *key, PyObject *result) {
    const size_host *host = call->host;
    int how = AS_IT_IS;
    PyObject *value = NULL;
    if (result == call->operands[0] || result == call->operands[1]) {
        how = result == call->operands[0] ? FIRST_OPERAND : SECOND_OPERAND;
        value = Py_NewRef(Py_None);
    } else if (lk_is_exactly(result, host->sym_node)) {
        value = lk_then(PyObject_GenericGetDict(result, NULL), "copy");
        const bool is_symbolic = value && PyDict_GetItem(value, host->constant) == Py_None;
        how = is_symbolic && call->mode != Py_None ? NEW_TRACED_NODE : NEW_NODE;
    } else if (call->method->kind == READS || call->method->kind == ASKS) {
        value = Py_NewRef(result);
    } else {
        return true;
    }
    PyObject *entry = value ? Py_BuildValue("iOOOOO", how, value, call->method, call->shape_env,
                                            call->exprs[0], call->exprs[call->operands[1] ? 1 : 0])
                            : NULL;
    const bool is_stored = entry && PyDict_SetItem(results, key, entry) == 0;
    Py_XDECREF(value);
    Py_XDECREF(entry);
    return is_stored;
}

static PyObject *ask_stock(const size_call *call, const size_key *before, PyObject *results,
                           PyObject *key) {
    PyObject *result = PyObject_Call(call->method->stock, call->args, NULL);
    size_key after = *before;
    if (result && read_state(call, &after) && memcmp(before, &after, sizeof after) == 0) {
        (void)remember(call, results, key, result);
    }
    if (PyErr_Occurred()) {
        Py_CLEAR(result);
    }
    return result;
}

static PyObject *look_up(const size_call *call, const size_key *fields) {
    PyObject *key = PyBytes_FromStringAndSize((const char *)fields, sizeof *fields);
    PyObject *results = key ? PyObject_GetAttr(call->table, call->host->results) : NULL;
    PyObject *entry = results ? Py_XNewRef(PyDict_GetItemWithError(results, key)) : NULL;
    PyObject *result = NULL;
    if (entry) {
        result = give_again(call, entry);
    } else if (!PyErr_Occurred()) {
        result = ask_stock(call, fields, results, key);
    }
    Py_XDECREF(entry);
    Py_XDECREF(results);
    Py_XDECREF(key);
    return result;
}

/* The table's script, if it has one, is asked first about each new node. */
static PyObject *ask_script(const size_call *call) {
    PyObject *script = PyObject_GetAttr(call->table, call->host->script);
    PyObject *result = script && script != Py_None
                           ? PyObject_CallFunctionObjArgs(script, call->method->operation, NULL)
                           : NULL;
    Py_XDECREF(script);
    if (result == Py_None) {
        Py_CLEAR(result);
    }
    return result;
}

/* Null with no exception means that the call is stock's. */
static PyObject *serve(size_call *call) {
    const size_host *host = call->host;
    if (call->method->kind == WRAPS || is_arithmetic(call->method)) {
        PyObject *scripted = ask_script(call);
        if (scripted || PyErr_Occurred()) {
            return scripted;
        }
    }
    size_key key = {0};
    if (!read_operands(call, &key)) {
        return NULL;
    }
    if (call->method->kind == ASKS && call->method->operation == (PyObject *)&PyBool_Type &&
        (call->exprs[0] == host->true_ || call->exprs[0] == host->false_)) {
        return PyBool_FromLong(call->exprs[0] == host->true_);
    }
    call->mode =
        is_arithmetic(call->method) ? PyObject_CallNoArgs(host->proxy_mode) : Py_NewRef(Py_None);
    key.is_traced = call->mode != Py_None;
    PyObject *result = call->mode && read_state(call, &key) ? look_up(call, &key) : NULL;
    Py_CLEAR(call->mode);
    return result;
}

static PyObject *method_call(PyObject *self, PyObject *args, PyObject *keywords) {
    const size_method *method = (size_method *)self;
    const size_host *host = method->host;
    PyObject *scope = PyObject_GetAttr(host->this_thread, host->scope);
    PyObject *result = NULL;
    if (scope && scope != Py_None && !(keywords && PyDict_Size(keywords))) {
        size_call call = {.method = method, .host = host, .args = args};
        call.table = PyObject_GetItem(scope, host->table_class);
        result = call.table ? serve(&call) : NULL;
        Py_XDECREF(call.table);
    }
    Py_XDECREF(scope);
    return result || PyErr_Occurred() ? result : PyObject_Call(method->stock, args, keywords);
}

static PyObject *method_bind(PyObject *self, PyObject *node, PyObject *owner) {
    (void)owner;
    if (!node || node == Py_None) {
        return Py_NewRef(self);
    }
    return PyObject_CallFunctionObjArgs(((size_method *)self)->host->method_type, self, node, NULL);
}

static PyObject *method_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    (void)keywords;
    PyObject *capsule = NULL;
    PyObject *stock = NULL;
    PyObject *operation = NULL;
    int kind = 0;
    if (!PyArg_ParseTuple(args, "OOiO:SizeMethod", &capsule, &stock, &kind, &operation)) {
        return NULL;
    }
    if (kind < 0 || kind >= KIND_COUNT) {
        return PyErr_Format(PyExc_ValueError, "%d is no kind of size method", kind);
    }
    const size_host *host = lk_host_open(&size_kind, capsule);
    size_method *method = host ? (size_method *)PyType_GenericAlloc(type, 0) : NULL;
    if (method) {
        method->capsule = Py_NewRef(capsule);
        method->stock = Py_NewRef(stock);
        method->operation = Py_NewRef(operation);
        method->host = host;
        method->kind = kind;
    }
    return (PyObject *)method;
}

static void method_free(PyObject *self) {
    size_method *method = (size_method *)self;
    PyTypeObject *type = Py_TYPE(self);
    Py_XDECREF(method->capsule);
    Py_XDECREF(method->stock);
    Py_XDECREF(method->operation);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* To inspect and functools, it looks like stock's function. */
static PyObject *method_get_attribute(PyObject *self, PyObject *name) {
    PyObject *value = PyObject_GenericGetAttr(self, name);
    if (value || !PyErr_ExceptionMatches(PyExc_AttributeError)) {
        return value;
    }
    PyErr_Clear();
    return PyObject_GetAttr(((size_method *)self)->stock, name);
}

static PyMemberDef method_members[] = {
    {"__wrapped__", T_OBJECT, offsetof(size_method, stock), READONLY, NULL},
    {0},
};

static PyType_Slot method_slots[] = {
    {Py_tp_new, (void *)method_new},
    {Py_tp_dealloc, (void *)method_free},
    {Py_tp_call, (void *)method_call},
    {Py_tp_descr_get, (void *)method_bind},
    {Py_tp_getattro, (void *)method_get_attribute},
    {Py_tp_members, method_members},
    {0, NULL},
};

static PyType_Spec method_spec = {
    .name = "lowerkit._C.SizeMethod",
    .basicsize = sizeof(size_method),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .slots = method_slots,
};

static PyObject *make_host(PyObject *module, PyObject *entries) {
    (void)module;
    return lk_host_new(&size_kind, entries);
}

static PyMethodDef functions[] = {
    {"size_host", make_host, METH_O, NULL},
    {0},
};

bool lk_add_sizes(PyObject *module) {
    PyObject *type = PyType_FromSpec(&method_spec);
    const bool is_added = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return is_added && PyModule_AddFunctions(module, functions) == 0;
}
