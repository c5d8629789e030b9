#include "python/ir/encoder.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "onnx/wire.h"

enum { LENGTH_BYTES = 4, MOST_TENSOR_BYTES = 1 << 16 };

/* Field numbers and enumerations of onnx.proto. */
enum { TYPE_TENSOR = 1, ELEMENT_TYPE = 1, TYPE_SHAPE = 2, DIM = 1, DIM_VALUE = 1, DIM_PARAM = 2 };
enum { TENSOR_DIMS = 1, TENSOR_DATA_TYPE = 2, TENSOR_NAME = 8, TENSOR_RAW_DATA = 9 };
enum { NODE_OP_TYPE = 4, NODE_ATTRIBUTE = 5, NODE_DOMAIN = 7, NODE_OVERLOAD = 8 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_DOC_STRING = 13, ATTRIBUTE_TYPE = 20 };
enum { FLOAT = 1, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS };
enum { STRING_ELEMENTS = 8, LAST_WHOLE_BYTE_ELEMENTS = 20 };

static bool append(lk_buffer *buffer, const void *data, size_t size) {
    lk_status status;
    if (!lk_buffer_append(buffer, data, size, &status)) {
        PyErr_NoMemory();
        return false;
    }
    return true;
}

/* An object that cannot be read is not plain. onnx_ir will meet the same error, and report it. */
static bool declined(void) {
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception) &&
        !PyErr_ExceptionMatches(PyExc_MemoryError)) {
        PyErr_Clear();
    }
    return false;
}

PyObject *lk_ir_hold(lk_ir_encoder *encoder, PyObject *object) {
    if (!object) {
        declined();
    } else if (!append(&encoder->held, (const void *)&object, sizeof(PyObject *))) {
        Py_CLEAR(object);
    }
    return object;
}

PyObject *lk_ir_slot(lk_ir_encoder *encoder, PyObject *owner, PyObject *name) {
    return owner && !PyErr_Occurred() ? lk_ir_hold(encoder, PyObject_GetAttr(owner, name)) : NULL;
}

PyObject *lk_ir_tuple(lk_ir_encoder *encoder, PyObject *owner, PyObject *name) {
    PyObject *found = lk_ir_slot(encoder, owner, name);
    if (found && PyList_CheckExact(found)) { /* a copy cannot change while it is read */
        return lk_ir_hold(encoder, PyList_AsTuple(found));
    }
    return found && PyTuple_CheckExact(found) ? found : NULL;
}

void lk_ir_release(lk_ir_encoder *encoder) {
    for (size_t at = 0; at < encoder->held.size; at += sizeof(PyObject *)) {
        PyObject *object;
        memcpy((void *)&object, encoder->held.data + at, sizeof(PyObject *));
        Py_DECREF(object);
    }
    encoder->held.size = 0;
}

PyObject *lk_ir_finish(lk_ir_encoder *encoder, bool is_done) {
    PyObject *result = NULL;
    if (!PyErr_Occurred()) {
        result = is_done
                     ? PyBytes_FromStringAndSize(encoder->out.data, (Py_ssize_t)encoder->out.size)
                     : Py_NewRef(Py_None);
    }
    lk_ir_release(encoder);
    free(encoder->held.data);
    free(encoder->out.data);
    return result;
}

static bool put_field(lk_ir_encoder *encoder, uint32_t field, uint32_t type, uint64_t value) {
    lk_status status;
    if (!lk_wire_put_field(&encoder->out, field, type, value, &status)) {
        PyErr_NoMemory();
        return false;
    }
    return true;
}

bool lk_ir_put_number(lk_ir_encoder *encoder, uint32_t field, int64_t number) {
    return put_field(encoder, field, LK_WIRE_VARINT, (uint64_t)number);
}

static bool put_bytes(lk_ir_encoder *encoder, uint32_t field, const void *data, size_t size) {
    return put_field(encoder, field, LK_WIRE_BYTES, size) &&
           (size == 0 || append(&encoder->out, data, size));
}

