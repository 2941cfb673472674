#include "engine/scheduler_state.h"

#include "base/math.h"
#include "kvcache/prefix.h"

/* Left to the running sequences, so that an admission is not undone by a preemption a step later. */
enum { HEADROOM_PERCENT = 1 };
enum { SLOTS_PER_SPARE = 32 };

static bool fits(const pd_scheduler *s, uint32_t n_pages, pd_room *needed) {
    pd_kv_usage usage = pd_kv_pool_usage(s->cache.pool);
    uint64_t headroom = ((uint64_t)usage.n_free + usage.n_held + usage.n_cached) * HEADROOM_PERCENT / 100;
    uint32_t n_growing = s->limits.max_seqs - s->n_free_slots - s->n_paused_running;
    needed->n_pages = n_pages + (uint32_t)PD_MIN(headroom, (uint64_t)n_growing * s->cache.shape.n_groups);
    return needed->n_pages <= pd_available_pages(s);
}

/* A step's page copies come before its tokens, so only what earlier steps compute can be forked. */
static const pd_seq *find_parent(const pd_scheduler *s, const pd_seq *seq) {
    const pd_job *job = seq->job;
    if (seq->n_sampled) return NULL;
    for (const pd_seq *other = job->seqs; other < job->seqs + job->n_choices; other++) {
        if (!pd_seq_has_pages(other) || other->restoring) continue;
        uint32_t n_computed = other->last_step == s->n_planned + 1 ? other->last_start : other->n_scheduled;
        if (n_computed >= job->n_input && pd_kv_can_fork(&s->cache, &other->table, job->n_input - 1)) return other;
    }
    return NULL;
}

/* The child computes the prompt's last token itself, for logits of its own to sample from. */
static pd_admission admit_by_fork(pd_scheduler *s, pd_seq *seq, const pd_seq *parent, pd_room *needed) {
    uint32_t n_shared = seq->job->n_input - 1;
    if (!fits(s, pd_kv_pages_to_start(&s->cache, &seq->table, n_shared), needed)) return PD_BLOCKED;
    pd_kv_fork(&s->cache, &seq->table, &parent->table, n_shared);
    for (uint32_t g = 0; g < s->cache.shape.n_groups; g++) {
        const pd_kv_group *group = &seq->table.groups[g];
        if (group->fork_source)
            s->copies[s->n_copies++] =
                (pd_page_copy){group->fork_source, group->pages[n_shared / s->cache.shape.page_tokens]};
    }
    pd_seq_run(s, seq, n_shared);
    return PD_ADMITTED;
}

static pd_admission admit_by_prefix(pd_scheduler *s, pd_seq *seq, pd_room *needed) {
    /* One token is left to give logits, and so are the rows that have yet to be scored. */
    const pd_job *job = seq->job;
    uint32_t max_cached = job->n_scored < job->n_to_score ? job->n_scored : seq->table.n_tokens - 1;
    pd_kv_match match = pd_kv_find_prefix(&s->cache, &seq->table, max_cached);
    seq->awaits = match.can_improve;
    seq->awaited = match.awaited;
    if (seq->awaits) return PD_DEFERRED;
    if (!fits(s, match.n_pages, needed)) return PD_BLOCKED;
    pd_kv_attach(&s->cache, &seq->table, &match);
    pd_seq_run(s, seq, match.n_tokens);
    seq->restoring = pd_kv_check_prefix(&s->cache, &seq->table) != PD_KV_READY;
    return PD_ADMITTED;
}

/* While others are about, the tenant with most of the slots leaves them a few, so that they need not wait for a
 * preemption. */
static bool must_leave_spare_slots(const pd_scheduler *s, const pd_seq *seq) {
    return pd_queue_is_contended(&s->queue) && s->n_free_slots <= s->limits.max_seqs / SLOTS_PER_SPARE &&
           pd_tenant_of(&s->queue, seq)->n_running > s->limits.max_seqs / 2;
}

pd_admission pd_admit(pd_scheduler *s, pd_seq *seq, pd_room *needed) {
    if (seq->awaits && pd_kv_is_promised(&s->cache, &seq->awaited)) return PD_DEFERRED;
    if (must_leave_spare_slots(s, seq)) {
        pd_queue_skip_tenant(&s->queue, seq);
        return PD_DEFERRED;
    }
    *needed = (pd_room){.n_slots = 1};
    if (!s->n_free_slots) return PD_BLOCKED;
    const pd_seq *parent = find_parent(s, seq);
    return parent ? admit_by_fork(s, seq, parent, needed) : admit_by_prefix(s, seq, needed);
}

void pd_check_restore(pd_scheduler *s, pd_seq *seq) {
    pd_kv_readiness readiness = pd_kv_check_prefix(&s->cache, &seq->table);
    seq->restoring = readiness == PD_KV_RESTORING;
    if (readiness == PD_KV_LOST) pd_seq_requeue(s, seq);
}
