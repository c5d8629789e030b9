/* Heap memory: checked allocation, and a byte buffer that grows. Release both with free(). */
#ifndef LK_CORE_BUFFER_H
#define LK_CORE_BUFFER_H

#include <stddef.h>

#include "core/status.h"

/* Room for `count` items, uninitialised. Null on failure. */
void *lk_allocate(size_t count, size_t item_size, lk_status *status);

/* Asks for huge pages for a large block that is about to be written in full. That saves most of its
 * page faults. */
void lk_prefer_huge_pages(void *memory, size_t size);

/* Starts as {0}. */
typedef struct {
    char *data;
    size_t size;
    size_t capacity;
} lk_buffer;

bool lk_buffer_append(lk_buffer *buffer, const void *data, size_t size, lk_status *status);

#endif
