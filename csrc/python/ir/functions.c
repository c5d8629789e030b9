/* The functions of lowerkit._C that read onnx_ir's objects. */
#include "python/areas.h"

#include "python/host.h"
#include "python/ir/encoder.h"

/* Nodes are encoded in runs of about this size, so that a large graph is never in memory twice. */
enum { RUN_BYTES = 1 << 18 };

#define CLASS(member) LK_PART(lk_ir_host, member, TYPE)
#define PUBLIC(member) LK_PART(lk_ir_host, member, NAME)
#define PRIVATE(member) LK_NAME(lk_ir_host, member, "_" #member)

static const lk_part parts[] = {
    CLASS(Node),
    CLASS(Value),
    CLASS(Attr),
    CLASS(Shape),
    CLASS(SymbolicDim),
    CLASS(TensorType),
    CLASS(Tensor),
    CLASS(ndarray),
    LK_PART(lk_ir_host, annotation_key, OBJECT),
    LK_NAME(lk_ir_host, devices, "device_configurations"),
    PUBLIC(data),
    PUBLIC(denotation),
    PUBLIC(doc_string),
    PRIVATE(attributes),
    PRIVATE(const_value),
    PRIVATE(denotations),
    PRIVATE(dims),
    PRIVATE(domain),
    PRIVATE(dtype),
    PRIVATE(inputs),
    PRIVATE(is_graph_input),
    PRIVATE(is_graph_output),
    PRIVATE(metadata),
    PRIVATE(metadata_props),
    PRIVATE(name),
    PRIVATE(op_type),
    PRIVATE(outputs),
    PRIVATE(overload),
    PRIVATE(raw),
    PRIVATE(ref_attr_name),
    PRIVATE(shape),
    PRIVATE(type),
    PRIVATE(value),
    {NULL, 0, LK_PART_OBJECT},
};

static const lk_host_kind kind = {"ir_host", sizeof(lk_ir_host), parts};

static PyObject *make_host(PyObject *module, PyObject *entries) {
    (void)module;
    return lk_host_new(&kind, entries);
}

static PyObject *encode(PyObject *args, bool (*put)(lk_ir_encoder *, PyObject *)) {
    PyObject *capsule, *object;
    if (!PyArg_UnpackTuple(args, "ir", 2, 2, &capsule, &object)) {
        return NULL;
    }
    lk_ir_encoder encoder = {.host = lk_host_open(&kind, capsule)};
    if (!encoder.host) {
        return NULL;
    }
    return lk_ir_finish(&encoder, put(&encoder, object));
}

static PyObject *value_key(PyObject *module, PyObject *args) {
    (void)module;
    return encode(args, lk_ir_put_value_key);
}

static PyObject *value_info(PyObject *module, PyObject *args) {
    (void)module;
    return encode(args, lk_ir_put_value_info);
}

static PyObject *node_key(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule, *node, *symbols;
    Py_ssize_t most;
    if (!PyArg_ParseTuple(args, "OnOO!", &capsule, &most, &node, &PyDict_Type, &symbols)) {
        return NULL;
    }
    lk_ir_encoder encoder = {.host = lk_host_open(&kind, capsule)};
    if (!encoder.host) {
        return NULL;
    }
    return lk_ir_finish(&encoder, lk_ir_put_node_key(&encoder, node, symbols, (size_t)most));
}

static PyObject *graph_nodes(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule, *nodes;
    Py_ssize_t at;
    if (!PyArg_ParseTuple(args, "OO!n", &capsule, &PyTuple_Type, &nodes, &at)) {
        return NULL;
    }
    lk_ir_encoder encoder = {.host = lk_host_open(&kind, capsule)};
    if (!encoder.host) {
        return NULL;
    }
    for (; at >= 0 && at < PyTuple_Size(nodes) && encoder.out.size < RUN_BYTES; at++) {
        const size_t before = encoder.out.size;
        if (!lk_ir_put_graph_node(&encoder, PyTuple_GetItem(nodes, at))) {
            encoder.out.size = before;
            break;
        }
        lk_ir_release(&encoder);
    }
    PyObject *fields = lk_ir_finish(&encoder, true);
    return fields ? Py_BuildValue("Nn", fields, at) : NULL;
}

static PyObject *initializer(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule, *value, *array;
    int is_input;
    if (!PyArg_ParseTuple(args, "OOOp", &capsule, &value, &array, &is_input)) {
        return NULL;
    }
    lk_ir_encoder encoder = {.host = lk_host_open(&kind, capsule)};
    if (!encoder.host) {
        return NULL;
    }
    return lk_ir_finish(&encoder, lk_ir_put_initializer(&encoder, value, array, is_input));
}

int lk_add_ir_area(PyObject *module) {
    static PyMethodDef functions[] = {
        {"ir_host", make_host, METH_O, NULL},
        {"ir_value_key", value_key, METH_VARARGS, NULL},
        {"ir_node_key", node_key, METH_VARARGS, NULL},
        {"ir_value_info", value_info, METH_VARARGS, NULL},
        {"ir_graph_nodes", graph_nodes, METH_VARARGS, NULL},
        {"ir_initializer", initializer, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
