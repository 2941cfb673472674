#include "engine/job.h"

#include "base/math.h"
#include "engine/engine.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

_Static_assert((int)PD_KV_MAX_GROUPS == (int)PD_MAX_KV_GROUPS, "a table has a group for each of a step's");

pd_kv_shape pd_kv_shape_of(const pd_kv_layout *layout) {
    pd_kv_shape shape = {.page_tokens = layout->page_tokens, .n_groups = layout->n_groups};
    memcpy(shape.windows, layout->windows, sizeof shape.windows);
    return shape;
}

uint32_t pd_engine_fitting_tokens(const pd_kv_layout *layout, const pd_step_limits *limits) {
    pd_kv_shape shape = pd_kv_shape_of(layout);
    uint32_t fits = 0, most = limits->max_seq_tokens;
    while (fits < most) {
        uint32_t middle = most - (most - fits) / 2;
        if (pd_kv_pages_to_reach(&shape, middle) < layout->n_pages)
            fits = middle;
        else
            most = middle - 1;
    }
    return fits;
}

/* ---------------------------------------------------------------- checking */

static bool is_token(int32_t token, const pd_stepper *stepper) { return (uint32_t)token < stepper->limits.vocab_size; }

static pd_status check_token(int32_t token, const char *what, const pd_stepper *stepper, pd_error *err) {
    if (is_token(token, stepper)) return PD_OK;
    return pd_fail(err, PD_INVALID, "%s token id %d is outside the vocabulary of %u", what, token,
                   stepper->limits.vocab_size);
}

static pd_status check_counts(const pd_request *request, const pd_stepper *stepper, pd_error *err) {
    if (request->n_prompt == 0) return pd_fail(err, PD_INVALID, "the prompt is empty");
    if (request->n_choices < 1 || request->n_choices > PD_MAX_CHOICES)
        return pd_fail(err, PD_INVALID, "n must be between 1 and %d", PD_MAX_CHOICES);
    if (request->min_tokens > request->max_tokens)
        return pd_fail(err, PD_INVALID, "min_tokens (%u) is more than max_tokens (%u)", request->min_tokens,
                       request->max_tokens);
    if (request->sampling.n_top < -1 || request->sampling.n_top > PD_MAX_TOP_LOGPROBS ||
        (request->prompt_logprobs && (uint32_t)request->n_prompt_top > PD_MAX_TOP_LOGPROBS))
        return pd_fail(err, PD_INVALID, "logprobs can have 0 to %d alternatives", PD_MAX_TOP_LOGPROBS);
    if ((uint64_t)request->sampling.n_biases + request->n_eos_tokens + request->n_stop_tokens > PD_MAX_BIASES_PER_ROW)
        return pd_fail(err, PD_INVALID, "logit biases and ending tokens number more than %d", PD_MAX_BIASES_PER_ROW);
    uint32_t fitting = pd_engine_fitting_tokens(&stepper->layout, &stepper->limits);
    if ((uint64_t)request->n_prompt + request->max_tokens > fitting)
        return pd_fail(err, PD_INVALID, "%u prompt tokens and %u of output are more than %s %u tokens",
                       request->n_prompt, request->max_tokens,
                       fitting < stepper->limits.max_seq_tokens ? "the KV pool's" : "the context limit of", fitting);
    return PD_OK;
}

pd_status pd_job_check(const pd_request *request, const pd_stepper *stepper, pd_error *err) {
    PD_TRY(check_counts(request, stepper, err));
    for (uint32_t i = 0; i < request->n_prompt; i++) PD_TRY(check_token(request->prompt[i], "prompt", stepper, err));
    for (uint32_t i = 0; i < request->n_stop_tokens; i++)
        PD_TRY(check_token(request->stop_tokens[i], "stop", stepper, err));
    for (uint32_t i = 0; i < request->sampling.n_biases; i++)
        PD_TRY(check_token(request->sampling.biases[i].token, "biased", stepper, err));
    return PD_OK;
}

/* ---------------------------------------------------------------- ending tokens and biases */

/* For endings and biases, which both begin with their token. */
static int compare_tokens(const void *a, const void *b) {
    int32_t first = *(const int32_t *)a, second = *(const int32_t *)b;
    return (first > second) - (first < second);
}

static const pd_ending *find_ending(const pd_job *job, int32_t token) {
    return bsearch(&token, job->endings, job->n_endings, sizeof *job->endings, compare_tokens);
}

/* Keeps them sorted and distinct. */
static void add_ending(pd_job *job, int32_t token, pd_finish_reason reason) {
    if (find_ending(job, token)) return;
    uint32_t at = job->n_endings++;
    for (; at > 0 && job->endings[at - 1].token > token; at--) job->endings[at] = job->endings[at - 1];
    job->endings[at] = (pd_ending){token, reason};
}

