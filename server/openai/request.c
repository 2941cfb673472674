#include "server/openai/request.h"

#include "base/math.h"
#include "server/openai/structured.h"
#include "server/openai/unhonoured.h"

#include <float.h>
#include <stdio.h>
#include <string.h>

enum { DEFAULT_COMPLETION_TOKENS = 16 };

/* The body as it was read: what goes straight into the request, and what has to be weighed against other fields. */
typedef struct {
    pd_oai_request request;
    pd_opt_int max_completion_tokens, top_logprobs;
    pd_opt_bool parallel_tool_calls, include_reasoning;
    bool chat_logprobs, has_stream_options;
    json_t *documents, *reasoning_effort;
} body_fields;

/* `value` is not null. */
typedef pd_status field_reader(const char *name, json_t *value, void *to, pd_error *err);

static pd_status read_flag(const char *name, json_t *value, void *to, pd_error *err) {
    if (!json_is_boolean(value)) return pd_fail(err, PD_INVALID, "%s must be true or false", name);
    *(bool *)to = json_is_true(value);
    return PD_OK;
}

static pd_status read_bool(const char *name, json_t *value, void *to, pd_error *err) {
    pd_opt_bool *option = to;
    option->set = true;
    return read_flag(name, value, &option->value, err);
}

/* 16.0 is an integer too: some languages write all numbers so. */
static bool to_integer(const json_t *value, int64_t *out) {
    double real = json_real_value(value);
    if (!json_is_number(value) || real < -0x1p63 || real >= 0x1p63 || real != (double)(int64_t)real) return false;
    *out = json_is_integer(value) ? json_integer_value(value) : (int64_t)real;
    return true;
}

static pd_status read_int(const char *name, json_t *value, void *to, pd_error *err) {
    pd_opt_int *option = to;
    option->set = true;
    return to_integer(value, &option->value) ? PD_OK
                                             : pd_fail(err, PD_INVALID, "%s must be a signed 64-bit integer", name);
}

static pd_status read_real(const char *name, json_t *value, void *to, pd_error *err) {
    if (!json_is_number(value)) return pd_fail(err, PD_INVALID, "%s must be a number", name);
    *(pd_opt_real *)to = (pd_opt_real){true, json_number_value(value)};
    return PD_OK;
}

static pd_status read_text(const char *name, json_t *value, void *to, pd_error *err) {
    if (!json_is_string(value)) return pd_fail(err, PD_INVALID, "%s must be a string", name);
    pd_buf_append(to, json_string_value(value), json_string_length(value));
    return ((pd_buf *)to)->failed ? pd_fail_no_memory(err) : PD_OK;
}

static pd_status read_json(const char *name, json_t *value, void *to, pd_error *err) {
    (void)name, (void)err;
    *(json_t **)to = json_incref(value);
    return PD_OK;
}

static pd_status read_ids(const char *name, json_t *value, void *to, pd_error *err) {
    if (!json_is_array(value)) return pd_fail(err, PD_INVALID, "%s must be an array of token ids", name);
    size_t count = json_array_size(value);
    int32_t *ids = count ? pd_buf_extend(to, count * sizeof *ids) : NULL;
    if (count && !ids) return pd_fail_no_memory(err);
    for (size_t i = 0; i < count; i++) {
        int64_t id;
        if (!to_integer(json_array_get(value, i), &id))
            return pd_fail(err, PD_INVALID, "%s must be an array of token ids, but item %zu is no integer", name, i);
        if (id != (int32_t)id)
            return pd_fail(err, PD_INVALID, "%s has the token id %lld, which is outside the vocabulary", name,
                           (long long)id);
        ids[i] = (int32_t)id;
    }
    return PD_OK;
}

static pd_status read_id_prompt(const char *name, json_t *value, void *to, pd_error *err) {
    pd_gen_prompt *prompt = pd_gen_request_add_prompt(to);
    return prompt ? read_ids(name, value, &prompt->token_ids, err) : pd_fail_no_memory(err);
}

static pd_status read_text_prompt(const char *name, json_t *value, void *to, pd_error *err) {
    pd_gen_prompt *prompt = pd_gen_request_add_prompt(to);
    if (!prompt) return pd_fail_no_memory(err);
    prompt->is_text = true;
    return read_text(name, value, &prompt->text, err);
}

