/* The filters on lists, dicts and whatever else can be iterated over. */
#include "base/math.h"
#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"
#include "text/jinja/unicode.h"

enum { KEEPS_FAILURES = 1, BY_ATTRIBUTE = 2 };

static pd_jj_value split_at(pd_jj_run *run, pd_jj_value text, const char *separator) {
    if (text.kind == PD_JJ_STRING)
        return pd_jj_call_method(run, text, "split", (pd_jj_call){.arg = {pd_jj_cstring(separator)}});
    pd_jj_value parts = pd_jj_empty(PD_JJ_LIST);
    if (pd_jj_is_given(text)) pd_jj_push(run, &parts, text);
    return parts;
}

/* What an `attribute` argument such as "function.name" or "0" selects from each item; the items if there is none. */
static pd_jj_value select_from_each(pd_jj_run *run, pd_jj_value list, pd_jj_value attribute, pd_jj_value fallback) {
    pd_jj_value path = split_at(run, attribute, ".");
    pd_jj_value *picked = pd_jj_clone(run, list.items, list.size * sizeof *picked);
    for (size_t step = 0; step < path.size; step++) {
        pd_jj_value key = path.items[step];
        if (key.kind == PD_JJ_STRING && pd_jj_is_true(pd_jj_call_method(run, key, "isdigit", (pd_jj_call){0})))
            key = pd_jj_or(pd_jj_parse_int(run, pd_jj_text(key), 10), key);
        for (size_t i = 0; i < list.size; i++) {
            pd_jj_spend(run, 1);
            picked[i] = pd_jj_get_item(run, picked[i], key);
            if (picked[i].kind == PD_JJ_UNDEFINED && pd_jj_is_given(fallback)) picked[i] = fallback;
        }
    }
    return pd_jj_sequence(PD_JJ_LIST, picked, list.size);
}

static const pd_jj_value *folded(pd_jj_run *run, pd_jj_value keys, pd_jj_value case_sensitive) {
    if (pd_jj_is_true(case_sensitive)) return keys.items;
    pd_jj_value *lower = pd_jj_clone(run, keys.items, keys.size * sizeof *lower);
    for (size_t i = 0; i < keys.size; i++)
        if (lower[i].kind == PD_JJ_STRING) lower[i] = pd_jj_change_case(run, lower[i], PD_JJ_LOWER);
    return lower;
}

static const pd_jj_value *keys_of(pd_jj_run *run, pd_jj_value list, pd_jj_value attribute, pd_jj_value case_sensitive) {
    return folded(run, select_from_each(run, list, attribute, pd_jj_none()), case_sensitive);
}

static PD_JJ_BUILTIN(length) { return pd_jj_int((int64_t)pd_jj_length(run, self)); }
static PD_JJ_BUILTIN(to_list) { return pd_jj_to_list(run, self); }

static PD_JJ_BUILTIN(attribute) {
    pd_jj_need_text(run, call->arg[0]);
    return pd_jj_get_own_attribute(run, self, call->arg[0]);
}

static pd_jj_value no_item(const char *which) { return pd_jj_undefined(pd_str_of(which), "found the sequence empty"); }

static PD_JJ_BUILTIN(first) {
    pd_jj_value list = pd_jj_to_list(run, self.kind == PD_JJ_STRING ? pd_jj_head(run, self, 1) : self);
    if (!list.size) return no_item("first");
    if (self.kind == PD_JJ_GENERATOR) *self.remaining = pd_jj_part(list, 1, list.size);
    return list.items[0];
}

static PD_JJ_BUILTIN(last) {
    if (self.kind == PD_JJ_GENERATOR) pd_jj_fail_type(run, self, "a sequence");
    pd_jj_value sequence = self.kind == PD_JJ_STRING ? self : pd_jj_to_list(run, self);
    return sequence.size ? pd_jj_get_item(run, sequence, pd_jj_int(-1)) : no_item("last");
}

static PD_JJ_BUILTIN(reverse) {
    pd_jj_value reversed = pd_jj_slice(run, self.kind == PD_JJ_STRING ? self : pd_jj_to_list(run, self), pd_jj_none(),
                                       pd_jj_none(), pd_jj_int(-1));
    return self.kind == PD_JJ_STRING || self.kind == PD_JJ_GENERATOR ? reversed : pd_jj_generator(run, reversed);
}

static PD_JJ_BUILTIN(items) {
    return pd_jj_generator(run, self.kind == PD_JJ_UNDEFINED ? pd_jj_empty(PD_JJ_LIST)
                                                             : pd_jj_dict_pairs(run, pd_jj_need_dict(run, self)));
}

