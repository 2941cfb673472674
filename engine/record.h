/* What the scheduler reports, in a ring that the owner turns into events. The ring never grows: a step is planned only
 * when all that it could report fits. */
#ifndef PD_ENGINE_RECORD_H
#define PD_ENGINE_RECORD_H

#include "engine/request.h"

typedef struct {
    pd_request_id id;
    pd_event_kind kind;
    pd_finish_reason reason;
    uint32_t choice;
    uint32_t index;        /* for PD_EVENT_STARTED, the cached tokens */
    const pd_error *error; /* static */
    bool has_logprobs;
    pd_sample_result result; /* only the token, without logprobs */
} pd_record;

typedef struct {
    pd_record *records;
    uint32_t capacity; /* a power of two */
    uint64_t n_written;
} pd_record_ring;

static inline pd_record *pd_record_at(const pd_record_ring *ring, uint64_t position) {
    return &ring->records[position & (ring->capacity - 1)];
}

/* A token for each row, and for each sequence a start and an end. */
static inline uint32_t pd_max_records_per_step(const pd_step_limits *limits) {
    return limits->max_logit_rows + 2 * limits->max_seqs;
}

#endif
