/* One walk lists the ranges to replace, a second copies. A message's length precedes its content,
 * so its place in the list is taken on the way in and filled on the way out. */
#include "onnx/rewrite.h"

#include <stdlib.h>

#include "core/sizes.h"

/* A replacement: the model's bytes from `start` to `end` give way to those from `text_start` to
 * `text_end` of the new text. */
typedef struct {
    size_t start;
    size_t end;
    size_t text_start;
    size_t text_end;
    bool has_hole;
    lk_hole hole;
} replacement;

typedef struct {
    lk_tensor_editor editor;
    void *context;
    lk_buffer replacements;
    lk_buffer text;
    lk_status *status;
} walker;

static bool too_large(lk_status *status) {
    return LK_FAIL(status, LK_OVERFLOW, "the model's size overflows");
}

static bool visit_tensor(walker *walk, lk_cursor tensor, size_t *size) {
    replacement entry = {.start = tensor.at, .end = tensor.end, .text_start = walk->text.size};
    lk_tensor_edit edit = {.bytes = &walk->text};
    if (!walk->editor(walk->context, tensor, &edit, walk->status)) {
        return false;
    }
    if (!edit.changed) {
        return true;
    }
    entry.text_end = walk->text.size;
    entry.has_hole = edit.has_hole;
    entry.hole = edit.hole;
    return (lk_checked_add(entry.text_end - entry.text_start, edit.hole.size, size) ||
            too_large(walk->status)) &&
           lk_buffer_append(&walk->replacements, &entry, sizeof entry, walk->status);
}

/* Lists the replacements within one message, and gives its new size. */
static bool visit(walker *walk, lk_cursor cursor, lk_onnx_message kind, size_t depth,
                  size_t *size) {
    lk_status *status = walk->status;
    *size = cursor.end - cursor.at;
    if (!lk_onnx_check_depth(depth, status)) {
        return false;
    }
    if (kind == LK_ONNX_TENSOR) {
        return visit_tensor(walk, cursor, size);
    }
    while (cursor.at < cursor.end) {
        lk_field field;
        if (!lk_wire_next(&cursor, &field, status)) {
            return false;
        }
        const lk_onnx_message child = lk_onnx_child(kind, &field);
        if (child == LK_ONNX_OTHER) {
            continue;
        }
        const size_t slot = walk->replacements.size;
        const replacement length = {.start = field.tag_end, .end = field.body};
        size_t inner_size;
        if (!lk_buffer_append(&walk->replacements, &length, sizeof length, status) ||
            !visit(walk, lk_wire_enter(&cursor, &field), child, depth + 1, &inner_size)) {
            return false;
        }
        if (walk->replacements.size == slot + sizeof length) {
            walk->replacements.size = slot;
            continue;
        }
        replacement *entry = (replacement *)(walk->replacements.data + slot);
        entry->text_start = walk->text.size;
        if (!lk_wire_put_varint(&walk->text, inner_size, status)) {
            return false;
        }
        entry->text_end = walk->text.size;
        const size_t others = *size - (field.end - field.tag_end);
        if (!lk_checked_add(others + lk_wire_varint_size(inner_size), inner_size, size)) {
            return too_large(status);
        }
    }
    return true;
}

static bool assemble(const walker *walk, const uint8_t *model, size_t size, lk_rewritten *result) {
    const replacement *entries = (const replacement *)walk->replacements.data;
    size_t copied = 0;
    for (size_t index = 0; index < walk->replacements.size / sizeof *entries; index++) {
        const replacement *entry = &entries[index];
        if (!lk_buffer_append(&result->bytes, model + copied, entry->start - copied,
                              walk->status)) {
            return false;
        }
        lk_hole hole = entry->hole;
        hole.offset += result->bytes.size - entry->text_start;
        if ((entry->has_hole &&
             !lk_buffer_append(&result->holes, &hole, sizeof hole, walk->status)) ||
            !lk_buffer_append(&result->bytes, walk->text.data + entry->text_start,
                              entry->text_end - entry->text_start, walk->status)) {
            return false;
        }
        copied = entry->end;
    }
    return lk_buffer_append(&result->bytes, model + copied, size - copied, walk->status);
}

bool lk_onnx_rewrite(const uint8_t *model, size_t size, lk_tensor_editor editor, void *context,
                     lk_rewritten *result, lk_status *status) {
    walker walk = {.editor = editor, .context = context, .status = status};
    const lk_cursor whole = {.data = model, .end = size};
    size_t new_size;
    bool ok =
        visit(&walk, whole, LK_ONNX_MODEL, 0, &new_size) && assemble(&walk, model, size, result);
    free(walk.replacements.data);
    free(walk.text.data);
    return ok;
}
