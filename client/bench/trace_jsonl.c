/* One object a line. Objects that were spread over lines, or put in an array, read the same. */
#include "client/bench/trace_rows.h"

#include "base/json_reader.h"
#include "base/math.h"

#include <errno.h>
#include <jansson.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { NUMBER_SIZE = 32 };

static bool read_id(const json_t *item, int64_t *id) {
    if (json_is_string(item)) {
        char *end = NULL;
        errno = 0;
        *id = strtoll(json_string_value(item), &end, 10);
        return !errno && end != json_string_value(item) && !*end;
    }
    double real = json_real_value(item);
    if (!json_is_number(item) || real != floor(real) || fabs(real) > 0x1p53) return false;
    *id = json_is_integer(item) ? json_integer_value(item) : (int64_t)real;
    return true;
}

static pd_status add_blocks(const json_t *ids, uint32_t line, pd_trace_rows *rows, pd_error *err) {
    if (json_is_null(ids)) return PD_OK;
    if (!json_is_array(ids)) return pd_fail(err, PD_INVALID, "line %u: hash_ids is not a list", line);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int64_t id = 0;
        if (!read_id(json_array_get(ids, i), &id))
            return pd_fail(err, PD_INVALID, "line %u: item %zu of hash_ids is not a whole number", line, i + 1);
        pd_buf_append(&rows->blocks, &id, sizeof id);
    }
    return PD_OK;
}

/* A real gets an exponent, so that its point cannot be taken for a mark between thousands. */
static pd_str cell_of(const json_t *value, char number[NUMBER_SIZE]) {
    if (json_is_string(value)) return (pd_str){json_string_value(value), json_string_length(value)};
    if (json_is_null(value)) return (pd_str){0};
    if (json_is_integer(value))
        snprintf(number, NUMBER_SIZE, "%lld", json_integer_value(value));
    else if (json_is_real(value))
        snprintf(number, NUMBER_SIZE, "%.16e", json_real_value(value));
    else
        return pd_str_of(json_is_boolean(value) ? json_is_true(value) ? "true" : "false" : "...");
    return pd_str_of(number);
}

static pd_status add_object(json_t *object, uint32_t line, pd_trace_rows *rows, pd_error *err) {
    pd_str cells[PD_REQUIRED_COLUMNS] = {0};
    char numbers[PD_REQUIRED_COLUMNS][NUMBER_SIZE];
    bool seen[PD_COLUMN_OTHER] = {0};
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(object, key, value) {
        pd_trace_column column = pd_trace_column_named(pd_str_of(key));
        if (column == PD_COLUMN_OTHER) continue;
        if (seen[column]) return pd_fail(err, PD_INVALID, "line %u: %s is given twice", line, key);
        seen[column] = true;
        if (column == PD_COLUMN_BLOCKS)
            PD_TRY(add_blocks(value, line, rows, err));
        else
            cells[column] = cell_of(value, numbers[column]);
    }
    return pd_trace_add_row(rows, line, cells, err);
}

static pd_status read_object(pd_str rest, uint32_t line, size_t *size, pd_trace_rows *rows, pd_error *err) {
    json_error_t cause;
    json_t *object;
    rest.size = PD_MIN(rest.size, INT_MAX);
    if (pd_json_read(rest, JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES, &object, &cause) == PD_NO_MEMORY)
        return pd_fail_no_memory(err);
    if (!object) return pd_fail(err, PD_INVALID, "line %u: not valid JSON: %s", line, cause.text);
    *size = (size_t)cause.position;
    pd_status status = add_object(object, line, rows, err);
    json_decref(object);
    return status;
}

/* Comments may be anywhere, and a title before the first row. The remains of a row are neither. */
static bool is_remark(pd_str line, bool before_rows) {
    line = pd_trace_trim(line);
    if (!line.size || pd_trace_is_comment(line)) return true;
    return before_rows && !memchr(line.data, '{', line.size) && !memchr(line.data, '}', line.size);
}

pd_status pd_trace_read_jsonl(pd_str text, pd_trace_rows *rows, pd_error *err) {
    uint32_t line = 1;
    for (size_t at = 0, size = 0; at < text.size; at += size) {
        pd_str rest = {text.data + at, text.size - at};
        size = 1;
        if (rest.data[0] == '{') {
            PD_TRY(read_object(rest, line, &size, rows, err));
        } else if (!rest.data[0] || !strchr(" \t\n[],", rest.data[0])) {
            const char *end = memchr(rest.data, '\n', rest.size);
            size = end ? (size_t)(end - rest.data) : rest.size;
            if (!is_remark((pd_str){rest.data, size}, !rows->rows.size))
                return pd_fail(err, PD_INVALID, "line %u: expected a JSON object", line);
        }
        for (size_t i = 0; i < size; i++) line += rest.data[i] == '\n';
    }
    return PD_OK;
}