static PD_JJ_BUILTIN(join) {
    pd_jj_value list = select_from_each(run, pd_jj_to_list(run, self), call->arg[1], pd_jj_none());
    size_t start = run->out.size;
    pd_jj_spend(run, list.size);
    for (size_t i = 0; i < list.size; i++) {
        if (i && call->arg[0].kind != PD_JJ_ABSENT) pd_jj_put_str(run, call->arg[0]);
        pd_jj_put_str(run, list.items[i]);
    }
    return pd_jj_take(run, start);
}

static PD_JJ_BUILTIN(sum) {
    pd_jj_value list = select_from_each(run, pd_jj_to_list(run, self), call->arg[0], pd_jj_none());
    pd_jj_value total = pd_jj_or(call->arg[1], pd_jj_int(0));
    pd_jj_spend(run, list.size);
    for (size_t i = 0; i < list.size; i++) total = pd_jj_operate(run, PD_JJ_ADD, total, list.items[i]);
    return total;
}

static PD_JJ_BUILTIN(extreme) {
    pd_jj_value list = pd_jj_to_list(run, self);
    if (!list.size) return no_item(call->variant == PD_JJ_BELOW ? "min" : "max");
    const pd_jj_value *keys = keys_of(run, list, call->arg[1], call->arg[0]);
    size_t best = 0;
    for (size_t i = 1; i < list.size; i++)
        if (pd_jj_order(run, keys[i], keys[best]) == call->variant) best = i;
    return list.items[best];
}

/* Each key is a list, with one entry for each of the attributes that commas part. */
static PD_JJ_BUILTIN(sort) {
    pd_jj_value list = pd_jj_to_list(run, self), attributes = split_at(run, call->arg[2], ",");
    if (!attributes.size) pd_jj_push(run, &attributes, pd_jj_none());
    pd_jj_value *keys = pd_jj_allocate(run, list.size, sizeof *keys);
    for (size_t i = 0; i < list.size; i++) keys[i] = pd_jj_empty(PD_JJ_LIST);
    for (size_t column = 0; column < attributes.size; column++) {
        const pd_jj_value *entries = keys_of(run, list, attributes.items[column], call->arg[1]);
        for (size_t i = 0; i < list.size; i++) pd_jj_push(run, &keys[i], entries[i]);
    }
    return pd_jj_sort(run, list, keys, pd_jj_is_true(call->arg[0]));
}

static PD_JJ_BUILTIN(sort_dict) {
    pd_str by = pd_jj_need_text(run, pd_jj_or(call->arg[1], pd_jj_cstring("key")));
    if (!pd_str_is(by, "key") && !pd_str_is(by, "value")) pd_jj_fail(run, "dictsort sorts by key or by value");
    pd_jj_value pairs = pd_jj_dict_pairs(run, pd_jj_need_dict(run, self));
    return pd_jj_sort(run, pairs, keys_of(run, pairs, pd_jj_int(pd_str_is(by, "value")), call->arg[0]),
                      pd_jj_is_true(call->arg[2]));
}

static PD_JJ_BUILTIN(unique) {
    pd_jj_value list = pd_jj_to_list(run, self);
    const pd_jj_value *keys = keys_of(run, list, call->arg[1], call->arg[0]);
    pd_jj_dict *seen = pd_jj_new_dict(run, list.size).dict;
    for (size_t i = 0; i < list.size; i++)
        if (!pd_jj_dict_find(run, seen, keys[i])) pd_jj_dict_put(run, seen, keys[i], list.items[i]);
    return pd_jj_generator(run, pd_jj_sequence(PD_JJ_LIST, seen->values, seen->count));
}

static PD_JJ_BUILTIN(group_by) {
    pd_jj_value list = pd_jj_to_list(run, self), groups = pd_jj_empty(PD_JJ_LIST);
    list = pd_jj_sort(run, list, folded(run, select_from_each(run, list, call->arg[0], call->arg[1]), call->arg[2]),
                      false);
    pd_jj_value names = select_from_each(run, list, call->arg[0], call->arg[1]);
    const pd_jj_value *keys = folded(run, names, call->arg[2]);
    for (size_t start = 0, end = 1; start < list.size; start = end++) {
        while (end < list.size && pd_jj_equal(run, keys[start], keys[end])) end++;
        pd_jj_value group = pd_jj_pair(run, names.items[start], pd_jj_part(list, start, end));
        group.is_group = true;
        pd_jj_push(run, &groups, group);
    }
    return groups;
}

static int64_t need_positive(pd_jj_run *run, pd_jj_value value) {
    if (pd_jj_need_int(run, value) <= 0) pd_jj_fail(run, "expected a positive number");
    return value.integer;
}

static PD_JJ_BUILTIN(batch) {
    pd_jj_value list = pd_jj_to_list(run, self), rows = pd_jj_empty(PD_JJ_LIST);
    size_t size = (size_t)need_positive(run, call->arg[0]);
    for (size_t start = 0; start < list.size; start += size) {
        pd_jj_value row = pd_jj_part(list, start, PD_MIN(start + size, list.size));
        while (row.size < size && pd_jj_is_given(call->arg[1])) pd_jj_push(run, &row, call->arg[1]);
        pd_jj_push(run, &rows, row);
    }
    return pd_jj_generator(run, rows);
}

