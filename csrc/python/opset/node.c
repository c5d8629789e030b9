/* Makes a node through torch's Python objects, as stock's g.op does. It counts a node's outputs
 * and never iterates over them, since the end of such an iterator is a C++ exception. */
#include "python/opset/lowering.h"

#include <string.h>

static PyObject *as_value(const lk_lowering *lowering, PyObject *name, PyObject *input) {
    if (lk_is_a(input, lowering->host->value)) {
        return Py_NewRef(input);
    }
    if (input == Py_None) {
        /* torch would take it for a null pointer. */
        return PyErr_Format(PyExc_TypeError, "an input of %U is None, and not a value", name);
    }
    PyObject *parts = Py_BuildValue("s(){sO}", "onnx::Constant", "value_z", input);
    PyObject *constant = parts
                             ? lk_add_node(lowering, PyTuple_GetItem(parts, 0),
                                           PyTuple_GetItem(parts, 1), 1, PyTuple_GetItem(parts, 2))
                             : NULL;
    Py_XDECREF(parts);
    return constant;
}

static PyObject *as_values(const lk_lowering *lowering, PyObject *name, PyObject *inputs) {
    PyObject *values = PyList_New(0);
    for (Py_ssize_t at = 0; values && at < PyTuple_Size(inputs); at++) {
        if (!lk_append(values, as_value(lowering, name, PyTuple_GetItem(inputs, at)))) {
            Py_CLEAR(values);
        }
    }
    return values;
}

static PyObject *with_domain(PyObject *name) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!text) {
        return NULL;
    }
    return strstr(text, "::") ? Py_NewRef(name) : PyUnicode_FromFormat("onnx::%U", name);
}

static PyObject *create(const lk_lowering *lowering, PyObject *kind, PyObject *values,
                        Py_ssize_t outputs) {
    PyObject *block = lk_get(lowering->context, "block");
    PyObject *node = NULL;
    if (block && lk_is_a(block, lowering->host->block)) {
        node = lk_call(block, "addNode", kind, values);
        for (Py_ssize_t made = 1; node && made < outputs; made++) {
            if (PyErr_CheckSignals() < 0 || !lk_succeeded(lk_call(node, "addOutput", NULL, NULL))) {
                Py_CLEAR(node);
            }
        }
        if (node && outputs < 1) {
            PyErr_Format(PyExc_AssertionError, "len(node_outputs)=1 != n_outputs=%zd", outputs);
            Py_CLEAR(node);
        }
    } else if (block) {
        PyObject *loose = PyObject_CallMethod(block, "create", "OOn", kind, values, outputs);
        node = loose ? lk_call(block, "insertNode", loose, NULL) : NULL;
        Py_XDECREF(loose);
    }
    Py_XDECREF(block);
    return node;
}

/* -1 with an exception set. */
static int is_list(const lk_lowering *lowering, PyObject *value) {
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyUnicode_Check(value) ||
        PyBytes_Check(value) || lk_is_a(value, lowering->host->tensor)) {
        return 0;
    }
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        return 1;
    }
    return PyObject_IsInstance(value, lowering->host->iterable);
}

static bool is_type_suffix(const char *suffix) {
    return strcmp(suffix, "ty") == 0 || (strlen(suffix) == 1 && strchr("ifstgz", suffix[0]));
}

