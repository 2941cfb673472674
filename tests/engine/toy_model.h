/* A model made of hashes. What it stores for a token depends on everything in that token's windows, and what it
 * samples depends on what it stored, so one wrong, stale or unwritten cell changes all later output. */
#ifndef PD_TESTS_ENGINE_TOY_MODEL_H
#define PD_TESTS_ENGINE_TOY_MODEL_H

#include "model/step.h"

/* Two ids that are never sampled: one has keys that are not finite, the other logits. */
enum { TOY_VOCAB = 24, TOY_BAD_KEYS = TOY_VOCAB - 2, TOY_BAD_LOGITS = TOY_VOCAB - 1, TOY_SAMPLED = TOY_BAD_KEYS };

typedef struct {
    uint64_t state;
    uint32_t position, group;
} toy_cell;

static inline uint32_t toy_first_key(uint32_t window, uint32_t position) {
    return window && position >= window ? position - window + 1 : 0;
}

/* `context` is the sum of the states that the query sees, over all groups. */
static inline uint64_t toy_state(uint64_t context, int32_t token, uint32_t position) {
    return pd_random_at(pd_random_at(context, (uint64_t)token), position);
}

/* A history is the sum of these. */
static inline uint64_t toy_history_term(int32_t token, bool in_prompt) { return pd_random_at(in_prompt, token); }

static inline pd_sample_result toy_score(uint64_t state, int32_t token) {
    return (pd_sample_result){.token = token, .logprob = -pd_random_unit(pd_random_at(state, (uint64_t)token))};
}

static inline pd_sample_result toy_sample(uint64_t state, const pd_sampling *sampling, uint64_t history,
                                          uint32_t mask) {
    uint64_t draw = pd_random_at(state, sampling->temperature > 0 ? sampling->seed : 0);
    if (pd_sampling_is_penalised(sampling)) draw = pd_random_at(draw, history);
    for (uint32_t i = 0; i < TOY_SAMPLED; i++) {
        int32_t token = (int32_t)((draw % TOY_SAMPLED + i) % TOY_SAMPLED);
        bool banned = !pd_mask_has(&mask, (uint32_t)token);
        for (uint32_t b = 0; b < sampling->n_biases; b++)
            banned |= sampling->biases[b].token == token && sampling->biases[b].bias < -1e30F;
        if (!banned) return toy_score(state, token);
    }
    return toy_score(state, -1);
}

#endif
