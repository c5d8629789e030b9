/* How a C function reports failure: it returns false and leaves the cause in an lk_status. */
#ifndef LK_CORE_STATUS_H
#define LK_CORE_STATUS_H

#include <stdbool.h>

#include "core/compiler.h"

typedef enum {
    LK_OK,
    LK_INVALID,   /* the input is malformed or out of range */
    LK_OVERFLOW,  /* a size does not fit */
    LK_NO_MEMORY, /* an allocation failed */
    LK_OS_ERROR,  /* a system call failed; os_error holds errno */
    LK_STOPPED,   /* a callback asked to stop, and its owner knows why */
} lk_code;

typedef struct {
    lk_code code;
    int os_error;
    char message[256];
} lk_status;

void lk_status_set(lk_status *status, lk_code code, const char *format, ...) LK_PRINTF(3, 4);

/* Records a failure and is false, for `return LK_FAIL(...)`. */
#define LK_FAIL(status, code, ...) (lk_status_set(status, code, __VA_ARGS__), false)

#endif
