/* A request's life: validated, prepared (here or on a worker), one engine request a prompt, then events to deltas. */
#include "server/generation/generator.h"

#include "base/clock.h"
#include "base/math.h"
#include "server/generation/constraint.h"
#include "server/generation/validate.h"

#include <stdlib.h>

typedef struct {
    pd_generation *generation;
    pd_request_id id; /* 0 until it is submitted */
    pd_gen_prompt_info info;
    pd_sample_result *logprobs;
    uint64_t started_ns;
} prompt_run;

typedef struct {
    pd_gen_reply reply; /* open only while the choice runs, so that a large batch holds little */
    pd_choice_progress progress;
    bool finished;
} choice_run;

struct pd_generation {
    pd_generator *generator;
    const pd_gen_callbacks *callbacks;
    void *user;

    pd_gen_request request; /* a worker's while the job is out, as are the next three */
    pd_gen_encoded *encoded;
    pd_gen_constraint constraint;
    pd_error *error; /* allocated only for a job */
    pd_job job;

    pd_reply_format format;
    bool is_constrained;
    prompt_run *prompts;
    choice_run *choices;
    uint32_t n_prompts, n_samples;
    uint32_t n_unfinished_choices; /* that have not had their last delta */
    uint32_t n_open_choices;       /* that the engine may still name; a last TOKEN is followed by a FINISH */
    pd_gen_usage usage;

    pd_link link, queued_link;
    uint64_t queued_ns; /* 0 unless it is among the queued */
    bool unannounced, paused;
    bool in_use; /* by a job, or by a function here that is calling back: then that one frees the memory */
    bool freed;
};

static void destroy(pd_generation *generation) {
    for (uint32_t i = 0; i < generation->n_prompts; i++) {
        pd_gen_encoded_free(&generation->encoded[i]);
        free(generation->prompts[i].logprobs);
    }
    for (uint32_t i = 0; i < pd_generation_n_choices(generation); i++)
        pd_gen_reply_close(&generation->choices[i].reply);
    pd_generator_discard(generation->generator, &generation->request);
    pd_grammar_release(generation->constraint.grammar);
    free(generation->encoded);
    free(generation->prompts);
    free(generation->choices);
    free(generation->error);
    free(generation);
}

static void release(pd_generation *generation) {
    generation->in_use = false;
    if (generation->freed) destroy(generation);
}

static void leave_queue(pd_generation *generation) {
    if (generation->queued_ns) pd_list_remove(&generation->generator->queued, &generation->queued_link);
    generation->queued_ns = 0;
}

/* Takes from the engine whatever still runs, and returns how many choices that leaves unfinished. */
static uint32_t withdraw(pd_generation *generation) {
    leave_queue(generation);
    for (uint32_t i = 0; i < generation->n_prompts && generation->n_open_choices; i++)
        if (generation->prompts[i].id)
            pd_engine_cancel(generation->generator->config.engine, generation->prompts[i].id);
    uint32_t n_unfinished = generation->n_unfinished_choices;
    generation->n_open_choices = generation->n_unfinished_choices = 0;
    return n_unfinished;
}

static void end(pd_generation *generation, const pd_error *error) {
    uint32_t n_unfinished = withdraw(generation);
    /* Overload is counted among the refusals, however late it comes. */
    if (error && error->status != PD_BUSY) generation->generator->metrics.outcomes[PD_OUTCOME_ERROR] += n_unfinished;
    if (!generation->freed) generation->callbacks->ended(generation->user, error);
}

/* Starting */

static pd_request engine_request(const pd_generation *generation) {
    const pd_generator_config *config = &generation->generator->config;
    const pd_gen_request *request = &generation->request;
    return (pd_request){
        .n_choices = generation->n_samples,
        .min_tokens = (uint32_t)pd_opt_int_or(request->min_tokens, 0),
        .eos_tokens = config->defaults.eos_tokens,
        .n_eos_tokens = config->defaults.n_eos_tokens,
        .ignore_eos = request->ignore_eos,
        .stop_tokens = PD_ITEMS(request->stop_token_ids, int32_t),
        .n_stop_tokens = (uint32_t)PD_N_ITEMS(request->stop_token_ids, int32_t),
        .sampling = pd_gen_sampling(config, request),
        .constraint = generation->constraint.grammar ? &generation->constraint.base : NULL,
        .prompt_logprobs = request->prompt_logprobs.set,
        .n_prompt_top = (int32_t)PD_MIN(pd_opt_int_or(request->prompt_logprobs, 0), config->vocab_size),
        .priority = (int32_t)pd_opt_int_or(request->priority, 0),
        .tenant = request->tenant,
        .cache_scope = pd_str_of(config->n_tenants ? config->tenant_scopes[request->tenant] : ""),
        .cache_salt = pd_buf_str(&request->cache_salt),
    };
}

