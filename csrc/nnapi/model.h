/* The NNAPI model under construction: its operands, their values and its operations.
 *
 * The first failure stays in model->status, and from then on every function of this area adds
 * nothing and returns a harmless result. So a lowering reads as a plain list of steps, and needs to
 * look at the status only before it touches memory or loops over a size. */
#ifndef LK_NNAPI_MODEL_H
#define LK_NNAPI_MODEL_H

#include "nnapi/codes.h"
#include "nnapi/intern.h"

#define NN_MAX_RANK 4

/* The items of an lk_buffer that holds an array. */
#define NN_ITEMS(type, buffer) ((type *)(void *)(buffer).data)
#define NN_COUNT(type, buffer) ((buffer).size / sizeof(type))

/* An integer that may be known only at load time: a variable of the script, plus an offset. */
typedef struct {
    int32_t variable; /* 0 for none */
    int64_t offset;
} nn_size;

typedef struct {
    double scale;
    int64_t zero_point;
} nn_grid;

/* An operand. Its shape is PyTorch's; NNAPI sees it in NHWC order if `nhwc`, and rank 0 as [1]. */
typedef struct {
    int32_t id;
    nn_type type;
    int rank;
    bool nhwc;
    bool can_be_output; /* in model->operands: an operation writes it, and it is no output yet */
    nn_size shape[NN_MAX_RANK];
    nn_grid grid;
} nn_tensor;

typedef enum { NN_IMMEDIATE = 0, NN_NUMBERED_BUFFER = 2 } nn_source;

/* A word of the payloads that the script fills in. */
typedef struct {
    size_t word;
    nn_size size;
} nn_patch;

/* Starts as {0}. */
typedef struct {
    lk_status status;
    const char *subject; /* our own name for what is being lowered, for the script's messages */

    lk_buffer operands; /* nn_tensor */
    lk_buffer values;   /* the blob's sections of these names, as int32_t */
    lk_buffer operations;
    lk_buffer payloads;
    lk_buffer arguments;
    lk_buffer inputs;
    lk_buffer outputs;
    size_t first_fed; /* the arguments from here on belong to the next operation */
    nn_map immediates;

    lk_buffer script; /* TorchScript that works out the flexible sizes, a statement a line */
    nn_map statements;
    int32_t variable_count;
    lk_buffer patches; /* nn_patch */

    lk_buffer weights;     /* nn_constant */
    lk_buffer allocations; /* void * */
} nn_model;

void nn_model_free(nn_model *model);

static inline bool nn_failed(const nn_model *model) { return model->status.code != LK_OK; }

/* Fails with this cause unless the condition holds. True if all is still well. */
#define NN_CHECK(model, condition, ...)                                                            \
    (!nn_failed(model) && ((condition) || LK_FAIL(&(model)->status, LK_INVALID, __VA_ARGS__)))
#define NN_REFUSE(model, ...) ((void)NN_CHECK(model, false, __VA_ARGS__))

bool nn_append(nn_model *model, lk_buffer *buffer, const void *data, size_t size);

const char *nn_type_name(nn_type type);
size_t nn_item_size(nn_type type);

static inline bool nn_is_scalar(nn_type type) {
    return type == NN_SCALAR_FLOAT || type == NN_SCALAR_INT || type == NN_SCALAR_BOOL;
}

static inline bool nn_is_quantized(nn_type type) {
    return type == NN_QUANT8 || type == NN_QUANT16_SYMM || type == NN_QUANT16_ASYMM;
}

/* Where NNAPI sees one of PyTorch's axes, and the reverse. */
static inline int nn_physical_axis(const nn_tensor *tensor, int axis) {
    return !tensor->nhwc || axis == 0 ? axis : (axis == 1 ? 3 : axis - 1);
}

static inline int nn_logical_axis(const nn_tensor *tensor, int axis) {
    return !tensor->nhwc || axis == 0 ? axis : (axis == 3 ? 1 : axis + 1);
}

/* Adds an operand with this description, and returns it with its id. */
nn_tensor nn_declare(nn_model *model, nn_tensor description);

/* Gives an operand its value. */
void nn_set_value(nn_model *model, int32_t id, nn_source source, const void *payload, size_t size);

/* Small constants, which live in the blob. Equal ones share an operand, unless they are flexible.
 * A description holds 2 * NN_MAX_RANK numbers at most. */
nn_tensor nn_integers(nn_model *model, nn_tensor description, const nn_size *numbers);
nn_tensor nn_float_tensor(nn_model *model, double number);
int32_t nn_size_scalar(nn_model *model, nn_size number);
int32_t nn_float_scalar(nn_model *model, double number);
int32_t nn_bool_scalar(nn_model *model, bool truth);

/* An operation is made by feeding it its inputs in order, and then emitting it. */
void nn_feed(nn_model *model, int32_t id);
void nn_feed_int(nn_model *model, int64_t number);
void nn_feed_size(nn_model *model, nn_size number);
void nn_feed_bool(nn_model *model, bool truth);
void nn_feed_vector(nn_model *model, const nn_size *numbers, int count);

/* The order of operands shows in the blob. To match stock's, some operations declare their output
 * before their immediates, and use nn_emit_into. */
nn_tensor nn_emit(nn_model *model, nn_opcode code, nn_tensor description);
nn_tensor nn_emit_into(nn_model *model, nn_opcode code, nn_tensor declared);

#endif
