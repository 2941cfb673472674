/* Walks the tree. A loop's pass, a macro's call and a block each have a scope; `if` has none. */
#ifndef PD_TEXT_JINJA_INTERPRETER_H
#define PD_TEXT_JINJA_INTERPRETER_H

#include "text/jinja/tree.h"

/* scope.c. NULL is the top level, whose variables are run->globals. */
typedef struct pd_jj_scope pd_jj_scope;
pd_jj_scope *pd_jj_new_scope(pd_jj_run *run, const pd_jj_scope *outer);
void pd_jj_define(pd_jj_run *run, pd_jj_scope *scope, uint32_t symbol, pd_jj_value value);
pd_jj_value pd_jj_look_up(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *variable);
void pd_jj_assign(pd_jj_run *run, pd_jj_scope *scope, const pd_jj_node *target, pd_jj_value value);

/* evaluate.c */
pd_jj_value pd_jj_evaluate(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node);

/* execute.c */
typedef enum { PD_JJ_FLOW_ON, PD_JJ_FLOW_BREAK, PD_JJ_FLOW_CONTINUE } pd_jj_flow;
pd_jj_flow pd_jj_execute(pd_jj_run *run, pd_jj_scope *scope, const pd_jj_node *body);

/* macro.c */
typedef struct pd_jj_macro {
    const pd_jj_node *node;
    const pd_jj_scope *scope; /* where it was defined */
} pd_jj_macro;
pd_jj_value pd_jj_call_macro(pd_jj_run *run, const pd_jj_macro *macro, pd_jj_arguments arguments);

/* loop.c */
typedef struct pd_jj_loop pd_jj_loop;
pd_jj_flow pd_jj_run_loop(pd_jj_run *run, const pd_jj_scope *scope, const pd_jj_node *node);
/* `loop(items)` in a recursive loop. */
pd_jj_value pd_jj_call_loop(pd_jj_run *run, const pd_jj_loop *loop, pd_jj_arguments arguments);
size_t pd_jj_loop_length(pd_jj_run *run, pd_jj_loop *loop);
/* PD_JJ_ABSENT if there is none of that name. */
pd_jj_value pd_jj_loop_attribute(pd_jj_run *run, pd_jj_value self, pd_str name);

#endif
