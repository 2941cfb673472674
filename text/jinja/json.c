/* Values from JSON, and the tojson filter, which is Python's json.dumps. */
#include "base/json_writer.h"
#include "base/utf8.h"
#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

#include <math.h>

static pd_jj_value import_string(pd_jj_run *run, pd_str text) {
    if (text.size > INT32_MAX) pd_jj_exceed(run, "memory");
    pd_jj_allow_for_input(run, text.size);
    pd_jj_value string = pd_jj_scanned_string(text);
    if (!string.is_ascii && !pd_utf8_valid(text)) pd_jj_fail(run, "the input is not valid UTF-8");
    string.is_lasting = true;
    return string;
}

static pd_jj_value import_array(pd_jj_run *run, const json_t *array) {
    size_t count = json_array_size(array);
    pd_jj_value *items = pd_jj_allocate(run, count, sizeof *items);
    for (size_t i = 0; i < count; i++) items[i] = pd_jj_from_json(run, json_array_get(array, i));
    return pd_jj_sequence(PD_JJ_LIST, items, count);
}

static pd_jj_value import_object(pd_jj_run *run, const json_t *object) {
    pd_jj_value dict = pd_jj_new_dict(run, json_object_size(object));
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)object, key, member) {
        pd_jj_dict_put(run, dict.dict, import_string(run, pd_str_of(key)), pd_jj_from_json(run, member));
    }
    return dict;
}

pd_jj_value pd_jj_from_json(pd_jj_run *run, const json_t *json) {
    pd_jj_value value;
    pd_jj_allow_for_input(run, 8);
    pd_jj_enter(run);
    switch (json_typeof(json)) {
    case JSON_OBJECT: value = import_object(run, json); break;
    case JSON_ARRAY: value = import_array(run, json); break;
    case JSON_STRING: value = import_string(run, (pd_str){json_string_value(json), json_string_length(json)}); break;
    case JSON_INTEGER: value = pd_jj_int(json_integer_value(json)); break;
    case JSON_REAL: value = pd_jj_float(json_real_value(json)); break;
    case JSON_NULL: value = pd_jj_none(); break;
    default: value = pd_jj_bool(json_is_true(json));
    }
    pd_jj_leave(run);
    value.is_lasting = true;
    return value;
}

typedef struct {
    bool ensure_ascii, sort_keys, is_indented;
    pd_str indent, comma, colon;
} json_style;

static void put_ascii_only(pd_jj_run *run, pd_str text) {
    pd_jj_spend(run, text.size);
    for (size_t at = 0; at < text.size;) {
        uint32_t code = pd_jj_next_char(text, &at);
        if (code < 0x7f)
            pd_json_escape(&run->out, (pd_str){text.data + at - 1, 1});
        else if (code < 0x10000)
            pd_buf_printf(&run->out, "\\u%04x", code);
        else
            pd_buf_printf(&run->out, "\\u%04x\\u%04x", 0xd800 + ((code - 0x10000) >> 10), 0xdc00 + (code & 0x3ff));
    }
}

static void put_string(pd_jj_run *run, pd_str text, const json_style *style) {
    pd_jj_spend(run, text.size / 4);
    pd_jj_puts(run, "\"");
    if (style->ensure_ascii)
        put_ascii_only(run, text);
    else
        pd_json_escape(&run->out, text);
    pd_jj_check_output(run);
    pd_jj_puts(run, "\"");
}

static void put_scalar(pd_jj_run *run, pd_jj_value value) {
    if (value.kind == PD_JJ_NONE)
        pd_jj_puts(run, "null");
    else if (value.kind == PD_JJ_BOOL)
        pd_jj_puts(run, value.integer ? "true" : "false");
    else if (!pd_jj_is_number(value))
        pd_jj_fail_type(run, value, "something that JSON can hold");
    else if (value.kind == PD_JJ_FLOAT && !isfinite(value.real))
        pd_jj_puts(run, isnan(value.real) ? "NaN" : value.real > 0 ? "Infinity" : "-Infinity");
    else
        pd_jj_put_repr(run, value);
}

static void put_key(pd_jj_run *run, pd_jj_value key, const json_style *style) {
    if (key.kind == PD_JJ_STRING) {
        put_string(run, pd_jj_text(key), style);
    } else {
        pd_jj_puts(run, "\"");
        put_scalar(run, key);
        pd_jj_puts(run, "\"");
    }
    pd_jj_put(run, style->colon);
}

static void put_line_break(pd_jj_run *run, const json_style *style, int level) {
    if (!style->is_indented) return;
    pd_jj_puts(run, "\n");
    pd_jj_put_repeated(run, style->indent, level);
}

static void put_json(pd_jj_run *run, pd_jj_value value, const json_style *style, int level);

static void put_container(pd_jj_run *run, pd_jj_value container, const json_style *style, int level) {
    bool is_object = container.kind == PD_JJ_DICT;
    pd_jj_value list = pd_jj_to_list(run, container);
    if (is_object && style->sort_keys) list = pd_jj_sort(run, list, list.items, false);
    pd_jj_puts(run, is_object ? "{" : "[");
    for (size_t i = 0; i < list.size; i++) {
        if (i) pd_jj_put(run, style->comma);
        put_line_break(run, style, level + 1);
        pd_jj_value item = list.items[i];
        if (is_object) {
            put_key(run, item, style);
            item = style->sort_keys ? pd_jj_get_item(run, container, item) : container.dict->values[i];
        }
        put_json(run, item, style, level + 1);
    }
    if (list.size) put_line_break(run, style, level);
    pd_jj_puts(run, is_object ? "}" : "]");
}

static void put_json(pd_jj_run *run, pd_jj_value value, const json_style *style, int level) {
    pd_jj_enter(run);
    if (value.kind == PD_JJ_STRING)
        put_string(run, pd_jj_text(value), style);
    else if (value.kind == PD_JJ_LIST || value.kind == PD_JJ_TUPLE || value.kind == PD_JJ_DICT)
        put_container(run, value, style, level);
    else
        put_scalar(run, value);
    pd_jj_leave(run);
}

PD_JJ_BUILTIN(pd_jj_filter_tojson) {
    pd_jj_value indent = call->arg[1], separators = call->arg[2];
    json_style style = {
        .ensure_ascii = pd_jj_is_true(call->arg[0]),
        .sort_keys = pd_jj_is_true(call->arg[3]),
        .is_indented = pd_jj_is_given(indent),
        .comma = pd_str_of(pd_jj_is_given(indent) ? "," : ", "),
        .colon = pd_str_of(": "),
    };
    if (style.is_indented) style.indent = pd_jj_indentation(run, indent);
    if (pd_jj_is_given(separators)) {
        pd_jj_value both = pd_jj_unpack(run, separators, 2);
        style.comma = pd_jj_need_text(run, both.items[0]);
        style.colon = pd_jj_need_text(run, both.items[1]);
    }
    size_t start = run->out.size;
    put_json(run, self, &style, 0);
    return pd_jj_take(run, start);
}
