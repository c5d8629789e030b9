/* Makes room in a TOSA flatbuffer for the data that its stubs stand for.
 *
 * A stub is a tensor's data that begins with a random marker, and then its index among the fills as
 * 8 little-endian bytes. Its length equals the real data's modulo LK_TOSA_ALIGNMENT, so the builder
 * has laid out everything else just as it would have around the real data. */
#ifndef LK_TOSA_SPLICE_H
#define LK_TOSA_SPLICE_H

#include <stddef.h>
#include <stdint.h>

#include "core/status.h"

#define LK_TOSA_MARKER_SIZE 16
#define LK_TOSA_ALIGNMENT 64

typedef struct {
    size_t size; /* of the real data */
    /* Results: where the stub lies in the skeleton. */
    size_t stub_start;
    size_t stub_size;
} lk_tosa_fill;

/* Copies the skeleton to `moved`, with each offset and length as it must be once every stub is
 * replaced. Each fill must have one stub. Anything malformed or unknown is LK_INVALID, and a result
 * too long for a flatbuffer's offsets is LK_OVERFLOW. */
bool lk_tosa_splice(const uint8_t *skeleton, size_t size, const uint8_t marker[LK_TOSA_MARKER_SIZE],
                    lk_tosa_fill *fills, size_t fill_count, uint8_t *moved, lk_status *status);

#endif