static pd_status read_prompts(const char *name, json_t *value, void *to, pd_error *err) {
    if (json_is_string(value)) return read_text_prompt(name, value, to, err);
    if (!json_is_array(value))
        return pd_fail(err, PD_INVALID, "prompt must be a string, an array of token ids, or an array of either");
    json_t *first = json_array_get(value, 0);
    if (!json_is_string(first) && !json_is_array(first)) return read_id_prompt(name, value, to, err);
    if (json_array_size(value) > PD_GEN_MAX_CHOICES)
        return pd_fail(err, PD_INVALID, "prompt may be a batch of at most %d", PD_GEN_MAX_CHOICES);
    field_reader *read_one = json_is_string(first) ? read_text_prompt : read_id_prompt;
    for (size_t i = 0; i < json_array_size(value); i++) {
        char item[32];
        snprintf(item, sizeof item, "prompt[%zu]", i);
        PD_TRY(read_one(item, json_array_get(value, i), to, err));
    }
    return PD_OK;
}

static pd_status add_stop(json_t *value, pd_gen_request *request, pd_error *err) {
    if (!json_is_string(value)) return pd_fail(err, PD_INVALID, "stop must be a string or an array of strings");
    pd_buf *stop = pd_gen_request_add_stop(request);
    return stop ? read_text("stop", value, stop, err) : pd_fail_no_memory(err);
}

static pd_status read_stops(const char *name, json_t *value, void *to, pd_error *err) {
    if (!json_is_array(value)) return add_stop(value, to, err);
    if (json_array_size(value) > PD_GEN_MAX_STOPS)
        return pd_fail(err, PD_INVALID, "%s may have at most %d items", name, PD_GEN_MAX_STOPS);
    for (size_t i = 0; i < json_array_size(value); i++) PD_TRY(add_stop(json_array_get(value, i), to, err));
    return PD_OK;
}

static bool parse_id(const char *text, int32_t *out) {
    int64_t id = 0;
    const char *digit = text;
    while (*digit >= '0' && *digit <= '9' && id <= INT32_MAX) id = id * 10 + (*digit++ - '0');
    *out = (int32_t)id;
    return digit != text && !*digit && id <= INT32_MAX;
}

static pd_status read_biases(const char *name, json_t *value, void *to, pd_error *err) {
    if (!json_is_object(value)) return pd_fail(err, PD_INVALID, "%s must be an object from token ids to numbers", name);
    const char *key;
    json_t *number;
    json_object_foreach(value, key, number) {
        pd_gen_bias bias = {.bias = (float)PD_MAX(-FLT_MAX, PD_MIN(json_number_value(number), FLT_MAX))};
        if (!parse_id(key, &bias.token))
            return pd_fail(err, PD_INVALID, "%s has the key \"%.*s\", which is no token id", name,
                           PD_QUOTED(pd_str_of(key)));
        if (!json_is_number(number)) return pd_fail(err, PD_INVALID, "%s must give each token id a number", name);
        pd_buf_append(to, &bias, sizeof bias);
    }
    return PD_OK;
}

static pd_status read_stream_options(const char *name, json_t *value, void *to, pd_error *err) {
    body_fields *fields = to;
    pd_oai_options *options = &fields->request.options;
    if (!json_is_object(value)) return pd_fail(err, PD_INVALID, "%s must be an object", name);
    fields->has_stream_options = json_object_size(value) > 0;
    json_t *usage = pd_gen_json_member(value, "include_usage");
    json_t *continuous = pd_gen_json_member(value, "continuous_usage_stats");
    if (usage) PD_TRY(read_flag("stream_options.include_usage", usage, &options->include_usage, err));
    if (continuous)
        PD_TRY(read_flag("stream_options.continuous_usage_stats", continuous, &options->continuous_usage, err));
    options->continuous_usage &= options->include_usage;
    return PD_OK;
}

enum {
    GENERATE = PD_OAI_COMPLETION | PD_OAI_CHAT,
    TEMPLATE = PD_OAI_CHAT | PD_OAI_TOKENIZE,
    ANY_ROUTE = GENERATE | PD_OAI_TOKENIZE | PD_OAI_DETOKENIZE,
};

#define AT(member) offsetof(body_fields, member)
#define GENERATION(member) #member, AT(request.generation.member)
#define OPTION(member) #member, AT(request.options.member)
#define WEIGHED(member) #member, AT(member)