static bool read_integer(PyObject *object, int64_t *number) {
    int overflows = 0;
    if (!object || !PyLong_Check(object) || PyBool_Check(object)) {
        return false;
    }
    *number = PyLong_AsLongLongAndOverflow(object, &overflows);
    return !overflows;
}

static bool put_integer(lk_ir_encoder *encoder, uint32_t field, PyObject *object) {
    int64_t number;
    return read_integer(object, &number) && lk_ir_put_number(encoder, field, number);
}

static bool put_float(lk_ir_encoder *encoder, uint32_t field, PyObject *object, bool is_key) {
    if (!PyFloat_CheckExact(object)) {
        return false;
    }
    const double wide = PyFloat_AsDouble(object);
    if (is_key) {
        return put_bytes(encoder, field, &wide, sizeof wide);
    }
    if (isnan(wide) || fabs(wide) > FLT_MAX) {
        return false;
    }
    const float narrow = (float)wide;
    const uint8_t tag = (uint8_t)(field << 3 | LK_WIRE_FIXED32);
    return append(&encoder->out, &tag, 1) && append(&encoder->out, &narrow, sizeof narrow);
}

bool lk_ir_put_text(lk_ir_encoder *encoder, uint32_t field, PyObject *text) {
    Py_ssize_t size = 0;
    const char *data =
        text && PyUnicode_CheckExact(text) ? PyUnicode_AsUTF8AndSize(text, &size) : NULL;
    return data ? put_bytes(encoder, field, data, (size_t)size) : declined();
}

bool lk_ir_put_any_text(lk_ir_encoder *encoder, uint32_t field, PyObject *text) {
    return text == Py_None || (text && PyUnicode_CheckExact(text) && !PyUnicode_GetLength(text)) ||
           lk_ir_put_text(encoder, field, text);
}

bool lk_ir_open(lk_ir_encoder *encoder, uint32_t field, size_t *start) {
    const uint8_t header[1 + LENGTH_BYTES] = {(uint8_t)(field << 3 | LK_WIRE_BYTES)};
    *start = encoder->out.size + sizeof header;
    return append(&encoder->out, header, sizeof header); /* no field here is above 15 */
}

bool lk_ir_close(lk_ir_encoder *encoder, size_t start) {
    size_t size = encoder->out.size - start;
    for (size_t left = LENGTH_BYTES; left > 0; left--, size >>= 7) {
        encoder->out.data[start - left] = (char)((size & 0x7F) | (left > 1 ? 0x80 : 0));
    }
    return size == 0;
}

static PyObject *dims_of(lk_ir_encoder *encoder, PyObject *shape) {
    const lk_ir_host *host = encoder->host;
    if (!shape || !lk_is_exactly(shape, host->Shape)) {
        return NULL;
    }
    PyObject *denotations = LK_IR_SLOT(encoder, shape, denotations);
    if (!denotations || !PyList_CheckExact(denotations)) {
        return NULL;
    }
    for (Py_ssize_t i = 0; i < PyList_Size(denotations); i++) {
        if (PyList_GetItem(denotations, i) != Py_None) {
            return NULL;
        }
    }
    return lk_ir_tuple(encoder, shape, host->dims);
}

static bool put_dim(lk_ir_encoder *encoder, PyObject *dim) {
    if (!lk_is_exactly(dim, encoder->host->SymbolicDim)) {
        return put_integer(encoder, DIM_VALUE, dim);
    }
    PyObject *name = LK_IR_SLOT(encoder, dim, value);
    return name == Py_None || lk_ir_put_text(encoder, DIM_PARAM, name);
}

