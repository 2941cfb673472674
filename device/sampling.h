/* The arguments of the sampling operation, under the conventions of ops.h, and the rules that every sampler shares. */
#ifndef PD_DEVICE_SAMPLING_H
#define PD_DEVICE_SAMPLING_H

#include "base/random.h"

#include <stdbool.h>
#include <stddef.h>

enum { PD_MAX_TOP_LOGPROBS = 20, PD_MAX_DRAFT_TOKENS = 15 };
/* A history is one uint16_t per token of the vocabulary: a flag, and how often it was generated, which saturates. */
enum { PD_HISTORY_IN_PROMPT = 0x8000, PD_HISTORY_COUNT = 0x7fff };

typedef struct {
    int32_t token;
    float bias; /* -INFINITY bans the token */
} pd_logit_bias;

/* The rules apply in the order of their fields, as in vLLM. Among equal logits, top-k and top-p keep all or none. */
typedef struct {
    bool masked;                   /* bans every token that its mask lacks */
    uint32_t mask;                 /* among the operation's */
    uint32_t first_bias, n_biases; /* a range of the operation's biases; no token twice */
    bool penalised;                /* applies the next three, and counts the new token in the slot's history */
    float repetition_penalty, frequency_penalty, presence_penalty;
    float temperature; /* 0 takes the largest logit, the lowest id among equals */
    float min_p;
    uint32_t top_k; /* 0 keeps all */
    float top_p;
    uint64_t noise_seed; /* the winner has the largest logit / temperature + pd_gumbel_noise(noise_seed, token) */
    int32_t target;      /* if not -1, nothing is sampled or recorded: the result scores this token */
    int32_t n_top;       /* how many alternatives to report; -1 for no logprobs at all */
    uint32_t slot;       /* where the token is recorded in last_tokens and histories */

    /* Rows that verify a draft follow each other, and all but the last have a guess. Each is sampled as if the guesses
     * before it had been generated, and its token is recorded only if they all were. */
    bool has_guess;
    int32_t guess;
    uint32_t n_guesses_before;
} pd_sample_row;

/* Logprobs are the model's own, before any rule. */
typedef struct {
    int32_t token; /* -1 if a logit was NaN or +infinity, or every token was banned; last_tokens then gets 0 */
    float logprob;
    int32_t top_tokens[PD_MAX_TOP_LOGPROBS]; /* the likeliest first */
    float top_logprobs[PD_MAX_TOP_LOGPROBS];
} pd_sample_result;

typedef struct {
    int32_t token;
    uint16_t entry;
} pd_seen_token;

/* Replaces a slot's history with one that is zero but for a range of the operation's seen tokens. */
typedef struct {
    uint32_t slot, first_seen, n_seen;
} pd_new_history;

typedef struct {
    pd_sample_result *results;
    const float *logits; /* [row][vocab_size] */
    const pd_sample_row *rows;
    const pd_logit_bias *biases;
    int32_t *last_tokens;
    uint16_t *histories; /* [slot][vocab_size] */
    uint32_t n_rows, vocab_size;
    const uint32_t *masks; /* [mask][pd_mask_words(vocab_size)] */
    bool has_guesses;      /* in any row */
    /* These take effect before any row is sampled. */
    const pd_new_history *new_histories;
    uint32_t n_new_histories;
    const pd_seen_token *seen;
} pd_sample_op;

PD_SHARED_INLINE uint32_t pd_mask_words(uint32_t vocab_size) { return (vocab_size + 31) / 32; }
PD_SHARED_INLINE bool pd_mask_has(const uint32_t *mask, uint32_t token) { return mask[token / 32] >> token % 32 & 1; }

PD_SHARED_INLINE const uint32_t *pd_row_mask(const pd_sample_op *op, const pd_sample_row *row) {
    return op->masks + (size_t)row->mask * pd_mask_words(op->vocab_size);
}

PD_SHARED_INLINE uint16_t *pd_row_history(const pd_sample_op *op, const pd_sample_row *row) {
    return op->histories + (size_t)row->slot * op->vocab_size;
}

/* A history's entry, once its token has been generated again. */
PD_SHARED_INLINE uint16_t pd_history_count(uint16_t entry) {
    return (uint16_t)(entry + ((entry & PD_HISTORY_COUNT) < PD_HISTORY_COUNT));
}

/* A token's entry as a row sees it, which counts the guesses before it. */
PD_SHARED_INLINE uint16_t pd_history_with_guesses(const pd_sample_op *op, uint32_t row, int32_t token) {
    uint16_t entry = pd_row_history(op, &op->rows[row])[token];
    for (uint32_t before = row - op->rows[row].n_guesses_before; before < row; before++)
        if (op->rows[before].guess == token) entry = pd_history_count(entry);
    return entry;
}

PD_SHARED_INLINE bool pd_row_verifies(const pd_sample_row *row) { return row->has_guess || row->n_guesses_before; }

PD_SHARED_INLINE void pd_record_token(const pd_sample_op *op, const pd_sample_row *row, int32_t token) {
    op->last_tokens[row->slot] = token < 0 ? 0 : token;
    if (token >= 0 && row->penalised) pd_row_history(op, row)[token] = pd_history_count(pd_row_history(op, row)[token]);
}

/* For every row, once all have been sampled. The first row of a draft records the tokens of all. */
PD_SHARED_INLINE void pd_record_draft(const pd_sample_op *op, uint32_t row) {
    if (!op->rows[row].has_guess || op->rows[row].n_guesses_before) return;
    for (bool goes_on = true; goes_on; row++) {
        pd_record_token(op, &op->rows[row], op->results[row].token);
        goes_on = op->rows[row].has_guess && op->rows[row].guess == op->results[row].token;
    }
}

PD_SHARED_INLINE float pd_gumbel_noise(uint64_t noise_seed, uint32_t token) {
    return -__builtin_logf(-__builtin_logf(pd_random_unit(pd_random_at(noise_seed, token))));
}

#endif
