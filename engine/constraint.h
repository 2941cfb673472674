/* What may come next in a choice's output. The engine knows a grammar only through this table.
 *
 * A constraint is a place in the output, and starts before the first token. A request lends one; the engine copies it
 * for each choice while the request is submitted, on the caller's thread. From then on a copy is used by the engine's
 * thread alone, between a step's forward pass and its sampling, so no call may wait. Either thread may free a copy, as
 * late as pd_engine_free: what copies share must count its references atomically.
 *
 * The tokens that end a choice are the engine's concern. It allows them exactly while the output is complete, whatever
 * the mask says, and never passes them to `accept`. */
#ifndef PD_ENGINE_CONSTRAINT_H
#define PD_ENGINE_CONSTRAINT_H

#include "model/step.h"

typedef struct pd_constraint pd_constraint;

typedef enum {
    PD_OUTPUT_INCOMPLETE,
    PD_OUTPUT_COMPLETE, /* it may end here, or go on */
    PD_OUTPUT_FINISHED, /* nothing can follow, so the engine ends the choice */
} pd_output_state;

typedef struct {
    /* Of one that has accepted nothing. NULL without memory. */
    pd_constraint *(*copy)(const pd_constraint *constraint);
    void (*free)(pd_constraint *constraint);

    /* Writes all `n_words`, which cover the model's padded vocabulary: bit token % 32 of word token / 32 is set if the
     * token may come next. False, for want of memory or at a limit, fails the request, as an empty mask does. */
    bool (*fill_mask)(pd_constraint *constraint, uint32_t *mask, uint32_t n_words);
    /* Takes any token of the padded vocabulary, since drafts are tried with it. False if the token may not come next,
     * or cannot be taken, and nothing has then changed. */
    bool (*accept)(pd_constraint *constraint, int32_t token);
    /* Undoes accepts, of which none lies more than PD_MAX_DRAFT_TOKENS behind the furthest place reached. */
    void (*roll_back)(pd_constraint *constraint, uint32_t n_tokens);
    pd_output_state (*state)(const pd_constraint *constraint);
} pd_constraint_ops;

/* The first member of an implementation's own state. */
struct pd_constraint {
    const pd_constraint_ops *ops;
};

#endif