bool lk_ir_put_shape(lk_ir_encoder *encoder, uint32_t field, PyObject *shape) {
    PyObject *dims = dims_of(encoder, shape);
    size_t start = 0, inner = 0;
    bool ok = dims && lk_ir_open(encoder, field, &start);
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(dims); i++) {
        ok = lk_ir_open(encoder, DIM, &inner) && put_dim(encoder, PyTuple_GetItem(dims, i)) &&
             lk_ir_close(encoder, inner);
    }
    return ok && lk_ir_close(encoder, start);
}

bool lk_ir_put_type(lk_ir_encoder *encoder, PyObject *type, PyObject *shape) {
    size_t start = 0;
    return type && lk_ir_open(encoder, TYPE_TENSOR, &start) &&
           (type == Py_None ||
            (lk_is_exactly(type, encoder->host->TensorType) &&
             LK_IR_SLOT(encoder, type, denotation) == Py_None &&
             put_integer(encoder, ELEMENT_TYPE, LK_IR_SLOT(encoder, type, dtype)))) &&
           (shape == Py_None || lk_ir_put_shape(encoder, TYPE_SHAPE, shape)) &&
           lk_ir_close(encoder, start);
}

bool lk_ir_put_tensor_head(lk_ir_encoder *encoder, PyObject *tensor, double *count) {
    const bool is_plain = tensor && lk_is_a(tensor, encoder->host->Tensor);
    PyObject *dims = is_plain ? dims_of(encoder, LK_IR_SLOT(encoder, tensor, shape)) : NULL;
    bool ok = dims != NULL;
    *count = 1;
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(dims); i++) {
        int64_t size = 0;
        ok = read_integer(PyTuple_GetItem(dims, i), &size) &&
             lk_ir_put_number(encoder, TENSOR_DIMS, size);
        *count *= (double)size;
    }
    return ok && put_integer(encoder, TENSOR_DATA_TYPE, LK_IR_SLOT(encoder, tensor, dtype));
}

static bool has_dims(const Py_buffer *view, PyObject *dims) {
    bool ok = dims && PyTuple_Size(dims) == view->ndim;
    for (int i = 0; ok && i < view->ndim; i++) {
        int64_t size = 0;
        ok = read_integer(PyTuple_GetItem(dims, i), &size) && size == view->shape[i];
    }
    return ok;
}

static PyObject *own_array(lk_ir_encoder *encoder, PyObject *tensor) {
    return lk_is_exactly(tensor, encoder->host->Tensor) ? LK_IR_SLOT(encoder, tensor, raw) : NULL;
}

static bool put_array(lk_ir_encoder *encoder, PyObject *tensor, PyObject *raw) {
    int64_t type = 0;
    if (!raw || !lk_is_exactly(raw, encoder->host->ndarray) ||
        !read_integer(LK_IR_SLOT(encoder, tensor, dtype), &type) || type < 1 ||
        type == STRING_ELEMENTS || type > LAST_WHOLE_BYTE_ELEMENTS) {
        return false;
    }
    Py_buffer view;
    if (PyObject_GetBuffer(raw, &view, PyBUF_ND) != 0) {
        return declined();
    }
    const bool ok = view.len <= MOST_TENSOR_BYTES &&
                    has_dims(&view, dims_of(encoder, LK_IR_SLOT(encoder, tensor, shape))) &&
                    put_bytes(encoder, TENSOR_RAW_DATA, view.buf, (size_t)view.len);
    PyBuffer_Release(&view);
    return ok;
}

bool lk_ir_put_tensor_data(lk_ir_encoder *encoder, PyObject *tensor) {
    return put_array(encoder, tensor, own_array(encoder, tensor));
}

static bool is_empty(PyObject *object) {
    return object == Py_None || (object && PyDict_CheckExact(object) && !PyDict_Size(object));
}

