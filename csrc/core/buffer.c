#include "core/buffer.h"

#include <stdlib.h>
#include <string.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "core/sizes.h"

static void *resize(void *memory, size_t size, lk_status *status) {
    void *resized = realloc(memory, lk_max(size, 1));
    if (!resized) {
        lk_status_set(status, LK_NO_MEMORY, "cannot allocate %zu bytes", size);
    }
    return resized;
}

void *lk_allocate(size_t count, size_t item_size, lk_status *status) {
    size_t size;
    if (!lk_checked_multiply(count, item_size, &size)) {
        lk_status_set(status, LK_OVERFLOW, "the size of %zu items of %zu bytes overflows", count,
                      item_size);
        return NULL;
    }
    return resize(NULL, size, status);
}

void lk_prefer_huge_pages(void *memory, size_t size) {
#ifdef MADV_HUGEPAGE
    const size_t page = 2 * LK_MIB;
    if (size >= 2 * page) {
        const size_t skipped = (0 - (uintptr_t)memory) % page;
        (void)madvise((char *)memory + skipped, (size - skipped) / page * page, MADV_HUGEPAGE);
    }
#else
    (void)memory;
    (void)size;
#endif
}

bool lk_buffer_append(lk_buffer *buffer, const void *data, size_t size, lk_status *status) {
    if (size == 0) {
        return true;
    }
    size_t needed;
    if (!lk_checked_add(buffer->size, size, &needed)) {
        return LK_FAIL(status, LK_OVERFLOW, "the size of a buffer overflows");
    }
    if (needed > buffer->capacity) {
        size_t capacity = lk_max(needed, lk_min(2 * buffer->capacity, LK_SIZE_LIMIT));
        char *grown = resize(buffer->data, capacity, status);
        if (!grown) {
            return false;
        }
        buffer->data = grown;
        buffer->capacity = capacity;
    }
    memcpy(buffer->data + buffer->size, data, size);
    buffer->size = needed;
    return true;
}
