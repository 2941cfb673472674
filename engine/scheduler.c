#include "engine/scheduler_state.h"

#include "engine/speculate.h"

#include <stdlib.h>

pd_scheduler *pd_scheduler_new(const pd_scheduler_config *config) {
    pd_scheduler *s = malloc(sizeof *s);
    if (!s) return NULL;
    size_t max_seqs = config->limits.max_seqs;
    *s = (pd_scheduler){
        .limits = config->limits,
        .decode_step_tokens = config->decode_step_tokens,
        .cache = config->cache,
        .records = config->records,
        .counters.max_draft_tokens = config->speculation.n_tokens,
        .free_slots = calloc(max_seqs, sizeof(uint32_t)),
        .step_seqs = calloc(max_seqs, sizeof(pd_step_seq)),
        .copies = calloc(max_seqs * config->cache.shape.n_groups, sizeof(pd_page_copy)),
    };
    bool allocated = s->free_slots && s->step_seqs && s->copies &&
                     pd_queue_init(&s->queue, config->n_tenants, config->limits.max_tokens);
    for (size_t i = 0; i < PD_MAX_STEPS_IN_FLIGHT && allocated; i++) {
        s->flights[i].shares = calloc(max_seqs, sizeof(pd_share));
        allocated = s->flights[i].shares;
    }
    if (allocated && config->speculation.n_tokens) {
        s->speculator = pd_speculator_new(&config->speculation, config->limits.max_seqs, config->draft_costs);
        allocated = s->speculator;
    }
    if (!allocated) {
        pd_scheduler_free(s);
        return NULL;
    }
    for (uint32_t slot = config->limits.max_seqs; slot > 0; slot--) s->free_slots[s->n_free_slots++] = slot - 1;
    return s;
}

void pd_scheduler_free(pd_scheduler *s) {
    if (!s) return;
    for (pd_link *link; (link = pd_list_pop(&s->jobs));) pd_job_free(PD_OWNER(link, pd_job, link));
    for (size_t i = 0; i < PD_MAX_STEPS_IN_FLIGHT; i++) free(s->flights[i].shares);
    pd_speculator_free(s->speculator);
    pd_queue_free(&s->queue);
    free(s->copies);
    free(s->step_seqs);
    free(s->free_slots);
    free(s);
}

pd_record *pd_report(pd_scheduler *s, const pd_seq *seq, pd_event_kind kind) {
    pd_record *record = pd_record_at(s->records, s->records->n_written++);
    record->id = seq->job->id;
    record->kind = kind;
    record->reason = PD_FINISH_NONE;
    record->choice = seq->choice;
    record->index = 0;
    record->error = NULL;
    record->has_logprobs = false;
    record->result.token = 0;
    return record;
}

/* ---------------------------------------------------------------- a sequence's life */

static void wait_or_park(pd_scheduler *s, pd_seq *seq) {
    seq->state = seq->job->orders.paused ? PD_SEQ_PARKED : PD_SEQ_WAITING;
    if (seq->state == PD_SEQ_WAITING) pd_queue_add(&s->queue, seq);
}

static void wake(pd_scheduler *s, pd_seq *seq) {
    const pd_job *job = seq->job;
    if (seq->choice > 0) memcpy(seq->table.tokens, job->prompt, job->n_input * sizeof *job->prompt);
    seq->table.n_tokens = job->n_input;
    wait_or_park(s, seq);
}

void pd_job_wake_choices(pd_scheduler *s, pd_job *job) {
    job->forked = true;
    for (pd_seq *seq = job->seqs; seq < job->seqs + job->n_choices; seq++)
        if (seq->state == PD_SEQ_DORMANT) wake(s, seq);
}

/* Until the prompt is computed, one choice does it for all. */
static void wake_leader(pd_scheduler *s, pd_job *job) {
    for (pd_seq *seq = job->seqs; seq < job->seqs + job->n_choices; seq++) {
        if (seq->state == PD_SEQ_ENDING || seq->state == PD_SEQ_OVER) continue;
        if (seq->state == PD_SEQ_DORMANT) wake(s, seq);
        return;
    }
}

