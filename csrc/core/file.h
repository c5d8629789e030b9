/* Reads and writes on file descriptors, the same on every system. */
#ifndef LK_CORE_FILE_H
#define LK_CORE_FILE_H

#include <stddef.h>
#include <stdint.h>

#include "core/status.h"

bool lk_file_is_regular(int file);

/* Says how long the file will be, which makes writing it cheaper on some file systems. */
void lk_file_reserve(int file, size_t size);

/* Tries once to write the data. A signal can leave `*written` short of `size`, even at zero. */
bool lk_file_write(int file, const char *data, size_t size, size_t *written, lk_status *status);

/* Reads exactly `size` bytes. A file that ends sooner is LK_INVALID. */
bool lk_file_read_at(int file, uint64_t offset, char *data, size_t size, lk_status *status);

#endif
