/* Statements. */
#include "text/jinja/interpreter.h"

static void execute_output(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node) {
    pd_jj_checkpoint checkpoint = pd_jj_checkpoint_now(run);
    pd_jj_put_str(run, pd_jj_evaluate(run, scope, node->subject));
    pd_jj_rewind(run, checkpoint);
}

static pd_jj_flow execute_if(pd_jj_run *run, pd_jj_scope *scope, const pd_jj_node *node) {
    for (const pd_jj_node *branch = node->list; branch; branch = branch->next)
        if (!branch->condition || pd_jj_is_true(pd_jj_evaluate(run, scope, branch->condition)))
            return pd_jj_execute(run, scope, branch->body);
    return PD_JJ_FLOW_ON;
}

static pd_jj_flow execute_with(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node) {
    pd_jj_scope *inner = pd_jj_new_scope(run, scope);
    for (const pd_jj_node *set = node->list; set; set = set->next)
        pd_jj_assign(run, inner, set->target, pd_jj_evaluate(run, scope, set->subject));
    return pd_jj_execute(run, inner, node->body);
}

pd_jj_flow pd_jj_execute(pd_jj_run *run, pd_jj_scope *scope, const pd_jj_node *body) {
    pd_jj_flow flow = PD_JJ_FLOW_ON;
    pd_jj_enter(run);
    for (const pd_jj_node *node = body; node && flow == PD_JJ_FLOW_ON; node = node->next) {
        run->line = node->line;
        switch (node->kind) {
        case PD_JJ_NODE_OUTPUT: execute_output(run, scope, node); break;
        case PD_JJ_NODE_SET: pd_jj_assign(run, scope, node->target, pd_jj_evaluate(run, scope, node->subject)); break;
        case PD_JJ_NODE_IF: flow = execute_if(run, scope, node); break;
        case PD_JJ_NODE_FOR: flow = pd_jj_run_loop(run, scope, node); break;
        case PD_JJ_NODE_WITH: flow = execute_with(run, scope, node); break;
        default: flow = node->kind == PD_JJ_NODE_BREAK ? PD_JJ_FLOW_BREAK : PD_JJ_FLOW_CONTINUE;
        }
    }
    pd_jj_leave(run);
    return flow;
}