static pd_status submit_prompt(pd_generation *generation, uint32_t index, pd_request *request, pd_error *err) {
    const pd_gen_encoded *encoded = &generation->encoded[index];
    prompt_run *prompt = &generation->prompts[index];
    uint32_t n_tokens = (uint32_t)encoded->tokens.count;
    if (request->prompt_logprobs && !(prompt->logprobs = calloc(n_tokens, sizeof *prompt->logprobs)))
        return pd_fail_no_memory(err);
    prompt->generation = generation;
    prompt->info = (pd_gen_prompt_info){.token_ids = encoded->tokens.ids,
                                        .n_tokens = n_tokens,
                                        .text = pd_buf_str(&encoded->echo),
                                        .logprobs = prompt->logprobs,
                                        .n_top = (uint32_t)request->n_prompt_top};
    int64_t seed = pd_opt_int_or(generation->request.seed, -1); /* as in vLLM, -1 asks for none */
    request->sampling.seed = seed == -1 ? pd_generator_random(generation->generator) : (uint64_t)seed;
    request->prompt = encoded->tokens.ids;
    request->n_prompt = n_tokens;
    request->max_tokens = encoded->max_tokens;
    request->user = prompt;
    PD_TRY(pd_engine_submit(generation->generator->config.engine, request, &prompt->id, err));
    generation->n_open_choices += generation->n_samples;
    generation->n_unfinished_choices += generation->n_samples;
    generation->usage.prompt_tokens += n_tokens;
    return PD_OK;
}

/* All prompts or none. */
static pd_status submit(pd_generation *generation, pd_error *err) {
    pd_request request = engine_request(generation);
    for (uint32_t i = 0; i < generation->n_prompts; i++) {
        pd_status status = submit_prompt(generation, i, &request, err);
        if (status != PD_OK) {
            withdraw(generation);
            return status;
        }
    }
    generation->queued_ns = pd_now_ns();
    pd_list_append(&generation->generator->queued, &generation->queued_link);
    if (generation->paused) pd_generation_set_paused(generation, true);
    return PD_OK;
}

static bool lacks_grammar(const pd_generation *generation) {
    return generation->is_constrained && !generation->constraint.grammar;
}

static pd_status check_wait(const pd_generator *generator, uint64_t since_ns, pd_error *err) {
    double timeout_s = generator->config.queue_timeout_s;
    if (pd_seconds_since(since_ns) <= timeout_s) return PD_OK;
    return pd_fail(err, PD_BUSY, "the request waited in the queue for %g s; try again later", timeout_s);
}

/* A second job compiles, if the first finds no grammar in the cache. So only new schemas wait behind slow ones. */
static pd_status prepare(pd_generation *generation, pd_error *err) {
    const pd_generator *generator = generation->generator;
    pd_gen_request *request = &generation->request;
    bool compiles = generation->job.compiles;
    pd_status status =
        compiles ? check_wait(generator, request->arrival_ns, err)
                 : pd_gen_prepare(&generator->config, generator->max_model_len, request, generation->encoded, err);
    if (status == PD_OK && generation->is_constrained)
        status =
            pd_gen_constraint_make(generator, request, generation->encoded, compiles, &generation->constraint, err);
    if (status != PD_OK || !lacks_grammar(generation)) pd_gen_request_free_input(request);
    return status;
}

static void prepare_on_worker(void *context) {
    pd_generation *generation = context;
    generation->error->status = prepare(generation, generation->error);
}

static void submit_prepared(void *context) {
    pd_generation *generation = context;
    pd_workers *workers = generation->generator->workers;
    pd_error *error = generation->error;
    if (!generation->freed && error->status == PD_OK && lacks_grammar(generation) &&
        pd_workers_admit_compiling(workers, error) == PD_OK) {
        generation->job.compiles = true;
        generation->job.size_bytes += PD_JOB_SMALL_BYTES; /* so that the lane fills up */
        pd_workers_submit(workers, &generation->job);
        return;
    }
    if (!generation->freed) {
        if (error->status != PD_OK || submit(generation, error) != PD_OK)
            end(generation, error);
        else if (generation->callbacks->accepted)
            generation->callbacks->accepted(generation->user);
    }
    release(generation);
}

