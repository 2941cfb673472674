#include "tests/faults/requests.h"

#include "base/math.h"
#include "client/core/events.h"
#include "paged/v1/inference.pb.h"
#include "proto/grpc.h"
#include "tests/server/wire.h"
#include "tests/support/check.h"

#include <jansson.h>

#define CHAT                                                                                                     \
    "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": {}}}], \"seed\": 1,"  \
    " \"messages\": [{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"ab 1 ab ab ab ab\"}]}," \
    " {\"role\": \"assistant\", \"tool_calls\": [{\"id\": \"c\", \"type\": \"function\", \"function\":"          \
    " {\"name\": \"f\", \"arguments\": \"{\\\"a\\\": 0.12345678901234567890}\"}}]},"                             \
    " {\"role\": \"tool\", \"tool_call_id\": \"c\", \"content\": \"b\"}], \"logprobs\": true, \"max_tokens\": 12,"

#define TIMES_8(text) text text text text text text text text
/* Enough for the worker threads to take it, and a single unknown token. */
#define LONG_TEXT TIMES_8(TIMES_8(TIMES_8(TIMES_8("zzzzzzzzz"))))

/* clang-format off */
const fault_request fault_requests[] = {
    {"chat", "/v1/chat/completions", CHAT "\"n\": 2, \"response_format\": {\"type\": \"text\"}}"},
    {"streamed chat", "/v1/chat/completions",
     CHAT "\"stream\": true, \"stream_options\": {\"include_usage\": true}, \"chat_template_kwargs\": {\"a\": 1}}"},
    {"long chat", "/v1/chat/completions", "{\"messages\": [{\"role\": \"user\", \"content\": \"" LONG_TEXT "\"}]}"},
    {"completion", "/v1/completions",
     "{\"prompt\": [\"a b\", \"<|bot|>\"], \"echo\": true, \"logprobs\": 2, \"stop\": [\"caf\"], \"seed\": 1,"
     " \"logit_bias\": {\"5\": 1}, \"stop_token_ids\": [11], \"presence_penalty\": 1, \"cache_salt\": \"s\"}"},
    {"streamed completion", "/v1/completions", "{\"prompt\": [3, 4], \"stream\": true, \"logprobs\": 1, \"seed\": 1}"},
    {"tokenize", "/tokenize", "{\"messages\": [{\"role\": \"user\", \"content\": \"e\\u0301 ab\"}]}"},
    {"detokenize", "/detokenize", "{\"tokens\": [7, 8, 9]}"},
    {"model", "/v1/models/counting", NULL},
    /* prompt, seed, stop, logprobs */
    {"gRPC prompt", PD_GRPC_GENERATE_PATH, "\x0a\x09" "ab<|bot|>" "\x50\x01" "\x6a\x03" "caf" "\xa0\x01\x02"},
    /* messages {role, content}, seed, tools {name, parameters}, chat_template_kwargs */
    {"gRPC chat", PD_GRPC_GENERATE_PATH,
     "\x1a\x0a\x0a\x04" "user" "\x12\x02" "ab" "\x50\x01" "\xda\x01\x07\x0a\x01" "f" "\x1a\x02{}"
     "\xfa\x01\x07{\"a\":1}"},
    {"gRPC info", PD_GRPC_INFO_PATH, ""},
    /* file_containing_symbol */
    {"gRPC reflection", "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", "\x22\x0e" "paged.v1.Usage"},
    {0},
};
/* clang-format on */

static const char *const telling_keys[] = {"text",   "content", "reasoning", "name",          "arguments",   "token",
                                           "tokens", "prompt",  "root",      "finish_reason", "total_tokens"};

/* Joins the strings and integers below every `key`. */
static void gather(json_t *json, const char *key, bool is_below, pd_buf *gist) {
    if (is_below && json_is_string(json)) pd_buf_puts(gist, json_string_value(json));
    if (is_below && json_is_integer(json)) pd_buf_printf(gist, "%lld,", json_integer_value(json));
    for (size_t i = 0; i < json_array_size(json); i++) gather(json_array_get(json, i), key, is_below, gist);
    for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at))
        gather(json_object_iter_value(at), key, pd_str_is(pd_str_of(json_object_iter_key(at)), key), gist);
}

