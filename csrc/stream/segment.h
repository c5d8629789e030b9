/* A segment is a run of output bytes that can be produced piece by piece. */
#ifndef LK_STREAM_SEGMENT_H
#define LK_STREAM_SEGMENT_H

#include <stdint.h>

#include "tensor/pack.h"

typedef enum { LK_SEGMENT_TENSOR, LK_SEGMENT_PACKED, LK_SEGMENT_FILE } lk_segment_kind;

typedef struct {
    lk_segment_kind kind;
    size_t size;
    lk_view view;       /* TENSOR and PACKED; plain bytes are a tensor of bytes */
    lk_packing packing; /* PACKED */
    int file;           /* FILE */
    uint64_t file_offset;
} lk_segment;

bool lk_segment_of_bytes(lk_segment *segment, const void *data, size_t size, lk_status *status);

/* Completes a segment whose `view` is set. `packing` may be null. */
bool lk_segment_of_view(lk_segment *segment, const lk_packing *packing, lk_status *status);

void lk_segment_of_file(lk_segment *segment, int file, uint64_t offset, size_t size);

/* The segment's bytes if they already lie in memory in order; otherwise null. */
const char *lk_segment_memory(const lk_segment *segment);

/* The size below which a piece wastes much of the memory that it reads. */
size_t lk_segment_least_piece(const lk_segment *segment);

/* The size of the piece to read next, from the end of the last one at `offset`. It is `room` at
 * most, and zero if not even one item fits. */
size_t lk_segment_next_piece(const lk_segment *segment, size_t offset, size_t room);

/* Reads the whole segment, or a piece that lk_segment_next_piece gave. */
bool lk_segment_read(const lk_engine *engine, const lk_segment *segment, size_t offset, size_t size,
                     char *dst, lk_status *status);

#endif
