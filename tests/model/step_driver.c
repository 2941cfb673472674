/* Runs a model through its step table, with no engine or server in the way.
 *
 *   model_step_driver FOLDER cpu|cuda float32|float16|bfloat16 auto|cudnn|native POOL_TOKENS N_NEW < prompts
 *
 * Each line of the input is a prompt's token ids. All are computed together, in chunks, and continued greedily with two
 * steps in flight. A line of output is "SEQUENCE TOKEN LOGPROB", in order within a sequence. */
#include "base/log.h"
#include "base/math.h"
#include "model/model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SEQS = 16, MAX_TOKENS = 1024, STEP_TOKENS = 256, PAGE_TOKENS = 64, MAX_PAGES = MAX_TOKENS / PAGE_TOKENS };

typedef struct {
    int32_t prompt[MAX_TOKENS], pages[PD_MAX_KV_GROUPS][MAX_PAGES];
    uint32_t n_prompt, n_computed;
} sequence;

typedef struct {
    pd_step_seq seqs[MAX_SEQS];
    uint32_t n_seqs;
} batch;

static sequence sequences[MAX_SEQS];
static uint32_t n_sequences, n_new;

static void read_prompts(void) {
    static char line[MAX_TOKENS * 8];
    while (n_sequences < MAX_SEQS && fgets(line, sizeof line, stdin)) {
        sequence *seq = &sequences[n_sequences++];
        for (char *word = strtok(line, " \n"); word && seq->n_prompt + n_new < MAX_TOKENS; word = strtok(NULL, " \n"))
            seq->prompt[seq->n_prompt++] = (int32_t)strtol(word, NULL, 10);
    }
}

/* From the top of the pool down, so that neighbours in a table are not neighbours in memory. */
static void deal_pages(const pd_kv_layout *layout) {
    int32_t next = (int32_t)layout->n_pages;
    for (uint32_t page = 0; page < MAX_PAGES; page++)
        for (uint32_t i = 0; i < n_sequences; i++)
            for (uint32_t group = 0; group < layout->n_groups; group++) sequences[i].pages[group][page] = --next;
}

static void schedule(batch *next) {
    next->n_seqs = 0;
    for (uint32_t i = 0, budget = STEP_TOKENS; i < n_sequences && budget; i++) {
        sequence *seq = &sequences[i];
        if (seq->n_computed + 1 >= seq->n_prompt + n_new) continue;
        bool in_prompt = seq->n_computed < seq->n_prompt;
        uint32_t n_tokens = in_prompt ? PD_MIN(seq->n_prompt - seq->n_computed, budget) : 1;
        pd_step_seq *entry = &next->seqs[next->n_seqs++];
        *entry = (pd_step_seq){.slot = i,
                               .n_computed = seq->n_computed,
                               .n_tokens = n_tokens,
                               .tokens = in_prompt ? seq->prompt + seq->n_computed : NULL,
                               .samples = seq->n_computed + n_tokens >= seq->n_prompt,
                               .sampling = {.repetition_penalty = 1, .top_p = 1}};
        for (uint32_t group = 0; group < PD_MAX_KV_GROUPS; group++) entry->pages[group] = seq->pages[group];
        seq->n_computed += n_tokens;
        budget -= n_tokens;
    }
}

static pd_status report(pd_stepper *stepper, const batch *oldest, pd_error *err) {
    const pd_seq_result *results;
    PD_TRY(stepper->ops->collect(stepper, &results, err));
    for (uint32_t i = 0; i < oldest->n_seqs; i++) {
        const pd_step_seq *seq = &oldest->seqs[i];
        if (results[i].faulted) return pd_fail(err, PD_INTERNAL, "sequence %u faulted", seq->slot);
        if (seq->samples) printf("%u %d %.9g\n", seq->slot, results[i].rows->token, results[i].rows->logprob);
    }
    return PD_OK;
}

static pd_status generate(pd_stepper *stepper, pd_error *err) {
    deal_pages(&stepper->layout);
    batch previous = {0}, next;
    do {
        schedule(&next);
        pd_step step = {.seqs = next.seqs, .n_seqs = next.n_seqs};
        if (next.n_seqs) PD_TRY(stepper->ops->forward(stepper, &step, err));
        if (next.n_seqs) PD_TRY(stepper->ops->sample(stepper, &step, err));
        if (previous.n_seqs) PD_TRY(report(stepper, &previous, err));
        previous = next;
    } while (next.n_seqs);
    return PD_OK;
}

static pd_model_options parse_options(char **argv) {
    pd_model_options options = {
        .folder = argv[1],
        .device = strcmp(argv[2], "cuda") == 0 ? PD_DEVICE_CUDA : PD_DEVICE_CPU,
        .has_dtype = true,
        .attention = strcmp(argv[4], "cudnn") == 0    ? PD_ATTN_CUDNN
                     : strcmp(argv[4], "native") == 0 ? PD_ATTN_NATIVE
                                                      : PD_ATTN_AUTO,
        .max_seq_tokens = MAX_TOKENS,
        .max_seqs = MAX_SEQS,
        .max_step_tokens = STEP_TOKENS,
        .page_tokens = PAGE_TOKENS,
        .pool_tokens = PD_MAX(strtoull(argv[5], NULL, 10), (uint64_t)MAX_SEQS * MAX_TOKENS),
    };
    while (options.dtype < PD_BF16 && strcmp(argv[3], pd_dtype_name(options.dtype)) != 0) options.dtype++;
    return options;
}

int main(int argc, char **argv) {
    if (argc != 7) {
        fprintf(stderr, "usage: %s FOLDER DEVICE DTYPE ATTENTION_BACKEND POOL_TOKENS N_NEW < prompts\n", argv[0]);
        return 2;
    }
    pd_log_set_level(PD_LOG_DEBUG);
    pd_model_options options = parse_options(argv);
    n_new = (uint32_t)strtoul(argv[6], NULL, 10);
    read_prompts();

    pd_error err;
    pd_model_config config;
    pd_model *model = NULL;
    pd_status status = pd_model_config_read(options.folder, &config, &err);
    if (status == PD_OK) status = pd_model_load(&config, &options, &model, &err);
    if (status == PD_OK) status = generate(pd_model_stepper(model), &err);
    if (status != PD_OK) pd_log_error("%s", err.message);
    pd_model_free(model);
    return status != PD_OK;
}
