#include "tests/model/runner_fixture.h"

#include "base/math.h"
#include "model/family.h"
#include "tests/model/fake_graphs.h"

#include <string.h>

static const pd_step_limits limits = {MAX_SEQS, MAX_TOKENS, MAX_TOKENS, CONTEXT, VOCAB};
static const pd_sampling greedy = {.repetition_penalty = 1, .top_p = 1};

/* A Gemma with two full and four windowed layers, which make three groups of two. */
static pd_model_config small_config(void) {
    pd_rope rope = {.kind = PD_ROPE_DEFAULT, .theta = 100, .factor = 1, .gain = 1};
    pd_model_config config = {.dtype = PD_F32,
                              .vocab_size = VOCAB,
                              .n_layers = 6,
                              .hidden_size = 32,
                              .mlp_size = 48,
                              .n_q_heads = 2,
                              .n_kv_heads = 1,
                              .head_dim = 16,
                              .window = 24,
                              .norm_epsilon = 1e-6F,
                              .attention_scale = 0.5F,
                              .embedding_scale = 5,
                              .activation = PD_ACT_GELU_TANH,
                              .ropes = {rope, rope},
                              .layer_kinds = {1, 1, 0, 1, 1, 0}};
    CHECK_OK(pd_family_find("gemma3_text", &config.family, &check_error));
    return config;
}

fixture *start(bool with_graphs) {
    check_context(with_graphs ? "with graphs" : "deferred");
    fixture *f = check_alloc(1, sizeof *f);
    pd_network *network = &f->network;
    network->config = small_config();
    CHECK_OK(pd_device_open(&(pd_device_config){.kind = PD_DEVICE_CPU, .dtype = PD_F32, .n_threads = 1},
                            &network->device, &check_error));
    pd_kv_memory_plan(&network->kv, &network->config, PD_F32, PAGE_TOKENS, CONTEXT);
    CHECK_EQ(network->kv.layout.n_groups, N_GROUPS);
    pd_attn_config attention = {.kv = network->kv.format,
                                .n_q_heads = network->config.n_q_heads,
                                .scale = network->config.attention_scale,
                                .n_groups = N_GROUPS,
                                .max_seqs = MAX_SEQS,
                                .max_rows = MAX_TOKENS,
                                .max_keys = CONTEXT};
    memcpy(attention.windows, network->kv.layout.windows, sizeof attention.windows);
    CHECK_OK(pd_attn_new(network->device, &attention, &network->attention, &check_error));
    if (with_graphs) fake_graphs_install(network->device, network->attention);
    CHECK_OK(pd_weights_load(network->device, &network->config, NULL, 7, &network->weights, &check_error));
    CHECK_OK(pd_runner_new(network, &limits, &f->runner, &check_error));
    CHECK_OK(pd_attn_ready(network->attention, &check_error));
    CHECK_OK(pd_kv_memory_allocate(&network->kv, network->device, N_PAGES, &check_error));
    CHECK_OK(pd_runner_start(f->runner, false, &check_error));
    f->stepper = pd_runner_stepper(f->runner);

    for (uint32_t i = 0; i < PD_COUNT(f->text); i++) f->text[i] = (int32_t)(pd_random_at(1, i) % VOCAB);
    int32_t page = N_PAGES;
    for (uint32_t i = 0; i < SEQ_PAGES; i++)
        for (uint32_t slot = 0; slot < MAX_SEQS; slot++)
            for (uint32_t group = 0; group < N_GROUPS; group++) f->tables[slot][group][i] = --page;
    return f;
}

void stop(fixture *f) {
    pd_runner_free(f->runner);
    pd_attn_free(f->network.attention);
    pd_device_close(f->network.device);
}

pd_step_seq reading(const fixture *f, uint32_t slot, uint32_t n_computed, uint32_t n_tokens) {
    pd_step_seq seq = {.slot = slot,
                       .n_computed = n_computed,
                       .n_tokens = n_tokens,
                       .tokens = f->text + n_computed,
                       .samples = true,
                       .sampling = greedy};
    for (uint32_t group = 0; group < N_GROUPS; group++) seq.pages[group] = f->tables[slot][group];
    return seq;
}

void submit(fixture *f, pd_step step) {
    CHECK_OK(f->stepper->ops->forward(f->stepper, &step, &check_error));
    CHECK_OK(f->stepper->ops->sample(f->stepper, &step, &check_error));
}

const pd_seq_result *collect(fixture *f) {
    const pd_seq_result *results;
    CHECK_OK(f->stepper->ops->collect(f->stepper, &results, &check_error));
    return results;
}

pd_sample_result run_one(fixture *f, pd_step_seq seq) {
    submit(f, (pd_step){.seqs = &seq, .n_seqs = 1});
    const pd_seq_result *result = collect(f);
    CHECK(!result->faulted);
    return result->rows[0];
}

void check_same(pd_sample_result got, pd_sample_result want) {
    CHECK_EQ(got.token, want.token);
    CHECK_NEAR(got.logprob, want.logprob, 1e-4);
}
