#include "text/jinja/value.h"

#include "base/utf8.h"
#include "text/jinja/interpreter.h"

pd_jj_value pd_jj_empty(pd_jj_kind kind) {
    static const pd_jj_value NOTHING[1];
    return pd_jj_sequence(kind, NOTHING, 0);
}

pd_jj_value pd_jj_pair(pd_jj_run *run, pd_jj_value first, pd_jj_value second) {
    pd_jj_value items[] = {first, second};
    return pd_jj_sequence(PD_JJ_TUPLE, pd_jj_clone(run, items, sizeof items), 2);
}

pd_jj_value pd_jj_generator(pd_jj_run *run, pd_jj_value list) {
    return (pd_jj_value){.kind = PD_JJ_GENERATOR, .remaining = pd_jj_clone(run, &list, sizeof list)};
}

pd_jj_value pd_jj_scanned_string(pd_str text) {
    uint8_t bits = 0;
    for (size_t i = 0; i < text.size; i++) bits |= (uint8_t)text.data[i];
    pd_jj_value string = pd_jj_string(text);
    string.is_ascii = bits < 0x80;
    return string;
}

pd_jj_value pd_jj_take(pd_jj_run *run, size_t start) {
    size_t size = run->out.size - start;
    const char *text = pd_jj_clone(run, pd_buf_str(&run->out).data + start, size);
    pd_buf_truncate(&run->out, start);
    return pd_jj_scanned_string((pd_str){text, size});
}

pd_jj_value pd_jj_part(pd_jj_value whole, size_t start, size_t end) {
    if (whole.kind == PD_JJ_STRING)
        whole.text += start;
    else
        whole.items += start;
    whole.size = (uint32_t)(end - start);
    return whole;
}

bool pd_jj_is_iterable(pd_jj_value value) {
    return (value.kind >= PD_JJ_STRING && value.kind <= PD_JJ_DICT) || value.kind == PD_JJ_UNDEFINED;
}

bool pd_jj_is_true(pd_jj_value value) {
    if (value.kind <= PD_JJ_NONE) return false;
    if (pd_jj_is_integer(value)) return value.integer != 0;
    if (value.kind == PD_JJ_FLOAT) return value.real != 0;
    if (value.kind == PD_JJ_STRING || pd_jj_has_items(value)) return value.size != 0;
    return value.kind != PD_JJ_DICT || value.dict->count != 0;
}

const char *pd_jj_type_name(pd_jj_value value) {
    static const char *const NAMES[] = {
        [PD_JJ_ABSENT] = "nothing",    [PD_JJ_UNDEFINED] = "Undefined",
        [PD_JJ_NONE] = "None",         [PD_JJ_BOOL] = "bool",
        [PD_JJ_INT] = "int",           [PD_JJ_FLOAT] = "float",
        [PD_JJ_STRING] = "str",        [PD_JJ_LIST] = "list",
        [PD_JJ_TUPLE] = "tuple",       [PD_JJ_RANGE] = "range",
        [PD_JJ_KEYS] = "dict_keys",    [PD_JJ_VALUES] = "dict_values",
        [PD_JJ_ITEMS] = "dict_items",  [PD_JJ_GENERATOR] = "generator",
        [PD_JJ_DICT] = "dict",         [PD_JJ_NAMESPACE] = "Namespace",
        [PD_JJ_LOOP] = "LoopContext",  [PD_JJ_MACRO] = "Macro",
        [PD_JJ_FUNCTION] = "function",
    };
    return NAMES[value.kind];
}

void pd_jj_need_defined(pd_jj_run *run, pd_jj_value value) {
    if (value.kind == PD_JJ_UNDEFINED) pd_jj_fail(run, "'%.*s' %s", PD_JJ_BRIEF(pd_jj_text(value)), value.complaint);
}

void pd_jj_fail_type(pd_jj_run *run, pd_jj_value value, const char *wanted) {
    pd_jj_need_defined(run, value);
    pd_jj_fail(run, "expected %s, got %s", wanted, pd_jj_type_name(value));
}

int64_t pd_jj_need_int(pd_jj_run *run, pd_jj_value value) {
    if (!pd_jj_is_integer(value)) pd_jj_fail_type(run, value, "an integer");
    return value.integer;
}

double pd_jj_need_real(pd_jj_run *run, pd_jj_value value) {
    if (!pd_jj_is_number(value)) pd_jj_fail_type(run, value, "a number");
    return value.kind == PD_JJ_FLOAT ? value.real : (double)value.integer;
}

pd_str pd_jj_need_text(pd_jj_run *run, pd_jj_value value) {
    if (value.kind != PD_JJ_STRING) pd_jj_fail_type(run, value, "a string");
    return pd_jj_text(value);
}

pd_jj_dict *pd_jj_need_dict(pd_jj_run *run, pd_jj_value value) {
    if (value.kind != PD_JJ_DICT) pd_jj_fail_type(run, value, "a mapping");
    return value.dict;
}

size_t pd_jj_length(pd_jj_run *run, pd_jj_value value) {
    if (value.kind == PD_JJ_STRING && !value.is_ascii) {
        pd_jj_spend(run, value.size / 16);
        return pd_utf8_count(pd_jj_text(value));
    }
    if (value.kind == PD_JJ_STRING || pd_jj_has_items(value)) return value.size;
    if (value.kind == PD_JJ_DICT) return value.dict->count;
    if (value.kind == PD_JJ_LOOP) return pd_jj_loop_length(run, value.loop);
    if (value.kind != PD_JJ_UNDEFINED) pd_jj_fail_type(run, value, "something with a length");
    return 0;
}

static pd_jj_value characters(pd_jj_run *run, pd_jj_value string) {
    size_t count = pd_jj_length(run, string);
    pd_jj_value *items = pd_jj_allocate(run, count, sizeof *items);
    for (size_t i = 0, at = 0; i < count; at += items[i++].size)
        items[i] = pd_jj_marked(pd_jj_part(string, at, at + pd_utf8_char_size(string.text[at])), false);
    return pd_jj_sequence(PD_JJ_LIST, items, count);
}

pd_jj_value pd_jj_to_list(pd_jj_run *run, pd_jj_value value) {
    if (value.kind == PD_JJ_LIST) return value;
    if (pd_jj_has_items(value)) return pd_jj_sequence(PD_JJ_LIST, value.items, value.size);
    if (value.kind == PD_JJ_DICT) return pd_jj_sequence(PD_JJ_LIST, value.dict->keys, value.dict->count);
    if (value.kind == PD_JJ_STRING) return characters(run, value);
    if (value.kind == PD_JJ_UNDEFINED) return pd_jj_empty(PD_JJ_LIST);
    if (value.kind != PD_JJ_GENERATOR) pd_jj_fail_type(run, value, "something to iterate over");
    pd_jj_value list = *value.remaining;
    *value.remaining = pd_jj_empty(PD_JJ_LIST);
    return list;
}
