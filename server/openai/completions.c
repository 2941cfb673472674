/* /v1/completions and /v1/chat/completions, whole and streamed. */
#include "server/openai/call.h"
#include "server/openai/choice.h"
#include "server/openai/joined.h"

#include <stdlib.h>
#include <time.h>

/* What a whole reply may grow to, by pd_oai_delta_bytes. */
static const size_t max_reply_bytes = (size_t)256 << 20;
static const pd_error no_memory = {PD_NO_MEMORY, "out of memory"};

typedef struct {
    const pd_gen_prompt_info *prompt;
    pd_gen_usage usage;
    uint32_t choice;
} opening;

typedef struct {
    pd_oai_call call;
    pd_oai_style style;
    pd_buf head; /* the members that the reply and all its chunks begin with */
    uint32_t n_choices;
    pd_gen_usage usage; /* once the generation has ended */
    bool ended;

    /* Whole */
    pd_oai_joined *joined;
    size_t reply_bytes;

    /* Streamed. The opening of a long prompt is written by a worker, and later chunks wait for it. */
    uint64_t *text_offsets;
    pd_buf chunks; /* written and not sent */
    opening *openings;
    uint32_t n_openings, n_sent_openings;
} completion;

static void release(pd_oai_call *call) {
    completion *self = (completion *)call;
    for (uint32_t i = 0; self->joined && i < self->n_choices; i++) pd_oai_joined_free(&self->joined[i]);
    free(self->joined);
    free(self->text_offsets);
    free(self->openings);
    pd_buf_free(&self->head);
    pd_buf_free(&self->chunks);
}

static pd_json begin_choices(const completion *self, pd_buf *out) {
    pd_json json = {.out = out};
    if (self->style.options->stream) pd_buf_puts(out, "data: ");
    pd_json_begin_object(&json);
    pd_json_raw(&json, pd_buf_str(&self->head));
    pd_json_begin_array(pd_json_key(&json, "choices"));
    return json;
}

/* Whole */

static pd_status write_reply(pd_oai_call *call, pd_error *err) {
    completion *self = (completion *)call;
    pd_json json = begin_choices(self, &call->out);
    for (uint32_t i = 0; i < self->n_choices; i++) pd_oai_write_whole(&json, self->style, &self->joined[i].delta);
    pd_json_end_array(&json);
    pd_oai_write_usage(pd_json_key(&json, "usage"), self->usage);
    if (self->style.options->is_chat) pd_oai_write_prompt_members(&json, self->style, self->joined[0].delta.prompt);
    pd_json_end_object(&json);
    return call->out.failed ? pd_fail_no_memory(err) : PD_OK;
}

static void join_delta(void *user, const pd_gen_delta *delta) {
    static const pd_error too_large = {PD_INVALID, "the reply has grown beyond 256 MiB: stream it, or ask for less"};
    completion *self = user;
    if (delta->prompt) self->reply_bytes += pd_oai_prompt_bytes(self->style.options, delta->prompt);
    self->reply_bytes += pd_oai_delta_bytes(self->style.options, delta);
    if (self->reply_bytes > max_reply_bytes)
        pd_oai_call_fail(&self->call, &too_large);
    else if (!pd_oai_join(&self->joined[delta->choice], delta))
        pd_oai_call_fail(&self->call, &no_memory);
}

static void end_whole(void *user, const pd_error *error) {
    static const pd_oai_work work = {write_reply, pd_oai_call_reply};
    completion *self = user;
    self->usage = pd_generation_usage(self->call.generation);
    if (error)
        pd_oai_call_fail(&self->call, error);
    else
        pd_oai_call_do(&self->call, &work, self->reply_bytes);
}

/* Streamed */

static void end_chunk(const completion *self, pd_json *json, pd_gen_usage usage, bool is_usage_chunk) {
    if (is_usage_chunk || self->style.options->continuous_usage)
        pd_oai_write_usage(pd_json_key(json, "usage"), usage);
    else if (self->style.options->include_usage)
        pd_json_null(pd_json_key(json, "usage"));
    pd_json_end_object(json);
    pd_buf_puts(json->out, "\n\n");
}

static void write_opening(const completion *self, const opening *start, pd_buf *out) {
    pd_json json = begin_choices(self, out);
    pd_oai_write_opening(&json, self->style, start->choice, start->prompt);
    pd_json_end_array(&json);
    if (self->style.options->is_chat) pd_oai_write_prompt_members(&json, self->style, start->prompt);
    end_chunk(self, &json, start->usage, false);
}

static pd_status write_next_opening(pd_oai_call *call, pd_error *err) {
    completion *self = (completion *)call;
    write_opening(self, &self->openings[self->n_sent_openings], &call->out);
    return call->out.failed ? pd_fail_no_memory(err) : PD_OK;
}

static void send_chunks(completion *self);

static void send_opening(pd_oai_call *call) {
    completion *self = (completion *)call;
    pd_exchange_write(call->exchange, pd_buf_str(&call->out));
    pd_buf_free(&call->out);
    self->n_sent_openings++;
    send_chunks(self);
}

