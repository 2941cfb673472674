/* Steps on the dummy page, for start-up. No step may be in flight. */
#ifndef PD_MODEL_REHEARSAL_H
#define PD_MODEL_REHEARSAL_H

#include "model/step.h"

typedef struct {
    uint32_t n_rows;
    uint32_t seq_tokens; /* the most in a sequence */
    uint32_t n_drafts;   /* of those, in each */
} pd_rehearsal;

/* Runs one to its end. Rows beyond the stepper's most sequences are left out. */
pd_status pd_rehearse(pd_stepper *stepper, pd_rehearsal shape, pd_error *err);
/* Measures pd_draft_costs.overhead, on a stepper that counts its busy time. */
pd_status pd_measure_draft_overhead(pd_stepper *stepper, float *overhead, pd_error *err);

#endif
