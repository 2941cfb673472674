/* A sequence's constraint, as the scheduler uses it. All of this is for sequences that have one. */
#ifndef PD_ENGINE_MASKS_H
#define PD_ENGINE_MASKS_H

#include "engine/job.h"

/* Fills in 1 + n_drafts masks: for the token after those in the table, and for the one after each guess behind them. */
void pd_seq_fill_masks(pd_seq *seq, uint32_t n_drafts, uint32_t *masks, uint32_t n_words);
/* How many of the guesses may come next, and be followed by more. */
uint32_t pd_seq_count_allowed(const pd_seq *seq, const int32_t *guesses, uint32_t n_guesses);
/* Moves the constraint past a sampled token, or sets constraint_failed. Returns whether the output is finished. */
bool pd_seq_follow_constraint(pd_seq *seq, int32_t token);

#endif
