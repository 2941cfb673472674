/* Jansson's parser, made safe against running out of memory. Called directly, it then reports a syntax error, drops
 * bytes or aborts. */
#ifndef PD_BASE_JSON_READER_H
#define PD_BASE_JSON_READER_H

#include "base/buffer.h"

#include <jansson.h>

/* As json_loadb. `*out` is NULL after PD_INVALID and PD_NO_MEMORY, and `cause`, which may be NULL, describes either. */
pd_status pd_json_read(pd_str text, size_t flags, json_t **out, json_error_t *cause);

/* A JSON string's text; empty for any other value and for NULL. */
static inline pd_str pd_json_text(const json_t *value) {
    return (pd_str){json_is_string(value) ? json_string_value(value) : "", json_string_length(value)};
}

/* For skipping a string in text that has not been parsed. `text.size` if the string is not closed. */
static inline size_t pd_json_closing_quote(pd_str text, size_t opening) {
    size_t i = opening + 1;
    while (i < text.size && text.data[i] != '"') i += text.data[i] == '\\' ? 2 : 1;
    return i < text.size ? i : text.size;
}

#endif
