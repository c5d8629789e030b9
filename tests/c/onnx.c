/* The scanner reads through a window, and the rewriter from memory. On whole and on damaged models
 * they must agree, and stay inside their buffers. */
#include "check.h"

#include "onnx/scan.h"
#include "onnx/splice.h"

enum { MODEL_GRAPH = 7, GRAPH_INITIALIZER = 5, GRAPH_DOC_STRING = 10, SMALLEST = 64, TENSORS = 6 };

static const uint8_t MARKER[LK_MARKER_SIZE] = {0xA5, 0x5A, 1, 2, 3};

static void put_bytes(lk_buffer *out, uint32_t number, const char *data, size_t size) {
    lk_status status;
    CHECK(lk_wire_put_field(out, number, LK_WIRE_BYTES, size, &status) &&
              lk_buffer_append(out, data, size, &status),
          "%s", status.message);
}

/* The doc string moves the tensors across the edge of the window. `*bulk` counts the bytes that
 * the scanner should leave out. */
static lk_buffer random_model(size_t *bulk) {
    static const char ZEROS[20000] = {0};
    lk_buffer graph = {0};
    lk_buffer model = {0};
    put_bytes(&graph, GRAPH_DOC_STRING, ZEROS, 16000 + random_below(400));
    for (size_t index = 0; index < TENSORS; index++) {
        const size_t size = random_below(index % 2 ? 2 * (size_t)SMALLEST : sizeof ZEROS);
        lk_buffer tensor = {0};
        put_bytes(&tensor, index % 3 ? LK_TENSOR_RAW_DATA : LK_TENSOR_FLOAT_DATA, ZEROS, size);
        put_bytes(&graph, GRAPH_INITIALIZER, tensor.data, tensor.size);
        *bulk += size >= SMALLEST ? size : 0;
        free(tensor.data);
    }
    put_bytes(&model, MODEL_GRAPH, graph.data, graph.size);
    free(graph.data);
    return model;
}

static void damage(lk_buffer *model) {
    for (size_t at = 0; at < model->size; at++) {
        if (model->data[at] != 0 && random_below(30) == 0) {
            model->data[at] = (char)random_below(256);
        }
    }
    model->size = random_below(4) ? model->size : 1 + random_below(model->size);
}

static bool is_well_formed(const lk_buffer *model) {
    static const uint8_t NO_MARKER[LK_MARKER_SIZE] = {0xFF};
    lk_rewritten result = {0};
    lk_status status;
    const bool ok = lk_onnx_splice((const uint8_t *)model->data, model->size, NO_MARKER, NULL, 0,
                                   &result, &status);
    free(result.bytes.data);
    free(result.holes.data);
    return ok;
}

void test_onnx_scan(const lk_kernels *kernels) {
    (void)kernels;
    for (size_t round = 0; round < 600; round++) {
        const bool is_damaged = round % 4 != 0;
        size_t bulk = 0;
        lk_buffer model = random_model(&bulk);
        if (is_damaged) {
            damage(&model);
        }
        FILE *file = tmpfile();
        CHECK(file && fwrite(model.data, 1, model.size, file) == model.size && fflush(file) == 0,
              "a temporary file");
        lk_buffer skeleton = {0};
        lk_status status;
        const bool ok =
            lk_onnx_scan(fileno(file), model.size, MARKER, SMALLEST, &skeleton, &status);
        CHECK(ok == is_well_formed(&model), "round %zu", round);
        CHECK(!ok || is_well_formed(&skeleton), "round %zu", round);
        CHECK(is_damaged || (ok && skeleton.size < model.size - bulk + (size_t)TENSORS * SMALLEST),
              "round %zu: a skeleton of %zu bytes", round, skeleton.size);
        fclose(file);
        free(skeleton.data);
        free(model.data);
    }
}
