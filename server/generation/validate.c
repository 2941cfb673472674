#include "server/generation/validate.h"

#include "base/math.h"
#include "base/utf8.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

static const double greedy_below = 1e-5;
static const float max_bias = 100;

_Static_assert(PD_GEN_MAX_BIASES + PD_GEN_MAX_STOP_TOKENS + PD_MAX_EOS_TOKENS <= PD_MAX_BIASES_PER_ROW,
               "min_tokens bans every ending token with a bias");
_Static_assert((int)PD_GEN_MAX_N <= (int)PD_MAX_CHOICES, "the samples of a prompt are one engine request");

static pd_status check_int(const char *field, pd_opt_int option, int64_t min, int64_t max, pd_error *err) {
    if (!option.set || (option.value >= min && option.value <= max)) return PD_OK;
    if (max == INT64_MAX)
        return pd_fail(err, PD_INVALID, "%s must be at least %" PRId64 ", not %" PRId64, field, min, option.value);
    return pd_fail(err, PD_INVALID, "%s must be from %" PRId64 " to %" PRId64 ", not %" PRId64, field, min, max,
                   option.value);
}

static pd_status check_count(const char *field, size_t count, size_t max, pd_error *err) {
    if (count <= max) return PD_OK;
    return pd_fail(err, PD_INVALID, "%s may have at most %zu items, not %zu", field, max, count);
}

static pd_status check_id(const char *field, int32_t id, uint32_t vocab_size, pd_error *err) {
    if (id >= 0 && (uint32_t)id < vocab_size) return PD_OK;
    return pd_fail(err, PD_INVALID, "%s has the token id %d, which is outside the vocabulary (0 to %u)", field, id,
                   vocab_size - 1);
}

pd_status pd_gen_validate_ids(const char *field, const pd_buf *ids, uint32_t vocab_size, pd_error *err) {
    if (ids->failed) return pd_fail_no_memory(err);
    for (size_t i = 0; i < PD_N_ITEMS(*ids, int32_t); i++)
        PD_TRY(check_id(field, PD_ITEMS(*ids, int32_t)[i], vocab_size, err));
    return PD_OK;
}

static pd_status check_chat(const pd_generator_config *config, const pd_gen_request *request, pd_error *err) {
    if (!json_array_size(request->messages)) return pd_fail(err, PD_INVALID, "messages must be a non-empty array");
    if (request->tools && !json_is_array(request->tools)) return pd_fail(err, PD_INVALID, "tools must be an array");
    if (request->chat_template_kwargs && !json_is_object(request->chat_template_kwargs))
        return pd_fail(err, PD_INVALID, "chat_template_kwargs must be an object");
    if (request->continue_final_message && pd_opt_bool_or(request->add_generation_prompt, false))
        return pd_fail(err, PD_INVALID, "continue_final_message and add_generation_prompt cannot both be true");
    if (!config->tokenizer)
        return pd_fail(err, PD_UNSUPPORTED, "this model has no tokenizer, so it takes token ids and no messages");
    if (!config->chat_template)
        return pd_fail(err, PD_UNSUPPORTED,
                       "this model has no chat template: send a prompt, or start the server with --chat-template");
    return PD_OK;
}

pd_status pd_gen_validate_input(const pd_generator_config *config, const pd_gen_request *request, pd_error *err) {
    if (request->prompts.failed) return pd_fail_no_memory(err);
    size_t n_prompts = PD_N_ITEMS(request->prompts, pd_gen_prompt);
    if (request->messages && n_prompts) return pd_fail(err, PD_INVALID, "give a prompt or messages, not both");
    if (request->messages) return check_chat(config, request, err);
    if (!n_prompts) return pd_fail(err, PD_INVALID, "a prompt or messages are required");
    if (json_array_size(request->tools)) return pd_fail(err, PD_INVALID, "tools need messages, not a prompt");
    for (size_t i = 0; i < n_prompts; i++) {
        const pd_gen_prompt *prompt = &PD_ITEMS(request->prompts, pd_gen_prompt)[i];
        if (prompt->text.failed) return pd_fail_no_memory(err);
        if (prompt->is_text && !config->tokenizer)
            return pd_fail(err, PD_UNSUPPORTED, "this model has no tokenizer, so the prompt must be token ids");
        PD_TRY(pd_gen_validate_ids("prompt", &prompt->token_ids, config->vocab_size, err));
    }
    return PD_OK;
}

