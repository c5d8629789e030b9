#include "nnapi/blob.h"

#include <string.h>

#include "nnapi/sizes.h"

enum { VERSION = 1, HEADER_WORDS = 6, OPERAND_WORDS = 4, RECORD_WORDS = 3 };

static int declared_rank(const nn_tensor *operand) {
    return operand->rank == 0 && !nn_is_scalar(operand->type) ? 1 : operand->rank;
}

size_t nn_blob_size(const nn_model *model) {
    size_t words = HEADER_WORDS;
    for (size_t id = 0; id < NN_COUNT(nn_tensor, model->operands); id++) {
        words += OPERAND_WORDS + (size_t)declared_rank(&NN_ITEMS(nn_tensor, model->operands)[id]);
    }
    return (words * sizeof(int32_t)) + model->values.size + model->operations.size +
           model->payloads.size + model->arguments.size + model->inputs.size + model->outputs.size;
}

typedef struct {
    char *blob;
    size_t word;
} cursor;

static void put(cursor *at, const void *data, size_t size) {
    if (size > 0) {
        memcpy(at->blob + (at->word * sizeof(int32_t)), data, size);
        at->word += size / sizeof(int32_t);
    }
}

static void put_word(cursor *at, int64_t number) {
    const int32_t word = (int32_t)number;
    put(at, &word, sizeof word);
}

static void put_section(cursor *at, const lk_buffer *section) {
    put(at, section->data, section->size);
}

static void patch_at_load(nn_model *model, size_t word, nn_size size) {
    nn_statement(model, "ser_model[%zu] = %s", word, nn_term_of(size).text);
}

static void put_dimensions(cursor *at, nn_model *model, const nn_tensor *operand) {
    for (int axis = 0; axis < declared_rank(operand); axis++) {
        const nn_size size =
            operand->rank ? operand->shape[nn_logical_axis(operand, axis)] : nn_fixed(1);
        if (!nn_is_fixed(size)) {
            patch_at_load(model, at->word, size);
        }
        put_word(at, nn_is_fixed(size) ? size.offset : 0);
    }
}

bool nn_write_blob(nn_model *model, char *blob) {
    cursor at = {.blob = blob};
    const nn_tensor *operands = NN_ITEMS(nn_tensor, model->operands);
    const size_t operand_count = NN_COUNT(nn_tensor, model->operands);
    const size_t header[HEADER_WORDS] = {VERSION,
                                         operand_count,
                                         NN_COUNT(int32_t, model->values) / RECORD_WORDS,
                                         NN_COUNT(int32_t, model->operations) / RECORD_WORDS,
                                         NN_COUNT(int32_t, model->inputs),
                                         NN_COUNT(int32_t, model->outputs)};
    for (size_t index = 0; index < HEADER_WORDS; index++) {
        put_word(&at, (int64_t)header[index]);
    }
    for (size_t id = 0; id < operand_count; id++) {
        const float scale = (float)operands[id].grid.scale;
        put_word(&at, operands[id].type);
        put_word(&at, declared_rank(&operands[id]));
        put(&at, &scale, sizeof scale);
        put_word(&at, operands[id].grid.zero_point);
    }
    put_section(&at, &model->values);
    put_section(&at, &model->operations);
    for (size_t id = 0; id < operand_count; id++) {
        put_dimensions(&at, model, &operands[id]);
    }
    for (size_t index = 0; index < NN_COUNT(nn_patch, model->patches); index++) {
        const nn_patch *patch = &NN_ITEMS(nn_patch, model->patches)[index];
        patch_at_load(model, at.word + patch->word, patch->size);
    }
    put_section(&at, &model->payloads);
    put_section(&at, &model->arguments);
    put_section(&at, &model->inputs);
    put_section(&at, &model->outputs);
    return !nn_failed(model);
}
