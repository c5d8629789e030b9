/* Walks the arguments of a node, where torch would flatten them into a tree and build them again.
 */
#include "python/tracing/tracing.h"

#include "python/host.h"

typedef struct {
    PyObject *node_type, *proxy_type, *plain_types, *list_types, *dict_types;
    PyObject *data, *node;
} argument_host;

static const lk_part argument_parts[] = {
    LK_PART(argument_host, node_type, TYPE),     LK_PART(argument_host, proxy_type, TYPE),
    LK_PART(argument_host, plain_types, OBJECT), LK_PART(argument_host, list_types, OBJECT),
    LK_PART(argument_host, dict_types, OBJECT),  LK_NAME(argument_host, data, "data"),
    LK_NAME(argument_host, node, "node"),        {0},
};
static const lk_host_kind argument_kind = {"argument_host", sizeof(argument_host), argument_parts};

enum { MAX_NESTING = 8 };

typedef enum { OTHER, PLAIN, SEQUENCE, MAPPING } shape;

static bool is_among(PyObject *type, PyObject *types) {
    for (Py_ssize_t at = 0; PyTuple_Check(types) && at < PyTuple_Size(types); at++) {
        if (PyTuple_GetItem(types, at) == type) {
            return true;
        }
    }
    return false;
}

static shape shape_of(const argument_host *host, PyObject *argument, int depth) {
    PyObject *type = (PyObject *)Py_TYPE(argument);
    if (is_among(type, host->plain_types)) {
        return PLAIN;
    }
    if (depth > MAX_NESTING) {
        return OTHER;
    }
    if (PyTuple_CheckExact(argument) ||
        (PyList_Check(argument) && is_among(type, host->list_types))) {
        return SEQUENCE;
    }
    return PyDict_Check(argument) && is_among(type, host->dict_types) ? MAPPING : OTHER;
}

/* It runs no Python code and allocates nothing, so it cannot fail. */
static bool is_plain(const argument_host *host, PyObject *argument, int depth) {
    const shape found = shape_of(host, argument, depth);
    bool is_so = found != OTHER || lk_is_exactly(argument, host->node_type);
    PyObject *item = NULL;
    Py_ssize_t at = 0;
    if (found == SEQUENCE) {
        const bool is_list = PyList_Check(argument);
        const Py_ssize_t count = is_list ? PyList_Size(argument) : PyTuple_Size(argument);
        for (; is_so && at < count; at++) {
            item = is_list ? PyList_GetItem(argument, at) : PyTuple_GetItem(argument, at);
            is_so = is_plain(host, item, depth + 1);
        }
    }
    while (found == MAPPING && is_so && PyDict_Next(argument, &at, NULL, &item)) {
        is_so = is_plain(host, item, depth + 1);
    }
    return is_so;
}

static PyObject *are_plain(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 3) {
        return PyErr_Format(PyExc_TypeError, "are_plain takes 3 arguments");
    }
    const argument_host *host = lk_host_open(&argument_kind, args[0]);
    return host ? PyBool_FromLong(is_plain(host, args[1], 0) && is_plain(host, args[2], 0)) : NULL;
}

/* A pass's value has data and a proxy of a node. */
typedef struct {
    const argument_host *host;
    PyObject *value_type, *proxy_name;
    bool wants_nodes;
} unwrapping;

static PyObject *unwrap(const unwrapping *job, PyObject *argument, int depth);

static PyObject *unwrap_value(const unwrapping *job, PyObject *value) {
    if (!job->wants_nodes) {
        return PyObject_GetAttr(value, job->host->data);
    }
    PyObject *proxy = PyObject_GetAttr(value, job->proxy_name);
    PyObject *node = proxy && lk_is_exactly(proxy, job->host->proxy_type)
                         ? PyObject_GetAttr(proxy, job->host->node)
                         : NULL;
    Py_XDECREF(proxy);
    return node;
}

static PyObject *unwrap_sequence(const unwrapping *job, PyObject *sequence, int depth) {
    PyObject *items = PySequence_List(sequence);
    for (Py_ssize_t at = 0; items && at < PyList_Size(items); at++) {
        PyObject *item = unwrap(job, PyList_GetItem(items, at), depth + 1);
        if (!item || PyList_SetItem(items, at, item) < 0) {
            Py_CLEAR(items);
        }
    }
    if (!items || !PyTuple_Check(sequence)) {
        return items;
    }
    PyObject *tuple = PyList_AsTuple(items);
    Py_DECREF(items);
    return tuple;
}

static PyObject *unwrap_mapping(const unwrapping *job, PyObject *mapping, int depth) {
    PyObject *entries = PyDict_Copy(mapping);
    PyObject *name = NULL;
    PyObject *entry = NULL;
    for (Py_ssize_t at = 0; entries && PyDict_Next(entries, &at, &name, &entry);) {
        PyObject *item = PyUnicode_CheckExact(name) ? unwrap(job, entry, depth + 1) : NULL;
        if (!item || PyDict_SetItem(entries, name, item) < 0) {
            Py_CLEAR(entries);
        }
        Py_XDECREF(item);
    }
    return entries;
}

/* Null without an exception means that the argument is not plain. */
static PyObject *unwrap(const unwrapping *job, PyObject *argument, int depth) {
    if (lk_is_exactly(argument, job->value_type)) {
        return unwrap_value(job, argument);
    }
    switch (shape_of(job->host, argument, depth)) {
    case PLAIN:
        return Py_NewRef(argument);
    case SEQUENCE:
        return unwrap_sequence(job, argument, depth);
    case MAPPING:
        return unwrap_mapping(job, argument, depth);
    default:
        return NULL;
    }
}

static PyObject *split_values(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 4) {
        return PyErr_Format(PyExc_TypeError, "split_values takes 4 arguments");
    }
    unwrapping job = {lk_host_open(&argument_kind, args[0]), args[1], args[2], true};
    PyObject *nodes = job.host ? unwrap(&job, args[3], 0) : NULL;
    job.wants_nodes = false;
    PyObject *data = nodes ? unwrap(&job, args[3], 0) : NULL;
    PyObject *both = data ? PyTuple_Pack(2, data, nodes) : NULL;
    Py_XDECREF(data);
    Py_XDECREF(nodes);
    return both || PyErr_Occurred() ? both : Py_NewRef(Py_None);
}

static PyObject *make_host(PyObject *module, PyObject *entries) {
    (void)module;
    return lk_host_new(&argument_kind, entries);
}

static PyMethodDef functions[] = {
    {"argument_host", make_host, METH_O, NULL},
    {"are_plain", (PyCFunction)(void (*)(void))are_plain, METH_FASTCALL, NULL},
    {"split_values", (PyCFunction)(void (*)(void))split_values, METH_FASTCALL, NULL},
    {0},
};

bool lk_add_arguments(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }
