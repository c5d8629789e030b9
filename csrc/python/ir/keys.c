/* Keys of values and nodes: all that the hosts' code can learn about one, apart from its names and
 * its place in the graph. */
#include "python/ir/encoder.h"

/* Telling whether two operands are the same is quadratic in their number. */
enum { MOST_OPERANDS = 64 };

/* The fields of a node's key, after those of a NodeProto. */
enum { INPUT = 10, OUTPUT, ABSENT, SAME_AS };
/* The fields of an input's key, after that of a TypeProto. */
enum { IS_GRAPH_INPUT = 2, CONSTANT, SYMBOL };

static bool put_type_of(lk_ir_encoder *encoder, PyObject *value) {
    return lk_is_a(value, encoder->host->Value) &&
           lk_ir_put_type(encoder, LK_IR_SLOT(encoder, value, type),
                          LK_IR_SLOT(encoder, value, shape));
}

bool lk_ir_put_value_key(lk_ir_encoder *encoder, PyObject *value) {
    return put_type_of(encoder, value) && LK_IR_SLOT(encoder, value, const_value) == Py_None;
}

static bool put_constant(lk_ir_encoder *encoder, PyObject *tensor, size_t most) {
    size_t start = 0;
    double count = 0;
    return tensor == Py_None || (lk_ir_open(encoder, CONSTANT, &start) &&
                                 lk_ir_put_tensor_head(encoder, tensor, &count) &&
                                 (count > (double)most || lk_ir_put_tensor_data(encoder, tensor)) &&
                                 lk_ir_close(encoder, start));
}

static PyObject *symbol_of(lk_ir_encoder *encoder, PyObject *value, PyObject *symbols) {
    PyObject *symbol = PyDict_GetItemWithError(symbols, value);
    return symbol ? lk_ir_hold(encoder, Py_NewRef(symbol)) : PyErr_Occurred() ? NULL : Py_None;
}

static bool put_input(lk_ir_encoder *encoder, PyObject *value, PyObject *symbols, size_t most) {
    size_t start = 0;
    PyObject *symbol = symbol_of(encoder, value, symbols);
    return symbol && lk_ir_open(encoder, INPUT, &start) &&
           (symbol == Py_None || lk_ir_put_shape(encoder, SYMBOL, symbol)) &&
           put_type_of(encoder, value) &&
           (LK_IR_SLOT(encoder, value, is_graph_input) == Py_False ||
            lk_ir_put_number(encoder, IS_GRAPH_INPUT, 1)) &&
           put_constant(encoder, LK_IR_SLOT(encoder, value, const_value), most) &&
           lk_ir_close(encoder, start);
}

static bool put_output(lk_ir_encoder *encoder, PyObject *value, PyObject *symbols) {
    size_t start = 0;
    return symbol_of(encoder, value, symbols) == Py_None && lk_ir_open(encoder, OUTPUT, &start) &&
           put_type_of(encoder, value) && lk_ir_close(encoder, start);
}

bool lk_ir_put_node_key(lk_ir_encoder *encoder, PyObject *node, PyObject *symbols, size_t most) {
    if (!lk_ir_put_operator(encoder, node, true)) {
        return false;
    }
    PyObject *inputs = lk_ir_tuple(encoder, node, encoder->host->inputs);
    PyObject *outputs = lk_ir_tuple(encoder, node, encoder->host->outputs);
    if (!inputs || !outputs || PyTuple_Size(inputs) + PyTuple_Size(outputs) > MOST_OPERANDS) {
        return false;
    }
    const Py_ssize_t input_count = PyTuple_Size(inputs);
    PyObject *values[MOST_OPERANDS], *names[MOST_OPERANDS];
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < input_count + PyTuple_Size(outputs); i++) {
        const bool is_input = i < input_count;
        PyObject *value = values[i] =
            is_input ? PyTuple_GetItem(inputs, i) : PyTuple_GetItem(outputs, i - input_count);
        names[i] = NULL;
        if (value == Py_None) {
            ok = is_input && lk_ir_put_number(encoder, ABSENT, 0);
            continue;
        }
        /* Shape inference finds values by name, so different values must have different names. */
        PyObject *name = names[i] = LK_IR_SLOT(encoder, value, name);
        if (!name || !PyUnicode_CheckExact(name) || PyUnicode_GetLength(name) == 0) {
            return false;
        }
        Py_ssize_t first = 0;
        while (first < i && (!names[first] || PyUnicode_Compare(names[first], name) != 0)) {
            first++;
        }
        if (first < i) {
            ok = is_input && values[first] == value && lk_ir_put_number(encoder, SAME_AS, first);
        } else {
            ok = is_input ? put_input(encoder, value, symbols, most)
                          : put_output(encoder, value, symbols);
        }
    }
    return ok;
}
