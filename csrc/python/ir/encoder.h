/* Writes onnx_ir's objects in protobuf's wire format, straight from their slots.
 *
 * Only plain objects are written: dense tensor types, and attributes of numbers, text or a small
 * array. For anything else a function returns false with no exception set, and the caller leaves
 * that object to onnx_ir. A null object gives false or null, so that calls can be chained. */
#ifndef LK_PYTHON_IR_ENCODER_H
#define LK_PYTHON_IR_ENCODER_H

#include "python/objects.h"

#include <stdint.h>

#include "core/buffer.h"

typedef struct {
    PyObject *Node, *Value, *Attr, *Shape, *SymbolicDim, *TensorType, *Tensor, *ndarray;
    PyObject *annotation_key; /* of `meta`, for a value's quantization annotation */
    /* Names of slots. */
    PyObject *attributes, *const_value, *data, *denotation, *denotations, *devices, *dims,
        *doc_string, *domain, *dtype, *inputs, *is_graph_input, *is_graph_output, *metadata,
        *metadata_props, *name, *op_type, *outputs, *overload, *raw, *ref_attr_name, *shape, *type,
        *value;
} lk_ir_host;

/* Starts with only its host. */
typedef struct {
    const lk_ir_host *host;
    lk_buffer out;
    lk_buffer held; /* the references that lk_ir_slot has lent */
} lk_ir_encoder;

/* Takes a new reference, and lends it until lk_ir_release or lk_ir_finish. */
PyObject *lk_ir_hold(lk_ir_encoder *encoder, PyObject *object);

/* Lends an attribute of the owner, which is named by a member of the host. */
#define LK_IR_SLOT(encoder, owner, member) lk_ir_slot(encoder, owner, (encoder)->host->member)
PyObject *lk_ir_slot(lk_ir_encoder *encoder, PyObject *owner, PyObject *name);

/* The slot's object if it is a tuple. */
PyObject *lk_ir_tuple(lk_ir_encoder *encoder, PyObject *owner, PyObject *name);

void lk_ir_release(lk_ir_encoder *encoder);

/* Frees the encoder. Gives its bytes if `is_done`, and otherwise None, or null after an error. */
PyObject *lk_ir_finish(lk_ir_encoder *encoder, bool is_done);

bool lk_ir_put_number(lk_ir_encoder *encoder, uint32_t field, int64_t number);
bool lk_ir_put_text(lk_ir_encoder *encoder, uint32_t field, PyObject *text);

/* Writes nothing for None or an empty string. */
bool lk_ir_put_any_text(lk_ir_encoder *encoder, uint32_t field, PyObject *text);

/* A message lies between these two. Its length always takes four bytes, which parsers accept. */
bool lk_ir_open(lk_ir_encoder *encoder, uint32_t field, size_t *start);
bool lk_ir_close(lk_ir_encoder *encoder, size_t start);

/* A TensorShapeProto. */
bool lk_ir_put_shape(lk_ir_encoder *encoder, uint32_t field, PyObject *shape);

/* A value's type and shape, as a TypeProto's content. Either may be None. */
bool lk_ir_put_type(lk_ir_encoder *encoder, PyObject *type, PyObject *shape);

/* A TensorProto's dimensions and element type. `count` gets the number of elements. */
bool lk_ir_put_tensor_head(lk_ir_encoder *encoder, PyObject *tensor, double *count);

/* A TensorProto's raw data, if the tensor is a small and contiguous NumPy array. */
bool lk_ir_put_tensor_data(lk_ir_encoder *encoder, PyObject *tensor);

/* A whole TensorProto, with the values of a small and contiguous array. A key has no name. */
bool lk_ir_put_tensor(lk_ir_encoder *encoder, uint32_t field, PyObject *tensor, PyObject *array,
                      bool is_key);

/* A NodeProto's operator and attributes. A key has no tensor's name, and each bit of a float. */
bool lk_ir_put_operator(lk_ir_encoder *encoder, PyObject *node, bool is_key);

/* keys.c */
bool lk_ir_put_value_key(lk_ir_encoder *encoder, PyObject *value);
bool lk_ir_put_node_key(lk_ir_encoder *encoder, PyObject *node, PyObject *symbols, size_t most);

/* messages.c: a ValueInfoProto's content, and as fields of a GraphProto, a node with its outputs
 * and an initializer with the values of this array. */
bool lk_ir_put_value_info(lk_ir_encoder *encoder, PyObject *value);
bool lk_ir_put_graph_node(lk_ir_encoder *encoder, PyObject *node);
bool lk_ir_put_initializer(lk_ir_encoder *encoder, PyObject *value, PyObject *array, bool is_input);

#endif
