#include "text/jinja/interpreter.h"

typedef struct binding {
    uint32_t symbol;
    pd_jj_value value;
    struct binding *next;
} binding;

struct pd_jj_scope {
    const pd_jj_scope *outer;
    binding *first;
};

pd_jj_scope *pd_jj_new_scope(pd_jj_run *run, const pd_jj_scope *outer) {
    return PD_JJ_NEW(run, pd_jj_scope, .outer = outer);
}

static binding *find_binding(pd_jj_run *run, const pd_jj_scope *scope, uint32_t symbol) {
    binding *found = scope->first;
    size_t passed = 0;
    for (; found && found->symbol != symbol; found = found->next) passed++;
    pd_jj_spend(run, passed / 8);
    return found;
}

void pd_jj_define(pd_jj_run *run, pd_jj_scope *scope, uint32_t symbol, pd_jj_value value) {
    if (!scope) {
        run->globals[symbol] = value;
        return;
    }
    binding *known = find_binding(run, scope, symbol);
    if (known)
        known->value = value;
    else
        scope->first = PD_JJ_NEW(run, binding, symbol, value, scope->first);
}

pd_jj_value pd_jj_look_up(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *variable) {
    for (; scope; scope = scope->outer) {
        const binding *found = find_binding(run, scope, variable->symbol);
        if (found) return found->value;
        pd_jj_spend(run, 1);
    }
    return run->globals[variable->symbol];
}

void pd_jj_assign(pd_jj_run *run, pd_jj_scope *scope, const pd_jj_node *target, pd_jj_value value) {
    pd_jj_enter(run);
    if (target->kind == PD_JJ_NODE_VARIABLE) {
        pd_jj_define(run, scope, target->symbol, value);
    } else if (target->kind == PD_JJ_NODE_ATTRIBUTE) {
        pd_jj_value owner = pd_jj_look_up(run, scope, target->subject);
        if (owner.kind != PD_JJ_NAMESPACE) pd_jj_fail_type(run, owner, "a namespace to assign to");
        pd_jj_namespace_put(run, owner.dict, target->value, value);
    } else {
        size_t count = 0;
        for (const pd_jj_node *part = target->list; part; part = part->next) count++;
        const pd_jj_value *item = pd_jj_unpack(run, value, count).items;
        for (const pd_jj_node *part = target->list; part; part = part->next) pd_jj_assign(run, scope, part, *item++);
    }
    pd_jj_leave(run);
}
