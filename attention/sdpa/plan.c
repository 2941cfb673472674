#include "attention/sdpa/plan.h"

#include "attention/sdpa/desc.h"
#include "base/math.h"

#include <stdlib.h>
#include <string.h>

enum {
    DEFAULT_HEURISTICS = PD_SDPA_HEURISTIC_FAST | PD_SDPA_HEURISTIC_FALLBACK,
    ALL_HEURISTICS = DEFAULT_HEURISTICS | PD_SDPA_HEURISTIC_ACCURATE,
};

const char *pd_sdpa_backend_name(pd_sdpa_backend backend) {
    static const char *const names[] = {
        [PD_SDPA_AUTO] = "auto", [PD_SDPA_CUDNN] = "cudnn", [PD_SDPA_NATIVE] = "native"};
    return (size_t)backend < PD_COUNT(names) ? names[backend] : NULL;
}

static pd_sdpa_plan *allocate(pd_sdpa_platform *platform, const pd_sdpa_backend_ops *backend, const pd_sdpa_desc *desc,
                              uint32_t max_candidates) {
    pd_sdpa_plan *plan = calloc(1, sizeof *plan + max_candidates * sizeof *plan->candidates);
    if (!plan) return NULL;
    plan->desc = *desc;
    plan->platform = platform;
    plan->backend = backend;
    plan->max_workspace_bytes = SIZE_MAX;
    atomic_init(&plan->references, 1);
    return plan;
}

static void drop_kernel(const pd_sdpa_plan *plan, pd_sdpa_candidate *candidate) {
    if (candidate->kernel) plan->backend->free_kernel(candidate->kernel);
    candidate->kernel = NULL;
    candidate->engine.built = false;
}

void pd_sdpa_release(pd_sdpa_plan *plan) {
    if (!plan || atomic_fetch_sub_explicit(&plan->references, 1, memory_order_acq_rel) != 1) return;
    for (uint32_t i = 0; i < plan->n_candidates; i++) drop_kernel(plan, &plan->candidates[i]);
    if (plan->graph) plan->backend->free_graph(plan->graph);
    free(plan);
}

/* ---------------------------------------------------------------- building */

void pd_sdpa_choose(pd_sdpa_plan *plan, uint32_t index) {
    for (uint32_t i = 0; i < plan->n_candidates; i++) plan->candidates[i].engine.selected = i == index;
    plan->kernel = plan->candidates[index].kernel;
}

static pd_status build_one(pd_sdpa_plan *plan, uint32_t index, pd_error *err) {
    pd_sdpa_candidate *candidate = &plan->candidates[index];
    if (!candidate->kernel) {
        void *kernel;
        PD_TRY(plan->backend->build(plan->graph, candidate->number, &kernel, err));
        candidate->kernel = kernel;
        candidate->engine.built = true;
        candidate->engine.workspace_bytes = plan->backend->workspace_bytes(kernel);
    }
    if (candidate->engine.workspace_bytes > plan->max_workspace_bytes) {
        drop_kernel(plan, candidate);
        return pd_fail(err, PD_UNSUPPORTED, "%s needs a workspace of %zu bytes, and the limit is %zu",
                       candidate->engine.name, candidate->engine.workspace_bytes, plan->max_workspace_bytes);
    }
    if (!plan->kernel) pd_sdpa_choose(plan, index);
    return PD_OK;
}

/* If none builds, the reason is that of the best candidate. */
static pd_status build_some(pd_sdpa_plan *plan, bool all, pd_error *err) {
    pd_error first = {0}, cause;
    bool any = false;
    for (uint32_t i = 0; i < plan->n_candidates && (all || !any); i++) {
        pd_status status = build_one(plan, i, &cause);
        if (status == PD_NO_MEMORY) return pd_fail(err, status, "%s", cause.message);
        any |= status == PD_OK;
        if (status != PD_OK && i == 0) first = cause;
    }
    return any ? PD_OK : pd_fail(err, first.status, "%s", first.message);
}

static pd_status check_unshared(const pd_sdpa_plan *plan, pd_error *err) {
    if (plan->shared) return pd_fail(err, PD_INVALID, "a cached plan is shared: shape one from pd_sdpa_plan_new");
    return atomic_load(&plan->n_graphs) ? pd_fail(err, PD_INVALID, "a plan cannot be shaped while a graph holds it")
                                        : PD_OK;
}

