#include "server/generation/prompts.h"

#include "base/math.h"
#include "server/generation/messages.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    JSON_VALUE_BYTES = 32, /* what a template prints around a value, roughly */
    ECHOED_TOKEN_VALUES = 4,
};

void pd_gen_encoded_free(pd_gen_encoded *encoded) {
    pd_tokens_free(&encoded->tokens);
    pd_buf_free(&encoded->echo);
}

size_t pd_gen_count_prompts(const pd_gen_request *request) {
    return request->messages ? 1 : PD_N_ITEMS(request->prompts, pd_gen_prompt);
}

/* The loop calls this, so it stops once the size is known to be large. */
static void add_json_bytes(json_t *value, size_t *total) {
    *total += JSON_VALUE_BYTES + json_string_length(value);
    for (size_t i = 0; i < json_array_size(value) && *total <= PD_JOB_MEDIUM_BYTES; i++)
        add_json_bytes(json_array_get(value, i), total);
    for (void *member = json_object_iter(value); member && *total <= PD_JOB_MEDIUM_BYTES;
         member = json_object_iter_next(value, member)) {
        *total += json_object_iter_key_len(member);
        add_json_bytes(json_object_iter_value(member), total);
    }
}

size_t pd_gen_input_bytes(const pd_gen_request *request) {
    size_t total = 0;
    json_t *values[] = {request->messages, request->tools, request->chat_template_kwargs, request->content.value};
    for (size_t i = 0; i < PD_COUNT(values); i++)
        if (values[i]) add_json_bytes(values[i], &total);
    for (size_t i = 0; i < PD_N_ITEMS(request->prompts, pd_gen_prompt); i++) {
        const pd_gen_prompt *prompt = &PD_ITEMS(request->prompts, pd_gen_prompt)[i];
        total += prompt->text.size + (request->echo ? prompt->token_ids.size : 0);
    }
    return total;
}

static pd_status encode_messages(const pd_generator_config *config, pd_gen_request *request, pd_encode_options options,
                                 pd_gen_encoded *out, pd_error *err) {
    pd_buf text = {0};
    pd_status status = pd_gen_render_messages(config, request, &text, err);
    if (status == PD_OK) {
        options.has_escapes = config->escape_special_tokens;
        out->thinking = pd_reply_thinking(config->reply_format, pd_buf_str(&text));
        status = pd_tokenizer_encode(config->tokenizer, pd_buf_str(&text), options, &out->tokens, err);
    }
    pd_buf_free(&text);
    return status;
}

pd_status pd_gen_encode(const pd_generator_config *config, pd_gen_request *request, size_t index, size_t max_tokens,
                        pd_gen_encoded *out, pd_error *err) {
    pd_encode_options options = {.add_special_tokens = pd_opt_bool_or(request->add_special_tokens, !request->messages),
                                 .max_tokens = max_tokens};
    if (request->messages) return encode_messages(config, request, options, out, err);
    pd_gen_prompt *prompt = &PD_ITEMS(request->prompts, pd_gen_prompt)[index];
    if (prompt->is_text)
        return pd_tokenizer_encode(config->tokenizer, pd_buf_str(&prompt->text), options, &out->tokens, err);
    size_t count = PD_N_ITEMS(prompt->token_ids, int32_t);
    out->tokens = (pd_tokens){.ids = PD_ITEMS(prompt->token_ids, int32_t), .count = count, .capacity = count};
    prompt->token_ids = (pd_buf){0};
    return PD_OK;
}

/* Returns whether it dropped any. */
static bool truncate_prompt(const pd_gen_request *request, uint32_t max_model_len, pd_tokens *tokens) {
    int64_t keep = pd_opt_int_or(request->truncate_prompt_tokens, INT64_MAX);
    if (keep == -1) keep = (int64_t)max_model_len - pd_opt_int_or(request->max_tokens, 1);
    if (keep < 1 || (uint64_t)keep >= tokens->count) return false;
    memmove(tokens->ids, tokens->ids + (tokens->count - (size_t)keep), (size_t)keep * sizeof *tokens->ids);
    tokens->count = (size_t)keep;
    int32_t *smaller = realloc(tokens->ids, tokens->count * sizeof *smaller); /* it lasts as long as the request */
    if (smaller) *tokens = (pd_tokens){smaller, tokens->count, tokens->count};
    return true;
}

/* Clients look for these words, as OpenAI and vLLM write them, to learn that they must shorten the conversation. */
#define CONTEXT_LIMIT "this model's maximum context length is %u tokens"

