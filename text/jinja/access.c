/* Attributes, items and slices. */
#include "base/math.h"
#include "base/utf8.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/unicode.h"

static const pd_jj_value ABSENT = {.kind = PD_JJ_ABSENT};

static pd_jj_value find_entry(pd_jj_run *run, const pd_jj_dict *dict, pd_jj_value key) {
    const pd_jj_value *found = pd_jj_is_hashable(run, key) ? pd_jj_dict_find(run, dict, key) : NULL;
    return found ? *found : ABSENT;
}

static pd_jj_value find_attribute(pd_jj_run *run, pd_jj_value object, pd_jj_value name) {
    pd_str text = pd_jj_text(name);
    if (object.kind == PD_JJ_NAMESPACE)
        return text.size && text.data[0] == '_' ? ABSENT : find_entry(run, object.dict, name);
    if (object.kind == PD_JJ_LOOP) return pd_jj_loop_attribute(run, object, text);
    if (object.is_group && object.size == 2 && pd_str_is(text, "grouper")) return object.items[0];
    if (object.is_group && object.size == 2 && pd_str_is(text, "list")) return object.items[1];
    const pd_jj_builtin *method = pd_jj_find_method(object.kind, text);
    if (!method) return ABSENT;
    if (!method->function) return pd_jj_undefined(text, "would change its object, which chat templates may not do");
    return pd_jj_bind(run, method, object);
}

/* Where a position, counted from the end if negative, falls in bytes or items. Strings are walked only that far.
 * `*is_inside` says whether the position had no need of clamping. */
static size_t offset_of(pd_jj_run *run, pd_jj_value sequence, int64_t position, bool *is_inside) {
    uint64_t distance = position < 0 ? 0 - (uint64_t)position : (uint64_t)position, walked = 0;
    size_t at = position < 0 ? sequence.size : 0;
    if (sequence.kind != PD_JJ_STRING || sequence.is_ascii) {
        walked = PD_MIN(distance, sequence.size);
        at = position < 0 ? at - walked : walked;
    } else {
        for (; position < 0 && walked < distance && at; walked++) pd_jj_previous_char(pd_jj_text(sequence), &at);
        for (; position > 0 && walked < distance && at < sequence.size; walked++)
            at += pd_utf8_char_size(sequence.text[at]);
        pd_jj_spend(run, walked / 4);
    }
    *is_inside = walked == distance && at < sequence.size;
    return at;
}

static pd_jj_value find_item(pd_jj_run *run, pd_jj_value object, pd_jj_value key) {
    if (object.kind == PD_JJ_DICT) return find_entry(run, object.dict, key);
    if (!pd_jj_is_indexed(object) || !pd_jj_is_integer(key)) return ABSENT;
    bool is_inside;
    size_t at = offset_of(run, object, key.integer, &is_inside);
    if (!is_inside) return ABSENT;
    return object.kind == PD_JJ_STRING ? pd_jj_part(object, at, at + pd_utf8_char_size(object.text[at]))
                                       : object.items[at];
}

static pd_jj_value or_undefined(pd_jj_run *run, pd_jj_value found, pd_jj_value object, pd_jj_value key) {
    if (found.kind != PD_JJ_ABSENT) return found;
    const char *complaint = "is missing";
    if (object.kind == PD_JJ_NONE)
        complaint = "was looked up in None";
    else if (pd_jj_is_indexed(object) && pd_jj_is_integer(key))
        complaint = "is out of range as an index";
    else if (object.kind == PD_JJ_STRING)
        complaint = "was looked up in a string";
    return pd_jj_undefined(key.kind == PD_JJ_STRING || pd_jj_is_integer(key) ? pd_jj_text(pd_jj_to_string(run, key))
                                                                             : pd_str_of(pd_jj_type_name(key)),
                           complaint);
}

pd_jj_value pd_jj_get_own_attribute(pd_jj_run *run, pd_jj_value object, pd_jj_value name) {
    pd_jj_need_defined(run, object);
    return or_undefined(run, find_attribute(run, object, name), object, name);
}

pd_jj_value pd_jj_get_attribute(pd_jj_run *run, pd_jj_value object, pd_jj_value name) {
    pd_jj_need_defined(run, object);
    pd_jj_value found = find_attribute(run, object, name);
    return or_undefined(run, found.kind == PD_JJ_ABSENT ? find_item(run, object, name) : found, object, name);
}

pd_jj_value pd_jj_get_item(pd_jj_run *run, pd_jj_value object, pd_jj_value key) {
    pd_jj_need_defined(run, object);
    pd_jj_value found = find_item(run, object, key);
    if (found.kind == PD_JJ_ABSENT && key.kind == PD_JJ_STRING) found = find_attribute(run, object, key);
    return or_undefined(run, found, object, key);
}

static int64_t clamp_bound(pd_jj_run *run, pd_jj_value bound, int64_t count, int64_t step) {
    int64_t position = pd_jj_need_int(run, bound), lowest = step < 0 ? -1 : 0;
    return position < 0 ? PD_MAX(position + count, lowest) : PD_MIN(position, count + lowest);
}

static pd_jj_value slice_in_steps(pd_jj_run *run, pd_jj_value object, pd_jj_value start, pd_jj_value stop,
                                  int64_t step) {
    pd_jj_value source = pd_jj_to_list(run, object),
                picked = pd_jj_empty(object.kind == PD_JJ_TUPLE ? PD_JJ_TUPLE : PD_JJ_LIST);
    int64_t count = source.size;
    step = PD_MAX(PD_MIN(step, count + 1), -count - 1);
    int64_t at = clamp_bound(run, pd_jj_or(start, pd_jj_int(step < 0 ? count : 0)), count, step);
    int64_t end = clamp_bound(run, pd_jj_or(stop, pd_jj_int(step < 0 ? -count - 1 : count)), count, step);
    size_t text_start = run->out.size;
    for (; step < 0 ? at > end : at < end; at += step) {
        if (object.kind == PD_JJ_STRING)
            pd_jj_put_str(run, source.items[at]);
        else
            pd_jj_push(run, &picked, source.items[at]);
    }
    return object.kind == PD_JJ_STRING ? pd_jj_marked(pd_jj_take(run, text_start), object.is_markup) : picked;
}

pd_jj_value pd_jj_slice(pd_jj_run *run, pd_jj_value object, pd_jj_value start, pd_jj_value stop, pd_jj_value step) {
    if (!pd_jj_is_indexed(object)) pd_jj_fail_type(run, object, "a string or list to slice");
    if (object.kind == PD_JJ_RANGE) object = pd_jj_to_list(run, object);
    int64_t stride = pd_jj_need_int(run, pd_jj_or(step, pd_jj_int(1)));
    if (stride == 0) pd_jj_fail(run, "a slice's step cannot be zero");
    if (stride != 1) return slice_in_steps(run, object, start, stop, stride);
    bool is_inside;
    size_t first = pd_jj_is_given(start) ? offset_of(run, object, pd_jj_need_int(run, start), &is_inside) : 0;
    size_t end = pd_jj_is_given(stop) ? offset_of(run, object, pd_jj_need_int(run, stop), &is_inside) : object.size;
    return pd_jj_part(object, first, PD_MAX(first, end));
}

pd_jj_value pd_jj_head(pd_jj_run *run, pd_jj_value string, int64_t count) {
    return pd_jj_slice(run, string, ABSENT, pd_jj_int(count), ABSENT);
}