static pd_status build(pd_sdpa_plan *plan, int32_t engine, bool one_only, pd_error *err) {
    PD_TRY(check_unshared(plan, err));
    if (!one_only && (engine == PD_SDPA_FIRST_THAT_BUILDS || engine == PD_SDPA_ALL_THAT_BUILD))
        return build_some(plan, engine == PD_SDPA_ALL_THAT_BUILD, err);
    if ((uint32_t)engine >= plan->n_candidates)
        return pd_fail(err, PD_INVALID, "the plan has %u engines, so none is numbered %d", plan->n_candidates, engine);
    return build_one(plan, (uint32_t)engine, err);
}

pd_sdpa_status pd_sdpa_build(pd_sdpa_plan *plan, int32_t engine) {
    PD_SDPA_NEED(plan);
    return pd_sdpa_result(build(plan, engine, false, pd_sdpa_error()));
}

pd_sdpa_status pd_sdpa_select(pd_sdpa_plan *plan, int32_t engine) {
    PD_SDPA_NEED(plan);
    pd_status status = build(plan, engine, true, pd_sdpa_error());
    if (status == PD_OK) pd_sdpa_choose(plan, (uint32_t)engine);
    return pd_sdpa_result(status);
}

/* ---------------------------------------------------------------- choosing a back end */

typedef struct {
    const pd_sdpa_desc *desc;
    pd_sdpa_backend backend;
    uint32_t heuristics;
    bool builds;
} request;

static pd_status list_candidates(pd_sdpa_plan *plan, uint32_t heuristics, pd_error *err) {
    pd_sdpa_engine engines[PD_SDPA_MAX_ENGINES] = {0};
    uint32_t n_engines = 0;
    void *graph;
    PD_TRY(plan->backend->describe(plan->platform, &plan->desc, heuristics, &graph, engines, &n_engines, err));
    plan->graph = graph;
    plan->n_candidates = n_engines;
    for (uint32_t i = 0; i < n_engines; i++) {
        engines[i].backend = plan->backend->id;
        plan->candidates[i] = (pd_sdpa_candidate){.engine = engines[i], .number = i};
    }
    return n_engines ? PD_OK : pd_fail(err, PD_UNSUPPORTED, "these heuristics name no engine");
}

static pd_status try_backend(pd_sdpa_platform *platform, const pd_sdpa_backend_ops *backend, const request *r,
                             pd_sdpa_plan **out, pd_error *err) {
    pd_sdpa_plan *plan = allocate(platform, backend, r->desc, PD_SDPA_MAX_ENGINES);
    if (!plan) return pd_fail_no_memory(err);
    plan->asked_for = r->backend;
    pd_status status = list_candidates(plan, r->heuristics, err);
    if (status == PD_OK && r->builds) status = build_some(plan, false, err);
    if (status == PD_OK)
        *out = plan;
    else
        pd_sdpa_release(plan);
    return status;
}

static pd_status first_able(pd_sdpa_platform *platform, const request *r, pd_sdpa_plan **out, pd_error *err) {
    const char *name = pd_sdpa_backend_name(r->backend);
    if (!name) return pd_fail(err, PD_INVALID, "there is no back end numbered %d", (int)r->backend);
    pd_error reasons = {0}, cause;
    for (size_t i = 0; i < PD_SDPA_MAX_BACKENDS && platform->backends[i]; i++) {
        const pd_sdpa_backend_ops *backend = platform->backends[i];
        if (r->backend != PD_SDPA_AUTO && r->backend != backend->id) continue;
        pd_status status = try_backend(platform, backend, r, out, &cause);
        if (status == PD_OK) return PD_OK;
        if (status != PD_UNSUPPORTED) return pd_fail(err, status, "%s", cause.message);
        const pd_error earlier = reasons;
        pd_error_set(&reasons, status, "%s%s%s: %s", earlier.message, earlier.status ? "; " : "",
                     pd_sdpa_backend_name(backend->id), cause.message);
    }
    if (reasons.status) return pd_fail(err, PD_UNSUPPORTED, "%s", reasons.message);
    return pd_fail(err, PD_UNSUPPORTED, "%s: it makes no plans on this device (%s)", name, platform->identity);
}

pd_status pd_sdpa_plan_build(pd_sdpa_platform *platform, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                             pd_sdpa_plan **out, pd_error *err) {
    return first_able(platform, &(request){desc, backend, DEFAULT_HEURISTICS, true}, out, err);
}

static pd_status new_plan(pd_sdpa_platform *platform, pd_sdpa_desc desc, pd_sdpa_backend backend, uint32_t heuristics,
                          pd_sdpa_plan **out, pd_error *err) {
    if (heuristics & ~(uint32_t)ALL_HEURISTICS) return pd_fail(err, PD_INVALID, "unknown heuristics %#x", heuristics);
    PD_TRY(pd_sdpa_complete(&desc, err));
    return first_able(platform, &(request){&desc, backend, heuristics ? heuristics : DEFAULT_HEURISTICS, false}, out,
                      err);
}

