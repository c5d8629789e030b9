/* A row of the operator table, and how its function reads the arguments of a node.
 *
 * A function checks its plain arguments before it reads a tensor. Then its refusals are reported
 * even if the tensor comes from a node that was itself refused. */
#ifndef LK_NNAPI_NODE_H
#define LK_NNAPI_NODE_H

#include "nnapi/graph.h"
#include "nnapi/sizes.h"

/* A dtype argument is a number of c10::ScalarType. */
enum {
    TORCH_INT16 = 2,
    TORCH_INT32 = 3,
    TORCH_INT64 = 4,
    TORCH_FLOAT32 = 6,
    TORCH_FLOAT64 = 7,
    TORCH_QUINT8 = 13
};

typedef struct nn_node nn_node;

enum {
    NN_VIEW = 1,     /* the result may share the memory of the first argument */
    NN_IN_PLACE = 2, /* the name with "_" after it writes the result to the first argument */
    NN_SPREAD = 4,   /* the result is a list, with an item for each output */
    NN_IN_PLACE_IF_ASKED = 8, /* the second argument is `inplace` */
    NN_TAKES_FORMAT = 16,     /* the second argument is a memory format */
    NN_KEEPS_FORMAT = 32,     /* the result has the memory format that its images have */
    NN_CASTS = 64, /* no view if the type changes, or if `copy`, the last bool, is true */
};

typedef struct {
    const char *name;
    size_t fewest_args;
    size_t most_args;
    nn_tensor (*lower)(const nn_node *node);
    /* For a result that is no tensor. Beside `lower`, it serves nodes that have only numbers. */
    nn_value (*evaluate)(const nn_node *node);
    int code; /* most often the opcode, for a function that serves several rows */
    nn_fuse fuse;
    unsigned flags;
} nn_operator;

struct nn_node {
    nn_graph *graph;
    nn_model *model;
    const nn_operator *op;
    const size_t *wires;
    size_t count;
};

/* One table for each family. Each ends with a null name. */
extern const nn_operator nn_activation_operators[];
extern const nn_operator nn_arithmetic_operators[];
extern const nn_operator nn_conv_operators[];
extern const nn_operator nn_convert_operators[];
extern const nn_operator nn_linear_operators[];
extern const nn_operator nn_pool_operators[];
extern const nn_operator nn_resize_operators[];
extern const nn_operator nn_shape_operators[];
extern const nn_operator nn_slice_operators[];
extern const nn_operator nn_value_operators[];

/* These give an argument or an item, or None for an index past the last. */
nn_value nn_arg(const nn_node *node, size_t index);
nn_value nn_item(const nn_node *node, nn_value list, size_t index);

static inline bool nn_is_none(const nn_node *node, size_t index) {
    return nn_arg(node, index).kind == NN_IS_NONE;
}

/* Whether the value is a tensor: one that the model computes, or a constant. */
static inline bool nn_is_tensor(nn_value value) {
    return value.kind == NN_IS_TENSOR || value.kind == NN_IS_CONSTANT;
}

static inline bool nn_is_number(nn_value value) {
    return value.kind == NN_IS_BOOL || value.kind == NN_IS_INT || value.kind == NN_IS_FLOAT;
}

/* Fails unless the value is of this kind. */
bool nn_expect(const nn_node *node, nn_value value, nn_kind kind);

nn_size nn_as_size(const nn_node *node, nn_value value);
int64_t nn_as_int(const nn_node *node, nn_value value);
double nn_as_real(const nn_node *node, nn_value value);
size_t nn_as_length(const nn_node *node, nn_value list);
nn_constant nn_as_constant(const nn_node *node, nn_value value);

/* A number or a constant becomes an operand, laid out to broadcast against an `nhwc` tensor. */
nn_tensor nn_as_tensor(const nn_node *node, nn_value value, bool nhwc);

/* Fails for a float tensor of rank 0 that is not float32, where the result would take its dtype. */
void nn_require_float32(const nn_node *node, nn_value value);

/* Reads an axis, which must be below `rank`, and counts it from the front. */
int nn_as_axis(const nn_node *node, nn_value value, int rank);

int64_t nn_int_arg(const nn_node *node, size_t index);
double nn_real_arg(const nn_node *node, size_t index);
nn_tensor nn_tensor_arg(const nn_node *node, size_t index);
bool nn_text_arg_is(const nn_node *node, size_t index, const char *text);

/* Gives an argument's type and shape, without making an operand. That also works for a tensor that
 * has been written to, and for a constant. */
nn_tensor nn_described(const nn_node *node, size_t index);

/* Reads a tensor argument, which must have rank 4. */
nn_tensor nn_image_arg(const nn_node *node, size_t index);

/* Reads a scale, and the zero point that follows it. */
nn_grid nn_grid_arg(const nn_node *node, size_t index);

/* The entry for the height (0) or width (1), in a list where one entry can stand for both. */
nn_value nn_pair_item(const nn_node *node, nn_value list, size_t axis);

/* The same as an integer, which must lie between `least` and the top of int32. */
int64_t nn_pair_int(const nn_node *node, nn_value list, size_t axis, int64_t least);

/* Reads a list of sizes, one for each axis of a tensor. Returns how many there are. */
int nn_shape_arg(const nn_node *node, size_t index, nn_size *shape);

static inline nn_value nn_size_value(nn_size size) {
    return (nn_value){.kind = NN_IS_INT, .size = size};
}

/* A float32 or float64 tensor of rank 0. */
static inline nn_value nn_boxed_real(double number, uint8_t bits) {
    return (nn_value){.kind = NN_IS_FLOAT,
                      .is_boxed = true,
                      .bits = bits,
                      .real = bits == 64 ? number : (float)number};
}

/* A new tensor of the program, which may share the memory of `viewed` if that is a tensor. */
nn_value nn_tensor_value(nn_graph *graph, nn_tensor operand, nn_value viewed);

/* Starts a new list. It must be complete before the next one is started. */
nn_value nn_new_list(const nn_node *node);
void nn_extend(const nn_node *node, nn_value *list, nn_value item);

/* Puts a new list in place of `list`, wherever that is held, and returns it. */
nn_value nn_change_list(const nn_node *node, nn_value list, nn_value changed);

/* The arithmetic of a node whose operands are numbers or lists, for the table's `evaluate`. */
nn_value nn_fold(const nn_node *node);

/* The first argument between two bounds, each a tensor, a number or None. */
nn_tensor nn_clamp_to_tensors(const nn_node *node, nn_value low, nn_value high);

/* Codes for arithmetic that has no opcode of its own. */
enum { NN_FLOOR_DIV = -1, NN_REVERSED_SUB = -2, NN_REMAINDER = -3, NN_POWER = -4 };

#endif
