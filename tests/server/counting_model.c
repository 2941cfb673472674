#include "tests/server/counting_model.h"

#include "tests/server/tiny_sessions.h"

enum { PAGE_TOKENS = TINY_PAGE_TOKENS, N_PAGES = 64, MAX_SEQ_TOKENS = 128 };

static pd_status count_call(counting_model *model, pd_error *err) {
    return ++model->n_calls == model->failing_call ? pd_fail(err, PD_DEVICE, "the device is on fire") : PD_OK;
}

static bool is_token(int32_t token) { return token >= 0 && token < COUNTING_VOCAB_SIZE; }

/* A real device trusts all of these. */
static void check_seq(const pd_step_seq *seq) {
    PD_ASSERT(seq->slot < COUNTING_MAX_SEQS && seq->n_computed + seq->n_tokens <= MAX_SEQ_TOKENS);
    for (uint32_t i = 0; seq->tokens && i < seq->n_tokens; i++) PD_ASSERT(is_token(seq->tokens[i]));
    for (uint32_t i = 0; i < seq->n_targets; i++) PD_ASSERT(is_token(seq->targets[i]));
    if (!seq->samples) return;
    PD_ASSERT(seq->sampling.temperature >= 0 && seq->sampling.n_top <= PD_MAX_TOP_LOGPROBS);
    PD_ASSERT(seq->sampling.n_biases <= PD_MAX_BIASES_PER_ROW);
    for (uint32_t i = 0; i < seq->sampling.n_biases; i++) PD_ASSERT(is_token(seq->sampling.biases[i].token));
}

static pd_status forward(pd_stepper *stepper, const pd_step *step, pd_error *err) {
    for (uint32_t i = 0; i < step->n_seqs; i++) check_seq(&step->seqs[i]);
    return count_call((counting_model *)stepper, err);
}

static pd_sample_result result_for(int32_t token) {
    pd_sample_result result = {.token = token, .logprob = -1};
    for (int32_t i = 0; i < PD_MAX_TOP_LOGPROBS; i++) {
        result.top_tokens[i] = (token + i) % COUNTING_VOCAB_SIZE;
        result.top_logprobs[i] = (float)(-1 - i);
    }
    return result;
}

static uint32_t *masks(pd_stepper *stepper) { return ((counting_model *)stepper)->masks; }

static int32_t next_token(int32_t last, uint32_t mask) {
    for (int32_t i = 1; i <= COUNTING_VOCAB_SIZE; i++)
        if (pd_mask_has(&mask, (uint32_t)(last + i) % COUNTING_VOCAB_SIZE)) return (last + i) % COUNTING_VOCAB_SIZE;
    return -1;
}

static pd_status sample(pd_stepper *stepper, const pd_step *step, pd_error *err) {
    counting_model *model = (counting_model *)stepper;
    counting_results *results = &model->results[model->n_submitted++ % (PD_MAX_STEPS_IN_FLIGHT + 1)];
    pd_sample_result *row = results->rows;
    const uint32_t *mask = model->masks;
    for (uint32_t i = 0; i < step->n_seqs; i++) {
        const pd_step_seq *seq = &step->seqs[i];
        results->seqs[i].rows = row;
        for (uint32_t j = 0; j < seq->n_targets; j++) *row++ = result_for(seq->targets[j]);
        if (!seq->samples) continue;
        int32_t *last = &model->last_tokens[seq->slot];
        *last = next_token(seq->tokens ? seq->tokens[seq->n_tokens - 1] : *last, seq->masked ? *mask++ : UINT32_MAX);
        *row++ = result_for(*last);
    }
    return count_call(model, err);
}

static pd_status collect(pd_stepper *stepper, const pd_seq_result **out, pd_error *err) {
    counting_model *model = (counting_model *)stepper;
    *out = model->results[model->n_collected++ % (PD_MAX_STEPS_IN_FLIGHT + 1)].seqs;
    return count_call(model, err);
}

static pd_stepper_stats no_stats(const pd_stepper *stepper) {
    (void)stepper;
    return (pd_stepper_stats){0};
}

pd_status counting_model_load(void *context, pd_generator_config *out, pd_error *err) {
    static const pd_stepper_ops ops = {forward, sample, collect, .masks = masks, .stats = no_stats};
    static const char *const names[] = {"counting"};
    counting_model *model = context;
    model->stepper = (pd_stepper){
        .ops = &ops,
        .layout = {.page_tokens = PAGE_TOKENS, .n_pages = N_PAGES, .n_groups = 1, .page_bytes = 64},
        .limits = {COUNTING_MAX_SEQS, COUNTING_MAX_ROWS, COUNTING_MAX_ROWS, MAX_SEQ_TOKENS, COUNTING_VOCAB_SIZE},
    };
    pd_engine_config config = pd_engine_default_config();
    PD_TRY(pd_tokenizer_load(COUNTING_MODEL_FOLDER, &model->tokenizer, err));
    PD_TRY(pd_chat_template_load(COUNTING_MODEL_FOLDER, NULL, &model->chat_template, err));
    PD_TRY(tiny_sessions_load(N_PAGES, &model->pool, &config, err));
    PD_TRY(pd_engine_new(&model->stepper, &config, &model->engine, err));
    *out = (pd_generator_config){.engine = model->engine,
                                 .tokenizer = model->tokenizer,
                                 .chat_template = model->chat_template,
                                 .reply_format = {PD_TOOLS_HERMES, PD_REASONING_THINK_TAGS},
                                 .defaults = {.temperature = 1,
                                              .top_p = 1,
                                              .repetition_penalty = 1,
                                              .eos_tokens = {COUNTING_EOS},
                                              .n_eos_tokens = 1},
                                 .names = names,
                                 .n_names = 1,
                                 .root = names[0],
                                 .vocab_size = COUNTING_VOCAB_SIZE,
                                 .kv_type_name = "none"};
    return PD_OK;
}

void counting_model_free(counting_model *model) {
    pd_engine_free(model->engine);
    pd_model_free(model->pool);
    if (model->chat_template) pd_chat_template_free(model->chat_template);
    pd_tokenizer_free(model->tokenizer);
}
