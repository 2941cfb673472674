/* The step table: all that the engine sees of a model and its device. The simulator implements it too. */
#ifndef PD_MODEL_STEP_H
#define PD_MODEL_STEP_H

#include "attention/attention.h"

enum { PD_MAX_BIASES_PER_ROW = 1280 };

/* Layers are dealt into groups of one size, so any page can serve any group. A sequence has a page table per group. */
typedef struct {
    uint32_t page_tokens;
    uint32_t n_pages; /* the dummy page, number 0, included */
    uint32_t n_groups;
    uint32_t windows[PD_MAX_KV_GROUPS]; /* keys visible to a query, its own included; 0 for all */
    size_t page_bytes;                  /* over all the layers of a group */
    uint8_t fingerprint[32];            /* of all that a page's content depends on, apart from its tokens */
} pd_kv_layout;

typedef struct {
    uint32_t max_seqs;       /* in a step; slots are below this */
    uint32_t max_tokens;     /* in a step */
    uint32_t max_logit_rows; /* in a step; at least max_seqs */
    uint32_t max_seq_tokens; /* the context limit */
    uint32_t vocab_size;
} pd_step_limits;

/* How to turn a row of logits into a token. Fields mean what those of pd_sample_row do. */
typedef struct {
    const pd_logit_bias *biases;
    uint32_t n_biases;
    float repetition_penalty, frequency_penalty, presence_penalty; /* 1, 0 and 0 change nothing */
    float temperature, min_p, top_p;
    uint32_t top_k;
    int32_t n_top;
    uint64_t seed; /* mixed with the position, so a draw does not depend on batching or preemption */
} pd_sampling;

static inline bool pd_sampling_is_penalised(const pd_sampling *sampling) {
    return sampling->repetition_penalty != 1 || sampling->frequency_penalty != 0 || sampling->presence_penalty != 0;
}

/* Its last n_targets + samples + n_drafts tokens get logits and, in that order, a result each. */
typedef struct {
    uint32_t slot;         /* the sequence's own until it ends or is preempted */
    uint32_t n_computed;   /* tokens already in the pool, or put there by a queued step */
    uint32_t n_tokens;     /* to compute now */
    const int32_t *tokens; /* NULL: n_tokens is 1, and it is the token last sampled in this slot */
    const int32_t *pages[PD_MAX_KV_GROUPS];

    const int32_t *targets; /* the tokens that follow the scored rows, for prompt logprobs */
    uint32_t n_targets;
    int32_t n_target_top; /* alternatives to report beside each target */
    bool samples;         /* from its last row */
    pd_sampling sampling;
    bool masked; /* each row that it samples from has a mask */
    /* So many of its tokens, the last, are guesses, and it also samples from the row before each. A guess is accepted
     * if that row gave it, and all before it were accepted. The slot keeps no trace of the others. */
    uint32_t n_drafts;

    /* For a penalised sequence, the first time that it samples in this slot: all its tokens, the prompt's first. */
    const int32_t *history;
    uint32_t n_history, n_history_prompt;
} pd_step_seq;

static inline uint32_t pd_step_seq_samples(const pd_step_seq *seq) { return seq->samples + seq->n_drafts; }

typedef struct {
    int32_t from, to;
} pd_page_copy;

typedef struct {
    const pd_step_seq *seqs; /* in any order */
    uint32_t n_seqs;
    const pd_page_copy *copies; /* for copy-on-write: done after earlier steps and before this one */
    uint32_t n_copies;
} pd_step;

typedef struct {
    const pd_sample_result *rows; /* n_targets + samples + n_accepted of them */
    uint32_t n_accepted;          /* guesses */
    bool faulted;                 /* a key or value was not finite: fail the request and publish none of these pages */
} pd_seq_result;

typedef enum { PD_TO_HOST, PD_FROM_HOST } pd_transfer_direction;

typedef struct {
    pd_attn_stats plans;
    /* By a GPU's own clock: in steps, and between a step and one that was submitted before it was collected. */
    uint64_t busy_ns, idle_ns;
} pd_stepper_stats;

/* What drafts add to the time of a step, against a decode of one sequence. */
typedef struct {
    float overhead;         /* the share that any draft adds, with the loss of the overlap */
    uint32_t doubling_rows; /* about how many more rows double it */
} pd_draft_costs;

typedef struct pd_stepper pd_stepper;

/* Any failure is fatal. One thread makes all calls. */
typedef struct {
    /* Both return early and keep no pointer into the step. Each forward is followed by its sample, with the same
     * step, before the next forward; the step before it may be collected between them. At most PD_MAX_STEPS_IN_FLIGHT
     * steps are forwarded and not yet collected. */
    pd_status (*forward)(pd_stepper *stepper, const pd_step *step, pd_error *err);
    pd_status (*sample)(pd_stepper *stepper, const pd_step *step, pd_error *err);
    /* Waits for the oldest step. Gives a result per sequence, in the step's order, valid until the next call. */
    pd_status (*collect)(pd_stepper *stepper, const pd_seq_result **results, pd_error *err);
    /* False while the oldest step runs on a device, and collect would only wait. Never waits. */
    pd_status (*poll)(pd_stepper *stepper, bool *ready, pd_error *err);
    /* Where the caller writes a step's masks between its forward and its sample, in the order of its sequences and
     * their rows. Each is pd_mask_words(vocab_size) long. */
    uint32_t *(*masks)(pd_stepper *stepper);

    /* For start-up: memory for the host's side of transfers. It lasts as long as the stepper. */
    pd_status (*alloc_host)(pd_stepper *stepper, size_t bytes, void **out, pd_error *err);
    /* Starts to copy a page, beside the steps. No step in flight may write it, nor read it if it comes from the host.
     * Transfers of one direction end in order. */
    pd_status (*transfer)(pd_stepper *stepper, pd_transfer_direction direction, int32_t page, void *host,
                          pd_error *err);
    /* How many transfers of that direction have ended since start-up. Never waits. */
    pd_status (*count_transferred)(pd_stepper *stepper, pd_transfer_direction direction, uint64_t *count,
                                   pd_error *err);

    pd_stepper_stats (*stats)(const pd_stepper *stepper);
    /* For start-up, and only if there will be drafts. It may run steps of its own. */
    pd_status (*price_drafts)(pd_stepper *stepper, pd_draft_costs *costs, pd_error *err);
} pd_stepper_ops;

struct pd_stepper {
    const pd_stepper_ops *ops;
    pd_kv_layout layout;
    pd_step_limits limits;
};

#endif
