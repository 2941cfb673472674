/* What a request gets for the sampling fields that it leaves unset. */
#ifndef PD_MODEL_GENERATION_DEFAULTS_H
#define PD_MODEL_GENERATION_DEFAULTS_H

#include "base/status.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

enum { PD_MAX_EOS_TOKENS = 32 };

/* What the files leave out is neutral: temperature, top_p and repetition_penalty 1, the rest 0. */
typedef struct {
    float temperature, top_p, min_p, repetition_penalty;
    uint32_t top_k;          /* 0 keeps all */
    uint32_t max_new_tokens; /* 0 for no limit but the context's */
    int32_t eos_tokens[PD_MAX_EOS_TOKENS];
    uint32_t n_eos_tokens; /* may be 0; all are distinct and below the vocabulary size */
} pd_generation_defaults;

/* Reads generation_config.json, which need not exist: all of it, or only its end-of-sequence ids. If it has none, they
 * come from config.json. */
pd_status pd_generation_defaults_read(const char *folder, uint32_t vocab_size, bool only_eos,
                                      pd_generation_defaults *out, pd_error *err);
/* Replaces the sampling defaults that the object `values` sets, by generation_config.json's keys. Refuses other keys.
 */
pd_status pd_generation_defaults_override(pd_generation_defaults *defaults, json_t *values, pd_error *err);
/* Adds an end-of-sequence id, such as the tokenizer's, unless it is there already or the list is full. */
void pd_generation_defaults_add_eos(pd_generation_defaults *defaults, int32_t token);

#endif