static PD_JJ_BUILTIN(slice) {
    pd_jj_value list = pd_jj_to_list(run, self), columns = pd_jj_empty(PD_JJ_LIST);
    size_t count = (size_t)need_positive(run, call->arg[0]), start = 0;
    for (size_t i = 0; i < count; i++) {
        bool is_longer = i < list.size % count;
        pd_jj_value column = pd_jj_part(list, start, start + list.size / count + is_longer);
        start += column.size;
        if (!is_longer && pd_jj_is_given(call->arg[1])) pd_jj_push(run, &column, call->arg[1]);
        pd_jj_push(run, &columns, column);
    }
    return pd_jj_generator(run, columns);
}

/* Applies the filter or test that the first argument names, with the other arguments. */
static pd_jj_value apply_to_each(pd_jj_run *run, pd_jj_value list, pd_jj_arguments arguments,
                                 const pd_jj_builtin *(*find)(pd_str name)) {
    if (!arguments.list.size) pd_jj_fail(run, "map needs a filter or an attribute");
    pd_str name = pd_jj_need_text(run, arguments.list.items[0]);
    const pd_jj_builtin *builtin = find(name);
    if (!builtin) pd_jj_fail_unknown(run, name);
    arguments.list = pd_jj_part(arguments.list, 1, arguments.list.size);
    pd_jj_value *results = pd_jj_allocate(run, list.size, sizeof *results);
    for (size_t i = 0; i < list.size; i++) results[i] = pd_jj_call_builtin(run, builtin, list.items[i], arguments);
    return pd_jj_sequence(PD_JJ_LIST, results, list.size);
}

/* map and select take anything false, none for one, as empty. */
static pd_jj_value list_or_empty(pd_jj_run *run, pd_jj_value value) {
    return pd_jj_is_true(value) ? pd_jj_to_list(run, value) : pd_jj_empty(PD_JJ_LIST);
}

static PD_JJ_BUILTIN(map) {
    pd_jj_value list = list_or_empty(run, self);
    if (!list.size) return pd_jj_generator(run, list);
    const pd_jj_value *path = pd_jj_find_named(run, call->rest, pd_jj_cstring("attribute"));
    if (!path || call->rest.list.size)
        return pd_jj_generator(run, apply_to_each(run, list, call->rest, pd_jj_find_filter));
    const pd_jj_value *fallback = pd_jj_find_named(run, call->rest, pd_jj_cstring("default"));
    return pd_jj_generator(run, select_from_each(run, list, *path, fallback ? *fallback : pd_jj_none()));
}

static PD_JJ_BUILTIN(choose) {
    pd_jj_value list = list_or_empty(run, self), kept = pd_jj_empty(PD_JJ_LIST);
    pd_jj_value verdicts =
        call->variant & BY_ATTRIBUTE ? select_from_each(run, list, call->arg[0], pd_jj_none()) : list;
    if (list.size && call->rest.list.size) verdicts = apply_to_each(run, verdicts, call->rest, pd_jj_find_test);
    pd_jj_spend(run, list.size);
    for (size_t i = 0; i < list.size; i++)
        if (pd_jj_is_true(verdicts.items[i]) == !(call->variant & KEEPS_FAILURES))
            pd_jj_push(run, &kept, list.items[i]);
    return pd_jj_generator(run, kept);
}

const pd_jj_builtin pd_jj_sequence_filters[] = {
    {"length", length, "", 0},
    {"count", length, "", 0},
    {"list", to_list, "", 0},
    {"attr", attribute, "name", 0},
    {"first", first, "", 0},
    {"last", last, "", 0},
    {"reverse", reverse, "", 0},
    {"items", items, "", 0},
    {"join", join, "d? attribute?", 0},
    {"sum", sum, "attribute? start?", 0},
    {"min", extreme, "case_sensitive? attribute?", PD_JJ_BELOW},
    {"max", extreme, "case_sensitive? attribute?", PD_JJ_ABOVE},
    {"sort", sort, "reverse? case_sensitive? attribute?", 0},
    {"dictsort", sort_dict, "case_sensitive? by? reverse?", 0},
    {"unique", unique, "case_sensitive? attribute?", 0},
    {"groupby", group_by, "attribute default? case_sensitive?", 0},
    {"batch", batch, "linecount fill_with?", 0},
    {"slice", slice, "slices fill_with?", 0},
    {"map", map, "*", 0},
    {"select", choose, "*", 0},
    {"reject", choose, "*", KEEPS_FAILURES},
    {"selectattr", choose, "attr *", BY_ATTRIBUTE},
    {"rejectattr", choose, "attr *", BY_ATTRIBUTE | KEEPS_FAILURES},
    {0},
};
