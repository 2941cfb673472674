/* Calling a macro. It takes a caller, or arguments beyond its parameters, only if its body mentions caller, varargs or
 * kwargs. */
#include "text/jinja/interpreter.h"

static bool mentions(const pd_jj_node *macro, uint32_t symbol) { return macro->special_names >> symbol & 1; }

/* Returns how many arguments were taken by position. */
static size_t bind_parameters(pd_jj_run *run, pd_jj_scope *scope, const pd_jj_node *macro, pd_jj_arguments arguments) {
    size_t taken = 0;
    for (const pd_jj_node *parameter = macro->list; parameter; parameter = parameter->next) {
        const pd_jj_value *given = taken < arguments.list.size ? &arguments.list.items[taken++]
                                                               : pd_jj_find_named(run, arguments, parameter->value);
        pd_jj_value value =
            given ? *given : pd_jj_undefined(pd_jj_text(parameter->value), "was not passed to the macro");
        pd_jj_define(run, scope, parameter->symbol, value);
        if (!given && parameter->operand)
            pd_jj_define(run, scope, parameter->symbol, pd_jj_evaluate(run, scope, parameter->operand));
    }
    return taken;
}

static bool is_taken_by_name(pd_jj_run *run, const pd_jj_node *macro, size_t taken_by_position, pd_jj_value name) {
    size_t position = 0;
    for (const pd_jj_node *parameter = macro->list; parameter; parameter = parameter->next)
        if (position++ >= taken_by_position && pd_jj_equal(run, parameter->value, name)) return true;
    return mentions(macro, PD_JJ_SYMBOL_CALLER) && pd_str_is(pd_jj_text(name), "caller");
}

static void bind_kwargs(pd_jj_run *run, pd_jj_scope *scope, const pd_jj_node *macro, const pd_jj_dict *named,
                        size_t taken) {
    pd_jj_value rest = pd_jj_new_dict(run, 0);
    for (size_t i = 0; named && i < named->count; i++)
        if (!is_taken_by_name(run, macro, taken, named->keys[i]))
            pd_jj_dict_put(run, rest.dict, named->keys[i], named->values[i]);
    if (mentions(macro, PD_JJ_SYMBOL_KWARGS))
        pd_jj_define(run, scope, PD_JJ_SYMBOL_KWARGS, rest);
    else if (rest.dict->count)
        pd_jj_fail(run, "the macro '%.*s' takes no argument '%.*s'", PD_JJ_BRIEF(pd_jj_text(macro->value)),
                   PD_JJ_BRIEF(pd_jj_text(rest.dict->keys[0])));
}

pd_jj_value pd_jj_call_macro(pd_jj_run *run, const pd_jj_macro *macro, pd_jj_arguments arguments) {
    const pd_jj_node *node = macro->node;
    pd_jj_checkpoint checkpoint = pd_jj_checkpoint_now(run);
    pd_jj_scope *scope = pd_jj_new_scope(run, macro->scope);
    size_t taken = bind_parameters(run, scope, node, arguments);
    bind_kwargs(run, scope, node, arguments.named, taken);
    if (mentions(node, PD_JJ_SYMBOL_VARARGS))
        pd_jj_define(run, scope, PD_JJ_SYMBOL_VARARGS,
                     pd_jj_sequence(PD_JJ_TUPLE, arguments.list.items + taken, arguments.list.size - taken));
    else if (taken < arguments.list.size)
        pd_jj_fail(run, "the macro '%.*s' takes at most %zu arguments", PD_JJ_BRIEF(pd_jj_text(node->value)), taken);
    if (mentions(node, PD_JJ_SYMBOL_CALLER)) {
        const pd_jj_value *caller = pd_jj_find_named(run, arguments, pd_jj_cstring("caller"));
        pd_jj_define(run, scope, PD_JJ_SYMBOL_CALLER,
                     caller ? *caller : pd_jj_undefined(pd_str_of("caller"), "is undefined"));
    }
    size_t start = run->out.size;
    pd_jj_execute(run, scope, node->body);
    pd_jj_rewind(run, checkpoint);
    return pd_jj_take(run, start);
}
