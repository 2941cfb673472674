/* A model whose next token is the first after the last one that its mask allows, with the tokenizer and chat template
 * in counting_model/. That vocabulary is in such an order that a chat gets reasoning, a character in two tokens, a tool
 * call and an end. */
#ifndef PD_TESTS_SERVER_COUNTING_MODEL_H
#define PD_TESTS_SERVER_COUNTING_MODEL_H

#include "model/model.h"
#include "server/generation/generation.h"

/* From the checkout's root. Its config.json is of a real model that could take this one's place. */
#define COUNTING_MODEL_FOLDER "tests/server/counting_model"

enum { COUNTING_MAX_SEQS = 16, COUNTING_MAX_ROWS = 64, COUNTING_VOCAB_SIZE = 24, COUNTING_EOS = 14 };

typedef struct {
    pd_seq_result seqs[COUNTING_MAX_SEQS];
    pd_sample_result rows[COUNTING_MAX_ROWS];
} counting_results;

/* Zero-initialise it. */
typedef struct {
    pd_stepper stepper;
    uint64_t failing_call; /* of the step table, counted from 1, that fails with PD_DEVICE; 0 for none */
    uint64_t n_calls, n_submitted, n_collected;
    int32_t last_tokens[COUNTING_MAX_SEQS];
    uint32_t masks[COUNTING_MAX_ROWS]; /* of one word each */
    counting_results results[PD_MAX_STEPS_IN_FLIGHT + 1];
    pd_tokenizer *tokenizer;
    pd_chat_template *chat_template;
    pd_model *pool; /* for attention sessions */
    pd_engine *engine;
} counting_model;

/* A pd_server_loader, whose context is a counting_model. */
pd_status counting_model_load(void *context, pd_generator_config *out, pd_error *err);
void counting_model_free(counting_model *model);

#endif
