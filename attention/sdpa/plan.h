/* A plan: a complete description, a back end's candidates for it, and the kernels built from them. */
#ifndef PD_ATTENTION_SDPA_PLAN_H
#define PD_ATTENTION_SDPA_PLAN_H

#include "attention/sdpa/context.h"

#include <stdatomic.h>

typedef struct {
    pd_sdpa_engine engine;
    uint32_t number; /* in the back end's graph, which filters do not change */
    void *kernel;    /* NULL until it is built */
} pd_sdpa_candidate;

struct pd_sdpa_plan {
    pd_sdpa_desc desc;
    pd_sdpa_platform *platform;
    const pd_sdpa_backend_ops *backend;
    pd_sdpa_backend asked_for;
    atomic_uint references, n_graphs;
    bool shared; /* by the cache */

    void *graph;        /* NULL in a restored plan */
    const void *kernel; /* the selected one, or NULL */
    size_t max_workspace_bytes;
    uint32_t n_candidates;
    pd_sdpa_candidate candidates[];
};

/* Descriptions are complete, and a new plan has one reference. */

/* With the first engine that builds selected, of the first back end that has one. */
pd_status pd_sdpa_plan_build(pd_sdpa_platform *platform, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                             pd_sdpa_plan **out, pd_error *err);
/* With one engine, selected, from what the back end saved of its kernel. */
pd_status pd_sdpa_plan_restore(pd_sdpa_platform *platform, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                               const pd_sdpa_engine *engine, pd_str kernel, pd_sdpa_plan **out, pd_error *err);
/* NULL if none is. */
const pd_sdpa_engine *pd_sdpa_selected(const pd_sdpa_plan *plan);
void pd_sdpa_choose(pd_sdpa_plan *plan, uint32_t index);

static inline pd_sdpa_plan *pd_sdpa_retain(pd_sdpa_plan *plan) {
    atomic_fetch_add_explicit(&plan->references, 1, memory_order_relaxed);
    return plan;
}

#endif
