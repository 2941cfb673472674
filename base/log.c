#include "base/log.h"

#include "base/json_writer.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

enum { MAX_MESSAGE = 1024, MAX_PREFIX = 64, ESCAPE_LENGTH = 4 };

static const char *const level_names[] = {"debug", "info", "warning", "error"};
static pd_log_level threshold = PD_LOG_INFO;
static pd_log_format line_format = PD_LOG_TEXT;

void pd_log_set_level(pd_log_level level) { threshold = level; }
void pd_log_set_format(pd_log_format format) { line_format = format; }
bool pd_log_wants(pd_log_level level) { return level >= threshold; }
pd_log_format pd_log_get_format(void) { return line_format; }

typedef struct {
    char text[48];
} timestamp;

static timestamp current_time(void) {
    struct timespec now;
    struct tm utc;
    timestamp stamp;
    clock_gettime(CLOCK_REALTIME, &now);
    size_t length = strftime(stamp.text, sizeof stamp.text, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    snprintf(stamp.text + length, sizeof stamp.text - length, ".%03ldZ", now.tv_nsec / 1000000);
    return stamp;
}

static void log_text(pd_log_level level, const char *message) {
    char line[MAX_PREFIX + MAX_MESSAGE * ESCAPE_LENGTH];
    size_t length = (size_t)snprintf(line, MAX_PREFIX, "%s %s: ", current_time().text, level_names[level]);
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

void pd_log_json(pd_log_level level, const char *message, pd_str members) {
    if (!pd_log_wants(level)) return;
    timestamp now = current_time();
    pd_buf line = {0};
    pd_json json = {.out = &line};
    pd_json_begin_object(&json);
    pd_json_string(pd_json_key(&json, "time"), now.text);
    pd_json_string(pd_json_key(&json, "level"), level_names[level]);
    pd_json_string(pd_json_key(&json, "message"), message);
    if (members.size) pd_json_raw(&json, members);
    pd_json_end_object(&json);
    pd_buf_putc(&line, '\n');
    if (line.failed)
        fprintf(stderr, "{\"time\":\"%s\",\"level\":\"error\",\"message\":\"out of memory for a line\"}\n", now.text);
    else
        fwrite(line.data, 1, line.size, stderr);
    pd_buf_free(&line);
}

void pd_log(pd_log_level level, const char *format, ...) {
    if (!pd_log_wants(level)) return;
    char message[MAX_MESSAGE];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    if (line_format == PD_LOG_JSON)
        pd_log_json(level, message, (pd_str){0});
    else
        log_text(level, message);
}
