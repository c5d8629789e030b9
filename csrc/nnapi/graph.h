/* A TorchScript graph as plain records, and its lowering to an NNAPI model. */
#ifndef LK_NNAPI_GRAPH_H
#define LK_NNAPI_GRAPH_H

#include "nnapi/weights.h"

typedef enum {
    NN_IS_OPAQUE,      /* not computed yet, or of no use to us, like a device */
    NN_IS_LOST,        /* the result of a node that was refused */
    NN_IS_UNSUPPORTED, /* a constant that NNAPI cannot hold; `text` says why */
    NN_IS_NONE,
    NN_IS_BOOL,
    NN_IS_INT,
    NN_IS_FLOAT,
    NN_IS_TEXT,
    NN_IS_LIST,
    NN_IS_CONSTANT,
    NN_IS_TENSOR,
} nn_kind;

/* How eager PyTorch lays out an image. That is independent of an operand's `nhwc`. A size of 1 can
 * have any stride, and operators read a format from those too: NN_EXACT says that they agree. */
enum { NN_FORMAT_UNKNOWN = 0, NN_CONTIGUOUS = 1, NN_CHANNELS_LAST = 2, NN_EXACT = 4 };
typedef uint8_t nn_memory_format;

typedef struct {
    nn_kind kind;
    bool is_boxed;  /* a number in a tensor of rank 0, which is how a trace does sums on sizes */
    bool is_stored; /* such a tensor, or a list, that belongs to the module */
    uint8_t bits;   /* the width of such a tensor's dtype, if the number is a float */
    nn_memory_format format; /* of a constant */
    union {
        nn_size size; /* the value of an int or a bool */
        double real;
        const char *text;
        size_t index; /* into the graph's constants or tensors */
        struct {
            size_t first; /* into the graph's items */
            size_t count;
        } list;
    };
} nn_value;

/* A tensor of the PyTorch program, which an in-place operator can point to a new operand. */
typedef struct {
    nn_tensor operand;
    size_t storage;     /* the tensor whose memory this one may share; its own index if none */
    size_t writes;      /* in-place writes to its storage, if it owns one */
    size_t writes_seen; /* how many of them `operand` reflects */
    bool is_stored;     /* a view of a constant or a buffer */
    nn_memory_format format;
} nn_live_tensor;

/* A prim::If has the inputs (condition, m, n). The next m nodes are one branch and the n after them
 * the other; each ends in a prim::Yield to the If's outputs. A prim::Repeat stands for a loop that
 * fills a list with one item. */
typedef struct {
    const char *kind;
    size_t first_input; /* into the graph's wires */
    size_t input_count;
    size_t first_output; /* likewise */
    size_t output_count;
} nn_record;

typedef enum { NN_AT_INPUT, NN_AT_NODE, NN_AT_OUTPUT } nn_place;

typedef struct {
    nn_place place;
    size_t index;
    lk_status cause;
} nn_problem;

/* Starts as {0}. The caller fills in the first group, with every index in range. The slot of an
 * input starts as its nn_memory_format. */
typedef struct {
    lk_buffer slots;     /* nn_value: one for each value of the graph, the inputs first */
    lk_buffer items;     /* nn_value */
    lk_buffer constants; /* nn_constant */
    lk_buffer inputs;    /* nn_tensor, with 0 for a flexible size */
    lk_buffer nodes;     /* nn_record */
    lk_buffer wires;     /* size_t: the slots that nodes read and write */
    size_t result;       /* the slot that is returned */

    nn_model model;
    nn_map operators;
    lk_buffer tensors;  /* nn_live_tensor */
    lk_buffer outputs;  /* nn_tensor */
    lk_buffer problems; /* nn_problem */
} nn_graph;

/* Builds graph->model, which is of use only if graph->problems stays empty. False, with the cause
 * in the model's status, for want of memory. */
bool nn_lower(nn_graph *graph);

void nn_graph_free(nn_graph *graph);

#endif
