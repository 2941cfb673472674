#include "engine/scheduler_state.h"

#include "base/math.h"
#include "engine/masks.h"
#include "engine/speculate.h"

typedef struct {
    pd_flight *flight;
    uint32_t n_tokens, n_rows; /* so far */
    uint32_t budget;
} sketch;

static bool is_full(const pd_scheduler *s, const sketch *d) {
    return d->n_tokens >= d->budget || d->n_rows >= s->limits.max_logit_rows;
}

/* ---------------------------------------------------------------- adding a sequence to the step */

static void report_start(pd_scheduler *s, pd_seq *seq) {
    pd_job *job = seq->job;
    job->started = true;
    pd_report(s, seq, PD_EVENT_STARTED)->index = seq->n_scheduled;
    s->counters.prompt_tokens += job->n_prompt;
    if (!s->cache.shares_prefixes) return;
    s->counters.prefix_queries += job->n_prompt;
    s->counters.prefix_hits += seq->n_scheduled;
}

static void describe(const pd_scheduler *s, const pd_share *share, pd_step_seq *out) {
    const pd_seq *seq = share->seq;
    const pd_job *job = seq->job;
    out->slot = seq->slot;
    out->n_computed = share->start;
    out->n_tokens = share->n_tokens;
    out->tokens = share->start < seq->table.n_tokens ? seq->table.tokens + share->start : NULL;
    for (uint32_t g = 0; g < s->cache.shape.n_groups; g++) out->pages[g] = seq->table.groups[g].visible;
    out->targets = share->n_scored ? job->prompt + share->first_scored + 1 : NULL;
    out->n_targets = share->n_scored;
    out->n_target_top = job->n_prompt_top;
    out->samples = share->samples;
    out->sampling = pd_seq_sampling(seq);
    out->masked = share->samples && seq->constraint;
    out->n_drafts = 0;
    bool needs_history = share->samples && !seq->decoding && pd_sampling_is_penalised(&job->sampling);
    out->history = needs_history ? seq->table.tokens : NULL;
    out->n_history = needs_history ? seq->table.n_tokens : 0;
    out->n_history_prompt = needs_history ? job->n_prompt : 0;
}

static void add(pd_scheduler *s, sketch *d, pd_seq *seq, uint32_t n_tokens) {
    pd_job *job = seq->job;
    if (!job->started) report_start(s, seq);
    uint32_t start = seq->n_scheduled, end = start + n_tokens, scored_end = PD_MIN(end, job->n_to_score);
    pd_share *share = &d->flight->shares[d->flight->n_shares];
    *share = (pd_share){
        .seq = seq,
        .start = start,
        .n_tokens = n_tokens,
        .first_scored = job->n_scored,
        .n_scored = scored_end - PD_MIN(scored_end, job->n_scored),
        .samples = job->max_tokens && end == pd_seq_known(seq),
    };
    pd_kv_slide(&s->cache, &seq->table, start);
    describe(s, share, &s->step_seqs[d->flight->n_shares++]);

    job->n_scored += share->n_scored;
    seq->n_scheduled = end;
    seq->n_sampled += share->samples;
    seq->decoding |= share->samples;
    seq->n_steps++;
    seq->last_step = s->n_planned + 1;
    seq->last_start = start;
    pd_tenant_of(&s->queue, seq)->served_tokens += n_tokens;
    d->flight->has_masks |= share->samples && seq->constraint;
    d->n_tokens += n_tokens;
    d->n_rows += share->n_scored + share->samples;
}

static void add_chunk(pd_scheduler *s, sketch *d, pd_seq *seq) {
    const pd_job *job = seq->job;
    uint32_t n_tokens = PD_MIN(pd_seq_known(seq) - seq->n_scheduled, d->budget - d->n_tokens);
    if (job->n_scored < job->n_to_score)
        n_tokens = PD_MIN(n_tokens, job->n_scored - seq->n_scheduled + s->limits.max_logit_rows - d->n_rows);
    /* Only a windowed group takes its pages chunk by chunk. There is room for one token at least. */
    while (!pd_kv_grow(&s->cache, &seq->table, seq->n_scheduled + n_tokens))
        n_tokens = PD_MAX(n_tokens / 2, seq->table.room_tokens - seq->n_scheduled);
    add(s, d, seq, n_tokens);
}

/* ---------------------------------------------------------------- the step */

static bool has_room_for_a_token(const pd_seq *seq) { return seq->n_scheduled < seq->table.room_tokens; }

