#include "text/jinja/jinja.h"

#include "text/jinja/interpreter.h"

#include <stdlib.h>

static void compile(pd_jj_run *run, void *context) {
    pd_jinja *jinja = context;
    jinja->source.data = pd_jj_clone(run, jinja->source.data, jinja->source.size);
    pd_jj_parse(run, jinja);
}

pd_status pd_jinja_compile(pd_str source, pd_jinja **out, pd_error *err) {
    pd_jinja *jinja = calloc(1, sizeof *jinja);
    if (!jinja) return pd_fail_no_memory(err);
    jinja->source = source;
    pd_jj_run run;
    pd_status status = pd_jj_protect(&run, compile, jinja, err);
    jinja->arena = run.arena;
    pd_buf_free(&run.out);
    if (status == PD_OK)
        *out = jinja;
    else
        pd_jinja_free(jinja);
    return status;
}

void pd_jinja_free(pd_jinja *jinja) {
    if (!jinja) return;
    pd_jj_arena_free(&jinja->arena);
    free(jinja);
}

pd_str pd_jinja_source(const pd_jinja *jinja) { return jinja->source; }

typedef struct {
    const pd_jinja *jinja;
    const json_t *variables;
} render_job;

static void render(pd_jj_run *run, void *context) {
    const render_job *job = context;
    const pd_jj_dict *symbols = job->jinja->symbols;
    run->globals = pd_jj_allocate(run, symbols->count, sizeof *run->globals);
    for (size_t i = 0; i < symbols->count; i++) {
        pd_str name = pd_jj_text(symbols->keys[i]);
        const pd_jj_builtin *function = pd_jj_find_builtin(pd_jj_global_functions, name);
        run->globals[i] = function ? pd_jj_bind(run, function, pd_jj_none()) : pd_jj_undefined(name, "is undefined");
    }
    const char *name;
    json_t *variable;
    json_object_foreach((json_t *)job->variables, name, variable) {
        const pd_jj_value *symbol = pd_jj_dict_find(run, symbols, pd_jj_cstring(name));
        if (symbol) run->globals[symbol->integer] = pd_jj_from_json(run, variable);
    }
    pd_jj_execute(run, NULL, job->jinja->body);
}

pd_status pd_jinja_render(const pd_jinja *jinja, const json_t *variables, pd_buf *out, pd_jinja_cause *cause,
                          pd_error *err) {
    pd_jj_run run;
    pd_status status = pd_jj_protect(&run, render, &(render_job){jinja, variables}, err);
    pd_jj_arena_free(&run.arena);
    if (cause) *cause = run.cause;
    if (status == PD_OK) pd_buf_append(out, run.out.data, run.out.size);
    pd_buf_free(&run.out);
    return status == PD_OK && out->failed ? pd_fail_no_memory(err) : status;
}
