/* The for tag and its `loop` variable. */
#include "text/jinja/interpreter.h"

/* A loop's condition is tested as late as Jinja tests it, for the body may change a namespace that it reads. */
struct pd_jj_loop {
    const pd_jj_node *node;
    const pd_jj_scope *scope;
    pd_jj_value source;
    uint32_t *accepted; /* positions in `source`; NULL if there is no condition */
    uint32_t n_tested, n_accepted;
    uint32_t index, depth;
    pd_jj_value last_changed;
};

/* Tests items until there is one for pass `index`. */
static bool reaches(pd_jj_run *run, pd_jj_loop *loop, size_t index) {
    while (loop->n_accepted <= index && loop->n_tested < loop->source.size) {
        uint32_t position = loop->n_tested++;
        pd_jj_checkpoint checkpoint = pd_jj_checkpoint_now(run);
        pd_jj_scope *scope = pd_jj_new_scope(run, loop->scope);
        pd_jj_assign(run, scope, loop->node->target, loop->source.items[position]);
        if (pd_jj_is_true(pd_jj_evaluate(run, scope, loop->node->condition)))
            loop->accepted[loop->n_accepted++] = position;
        pd_jj_rewind(run, checkpoint);
    }
    return index < loop->n_accepted;
}

static pd_jj_value item_at(const pd_jj_loop *loop, size_t index) {
    return loop->source.items[loop->accepted ? loop->accepted[index] : index];
}

static pd_jj_flow run_over(pd_jj_run *run, const pd_jj_scope *outer, const pd_jj_node *node, pd_jj_value iterable,
                           uint32_t depth) {
    pd_jj_loop *loop = PD_JJ_NEW(run, pd_jj_loop, .node = node, .scope = outer, .source = pd_jj_to_list(run, iterable),
                                 .depth = depth);
    if (node->condition)
        loop->accepted = pd_jj_allocate(run, loop->source.size, sizeof *loop->accepted);
    else
        loop->n_tested = loop->n_accepted = loop->source.size;
    bool finished_a_pass = false; /* Jinja runs `else` unless some pass got to the end of the body */
    pd_jj_flow flow = PD_JJ_FLOW_ON;
    for (uint32_t index = 0; flow != PD_JJ_FLOW_BREAK && reaches(run, loop, index); index++) {
        loop->index = index;
        pd_jj_checkpoint checkpoint = pd_jj_checkpoint_now(run);
        pd_jj_scope *scope = pd_jj_new_scope(run, outer);
        pd_jj_define(run, scope, PD_JJ_SYMBOL_LOOP, (pd_jj_value){.kind = PD_JJ_LOOP, .loop = loop});
        pd_jj_assign(run, scope, node->target, item_at(loop, index));
        flow = pd_jj_execute(run, scope, node->body);
        finished_a_pass = finished_a_pass || flow == PD_JJ_FLOW_ON;
        pd_jj_rewind(run, checkpoint);
    }
    return finished_a_pass ? PD_JJ_FLOW_ON : pd_jj_execute(run, pd_jj_new_scope(run, outer), node->otherwise);
}

pd_jj_flow pd_jj_run_loop(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node) {
    return run_over(run, scope, node, pd_jj_evaluate(run, scope, node->subject), 0);
}

pd_jj_value pd_jj_call_loop(pd_jj_run *run, const pd_jj_loop *loop, pd_jj_arguments arguments) {
    if (!loop->node->is_recursive) pd_jj_fail(run, "only a loop marked recursive can be called");
    if (arguments.list.size != 1 || arguments.named) pd_jj_fail(run, "loop takes one argument");
    size_t start = run->out.size;
    run_over(run, loop->scope, loop->node, arguments.list.items[0], loop->depth + 1);
    return pd_jj_take(run, start);
}

size_t pd_jj_loop_length(pd_jj_run *run, pd_jj_loop *loop) {
    reaches(run, loop, SIZE_MAX);
    return loop->n_accepted;
}

static PD_JJ_BUILTIN(cycle) {
    pd_jj_value choices = call->rest.list;
    if (!choices.size) pd_jj_fail(run, "loop.cycle needs something to cycle through");
    return choices.items[self.loop->index % choices.size];
}

static PD_JJ_BUILTIN(changed) {
    if (pd_jj_equal(run, self.loop->last_changed, call->rest.list)) return pd_jj_bool(false);
    self.loop->last_changed = call->rest.list;
    run->n_escapes++;
    return pd_jj_bool(true);
}

pd_jj_value pd_jj_loop_attribute(pd_jj_run *run, pd_jj_value self, pd_str name) {
    static const pd_jj_builtin METHODS[] = {{"cycle", cycle, "*", 0}, {"changed", changed, "*", 0}, {0}};
    pd_jj_loop *loop = self.loop;
    int64_t index = loop->index;
    if (pd_str_is(name, "index0")) return pd_jj_int(index);
    if (pd_str_is(name, "index")) return pd_jj_int(index + 1);
    if (pd_str_is(name, "first")) return pd_jj_bool(index == 0);
    if (pd_str_is(name, "last")) return pd_jj_bool(!reaches(run, loop, (size_t)index + 1));
    if (pd_str_is(name, "length")) return pd_jj_int((int64_t)pd_jj_loop_length(run, loop));
    if (pd_str_is(name, "revindex")) return pd_jj_int((int64_t)pd_jj_loop_length(run, loop) - index);
    if (pd_str_is(name, "revindex0")) return pd_jj_int((int64_t)pd_jj_loop_length(run, loop) - index - 1);
    if (pd_str_is(name, "depth")) return pd_jj_int(loop->depth + 1);
    if (pd_str_is(name, "depth0")) return pd_jj_int(loop->depth);
    if (pd_str_is(name, "previtem") && index > 0) return item_at(loop, (size_t)index - 1);
    if (pd_str_is(name, "nextitem") && reaches(run, loop, (size_t)index + 1)) return item_at(loop, (size_t)index + 1);
    const pd_jj_builtin *method = pd_jj_find_builtin(METHODS, name);
    return method ? pd_jj_bind(run, method, self) : (pd_jj_value){.kind = PD_JJ_ABSENT};
}