static pd_status launch(pd_generation *generation, pd_error *err) {
    pd_generator *generator = generation->generator;
    size_t size_bytes = pd_gen_input_bytes(&generation->request);
    /* A template is a program: its time does not follow from the size of its input. */
    if (generation->request.messages || generation->is_constrained || size_bytes > PD_JOB_INLINE_BYTES) {
        PD_TRY(pd_workers_admit(generator->workers, size_bytes, err));
        if (!(generation->error = calloc(1, sizeof *generation->error))) return pd_fail_no_memory(err);
        generation->job = (pd_job){
            .run = prepare_on_worker, .done = submit_prepared, .context = generation, .size_bytes = size_bytes};
        generation->in_use = true;
        pd_workers_submit(generator->workers, &generation->job);
        return PD_OK;
    }
    PD_TRY(prepare(generation, err));
    PD_TRY(submit(generation, err));
    if (generation->callbacks->accepted) {
        generation->unannounced = true;
        pd_list_append(&generator->unannounced, &generation->link);
        uv_async_send(&generator->wake);
    }
    return PD_OK;
}

static pd_status set_up(pd_generation *generation, pd_error *err) {
    const pd_generator_config *config = &generation->generator->config;
    pd_gen_request *request = &generation->request;
    PD_TRY(pd_generator_check_model(generation->generator, pd_buf_str(&request->model), err));
    PD_TRY(pd_gen_validate(config, request, err));
    if (!request->arrival_ns) request->arrival_ns = pd_now_ns();
    generation->format = pd_gen_reply_format(config, request);
    generation->is_constrained = pd_gen_is_constrained(request);

    size_t n_prompts = pd_gen_count_prompts(request), n_samples = (size_t)pd_opt_int_or(request->n, 1);
    generation->encoded = calloc(n_prompts, sizeof *generation->encoded);
    generation->prompts = calloc(n_prompts, sizeof *generation->prompts);
    generation->choices = calloc(n_prompts * n_samples, sizeof *generation->choices);
    if (!generation->encoded || !generation->prompts || !generation->choices) return pd_fail_no_memory(err);
    generation->n_prompts = (uint32_t)n_prompts;
    generation->n_samples = (uint32_t)n_samples;
    return PD_OK;
}

pd_status pd_gen_start(pd_generator *generator, pd_gen_request *request, const pd_gen_callbacks *callbacks, void *user,
                       pd_generation **out, pd_error *err) {
    if (generator->config.attention_only) {
        pd_gen_request_free(request);
        return pd_fail(err, PD_UNSUPPORTED, "this server cannot generate: it runs with --attention-only");
    }
    pd_generation *generation = malloc(sizeof *generation);
    if (!generation) {
        pd_gen_request_free(request);
        return pd_fail_no_memory(err);
    }
    *generation = (pd_generation){.generator = generator, .callbacks = callbacks, .user = user, .request = *request};
    *request = (pd_gen_request){0};
    pd_status status = set_up(generation, err);
    if (status == PD_OK) status = launch(generation, err);
    if (status == PD_OK)
        *out = generation;
    else
        destroy(generation);
    return status;
}

static void unlist(pd_generation *generation) {
    if (generation->unannounced) pd_list_remove(&generation->generator->unannounced, &generation->link);
    generation->unannounced = false;
}

void pd_gen_announce(pd_generator *generator) {
    while (generator->unannounced.first) {
        pd_generation *generation = PD_OWNER(generator->unannounced.first, pd_generation, link);
        unlist(generation);
        generation->callbacks->accepted(generation->user);
    }
}

void pd_generator_expire_queued(pd_generator *generator) {
    pd_gen_announce(generator);
    while (generator->queued.first) {
        pd_generation *generation = PD_OWNER(generator->queued.first, pd_generation, queued_link);
        pd_error error;
        if (check_wait(generator, generation->queued_ns, &error) == PD_OK) return;
        generation->in_use = true;
        end(generation, &error);
        release(generation);
    }
}

/* Running */

static pd_status add_token(prompt_run *prompt, choice_run *choice, const pd_engine_event *event, pd_gen_delta *delta,
                           pd_error *err) {
    pd_generation *generation = prompt->generation;
    pd_generator *generator = generation->generator;
    if (delta->prompt)
        PD_TRY(pd_gen_reply_open(&choice->reply, &generator->config, &generation->request, generation->format,
                                 &generation->encoded[prompt - generation->prompts], err));
    delta->token_ids = &event->token;
    delta->n_tokens = 1;
    delta->logprobs = event->logprobs;
    delta->n_top = (uint32_t)PD_MIN(pd_opt_int_or(generation->request.logprobs, 0), generator->config.vocab_size);
    return pd_gen_reply_push(&choice->reply, event, &generator->scratch, delta, err);
}

