/* paged.v1.Inference. It only translates: the generation layer checks, templates and detokenizes. */
#include "server/grpc/services.h"

#include "base/math.h"
#include "paged/v1/inference.pb.h"
#include "server/grpc/generate_request.h"

#include <stdlib.h>

/* Keeps a long prompt's responses far below the 4 MiB that clients accept by default. */
enum { MAX_LOGPROBS_PER_RESPONSE = 256 };

/* A request on its way to pd_gen_start. */
typedef struct {
    pd_job job;
    pd_buf framed;
    pd_str message;
    pd_gen_request request;
    pd_error err;
} pending_request;

typedef struct {
    pd_generator *generator;
    pd_call *call;
    pending_request *pending;
    pd_generation *generation;
    pd_grpc_reply_options options;
    uint32_t n_finished;
    bool out_of_memory;
} generate_call;

/* Responses. */

static pd_str token_bytes(const generate_call *self, int32_t id) {
    const pd_tokenizer *tokenizer = pd_generator_get_config(self->generator)->tokenizer;
    return tokenizer ? pd_tokenizer_bytes(tokenizer, id) : (pd_str){0};
}

/* One allocation, or NULL. */
static paged_v1_TokenLogprobs *make_logprobs(generate_call *self, const int32_t *ids, const pd_sample_result *results,
                                             size_t count, size_t n_top) {
    paged_v1_TokenLogprobs *tokens = calloc(count, sizeof *tokens + n_top * sizeof(paged_v1_TopLogprob));
    self->out_of_memory |= !tokens;
    if (!tokens) return NULL;
    paged_v1_TopLogprob *top = (void *)(tokens + count);
    for (size_t i = 0; i < count; i++) {
        size_t n_kept = 0;
        for (; n_kept < n_top && results[i].top_tokens[n_kept] >= 0; n_kept++) {
            int32_t id = results[i].top_tokens[n_kept];
            top[n_kept] = (paged_v1_TopLogprob){(uint32_t)id, results[i].top_logprobs[n_kept], token_bytes(self, id)};
        }
        tokens[i] =
            (paged_v1_TokenLogprobs){(uint32_t)ids[i], results[i].logprob, token_bytes(self, ids[i]), {top, n_kept}};
        top += n_kept;
    }
    return tokens;
}

static paged_v1_ToolCall *make_tool_calls(generate_call *self, const pd_gen_call_piece *pieces, size_t count) {
    paged_v1_ToolCall *calls = calloc(count, sizeof *calls);
    self->out_of_memory |= !calls;
    for (size_t i = 0; calls && i < count; i++)
        calls[i] = (paged_v1_ToolCall){pieces[i].index, pieces[i].id, pieces[i].name, pieces[i].arguments};
    return calls;
}

static pd_str unless_empty(pd_str text) { return text.size ? text : (pd_str){0}; }

static void send_response(generate_call *self, paged_v1_GenerateResponse *response) {
    pd_gen_usage usage = pd_generation_usage(self->generation);
    pd_exchange_note_tokens(pd_call_exchange(self->call), usage.prompt_tokens, usage.cached_tokens,
                            usage.completion_tokens);
    response->has_usage =
        self->options.continuous_usage || self->n_finished == pd_generation_n_choices(self->generation);
    response->usage =
        (paged_v1_Usage){(uint32_t)usage.prompt_tokens, (uint32_t)usage.completion_tokens,
                         (uint32_t)(usage.prompt_tokens + usage.completion_tokens), (uint32_t)usage.cached_tokens};
    if (!self->out_of_memory) pd_call_send(self->call, paged_v1_GenerateResponse_fields, response);
}

static void send_prompt(generate_call *self, uint32_t choice, const pd_gen_prompt_info *prompt) {
    paged_v1_GenerateResponse response = {.index = choice, .text = unless_empty(prompt->text)};
    if (self->options.return_prompt_token_ids) {
        response.prompt_token_ids.items = (const uint32_t *)prompt->token_ids;
        response.prompt_token_ids.count = prompt->n_tokens;
    }
    if (response.text.size || response.prompt_token_ids.count) send_response(self, &response);
    for (size_t first = 1; prompt->logprobs && first < prompt->n_tokens; first += MAX_LOGPROBS_PER_RESPONSE) {
        size_t count = PD_MIN(prompt->n_tokens - first, MAX_LOGPROBS_PER_RESPONSE);
        paged_v1_TokenLogprobs *logprobs =
            make_logprobs(self, prompt->token_ids + first, prompt->logprobs + first - 1, count, prompt->n_top);
        send_response(self, &(paged_v1_GenerateResponse){.index = choice, .prompt_logprobs = {logprobs, count}});
        free(logprobs);
    }
}

static void on_ended(void *user, const pd_error *error) {
    generate_call *self = user;
    pd_call_finish(self->call, error);
    pd_generation_free(self->generation);
    free(self);
}

