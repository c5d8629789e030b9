/* The file is read through a window. A mapping would count toward the process's memory, and would
 * kill it if the file shrank meanwhile. */
#include "onnx/scan.h"

#include "core/file.h"
#include "core/sizes.h"

#define WINDOW_SIZE (16 * LK_KIB)

/* Protobuf cannot parse a longer message. */
#define LARGEST_SKELETON ((size_t)INT32_MAX)

/* Lengths are padded to one width, so that each can be filled in after its content. */
enum { LENGTH_WIDTH = 5 };

enum { ATTRIBUTE_TENSOR = 5 };

typedef struct {
    int file;
    size_t file_size;
    const uint8_t *marker;
    size_t smallest;
    size_t largest; /* the most bytes to copy */
    bool is_exact;
    lk_buffer *out; /* null in a walk that only measures */
    size_t copied;
    lk_status *status;
    size_t window_start;
    size_t window_end;
    uint8_t window[WINDOW_SIZE];
} scanner;

/* Makes the window hold `size` bytes from `at` on, or as many as the file has. */
static bool slide(scanner *scan, size_t at, size_t size) {
    if (at >= scan->window_start && lk_min(at + size, scan->file_size) <= scan->window_end) {
        return true;
    }
    scan->window_start = at;
    scan->window_end = lk_min(at + WINDOW_SIZE, scan->file_size);
    return lk_file_read_at(scan->file, at, (char *)scan->window, scan->window_end - at,
                           scan->status);
}

static bool copy(scanner *scan, size_t start, size_t end) {
    scan->copied += end - start;
    if (scan->copied > LARGEST_SKELETON) {
        return LK_FAIL(scan->status, LK_INVALID, "it takes over 2 GiB even without its weights");
    }
    if (scan->is_exact && scan->copied > scan->largest) {
        return LK_FAIL(scan->status, LK_OVERFLOW, "most of it is no weights");
    }
    size_t size;
    for (size_t at = start; scan->out && at < end; at += size) {
        if (!slide(scan, at, 1)) {
            return false;
        }
        size = lk_min(end, scan->window_end) - at;
        if (!lk_buffer_append(scan->out, scan->window + (at - scan->window_start), size,
                              scan->status)) {
            return false;
        }
    }
    return true;
}

static bool read_flat_field(scanner *scan, size_t at, size_t end, lk_field *field) {
    if (!slide(scan, at, LK_WIRE_LONGEST_HEADER)) {
        return false;
    }
    lk_cursor cursor = {.data = scan->window, .origin = scan->window_start, .at = at, .end = end};
    return lk_wire_next_flat(&cursor, field, scan->status);
}

/* Reads one field through the window. As with lk_wire_next, a group counts as one field. */
static bool read_field(scanner *scan, size_t at, size_t end, lk_field *field) {
    size_t depth = 0;
    if (!read_flat_field(scan, at, end, field) || !lk_wire_nest(field, &depth, scan->status)) {
        return false;
    }
    while (depth > 0) {
        lk_field inner;
        if (!read_flat_field(scan, field->end, end, &inner) ||
            !lk_wire_nest(&inner, &depth, scan->status)) {
            return false;
        }
        field->end = inner.end;
    }
    return true;
}

/* A parser may refuse a header that is longer than it need be, and a new one would hide that. */
static bool check_header(const scanner *scan, const lk_field *field) {
    const size_t tag_size = lk_wire_varint_size((uint64_t)field->number << 3);
    return !scan->is_exact ||
           (field->tag_end - field->start == tag_size &&
            field->body - field->tag_end <= LENGTH_WIDTH) ||
           LK_FAIL(scan->status, LK_INVALID, "a header is padded at byte %zu", field->start);
}

static bool put_stub(scanner *scan, const lk_field *data) {
    const uint64_t words[] = {data->number, data->body, data->value};
    uint8_t bytes[sizeof words];
    for (size_t index = 0; index < sizeof bytes; index++) {
        bytes[index] = (uint8_t)(words[index / 8] >> (index % 8 * 8));
    }
    return lk_wire_put_field(scan->out, LK_TENSOR_RAW_DATA, LK_WIRE_BYTES,
                             LK_MARKER_SIZE + sizeof bytes, scan->status) &&
           lk_buffer_append(scan->out, scan->marker, LK_MARKER_SIZE, scan->status) &&
           lk_buffer_append(scan->out, bytes, sizeof bytes, scan->status);
}