/* For a TOKEN, or for the FINISH of a choice that was to have none. */
static pd_status send_delta(prompt_run *prompt, uint32_t index, const pd_engine_event *event, uint64_t now_ns,
                            pd_error *err) {
    pd_generation *generation = prompt->generation;
    pd_metrics *metrics = &generation->generator->metrics;
    choice_run *choice = &generation->choices[index];
    pd_str none = {"", 0};
    pd_gen_delta delta = {.choice = index, .text = none, .reasoning = none, .stop_string = none, .stop_token = -1};
    if (!choice->progress.n_tokens) {
        delta.prompt = &prompt->info;
        choice->progress = (pd_choice_progress){.arrival_ns = generation->request.arrival_ns,
                                                .started_ns = prompt->started_ns,
                                                .n_prompt_tokens = prompt->info.n_tokens};
        if (event->choice == 0) generation->usage.cached_tokens += event->n_cached_tokens;
    }
    if (event->kind == PD_EVENT_TOKEN) {
        PD_TRY(add_token(prompt, choice, event, &delta, err));
        pd_metrics_count_token(metrics, &choice->progress, now_ns);
        generation->usage.completion_tokens++;
    } else {
        delta.finish = PD_GEN_LENGTH;
    }
    delta.usage = (pd_gen_usage){prompt->info.n_tokens, event->n_cached_tokens, choice->progress.n_tokens};

    choice->finished = delta.finish != PD_GEN_UNFINISHED;
    if (choice->finished) {
        pd_outcome outcome = delta.finish == PD_GEN_LENGTH ? PD_OUTCOME_LENGTH : PD_OUTCOME_STOP;
        pd_metrics_count_finish(metrics, &choice->progress, outcome, now_ns);
        generation->n_unfinished_choices--;
    }
    generation->callbacks->delta(generation->user, &delta);
    return PD_OK;
}

static void advance_choice(prompt_run *prompt, const pd_engine_event *event, uint64_t now_ns) {
    pd_generation *generation = prompt->generation;
    uint32_t index = (uint32_t)(prompt - generation->prompts) * generation->n_samples + event->choice;
    choice_run *choice = &generation->choices[index];
    pd_error error;
    if (!choice->finished && send_delta(prompt, index, event, now_ns, &error) != PD_OK) {
        end(generation, &error);
        return;
    }
    bool finish_follows = event->kind == PD_EVENT_TOKEN && event->reason != PD_FINISH_NONE;
    if (generation->freed || !choice->finished || finish_follows) return;

    if (event->kind == PD_EVENT_TOKEN)
        pd_engine_cancel_choice(generation->generator->config.engine, prompt->id, event->choice);
    pd_gen_reply_close(&choice->reply);
    if (--generation->n_open_choices == 0) end(generation, NULL);
}

void pd_gen_handle_event(const pd_engine_event *event, uint64_t now_ns) {
    prompt_run *prompt = event->user;
    pd_generation *generation = prompt->generation;
    generation->in_use = true;
    switch (event->kind) {
    case PD_EVENT_STARTED:
        leave_queue(generation);
        prompt->started_ns = now_ns;
        generation->generator->metrics.prompt_tokens += prompt->info.n_tokens;
        break;
    case PD_EVENT_PROMPT_LOGPROB:
        PD_ASSERT(event->index > 0 && event->index < prompt->info.n_tokens);
        prompt->logprobs[event->index - 1] = *event->logprobs;
        break;
    case PD_EVENT_TOKEN:
    case PD_EVENT_FINISH: advance_choice(prompt, event, now_ns); break;
    case PD_EVENT_ERROR: {
        pd_error error = *event->error; /* the event does not outlast the next call of the engine */
        end(generation, &error);
        break;
    }
    }
    release(generation);
}

void pd_generation_free(pd_generation *generation) {
    if (!generation) return;
    generation->generator->metrics.outcomes[PD_OUTCOME_ABORT] += withdraw(generation);
    unlist(generation);
    generation->freed = true;
    atomic_store(&generation->job.cancelled, true);
    if (!generation->in_use) destroy(generation);
}

void pd_generation_set_paused(pd_generation *generation, bool paused) {
    generation->paused = paused;
    for (uint32_t i = 0; i < generation->n_prompts && generation->n_open_choices; i++)
        pd_engine_set_paused(generation->generator->config.engine, generation->prompts[i].id, paused);
}

pd_gen_usage pd_generation_usage(const pd_generation *generation) { return generation->usage; }

uint32_t pd_generation_n_choices(const pd_generation *generation) {
    return generation->n_prompts * generation->n_samples;
}
