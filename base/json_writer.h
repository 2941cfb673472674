/* Streams compact JSON onto a buffer, and places the commas and colons itself.
 *
 *   pd_json json = {.out = &buf};
 *   pd_json_begin_object(&json);
 *   pd_json_int(pd_json_key(&json, "index"), 0);
 *   pd_json_str(pd_json_key(&json, "text"), piece);
 *   pd_json_end_object(&json);
 *
 * Nothing is allocated but the buffer, whose `failed` flag is the only error. Each top-level value takes a fresh
 * pd_json. The writer does not check that brackets match. */
#ifndef PD_BASE_JSON_WRITER_H
#define PD_BASE_JSON_WRITER_H

#include "base/buffer.h"

#include <stdint.h>

typedef struct {
    pd_buf *out;
    bool needs_comma;
} pd_json;

void pd_json_begin_object(pd_json *json);
void pd_json_end_object(pd_json *json);
void pd_json_begin_array(pd_json *json);
void pd_json_end_array(pd_json *json);

/* Both return `json`, ready for the member's value. */
pd_json *pd_json_key(pd_json *json, const char *key);
pd_json *pd_json_key_str(pd_json *json, pd_str key);

/* Invalid UTF-8 becomes U+FFFD. Other characters beyond ASCII are written as they are. */
void pd_json_str(pd_json *json, pd_str text);
/* NULL is written as null. */
void pd_json_string(pd_json *json, const char *text);
void pd_json_int(pd_json *json, int64_t value);
void pd_json_uint(pd_json *json, uint64_t value);
/* See pd_buf_put_double. JSON has no NaN or infinity: they are written as null. */
void pd_json_double(pd_json *json, double value);
void pd_json_float(pd_json *json, float value);
void pd_json_bool(pd_json *json, bool value);
void pd_json_null(pd_json *json);
/* JSON made elsewhere: one value or, inside an object, one or more whole members. */
void pd_json_raw(pd_json *json, pd_str text);

/* Appends what pd_json_str puts between the quotes. */
void pd_json_escape(pd_buf *out, pd_str text);

/* Append the shortest decimal that reads back as `value`, laid out as Python's repr does: 0.1, 3.0, 1e-05, 1e+16, nan,
 * -inf. */
void pd_buf_put_double(pd_buf *out, double value);
void pd_buf_put_float(pd_buf *out, float value);

#endif