/* Gives every running sequence room for its next token, and returns the pages that were missing for that. */
static uint32_t reserve_for_running(pd_scheduler *s) {
    uint32_t n_missing = 0;
    for (pd_seq *seq = pd_seq_of(s->running.first), *next; seq; seq = next) {
        next = pd_seq_of(seq->link.next);
        if (seq->restoring) pd_check_restore(s, seq);
        if (has_room_for_a_token(seq) || !pd_seq_is_runnable(seq)) continue;
        if (!pd_kv_grow(&s->cache, &seq->table, seq->n_scheduled + 1))
            n_missing += pd_kv_pages_to_grow(&s->cache, &seq->table, seq->n_scheduled + 1);
    }
    return n_missing;
}

static void add_decodes(pd_scheduler *s, sketch *d) {
    for (pd_seq *seq = pd_seq_of(s->running.first); seq; seq = pd_seq_of(seq->link.next)) {
        if (!pd_seq_is_runnable(seq) || !has_room_for_a_token(seq)) continue;
        if (!seq->decoding)
            pd_queue_note_prompt(&s->queue, seq);
        else if (!is_full(s, d))
            add(s, d, seq, 1);
    }
}

static void add_prompts(pd_scheduler *s, sketch *d, bool may_admit) {
    const pd_seq *blocked = NULL;
    pd_room needed = {0};
    for (pd_seq *seq; !is_full(s, d) && (seq = pd_queue_next(&s->queue, may_admit && !blocked));) {
        if (seq->state == PD_SEQ_WAITING && pd_admit(s, seq, &needed) == PD_BLOCKED) blocked = seq;
        if (pd_seq_is_runnable(seq)) add_chunk(s, d, seq);
    }
    if (blocked && !pd_fail_if_crowded_out(s, blocked)) pd_preempt_for_waiting(s, blocked, needed);
}

/* Before the step takes in the running sequences, so that the one that must yield is gone a step sooner. */
static void free_a_slot_if_owed(pd_scheduler *s) {
    const pd_seq *first = s->n_free_slots ? NULL : pd_queue_first(&s->queue);
    if (first && !first->awaits) pd_preempt_for_waiting(s, first, (pd_room){.n_slots = 1});
}

static void fill(pd_scheduler *s, pd_flight *flight) {
    free_a_slot_if_owed(s);
    uint32_t n_missing = pd_settle_loan(s);
    n_missing += reserve_for_running(s);
    if (n_missing) {
        uint64_t n_departures = s->n_departures;
        pd_preempt_for_running(s, n_missing);
        if (s->n_departures != n_departures) reserve_for_running(s);
    }
    sketch d = {.flight = flight, .budget = s->limits.max_tokens};
    pd_queue_begin_round(&s->queue);
    add_decodes(s, &d);
    /* However many streams decode, prompts keep part of the budget. */
    uint64_t beside_decodes = PD_MAX(s->decode_step_tokens, (uint64_t)d.n_tokens + s->decode_step_tokens / 4 + 1);
    if (d.n_tokens) d.budget = (uint32_t)PD_MIN(d.budget, beside_decodes);
    add_prompts(s, &d, n_missing == 0);
}

bool pd_scheduler_plan(pd_scheduler *s, pd_step *step) {
    PD_ASSERT(pd_scheduler_steps_in_flight(s) < PD_MAX_STEPS_IN_FLIGHT);
    if (s->speculator && pd_scheduler_steps_in_flight(s) && pd_speculation_awaits(s, pd_latest_flight(s))) return false;
    pd_flight *flight = &s->flights[s->n_planned % PD_MAX_STEPS_IN_FLIGHT];
    flight->n_shares = s->n_copies = 0;
    flight->has_masks = false;
    uint64_t n_departures;
    do {
        n_departures = s->n_departures;
        fill(s, flight);
    } while (!flight->n_shares && s->n_departures != n_departures);
    if (!flight->n_shares) return false;
    if (s->speculator) pd_speculation_add_drafts(s, flight);

    for (const pd_share *share = flight->shares; share < flight->shares + flight->n_shares; share++) {
        pd_job *job = share->seq->job;
        if (!job->forked && share->seq->n_scheduled >= job->n_input) pd_job_wake_choices(s, job);
    }
    s->n_planned++;
    *step = (pd_step){s->step_seqs, flight->n_shares, s->copies, s->n_copies};
    return true;
}

/* ---------------------------------------------------------------- its masks */

bool pd_scheduler_needs_masks(const pd_scheduler *s) { return pd_latest_flight(s)->has_masks; }

void pd_scheduler_fill_masks(pd_scheduler *s, uint32_t *masks) {
    PD_ASSERT(pd_scheduler_steps_in_flight(s) == 1);
    const pd_flight *flight = pd_latest_flight(s);
    uint32_t n_words = pd_mask_words(s->limits.vocab_size);
    for (const pd_share *share = flight->shares; share < flight->shares + flight->n_shares; share++) {
        if (!share->samples || !share->seq->constraint) continue;
        pd_seq_fill_masks(share->seq, share->n_drafts, masks, n_words);
        masks += (1 + (size_t)share->n_drafts) * n_words;
    }
}
