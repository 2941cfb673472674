#include "server/http/headers.h"

#include <string.h>
#include <strings.h>

void pd_headers_add(pd_buf *headers, pd_str name, pd_str value) {
    pd_buf_append(headers, name.data, name.size);
    pd_buf_putc(headers, '\0');
    pd_buf_append(headers, value.data, value.size);
    pd_buf_putc(headers, '\0');
}

static bool next_text(pd_str *rest, pd_str *text) {
    const char *end = memchr(rest->data, '\0', rest->size);
    if (!end) return false;
    *text = (pd_str){rest->data, (size_t)(end - rest->data)};
    *rest = (pd_str){end + 1, rest->size - text->size - 1};
    return true;
}

bool pd_headers_next(pd_str *rest, pd_str *name, pd_str *value) {
    return next_text(rest, name) && next_text(rest, value);
}

pd_str pd_headers_find(const pd_buf *headers, const char *name) {
    pd_str rest = pd_buf_str(headers), found, value;
    while (pd_headers_next(&rest, &found, &value))
        if (pd_str_is(found, name)) return value;
    return (pd_str){0};
}

size_t pd_headers_count(const pd_buf *headers, const char *name) {
    size_t count = 0;
    pd_str rest = pd_buf_str(headers), found, value;
    while (pd_headers_next(&rest, &found, &value)) count += pd_str_is(found, name);
    return count;
}

bool pd_header_is(pd_str value, const char *text) { return value.data && strcasecmp(value.data, text) == 0; }