static pd_status check_lengths(const pd_gen_request *request, pd_error *err) {
    PD_TRY(check_int("n", request->n, 1, PD_GEN_MAX_N, err));
    size_t n_choices = PD_N_ITEMS(request->prompts, pd_gen_prompt) * (size_t)pd_opt_int_or(request->n, 1);
    if (n_choices > PD_GEN_MAX_CHOICES)
        return pd_fail(err, PD_INVALID, "the number of prompts times n may be at most %d, not %zu", PD_GEN_MAX_CHOICES,
                       n_choices);
    bool reports_prompt = request->echo || request->prompt_logprobs.set;
    PD_TRY(check_int(pd_gen_max_tokens_name(request), request->max_tokens, reports_prompt ? 0 : 1, INT64_MAX, err));
    PD_TRY(check_int("min_tokens", request->min_tokens, 0, pd_opt_int_or(request->max_tokens, INT64_MAX), err));
    pd_opt_int truncate = request->truncate_prompt_tokens;
    if (truncate.set && truncate.value < 1 && truncate.value != -1)
        return pd_fail(err, PD_INVALID, "truncate_prompt_tokens must be -1 or at least 1, not %" PRId64,
                       truncate.value);
    PD_TRY(check_int("logprobs", request->logprobs, 0, PD_MAX_TOP_LOGPROBS, err));
    return check_int("prompt_logprobs", request->prompt_logprobs, 0, PD_MAX_TOP_LOGPROBS, err);
}

static pd_status check_sampling(const pd_gen_request *request, pd_error *err) {
    const struct {
        const char *field;
        pd_opt_real option;
        double min, max;
        const char *range;
    } reals[] = {
        {"temperature", request->temperature, 0, FLT_MAX, "finite and at least 0"},
        {"top_p", request->top_p, DBL_TRUE_MIN, 1, "above 0 and at most 1"},
        {"min_p", request->min_p, 0, 1, "from 0 to 1"},
        {"repetition_penalty", request->repetition_penalty, DBL_TRUE_MIN, FLT_MAX, "finite and above 0"},
        {"frequency_penalty", request->frequency_penalty, -2, 2, "from -2 to 2"},
        {"presence_penalty", request->presence_penalty, -2, 2, "from -2 to 2"},
    };
    for (size_t i = 0; i < PD_COUNT(reals); i++) {
        double value = reals[i].option.value;
        if (reals[i].option.set && !(value >= reals[i].min && value <= reals[i].max))
            return pd_fail(err, PD_INVALID, "%s must be %s, not %g", reals[i].field, reals[i].range, value);
    }
    return check_int("top_k", request->top_k, -1, INT64_MAX, err);
}

static int compare_biases(const void *left, const void *right) {
    int32_t a = ((const pd_gen_bias *)left)->token, b = ((const pd_gen_bias *)right)->token;
    return (a > b) - (a < b);
}

static pd_status check_biases(pd_buf *logit_bias, uint32_t vocab_size, pd_error *err) {
    pd_gen_bias *biases = PD_ITEMS(*logit_bias, pd_gen_bias);
    size_t count = PD_N_ITEMS(*logit_bias, pd_gen_bias);
    PD_TRY(check_count("logit_bias", count, PD_GEN_MAX_BIASES, err));
    if (count) qsort(biases, count, sizeof *biases, compare_biases);
    for (size_t i = 0; i < count; i++) {
        PD_TRY(check_id("logit_bias", biases[i].token, vocab_size, err));
        if (i && biases[i].token == biases[i - 1].token)
            return pd_fail(err, PD_INVALID, "logit_bias has the token id %d twice", biases[i].token);
        if (!__builtin_isfinite(biases[i].bias))
            return pd_fail(err, PD_INVALID, "logit_bias must be finite, but is not for token %d", biases[i].token);
        biases[i].bias = PD_MAX(-max_bias, PD_MIN(biases[i].bias, max_bias));
    }
    return PD_OK;
}

