#include "onnx/wire.h"

enum { LONGEST_VARINT = 10 };

static bool malformed(size_t position, const char *fault, lk_status *status) {
    return LK_FAIL(status, LK_INVALID, "%s at byte %zu", fault, position);
}

static bool read_varint(lk_cursor *cursor, uint64_t *value, lk_status *status) {
    const size_t start = cursor->at;
    *value = 0;
    for (unsigned index = 0; index < LONGEST_VARINT; index++) {
        if (cursor->at == cursor->end) {
            return malformed(start, "a number is cut short", status);
        }
        const uint8_t byte = cursor->data[cursor->at++ - cursor->origin];
        *value |= (uint64_t)(byte & 0x7F) << (7 * index);
        if (byte < 0x80) {
            return true;
        }
    }
    return malformed(start, "a number is too long", status);
}

static bool skip(lk_cursor *cursor, uint64_t size, const lk_field *field, lk_status *status) {
    if (size > cursor->end - cursor->at) {
        return malformed(field->start, "a field is cut short", status);
    }
    cursor->at += (size_t)size;
    return true;
}

static bool read_tag_and_value(lk_cursor *cursor, lk_field *field, lk_status *status) {
    uint64_t tag;
    field->start = cursor->at;
    if (!read_varint(cursor, &tag, status)) {
        return false;
    }
    if (tag >> 3 == 0 || tag > UINT32_MAX || (tag & 7) > LK_WIRE_FIXED32) {
        return malformed(field->start, "a field has an invalid tag", status);
    }
    field->number = (uint32_t)(tag >> 3);
    field->type = (uint32_t)(tag & 7);
    field->tag_end = cursor->at;
    field->body = cursor->at;
    field->value = 0;
    switch (field->type) {
    case LK_WIRE_VARINT:
        return read_varint(cursor, &field->value, status);
    case LK_WIRE_FIXED64:
        return skip(cursor, 8, field, status);
    case LK_WIRE_FIXED32:
        return skip(cursor, 4, field, status);
    case LK_WIRE_BYTES:
        if (!read_varint(cursor, &field->value, status)) {
            return false;
        }
        field->body = cursor->at;
        return skip(cursor, field->value, field, status);
    default:
        return true;
    }
}

bool lk_wire_next_flat(lk_cursor *cursor, lk_field *field, lk_status *status) {
    const bool ok = read_tag_and_value(cursor, field, status);
    field->end = cursor->at;
    return ok;
}

bool lk_wire_nest(const lk_field *field, size_t *depth, lk_status *status) {
    if (field->type == LK_WIRE_GROUP_END && *depth == 0) {
        return malformed(field->start, "a group ends that never began", status);
    }
    *depth += field->type == LK_WIRE_GROUP;
    *depth -= field->type == LK_WIRE_GROUP_END;
    return true;
}

bool lk_wire_next(lk_cursor *cursor, lk_field *field, lk_status *status) {
    size_t depth = 0;
    if (!lk_wire_next_flat(cursor, field, status) || !lk_wire_nest(field, &depth, status)) {
        return false;
    }
    /* ONNX has no groups, but a field that we do not know may be one. */
    while (depth > 0) {
        lk_field inner;
        if (!lk_wire_next_flat(cursor, &inner, status) || !lk_wire_nest(&inner, &depth, status)) {
            return false;
        }
    }
    field->end = cursor->at;
    return true;
}

size_t lk_wire_varint_size(uint64_t value) {
    size_t size = 1;
    while (value >>= 7) {
        size++;
    }
    return size;
}

bool lk_wire_put_varint(lk_buffer *out, uint64_t value, lk_status *status) {
    uint8_t bytes[LONGEST_VARINT];
    size_t size = 0;
    for (; value >= 0x80; value >>= 7) {
        bytes[size++] = (uint8_t)(value | 0x80);
    }
    bytes[size++] = (uint8_t)value;
    return lk_buffer_append(out, bytes, size, status);
}

bool lk_wire_put_field(lk_buffer *out, uint32_t number, uint32_t type, uint64_t value,
                       lk_status *status) {
    return lk_wire_put_varint(out, (uint64_t)number << 3 | type, status) &&
           lk_wire_put_varint(out, value, status);
}
