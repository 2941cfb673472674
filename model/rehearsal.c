#include "model/rehearsal.h"

#include "base/clock.h"
#include "base/math.h"

#include <stdlib.h>

enum { N_TRIALS = 4 }; /* the quickest counts, so that neither loading kernels nor a busy host does */

static pd_status run_step(pd_stepper *stepper, const pd_step *step, pd_error *err) {
    const pd_seq_result *results;
    PD_TRY(stepper->ops->forward(stepper, step, err));
    PD_TRY(stepper->ops->sample(stepper, step, err));
    return stepper->ops->collect(stepper, &results, err);
}

pd_status pd_rehearse(pd_stepper *stepper, pd_rehearsal shape, pd_error *err) {
    int32_t *zeros = calloc(shape.seq_tokens, sizeof *zeros);
    pd_step_seq *seqs = calloc(stepper->limits.max_seqs, sizeof *seqs);
    pd_step step = {.seqs = seqs};
    for (uint32_t left = shape.n_rows; seqs && left && step.n_seqs < stepper->limits.max_seqs; step.n_seqs++) {
        pd_step_seq *seq = &seqs[step.n_seqs];
        *seq = (pd_step_seq){.slot = step.n_seqs,
                             .n_tokens = PD_MIN(left, shape.seq_tokens),
                             .tokens = zeros,
                             .samples = true,
                             .sampling = {.repetition_penalty = 1, .temperature = 1, .top_p = 0.9F, .n_top = -1},
                             .n_drafts = shape.n_drafts};
        for (uint32_t group = 0; group < PD_MAX_KV_GROUPS; group++) seq->pages[group] = zeros;
        left -= seq->n_tokens;
    }
    pd_status status = zeros && seqs ? run_step(stepper, &step, err) : pd_fail_no_memory(err);
    free(seqs);
    free(zeros);
    return status;
}

/* Decodes overlap, so each takes only the device's time. A step with a draft takes the host's too. */
pd_status pd_measure_draft_overhead(pd_stepper *stepper, float *overhead, pd_error *err) {
    const pd_rehearsal decode = {1, 1, 0}, draft = {2, 2, 1};
    const pd_step_limits *limits = &stepper->limits;
    *overhead = 0;
    if (PD_MIN(PD_MIN(limits->max_tokens, limits->max_logit_rows), limits->max_seq_tokens) < draft.n_rows) return PD_OK;
    uint64_t decode_ns = UINT64_MAX, draft_ns = UINT64_MAX;
    for (int trial = 0; trial < N_TRIALS; trial++) {
        uint64_t busy_ns = stepper->ops->stats(stepper).busy_ns;
        PD_TRY(pd_rehearse(stepper, decode, err));
        busy_ns = stepper->ops->stats(stepper).busy_ns - busy_ns;
        uint64_t elapsed_ns = pd_now_ns();
        PD_TRY(pd_rehearse(stepper, draft, err));
        elapsed_ns = pd_now_ns() - elapsed_ns;
        decode_ns = PD_MIN(decode_ns, busy_ns);
        draft_ns = PD_MIN(draft_ns, elapsed_ns);
    }
    *overhead = (float)draft_ns / (float)PD_MAX(decode_ns, 1) - 1;
    return PD_OK;
}
