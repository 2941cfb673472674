#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

enum { MAX_MESSAGE = 1024, MAX_PREFIX = 64, ESCAPE_LENGTH = 4 };

static pd_log_level threshold = PD_LOG_INFO;

void pd_log_set_level(pd_log_level level) { threshold = level; }

static size_t write_prefix(char *line, pd_log_level level) {
    static const char *const names[] = {"debug", "info", "warning", "error"};
    struct timespec now;
    struct tm utc;
    clock_gettime(CLOCK_REALTIME, &now);
    size_t length = strftime(line, MAX_PREFIX, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    return length +
           (size_t)snprintf(line + length, MAX_PREFIX - length, ".%03ldZ %s: ", now.tv_nsec / 1000000, names[level]);
}

void pd_log(pd_log_level level, const char *format, ...) {
    if (level < threshold) return;
    char message[MAX_MESSAGE], line[MAX_PREFIX + MAX_MESSAGE * ESCAPE_LENGTH];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    size_t length = write_prefix(line, level);
    for (const char *at = message; *at; at++) {
        unsigned char byte = (unsigned char)*at;
        if (byte < 0x20 || byte == 0x7f)
            length += (size_t)snprintf(line + length, ESCAPE_LENGTH + 1, "\\x%02x", byte);
        else
            line[length++] = *at;
    }
    line[length++] = '\n';
    fwrite(line, 1, length, stderr);
}
