/* The arguments of the sampling operation, under the conventions of ops.h, and the rules that every sampler shares. */
#ifndef PD_DEVICE_SAMPLING_H
#define PD_DEVICE_SAMPLING_H

#include "base/random.h"

#include <stdbool.h>
#include <stddef.h>

enum { PD_MAX_TOP_LOGPROBS = 20 };
/* A history is one uint16_t per token of the vocabulary: a flag, and how often it was generated, which saturates. */
enum { PD_HISTORY_IN_PROMPT = 0x8000, PD_HISTORY_COUNT = 0x7fff };

typedef struct {
    int32_t token;
    float bias; /* -INFINITY bans the token */
} pd_logit_bias;

/* The rules apply in the order of their fields, as in vLLM. Among equal logits, top-k and top-p keep all or none. */
typedef struct {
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
} pd_sample_row;

/* Logprobs are the model's own, before any rule. */
typedef struct {
    int32_t token; /* -1 if a logit was NaN or +infinity, or every token was banned; last_tokens then gets 0 */
    float logprob;
    int32_t top_tokens[PD_MAX_TOP_LOGPROBS]; /* the likeliest first */
    float top_logprobs[PD_MAX_TOP_LOGPROBS];
} pd_sample_result;

typedef struct {
    pd_sample_result *results;
    const float *logits; /* [row][vocab_size] */
    const pd_sample_row *rows;
    const pd_logit_bias *biases;
    int32_t *last_tokens;
    uint16_t *histories; /* [slot][vocab_size] */
    uint32_t n_rows, vocab_size;
} pd_sample_op;

PD_SHARED_INLINE float pd_gumbel_noise(uint64_t noise_seed, uint32_t token) {
    return -__builtin_logf(-__builtin_logf(pd_random_unit(pd_random_at(noise_seed, token))));
}

#endif
