/* Any server with OpenAI's streaming completions. Nothing beyond `ignore_eos` and the sampling fields that the user
 * chose is asked of a server that has not shown that it is ours. */
#include "client/bench/target.h"

#include "base/json_reader.h"
#include "base/json_writer.h"
#include "base/math.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

static uint32_t count_at(const json_t *object, const char *key) {
    double value = json_number_value(json_object_get(object, key));
    return value > 0 && value <= UINT32_MAX ? (uint32_t)value : 0;
}

static const char *text_at(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static const json_t *find_model(const json_t *models, const char *name) {
    for (size_t i = 0; i < json_array_size(models); i++) {
        const char *id = text_at(json_array_get(models, i), "id");
        if (id && (!name || strcmp(id, name) == 0)) return json_array_get(models, i);
    }
    return NULL;
}

static pd_status describe(pd_target *target, pd_error *err) {
    pd_collected collected = {0};
    pd_http_call_options call = {.path = "/v1/models", .timeout_ms = PD_DESCRIBE_TIMEOUT_MS};
    pd_status status =
        pd_target_wait(target, pd_call_http(target->channel, &call, pd_collector(&collected)), &collected, err);
    json_t *list;
    if (pd_json_read(pd_buf_str(&collected.body), JSON_DECODE_INT_AS_REAL, &list, NULL) == PD_NO_MEMORY)
        status = pd_fail_no_memory(err);
    const json_t *model = find_model(json_object_get(list, "data"), target->options.model);
    const char *name = model ? text_at(model, "id") : target->options.model;
    if (status == PD_OK || status == PD_NOT_FOUND)
        status = name ? PD_OK : pd_fail(err, PD_NOT_FOUND, "the server lists no model at /v1/models; give --model");
    if (status == PD_OK) {
        pd_buf_puts(&target->model, name);
        target->vocab_size = count_at(model, "vocab_size");
        target->max_model_len = count_at(model, "max_model_len");
        const char *owner = text_at(model, "owned_by");
        target->counts_tokens = owner && strcmp(owner, "paged") == 0;
    }
    json_decref(list);
    pd_buf_free(&collected.body);
    return status;
}

static void write_prompt(pd_json *json, bool is_chat, const pd_client_request *request) {
    if (is_chat) {
        pd_json_begin_array(pd_json_key(json, "messages"));
        pd_json_begin_object(json);
        pd_json_string(pd_json_key(json, "role"), "user");
        pd_json_string(pd_json_key(json, "content"), request->prompt);
        pd_json_end_object(json);
        pd_json_end_array(json);
    } else if (request->prompt) {
        pd_json_string(pd_json_key(json, "prompt"), request->prompt);
    } else {
        pd_json_begin_array(pd_json_key(json, "prompt"));
        for (size_t i = 0; i < request->n_prompt_token_ids; i++) pd_json_uint(json, request->prompt_token_ids[i]);
        pd_json_end_array(json);
    }
}

/* Where the extra body has the key, its value goes instead of ours. */
static void set_default(json_t *settings, const char *key, json_t *value) {
    if (json_object_get(settings, key))
        json_decref(value);
    else
        json_object_set_new(settings, key, value);
}

static void set_real(json_t *settings, const char *key, pd_client_real value) {
    if (value.given) set_default(settings, key, json_real(value.value));
}

/* Every member but the prompt, as a JSON object from malloc. */
static char *dump_settings(const pd_target *target, const pd_client_request *request) {
    json_t *settings = target->extra_body ? json_copy(target->extra_body) : json_object();
    set_default(settings, "model", json_string(request->model));
    set_default(settings, "max_tokens", json_integer(request->max_tokens));
    set_default(settings, "stream", json_true());
    if (!(target->refused_fields & PD_REFUSES_STREAM_OPTIONS))
        set_default(
            settings, "stream_options",
            json_pack(target->counts_tokens ? "{sbsb}" : "{sb}", "include_usage", 1, "continuous_usage_stats", 1));
    if (request->ignore_eos && !(target->refused_fields & PD_REFUSES_IGNORE_EOS))
        set_default(settings, "ignore_eos", json_true());
    if (request->top_k.given) set_default(settings, "top_k", json_integer(request->top_k.value));
    set_real(settings, "temperature", request->temperature);
    set_real(settings, "top_p", request->top_p);
    set_real(settings, "min_p", request->min_p);
    set_real(settings, "presence_penalty", request->presence_penalty);
    set_real(settings, "frequency_penalty", request->frequency_penalty);
    set_real(settings, "repetition_penalty", request->repetition_penalty);
    char *text = json_dumps(settings, JSON_COMPACT | JSON_EMBED);
    json_decref(settings);
    return text;
}

static pd_call *send_request(pd_target *target, const pd_client_request *request, pd_call_handler handler) {
    char *settings = dump_settings(target, request);
    if (!settings) return NULL;
    pd_buf body = {0};
    pd_json json = {.out = &body};
    pd_json_begin_object(&json);
    write_prompt(&json, target->is_chat, request);
    pd_json_raw(&json, pd_str_of(settings));
    pd_json_end_object(&json);
    pd_http_call_options options = {target->options.path, pd_buf_str(&body), true, target->options.timeout_ms};
    pd_call *call = body.failed ? NULL : pd_call_http(target->channel, &options, handler);
    pd_buf_free(&body);
    free(settings);
    return call;
}

/* A chat's first event may hold only the role, and a last event only the reason for finishing. A completion's event
 * with neither text nor a reason is a token that is only part of a character. */
static bool has_token(const json_t *choice, bool finishes) {
    static const char *const keys[] = {"content", "reasoning_content", "reasoning"};
    const json_t *delta = json_object_get(choice, "delta"), *text = json_object_get(choice, "text");
    for (size_t i = 0; i < PD_COUNT(keys); i++)
        if (json_string_length(json_object_get(delta, keys[i]))) return true;
    return json_array_size(json_object_get(delta, "tool_calls")) || json_string_length(text) || (text && !finishes);
}

static void read_chunk(const pd_target *target, const json_t *chunk, pd_bench_reply *reply) {
    const json_t *usage = json_object_get(chunk, "usage");
    if (json_is_object(usage)) {
        reply->prompt_tokens = count_at(usage, "prompt_tokens");
        reply->completion_tokens = count_at(usage, "completion_tokens");
        reply->cached_tokens = count_at(json_object_get(usage, "prompt_tokens_details"), "cached_tokens");
    }
    const json_t *choice = json_array_get(json_object_get(chunk, "choices"), 0);
    if (!choice) return;
    bool finishes = json_string_length(json_object_get(choice, "finish_reason")) > 0;
    reply->is_finished |= finishes;
    if (target->counts_tokens && json_is_object(usage))
        reply->n_streamed = PD_MAX(reply->n_streamed, reply->completion_tokens);
    else
        reply->n_streamed += has_token(choice, finishes);
}

static pd_status read_event(const pd_target *target, pd_str data, pd_bench_reply *reply, pd_error *err) {
    if (pd_str_is(data, "[DONE]")) reply->is_finished = true;
    if (!data.size || pd_str_is(data, "[DONE]")) return PD_OK;
    json_error_t cause;
    json_t *chunk;
    if (pd_json_read(data, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &chunk, &cause) == PD_NO_MEMORY)
        return pd_fail_no_memory(err);
    if (!chunk) return pd_fail(err, PD_INTERNAL, "an event is not JSON: %s", cause.text);
    const json_t *error = json_object_get(chunk, "error");
    pd_status status = PD_OK;
    if (error && !json_is_null(error)) {
        const char *message = json_is_string(error) ? json_string_value(error) : text_at(error, "message");
        status = pd_fail(err, PD_INTERNAL, "%s", message ? message : "the server sent an error without a message");
    } else {
        read_chunk(target, chunk, reply);
    }
    json_decref(chunk);
    return status;
}

const pd_target_protocol pd_openai_protocol = {"openai", describe, send_request, read_event};
