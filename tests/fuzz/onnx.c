/* Input: 2 bytes of lead, 1 for the smallest stub, 1 for a fill's size, and then a model.
 *
 * The scanner and the splice must accept the same models, and keep all that is not a stub. */
#include "input.h"

#include <unistd.h>

#include "onnx/scan.h"
#include "onnx/splice.h"

#define MUST(call) CHECK(call, "%s", status.message)

enum { MODEL_DOC_STRING = 6, WINDOW = 16384, SCAN_STUB_SIZE = LK_MARKER_SIZE + 24 };

static const uint8_t SPLICE_MARKER[LK_MARKER_SIZE + 1] = "a stub goes here";
static const char ZEROS[WINDOW] = {0};

static lk_status status;

/* A model's fields in order, in a form that does not depend on how their lengths are spelled. */
typedef struct {
    const uint8_t *marker; /* of the scanner's stubs, which are looked up in `source` */
    const lk_buffer *source;
    bool skips_storage; /* leaves out what a fill may change */
    lk_buffer text;
} outline;

static lk_cursor cursor_on(const lk_buffer *bytes) {
    return (lk_cursor){.data = (const uint8_t *)bytes->data, .end = bytes->size};
}

static bool is_storage(uint32_t number) {
    return lk_onnx_holds_numbers(number) || number == LK_TENSOR_DIMS ||
           number == LK_TENSOR_EXTERNAL_DATA || number == LK_TENSOR_DATA_LOCATION;
}

static void add_leaf(outline *out, const uint8_t *model, const lk_field *field) {
    fuzz_input body = {model + field->body, field->end - field->body};
    size_t number = field->number;
    if (out->source && body.size == SCAN_STUB_SIZE &&
        memcmp(body.data, out->marker, LK_MARKER_SIZE) == 0) {
        fuzz_input words = {body.data + LK_MARKER_SIZE, body.size - LK_MARKER_SIZE};
        number = take(&words, 8);
        const size_t offset = take(&words, 8);
        body = (fuzz_input){(const uint8_t *)out->source->data + offset, take(&words, 8)};
    }
    MUST(lk_wire_put_field(&out->text, (uint32_t)number, field->type, body.size, &status) &&
         lk_buffer_append(&out->text, body.data, body.size, &status));
}

static void add_message(outline *out, lk_cursor cursor, lk_onnx_message kind) {
    while (cursor.at < cursor.end) {
        lk_field field;
        MUST(lk_wire_next(&cursor, &field, &status));
        const lk_onnx_message child = lk_onnx_child(kind, &field);
        if (child != LK_ONNX_OTHER) {
            MUST(lk_wire_put_varint(&out->text, field.number << 3 | 7, &status));
            add_message(out, lk_wire_enter(&cursor, &field), child);
            MUST(lk_wire_put_varint(&out->text, 0, &status));
        } else if (!(out->skips_storage && kind == LK_ONNX_TENSOR && is_storage(field.number))) {
            add_leaf(out, cursor.data, &field);
        }
    }
}

static void check_alike(const lk_buffer *model, const lk_buffer *changed, outline after) {
    outline before = {.skips_storage = after.skips_storage};
    add_message(&before, cursor_on(model), LK_ONNX_MODEL);
    add_message(&after, cursor_on(changed), LK_ONNX_MODEL);
    CHECK(before.text.size == after.text.size &&
              memcmp(before.text.data, after.text.data, before.text.size) == 0,
          "the model has changed");
    free(before.text.data);
    free(after.text.data);
}

static void release(lk_rewritten *result) {
    free(result->bytes.data);
    free(result->holes.data);
}