static void send_chunks(completion *self) {
    static const pd_oai_work work = {write_next_opening, send_opening};
    pd_oai_call *call = &self->call;
    if (call->work) return;
    if (self->chunks.failed) {
        pd_oai_call_fail(call, &no_memory);
    } else if (self->n_sent_openings < self->n_openings) {
        const pd_gen_prompt_info *prompt = self->openings[self->n_sent_openings].prompt;
        pd_oai_call_do(call, &work, pd_oai_prompt_bytes(self->style.options, prompt));
    } else {
        if (self->chunks.size) pd_exchange_write(call->exchange, pd_buf_str(&self->chunks));
        pd_buf_truncate(&self->chunks, 0);
        if (self->ended) pd_oai_call_end_stream(call);
    }
}

static void open_choice(completion *self, const pd_gen_delta *first) {
    const pd_oai_options *options = self->style.options;
    opening start = {.prompt = first->prompt, .usage = first->usage, .choice = first->choice};
    start.usage.completion_tokens = 0;
    if (options->logprobs && !options->is_chat) self->text_offsets[first->choice] = pd_oai_echo_width(first->prompt);
    if (pd_oai_prompt_bytes(options, first->prompt) > PD_JOB_INLINE_BYTES)
        self->openings[self->n_openings++] = start;
    else
        write_opening(self, &start, &self->chunks);
}

static void stream_delta(void *user, const pd_gen_delta *delta) {
    completion *self = user;
    if (!self->call.exchange) return;
    if (delta->prompt && pd_oai_has_opening(self->style.options)) open_choice(self, delta);
    pd_json json = begin_choices(self, &self->chunks);
    pd_oai_write_delta(&json, self->style, delta, &self->text_offsets[delta->choice]);
    pd_json_end_array(&json);
    end_chunk(self, &json, delta->usage, false);
    send_chunks(self);
}

static void begin_stream(void *user) {
    pd_oai_call *call = user;
    call->streaming = true;
    pd_exchange_add_header(call->exchange, "cache-control", "no-cache");
    pd_exchange_add_header(call->exchange, "x-accel-buffering", "no"); /* or nginx holds the events back */
    pd_exchange_begin(call->exchange, 200, "text/event-stream; charset=utf-8");
}

static void end_stream(void *user, const pd_error *error) {
    completion *self = user;
    if (!self->call.exchange) return;
    if (error) {
        pd_oai_call_fail(&self->call, error);
        return;
    }
    if (self->style.options->include_usage) {
        pd_json json = begin_choices(self, &self->chunks);
        pd_json_end_array(&json);
        end_chunk(self, &json, pd_generation_usage(self->call.generation), true);
    }
    self->ended = true;
    send_chunks(self);
}

/* Starting */

static void write_head(completion *self, const char *model) {
    const pd_oai_options *options = self->style.options;
    const char *chat_object = options->stream ? "chat.completion.chunk" : "chat.completion";
    /* A request id needs no escaping. */
    pd_buf_printf(&self->head, "\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%lld,\"model\":",
                  options->is_chat ? "chatcmpl" : "cmpl", pd_exchange_request_id(self->call.exchange).data,
                  options->is_chat ? chat_object : "text_completion", (long long)time(NULL));
    pd_json_string(&(pd_json){.out = &self->head}, model);
}

static bool make_room(completion *self) {
    self->n_choices = pd_generation_n_choices(self->call.generation);
    if (!self->style.options->stream) return (self->joined = calloc(self->n_choices, sizeof *self->joined)) != NULL;
    self->text_offsets = calloc(self->n_choices, sizeof *self->text_offsets);
    self->openings = calloc(self->n_choices, sizeof *self->openings);
    return self->text_offsets && self->openings;
}

static void start(pd_oai_call *call) {
    static const pd_gen_callbacks whole = {.delta = join_delta, .ended = end_whole};
    static const pd_gen_callbacks streamed = {.accepted = begin_stream, .delta = stream_delta, .ended = end_stream};
    completion *self = (completion *)call;
    const pd_generator_config *config = pd_generator_get_config(call->generator);
    self->style = (pd_oai_style){config->tokenizer, &call->request.options};
    write_head(self, config->names[0]);

    pd_gen_request *request = &call->request.generation;
    request->tenant = pd_exchange_tenant(call->exchange);
    request->arrival_ns = pd_exchange_arrival_ns(call->exchange);
    const pd_gen_callbacks *callbacks = call->request.options.stream ? &streamed : &whole;
    pd_error error;
    if (pd_gen_start(call->generator, request, callbacks, self, &call->generation, &error) != PD_OK)
        pd_oai_call_fail(call, &error);
    else if (self->head.failed || !make_room(self))
        pd_oai_call_fail(call, &no_memory);
}

void pd_oai_complete(pd_generator *generator, pd_exchange *exchange, pd_oai_route route) {
    static const pd_oai_work work = {pd_oai_call_parse, start};
    pd_oai_call *call = pd_oai_call_new(generator, exchange, route, sizeof(completion));
    if (!call) return;
    call->release = release;
    pd_oai_call_do(call, &work, call->body.size);
}
