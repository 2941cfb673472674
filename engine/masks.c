#include "engine/masks.h"

static bool is_empty(const uint32_t *mask, uint32_t n_words) {
    while (n_words && !mask[n_words - 1]) n_words--;
    return !n_words;
}

static bool fill_mask(pd_seq *seq, uint32_t *mask, uint32_t n_words) {
    pd_constraint *constraint = seq->constraint;
    if (!constraint->ops->fill_mask(constraint, mask, n_words)) return false;
    bool may_end = seq->n_sampled > seq->job->min_tokens && constraint->ops->state(constraint) != PD_OUTPUT_INCOMPLETE;
    bool lost_a_token = false;
    for (uint32_t i = 0; i < seq->job->n_endings; i++) {
        uint32_t token = (uint32_t)seq->job->endings[i].token, bit = 1U << token % 32;
        lost_a_token |= !may_end && pd_mask_has(mask, token);
        mask[token / 32] = may_end ? mask[token / 32] | bit : mask[token / 32] & ~bit;
    }
    seq->is_cornered |= lost_a_token && is_empty(mask, n_words);
    return true;
}

static void roll_back(pd_constraint *constraint, uint32_t n_tokens) {
    if (n_tokens) constraint->ops->roll_back(constraint, n_tokens);
}

void pd_seq_fill_masks(pd_seq *seq, uint32_t n_drafts, uint32_t *masks, uint32_t n_words) {
    pd_constraint *constraint = seq->constraint;
    const int32_t *guesses = seq->table.tokens + seq->table.n_tokens;
    seq->is_cornered = false;
    bool is_wanted = seq->state != PD_SEQ_ENDING, sound = is_wanted && fill_mask(seq, masks, n_words);
    uint32_t n_taken = 0;
    while (sound && n_taken < n_drafts) {
        sound = constraint->ops->accept(constraint, guesses[n_taken]);
        if (sound) sound = fill_mask(seq, masks + (size_t)++n_taken * n_words, n_words);
    }
    roll_back(constraint, n_taken);
    if (sound) return;
    /* Whatever is sampled will be thrown away. */
    memset(masks, 0xff, (1 + (size_t)n_drafts) * n_words * sizeof *masks);
    seq->constraint_failed |= is_wanted;
}

uint32_t pd_seq_count_allowed(const pd_seq *seq, const int32_t *guesses, uint32_t n_guesses) {
    pd_constraint *constraint = seq->constraint;
    uint32_t n_taken = 0;
    bool finished = false;
    for (; !finished && n_taken < n_guesses && constraint->ops->accept(constraint, guesses[n_taken]); n_taken++)
        finished = constraint->ops->state(constraint) == PD_OUTPUT_FINISHED;
    roll_back(constraint, n_taken);
    return n_taken - finished;
}

bool pd_seq_follow_constraint(pd_seq *seq, int32_t token) {
    pd_constraint *constraint = seq->constraint;
    if (pd_job_ending_reason(seq->job, token) != PD_FINISH_NONE) return false;
    if (constraint->ops->accept(constraint, token)) return constraint->ops->state(constraint) == PD_OUTPUT_FINISHED;
    seq->constraint_failed = true;
    return false;
}