static void on_delta(void *user, const pd_gen_delta *delta) {
    generate_call *self = user;
    if (delta->prompt) send_prompt(self, delta->choice, delta->prompt);
    size_t n_logprobs = delta->logprobs ? delta->n_tokens : 0;
    paged_v1_TokenLogprobs *logprobs =
        n_logprobs ? make_logprobs(self, delta->token_ids, delta->logprobs, n_logprobs, delta->n_top) : NULL;
    paged_v1_ToolCall *calls = delta->n_calls ? make_tool_calls(self, delta->calls, delta->n_calls) : NULL;
    paged_v1_GenerateResponse response = {
        .index = delta->choice,
        .text = unless_empty(delta->text),
        .reasoning_content = unless_empty(delta->reasoning),
        .token_ids = {(const uint32_t *)delta->token_ids, delta->n_tokens},
        .logprobs = {logprobs, n_logprobs},
        .tool_calls = {calls, delta->n_calls},
    };
    if (delta->finish != PD_GEN_UNFINISHED) {
        self->n_finished++;
        response.finish_reason = pd_str_of(pd_gen_finish_name(delta->finish));
        response.stop_string = unless_empty(delta->stop_string);
        response.has_stop_token_id = delta->stop_token >= 0;
        response.stop_token_id = (uint32_t)delta->stop_token;
    }
    send_response(self, &response);
    free(logprobs);
    free(calls);
    if (self->out_of_memory) on_ended(self, &(pd_error){PD_NO_MEMORY, "out of memory"});
}

/* The request. */

static void read_request(void *context) {
    generate_call *self = context;
    pending_request *pending = self->pending;
    pending->err.status =
        pd_grpc_read_generate_request(pending->message, &pending->request, &self->options, &pending->err);
}

static void start_generation(void *context) {
    static const pd_gen_callbacks callbacks = {.delta = on_delta, .ended = on_ended};
    generate_call *self = context;
    pending_request *pending = self->pending;
    self->pending = NULL;
    if (!self->call)
        free(self);
    else if (pending->err.status != PD_OK || pd_gen_start(self->generator, &pending->request, &callbacks, self,
                                                          &self->generation, &pending->err) != PD_OK)
        on_ended(self, &pending->err);
    pd_gen_request_free(&pending->request);
    pd_buf_free(&pending->framed);
    free(pending);
}

static void on_gone(void *context) {
    generate_call *self = context;
    self->call = NULL;
    if (self->pending) {
        self->pending->job.cancelled = true; /* start_generation frees the rest */
        return;
    }
    pd_generation_free(self->generation);
    free(self);
}

static void on_pressure(void *context, bool congested) {
    generate_call *self = context;
    pd_generation_set_paused(self->generation, congested);
}

void pd_grpc_generate(void *context, pd_call *call, pd_str message) {
    static const pd_exchange_events events = {on_gone, on_pressure};
    pd_generator *generator = ((pd_grpc_services *)context)->generator;
    pd_workers *workers = pd_generator_workers(generator);
    bool is_small = message.size <= PD_JOB_SMALL_BYTES;
    pd_error err;
    if (!is_small && pd_workers_admit(workers, message.size, &err) != PD_OK) {
        pd_call_finish(call, &err);
        return;
    }
    generate_call *self = malloc(sizeof *self);
    pending_request *pending = malloc(sizeof *pending);
    if (!self || !pending) {
        free(self);
        free(pending);
        pd_call_finish(call, &(pd_error){PD_NO_MEMORY, "out of memory"});
        return;
    }
    *self = (generate_call){.generator = generator, .call = call, .pending = pending};
    *pending = (pending_request){
        .job = {.run = read_request, .done = start_generation, .context = self, .size_bytes = message.size},
        .framed = pd_call_take_request(call),
        .message = message,
        .request = {.tenant = pd_exchange_tenant(pd_call_exchange(call)),
                    .arrival_ns = pd_exchange_arrival_ns(pd_call_exchange(call))},
    };
    pd_call_watch(call, &events, self);
    if (is_small) {
        read_request(self);
        start_generation(self);
    } else {
        pd_workers_submit(workers, &pending->job);
    }
}

void pd_grpc_info(void *context, pd_call *call, pd_str message) {
    const pd_generator *generator = ((pd_grpc_services *)context)->generator;
    const pd_generator_config *config = pd_generator_get_config(generator);
    if (!pd_call_decode(call, message, paged_v1_InfoRequest_fields, &(paged_v1_InfoRequest){0})) return;
    paged_v1_InfoResponse info = {
        .model = pd_str_of(config->names[0]),
        .vocab_size = config->vocab_size,
        .max_model_len = pd_generator_max_model_len(generator),
        .has_tokenizer = config->tokenizer != NULL,
        .has_chat_template = config->chat_template != NULL,
        .version = pd_str_of(PD_VERSION),
    };
    pd_call_send(call, paged_v1_InfoResponse_fields, &info);
    pd_call_finish(call, NULL);
}
