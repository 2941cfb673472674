/* From a request's texts, ids or messages to the prompts that the engine takes. All of it is for any thread. */
#ifndef PD_SERVER_GENERATION_PROMPTS_H
#define PD_SERVER_GENERATION_PROMPTS_H

#include "server/generation/generation.h"

enum {
    /* A reply may repeat its prompt in every choice. These bound the work and the memory of that. */
    PD_GEN_MAX_PROMPT_TOKENS = 1 << 24, /* over all choices */
    PD_GEN_MAX_ECHO_VALUES = 1 << 22,   /* echoed or scored tokens over all choices, times (4 + alternatives) */
};

typedef struct {
    pd_tokens tokens;
    uint32_t max_tokens; /* of each reply to it */
    pd_thinking thinking;
    pd_buf echo;
} pd_gen_encoded;

void pd_gen_encoded_free(pd_gen_encoded *encoded);

/* 1 for messages. */
size_t pd_gen_count_prompts(const pd_gen_request *request);
/* About how many bytes pd_gen_prepare has to work through. Token ids cost nothing unless they are echoed. */
size_t pd_gen_input_bytes(const pd_gen_request *request);

/* Only tokenizes prompt number `index` of a request that passed pd_gen_validate_input, and may take its memory.
 * PD_TOO_LARGE beyond `max_tokens`, unless that is 0. `out` starts zeroed, and is the caller's to free in any case. */
pd_status pd_gen_encode(const pd_generator_config *config, pd_gen_request *request, size_t index, size_t max_tokens,
                        pd_gen_encoded *out, pd_error *err);
/* Encodes every prompt of a valid request, and fits each, with its reply, into `max_model_len`. */
pd_status pd_gen_prepare(const pd_generator_config *config, uint32_t max_model_len, pd_gen_request *request,
                         pd_gen_encoded *out, pd_error *err);

#endif
