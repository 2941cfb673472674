/* What each slot's sequence has seen, for its penalties. A device keeps an entry for every token of the vocabulary, and
 * the sampler counts in it. A sequence that is new to its slot sends only the entries that are not zero. */
#ifndef PD_MODEL_HISTORIES_H
#define PD_MODEL_HISTORIES_H

#include "model/step.h"

/* The histories that a step replaces. */
typedef struct {
    pd_new_history *histories;
    pd_seen_token *seen;
    uint32_t n_histories, n_seen;
} pd_history_changes;

typedef struct {
    pd_device *device;
    uint32_t vocab_size;
    size_t max_seen;                                   /* in a step */
    uint16_t *entries;                                 /* on the device */
    uint16_t *tally;                                   /* on the host: one history, all zero between uses */
    pd_history_changes staged[PD_MAX_STEPS_IN_FLIGHT]; /* on the host, by step */
    pd_history_changes uploaded;
} pd_histories;

/* The memory is the device's. `deferred` is for steps that are queued only when they are collected. */
pd_status pd_histories_init(pd_histories *histories, pd_device *device, const pd_step_limits *limits, bool deferred,
                            pd_error *err);
/* When the step of that number is forwarded. Keeps no pointer into it. */
void pd_histories_stage(pd_histories *histories, uint64_t number, const pd_step *step);
/* Uploads what was staged, and fills in the histories of that step's sampling. */
void pd_histories_upload(const pd_histories *histories, uint64_t number, pd_sample_op *op);

#endif
