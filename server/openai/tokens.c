/* /tokenize and /detokenize. */
#include "base/math.h"
#include "server/generation/prompts.h"
#include "server/generation/validate.h"
#include "server/openai/call.h"
#include "server/openai/replies.h"

enum {
    MAX_TOKENS = 1 << 22,
    MAX_TEXT_BYTES = 64 << 20, /* an id of one digit can stand for a token of a hundred bytes */
};

static void write_tokens(pd_oai_call *call, const pd_tokenizer *tokenizer, const pd_tokens *tokens) {
    pd_json json = {.out = &call->out};
    pd_json_begin_object(&json);
    pd_json_uint(pd_json_key(&json, "count"), tokens->count);
    pd_json_uint(pd_json_key(&json, "max_model_len"), pd_generator_max_model_len(call->generator));
    pd_oai_write_ids(pd_json_key(&json, "tokens"), tokens->ids, tokens->count);
    pd_json_key(&json, "token_strs");
    if (call->request.options.return_token_strs) {
        pd_json_begin_array(&json);
        for (size_t i = 0; i < tokens->count; i++) pd_json_str(&json, pd_tokenizer_spelling(tokenizer, tokens->ids[i]));
        pd_json_end_array(&json);
    } else {
        pd_json_null(&json);
    }
    pd_json_end_object(&json);
}

static pd_status tokenize(pd_oai_call *call, const pd_generator_config *config, pd_error *err) {
    PD_TRY(pd_gen_validate_input(config, &call->request.generation, err));
    pd_gen_encoded encoded = {0};
    pd_status status = pd_gen_encode(config, &call->request.generation, 0, MAX_TOKENS, &encoded, err);
    if (status == PD_OK) write_tokens(call, config->tokenizer, &encoded.tokens);
    pd_gen_encoded_free(&encoded);
    return status;
}

static pd_status detokenize(pd_oai_call *call, const pd_generator_config *config, pd_error *err) {
    const pd_gen_prompt *prompt = PD_ITEMS(call->request.generation.prompts, pd_gen_prompt);
    if (!prompt) return pd_fail(err, PD_INVALID, "tokens is required");
    PD_TRY(pd_gen_validate_ids("tokens", &prompt->token_ids, config->vocab_size, err));
    const int32_t *ids = PD_ITEMS(prompt->token_ids, int32_t);
    size_t count = PD_N_ITEMS(prompt->token_ids, int32_t), n_bytes = 0;
    for (size_t i = 0; i < count; i++) n_bytes += pd_tokenizer_bytes(config->tokenizer, ids[i]).size;
    if (n_bytes > MAX_TEXT_BYTES)
        return pd_fail(err, PD_TOO_LARGE, "the tokens make more than %d bytes of text", MAX_TEXT_BYTES);

    pd_buf text = {0};
    pd_tokenizer_decode(config->tokenizer, ids, count, call->request.options.skip_special_tokens, &text);
    pd_json json = {.out = &call->out};
    pd_json_begin_object(&json);
    pd_json_str(pd_json_key(&json, "prompt"), pd_buf_str(&text));
    pd_json_end_object(&json);
    call->out.failed |= text.failed;
    pd_buf_free(&text);
    return PD_OK;
}

static pd_status convert_parsed(pd_oai_call *call, pd_error *err) {
    const pd_generator_config *config = pd_generator_get_config(call->generator);
    PD_TRY(pd_generator_check_model(call->generator, pd_buf_str(&call->request.generation.model), err));
    if (!config->tokenizer) return pd_fail(err, PD_UNSUPPORTED, "this model has no tokenizer");
    return call->route == PD_OAI_TOKENIZE ? tokenize(call, config, err) : detokenize(call, config, err);
}

static pd_status convert(pd_oai_call *call, pd_error *err) {
    PD_TRY(pd_oai_call_parse(call, err));
    pd_status status = convert_parsed(call, err);
    pd_gen_request_free(&call->request.generation);
    return status;
}

void pd_oai_convert_tokens(pd_generator *generator, pd_exchange *exchange, pd_oai_route route) {
    static const pd_oai_work work = {convert, pd_oai_call_reply};
    pd_oai_call *call = pd_oai_call_new(generator, exchange, route, sizeof *call);
    /* Never on the loop: even a tiny body may run a template. */
    if (call) pd_oai_call_do(call, &work, PD_MAX(call->body.size, PD_JOB_INLINE_BYTES + 1));
}