static pd_status fit_reply(const pd_generator_config *config, uint32_t max_model_len, const pd_gen_request *request,
                           pd_gen_encoded *prompt, pd_error *err) {
    size_t n_prompt = prompt->tokens.count;
    int64_t room = (int64_t)max_model_len - (int64_t)n_prompt;
    int64_t min_tokens = pd_opt_int_or(request->min_tokens, 0);
    int64_t needed = pd_opt_int_or(request->max_tokens, PD_MAX(min_tokens, 1));
    if (needed > room)
        return pd_fail(err, PD_INVALID,
                       CONTEXT_LIMIT ", but the prompt has %zu and the reply needs %" PRId64
                                     " more: shorten the prompt or lower %s",
                       max_model_len, n_prompt, needed, pd_gen_max_tokens_name(request));
    if (config->defaults.max_new_tokens) room = PD_MIN(room, config->defaults.max_new_tokens);
    if (request->default_max_tokens) room = PD_MIN(room, request->default_max_tokens);
    prompt->max_tokens = (uint32_t)pd_opt_int_or(request->max_tokens, PD_MAX(room, needed));
    return PD_OK;
}

static void make_echo(const pd_generator_config *config, pd_gen_request *request, size_t index, bool truncated,
                      pd_gen_encoded *out) {
    if (request->messages) {
        pd_gen_append_open_reply(request, &out->echo);
        return;
    }
    pd_gen_prompt *prompt = &PD_ITEMS(request->prompts, pd_gen_prompt)[index];
    if (prompt->is_text && !truncated) {
        out->echo = prompt->text;
        prompt->text = (pd_buf){0};
    } else if (config->tokenizer) {
        pd_tokenizer_decode(config->tokenizer, out->tokens.ids, out->tokens.count, false, &out->echo);
    }
}

static pd_status prepare_one(const pd_generator_config *config, uint32_t max_model_len, pd_gen_request *request,
                             size_t index, pd_gen_encoded *out, pd_error *err) {
    /* Somewhat beyond the limit, so that the error for a near miss can say by how much. */
    size_t max_tokens = request->truncate_prompt_tokens.set ? 0 : (size_t)max_model_len * 2;
    pd_status status = pd_gen_encode(config, request, index, max_tokens, out, err);
    if (status == PD_TOO_LARGE)
        return pd_fail(err, PD_INVALID, CONTEXT_LIMIT ", but the prompt has more than %zu: shorten the prompt",
                       max_model_len, max_tokens);
    PD_TRY(status);
    if (!out->tokens.count) return pd_fail(err, PD_INVALID, "the prompt is empty");
    bool truncated = truncate_prompt(request, max_model_len, &out->tokens);
    PD_TRY(fit_reply(config, max_model_len, request, out, err));
    if (request->echo) make_echo(config, request, index, truncated, out);
    return out->echo.failed ? pd_fail_no_memory(err) : PD_OK;
}

static pd_status check_total(const pd_gen_request *request, uint64_t n_tokens, pd_error *err) {
    uint64_t max_tokens = PD_GEN_MAX_PROMPT_TOKENS;
    bool repeats = request->echo || request->prompt_logprobs.set;
    if (repeats)
        max_tokens = PD_GEN_MAX_ECHO_VALUES / (ECHOED_TOKEN_VALUES + pd_opt_int_or(request->prompt_logprobs, 0));
    if (n_tokens * (uint64_t)pd_opt_int_or(request->n, 1) <= max_tokens) return PD_OK;
    return pd_fail(err, PD_INVALID, "the prompts' tokens times n may be at most %" PRIu64 "%s: split the request",
                   max_tokens, repeats ? " with this echo or prompt_logprobs" : "");
}

pd_status pd_gen_prepare(const pd_generator_config *config, uint32_t max_model_len, pd_gen_request *request,
                         pd_gen_encoded *out, pd_error *err) {
    size_t n_prompts = pd_gen_count_prompts(request);
    uint64_t n_tokens = 0;
    for (size_t i = 0; i < n_prompts; i++) {
        pd_status status = prepare_one(config, max_model_len, request, i, &out[i], err);
        if (status != PD_OK && n_prompts > 1) pd_error_prefix(err, "prompt[%zu]", i);
        PD_TRY(status);
        n_tokens += out[i].tokens.count;
        PD_TRY(check_total(request, n_tokens, err));
    }
    return PD_OK;
}