/* axis_i=1 becomes node.i_("axis", 1), and perm_i=[1, 0] becomes node.is_("perm", [1, 0]). */
static bool set_attribute(const lk_lowering *lowering, PyObject *node, PyObject *key,
                          PyObject *value) {
    const char *text = PyUnicode_AsUTF8AndSize(key, NULL);
    if (!text) {
        return false;
    }
    if (value == Py_None || strcmp(text, "inplace") == 0 || strcmp(text, "aten") == 0) {
        return true;
    }
    const char *gap = strrchr(text, '_');
    if (!gap || gap == text || !is_type_suffix(gap + 1)) {
        PyErr_Format(PyExc_ValueError,
                     "Invalid attribute specifier '%U' names must be suffixed with type, "
                     "e.g. 'dim_i' or 'dims_i'",
                     key);
        return false;
    }
    const int many = is_list(lowering, value);
    PyObject *name = many < 0 ? NULL : PyUnicode_FromStringAndSize(text, gap - text);
    char setter[sizeof "tys_"];
    PyOS_snprintf(setter, sizeof setter, "%s%s_", gap + 1, many ? "s" : "");
    const bool ok = name && lk_succeeded(lk_call(node, setter, name, value));
    Py_XDECREF(name);
    return ok;
}

static bool set_attributes(const lk_lowering *lowering, PyObject *node, PyObject *attributes) {
    if (!attributes || PyDict_Size(attributes) == 0) {
        return true;
    }
    PyObject *items = PyDict_Items(attributes);
    bool ok = items && PyList_Sort(items) == 0;
    for (Py_ssize_t at = 0; ok && at < PyList_Size(items); at++) {
        PyObject *item = PyList_GetItem(items, at);
        ok = set_attribute(lowering, node, PyTuple_GetItem(item, 0), PyTuple_GetItem(item, 1));
    }
    Py_XDECREF(items);
    return ok;
}

static bool infer_types(const lk_lowering *lowering, PyObject *node) {
    PyObject *setting = lk_get(lowering->host->settings, "onnx_shape_inference");
    const int wanted = setting ? PyObject_IsTrue(setting) : -1;
    Py_XDECREF(setting);
    if (wanted <= 0) {
        return wanted == 0;
    }
    PyObject *infer = lk_get(lowering->host->core, "_jit_pass_onnx_node_shape_type_inference");
    PyObject *params = infer ? lk_get(lowering->context, "params_dict") : NULL;
    PyObject *opset = params ? lk_get(lowering->context, "opset") : NULL;
    const bool ok = opset && lk_succeeded(PyObject_CallFunctionObjArgs(
                                 lowering->host->call_inference, infer, node, params, opset, NULL));
    Py_XDECREF(infer);
    Py_XDECREF(params);
    Py_XDECREF(opset);
    return ok;
}

/* The exporter gives the nodes in this list their scope and source line. */
static bool announce(const lk_lowering *lowering, PyObject *node) {
    PyObject *nodes = lk_get(lowering->context, "new_nodes");
    const bool ok = lk_succeeded(lk_call(nodes, "append", node, NULL));
    Py_XDECREF(nodes);
    return ok;
}

static PyObject *outputs_of(PyObject *node, Py_ssize_t count) {
    if (count == 1) {
        return lk_call(node, "output", NULL, NULL);
    }
    PyObject *outputs = PyTuple_New(count);
    for (Py_ssize_t at = 0; outputs && at < count; at++) {
        PyObject *output = lk_call_at(node, "outputsAt", at);
        if (!output || PyTuple_SetItem(outputs, at, output) < 0) {
            Py_CLEAR(outputs);
        }
    }
    return outputs;
}

PyObject *lk_add_node(const lk_lowering *lowering, PyObject *name, PyObject *inputs,
                      Py_ssize_t outputs, PyObject *attributes) {
    if (!PyUnicode_Check(name)) {
        return PyErr_Format(PyExc_TypeError, "an operator's name must be a str, not %R", name);
    }
    PyObject *kind = with_domain(name);
    PyObject *values = kind ? as_values(lowering, kind, inputs) : NULL;
    PyObject *node = values ? create(lowering, kind, values, outputs) : NULL;
    const bool ok = node && set_attributes(lowering, node, attributes) &&
                    infer_types(lowering, node) && announce(lowering, node);
    PyObject *result = ok ? outputs_of(node, outputs) : NULL;
    Py_XDECREF(kind);
    Py_XDECREF(values);
    Py_XDECREF(node);
    return result;
}
