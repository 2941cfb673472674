/* Decides what each step computes. A pure state machine: no clock, thread, socket or device, and no allocation once it
 * is made, so a seeded simulator drives the very code that serves. */
#ifndef PD_ENGINE_SCHEDULER_H
#define PD_ENGINE_SCHEDULER_H

#include "engine/job.h"
#include "engine/record.h"
#include "engine/speculation_config.h"
#include "engine/stats.h"
#include "kvcache/lender.h"

typedef struct pd_scheduler pd_scheduler;

typedef struct {
    pd_step_limits limits;
    uint32_t decode_step_tokens;
    uint32_t n_tenants;
    pd_kv_cache cache;       /* its pool and tiers are borrowed */
    pd_record_ring *records; /* borrowed */
    pd_speculation_config speculation;
    pd_draft_costs draft_costs;
} pd_scheduler_config;

/* NULL without memory. */
pd_scheduler *pd_scheduler_new(const pd_scheduler_config *config);
/* Frees the jobs that it has. */
void pd_scheduler_free(pd_scheduler *s);

/* Before the first plan. Each plan then first serves the borrower, and evicts and preempts for it. Borrows the lender.
 */
void pd_scheduler_lend_to(pd_scheduler *s, pd_kv_lender *lender);

/* Takes over a job that it has not seen before, and brings the job into line with its orders. */
void pd_scheduler_apply(pd_scheduler *s, pd_job *job, const pd_job_orders *orders);

/* Returns false if there is nothing to compute until a commit, an order, a move between tiers or a change in the loan;
 * but if it has reported a failed request, plan again. The step is valid until the next plan, or its commit. Fewer than
 * PD_MAX_STEPS_IN_FLIGHT steps are uncommitted. */
bool pd_scheduler_plan(pd_scheduler *s, pd_step *step);
/* Whether the step last planned has masks. They depend on the tokens of all the steps before it. */
bool pd_scheduler_needs_masks(const pd_scheduler *s);
/* For the only uncommitted step, as the step table lays them out. */
void pd_scheduler_fill_masks(pd_scheduler *s, uint32_t *masks);
/* For the oldest uncommitted step. */
void pd_scheduler_commit(pd_scheduler *s, const pd_seq_result *results);
uint32_t pd_scheduler_steps_in_flight(const pd_scheduler *s);

/* Fills in the counts of requests, pages and tokens, and has_work. */
void pd_scheduler_get_stats(const pd_scheduler *s, pd_engine_stats *stats);

#endif
