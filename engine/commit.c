#include "engine/scheduler_state.h"

#include "base/math.h"
#include "engine/masks.h"
#include "engine/speculate.h"

static const pd_error not_finite = {PD_INTERNAL, "the model's output was not finite, or every token was banned"};
static const pd_error stuck = {PD_INTERNAL, "the output's constraint ran out of memory or reached its limits"};
static const pd_error cornered = {PD_INVALID, "stop_token_ids holds every token that the output's form allows next"};

static bool is_faulty(const pd_share *share, const pd_seq_result *result) {
    for (uint32_t i = 0; i < share->n_scored + share->samples + result->n_accepted; i++)
        if (result->rows[i].token < 0) return true;
    return result->faulted;
}

/* The prompt is every choice's concern. Past it, a fault after a choice has ended harms nobody. */
static void take_fault(pd_scheduler *s, const pd_share *share, const pd_error *error) {
    pd_job *job = share->seq->job;
    share->seq->tainted = true;
    if (job->failed || (share->seq->state == PD_SEQ_ENDING && share->start >= job->n_input)) return;
    job->failed = true;
    pd_report(s, share->seq, PD_EVENT_ERROR)->error = error;
    for (pd_seq *seq = job->seqs; seq < job->seqs + job->n_choices; seq++) {
        seq->tainted = true;
        pd_seq_end(s, seq);
    }
}

static void report_scores(pd_scheduler *s, const pd_share *share, const pd_sample_result *rows) {
    for (uint32_t i = 0; i < share->n_scored; i++) {
        pd_record *record = pd_report(s, share->seq, PD_EVENT_PROMPT_LOGPROB);
        record->choice = 0;
        record->index = share->first_scored + i + 1;
        record->has_logprobs = true;
        record->result = rows[i];
    }
}

static void finish(pd_scheduler *s, pd_seq *seq, pd_finish_reason reason) {
    pd_report(s, seq, PD_EVENT_FINISH)->reason = reason;
    pd_seq_end(s, seq);
}

/* Why the choice ends with this, its next token. */
static pd_finish_reason finish_reason(const pd_seq *seq, int32_t token, bool finishes_constraint) {
    const pd_job *job = seq->job;
    pd_finish_reason reason = finishes_constraint ? PD_FINISH_CONSTRAINT : pd_job_ending_reason(job, token);
    bool is_last = seq->table.n_tokens + 1 == job->n_prompt + job->max_tokens;
    return reason == PD_FINISH_NONE && is_last ? PD_FINISH_LENGTH : reason;
}

static void accept_token(pd_scheduler *s, const pd_share *share, const pd_sample_result *row) {
    pd_seq *seq = share->seq;
    const pd_job *job = seq->job;
    bool finishes_constraint = seq->constraint && pd_seq_follow_constraint(seq, row->token);
    if (seq->constraint_failed) {
        take_fault(s, share, &stuck);
        return;
    }
    pd_record *record = pd_report(s, seq, PD_EVENT_TOKEN);
    record->index = seq->table.n_tokens - job->n_prompt;
    record->reason = finish_reason(seq, row->token, finishes_constraint);
    record->has_logprobs = job->sampling.n_top >= 0;
    if (record->has_logprobs) record->result = *row;
    record->result.token = seq->table.tokens[seq->table.n_tokens++] = row->token;
    s->counters.generation_tokens++;
    if (record->reason != PD_FINISH_NONE) finish(s, seq, record->reason);
}

/* The step still counts as in flight here, so the sequence keeps its pages whatever becomes of it. */
static void take_result(pd_scheduler *s, const pd_share *share, const pd_seq_result *result) {
    pd_seq *seq = share->seq;
    seq->n_committed = share->start + share->n_tokens + result->n_accepted;
    seq->n_scheduled += result->n_accepted;
    seq->n_sampled += result->n_accepted;
    s->counters.computed_tokens += share->n_tokens + share->n_drafts;
    if (is_faulty(share, result)) take_fault(s, share, seq->is_cornered ? &cornered : &not_finite);
    if (seq->tainted) return;

    report_scores(s, share, result->rows);
    for (uint32_t i = 0; i < share->samples + result->n_accepted && seq->state != PD_SEQ_ENDING; i++)
        accept_token(s, share, &result->rows[share->n_scored + i]);
    if (seq->state != PD_SEQ_ENDING && !seq->job->max_tokens && seq->n_committed == seq->job->n_input)
        finish(s, seq, PD_FINISH_LENGTH);
    /* A cancelled sequence may have computed a token that was never accepted. */
    pd_kv_publish(&s->cache, &seq->table, PD_MIN(seq->n_committed, seq->table.n_tokens));
    pd_kv_settle(&s->cache, &seq->table, seq->n_committed);
}

void pd_scheduler_commit(pd_scheduler *s, const pd_seq_result *results) {
    PD_ASSERT(pd_scheduler_steps_in_flight(s) > 0);
    const pd_flight *flight = &s->flights[s->n_committed++ % PD_MAX_STEPS_IN_FLIGHT];
    if (s->speculator) pd_speculation_review(s, flight, results);
    for (uint32_t i = 0; i < flight->n_shares; i++) {
        pd_seq *seq = flight->shares[i].seq;
        take_result(s, &flight->shares[i], &results[i]);
        seq->n_steps--;
        pd_seq_leave_if_due(s, seq);
        pd_job_free_if_over(s, seq->job);
    }
}
