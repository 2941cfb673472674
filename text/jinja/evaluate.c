/* Expressions. */
#include "text/jinja/interpreter.h"

static pd_jj_value evaluate_sequence(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node) {
    pd_jj_value sequence = node->value;
    for (const pd_jj_node *item = node->list; item; item = item->next)
        pd_jj_push(run, &sequence, pd_jj_evaluate(run, scope, item));
    return sequence;
}

static pd_jj_value evaluate_dict(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node) {
    pd_jj_value dict = pd_jj_new_dict(run, 0);
    for (const pd_jj_node *key = node->list; key; key = key->next->next) {
        pd_jj_value key_value = pd_jj_evaluate(run, scope, key);
        pd_jj_dict_put(run, dict.dict, key_value, pd_jj_evaluate(run, scope, key->next));
    }
    return dict;
}

static pd_jj_value evaluate_comparisons(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *link,
                                        pd_jj_value left) {
    for (; link; link = link->next) {
        pd_jj_value right = pd_jj_evaluate(run, scope, link->operand);
        if (!pd_jj_is_true(pd_jj_operate(run, link->op, left, right))) return pd_jj_bool(false);
        left = right;
    }
    return pd_jj_bool(true);
}

static pd_jj_value evaluate_slice(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *bound,
                                  pd_jj_value subject) {
    pd_jj_value start = pd_jj_evaluate(run, scope, bound), stop = pd_jj_evaluate(run, scope, bound->next);
    return pd_jj_slice(run, subject, start, stop, pd_jj_evaluate(run, scope, bound->next->next));
}

static void add_named(pd_jj_run *run, pd_jj_arguments *arguments, pd_jj_value name, pd_jj_value value) {
    if (!arguments->named) arguments->named = pd_jj_new_dict(run, 0).dict;
    pd_str text = pd_jj_need_text(run, name);
    if (pd_jj_dict_find(run, arguments->named, name))
        pd_jj_fail(run, "the argument '%.*s' is given twice", PD_JJ_BRIEF(text));
    pd_jj_dict_put(run, arguments->named, name, value);
}

static pd_jj_arguments evaluate_arguments(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node) {
    pd_jj_arguments arguments = {.list = pd_jj_empty(PD_JJ_LIST)};
    for (; node; node = node->next) {
        if (node->kind == PD_JJ_NODE_KEYWORD) {
            add_named(run, &arguments, node->value, pd_jj_evaluate(run, scope, node->subject));
        } else if (node->kind == PD_JJ_NODE_SPREAD) {
            arguments.list =
                pd_jj_concat(run, arguments.list, pd_jj_to_list(run, pd_jj_evaluate(run, scope, node->subject)));
        } else if (node->kind == PD_JJ_NODE_SPREAD_NAMED) {
            const pd_jj_dict *dict = pd_jj_need_dict(run, pd_jj_evaluate(run, scope, node->subject));
            for (size_t i = 0; i < dict->count; i++) add_named(run, &arguments, dict->keys[i], dict->values[i]);
        } else {
            pd_jj_push(run, &arguments.list, pd_jj_evaluate(run, scope, node));
        }
    }
    return arguments;
}

static pd_jj_value evaluate_call(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node,
                                 pd_jj_value subject) {
    pd_jj_arguments arguments = evaluate_arguments(run, scope, node->list);
    run->line = node->line;
    if (node->kind == PD_JJ_NODE_APPLY) {
        if (!node->builtin) pd_jj_fail_unknown(run, pd_jj_text(node->value));
        return pd_jj_call_builtin(run, node->builtin, subject, arguments);
    }
    if (subject.kind == PD_JJ_MACRO) return pd_jj_call_macro(run, subject.macro, arguments);
    if (subject.kind == PD_JJ_LOOP) return pd_jj_call_loop(run, subject.loop, arguments);
    if (subject.kind != PD_JJ_FUNCTION) pd_jj_fail_type(run, subject, "something to call");
    return pd_jj_call_builtin(run, subject.function->builtin, subject.function->self, arguments);
}

/* The kinds that begin by evaluating their subject. */
static pd_jj_value evaluate_on(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node, pd_jj_value subject) {
    run->line = node->line;
    switch (node->kind) {
    case PD_JJ_NODE_ATTRIBUTE: return pd_jj_get_attribute(run, subject, node->value);
    case PD_JJ_NODE_ITEM: return pd_jj_get_item(run, subject, pd_jj_evaluate(run, scope, node->operand));
    case PD_JJ_NODE_SLICE: return evaluate_slice(run, scope, node->list, subject);
    case PD_JJ_NODE_NOT: return pd_jj_bool(!pd_jj_is_true(subject));
    case PD_JJ_NODE_SIGN: return pd_jj_negate(run, node->op == PD_JJ_SUBTRACT ? subject : pd_jj_negate(run, subject));
    case PD_JJ_NODE_BINARY: return pd_jj_operate(run, node->op, subject, pd_jj_evaluate(run, scope, node->operand));
    case PD_JJ_NODE_COMPARE: return evaluate_comparisons(run, scope, node->list, subject);
    case PD_JJ_NODE_AND: return pd_jj_is_true(subject) ? pd_jj_evaluate(run, scope, node->operand) : subject;
    case PD_JJ_NODE_OR: return pd_jj_is_true(subject) ? subject : pd_jj_evaluate(run, scope, node->operand);
    default: return evaluate_call(run, scope, node, subject);
    }
}

static pd_jj_value evaluate_choice(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node) {
    const pd_jj_node *chosen =
        pd_jj_is_true(pd_jj_evaluate(run, scope, node->condition)) ? node->subject : node->otherwise;
    return chosen ? pd_jj_evaluate(run, scope, chosen)
                  : pd_jj_undefined(pd_str_of("else"), "is missing from an inline if");
}

static pd_jj_value capture(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *body) {
    size_t start = run->out.size;
    pd_jj_execute(run, pd_jj_new_scope(run, scope), body);
    return pd_jj_take(run, start);
}

pd_jj_value pd_jj_evaluate(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node) {
    pd_jj_value value;
    pd_jj_enter(run);
    switch (node->kind) {
    case PD_JJ_NODE_CONSTANT: value = node->value; break;
    case PD_JJ_NODE_VARIABLE: value = pd_jj_look_up(run, scope, node); break;
    case PD_JJ_NODE_SEQUENCE: value = evaluate_sequence(run, scope, node); break;
    case PD_JJ_NODE_DICT: value = evaluate_dict(run, scope, node); break;
    case PD_JJ_NODE_CHOICE: value = evaluate_choice(run, scope, node); break;
    case PD_JJ_NODE_CAPTURE: value = capture(run, scope, node->body); break;
    case PD_JJ_NODE_MACRO:
        value = (pd_jj_value){.kind = PD_JJ_MACRO, .macro = PD_JJ_NEW(run, pd_jj_macro, node, scope)};
        break;
    default: value = evaluate_on(run, scope, node, pd_jj_evaluate(run, scope, node->subject));
    }
    pd_jj_leave(run);
    return value;
}
