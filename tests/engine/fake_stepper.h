/* A stepper that runs the toy model on real pages, as late as the step table allows, and fails with PD_INTERNAL when
 * the engine breaks one of the table's rules. */
#ifndef PD_TESTS_ENGINE_FAKE_STEPPER_H
#define PD_TESTS_ENGINE_FAKE_STEPPER_H

#include "kvcache/pool.h"
#include "tests/engine/toy_model.h"

typedef struct {
    pd_kv_layout layout; /* page_bytes is filled in */
    pd_step_limits limits;
    pd_draft_costs draft_costs;
    uint64_t seed;           /* for how long transfers take */
    bool hollow;             /* stores and checks nothing, for workloads of real size */
    uint64_t saves_per_step; /* a step lasts until so many pages have reached the host for each step before it */
    uint64_t failing_call;   /* the call, counted from 1, that fails with PD_DEVICE; 0 for none */
} fake_config;

typedef struct {
    uint64_t n_calls, n_copies, n_overlapped_steps;
    uint32_t n_tokens, n_seqs; /* in the step last collected */
} fake_counts;

pd_stepper *fake_stepper_new(const fake_config *config);
void fake_stepper_free(pd_stepper *stepper);
fake_counts fake_stepper_counts(const pd_stepper *stepper);
/* Checks that every page that a step or transfer in flight names is held or pinned, and spoils every free page. */
pd_status fake_stepper_audit(pd_stepper *stepper, const pd_kv_pool *pool, pd_error *err);

#endif
