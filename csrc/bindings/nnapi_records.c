/* Reads the plain records of a TorchScript graph. All are immutable, so borrowing is safe. */
#include "bindings/nnapi_records.h"

#include <string.h>

#include "nnapi/sizes.h"

enum { DEEPEST_LIST = 2 };

static bool malformed(const char *what) {
    if (!PyErr_Occurred()) {
        PyErr_Format(PyExc_ValueError, "a malformed record of %s", what);
    }
    return false;
}

static bool append(lk_buffer *buffer, const void *item, size_t size) {
    lk_status status;
    return lk_buffer_append(buffer, item, size, &status) || lk_raise(&status);
}

static bool is_tensor_type(int type) {
    return type == NN_FLOAT || type == NN_INT || type == NN_QUANT8 || type == NN_QUANT16_SYMM ||
           type == NN_QUANT16_ASYMM;
}

/* Reads a constant's record: (array, type, scale, zero point, tensor), and then a memory format if
 * it is known. */
static bool read_constant(nn_graph *graph, PyObject *record, nn_value *value) {
    PyArrayObject *array;
    PyObject *tensor;
    int type;
    int zero_point;
    unsigned char format = NN_FORMAT_UNKNOWN;
    nn_constant constant = {.owner = record};
    if (!PyArg_ParseTuple(record, "O!idiO|b", &PyArray_Type, &array, &type, &constant.grid.scale,
                          &zero_point, &tensor, &format) ||
        !is_tensor_type(type) || PyArray_NDIM(array) > NN_MAX_RANK || PyArray_NDIM(array) < 1 ||
        !PyArray_ISNUMBER(array) ||
        (size_t)PyArray_ITEMSIZE(array) != nn_item_size((nn_type)type)) {
        return malformed("a constant");
    }
    constant.data = PyArray_DATA(array);
    constant.type = (nn_type)type;
    constant.is_signed = PyArray_TYPE(array) == NPY_INT8;
    constant.grid.zero_point = zero_point;
    constant.rank = PyArray_NDIM(array);
    for (int axis = 0; axis < constant.rank; axis++) {
        constant.shape[axis] = PyArray_DIM(array, axis);
        constant.strides[axis] = PyArray_STRIDE(array, axis);
    }
    *value = (nn_value){
        .kind = NN_IS_CONSTANT, .format = format, .index = NN_COUNT(nn_constant, graph->constants)};
    return append(&graph->constants, &constant, sizeof constant);
}

static bool read_value(nn_graph *graph, PyObject *object, nn_value *value, int depth);

static bool read_list(nn_graph *graph, PyObject *record, nn_value *value, int depth) {
    const size_t first = NN_COUNT(nn_value, graph->items);
    const size_t count = (size_t)PyTuple_Size(record);
    *value = (nn_value){.kind = NN_IS_LIST, .is_stored = true, .list = {first, count}};
    /* Reserves a place for each item first. They must be adjacent, and reading an inner list
     * appends its own items. */
    for (size_t index = 0; index < count; index++) {
        if (!append(&graph->items, value, sizeof *value)) {
            return false;
        }
    }
    for (size_t index = 0; index < count; index++) {
        nn_value item;
        if (!read_value(graph, PyTuple_GetItem(record, (Py_ssize_t)index), &item, depth + 1)) {
            return false;
        }
        NN_ITEMS(nn_value, graph->items)[first + index] = item;
    }
    return true;
}

static bool read_number(PyObject *object, nn_value *value) {
    if (PyLong_Check(object)) {
        value->kind = PyBool_Check(object) ? NN_IS_BOOL : NN_IS_INT;
        value->size = nn_fixed(PyLong_AsLongLong(object));
    } else if (PyFloat_Check(object)) {
        value->kind = NN_IS_FLOAT;
        value->real = PyFloat_AsDouble(object);
    } else {
        return malformed("a value");
    }
    return !PyErr_Occurred();
}