void pd_seq_run(pd_scheduler *s, pd_seq *seq, uint32_t n_computed) {
    pd_queue_admit(&s->queue, seq);
    pd_list_append(&s->running, &seq->link);
    s->n_paused_running += seq->job->orders.paused;
    seq->state = PD_SEQ_RUNNING;
    seq->slot = s->free_slots[--s->n_free_slots];
    seq->n_committed = seq->n_scheduled = n_computed;
    seq->decoding = seq->restoring = false;
}

static void mark_over(pd_seq *seq) {
    seq->state = PD_SEQ_OVER;
    seq->job->n_live--;
}

void pd_seq_leave_if_due(pd_scheduler *s, pd_seq *seq) {
    if (seq->state == PD_SEQ_RUNNING || seq->n_steps) return;
    pd_kv_detach(&s->cache, &seq->table);
    s->free_slots[s->n_free_slots++] = seq->slot;
    s->n_paused_running -= seq->job->orders.paused;
    s->n_departures++;
    pd_list_remove(&s->running, &seq->link);
    /* Queued before it is retired, so that its tenant stays active throughout. */
    if (seq->state == PD_SEQ_ENDING)
        mark_over(seq);
    else
        wait_or_park(s, seq);
    pd_queue_retire(&s->queue, seq);
}

void pd_seq_requeue(pd_scheduler *s, pd_seq *seq) {
    seq->state = PD_SEQ_PREEMPTED;
    pd_seq_leave_if_due(s, seq);
}

void pd_seq_end(pd_scheduler *s, pd_seq *seq) {
    if (pd_seq_has_pages(seq)) {
        seq->state = PD_SEQ_ENDING;
        pd_seq_leave_if_due(s, seq);
    } else if (seq->state != PD_SEQ_OVER) {
        if (seq->state == PD_SEQ_WAITING) pd_queue_remove(&s->queue, seq);
        mark_over(seq);
    }
}

void pd_job_free_if_over(pd_scheduler *s, pd_job *job) {
    if (job->n_live || !job->orders.dropped) return;
    pd_list_remove(&s->jobs, &job->link);
    pd_job_free(job);
}

/* ---------------------------------------------------------------- orders */

static void follow_pause(pd_scheduler *s, pd_seq *seq) {
    if (pd_seq_has_pages(seq)) {
        s->n_paused_running += seq->job->orders.paused ? 1U : -1U;
    } else if (seq->state == PD_SEQ_WAITING || seq->state == PD_SEQ_PARKED) {
        if (seq->state == PD_SEQ_WAITING) pd_queue_remove(&s->queue, seq);
        wait_or_park(s, seq);
    }
}

void pd_scheduler_apply(pd_scheduler *s, pd_job *job, const pd_job_orders *orders) {
    if (!job->arrival) {
        job->arrival = ++s->n_arrivals;
        pd_list_append(&s->jobs, &job->link);
    }
    bool pause_changed = orders->paused != job->orders.paused;
    job->orders = *orders;
    for (pd_seq *seq = job->seqs; seq < job->seqs + job->n_choices; seq++) {
        if (pause_changed) follow_pause(s, seq);
        if (orders->dropped || pd_choice_set_has(&orders->cancelled, seq->choice)) pd_seq_end(s, seq);
    }
    wake_leader(s, job);
    pd_job_free_if_over(s, job);
}

/* ---------------------------------------------------------------- counts */

uint32_t pd_scheduler_steps_in_flight(const pd_scheduler *s) { return (uint32_t)(s->n_planned - s->n_committed); }

void pd_scheduler_get_stats(const pd_scheduler *s, pd_engine_stats *stats) {
    pd_kv_usage usage = pd_kv_pool_usage(s->cache.pool);
    *stats = s->counters;
    stats->n_running = s->limits.max_seqs - s->n_free_slots;
    stats->n_waiting = s->queue.n_waiting;
    stats->page_tokens = s->cache.shape.page_tokens;
    stats->n_pages = usage.n_free + usage.n_held + usage.n_cached;
    stats->n_free_pages = usage.n_free;
    stats->n_held_pages = usage.n_held;
    stats->n_cached_pages = usage.n_cached;
    stats->steps = s->n_committed;
    stats->has_work = stats->n_waiting || stats->n_running > s->n_paused_running || pd_scheduler_steps_in_flight(s);
}
