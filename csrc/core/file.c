#if defined(__linux__) && !defined(_GNU_SOURCE)
#define _GNU_SOURCE /* NOLINT: declares fallocate */
#endif

#include "core/file.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "core/sizes.h"

/* Some systems refuse a single transfer of 2 GiB. */
#define LARGEST_TRANSFER (1024 * LK_MIB)

#ifdef _WIN32
#include <io.h>
#include <windows.h>

bool lk_file_is_regular(int file) {
    struct _stat64 facts;
    return _fstat64(file, &facts) == 0 && (facts.st_mode & _S_IFMT) == _S_IFREG;
}

static ptrdiff_t write_some(int file, const char *data, size_t size) {
    return _write(file, data, (unsigned)size);
}

static ptrdiff_t read_some(int file, uint64_t offset, char *data, size_t size) {
    /* Passes the offset with the read, and does not seek, since two threads may read one file. */
    OVERLAPPED place = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD count = 0;
    if (ReadFile((HANDLE)_get_osfhandle(file), data, (DWORD)size, &count, &place) ||
        GetLastError() == ERROR_HANDLE_EOF) {
        return (ptrdiff_t)count;
    }
    errno = EIO;
    return -1;
}
#else
#include <fcntl.h>
#include <unistd.h>

bool lk_file_is_regular(int file) {
    struct stat facts;
    return fstat(file, &facts) == 0 && S_ISREG(facts.st_mode);
}

static ptrdiff_t write_some(int file, const char *data, size_t size) {
    return write(file, data, size);
}

static ptrdiff_t read_some(int file, uint64_t offset, char *data, size_t size) {
    return pread(file, data, size, (off_t)offset);
}
#endif

void lk_file_reserve(int file, size_t size) {
#ifdef FALLOC_FL_KEEP_SIZE
    /* Uses fallocate, since posix_fallocate writes to every block where the file system cannot
     * reserve. */
    (void)fallocate(file, FALLOC_FL_KEEP_SIZE, 0, (off_t)size);
#else
    (void)file;
    (void)size;
#endif
}

bool lk_file_write(int file, const char *data, size_t size, size_t *written, lk_status *status) {
    ptrdiff_t count = write_some(file, data, lk_min(size, LARGEST_TRANSFER));
    *written = count < 0 ? 0 : (size_t)count;
    return count >= 0 || errno == EINTR || LK_FAIL(status, LK_OS_ERROR, "cannot write");
}

bool lk_file_read_at(int file, uint64_t offset, char *data, size_t size, lk_status *status) {
    size_t done = 0;
    while (done < size) {
        ptrdiff_t count =
            read_some(file, offset + done, data + done, lk_min(size - done, LARGEST_TRANSFER));
        if (count > 0) {
            done += (size_t)count;
        } else if (count == 0) {
            return LK_FAIL(status, LK_INVALID,
                           "a source file is too short: it has no byte at offset %" PRIu64,
                           offset + done);
        } else if (errno != EINTR) {
            return LK_FAIL(status, LK_OS_ERROR, "cannot read");
        }
    }
    return true;
}