static bool read_value(nn_graph *graph, PyObject *object, nn_value *value, int depth) {
    *value = (nn_value){.kind = object == Py_None ? NN_IS_NONE : NN_IS_OPAQUE};
    if (object == Py_None || object == Py_Ellipsis) {
        return true;
    }
    if (PyUnicode_Check(object) || PyBytes_Check(object)) {
        const bool is_text = PyUnicode_Check(object);
        value->kind = is_text ? NN_IS_TEXT : NN_IS_UNSUPPORTED;
        Py_ssize_t size = 0;
        value->text = is_text ? PyUnicode_AsUTF8AndSize(object, &size) : PyBytes_AsString(object);
        /* A string with a NUL in it would compare equal to the part before the NUL. */
        if (value->text && memchr(value->text, 0, (size_t)size)) {
            *value =
                (nn_value){.kind = NN_IS_UNSUPPORTED, .text = "a string holds a null character"};
        }
        return value->text != NULL;
    }
    if (!PyTuple_Check(object)) {
        return read_number(object, value);
    }
    PyObject *head = PyTuple_Size(object) > 0 ? PyTuple_GetItem(object, 0) : Py_None;
    if (PyArray_Check(head)) {
        return read_constant(graph, object, value);
    }
    if (head == Py_Ellipsis && PyTuple_Size(object) == 3) {
        PyObject *number;
        value->is_boxed = value->is_stored = true;
        return PyArg_ParseTuple(object, "OOb", &head, &number, &value->bits) &&
               read_number(number, value);
    }
    return depth < DEEPEST_LIST ? read_list(graph, object, value, depth) : malformed("a list");
}

/* Reads an input's record: (shape, type, scale, zero point, channels last). */
static bool read_input(nn_graph *graph, PyObject *record) {
    PyObject *shape;
    int type;
    int zero_point;
    int nhwc;
    nn_tensor input = {0};
    if (!PyTuple_Check(record) ||
        !PyArg_ParseTuple(record, "O!idip", &PyTuple_Type, &shape, &type, &input.grid.scale,
                          &zero_point, &nhwc) ||
        !is_tensor_type(type) || PyTuple_Size(shape) > NN_MAX_RANK) {
        return malformed("an input");
    }
    input.type = (nn_type)type;
    input.grid.zero_point = zero_point;
    input.nhwc = nhwc;
    input.rank = (int)PyTuple_Size(shape);
    for (int axis = 0; axis < input.rank && !PyErr_Occurred(); axis++) {
        input.shape[axis] = nn_fixed(PyLong_AsLongLong(PyTuple_GetItem(shape, axis)));
    }
    return !PyErr_Occurred() && append(&graph->inputs, &input, sizeof input);
}

static bool read_wires(nn_graph *graph, PyObject *slots, size_t *first, size_t *count) {
    if (!PyTuple_Check(slots)) {
        return false;
    }
    *first = NN_COUNT(size_t, graph->wires);
    *count = (size_t)PyTuple_Size(slots);
    for (size_t index = 0; index < *count; index++) {
        const size_t slot = PyLong_AsSize_t(PyTuple_GetItem(slots, (Py_ssize_t)index));
        if (slot >= NN_COUNT(nn_value, graph->slots) ||
            !append(&graph->wires, &slot, sizeof slot)) {
            return false;
        }
    }
    return true;
}

/* Reads a node's record: (kind, input slots, output slots). */
static bool read_node(nn_graph *graph, PyObject *record) {
    nn_record node = {0};
    if (PyTuple_Check(record) && PyTuple_Size(record) == 3) {
        node.kind = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(record, 0), NULL);
    }
    if (!node.kind ||
        !read_wires(graph, PyTuple_GetItem(record, 1), &node.first_input, &node.input_count) ||
        !read_wires(graph, PyTuple_GetItem(record, 2), &node.first_output, &node.output_count)) {
        return malformed("a node");
    }
    return append(&graph->nodes, &node, sizeof node);
}

bool lk_read_nnapi_graph(nn_graph *graph, PyObject *values, PyObject *inputs, PyObject *nodes,
                         Py_ssize_t result) {
    const Py_ssize_t slots = PyTuple_Size(values);
    if (result < 0 || result >= slots || PyTuple_Size(inputs) > slots) {
        return malformed("a graph");
    }
    graph->result = (size_t)result;
    bool is_read = true;
    for (Py_ssize_t index = 0; is_read && index < PyTuple_Size(inputs); index++) {
        is_read = read_input(graph, PyTuple_GetItem(inputs, index));
    }
    for (Py_ssize_t index = 0; is_read && index < slots; index++) {
        nn_value value;
        is_read = read_value(graph, PyTuple_GetItem(values, index), &value, 0) &&
                  append(&graph->slots, &value, sizeof value);
    }
    for (Py_ssize_t index = 0; is_read && index < PyTuple_Size(nodes); index++) {
        is_read = read_node(graph, PyTuple_GetItem(nodes, index));
    }
    return is_read;
}
