/* Protobuf's wire format: reads fields within a bound, and writes varints. */
#ifndef LK_ONNX_WIRE_H
#define LK_ONNX_WIRE_H

#include <stddef.h>
#include <stdint.h>

#include "core/buffer.h"

/* Protobuf's own parsers stop at this many nested messages. */
#define LK_WIRE_MAX_DEPTH 100

/* The most bytes that a tag and a varint take together. */
#define LK_WIRE_LONGEST_HEADER 20

enum {
    LK_WIRE_VARINT,
    LK_WIRE_FIXED64,
    LK_WIRE_BYTES,
    LK_WIRE_GROUP,
    LK_WIRE_GROUP_END,
    LK_WIRE_FIXED32
};

/* Positions count from the start of the whole model. */
typedef struct {
    const uint8_t *data;
    size_t origin; /* the position of data[0]; not 0 only in a window on a file */
    size_t at;
    size_t end;
} lk_cursor;

typedef struct {
    uint32_t number;
    uint32_t type;
    size_t start;   /* of the tag */
    size_t tag_end; /* where a BYTES field's length starts */
    size_t body;    /* where its content starts */
    size_t end;
    uint64_t value; /* of a VARINT field */
} lk_field;

/* Reads the field at the cursor, which must not be at its end, and steps over it. */
bool lk_wire_next(lk_cursor *cursor, lk_field *field, lk_status *status);

/* The same, but the two tags around a group are fields of their own. It looks at no more than
 * LK_WIRE_LONGEST_HEADER bytes, so the rest of the message need not be in memory. */
bool lk_wire_next_flat(lk_cursor *cursor, lk_field *field, lk_status *status);

/* Counts the groups that are open after a flat field. */
bool lk_wire_nest(const lk_field *field, size_t *depth, lk_status *status);

static inline lk_cursor lk_wire_enter(const lk_cursor *outer, const lk_field *field) {
    return (lk_cursor){
        .data = outer->data, .origin = outer->origin, .at = field->body, .end = field->end};
}

size_t lk_wire_varint_size(uint64_t value);

bool lk_wire_put_varint(lk_buffer *out, uint64_t value, lk_status *status);

/* Appends a tag, and then a VARINT field's value or a BYTES field's length. */
bool lk_wire_put_field(lk_buffer *out, uint32_t number, uint32_t type, uint64_t value,
                       lk_status *status);

#endif
