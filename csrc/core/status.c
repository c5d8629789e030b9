#include "core/status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

void lk_status_set(lk_status *status, lk_code code, const char *format, ...) {
    status->code = code;
    status->os_error = code == LK_OS_ERROR ? errno : 0;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(status->message, sizeof status->message, format, arguments);
    va_end(arguments);
}
