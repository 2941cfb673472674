/* A snapshot of the engine. Counters run from start-up. */
#ifndef PD_ENGINE_STATS_H
#define PD_ENGINE_STATS_H

#include "base/clock.h"
#include "engine/sessions/stats.h"
#include "kvcache/store.h"
#include "model/step.h"

typedef struct pd_engine_stats {
    uint32_t n_running, n_waiting; /* in choices, as vLLM counts them */

    uint32_t page_tokens;
    uint32_t n_pages; /* usable: the sum of the next three */
    uint32_t n_free_pages, n_held_pages, n_cached_pages;
    uint32_t n_lent_pages; /* of the held ones, to attention sessions */

    uint64_t steps, preemptions;
    uint64_t prompt_tokens;     /* of the requests that have started, cached or not, once a request */
    uint64_t generation_tokens; /* over all choices */
    uint64_t computed_tokens;   /* all that went through the model, recomputed ones too */
    uint64_t prefix_queries;    /* prompt tokens that were looked up */
    uint64_t prefix_hits;       /* those found, in any tier */

    uint64_t drafts, draft_tokens, accepted_tokens; /* of speculation */
    uint64_t accepted_at[PD_MAX_DRAFT_TOKENS];      /* by place in the draft */
    uint32_t max_draft_tokens;                      /* 0 without speculation */

    pd_session_stats sessions;
    pd_tier_stats host, disk;
    pd_stepper_stats device;

    /* For a watchdog. progress_ns, a pd_now_ns(), advances when a step or a page transfer ends, and when work reaches
     * an idle engine. */
    bool has_work;
    uint64_t progress_ns;
} pd_engine_stats;

static inline bool pd_engine_is_stuck(const pd_engine_stats *stats, double timeout_s) {
    return stats->has_work && pd_seconds_since(stats->progress_ns) > timeout_s;
}

#endif
