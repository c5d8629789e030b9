#include "tensor/pack.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/buffer.h"
#include "core/sizes.h"

/* Items are put in order in pieces of this size, then checked and packed while still in cache. */
#define PIECE_BYTES (256 * LK_KIB)

static bool range_fits_fields(const lk_packing *packing) {
    if (packing->bits == 64 || packing->low > packing->high) {
        return packing->bias == 0 && packing->low <= packing->high;
    }
    const int64_t span = INT64_C(1) << packing->bits;
    const int64_t bias = packing->bias;
    return bias >= -span && bias <= span &&
           ((packing->low >= -bias && packing->high < span - bias) ||
            (packing->low >= -(span / 2) - bias && packing->high < span / 2 - bias));
}

bool lk_pack_size(const lk_view *view, const lk_packing *packing, size_t *size, lk_status *status) {
    const size_t bits = packing->bits;
    const size_t item_size = view->item_size;
    if (item_size != 1 && item_size != 2 && item_size != 4 && item_size != 8) {
        return LK_FAIL(status, LK_INVALID, "cannot pack items of %zu bytes", item_size);
    }
    if (bits == 0 || bits > 64 || (bits > 8 && bits % 8 != 0)) {
        return LK_FAIL(status, LK_INVALID, "a field has 1 to 8 bits or 1 to 8 bytes, not %zu bits",
                       bits);
    }
    if (!range_fits_fields(packing)) {
        return LK_FAIL(status, LK_INVALID,
                       "the range %" PRId64 " to %" PRId64 ", moved by %" PRId64
                       ", does not fit %zu bits",
                       packing->low, packing->high, packing->bias, bits);
    }
    const size_t tail = (view->count % LK_PACK_GROUP * bits + 7) / 8;
    return (lk_checked_multiply(view->count / LK_PACK_GROUP, bits, size) &&
            lk_checked_add(*size, tail, size)) ||
           LK_FAIL(status, LK_OVERFLOW, "the packed size overflows");
}

/* The item's bits, sign-extended to 64 if it is signed. */
LK_ALWAYS_INLINE uint64_t item_at(const char *items, size_t index, size_t size, bool is_signed) {
    uint8_t one;
    uint16_t two;
    uint32_t four;
    uint64_t eight;
    switch (size) {
    case 1:
        memcpy(&one, items + index, 1);
        return is_signed ? (uint64_t)(int8_t)one : one;
    case 2:
        memcpy(&two, items + 2 * index, 2);
        return is_signed ? (uint64_t)(int16_t)two : two;
    case 4:
        memcpy(&four, items + 4 * index, 4);
        return is_signed ? (uint64_t)(int32_t)four : four;
    default:
        memcpy(&eight, items + 8 * index, 8);
        return eight;
    }
}

LK_ALWAYS_INLINE bool in_range(uint64_t item, bool is_signed, const lk_packing *packing) {
    return (is_signed || item <= INT64_MAX) && (int64_t)item >= packing->low &&
           (int64_t)item <= packing->high;
}

/* The range check for items of one byte, which are the common case. This loop vectorises, and the
 * general one does not. */
static bool bytes_in_range(const char *items, size_t count, const lk_packing *packing) {
    const uint8_t flip = packing->is_signed ? 0x80 : 0;
    uint8_t lowest = UINT8_MAX;
    uint8_t highest = 0;
    for (size_t index = 0; index < count; index++) {
        uint8_t ordered = (uint8_t)items[index] ^ flip;
        lowest = ordered < lowest ? ordered : lowest;
        highest = ordered > highest ? ordered : highest;
    }
    return lowest - flip >= packing->low && highest - flip <= packing->high;
}