static pd_status check_stops(const pd_generator_config *config, const pd_gen_request *request, pd_error *err) {
    size_t count = PD_N_ITEMS(request->stops, pd_buf);
    PD_TRY(check_count("stop", count, PD_GEN_MAX_STOPS, err));
    if (count && !config->tokenizer)
        return pd_fail(err, PD_UNSUPPORTED, "stop needs a tokenizer, and this model has none: use stop_token_ids");
    for (size_t i = 0; i < count; i++) {
        const pd_buf *stop = &PD_ITEMS(request->stops, pd_buf)[i];
        if (stop->failed) return pd_fail_no_memory(err);
        if (!stop->size || stop->size > PD_GEN_MAX_STOP_BYTES)
            return pd_fail(err, PD_INVALID, "stop strings must have 1 to %d bytes, not %zu", PD_GEN_MAX_STOP_BYTES,
                           stop->size);
        if (!pd_utf8_valid(pd_buf_str(stop)))
            return pd_fail(err, PD_INVALID, "stop has a string that is not valid UTF-8");
    }
    PD_TRY(check_count("stop_token_ids", PD_N_ITEMS(request->stop_token_ids, int32_t), PD_GEN_MAX_STOP_TOKENS, err));
    return pd_gen_validate_ids("stop_token_ids", &request->stop_token_ids, config->vocab_size, err);
}

pd_status pd_gen_validate(const pd_generator_config *config, pd_gen_request *request, pd_error *err) {
    if (request->model.failed || request->cache_salt.failed || request->logit_bias.failed || request->stops.failed)
        return pd_fail_no_memory(err);
    PD_ASSERT(request->tenant < PD_MAX(config->n_tenants, 1));
    PD_TRY(check_lengths(request, err));
    PD_TRY(check_sampling(request, err));
    PD_TRY(check_biases(&request->logit_bias, config->vocab_size, err));
    PD_TRY(check_stops(config, request, err));
    PD_TRY(check_int("priority", request->priority, INT32_MIN, INT32_MAX, err));
    if (request->cache_salt.size > PD_GEN_MAX_SALT_BYTES)
        return pd_fail(err, PD_INVALID, "cache_salt may have at most %d bytes", PD_GEN_MAX_SALT_BYTES);
    PD_TRY(pd_gen_validate_input(config, request, err));
    if (pd_gen_must_call(request) && !json_array_size(request->tools))
        return pd_fail(err, PD_INVALID, "tool_choice asks for a call, but there are no tools");
    if (pd_gen_offers_tools(request) && !pd_gen_must_call(request) && config->reply_format.tools == PD_TOOLS_NONE)
        return pd_fail(err, PD_UNSUPPORTED,
                       "tools need a tool-call parser, and this model's template implies none: start the server with "
                       "--tool-call-parser, or set tool_choice to \"none\" or \"required\"");
    return PD_OK;
}

/* A positive double stays positive as a float. */
static float positive_float(double value) { return (float)PD_MAX(value, FLT_MIN); }

pd_sampling pd_gen_sampling(const pd_generator_config *config, const pd_gen_request *request) {
    const pd_generation_defaults *defaults = &config->defaults;
    double temperature = pd_opt_real_or(request->temperature, defaults->temperature);
    int64_t top_k = pd_opt_int_or(request->top_k, defaults->top_k);
    bool greedy = temperature < greedy_below;
    return (pd_sampling){
        .biases = PD_ITEMS(request->logit_bias, pd_gen_bias),
        .n_biases = (uint32_t)PD_N_ITEMS(request->logit_bias, pd_gen_bias),
        .repetition_penalty = positive_float(pd_opt_real_or(request->repetition_penalty, defaults->repetition_penalty)),
        .frequency_penalty = (float)pd_opt_real_or(request->frequency_penalty, 0),
        .presence_penalty = (float)pd_opt_real_or(request->presence_penalty, 0),
        .temperature = greedy ? 0 : (float)temperature,
        .min_p = greedy ? 0 : (float)pd_opt_real_or(request->min_p, defaults->min_p),
        .top_p = greedy ? 1 : positive_float(pd_opt_real_or(request->top_p, defaults->top_p)),
        .top_k = greedy || top_k < 0 || top_k >= config->vocab_size ? 0 : (uint32_t)top_k,
        .n_top = (int32_t)PD_MIN(pd_opt_int_or(request->logprobs, -1), config->vocab_size),
    };
}