static const struct field {
    const char *name;
    size_t offset;
    field_reader *read;
    unsigned routes;
} known_fields[] = {
    {GENERATION(model), read_text, ANY_ROUTE},
    {"prompt", AT(request.generation), read_prompts, PD_OAI_COMPLETION},
    {"prompt", AT(request.generation), read_text_prompt, PD_OAI_TOKENIZE},
    {"tokens", AT(request.generation), read_id_prompt, PD_OAI_DETOKENIZE},
    {GENERATION(add_special_tokens), read_bool, GENERATE | PD_OAI_TOKENIZE},
    {GENERATION(truncate_prompt_tokens), read_int, GENERATE},

    {GENERATION(messages), read_json, TEMPLATE},
    {GENERATION(tools), read_json, TEMPLATE},
    {GENERATION(chat_template_kwargs), read_json, TEMPLATE},
    {WEIGHED(documents), read_json, TEMPLATE},
    {WEIGHED(reasoning_effort), read_json, TEMPLATE},
    {GENERATION(add_generation_prompt), read_bool, TEMPLATE},
    {GENERATION(continue_final_message), read_flag, TEMPLATE},
    {"tool_choice", AT(request.generation), pd_oai_read_tool_choice, PD_OAI_CHAT},
    {WEIGHED(parallel_tool_calls), read_bool, PD_OAI_CHAT},
    {WEIGHED(include_reasoning), read_bool, PD_OAI_CHAT},

    {GENERATION(n), read_int, GENERATE},
    {GENERATION(max_tokens), read_int, GENERATE},
    {WEIGHED(max_completion_tokens), read_int, GENERATE},
    {GENERATION(min_tokens), read_int, GENERATE},
    {GENERATION(seed), read_int, GENERATE},
    {GENERATION(temperature), read_real, GENERATE},
    {GENERATION(top_p), read_real, GENERATE},
    {GENERATION(top_k), read_int, GENERATE},
    {GENERATION(min_p), read_real, GENERATE},
    {GENERATION(repetition_penalty), read_real, GENERATE},
    {GENERATION(frequency_penalty), read_real, GENERATE},
    {GENERATION(presence_penalty), read_real, GENERATE},
    {GENERATION(logit_bias), read_biases, GENERATE},
    {GENERATION(priority), read_int, GENERATE},
    {GENERATION(cache_salt), read_text, GENERATE},

    {"response_format", AT(request.generation), pd_oai_read_response_format, GENERATE},
    {"structured_outputs", AT(request.generation), pd_oai_read_structured_outputs, GENERATE},
    {"guided_json", AT(request.generation), pd_oai_read_guided, GENERATE},
    {"guided_regex", AT(request.generation), pd_oai_read_guided, GENERATE},
    {"guided_choice", AT(request.generation), pd_oai_read_guided, GENERATE},

    {"stop", AT(request.generation), read_stops, GENERATE},
    {GENERATION(stop_token_ids), read_ids, GENERATE},
    {GENERATION(ignore_eos), read_flag, GENERATE},
    {GENERATION(include_stop_str_in_output), read_flag, GENERATE},
    {GENERATION(skip_special_tokens), read_bool, GENERATE | PD_OAI_DETOKENIZE},

    {OPTION(stream), read_flag, GENERATE},
    {"stream_options", 0, read_stream_options, GENERATE},
    {GENERATION(echo), read_flag, GENERATE},
    {GENERATION(logprobs), read_int, PD_OAI_COMPLETION},
    {"logprobs", AT(chat_logprobs), read_flag, PD_OAI_CHAT},
    {WEIGHED(top_logprobs), read_int, PD_OAI_CHAT},
    {GENERATION(prompt_logprobs), read_int, GENERATE},
    {OPTION(return_token_ids), read_flag, GENERATE},
    {OPTION(return_tokens_as_token_ids), read_flag, GENERATE},
    {OPTION(return_token_strs), read_flag, PD_OAI_TOKENIZE},
};

static const struct field *find_field(unsigned routes, const char *name) {
    for (size_t i = 0; i < PD_COUNT(known_fields); i++)
        if ((known_fields[i].routes & routes) && strcmp(known_fields[i].name, name) == 0) return &known_fields[i];
    return NULL;
}

static pd_status read_fields(pd_oai_route route, json_t *body, body_fields *fields, pd_buf *unknown, pd_error *err) {
    if (!json_is_object(body)) return pd_fail(err, PD_INVALID, "the body must be a JSON object");
    const char *name;
    json_t *value;
    json_object_foreach(body, name, value) {
        if (json_is_null(value)) continue;
        const struct field *field = find_field(route, name);
        PD_TRY(field ? field->read(name, value, (char *)fields + field->offset, err)
                     : pd_oai_check_unhonoured(name, value, unknown, err));
    }
    return PD_OK;
}

pd_str pd_oai_blamed_field(const char *message) {
    char name[64];
    size_t size = strspn(message, "abcdefghijklmnopqrstuvwxyz_");
    snprintf(name, sizeof name, "%.*s", (int)size, message);
    if (!find_field(ANY_ROUTE, name) && !pd_oai_is_refused_field(name)) return (pd_str){message, 0};
    return (pd_str){message, size + strspn(message + size, "abcdefghijklmnopqrstuvwxyz_.[]0123456789")};
}

