/* What the scheduler's own files share:
 *
 *   scheduler.c  a sequence's life: waiting, running, leaving
 *   plan.c       filling a step
 *   admit.c      giving a waiting sequence a slot and pages, by fork or from the prefix cache
 *   preempt.c    choosing who loses them
 *   lend.c       pages for attention sessions
 *   commit.c     taking in a step's results
 *   speculate.c  adding drafts to a step */
#ifndef PD_ENGINE_SCHEDULER_STATE_H
#define PD_ENGINE_SCHEDULER_STATE_H

#include "engine/queue.h"
#include "engine/scheduler.h"

/* A sequence's part in a step. */
typedef struct {
    pd_seq *seq;
    uint32_t start, n_tokens;
    uint32_t first_scored, n_scored; /* prompt rows */
    bool samples;
    uint32_t n_drafts; /* guesses, which follow its tokens */
} pd_share;

typedef struct {
    pd_share *shares;
    uint32_t n_shares;
    bool has_masks;
} pd_flight;

typedef struct pd_speculator pd_speculator;

struct pd_scheduler {
    pd_step_limits limits;
    uint32_t decode_step_tokens;
    pd_kv_cache cache;
    pd_record_ring *records;
    pd_speculator *speculator; /* NULL without speculation */
    pd_kv_lender *lender;      /* may be NULL */

    pd_list jobs;
    uint64_t n_arrivals;
    pd_queue queue;
    pd_list running; /* all that have a slot, in the order of admission */
    uint32_t n_paused_running;
    uint32_t *free_slots;
    uint32_t n_free_slots;

    pd_flight flights[PD_MAX_STEPS_IN_FLIGHT];
    uint64_t n_planned, n_committed; /* steps */
    uint64_t n_departures;           /* how often a sequence has given up its slot */

    /* The step being planned. */
    pd_step_seq *step_seqs;
    pd_page_copy *copies;
    uint32_t n_copies;

    pd_engine_stats counters;
};

static inline pd_seq *pd_seq_of(const pd_link *link) { return link ? PD_OWNER(link, pd_seq, link) : NULL; }

static inline const pd_flight *pd_latest_flight(const pd_scheduler *s) {
    return &s->flights[(s->n_planned - 1) % PD_MAX_STEPS_IN_FLIGHT];
}

static inline uint32_t pd_available_pages(const pd_scheduler *s) { return pd_kv_pool_available(s->cache.pool); }

/* Whether it should be in the next step. A paused one finishes its prompt, since others may be waiting for those pages.
 */
static inline bool pd_seq_is_runnable(const pd_seq *seq) {
    return seq->state == PD_SEQ_RUNNING && !seq->restoring && !pd_seq_is_spent(seq) &&
           !(seq->decoding && seq->job->orders.paused);
}

/* scheduler.c */
pd_record *pd_report(pd_scheduler *s, const pd_seq *seq, pd_event_kind kind);
void pd_seq_run(pd_scheduler *s, pd_seq *seq, uint32_t n_computed);
/* Both take effect when the sequence's steps in flight have been committed. */
void pd_seq_requeue(pd_scheduler *s, pd_seq *seq);
void pd_seq_end(pd_scheduler *s, pd_seq *seq);
void pd_seq_leave_if_due(pd_scheduler *s, pd_seq *seq);
void pd_job_wake_choices(pd_scheduler *s, pd_job *job);
void pd_job_free_if_over(pd_scheduler *s, pd_job *job);

/* admit.c */
typedef enum {
    PD_ADMITTED,
    PD_DEFERRED, /* others may pass it */
    PD_BLOCKED,  /* it waits for room, and no other may take that first */
} pd_admission;

typedef struct {
    uint32_t n_slots, n_pages;
} pd_room;

/* If blocked, sets all the room that it needs, as far as that is known. */
pd_admission pd_admit(pd_scheduler *s, pd_seq *seq, pd_room *needed);
void pd_check_restore(pd_scheduler *s, pd_seq *seq);

/* preempt.c. Both count the room that is on its way before they preempt. */
/* For running sequences that cannot go on without `n_pages` in all. */
void pd_preempt_for_running(pd_scheduler *s, uint32_t n_pages);
/* Only at the cost of paused sequences, or of a tenant that would still hold more. */
void pd_preempt_for_waiting(pd_scheduler *s, const pd_seq *seq, pd_room needed);

/* lend.c */
/* Returns the pages that the borrower still lacks. */
uint32_t pd_settle_loan(pd_scheduler *s);
/* Lent pages may never come back, so a sequence that needs them fails rather than hold up the queue. */
bool pd_fail_if_crowded_out(pd_scheduler *s, const pd_seq *blocked);

#endif