bool lk_ir_put_tensor(lk_ir_encoder *encoder, uint32_t field, PyObject *tensor, PyObject *array,
                      bool is_key) {
    size_t start = 0;
    double count;
    return lk_ir_open(encoder, field, &start) && lk_ir_put_tensor_head(encoder, tensor, &count) &&
           put_array(encoder, tensor, array) &&
           is_empty(lk_ir_hold(encoder, lk_get(tensor, "_doc_string"))) &&
           is_empty(LK_IR_SLOT(encoder, tensor, metadata_props)) &&
           (is_key ||
            lk_ir_put_any_text(encoder, TENSOR_NAME, LK_IR_SLOT(encoder, tensor, name))) &&
           lk_ir_close(encoder, start);
}

/* One value of an attribute. Its field is the one after its type's number. */
static bool put_item(lk_ir_encoder *encoder, int64_t type, PyObject *item, bool is_key) {
    const uint32_t field = (uint32_t)type + 1;
    switch (type) {
    case FLOAT:
    case FLOATS:
        return put_float(encoder, field, item, is_key);
    case INT:
    case INTS:
        return put_integer(encoder, field, item);
    case STRING:
    case STRINGS:
        return lk_ir_put_text(encoder, field, item);
    case TENSOR:
        return lk_ir_put_tensor(encoder, field, item, own_array(encoder, item), is_key);
    default:
        return false;
    }
}

static bool put_attribute(lk_ir_encoder *encoder, PyObject *name, PyObject *attribute,
                          bool is_key) {
    const bool is_plain = lk_is_exactly(attribute, encoder->host->Attr);
    PyObject *value = is_plain ? LK_IR_SLOT(encoder, attribute, value) : NULL;
    int64_t type = 0;
    size_t start = 0;
    bool ok = value && LK_IR_SLOT(encoder, attribute, ref_attr_name) == Py_None &&
              read_integer(LK_IR_SLOT(encoder, attribute, type), &type) &&
              (!is_key || lk_ir_put_text(encoder, ATTRIBUTE_NAME, name)) &&
              lk_ir_open(encoder, NODE_ATTRIBUTE, &start) &&
              lk_ir_put_text(encoder, ATTRIBUTE_NAME, LK_IR_SLOT(encoder, attribute, name)) &&
              lk_ir_put_any_text(encoder, ATTRIBUTE_DOC_STRING,
                                 LK_IR_SLOT(encoder, attribute, doc_string)) &&
              lk_ir_put_number(encoder, ATTRIBUTE_TYPE, type);
    if (ok && type >= FLOATS && type <= STRINGS) {
        ok = PyTuple_CheckExact(value);
        for (Py_ssize_t i = 0; ok && i < PyTuple_Size(value); i++) {
            ok = put_item(encoder, type, PyTuple_GetItem(value, i), is_key);
        }
    } else {
        ok = ok && put_item(encoder, type, value, is_key);
    }
    return ok && lk_ir_close(encoder, start);
}

bool lk_ir_put_operator(lk_ir_encoder *encoder, PyObject *node, bool is_key) {
    if (!lk_is_exactly(node, encoder->host->Node)) {
        return false;
    }
    PyObject *devices = lk_ir_tuple(encoder, node, encoder->host->devices);
    PyObject *attributes = LK_IR_SLOT(encoder, LK_IR_SLOT(encoder, node, attributes), data);
    bool ok = devices && PyTuple_Size(devices) == 0 && attributes &&
              PyDict_CheckExact(attributes) &&
              lk_ir_put_text(encoder, NODE_OP_TYPE, LK_IR_SLOT(encoder, node, op_type)) &&
              lk_ir_put_any_text(encoder, NODE_DOMAIN, LK_IR_SLOT(encoder, node, domain)) &&
              lk_ir_put_any_text(encoder, NODE_OVERLOAD, LK_IR_SLOT(encoder, node, overload));
    PyObject *name, *attribute;
    for (Py_ssize_t at = 0; ok && PyDict_Next(attributes, &at, &name, &attribute);) {
        ok = lk_ir_hold(encoder, Py_NewRef(name)) && lk_ir_hold(encoder, Py_NewRef(attribute)) &&
             put_attribute(encoder, name, attribute, is_key);
    }
    return ok;
}