static pd_status copy_rules(pd_job *job, const pd_request *request, const pd_stepper *stepper, pd_error *err) {
    size_t n_biases = request->sampling.n_biases, max_endings = request->n_eos_tokens + request->n_stop_tokens;
    job->endings = calloc(max_endings + 1, sizeof *job->endings);
    job->biases = calloc(2 * n_biases + max_endings + 1, sizeof *job->biases);
    if (!job->endings || !job->biases) return pd_fail_no_memory(err);

    for (uint32_t i = 0; i < request->n_eos_tokens && !request->ignore_eos; i++)
        if (is_token(request->eos_tokens[i], stepper)) add_ending(job, request->eos_tokens[i], PD_FINISH_EOS);
    for (uint32_t i = 0; i < request->n_stop_tokens; i++)
        add_ending(job, request->stop_tokens[i], PD_FINISH_STOP_TOKEN);

    for (size_t i = 0; i < n_biases; i++) job->biases[i] = request->sampling.biases[i];
    qsort(job->biases, n_biases, sizeof *job->biases, compare_tokens);
    pd_logit_bias *early = job->biases + n_biases;
    for (size_t i = 0; i < n_biases; i++) {
        if (i > 0 && job->biases[i].token == job->biases[i - 1].token)
            return pd_fail(err, PD_INVALID, "token id %d has two logit biases", job->biases[i].token);
        if (!find_ending(job, job->biases[i].token)) early[job->n_early_biases++] = job->biases[i];
    }
    for (uint32_t i = 0; i < job->n_endings; i++)
        early[job->n_early_biases++] = (pd_logit_bias){job->endings[i].token, -INFINITY};
    job->sampling.biases = job->biases;
    job->early_biases = early;
    return PD_OK;
}

pd_finish_reason pd_job_ending_reason(const pd_job *job, int32_t token) {
    const pd_ending *ending = find_ending(job, token);
    return ending ? ending->reason : PD_FINISH_NONE;
}

pd_sampling pd_seq_sampling(const pd_seq *seq) {
    const pd_job *job = seq->job;
    pd_sampling sampling = job->sampling;
    sampling.seed += seq->choice;
    if (seq->n_sampled < job->min_tokens) {
        sampling.biases = job->early_biases;
        sampling.n_biases = job->n_early_biases;
    }
    return sampling;
}

/* ---------------------------------------------------------------- making and freeing */

/* Only the first sequence gets the prompt now. The others copy it from there if they are ever woken. */
static pd_status make_seqs(pd_job *job, const pd_request *request, const pd_kv_layout *layout, pd_error *err) {
    pd_kv_key model;
    memcpy(model.bytes, layout->fingerprint, sizeof model.bytes);
    pd_kv_key root = pd_kv_key_root(&model, request->cache_scope, request->cache_salt);
    pd_kv_shape shape = pd_kv_shape_of(layout);
    for (uint32_t i = 0; i < job->n_choices; i++) {
        job->seqs[i] = (pd_seq){.job = job, .choice = i};
        if (!pd_kv_table_init(&job->seqs[i].table, &shape, job->n_prompt + job->max_tokens, &root))
            return pd_fail_no_memory(err);
        if (!request->constraint) continue;
        job->seqs[i].constraint = request->constraint->ops->copy(request->constraint);
        if (!job->seqs[i].constraint) return pd_fail_no_memory(err);
    }
    PD_ASSERT(job->n_choices > 0);
    job->prompt = memcpy(job->seqs[0].table.tokens, request->prompt, job->n_prompt * sizeof *job->prompt);
    return PD_OK;
}

pd_status pd_job_new(const pd_request *request, const pd_stepper *stepper, pd_job **out, pd_error *err) {
    pd_job *job = calloc(1, sizeof *job + request->n_choices * sizeof *job->seqs);
    if (!job) return pd_fail_no_memory(err);
    job->n_prompt = request->n_prompt;
    job->n_choices = job->n_live = request->n_choices;
    job->max_tokens = request->max_tokens;
    job->min_tokens = request->min_tokens;
    job->n_to_score = request->prompt_logprobs ? request->n_prompt - 1 : 0;
    job->n_input = job->n_to_score && !job->max_tokens ? job->n_to_score : job->n_prompt;
    job->n_prompt_top = request->n_prompt_top;
    job->priority = request->priority;
    job->tenant = request->tenant;
    job->sampling = request->sampling;
    pd_status status = copy_rules(job, request, stepper, err);
    if (status == PD_OK) status = make_seqs(job, request, &stepper->layout, err);
    if (status != PD_OK) {
        pd_job_free(job);
        return status;
    }
    *out = job;
    return PD_OK;
}

void pd_job_free(pd_job *job) {
    for (pd_seq *seq = job->seqs; seq < job->seqs + job->n_choices; seq++) {
        pd_kv_table_free(&seq->table);
        if (seq->constraint) seq->constraint->ops->free(seq->constraint);
    }
    free(job->biases);
    free(job->endings);
    free(job);
}
