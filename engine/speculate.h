/* The scheduler's part in speculative decoding: which sequences get drafts, and how long. */
#ifndef PD_ENGINE_SPECULATE_H
#define PD_ENGINE_SPECULATE_H

#include "engine/scheduler_state.h"

/* NULL without memory. */
pd_speculator *pd_speculator_new(const pd_speculation_config *config, uint32_t max_seqs, pd_draft_costs costs);
void pd_speculator_free(pd_speculator *speculator);

/* The rest is for a scheduler that has a speculator. */

/* Whether the next step should be planned only once this one, the last in flight, has been committed. */
bool pd_speculation_awaits(const pd_scheduler *s, const pd_flight *flight);
/* Lengthens the decodes of the step that is being planned. */
void pd_speculation_add_drafts(pd_scheduler *s, pd_flight *flight);
/* Just before a step is committed: learns how well each sequence can be guessed. */
void pd_speculation_review(pd_scheduler *s, const pd_flight *flight, const pd_seq_result *results);

#endif
