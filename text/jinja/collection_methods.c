/* The methods of lists, tuples and dicts. Those that would change their object are listed too, because their names
 * hide a dict's keys: `message.update` is undefined even if there is such a key. */
#include "text/jinja/builtins.h"

static PD_JJ_BUILTIN(copy) { return self; }

static PD_JJ_BUILTIN(count) {
    int64_t found = 0;
    for (size_t i = 0; i < self.size; i++) found += pd_jj_equal(run, self.items[i], call->arg[0]);
    return pd_jj_int(found);
}

static PD_JJ_BUILTIN(index_of) {
    pd_jj_value part = pd_jj_slice(run, self, call->arg[1], call->arg[2], pd_jj_none());
    for (size_t i = 0; i < part.size; i++)
        if (pd_jj_equal(run, part.items[i], call->arg[0])) return pd_jj_int(part.items + i - self.items);
    pd_jj_fail(run, "the value is not in the %s", pd_jj_type_name(self));
}

static PD_JJ_BUILTIN(get) {
    const pd_jj_value *found = pd_jj_dict_find(run, self.dict, call->arg[0]);
    return found ? *found : pd_jj_or(call->arg[1], pd_jj_none());
}

static PD_JJ_BUILTIN(view) {
    const pd_jj_dict *dict = self.dict;
    const pd_jj_value *items = call->variant == PD_JJ_KEYS ? dict->keys : dict->values;
    if (call->variant == PD_JJ_ITEMS) items = pd_jj_dict_pairs(run, dict).items;
    return pd_jj_sequence((pd_jj_kind)call->variant, items, dict->count);
}

const pd_jj_builtin pd_jj_tuple_methods[] = {
    {"count", count, "value", 0},
    {"index", index_of, "value start? stop?", 0},
    {0},
};

const pd_jj_builtin pd_jj_list_methods[] = {
    {"count", count, "value", 0},
    {"index", index_of, "value start? stop?", 0},
    {"copy", copy, "", 0},
    {.name = "append"},
    {.name = "clear"},
    {.name = "extend"},
    {.name = "insert"},
    {.name = "pop"},
    {.name = "remove"},
    {.name = "reverse"},
    {.name = "sort"},
    {0},
};

const pd_jj_builtin pd_jj_dict_methods[] = {
    {"get", get, "key default?", 0},
    {"items", view, "", PD_JJ_ITEMS},
    {"keys", view, "", PD_JJ_KEYS},
    {"values", view, "", PD_JJ_VALUES},
    {"copy", copy, "", 0},
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};
