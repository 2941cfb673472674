/* Whose prompt comes next: fair shares between tenants, then priority within a tenant, then arrival.
 *
 * Each tenant has a count of the tokens computed for it, and the lowest count goes first. One that starts to queue is
 * raised to near the others', so that it cannot save up while idle. So that low priority does not starve, a tenant's
 * oldest waiting sequence goes first once PD_MAX_BYPASSES of its others have been admitted ahead of it. */
#ifndef PD_ENGINE_QUEUE_H
#define PD_ENGINE_QUEUE_H

#include "engine/job.h"

enum { PD_MAX_BYPASSES = 32 };

typedef struct {
    pd_link link;    /* among the active */
    uint32_t n_seqs; /* waiting or running */
    uint32_t n_running;
    uint64_t served_tokens;
    pd_list waiting, by_age;
    uint32_t n_bypasses;

    /* While a step is planned. */
    pd_list prompts;       /* running, and unfinished */
    pd_link *next_waiting; /* the first that has not been offered */
    bool offered_oldest;
    uint32_t n_slots, n_pages; /* what it holds, when that has been counted for preemption */
} pd_tenant;

typedef struct {
    pd_tenant *tenants;
    pd_list active;
    uint32_t n_waiting;
    uint32_t credit_tokens; /* how far behind the others a tenant may start */
    uint64_t last_served;   /* the count of the tenant last admitted */
} pd_queue;

bool pd_queue_init(pd_queue *queue, uint32_t n_tenants, uint32_t credit_tokens);
void pd_queue_free(pd_queue *queue);

static inline pd_tenant *pd_tenant_of(const pd_queue *queue, const pd_seq *seq) {
    return &queue->tenants[seq->job->tenant];
}

void pd_queue_add(pd_queue *queue, pd_seq *seq);
void pd_queue_remove(pd_queue *queue, pd_seq *seq);
/* Takes it out of the queue, and counts it as running until pd_queue_retire. */
void pd_queue_admit(pd_queue *queue, pd_seq *seq);
void pd_queue_retire(pd_queue *queue, pd_seq *seq);

/* The waiting sequence that a round would offer first, or NULL. */
const pd_seq *pd_queue_first(const pd_queue *queue);

/* A round offers each unfinished prompt that is noted in it, and each waiting sequence, in order. */
void pd_queue_begin_round(pd_queue *queue);
void pd_queue_note_prompt(pd_queue *queue, pd_seq *seq);
pd_seq *pd_queue_next(pd_queue *queue, bool with_waiting);
/* Offers no more waiting sequences of this one's tenant in this round. */
void pd_queue_skip_tenant(pd_queue *queue, const pd_seq *seq);

static inline bool pd_queue_is_contended(const pd_queue *queue) { return queue->active.first != queue->active.last; }

#endif
