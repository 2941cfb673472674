#include "text/jinja/builtins.h"

#include <string.h>

const pd_jj_builtin *pd_jj_find_builtin(const pd_jj_builtin *table, pd_str name) {
    for (; table->name && name.size; table++)
        if (table->name[0] == name.data[0] && pd_str_is(name, table->name)) return table;
    return NULL;
}

const pd_jj_builtin *pd_jj_find_filter(pd_str name) {
    const pd_jj_builtin *found = pd_jj_find_builtin(pd_jj_text_filters, name);
    if (!found) found = pd_jj_find_builtin(pd_jj_sequence_filters, name);
    return found ? found : pd_jj_find_builtin(pd_jj_number_filters, name);
}

const pd_jj_builtin *pd_jj_find_test(pd_str name) { return pd_jj_find_builtin(pd_jj_tests, name); }

const pd_jj_builtin *pd_jj_find_method(pd_jj_kind kind, pd_str name) {
    switch (kind) {
    case PD_JJ_STRING: return pd_jj_find_builtin(pd_jj_string_methods, name);
    case PD_JJ_LIST: return pd_jj_find_builtin(pd_jj_list_methods, name);
    case PD_JJ_TUPLE:
    case PD_JJ_RANGE: return pd_jj_find_builtin(pd_jj_tuple_methods, name);
    case PD_JJ_DICT: return pd_jj_find_builtin(pd_jj_dict_methods, name);
    default: return NULL;
    }
}

void pd_jj_fail_unknown(pd_jj_run *run, pd_str name) {
    pd_jj_fail(run, "there is no filter or test named '%.*s'", PD_JJ_BRIEF(name));
}

pd_jj_value pd_jj_bind(pd_jj_run *run, const pd_jj_builtin *builtin, pd_jj_value self) {
    return (pd_jj_value){.kind = PD_JJ_FUNCTION, .function = PD_JJ_NEW(run, pd_jj_function, builtin, self)};
}

const pd_jj_value *pd_jj_find_named(pd_jj_run *run, pd_jj_arguments arguments, pd_jj_value name) {
    return arguments.named ? pd_jj_dict_find(run, arguments.named, name) : NULL;
}

pd_jj_value pd_jj_call_builtin(pd_jj_run *run, const pd_jj_builtin *builtin, pd_jj_value self,
                               pd_jj_arguments arguments) {
    pd_jj_call call = {.variant = builtin->variant};
    size_t n_by_position = 0, n_by_name = 0;
    const char *at = builtin->parameters;
    for (pd_jj_value *slot = call.arg; *at && *at != '*'; slot++) {
        pd_str name = {at, strcspn(at, "? ")};
        const pd_jj_value *given = NULL;
        if (n_by_position < arguments.list.size)
            given = &arguments.list.items[n_by_position++];
        else if ((given = pd_jj_find_named(run, arguments, pd_jj_string(name))))
            n_by_name++;
        if (given)
            *slot = *given;
        else if (at[name.size] != '?')
            pd_jj_fail(run, "%s needs the argument '%.*s'", builtin->name, PD_JJ_BRIEF(name));
        at += name.size + strspn(at + name.size, "? ");
    }
    call.rest = (pd_jj_arguments){pd_jj_part(arguments.list, n_by_position, arguments.list.size), arguments.named};
    if (!*at && (call.rest.list.size || (arguments.named && arguments.named->count > n_by_name)))
        pd_jj_fail(run, "%s was given an argument that it does not take", builtin->name);
    pd_jj_enter(run);
    pd_jj_value result = builtin->function(run, self, &call);
    pd_jj_leave(run);
    return result;
}

pd_jj_value pd_jj_call_method(pd_jj_run *run, pd_jj_value self, const char *name, pd_jj_call call) {
    const pd_jj_builtin *method = pd_jj_find_method(self.kind, pd_str_of(name));
    PD_ASSERT(method);
    call.variant = method->variant;
    return method->function(run, self, &call);
}
