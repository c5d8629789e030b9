/* Arithmetic on sizes. What cannot be worked out now becomes a line of the load-time script.
 * The script is made of numbers and of our own words: no text of the model can reach it. */
#ifndef LK_NNAPI_SIZES_H
#define LK_NNAPI_SIZES_H

#include "nnapi/model.h"

static inline nn_size nn_fixed(int64_t number) { return (nn_size){.offset = number}; }

static inline bool nn_is_fixed(nn_size size) { return size.variable == 0; }

/* These two compare sizes. They are false unless the answer is certain now. */
static inline bool nn_is(nn_size size, int64_t number) {
    return nn_is_fixed(size) && size.offset == number;
}

static inline bool nn_same(nn_size a, nn_size b) {
    return a.variable == b.variable && a.offset == b.offset;
}

typedef struct {
    char text[40];
} nn_term;

/* The size as an expression of the script. */
nn_term nn_term_of(nn_size size);

/* Adds a line to the script. */
void nn_statement(nn_model *model, const char *format, ...) LK_PRINTF(2, 3);

nn_size nn_input_size(nn_model *model, size_t input, int axis);

nn_size nn_plus(nn_model *model, nn_size a, int64_t b);
nn_size nn_add(nn_model *model, nn_size a, nn_size b);
nn_size nn_subtract(nn_model *model, nn_size a, nn_size b);
nn_size nn_multiply(nn_model *model, nn_size a, nn_size b);
nn_size nn_floor_divide(nn_model *model, nn_size a, nn_size b);
nn_size nn_least(nn_model *model, nn_size a, nn_size b);
nn_size nn_greatest(nn_model *model, nn_size a, nn_size b);
nn_size nn_product(nn_model *model, const nn_size *sizes, int count);

/* The size times a positive factor, rounded down. */
nn_size nn_scaled(nn_model *model, nn_size size, double factor);

/* The size of an axis of the result, given those of two tensors that are broadcast. */
nn_size nn_broadcast(nn_model *model, nn_size a, nn_size b);

/* These fail now if they can tell, and otherwise make the script check. `cause` is a literal. */
void nn_require_equal(nn_model *model, nn_size a, nn_size b, const char *cause);
void nn_require_at_least(nn_model *model, nn_size size, int64_t least, const char *cause);
/* Makes the script check that a flexible size times the factor is whole. */
void nn_require_whole_multiple(nn_model *model, nn_size size, double factor, const char *cause);

#endif
