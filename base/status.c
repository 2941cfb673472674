#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void pd_error_set(pd_error *err, pd_status status, const char *format, ...) {
    if (!err) return;
    pd_error fresh = {.status = status}; /* apart from `err`, whose message may be an argument */
    va_list args;
    va_start(args, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, args);
    va_end(args);
    *err = fresh;
}

void pd_error_prefix(pd_error *err, const char *format, ...) {
    if (!err) return;
    char context[sizeof err->message];
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
    pd_error_set(err, err->status, "%s: %s", context, err->message);
}

void pd_assert_failed(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: broken invariant: %s\n", file, line, condition);
    abort();
}
