/* The ways to run a plan: once, in three calls, against the clock, and as a graph. */
#include "attention/sdpa/desc.h"
#include "attention/sdpa/plan.h"
#include "base/clock.h"
#include "base/math.h"

#include <math.h>
#include <stdlib.h>

enum { WORKSPACE_ALIGNMENT = 256 };
enum { TUNING_ROUNDS = 3, TUNING_ROUND_NS = 2000000, MAX_TUNING_RUNS = 256 };

/* A kernel with checked arguments. */
typedef struct {
    const pd_sdpa_backend_ops *backend;
    const void *kernel;
    pd_sdpa_args args;
    void *workspace;
} call;

static pd_status queue_call(void *context, pd_sdpa_stream stream, pd_error *err) {
    const call *c = context;
    return c->backend->execute(c->kernel, &c->args, c->workspace, stream, err);
}

size_t pd_sdpa_workspace_bytes(const pd_sdpa_plan *plan) {
    return plan->kernel ? plan->backend->workspace_bytes(plan->kernel) : 0;
}

static pd_status bind(const pd_sdpa_plan *plan, const pd_sdpa_args *args, void *workspace, call *out, pd_error *err) {
    if (!plan->kernel) return pd_fail(err, PD_INVALID, "the plan has no selected engine: build one first");
    const size_t bytes = pd_sdpa_workspace_bytes(plan);
    if (bytes && (!workspace || (uintptr_t)workspace % WORKSPACE_ALIGNMENT))
        return pd_fail(err, PD_INVALID, "the plan needs a workspace of %zu bytes, aligned to %d", bytes,
                       WORKSPACE_ALIGNMENT);
    *out = (call){plan->backend, plan->kernel, *args, workspace};
    return pd_sdpa_complete_args(&plan->desc, &out->args, err);
}

static pd_status execute(const pd_sdpa_plan *plan, const pd_sdpa_args *args, void *workspace, pd_sdpa_stream stream,
                         pd_error *err) {
    call c;
    PD_TRY(bind(plan, args, workspace, &c, err));
    return queue_call(&c, stream, err);
}

pd_sdpa_status pd_sdpa_execute(const pd_sdpa_plan *plan, const pd_sdpa_args *args, void *workspace,
                               pd_sdpa_stream stream) {
    PD_SDPA_NEED(plan);
    PD_SDPA_NEED(args);
    return pd_sdpa_result(execute(plan, args, workspace, stream, pd_sdpa_error()));
}

static pd_status execute_with_own_workspace(const pd_sdpa_plan *plan, const pd_sdpa_args *args, pd_sdpa_stream stream,
                                            pd_error *err) {
    pd_sdpa_platform *platform = plan->platform;
    const size_t bytes = pd_sdpa_workspace_bytes(plan);
    void *workspace = NULL;
    if (bytes) PD_TRY(platform->ops->borrow(platform, bytes, stream, &workspace, err));
    pd_status status = execute(plan, args, workspace, stream, err);
    if (bytes) platform->ops->give_back(platform, workspace, stream);
    return status;
}

pd_sdpa_status pd_sdpa_run(pd_sdpa_context *context, const pd_sdpa_desc *desc, const pd_sdpa_args *args,
                           pd_sdpa_stream stream) {
    PD_SDPA_NEED(args);
    pd_sdpa_plan *plan;
    pd_sdpa_status status = pd_sdpa_get_plan(context, desc, PD_SDPA_AUTO, &plan);
    if (status == PD_SDPA_OK) status = pd_sdpa_result(execute_with_own_workspace(plan, args, stream, pd_sdpa_error()));
    pd_sdpa_release(plan);
    return status;
}

/* ---------------------------------------------------------------- autotuning */

static pd_status time_runs(pd_sdpa_platform *platform, call *c, uint64_t n_runs, pd_sdpa_stream stream,
                           uint64_t *each_ns, pd_error *err) {
    PD_TRY(platform->ops->synchronize(platform, stream, err));
    const uint64_t start_ns = pd_now_ns();
    for (uint64_t i = 0; i < n_runs; i++) PD_TRY(queue_call(c, stream, err));
    PD_TRY(platform->ops->synchronize(platform, stream, err));
    *each_ns = PD_MAX((pd_now_ns() - start_ns) / n_runs, 1);
    return PD_OK;
}

/* A first run warms up, and each round sizes the next so that waiting for the device counts for little. */
static pd_status time_call(pd_sdpa_platform *platform, call *c, pd_sdpa_stream stream, float *time_us, pd_error *err) {
    uint64_t each_ns, best_ns = UINT64_MAX;
    PD_TRY(time_runs(platform, c, 1, stream, &each_ns, err));
    for (int round = 0; round < TUNING_ROUNDS; round++) {
        const uint64_t n_runs = PD_MAX(PD_MIN(TUNING_ROUND_NS / each_ns, MAX_TUNING_RUNS), 1);
        PD_TRY(time_runs(platform, c, n_runs, stream, &each_ns, err));
        best_ns = PD_MIN(best_ns, each_ns);
    }
    *time_us = (float)best_ns / 1000;
    return PD_OK;
}

