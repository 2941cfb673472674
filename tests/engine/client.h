/* A request together with its right answer, which is worked out with no pages, batches or cache, and against which
 * every event is checked. */
#ifndef PD_TESTS_ENGINE_CLIENT_H
#define PD_TESTS_ENGINE_CLIENT_H

#include "engine/request.h"
#include "tests/engine/toy_constraint.h"

enum { CLIENT_MAX_TOKENS = 160, CLIENT_MAX_CHOICES = 4 };

typedef struct {
    int32_t tokens[CLIENT_MAX_TOKENS]; /* the prompt, then the output */
    float logprobs[CLIENT_MAX_TOKENS];
    uint32_t n_output;
    pd_finish_reason reason;
    uint32_t n_received;
    bool closed;
} client_choice;

typedef struct {
    pd_request request;
    int32_t eos, stop;
    pd_logit_bias bias;
    toy_constraint constraint;
    client_choice choices[CLIENT_MAX_CHOICES];
    bool must_fail, may_lack_memory;

    pd_request_id id;
    bool started, over, paused;
    uint32_t n_scores, n_cached_tokens;
} client;

/* A plain greedy request whose prompt is the start of the numbered text. Adjust it, then call client_predict. */
void client_init(client *c, uint32_t text, uint32_t n_prompt, uint32_t max_tokens);
/* Any request of at most `max_tokens` in all, often sharing a prefix with one of the earlier ones. */
void client_init_random(client *c, pd_rng *rng, const client *earlier, uint32_t n_earlier, uint32_t max_tokens,
                        uint32_t n_tenants);
void client_constrain(client *c, uint64_t seed);
void client_predict(client *c, const pd_kv_layout *layout);

/* Checks an event of the client that is its `user`. */
void client_receive(const pd_engine_event *event);
void client_note_cancelled_choice(client *c, uint32_t choice);
/* The longest prefix of its prompt that any other client of its scope and salt could have computed. */
uint32_t client_sharable_tokens(const client *c, const client *all, uint32_t n_all);

#endif
