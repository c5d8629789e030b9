/* A libneuralnetworks.so for tests. It computes nothing, and prints what it is given as one line of
 * JSON for each call. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_OPERANDS = 4096, MOST_OUTPUTS = 16, MOST_AXES = 4, BAD_DATA = 4 };

typedef struct {
    int32_t type;
    uint32_t rank;
    const uint32_t *shape;
    float scale;
    int32_t zero_point;
} operand_type;

/* One object stands for a model, its compilation and its execution. */
typedef struct {
    uint32_t operand_count;
    uint32_t ranks[MOST_OPERANDS];
    uint32_t shapes[MOST_OPERANDS][MOST_AXES];
    uint32_t outputs[MOST_OUTPUTS];
} model;

static void print_list(uint32_t count, const uint32_t *items) {
    printf(", [");
    for (uint32_t index = 0; index < count; index++) {
        printf("%s%u", index ? ", " : "", items[index]);
    }
    printf("]");
}

static int end_line(void) {
    printf("]\n");
    return fflush(stdout);
}

static int print_bytes(const char *call, int32_t index, const unsigned char *data, size_t size) {
    printf("[\"%s\", %d, \"", call, index);
    for (size_t offset = 0; offset < size; offset++) {
        printf("%02x", data[offset]);
    }
    printf("\"");
    return end_line();
}

int ANeuralNetworksModel_create(model **created) {
    *created = calloc(1, sizeof **created);
    printf("[\"model\"");
    return *created ? end_line() : BAD_DATA;
}

int ANeuralNetworksModel_addOperand(model *self, const operand_type *operand) {
    if (self->operand_count == MOST_OPERANDS || operand->rank > MOST_AXES) {
        return BAD_DATA;
    }
    for (uint32_t axis = 0; axis < operand->rank; axis++) {
        self->shapes[self->operand_count][axis] = operand->shape[axis];
    }
    self->ranks[self->operand_count++] = operand->rank;
    printf("[\"operand\", %d", operand->type);
    print_list(operand->rank, operand->shape);
    printf(", %.17g, %d", operand->scale, operand->zero_point);
    return end_line();
}

int ANeuralNetworksModel_setOperandValue(model *self, int32_t index, const void *data,
                                         size_t size) {
    return print_bytes("value", index, data, size);
}

int ANeuralNetworksModel_addOperation(model *self, int32_t code, uint32_t input_count,
                                      const uint32_t *inputs, uint32_t output_count,
                                      const uint32_t *outputs) {
    printf("[\"operation\", %d", code);
    print_list(input_count, inputs);
    print_list(output_count, outputs);
    return end_line();
}

int ANeuralNetworksModel_identifyInputsAndOutputs(model *self, uint32_t input_count,
                                                  const uint32_t *inputs, uint32_t output_count,
                                                  const uint32_t *outputs) {
    if (output_count > MOST_OUTPUTS) {
        return BAD_DATA;
    }
    memcpy(self->outputs, outputs, output_count * sizeof *outputs);
    printf("[\"ends\"");
    print_list(input_count, inputs);
    print_list(output_count, outputs);
    return end_line();
}

int ANeuralNetworksExecution_setInput(model *self, int32_t index, const operand_type *type,
                                      const void *data, size_t size) {
    return print_bytes("input", index, data, size);
}

int ANeuralNetworksExecution_setOutput(model *self, int32_t index, const operand_type *type,
                                       void *data, size_t size) {
    printf("[\"output\", %d, %zu", index, size);
    return end_line();
}

int ANeuralNetworksExecution_getOutputOperandRank(model *self, int32_t index, uint32_t *rank) {
    *rank = self->ranks[self->outputs[index]];
    return 0;
}

int ANeuralNetworksExecution_getOutputOperandDimensions(model *self, int32_t index,
                                                        uint32_t *shape) {
    const uint32_t operand = self->outputs[index];
    memcpy(shape, self->shapes[operand], self->ranks[operand] * sizeof *shape);
    return 0;
}

int ANeuralNetworksCompilation_create(model *self, model **created) {
    *created = self;
    return 0;
}

int ANeuralNetworksExecution_create(model *self, model **created) {
    return ANeuralNetworksCompilation_create(self, created);
}

int ANeuralNetworksModel_finish(model *self) { return 0; }
int ANeuralNetworksCompilation_setPreference(model *self, int32_t preference) { return 0; }
int ANeuralNetworksCompilation_finish(model *self) { return 0; }
int ANeuralNetworksExecution_compute(model *self) { return 0; }
void ANeuralNetworksModel_free(model *self) { free(self); }
void ANeuralNetworksCompilation_free(model *self) {}
void ANeuralNetworksExecution_free(model *self) {}