LK_ALWAYS_INLINE void write_fields(const char *items, size_t count, size_t size, bool is_signed,
                                   size_t bits, uint64_t bias, uint8_t *restrict dst) {
    if (bits % 8 == 0) {
        for (size_t index = 0; index < count; index++) {
            uint64_t field = item_at(items, index, size, is_signed) + bias;
            for (size_t byte = 0; byte < bits / 8; byte++) {
                dst[index * (bits / 8) + byte] = (uint8_t)(field >> (8 * byte));
            }
        }
        return;
    }
    /* A run is the fewest fields that fill whole bytes. */
    const size_t run = bits % 4 == 0 ? 2 : LK_PACK_GROUP / (2 - bits % 2);
    const uint64_t mask = (UINT64_C(1) << bits) - 1;
    for (size_t start = 0; start < count / run; start++) {
        uint64_t fields = 0;
        for (size_t index = 0; index < run; index++) {
            fields |= ((item_at(items, start * run + index, size, is_signed) + bias) & mask)
                      << (index * bits);
        }
        for (size_t byte = 0; byte < run * bits / 8; byte++) {
            dst[start * (run * bits / 8) + byte] = (uint8_t)(fields >> (8 * byte));
        }
    }
    uint64_t fields = 0;
    const size_t left_over = count % run;
    for (size_t index = 0; index < left_over; index++) {
        fields |= ((item_at(items, count - left_over + index, size, is_signed) + bias) & mask)
                  << (index * bits);
    }
    for (size_t byte = 0; 8 * byte < left_over * bits; byte++) {
        dst[(count - left_over) * bits / 8 + byte] = (uint8_t)(fields >> (8 * byte));
    }
}

/* Returns the index of the first item out of range, or `count` once all are packed. */
LK_ALWAYS_INLINE size_t pack_items(const char *items, size_t count, size_t size,
                                   const lk_packing *packing, uint8_t *dst) {
    const bool is_signed = packing->is_signed;
    const uint64_t bias = (uint64_t)packing->bias;
    if (size != 1 || !bytes_in_range(items, count, packing)) {
        for (size_t index = 0; index < count; index++) {
            if (!in_range(item_at(items, index, size, is_signed), is_signed, packing)) {
                return index;
            }
        }
    }
    /* The widths that formats use get loops of their own. Narrow fields ignore the sign bits. */
    if (packing->bits == 4) {
        write_fields(items, count, size, false, 4, bias, dst);
    } else if (packing->bits == 6) {
        write_fields(items, count, size, false, 6, bias, dst);
    } else if (packing->bits == 8) {
        write_fields(items, count, size, false, 8, bias, dst);
    } else if (packing->bits == 48) {
        write_fields(items, count, size, is_signed, 48, bias, dst);
    } else {
        write_fields(items, count, size, is_signed, packing->bits, bias, dst);
    }
    return count;
}

static bool pack_piece(const char *items, size_t first, size_t count, size_t size,
                       const lk_packing *packing, uint8_t *dst, lk_status *status) {
    size_t stop;
    switch (size) {
    case 1:
        stop = pack_items(items, count, 1, packing, dst);
        break;
    case 2:
        stop = pack_items(items, count, 2, packing, dst);
        break;
    case 4:
        stop = pack_items(items, count, 4, packing, dst);
        break;
    default:
        stop = pack_items(items, count, 8, packing, dst);
    }
    if (stop == count) {
        return true;
    }
    const uint64_t item = item_at(items, stop, size, packing->is_signed);
    const bool negative = packing->is_signed && item > INT64_MAX;
    return LK_FAIL(
        status, LK_INVALID,
        "the value %s%" PRIu64 " at index %zu is outside the range %" PRId64 " to %" PRId64,
        negative ? "-" : "", negative ? 0 - item : item, first + stop, packing->low, packing->high);
}

bool lk_pack(const lk_engine *engine, const lk_view *view, const lk_packing *packing, size_t first,
             size_t count, char *dst, lk_status *status) {
    const size_t size = view->item_size;
    const size_t piece_items = PIECE_BYTES / size;
    char *piece = NULL;
    if (!lk_view_is_contiguous(view)) {
        piece = lk_allocate(lk_min(count, piece_items), size, status);
        if (!piece) {
            return false;
        }
    }
    bool ok = true;
    for (size_t done = 0; ok && done < count; done += piece_items) {
        const size_t items = lk_min(piece_items, count - done);
        const size_t start = first + done;
        uint8_t *fields = (uint8_t *)dst + done / LK_PACK_GROUP * packing->bits;
        ok = (!piece || lk_copy(engine, view, start, items, NULL, piece, status)) &&
             pack_piece(piece ? piece : view->data + start * size, start, items, size, packing,
                        fields, status);
    }
    free(piece);
    return ok;
}
