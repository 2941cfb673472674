#include "engine/scheduler_state.h"

static const pd_error crowded_out = {PD_BUSY, "attention sessions hold too much of the KV pool for this request"};

void pd_scheduler_lend_to(pd_scheduler *s, pd_kv_lender *lender) { s->lender = lender; }

uint32_t pd_settle_loan(pd_scheduler *s) {
    if (!s->lender) return 0;
    pd_kv_loan loan = pd_kv_lender_settle(s->lender, s->cache.pool);
    s->counters.n_lent_pages = loan.n_lent;
    return loan.n_owed;
}

static bool is_crowded_out(const pd_scheduler *s, const pd_seq *seq) {
    pd_kv_usage usage = pd_kv_pool_usage(s->cache.pool);
    if (!s->running.first && !usage.n_lingering) return true;
    uint32_t n_left = usage.n_free + usage.n_held + usage.n_cached - s->counters.n_lent_pages;
    return pd_kv_pages_to_reach(&s->cache.shape, seq->table.n_tokens) > n_left;
}

/* The record fits in the ring, since a slot is free and so reports nothing in this step. */
bool pd_fail_if_crowded_out(pd_scheduler *s, const pd_seq *blocked) {
    if (!s->counters.n_lent_pages || !s->n_free_slots || !is_crowded_out(s, blocked)) return false;
    pd_job *job = blocked->job;
    job->failed = true;
    pd_report(s, blocked, PD_EVENT_ERROR)->error = &crowded_out;
    for (pd_seq *seq = job->seqs; seq < job->seqs + job->n_choices; seq++) pd_seq_end(s, seq);
    return true;
}