static bool add_chunk(json_t *chunks, pd_str text) {
    json_t *chunk = json_loadb(text.data, text.size, 0, NULL);
    CHECK(json_array_append_new(chunks, chunk) == 0);
    return !json_object_get(chunk, "error");
}

static bool add_events(json_t *chunks, pd_str body) {
    pd_event_reader reader = {0};
    bool succeeded = true, done = false;
    for (pd_str data; pd_event_next(&reader, &body, SIZE_MAX, &data, NULL) == PD_OK && data.data;) {
        CHECK(!done);
        done = pd_str_is(data, "[DONE]");
        CHECK(done || succeeded);
        if (!done) succeeded = add_chunk(chunks, data);
    }
    pd_event_reader_free(&reader);
    CHECK(done || !succeeded);
    return succeeded;
}

static bool read_http(const wire_reply *reply, pd_buf *gist) {
    pd_str body = pd_buf_str(&reply->body);
    if (reply->status == WIRE_BROKEN || reply->status == 429 || reply->status >= 500) return false;
    if (reply->status != 200) FAIL("status %d: %s", reply->status, body.data);
    json_t *chunks = json_array();
    bool succeeded = body.data[0] == '{' ? add_chunk(chunks, body) : add_events(chunks, body);
    for (size_t i = 0; i < PD_COUNT(telling_keys); i++) {
        gather(chunks, telling_keys[i], false, gist);
        pd_buf_putc(gist, '|');
    }
    json_decref(chunks);
    return succeeded;
}

static void gather_generated(pd_str body, pd_buf *gist) {
    pd_buf reasoning = {0};
    for (pd_str message; pd_grpc_next_message(&body, SIZE_MAX, &message, NULL) == PD_OK && message.data;) {
        paged_v1_GenerateResponse response = {0};
        CHECK_OK(pd_proto_decode(message, paged_v1_GenerateResponse_fields, &response, &check_error));
        pd_buf_append(gist, response.text.data, response.text.size);
        pd_buf_append(gist, response.finish_reason.data, response.finish_reason.size);
        pd_buf_append(&reasoning, response.reasoning_content.data, response.reasoning_content.size);
        pd_proto_release(paged_v1_GenerateResponse_fields, &response);
    }
    CHECK_EQ(body.size, 0);
    pd_buf_append(gist, reasoning.data, reasoning.size);
    pd_buf_free(&reasoning);
}

static bool read_grpc(const wire_reply *reply, bool generates, pd_buf *gist) {
    int status = reply->status;
    if (status == WIRE_BROKEN || status == PD_GRPC_INTERNAL || status == PD_GRPC_UNAVAILABLE ||
        status == PD_GRPC_RESOURCE_EXHAUSTED)
        return false;
    CHECK_EQ(status, PD_GRPC_OK);
    if (generates)
        gather_generated(pd_buf_str(&reply->body), gist);
    else
        for (size_t i = 0; i < reply->body.size; i++) pd_buf_printf(gist, "%02x", (uint8_t)reply->body.data[i]);
    return true;
}

bool fault_request_send(const char *socket_path, const fault_request *request, pd_buf *gist) {
    bool is_grpc = request->body && request->body[0] != '{';
    pd_str body = request->body ? pd_str_of(request->body) : (pd_str){0};
    wire_reply reply = is_grpc ? wire_grpc(socket_path, request->path, body, (pd_str){0})
                               : wire_http(socket_path, request->path, body);
    bool generates = pd_str_is(pd_str_of(request->path), PD_GRPC_GENERATE_PATH);
    bool succeeded = is_grpc ? read_grpc(&reply, generates, gist) : read_http(&reply, gist);
    pd_buf_free(&reply.body);
    return succeeded;
}
