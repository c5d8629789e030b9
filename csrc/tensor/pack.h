/* Packs integers into fields of a fixed width, lowest bits first, and checks each one's range. */
#ifndef LK_TENSOR_PACK_H
#define LK_TENSOR_PACK_H

#include <stdint.h>

#include "tensor/copy.h"

/* This many fields fill whole bytes, whatever their width. */
#define LK_PACK_GROUP 8

typedef struct {
    bool is_signed; /* how to read the items, which have 1, 2, 4 or 8 bytes */
    size_t bits;    /* of a field: 1 to 8, or whole bytes up to 64 */
    int64_t low;    /* the range of items allowed */
    int64_t high;
    int64_t bias; /* added to each item; the sum must fit a field, signed or unsigned */
} lk_packing;

/* Checks that the packing suits the view, and gives the size of the result. */
bool lk_pack_size(const lk_view *view, const lk_packing *packing, size_t *size, lk_status *status);

/* Packs items first to first + count. `first` is a multiple of LK_PACK_GROUP, and so is `count`
 * unless the view ends there. An item out of range is LK_INVALID, with its index in C order. */
bool lk_pack(const lk_engine *engine, const lk_view *view, const lk_packing *packing, size_t first,
             size_t count, char *dst, lk_status *status);

#endif
