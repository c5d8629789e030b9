/* The messages of a graph's nodes and values. Fields come in any order, since protobuf parses them
 * before it writes the model. */
#include "python/ir/encoder.h"

/* Field numbers of onnx.proto. */
enum {
    GRAPH_NODE = 1,
    GRAPH_INITIALIZER = 5,
    GRAPH_VALUE_INFO = 13,
    ENTRY_KEY = 1,
    ENTRY_VALUE = 2
};
enum { NODE_INPUT = 1, NODE_OUTPUT = 2, NODE_NAME = 3, NODE_DOC_STRING = 6, NODE_METADATA = 9 };
enum { VALUE_NAME = 1, VALUE_TYPE, VALUE_DOC_STRING, VALUE_METADATA };

/* The owner's metadata_props, sorted by key. */
static bool put_metadata(lk_ir_encoder *encoder, uint32_t field, PyObject *owner) {
    PyObject *entries = LK_IR_SLOT(encoder, owner, metadata_props);
    if (!entries || !PyDict_CheckExact(entries)) {
        return entries == Py_None;
    }
    PyObject *keys = lk_ir_hold(encoder, PyDict_Keys(entries));
    bool ok = keys != NULL;
    for (Py_ssize_t i = 0; ok && i < PyList_Size(keys); i++) {
        ok = PyUnicode_CheckExact(PyList_GetItem(keys, i));
    }
    ok = ok && PyList_Sort(keys) == 0;
    for (Py_ssize_t i = 0; ok && i < PyList_Size(keys); i++) {
        PyObject *key = PyList_GetItem(keys, i);
        size_t start = 0;
        ok = lk_ir_open(encoder, field, &start) && lk_ir_put_text(encoder, ENTRY_KEY, key) &&
             lk_ir_put_text(encoder, ENTRY_VALUE, PyDict_GetItemWithError(entries, key)) &&
             lk_ir_close(encoder, start);
    }
    return ok;
}

static bool put_description(lk_ir_encoder *encoder, PyObject *value) {
    PyObject *type = LK_IR_SLOT(encoder, value, type);
    PyObject *shape = LK_IR_SLOT(encoder, value, shape);
    size_t start = 0;
    /* onnx_ir warns about a shape without a type. */
    const bool ok = type == Py_None
                        ? shape == Py_None
                        : type && lk_ir_open(encoder, VALUE_TYPE, &start) &&
                              lk_ir_put_type(encoder, type, shape) && lk_ir_close(encoder, start);
    return ok && put_metadata(encoder, VALUE_METADATA, value) &&
           lk_ir_put_any_text(encoder, VALUE_DOC_STRING, LK_IR_SLOT(encoder, value, doc_string));
}

static bool put_name(lk_ir_encoder *encoder, uint32_t field, PyObject *value) {
    return lk_is_a(value, encoder->host->Value) &&
           lk_ir_put_text(encoder, field, LK_IR_SLOT(encoder, value, name));
}

bool lk_ir_put_value_info(lk_ir_encoder *encoder, PyObject *value) {
    return put_name(encoder, VALUE_NAME, value) && put_description(encoder, value);
}

static bool lacks_annotation(lk_ir_encoder *encoder, PyObject *value) {
    PyObject *store = LK_IR_SLOT(encoder, value, metadata);
    PyObject *entries = store == Py_None ? NULL : LK_IR_SLOT(encoder, store, data);
    return store == Py_None || (entries && PyDict_CheckExact(entries) &&
                                PyDict_Contains(entries, encoder->host->annotation_key) == 0);
}

/* A graph does not describe a value of which nothing is known. */
static bool put_info(lk_ir_encoder *encoder, PyObject *value) {
    const size_t before = encoder->out.size;
    size_t start = 0;
    if (!lacks_annotation(encoder, value) || !lk_ir_open(encoder, GRAPH_VALUE_INFO, &start) ||
        !put_description(encoder, value)) {
        return false;
    }
    if (encoder->out.size == start) {
        encoder->out.size = before;
        return true;
    }
    return put_name(encoder, VALUE_NAME, value) && lk_ir_close(encoder, start);
}

static bool is_named(lk_ir_encoder *encoder, PyObject *value) {
    PyObject *name = LK_IR_SLOT(encoder, value, name);
    return name && PyUnicode_CheckExact(name) && PyUnicode_GetLength(name) > 0;
}

bool lk_ir_put_graph_node(lk_ir_encoder *encoder, PyObject *node) {
    PyObject *inputs = lk_ir_tuple(encoder, node, encoder->host->inputs);
    PyObject *outputs = lk_ir_tuple(encoder, node, encoder->host->outputs);
    size_t start = 0, empty = 0;
    bool ok = inputs && outputs && lk_ir_open(encoder, GRAPH_NODE, &start) &&
              lk_ir_put_operator(encoder, node, false) &&
              lk_ir_put_any_text(encoder, NODE_NAME, LK_IR_SLOT(encoder, node, name)) &&
              lk_ir_put_any_text(encoder, NODE_DOC_STRING, LK_IR_SLOT(encoder, node, doc_string)) &&
              put_metadata(encoder, NODE_METADATA, node);
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(inputs); i++) {
        PyObject *value = PyTuple_GetItem(inputs, i);
        ok = value == Py_None
                 ? lk_ir_open(encoder, NODE_INPUT, &empty) && lk_ir_close(encoder, empty)
                 : put_name(encoder, NODE_INPUT, value);
    }
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(outputs); i++) {
        PyObject *value = PyTuple_GetItem(outputs, i);
        ok = is_named(encoder, value) && put_name(encoder, NODE_OUTPUT, value);
    }
    ok = ok && lk_ir_close(encoder, start);
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(outputs); i++) {
        /* A graph describes its own outputs elsewhere. */
        PyObject *value = PyTuple_GetItem(outputs, i);
        ok = LK_IR_SLOT(encoder, value, is_graph_output) == Py_True || put_info(encoder, value);
    }
    return ok;
}

bool lk_ir_put_initializer(lk_ir_encoder *encoder, PyObject *value, PyObject *array,
                           bool is_input) {
    return lk_is_a(value, encoder->host->Value) && is_named(encoder, value) &&
           (is_input ? lacks_annotation(encoder, value) : put_info(encoder, value)) &&
           lk_ir_put_tensor(encoder, GRAPH_INITIALIZER, LK_IR_SLOT(encoder, value, const_value),
                            array, false);
}
