#include "onnx/splice.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { ENTRY_KEY = 1, ENTRY_VALUE = 2, LOCATION_EXTERNAL = 1 };

typedef struct {
    const uint8_t *marker;
    const lk_fill *fills;
    size_t fill_count;
} splicer;

/* Sets `*index` to the stub's index among the fills. Leaves it alone for a tensor that is no
 * stub. */
static bool find_stub(const splicer *job, lk_cursor tensor, uint64_t *index, lk_status *status) {
    while (tensor.at < tensor.end) {
        lk_field field;
        if (!lk_wire_next(&tensor, &field, status)) {
            return false;
        }
        const uint8_t *body = tensor.data + field.body;
        if (field.number == LK_TENSOR_RAW_DATA && field.type == LK_WIRE_BYTES &&
            field.value == LK_STUB_SIZE && memcmp(body, job->marker, LK_MARKER_SIZE) == 0) {
            *index = 0;
            for (unsigned byte = 0; byte < 8; byte++) {
                *index |= (uint64_t)body[LK_MARKER_SIZE + byte] << (8 * byte);
            }
            return *index < job->fill_count ||
                   LK_FAIL(status, LK_INVALID, "stub %" PRIu64 " has no data", *index);
        }
    }
    return true;
}

static bool put_text(lk_buffer *out, uint32_t number, const char *text, size_t size,
                     lk_status *status) {
    return lk_wire_put_field(out, number, LK_WIRE_BYTES, size, status) &&
           lk_buffer_append(out, text, size, status);
}

static bool put_entry(lk_buffer *out, const char *key, const char *value, size_t value_size,
                      lk_status *status) {
    const size_t size = 2 + strlen(key) + 1 + lk_wire_varint_size(value_size) + value_size;
    return lk_wire_put_field(out, LK_TENSOR_EXTERNAL_DATA, LK_WIRE_BYTES, size, status) &&
           put_text(out, ENTRY_KEY, key, strlen(key), status) &&
           put_text(out, ENTRY_VALUE, value, value_size, status);
}

static bool put_number_entry(lk_buffer *out, const char *key, uint64_t number, lk_status *status) {
    char digits[24];
    int size = snprintf(digits, sizeof digits, "%" PRIu64, number);
    return put_entry(out, key, digits, (size_t)size, status);
}

static uint32_t storage_field(const lk_fill *fill) {
    if (fill->location) {
        return LK_TENSOR_EXTERNAL_DATA;
    }
    return fill->field ? fill->field : LK_TENSOR_RAW_DATA;
}

static bool put_storage(const lk_fill *fill, size_t index, lk_tensor_edit *edit,
                        lk_status *status) {
    lk_buffer *out = edit->bytes;
    if (fill->location) {
        return put_entry(out, "location", fill->location, fill->location_size, status) &&
               put_number_entry(out, "offset", fill->offset, status) &&
               put_number_entry(out, "length", fill->size, status) &&
               lk_wire_put_field(out, LK_TENSOR_DATA_LOCATION, LK_WIRE_VARINT, LOCATION_EXTERNAL,
                                 status);
    }
    if (!lk_wire_put_field(out, storage_field(fill), LK_WIRE_BYTES, fill->size, status)) {
        return false;
    }
    edit->has_hole = true;
    edit->hole = (lk_hole){.offset = out->size, .size = fill->size, .id = index};
    return true;
}

static bool is_replaced(const lk_field *field, const lk_fill *fill) {
    switch (field->number) {
    case LK_TENSOR_DIMS:
        return fill->dims != NULL;
    case LK_TENSOR_RAW_DATA:
        return field->type == LK_WIRE_BYTES;
    case LK_TENSOR_EXTERNAL_DATA:
    case LK_TENSOR_DATA_LOCATION:
        return fill->location != NULL;
    default:
        return false;
    }
}

/* Rewrites one stub as a real tensor. Fields go out in the order of their numbers, as protobuf's
 * own writers have it. */
static bool fill_stub(void *context, lk_cursor tensor, lk_tensor_edit *edit, lk_status *status) {
    const splicer *job = context;
    uint64_t index = UINT64_MAX;
    if (!find_stub(job, tensor, &index, status)) {
        return false;
    }
    edit->changed = index != UINT64_MAX;
    if (!edit->changed) {
        return true;
    }
    const lk_fill *fill = &job->fills[index];
    for (size_t axis = 0; fill->dims && axis < fill->rank; axis++) {
        uint64_t extent;
        memcpy(&extent, fill->dims + axis * sizeof extent, sizeof extent);
        if (!lk_wire_put_field(edit->bytes, LK_TENSOR_DIMS, LK_WIRE_VARINT, extent, status)) {
            return false;
        }
    }
    const uint32_t storage_number = storage_field(fill);
    bool stored = false;
    while (tensor.at < tensor.end) {
        lk_field field;
        if (!lk_wire_next(&tensor, &field, status)) {
            return false;
        }
        if (!stored && field.number >= storage_number) {
            stored = true;
            if (!put_storage(fill, (size_t)index, edit, status)) {
                return false;
            }
        }
        if (!is_replaced(&field, fill) && !lk_buffer_append(edit->bytes, tensor.data + field.start,
                                                            field.end - field.start, status)) {
            return false;
        }
    }
    return stored || put_storage(fill, (size_t)index, edit, status);
}

bool lk_onnx_splice(const uint8_t *skeleton, size_t size, const uint8_t marker[LK_MARKER_SIZE],
                    const lk_fill *fills, size_t fill_count, lk_rewritten *result,
                    lk_status *status) {
    splicer job = {.marker = marker, .fills = fills, .fill_count = fill_count};
    return lk_onnx_rewrite(skeleton, size, fill_stub, &job, result, status);
}