/* Returns whether the model is well formed. */
static bool check_scan(const lk_buffer *model, size_t smallest) {
    static FILE *file;
    file = file ? file : tmpfile();
    CHECK(file && pwrite(fileno(file), model->data, model->size, 0) == (ssize_t)model->size,
          "a temporary file");
    /* New each time, or the fuzzer would learn to forge a stub. */
    uint8_t *marker = (uint8_t *)random_bytes(LK_MARKER_SIZE);
    lk_buffer skeleton = {0};
    lk_rewritten copy = {0};
    const bool ok = lk_onnx_scan(fileno(file), model->size, marker, smallest, &skeleton, &status);
    CHECK(ok == lk_onnx_splice((const uint8_t *)model->data, model->size, marker, NULL, 0, &copy,
                               &status),
          "%s", status.message);
    if (ok) {
        CHECK(copy.bytes.size == model->size &&
                  memcmp(copy.bytes.data, model->data, model->size) == 0,
              "a model without stubs has changed");
        check_alike(model, &skeleton, (outline){.marker = marker, .source = model});
    }
    skeleton.size = 0;
    if (lk_onnx_scan_exactly(fileno(file), model->size, marker, smallest,
                             model->size - smallest % 2, &skeleton, &status)) {
        CHECK(ok, "the exact scan took a damaged model");
        check_alike(model, &skeleton, (outline){.marker = marker, .source = model});
    }
    release(&copy);
    free(skeleton.data);
    free(marker);
    return ok;
}

/* False if a hole is too large to fill. */
static bool fill_holes(const lk_rewritten *result, const lk_fill *fills, lk_buffer *whole) {
    const lk_hole *holes = (const lk_hole *)result->holes.data;
    size_t copied = 0;
    for (size_t index = 0; index < result->holes.size / sizeof *holes; index++) {
        const lk_hole hole = holes[index];
        CHECK(hole.size == fills[hole.id].size && !fills[hole.id].location, "hole %zu", index);
        if (hole.size > sizeof ZEROS) {
            return false;
        }
        MUST(lk_buffer_append(whole, result->bytes.data + copied, hole.offset - copied, &status) &&
             lk_buffer_append(whole, ZEROS, hole.size, &status));
        copied = hole.offset;
    }
    MUST(
        lk_buffer_append(whole, result->bytes.data + copied, result->bytes.size - copied, &status));
    return true;
}

static void check_splice(const lk_buffer *model, size_t size, bool is_well_formed) {
    static const int64_t dims[] = {3, 200, -1};
    const lk_fill fills[] = {
        {.size = size},
        {.dims = (const char *)dims, .rank = 3, .size = 64 * size},
        {.dims = "", .size = size, .field = LK_TENSOR_FLOAT_DATA},
        {.size = size, .field = LK_TENSOR_UINT64_DATA},
        {.size = size << 32, .location = ZEROS, .location_size = size, .offset = UINT64_MAX},
        {.size = LK_SIZE_LIMIT / (size % 4 + 1) - size},
    };
    lk_rewritten result = {0};
    lk_buffer whole = {0};
    if (lk_onnx_splice((const uint8_t *)model->data, model->size, SPLICE_MARKER, fills,
                       LK_COUNT_OF(fills), &result, &status)) {
        CHECK(is_well_formed, "the splice took a damaged model");
        if (fill_holes(&result, fills, &whole)) {
            check_alike(model, &whole, (outline){.skips_storage = true});
        }
    }
    free(whole.data);
    release(&result);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_input input = {data, size};
    /* A doc string moves the model across the edge of the scanner's window. */
    const size_t lead = take(&input, 2) % WINDOW;
    const size_t smallest = take(&input, 1);
    const size_t fill_size = take(&input, 1);
    lk_buffer model = {0};
    MUST(lk_wire_put_field(&model, MODEL_DOC_STRING, LK_WIRE_BYTES, lead, &status) &&
         lk_buffer_append(&model, ZEROS, lead, &status) &&
         lk_buffer_append(&model, input.data, input.size, &status));
    /* No slack, so that the sanitizer sees a read past the end. */
    model.data = realloc(model.data, model.size);
    check_splice(&model, fill_size, check_scan(&model, smallest));
    free(model.data);
    return 0;
}
