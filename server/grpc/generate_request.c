#include "server/grpc/generate_request.h"

#include "base/utf8.h"
#include "paged/v1/inference.pb.h"
#include "proto/message.h"

/* The JSON parser bounds each text by itself, and a request may have many. */
enum { MAX_JSON_BYTES = 4 << 20 };

/* Builds messages and tools in OpenAI's form. After a failure every call is harmless, and the first error stays. */
typedef struct {
    pd_error *err;
    pd_status status;
    size_t json_bytes;
} builder;

/* Takes over `value`, and returns it borrowed. NULL stands for a failure, in and out. */
static json_t *put(builder *build, json_t *parent, const char *key, json_t *value) {
    if ((key ? json_object_set_new(parent, key, value) : json_array_append_new(parent, value)) == 0) return value;
    if (build->status == PD_OK) build->status = pd_fail_no_memory(build->err);
    return NULL;
}

static void put_text(builder *build, json_t *object, const char *key, pd_str text) {
    if (!text.data) return;
    if (build->status == PD_OK && !pd_utf8_valid(text))
        build->status = pd_fail(build->err, PD_INVALID, "the %s of a message or tool is not valid UTF-8", key);
    put(build, object, key, json_stringn_nocheck(text.data, text.size));
}

static json_t *parse_object(builder *build, const char *field, pd_str text) {
    json_t *value = NULL;
    if (build->status != PD_OK) return NULL;
    build->json_bytes += text.size;
    if (build->json_bytes > MAX_JSON_BYTES)
        build->status = pd_fail(build->err, PD_TOO_LARGE, "the request has more than %d bytes of JSON", MAX_JSON_BYTES);
    else
        build->status = pd_gen_parse_json(text, &value, build->err);
    if (build->status == PD_OK && !json_is_object(value))
        build->status = pd_fail(build->err, PD_INVALID, "not a JSON object");
    if (build->status != PD_OK) pd_error_prefix(build->err, "%s", field);
    return value;
}

/* Returns the "function" object inside. */
static json_t *add_function(builder *build, json_t *array, pd_str id, pd_str name) {
    json_t *entry = put(build, array, NULL, json_object());
    put_text(build, entry, "id", id);
    put_text(build, entry, "type", pd_str_of("function"));
    json_t *function = put(build, entry, "function", json_object());
    put_text(build, function, "name", name);
    return function;
}

static void add_message(builder *build, json_t *array, const paged_v1_Message *from) {
    json_t *message = put(build, array, NULL, json_object());
    put_text(build, message, "role", from->role);
    put_text(build, message, "content", from->content.data ? from->content : pd_str_of(""));
    put_text(build, message, "name", from->name);
    put_text(build, message, "reasoning_content", from->reasoning_content);
    put_text(build, message, "tool_call_id", from->tool_call_id);
    json_t *calls = from->tool_calls.count ? put(build, message, "tool_calls", json_array()) : NULL;
    for (size_t i = 0; i < from->tool_calls.count; i++) {
        const paged_v1_ToolCall *call = &from->tool_calls.items[i];
        put_text(build, add_function(build, calls, call->id, call->name), "arguments",
                 call->arguments.size ? call->arguments : pd_str_of("{}"));
    }
}

static pd_status read_chat(const paged_v1_GenerateRequest *from, pd_gen_request *to, pd_error *err) {
    builder build = {.err = err};
    if (from->messages.count) to->messages = json_array();
    for (size_t i = 0; i < from->messages.count; i++) add_message(&build, to->messages, &from->messages.items[i]);
    if (from->tools.count) to->tools = json_array();
    for (size_t i = 0; i < from->tools.count; i++) {
        const paged_v1_Tool *tool = &from->tools.items[i];
        json_t *function = add_function(&build, to->tools, (pd_str){0}, tool->name);
        put_text(&build, function, "description", tool->description);
        if (tool->has_strict) put(&build, function, "strict", json_boolean(tool->strict));
        if (tool->parameters.size)
            put(&build, function, "parameters", parse_object(&build, "a tool's parameters", tool->parameters));
    }
    if (from->chat_template_kwargs.size)
        to->chat_template_kwargs = parse_object(&build, "chat_template_kwargs", from->chat_template_kwargs);
    PD_TRY(build.status);

    if (from->tool_choice.size) PD_TRY(pd_gen_request_choose_tools(to, from->tool_choice, err));
    if (!from->tool_name.size) return PD_OK;
    if (from->tool_choice.size && to->tool_choice != PD_GEN_TOOL_REQUIRED)
        return pd_fail(err, PD_INVALID, "tool_name needs tool_choice to be empty or \"required\"");
    return pd_gen_request_name_tool(to, from->tool_name, err);
}

static pd_status read_choices(const paged_v1_GenerateRequest *from, pd_gen_request *to, pd_error *err) {
    if (from->choice.count > PD_GEN_MAX_JSON_CONTAINERS)
        return pd_fail(err, PD_TOO_LARGE, "choice may have at most %d items", PD_GEN_MAX_JSON_CONTAINERS);
    PD_TRY(pd_gen_request_constrain(to, PD_CONTENT_CHOICE, "choice", json_array(), err));
    for (size_t i = 0; i < from->choice.count; i++) {
        pd_str text = from->choice.items[i];
        if (!pd_utf8_valid(text)) return pd_fail(err, PD_INVALID, "choice has a string that is not valid UTF-8");
        if (json_array_append_new(to->content.value, json_stringn_nocheck(text.size ? text.data : "", text.size)) != 0)
            return pd_fail_no_memory(err);
    }
    return PD_OK;
}