static pd_status select_fastest(pd_sdpa_plan *plan, call *c, pd_sdpa_stream stream, pd_error *err) {
    float best_us = INFINITY;
    for (uint32_t i = 0; i < plan->n_candidates; i++) {
        pd_sdpa_candidate *candidate = &plan->candidates[i];
        if (!(c->kernel = candidate->kernel)) continue;
        PD_TRY(time_call(plan->platform, c, stream, &candidate->engine.time_us, err));
        if (candidate->engine.time_us < best_us) pd_sdpa_choose(plan, i);
        best_us = fminf(best_us, candidate->engine.time_us);
    }
    return PD_OK;
}

static pd_status autotune(pd_sdpa_plan *plan, const pd_sdpa_args *args, pd_sdpa_stream stream, pd_error *err) {
    pd_sdpa_platform *platform = plan->platform;
    size_t bytes = 1;
    for (const pd_sdpa_candidate *c = plan->candidates; c < plan->candidates + plan->n_candidates; c++)
        if (c->kernel) bytes = PD_MAX(bytes, c->engine.workspace_bytes);
    void *workspace;
    PD_TRY(platform->ops->borrow(platform, bytes, stream, &workspace, err));
    call c;
    pd_status status = bind(plan, args, workspace, &c, err);
    if (status == PD_OK) status = select_fastest(plan, &c, stream, err);
    platform->ops->give_back(platform, workspace, stream);
    return status;
}

pd_sdpa_status pd_sdpa_autotune(pd_sdpa_plan *plan, const pd_sdpa_args *args, pd_sdpa_stream stream) {
    PD_SDPA_NEED(args);
    pd_sdpa_status status = pd_sdpa_build(plan, PD_SDPA_ALL_THAT_BUILD);
    return status == PD_SDPA_OK ? pd_sdpa_result(autotune(plan, args, stream, pd_sdpa_error())) : status;
}

/* ---------------------------------------------------------------- graphs */

struct pd_sdpa_graph {
    pd_sdpa_plan *plan;
    call call;
    void *recording; /* NULL on a device without graphs */
};

static pd_status record(pd_sdpa_graph *graph, const pd_sdpa_args *args, void *workspace, pd_error *err) {
    pd_sdpa_platform *platform = graph->plan->platform;
    call c;
    PD_TRY(bind(graph->plan, args, workspace, &c, err));
    if (platform->ops->record)
        PD_TRY(platform->ops->record(platform, (pd_sdpa_work){queue_call, &c}, &graph->recording, err));
    graph->call = c;
    return PD_OK;
}

pd_sdpa_status pd_sdpa_rebind(pd_sdpa_graph *graph, const pd_sdpa_args *args, void *workspace) {
    PD_SDPA_NEED(graph);
    PD_SDPA_NEED(args);
    return pd_sdpa_result(record(graph, args, workspace, pd_sdpa_error()));
}

pd_sdpa_status pd_sdpa_capture(pd_sdpa_plan *plan, const pd_sdpa_args *args, void *workspace, pd_sdpa_graph **out) {
    PD_SDPA_NEED(out);
    *out = NULL;
    PD_SDPA_NEED(plan);
    pd_sdpa_graph *graph = calloc(1, sizeof *graph);
    if (!graph) return pd_sdpa_result(pd_fail_no_memory(pd_sdpa_error()));
    graph->plan = pd_sdpa_retain(plan);
    atomic_fetch_add(&plan->n_graphs, 1);
    pd_sdpa_status status = pd_sdpa_rebind(graph, args, workspace);
    if (status == PD_SDPA_OK)
        *out = graph;
    else
        pd_sdpa_graph_free(graph);
    return status;
}

pd_sdpa_status pd_sdpa_launch(pd_sdpa_graph *graph, pd_sdpa_stream stream) {
    PD_SDPA_NEED(graph);
    pd_error *err = pd_sdpa_error();
    return pd_sdpa_result(graph->recording ? graph->plan->platform->ops->replay(graph->recording, stream, err)
                                           : queue_call(&graph->call, stream, err));
}

void pd_sdpa_graph_free(pd_sdpa_graph *graph) {
    if (!graph) return;
    if (graph->recording) graph->plan->platform->ops->free_recording(graph->recording);
    atomic_fetch_sub(&graph->plan->n_graphs, 1);
    pd_sdpa_release(graph->plan);
    free(graph);
}
