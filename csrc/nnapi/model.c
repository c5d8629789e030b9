#include "nnapi/model.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "nnapi/sizes.h"

/* PyTorch's loader takes fewer than this of each kind of record. */
#define OPERAND_LIMIT ((size_t)1 << 24)

enum { MOST_NUMBERS = 2 * NN_MAX_RANK };

#define DESCRIBE(name, code, takes) [code] = {#name, takes},
static const struct {
    const char *name;
    const char *takes;
} operations[] = {NN_OPERATIONS(DESCRIBE)};

void nn_model_free(nn_model *model) {
    for (size_t index = 0; index < NN_COUNT(void *, model->allocations); index++) {
        free(NN_ITEMS(void *, model->allocations)[index]);
    }
    const lk_buffer *buffers[] = {&model->operands, &model->values,     &model->operations,
                                  &model->payloads, &model->arguments,  &model->inputs,
                                  &model->outputs,  &model->script,     &model->patches,
                                  &model->weights,  &model->allocations};
    for (size_t index = 0; index < LK_COUNT_OF(buffers); index++) {
        free(buffers[index]->data);
    }
    nn_map_free(&model->immediates);
    nn_map_free(&model->statements);
}

bool nn_append(nn_model *model, lk_buffer *buffer, const void *data, size_t size) {
    return !nn_failed(model) && lk_buffer_append(buffer, data, size, &model->status);
}

const char *nn_type_name(nn_type type) {
    switch (type) {
    case NN_FLOAT:
        return "float32";
    case NN_INT:
        return "int32";
    case NN_QUANT8:
        return "quint8";
    default:
        return "int16";
    }
}

size_t nn_item_size(nn_type type) {
    if (nn_is_quantized(type)) {
        return type == NN_QUANT8 ? 1 : 2;
    }
    return 4;
}

static bool check_shape(nn_model *model, const nn_tensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const nn_size size = tensor->shape[axis];
        if (!nn_is_fixed(size)) {
            /* This is cheap to repeat, since the script keeps each check only once. */
            nn_require_at_least(model, size, 1, "a tensor would be empty");
        } else if (NN_CHECK(model, size.offset > 0,
                            "a tensor would be empty, and NNAPI reads a size of 0 as unknown") &&
                   NN_CHECK(model, size.offset <= INT32_MAX,
                            "a size of %" PRId64 " is beyond int32", size.offset)) {
            count *= size.offset;
            (void)NN_CHECK(model, count <= INT32_MAX, "a tensor's element count is beyond int32");
        }
    }
    return NN_CHECK(model, (uint64_t)count * nn_item_size(tensor->type) <= UINT32_MAX,
                    "a tensor's size in bytes is beyond NNAPI's 32 bits (uint32)");
}

static bool check_grid(nn_model *model, const nn_tensor *tensor) {
    const nn_grid grid = tensor->grid;
    if (!nn_is_quantized(tensor->type)) {
        return true;
    }
    int64_t highest = tensor->type == NN_QUANT8 ? UINT8_MAX : UINT16_MAX;
    highest = tensor->type == NN_QUANT16_SYMM ? 0 : highest;
    return NN_CHECK(model, grid.scale >= FLT_TRUE_MIN && grid.scale <= FLT_MAX,
                    "a scale must be a positive float32, not %g", grid.scale) &&
           NN_CHECK(model, grid.zero_point >= 0 && grid.zero_point <= highest,
                    "the zero point %" PRId64 " is outside 0 to %" PRId64, grid.zero_point,
                    highest);
}

nn_tensor nn_declare(nn_model *model, nn_tensor description) {
    const size_t count = NN_COUNT(nn_tensor, model->operands);
    description.id = (int32_t)count;
    description.can_be_output = false;
    if (NN_CHECK(model, count + 1 < OPERAND_LIMIT, "the model needs 2^24 operands or more") &&
        check_shape(model, &description) && check_grid(model, &description)) {
        nn_append(model, &model->operands, &description, sizeof description);
    }
    return description;
}

void nn_set_value(nn_model *model, int32_t id, nn_source source, const void *payload, size_t size) {
    const int32_t record[] = {id, (int32_t)source, (int32_t)size};
    const int32_t padding = 0;
    nn_append(model, &model->values, record, sizeof record);
    nn_append(model, &model->payloads, payload, size);
    nn_append(model, &model->payloads, &padding, (0 - size) % sizeof padding);
}