pd_sdpa_status pd_sdpa_plan_new(pd_sdpa_context *context, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                                uint32_t heuristics, pd_sdpa_plan **out) {
    PD_SDPA_NEED(out);
    *out = NULL;
    PD_SDPA_NEED(context);
    PD_SDPA_NEED(desc);
    return pd_sdpa_result(new_plan(context->platform, *desc, backend, heuristics, out, pd_sdpa_error()));
}

pd_sdpa_status pd_sdpa_supports(pd_sdpa_context *context, const pd_sdpa_desc *desc, pd_sdpa_backend backend) {
    pd_sdpa_plan *plan;
    pd_sdpa_status status = pd_sdpa_plan_new(context, desc, backend, 0, &plan);
    pd_sdpa_release(plan);
    return status;
}

pd_status pd_sdpa_plan_restore(pd_sdpa_platform *platform, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                               const pd_sdpa_engine *engine, pd_str kernel, pd_sdpa_plan **out, pd_error *err) {
    const pd_sdpa_backend_ops *maker = NULL;
    for (size_t i = 0; i < PD_SDPA_MAX_BACKENDS && platform->backends[i]; i++)
        if (platform->backends[i]->id == engine->backend) maker = platform->backends[i];
    if (!maker) return pd_fail(err, PD_UNSUPPORTED, "this device lacks the plan's back end");
    pd_sdpa_plan *plan = allocate(platform, maker, desc, 1);
    if (!plan) return pd_fail_no_memory(err);
    pd_sdpa_candidate *only = plan->candidates;
    pd_status status = maker->load(platform, &plan->desc, kernel, &only->kernel, err);
    if (status != PD_OK) {
        free(plan);
        return status;
    }
    only->engine = *engine;
    only->engine.built = true;
    only->engine.workspace_bytes = maker->workspace_bytes(only->kernel);
    plan->asked_for = backend;
    plan->n_candidates = 1;
    pd_sdpa_choose(plan, 0);
    *out = plan;
    return PD_OK;
}

/* ---------------------------------------------------------------- listing and filtering */

const pd_sdpa_desc *pd_sdpa_plan_desc(const pd_sdpa_plan *plan) { return &plan->desc; }

const pd_sdpa_engine *pd_sdpa_engine_at(const pd_sdpa_plan *plan, int32_t index) {
    return (uint32_t)index < plan->n_candidates ? &plan->candidates[index].engine : NULL;
}

const pd_sdpa_engine *pd_sdpa_selected(const pd_sdpa_plan *plan) {
    for (uint32_t i = 0; i < plan->n_candidates; i++)
        if (plan->candidates[i].engine.selected) return &plan->candidates[i].engine;
    return NULL;
}

static bool passes(const pd_sdpa_engine *engine, const pd_sdpa_filter *filter) {
    return (!filter->name_has || strstr(engine->name, filter->name_has)) &&
           (!filter->name_lacks || !strstr(engine->name, filter->name_lacks)) &&
           (!filter->limit_workspace || engine->workspace_bytes <= filter->max_workspace_bytes) &&
           (engine->notes & filter->required_notes) == filter->required_notes &&
           !(engine->notes & filter->banned_notes);
}

static pd_status filter_engines(pd_sdpa_plan *plan, const pd_sdpa_filter *filter, pd_error *err) {
    PD_TRY(check_unshared(plan, err));
    PD_TRY(pd_sdpa_check_reserved(filter->reserved, sizeof filter->reserved, "filter", err));
    pd_sdpa_candidate *const end = plan->candidates + plan->n_candidates;
    bool any = false;
    for (const pd_sdpa_candidate *c = plan->candidates; c < end; c++) any |= passes(&c->engine, filter);
    if (!any) return pd_fail(err, PD_UNSUPPORTED, "none of the %u engines passes the filter", plan->n_candidates);

    plan->n_candidates = 0;
    for (pd_sdpa_candidate *c = plan->candidates; c < end; c++) {
        if (passes(&c->engine, filter)) {
            plan->candidates[plan->n_candidates++] = *c;
            continue;
        }
        if (c->engine.selected) plan->kernel = NULL;
        drop_kernel(plan, c);
    }
    if (filter->limit_workspace)
        plan->max_workspace_bytes = PD_MIN(plan->max_workspace_bytes, filter->max_workspace_bytes);
    return PD_OK;
}

pd_sdpa_status pd_sdpa_filter_engines(pd_sdpa_plan *plan, const pd_sdpa_filter *filter) {
    PD_SDPA_NEED(plan);
    PD_SDPA_NEED(filter);
    return pd_sdpa_result(filter_engines(plan, filter, pd_sdpa_error()));
}
