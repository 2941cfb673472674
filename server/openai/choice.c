#include "server/openai/choice.h"

#include "server/openai/replies.h"

enum { ID_BYTES = 8, LOGPROB_BYTES = 64 };

static const pd_str no_text = {"", 0};

/* One string from two texts, without joining them first. */
static void write_joined(pd_json *json, pd_str first, pd_str second) {
    pd_json_raw(json, pd_str_of("\""));
    pd_json_escape(json->out, first);
    pd_json_escape(json->out, second);
    pd_buf_putc(json->out, '"');
}

static void write_call(pd_json *json, const pd_gen_call_piece *call, bool streamed) {
    pd_json_begin_object(json);
    if (streamed) pd_json_uint(pd_json_key(json, "index"), call->index);
    if (call->id.size) {
        pd_json_str(pd_json_key(json, "id"), call->id);
        pd_json_string(pd_json_key(json, "type"), "function");
    }
    pd_json_begin_object(pd_json_key(json, "function"));
    if (call->name.size) pd_json_str(pd_json_key(json, "name"), call->name);
    pd_json_str(pd_json_key(json, "arguments"), call->arguments);
    pd_json_end_object(json);
    pd_json_end_object(json);
}

static void write_message(pd_json *json, const pd_oai_options *options, pd_str echo, const pd_gen_delta *delta,
                          bool has_role) {
    pd_str reasoning = options->hide_reasoning ? no_text : delta->reasoning;
    pd_json_begin_object(pd_json_key(json, options->stream ? "delta" : "message"));
    if (has_role) pd_json_string(pd_json_key(json, "role"), "assistant");
    if (echo.size || delta->text.size || (!reasoning.size && !delta->n_calls))
        write_joined(pd_json_key(json, "content"), echo, delta->text);
    else if (!options->stream)
        pd_json_null(pd_json_key(json, "content"));
    if (reasoning.size) { /* clients know it by either name */
        pd_json_str(pd_json_key(json, "reasoning"), reasoning);
        pd_json_str(pd_json_key(json, "reasoning_content"), reasoning);
    } else if (!options->stream) {
        pd_json_raw(json, pd_str_of("\"reasoning\":null,\"reasoning_content\":null"));
    }
    if (!options->stream) pd_json_null(pd_json_key(json, "refusal"));
    if (delta->n_calls) {
        pd_json_begin_array(pd_json_key(json, "tool_calls"));
        for (uint32_t i = 0; i < delta->n_calls; i++) write_call(json, &delta->calls[i], options->stream);
        pd_json_end_array(json);
    }
    pd_json_end_object(json);
}

static void write_ending(pd_json *json, const pd_gen_delta *delta) {
    pd_json_string(pd_json_key(json, "finish_reason"), pd_gen_finish_name(delta->finish));
    if (delta->finish == PD_GEN_UNFINISHED) return;
    pd_json_key(json, "stop_reason");
    if (delta->stop_string.size)
        pd_json_str(json, delta->stop_string);
    else if (delta->stop_token >= 0)
        pd_json_int(json, delta->stop_token);
    else
        pd_json_null(json);
}

/* `prompt` is NULL unless this is where the choice begins. */
static void write_choice(pd_json *json, pd_oai_style style, const pd_gen_prompt_info *prompt, const pd_gen_delta *delta,
                         uint64_t *text_offset) {
    const pd_oai_options *options = style.options;
    const pd_gen_prompt_info *echoed = options->echo ? prompt : NULL;
    pd_str echo = echoed ? echoed->text : no_text;
    pd_json_begin_object(json);
    pd_json_uint(pd_json_key(json, "index"), delta->choice);
    if (options->is_chat)
        write_message(json, options, echo, delta, prompt != NULL);
    else
        write_joined(pd_json_key(json, "text"), echo, delta->text);

    pd_json_key(json, "logprobs");
    if (options->logprobs && !options->is_chat)
        pd_oai_write_completion_logprobs(json, style, echoed, delta, text_offset);
    else if (options->logprobs && delta->n_tokens)
        pd_oai_write_chat_logprobs(json, style, delta);
    else
        pd_json_null(json);

    write_ending(json, delta);
    if (options->return_token_ids) pd_oai_write_ids(pd_json_key(json, "token_ids"), delta->token_ids, delta->n_tokens);
    if (prompt && !options->is_chat) pd_oai_write_prompt_members(json, style, prompt);
    pd_json_end_object(json);
}

bool pd_oai_has_opening(const pd_oai_options *options) { return options->is_chat || options->echo; }

void pd_oai_write_delta(pd_json *json, pd_oai_style style, const pd_gen_delta *delta, uint64_t *text_offset) {
    write_choice(json, style, pd_oai_has_opening(style.options) ? NULL : delta->prompt, delta, text_offset);
}

void pd_oai_write_opening(pd_json *json, pd_oai_style style, uint32_t choice, const pd_gen_prompt_info *prompt) {
    pd_gen_delta nothing = {.choice = choice, .text = no_text, .reasoning = no_text};
    write_choice(json, style, prompt, &nothing, &(uint64_t){0});
}

void pd_oai_write_whole(pd_json *json, pd_oai_style style, const pd_gen_delta *joined) {
    write_choice(json, style, joined->prompt, joined, &(uint64_t){0});
}

void pd_oai_write_prompt_members(pd_json *json, pd_oai_style style, const pd_gen_prompt_info *prompt) {
    if (style.options->return_token_ids)
        pd_oai_write_ids(pd_json_key(json, "prompt_token_ids"), prompt->token_ids, prompt->n_tokens);
    if (style.options->prompt_logprobs)
        pd_oai_write_prompt_logprobs(pd_json_key(json, "prompt_logprobs"), style, prompt);
}

void pd_oai_write_usage(pd_json *json, pd_gen_usage usage) {
    pd_json_begin_object(json);
    pd_json_uint(pd_json_key(json, "prompt_tokens"), usage.prompt_tokens);
    pd_json_uint(pd_json_key(json, "completion_tokens"), usage.completion_tokens);
    pd_json_uint(pd_json_key(json, "total_tokens"), usage.prompt_tokens + usage.completion_tokens);
    pd_json_begin_object(pd_json_key(json, "prompt_tokens_details"));
    pd_json_uint(pd_json_key(json, "cached_tokens"), usage.cached_tokens);
    pd_json_end_object(json);
    pd_json_end_object(json);
}

static size_t token_bytes(const pd_oai_options *options, bool has_logprobs, uint32_t n_top) {
    return (options->return_token_ids ? ID_BYTES : 0) + (has_logprobs ? LOGPROB_BYTES * ((size_t)n_top + 1) : 0);
}

size_t pd_oai_prompt_bytes(const pd_oai_options *options, const pd_gen_prompt_info *prompt) {
    return prompt->text.size + prompt->n_tokens * token_bytes(options, prompt->logprobs != NULL, prompt->n_top);
}

size_t pd_oai_delta_bytes(const pd_oai_options *options, const pd_gen_delta *delta) {
    size_t size = delta->text.size + 2 * delta->reasoning.size;
    for (uint32_t i = 0; i < delta->n_calls; i++) size += delta->calls[i].name.size + delta->calls[i].arguments.size;
    return size + delta->n_tokens * token_bytes(options, options->logprobs, delta->n_top);
}