static nn_tensor immediate(nn_model *model, nn_tensor description, const void *payload, size_t size,
                           bool is_shared) {
    int32_t key[3 + MOST_NUMBERS] = {(int32_t)description.type, description.rank,
                                     (int32_t)description.shape[0].offset};
    const size_t key_size = (3 * sizeof *key) + size;
    memcpy(key + 3, payload, size);
    description.id = is_shared ? nn_map_find(&model->immediates, key, key_size) : NN_ABSENT;
    if (description.id == NN_ABSENT) {
        description = nn_declare(model, description);
        nn_set_value(model, description.id, NN_IMMEDIATE, payload, size);
        if (is_shared && !nn_failed(model)) {
            nn_map_add(&model->immediates, key, key_size, description.id, &model->status);
        }
    }
    return description;
}

nn_tensor nn_integers(nn_model *model, nn_tensor description, const nn_size *numbers) {
    size_t count = 1;
    for (int axis = 0; axis < description.rank; axis++) {
        count *= (size_t)description.shape[axis].offset;
    }
    int32_t words[MOST_NUMBERS] = {0};
    bool is_shared = true;
    for (size_t index = 0; index < count; index++) {
        const nn_size number = numbers[index];
        if (!nn_is_fixed(number)) {
            const nn_patch patch = {NN_COUNT(int32_t, model->payloads) + index, number};
            nn_append(model, &model->patches, &patch, sizeof patch);
            is_shared = false;
        } else if (NN_CHECK(model, number.offset >= INT32_MIN && number.offset <= INT32_MAX,
                            "the number %" PRId64 " is beyond int32", number.offset)) {
            words[index] = (int32_t)number.offset;
        }
    }
    return immediate(model, description, words, count * sizeof *words, is_shared);
}

static nn_tensor one_float(nn_model *model, nn_type type, double number) {
    const float narrowed = (float)number;
    return immediate(model, (nn_tensor){.type = type}, &narrowed, sizeof narrowed, true);
}

nn_tensor nn_float_tensor(nn_model *model, double number) {
    return one_float(model, NN_FLOAT, number);
}

int32_t nn_float_scalar(nn_model *model, double number) {
    return one_float(model, NN_SCALAR_FLOAT, number).id;
}

int32_t nn_size_scalar(nn_model *model, nn_size number) {
    return nn_integers(model, (nn_tensor){.type = NN_SCALAR_INT}, &number).id;
}

int32_t nn_bool_scalar(nn_model *model, bool truth) {
    const uint8_t byte = truth;
    return immediate(model, (nn_tensor){.type = NN_SCALAR_BOOL}, &byte, 1, true).id;
}

void nn_feed(nn_model *model, int32_t id) { nn_append(model, &model->arguments, &id, sizeof id); }

void nn_feed_int(nn_model *model, int64_t number) { nn_feed_size(model, nn_fixed(number)); }

void nn_feed_size(nn_model *model, nn_size number) {
    nn_feed(model, nn_size_scalar(model, number));
}

void nn_feed_bool(nn_model *model, bool truth) { nn_feed(model, nn_bool_scalar(model, truth)); }

void nn_feed_vector(nn_model *model, const nn_size *numbers, int count) {
    const nn_tensor vector = {.type = NN_INT, .rank = 1, .shape = {nn_fixed(count)}};
    nn_feed(model, nn_integers(model, vector, numbers).id);
}

nn_tensor nn_emit(nn_model *model, nn_opcode code, nn_tensor description) {
    return nn_emit_into(model, code, nn_declare(model, description));
}

nn_tensor nn_emit_into(nn_model *model, nn_opcode code, nn_tensor declared) {
    if (nn_failed(model)) {
        return declared;
    }
    const size_t fed = NN_COUNT(int32_t, model->arguments) - model->first_fed;
    const int32_t first = NN_ITEMS(int32_t, model->arguments)[model->first_fed];
    const nn_type type = NN_ITEMS(nn_tensor, model->operands)[first].type;
    const int plain = type == NN_FLOAT ? 'F' : 'I';
    (void)NN_CHECK(model, strchr(operations[code].takes, nn_is_quantized(type) ? 'Q' : plain),
                   "NNAPI's %s does not take %s tensors", operations[code].name,
                   nn_type_name(type));
    const int32_t record[] = {(int32_t)code, (int32_t)fed, 1};
    nn_append(model, &model->operations, record, sizeof record);
    nn_feed(model, declared.id);
    NN_ITEMS(nn_tensor, model->operands)[declared.id].can_be_output = true;
    model->first_fed = NN_COUNT(int32_t, model->arguments);
    return declared;
}