/* Copies a tensor, with a stub in place of its numbers if they are large. One whose numbers are not
 * in one piece is copied whole. */
static bool scan_tensor(scanner *scan, size_t start, size_t end) {
    lk_field data = {0};
    lk_field field;
    size_t pieces = 0;
    for (size_t at = start; at < end; at = field.end) {
        if (!read_field(scan, at, end, &field)) {
            return false;
        }
        if (lk_onnx_holds_numbers(field.number)) {
            data = field;
            pieces++;
        }
        pieces += field.number == LK_TENSOR_STRING_DATA || field.number == LK_TENSOR_EXTERNAL_DATA;
    }
    if (pieces != 1 || data.type != LK_WIRE_BYTES || data.value < scan->smallest) {
        return copy(scan, start, end);
    }
    return check_header(scan, &data) && copy(scan, start, data.start) &&
           (!scan->out || put_stub(scan, &data)) && copy(scan, data.end, end);
}

static void fill_length(lk_buffer *out, size_t slot) {
    const uint64_t length = out->size - slot - LENGTH_WIDTH;
    uint8_t *bytes = (uint8_t *)out->data + slot;
    for (size_t index = 0; index < LENGTH_WIDTH; index++) {
        const unsigned more = index + 1 < LENGTH_WIDTH ? 0x80 : 0;
        bytes[index] = (uint8_t)((length >> (7 * index) & 0x7F) | more);
    }
}

static bool scan_message(scanner *scan, lk_onnx_message kind, size_t start, size_t end,
                         size_t depth) {
    static const uint8_t BLANK[LENGTH_WIDTH] = {0};
    if (!lk_onnx_check_depth(depth, scan->status)) {
        return false;
    }
    if (kind == LK_ONNX_TENSOR) {
        return scan_tensor(scan, start, end);
    }
    if (kind == LK_ONNX_SPARSE && scan->is_exact) {
        return copy(scan, start, end);
    }
    lk_field field;
    size_t single_tensors = 0;
    for (size_t at = start; at < end; at = field.end) {
        if (!read_field(scan, at, end, &field)) {
            return false;
        }
        const lk_onnx_message child = lk_onnx_child(kind, &field);
        /* A parser merges two of these, and would merge a stub with the other's numbers. */
        single_tensors += kind == LK_ONNX_ATTRIBUTE && field.number == ATTRIBUTE_TENSOR;
        if (single_tensors > 1 && scan->is_exact) {
            return LK_FAIL(scan->status, LK_INVALID, "a tensor is in two pieces at byte %zu", at);
        }
        if (!copy(scan, at, child == LK_ONNX_OTHER ? field.end : field.tag_end)) {
            return false;
        }
        if (child == LK_ONNX_OTHER) {
            continue;
        }
        const size_t slot = scan->out ? scan->out->size : 0;
        if (!check_header(scan, &field) ||
            (scan->out && !lk_buffer_append(scan->out, BLANK, sizeof BLANK, scan->status)) ||
            !scan_message(scan, child, field.body, field.end, depth + 1)) {
            return false;
        }
        if (scan->out) {
            fill_length(scan->out, slot);
        }
    }
    return true;
}

static bool scan_model(scanner *scan, lk_buffer *skeleton) {
    /* A skeleton that is too long is refused before it takes any memory. */
    if (scan->file_size > scan->largest &&
        !scan_message(scan, LK_ONNX_MODEL, 0, scan->file_size, 0)) {
        return false;
    }
    scan->out = skeleton;
    scan->copied = 0;
    return scan_message(scan, LK_ONNX_MODEL, 0, scan->file_size, 0);
}

bool lk_onnx_scan(int file, size_t file_size, const uint8_t marker[LK_MARKER_SIZE], size_t smallest,
                  lk_buffer *skeleton, lk_status *status) {
    scanner scan = {.file = file,
                    .file_size = file_size,
                    .marker = marker,
                    .smallest = smallest,
                    .largest = LARGEST_SKELETON,
                    .status = status};
    return scan_model(&scan, skeleton);
}

bool lk_onnx_scan_exactly(int file, size_t file_size, const uint8_t marker[LK_MARKER_SIZE],
                          size_t smallest, size_t largest, lk_buffer *skeleton, lk_status *status) {
    scanner scan = {.file = file,
                    .file_size = file_size,
                    .marker = marker,
                    .smallest = smallest,
                    .largest = lk_min(largest, LARGEST_SKELETON),
                    .is_exact = true,
                    .status = status};
    return scan_model(&scan, skeleton);
}