static pd_status read_constraint(const paged_v1_GenerateRequest *from, pd_gen_request *to, pd_error *err) {
    if (from->json_schema.size > MAX_JSON_BYTES)
        return pd_fail(err, PD_TOO_LARGE, "json_schema has more than %d bytes", MAX_JSON_BYTES);
    if (from->json_schema.size) PD_TRY(pd_gen_request_constrain_to_schema(to, "json_schema", from->json_schema, err));
    if (from->json_object) PD_TRY(pd_gen_request_constrain_to_object(to, "json_object", err));
    if (from->choice.count) PD_TRY(read_choices(from, to, err));
    if (!from->regex.size) return PD_OK;
    if (!pd_utf8_valid(from->regex)) return pd_fail(err, PD_INVALID, "regex is not valid UTF-8");
    json_t *pattern = json_stringn_nocheck(from->regex.data, from->regex.size);
    return pd_gen_request_constrain(to, PD_CONTENT_REGEX, "regex", pattern, err);
}

static pd_status read_id(const char *field, uint32_t id, int32_t *out, pd_error *err) {
    if (id > INT32_MAX)
        return pd_fail(err, PD_INVALID, "%s has the token id %u, which is outside the vocabulary", field, id);
    *out = (int32_t)id;
    return PD_OK;
}

static pd_status read_ids(const char *field, const uint32_t *ids, size_t count, pd_buf *out, pd_error *err) {
    int32_t *copy = count ? pd_buf_extend(out, count * sizeof *copy) : NULL;
    for (size_t i = 0; copy && i < count; i++) PD_TRY(read_id(field, ids[i], &copy[i], err));
    return PD_OK;
}

static pd_status read_prompt(const paged_v1_GenerateRequest *from, pd_gen_request *to, pd_error *err) {
    int n_given = (from->prompt.size > 0) + (from->prompt_token_ids.count > 0) + (from->messages.count > 0);
    if (n_given != 1)
        return pd_fail(err, PD_INVALID, "%s: give exactly one of prompt, prompt_token_ids and messages",
                       n_given ? "there is more than one prompt" : "the prompt is empty");
    if (from->messages.count) return PD_OK;
    pd_gen_prompt *prompt = pd_gen_request_add_prompt(to);
    if (!prompt) return pd_fail_no_memory(err);
    prompt->is_text = from->prompt.size > 0;
    if (prompt->is_text) pd_buf_append(&prompt->text, from->prompt.data, from->prompt.size);
    return read_ids("prompt", from->prompt_token_ids.items, from->prompt_token_ids.count, &prompt->token_ids, err);
}

static pd_status read_lists(const paged_v1_GenerateRequest *from, pd_gen_request *to, pd_error *err) {
    for (size_t i = 0; i < from->stop.count; i++) {
        pd_buf *stop = pd_gen_request_add_stop(to);
        if (!stop) return pd_fail_no_memory(err);
        pd_buf_append(stop, from->stop.items[i].data, from->stop.items[i].size);
    }
    PD_TRY(
        read_ids("stop_token_ids", from->stop_token_ids.items, from->stop_token_ids.count, &to->stop_token_ids, err));
    for (size_t i = 0; i < from->logit_bias.count; i++) {
        pd_gen_bias bias = {.bias = from->logit_bias.items[i].value};
        PD_TRY(read_id("logit_bias", from->logit_bias.items[i].key, &bias.token, err));
        pd_buf_append(&to->logit_bias, &bias, sizeof bias);
    }
    return PD_OK;
}

static void read_scalars(const paged_v1_GenerateRequest *from, pd_gen_request *to) {
#define OPTIONAL(field) (to->field.set = from->has_##field, to->field.value = from->field)
    OPTIONAL(n), OPTIONAL(max_tokens), OPTIONAL(seed), OPTIONAL(logprobs), OPTIONAL(prompt_logprobs);
    OPTIONAL(temperature), OPTIONAL(top_k), OPTIONAL(top_p), OPTIONAL(min_p);
    OPTIONAL(repetition_penalty), OPTIONAL(frequency_penalty), OPTIONAL(presence_penalty);
    OPTIONAL(add_generation_prompt), OPTIONAL(add_special_tokens), OPTIONAL(skip_special_tokens);
    OPTIONAL(truncate_prompt_tokens);
#undef OPTIONAL
    to->min_tokens = (pd_opt_int){from->min_tokens != 0, from->min_tokens};
    to->priority = (pd_opt_int){from->priority != 0, from->priority};
    to->ignore_eos = from->ignore_eos;
    to->echo = from->echo;
    to->include_stop_str_in_output = from->include_stop_str_in_output;
    to->continue_final_message = from->continue_final_message;
    to->single_tool_call = from->has_parallel_tool_calls && !from->parallel_tool_calls;
    if (from->model.size) pd_buf_append(&to->model, from->model.data, from->model.size);
    if (from->cache_salt.size) pd_buf_append(&to->cache_salt, from->cache_salt.data, from->cache_salt.size);
}

pd_status pd_grpc_read_generate_request(pd_str bytes, pd_gen_request *out, pd_grpc_reply_options *options,
                                        pd_error *err) {
    paged_v1_GenerateRequest request = {0};
    PD_TRY(pd_proto_decode(bytes, paged_v1_GenerateRequest_fields, &request, err));
    *options = (pd_grpc_reply_options){request.return_prompt_token_ids, request.continuous_usage_stats};
    read_scalars(&request, out);
    pd_status status = read_prompt(&request, out, err);
    if (status == PD_OK) status = read_lists(&request, out, err);
    if (status == PD_OK) status = read_chat(&request, out, err);
    if (status == PD_OK) status = read_constraint(&request, out, err);
    pd_proto_release(paged_v1_GenerateRequest_fields, &request);
    return status;
}
