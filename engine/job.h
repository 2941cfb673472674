/* A request once it has been accepted, with a sequence for each choice. All its memory is allocated when it is made, on
 * the caller's thread, so that scheduling it can never fail. */
#ifndef PD_ENGINE_JOB_H
#define PD_ENGINE_JOB_H

#include "base/list.h"
#include "engine/request.h"
#include "kvcache/table.h"

typedef struct pd_job pd_job;

typedef enum {
    PD_SEQ_DORMANT, /* a further choice, until there is a computed prompt to fork */
    PD_SEQ_WAITING,
    PD_SEQ_PARKED, /* would be waiting, but is paused */
    /* These three have a slot and pages. The last two give them up when no step in flight names them. */
    PD_SEQ_RUNNING,
    PD_SEQ_PREEMPTED,
    PD_SEQ_ENDING,
    PD_SEQ_OVER,
} pd_seq_state;

/* There are no prefill and decode phases, only counts of tokens:
 *
 *   n_committed <= n_scheduled <= known (the input and every scheduled sample)
 *
 * The table holds the tokens whose values have come back; the last known one may still be on the device. The guesses of
 * a draft count only once they have been accepted. */
typedef struct {
    pd_link link; /* in its tenant's queue, or among the running */
    pd_job *job;
    pd_seq_state state;
    uint32_t choice, slot;
    uint32_t n_committed, n_scheduled;
    uint32_t n_sampled; /* scheduled, whether or not they have come back */
    uint32_t n_steps;   /* in flight */
    uint32_t n_preemptions;
    bool decoding;      /* has sampled since it got its slot */
    bool restoring;     /* waits for its prefix to come up from a lower tier */
    bool shielded;      /* has been passed over or preempted too often, and is now the last to be preempted */
    bool tainted;       /* something it computed was not finite, so it publishes nothing more */
    bool awaits;        /* another sequence is computing its prefix, up to `awaited` */
    uint64_t last_step; /* the number of the last step that it was in, and where its tokens there began */
    uint32_t last_start;
    pd_kv_table table;
    pd_link age_link;    /* among its tenant's waiting, by arrival */
    pd_link prompt_link; /* among its tenant's unfinished prompts, while a step is planned */
    pd_kv_key awaited;
    pd_constraint *constraint; /* NULL, or at the end of the table's tokens */
    bool constraint_failed;
    bool is_cornered; /* one of its latest masks allowed only ending tokens, too early */
    struct {
        float coverage; /* the share of its recent tokens that a drafter had a guess for */
        float accuracy; /* the share of those guesses that were right */
    } guessed;
} pd_seq;

typedef struct {
    uint64_t bits[PD_MAX_CHOICES / 64];
} pd_choice_set;

static inline bool pd_choice_set_has(const pd_choice_set *set, uint32_t choice) {
    return set->bits[choice / 64] >> choice % 64 & 1;
}

static inline void pd_choice_set_add(pd_choice_set *set, uint32_t choice) {
    set->bits[choice / 64] |= (uint64_t)1 << choice % 64;
}

/* What the owner wants of a job. It is a state, not a series of commands, so it needs no queue that could fill. */
typedef struct {
    pd_choice_set cancelled;
    bool paused;
    bool dropped; /* the owner's last word: the job is freed once its sequences are over */
} pd_job_orders;

typedef struct {
    int32_t token;
    pd_finish_reason reason;
} pd_ending;

struct pd_job {
    /* Fixed. */
    pd_request_id id;
    uint32_t n_prompt, n_choices, max_tokens, min_tokens;
    uint32_t n_input; /* prompt tokens to compute: all, unless the last is only to be scored */
    uint32_t n_to_score;
    int32_t n_prompt_top, priority;
    uint32_t tenant;
    const int32_t *prompt;
    pd_sampling sampling;
    pd_logit_bias *biases;             /* the request's, and then the early ones */
    const pd_logit_bias *early_biases; /* before min_tokens: also bans the ending tokens */
    uint32_t n_early_biases;
    pd_ending *endings;
    uint32_t n_endings;

    /* The scheduler's. */
    pd_link link;
    uint64_t arrival;  /* from 1; 0 until the scheduler has it */
    uint32_t n_scored; /* prompt rows that have been scheduled for scoring, which is done once whatever is recomputed */
    uint32_t n_live;   /* sequences that are not over */
    bool started, forked, failed;
    pd_job_orders orders;

    /* The mailbox's. */
    pd_link posted_link, taken_link;
    bool is_posted;
    pd_job_orders posted, taken;

    pd_seq seqs[];
};

pd_kv_shape pd_kv_shape_of(const pd_kv_layout *layout);

/* Checks the request against the stepper's limits, of which it reads nothing else. */
pd_status pd_job_check(const pd_request *request, const pd_stepper *stepper, pd_error *err);
/* For a request that has passed that check. */
pd_status pd_job_new(const pd_request *request, const pd_stepper *stepper, pd_job **out, pd_error *err);
void pd_job_free(pd_job *job);

/* PD_FINISH_NONE unless the token ends a choice. */
pd_finish_reason pd_job_ending_reason(const pd_job *job, int32_t token);
/* For the next token that the sequence samples. */
pd_sampling pd_seq_sampling(const pd_seq *seq);

static inline uint32_t pd_seq_known(const pd_seq *seq) { return seq->job->n_input + seq->n_sampled; }

/* Nothing is left to schedule. */
static inline bool pd_seq_is_spent(const pd_seq *seq) {
    const pd_job *job = seq->job;
    return job->max_tokens ? seq->n_sampled == job->max_tokens : seq->n_scheduled == job->n_input;
}

static inline bool pd_seq_has_pages(const pd_seq *seq) {
    return seq->state == PD_SEQ_RUNNING || seq->state == PD_SEQ_PREEMPTED || seq->state == PD_SEQ_ENDING;
}

/* Sequences of one job rank by choice. */
static inline bool pd_seq_is_older(const pd_seq *a, const pd_seq *b) {
    return a->job == b->job ? a->choice < b->choice : a->job->arrival < b->job->arrival;
}

#endif