/* The client's own chat_template_kwargs win. */
static pd_status offer_to_template(pd_gen_request *request, const char *name, json_t *value, pd_error *err) {
    json_t **kwargs = &request->chat_template_kwargs;
    if (!*kwargs && !(*kwargs = json_object())) return pd_fail_no_memory(err);
    if (!json_is_object(*kwargs) || json_object_get(*kwargs, name)) return PD_OK;
    return json_object_set(*kwargs, name, value) == 0 ? PD_OK : pd_fail_no_memory(err);
}

static pd_status settle_template(const body_fields *fields, pd_gen_request *request, pd_error *err) {
    if (fields->documents) {
        if (!json_is_array(fields->documents)) return pd_fail(err, PD_INVALID, "documents must be an array");
        PD_TRY(offer_to_template(request, "documents", fields->documents, err));
    }
    if (!fields->reasoning_effort) return PD_OK;
    if (!json_is_string(fields->reasoning_effort)) return pd_fail(err, PD_INVALID, "reasoning_effort must be a string");
    PD_TRY(offer_to_template(request, "reasoning_effort", fields->reasoning_effort, err));
    bool thinks = !pd_str_is(pd_json_text(fields->reasoning_effort), "none");
    return offer_to_template(request, "enable_thinking", json_boolean(thinks), err);
}

static pd_status settle_chat(const body_fields *fields, pd_gen_request *request, pd_error *err) {
    if (!request->messages) return pd_fail(err, PD_INVALID, "messages is required");
    int64_t n_top = pd_opt_int_or(fields->top_logprobs, 0);
    if (n_top < 0 || n_top > PD_MAX_TOP_LOGPROBS)
        return pd_fail(err, PD_INVALID, "top_logprobs must be from 0 to %d", PD_MAX_TOP_LOGPROBS);
    if (n_top && !fields->chat_logprobs) return pd_fail(err, PD_INVALID, "top_logprobs needs logprobs to be true");
    request->logprobs = (pd_opt_int){fields->chat_logprobs, n_top};
    request->single_tool_call = !pd_opt_bool_or(fields->parallel_tool_calls, true);
    return PD_OK;
}

static pd_status settle_completion(pd_gen_request *request, pd_error *err) {
    if (!request->prompts.size) return pd_fail(err, PD_INVALID, "prompt is required");
    request->default_max_tokens = DEFAULT_COMPLETION_TOKENS;
    if (request->echo && !request->prompt_logprobs.set) request->prompt_logprobs = request->logprobs;
    return PD_OK;
}

static pd_status settle(pd_oai_route route, body_fields *fields, pd_error *err) {
    pd_gen_request *request = &fields->request.generation;
    pd_oai_options *options = &fields->request.options;
    options->prompt_logprobs = request->prompt_logprobs.set;
    if (options->stream && options->prompt_logprobs)
        return pd_fail(err, PD_UNSUPPORTED, "prompt_logprobs cannot be streamed: use echo with logprobs");
    if (fields->has_stream_options && !options->stream)
        return pd_fail(err, PD_INVALID, "stream_options needs stream to be true");
    if (fields->max_completion_tokens.set) {
        request->max_tokens = fields->max_completion_tokens;
        request->max_tokens_alias = "max_completion_tokens";
    }
    if (route == PD_OAI_CHAT) PD_TRY(settle_chat(fields, request, err));
    if (route == PD_OAI_COMPLETION) PD_TRY(settle_completion(request, err));

    options->is_chat = route == PD_OAI_CHAT;
    options->echo = request->echo;
    options->skip_special_tokens = pd_opt_bool_or(request->skip_special_tokens, route != PD_OAI_DETOKENIZE);
    options->hide_reasoning = !pd_opt_bool_or(fields->include_reasoning, true);
    options->logprobs = request->logprobs.set;
    options->n_top = (uint32_t)request->logprobs.value;
    return settle_template(fields, request, err);
}

pd_status pd_oai_parse_request(pd_oai_route route, pd_str body, pd_oai_request *out, pd_error *err) {
    json_t *root;
    PD_TRY(pd_gen_parse_json(body, &root, err));
    body_fields fields = {0};
    pd_buf unknown = {0};
    pd_status status = read_fields(route, root, &fields, &unknown, err);
    if (status == PD_OK) status = settle(route, &fields, err);
    pd_oai_log_unknown(&unknown);
    json_decref(fields.documents);
    json_decref(fields.reasoning_effort);
    json_decref(root);
    *out = fields.request;
    return status;
}
