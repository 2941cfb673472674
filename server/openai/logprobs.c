#include "server/openai/logprobs.h"

#include "base/math.h"
#include "base/utf8.h"

#include <stdio.h>
#include <string.h>

enum { NAME_BYTES = 256 };

/* OpenAI's stand-in for the logarithm of 0, which JSON cannot hold. */
static const float least_logprob = -9999;

static void write_logprob(pd_json *json, float logprob) { pd_json_float(json, PD_MAX(logprob, least_logprob)); }

static pd_str bytes_of(pd_oai_style style, int32_t token) {
    return style.tokenizer ? pd_tokenizer_bytes(style.tokenizer, token) : pd_str_of("");
}

static pd_str id_name(int32_t token, char name[NAME_BYTES]) {
    return (pd_str){name, (size_t)snprintf(name, NAME_BYTES, "token_id:%d", token)};
}

static bool is_among_top(const pd_sample_result *result, uint32_t n_top, int32_t token) {
    for (uint32_t i = 0; i < n_top; i++)
        if (result->top_tokens[i] == token) return true;
    return false;
}

/* Chat */

static void write_chat_members(pd_json *json, pd_oai_style style, int32_t token, float logprob) {
    char name[NAME_BYTES];
    pd_str bytes = bytes_of(style, token);
    pd_json_str(pd_json_key(json, "token"), style.options->return_tokens_as_token_ids ? id_name(token, name) : bytes);
    write_logprob(pd_json_key(json, "logprob"), logprob);
    pd_json_begin_array(pd_json_key(json, "bytes"));
    for (size_t i = 0; i < bytes.size; i++) pd_json_uint(json, (uint8_t)bytes.data[i]);
    pd_json_end_array(json);
}

void pd_oai_write_chat_logprobs(pd_json *json, pd_oai_style style, const pd_gen_delta *delta) {
    pd_json_begin_object(json);
    pd_json_begin_array(pd_json_key(json, "content"));
    for (uint32_t i = 0; i < delta->n_tokens; i++) {
        const pd_sample_result *result = &delta->logprobs[i];
        pd_json_begin_object(json);
        write_chat_members(json, style, delta->token_ids[i], result->logprob);
        pd_json_begin_array(pd_json_key(json, "top_logprobs"));
        for (uint32_t rank = 0; rank < delta->n_top; rank++) {
            pd_json_begin_object(json);
            write_chat_members(json, style, result->top_tokens[rank], result->top_logprobs[rank]);
            pd_json_end_object(json);
        }
        pd_json_end_array(json);
        pd_json_end_object(json);
    }
    pd_json_end_array(json);
    pd_json_end_object(json);
}

/* Text completions */

/* Names serve as keys, so two tokens must not share one, as all parts of characters would share U+FFFD. Such a part
 * is spelt as OpenAI spells it, bytes:\xe2\x80, and a token without text by its id. */
static pd_str unique_name(pd_oai_style style, int32_t token, char name[NAME_BYTES]) {
    pd_str bytes = bytes_of(style, token);
    if (style.options->return_tokens_as_token_ids || !bytes.size) return id_name(token, name);
    if (pd_utf8_valid(bytes)) return bytes;
    if (sizeof "bytes:" + 4 * bytes.size > NAME_BYTES) return id_name(token, name);
    size_t size = (size_t)snprintf(name, NAME_BYTES, "bytes:");
    for (size_t i = 0; i < bytes.size; i++)
        size += (size_t)snprintf(name + size, NAME_BYTES - size, "\\x%02x", (uint8_t)bytes.data[i]);
    return (pd_str){name, size};
}

static bool have_same_text(pd_oai_style style, int32_t one, int32_t other) {
    pd_str a = bytes_of(style, one), b = bytes_of(style, other);
    return a.size && a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

/* The characters that begin in these bytes. */
static uint64_t width_of(pd_str bytes) {
    uint64_t width = 0;
    for (size_t i = 0; i < bytes.size; i++) width += !pd_utf8_is_continuation(bytes.data[i]);
    return width;
}

typedef struct {
    int32_t token;
    const pd_sample_result *result; /* NULL for a prompt's first token */
    uint32_t n_top;
} scored_token;

static scored_token token_at(pd_oai_style style, const pd_gen_prompt_info *echoed, const pd_gen_delta *delta,
                             size_t index) {
    if (echoed && index < echoed->n_tokens)
        return (scored_token){echoed->token_ids[index], index ? &echoed->logprobs[index - 1] : NULL,
                              PD_MIN(echoed->n_top, style.options->n_top)};
    if (echoed) index -= echoed->n_tokens;
    return (scored_token){delta->token_ids[index], &delta->logprobs[index], delta->n_top};
}

static uint64_t generated_width(pd_oai_style style, int32_t token) {
    bool is_skipped =
        style.options->skip_special_tokens && style.tokenizer && pd_tokenizer_is_special(style.tokenizer, token);
    return is_skipped ? 0 : width_of(bytes_of(style, token));
}

uint64_t pd_oai_echo_width(const pd_gen_prompt_info *prompt) { return width_of(prompt->text); }

/* Counted back from the text's end, because what a tokenizer adds to a text, BOS or a space, is at the start. */
static void write_prompt_offsets(pd_json *json, pd_oai_style style, const pd_gen_prompt_info *prompt, uint64_t width) {
    uint64_t rest = 0;
    for (size_t i = 0; i < prompt->n_tokens; i++) rest += width_of(bytes_of(style, prompt->token_ids[i]));
    for (size_t i = 0; i < prompt->n_tokens; i++) {
        pd_json_uint(json, i ? width - PD_MIN(rest, width) : 0);
        rest -= width_of(bytes_of(style, prompt->token_ids[i]));
    }
}

/* With byte fallback, <0x61> and "a" have the same text. The token itself keeps it, or else the likelier one. */
static pd_str alternative_name(pd_oai_style style, scored_token item, uint32_t rank, char name[NAME_BYTES]) {
    int32_t token = item.result->top_tokens[rank];
    bool is_taken = have_same_text(style, token, item.token);
    for (uint32_t i = 0; i < rank; i++) is_taken |= have_same_text(style, token, item.result->top_tokens[i]);
    return is_taken && token != item.token ? id_name(token, name) : unique_name(style, token, name);
}

/* The likeliest, and the token itself if it is not among them. */
static void write_alternatives(pd_json *json, pd_oai_style style, scored_token item) {
    if (!item.result) {
        pd_json_null(json);
        return;
    }
    char name[NAME_BYTES];
    pd_json_begin_object(json);
    for (uint32_t rank = 0; rank < item.n_top; rank++)
        write_logprob(pd_json_key_str(json, alternative_name(style, item, rank, name)),
                      item.result->top_logprobs[rank]);
    if (!is_among_top(item.result, item.n_top, item.token))
        write_logprob(pd_json_key_str(json, unique_name(style, item.token, name)), item.result->logprob);
    pd_json_end_object(json);
}

void pd_oai_write_completion_logprobs(pd_json *json, pd_oai_style style, const pd_gen_prompt_info *echoed,
                                      const pd_gen_delta *delta, uint64_t *text_offset) {
    size_t count = (size_t)(echoed ? echoed->n_tokens : 0) + delta->n_tokens;
    char name[NAME_BYTES];
    pd_json_begin_object(json);

    pd_json_begin_array(pd_json_key(json, "tokens"));
    for (size_t i = 0; i < count; i++)
        pd_json_str(json, unique_name(style, token_at(style, echoed, delta, i).token, name));
    pd_json_end_array(json);

    pd_json_begin_array(pd_json_key(json, "token_logprobs"));
    for (size_t i = 0; i < count; i++) {
        const pd_sample_result *result = token_at(style, echoed, delta, i).result;
        if (result)
            write_logprob(json, result->logprob);
        else
            pd_json_null(json);
    }
    pd_json_end_array(json);

    pd_json_begin_array(pd_json_key(json, "top_logprobs"));
    for (size_t i = 0; i < count; i++) write_alternatives(json, style, token_at(style, echoed, delta, i));
    pd_json_end_array(json);

    pd_json_begin_array(pd_json_key(json, "text_offset"));
    if (echoed) {
        *text_offset = pd_oai_echo_width(echoed);
        write_prompt_offsets(json, style, echoed, *text_offset);
    }
    for (size_t i = 0; i < delta->n_tokens; i++) {
        pd_json_uint(json, *text_offset);
        *text_offset += generated_width(style, delta->token_ids[i]);
    }
    pd_json_end_array(json);

    pd_json_end_object(json);
}

/* vLLM's prompt_logprobs */

/* `rank` counts from 1. It is 0, and written as null, where all that is known is that it lies beyond the top. */
static void write_ranked(pd_json *json, pd_oai_style style, int32_t token, float logprob, uint32_t rank) {
    char key[sizeof "-2147483648"];
    snprintf(key, sizeof key, "%d", token);
    pd_json_begin_object(pd_json_key(json, key));
    write_logprob(pd_json_key(json, "logprob"), logprob);
    pd_json_key(json, "rank");
    if (rank)
        pd_json_uint(json, rank);
    else
        pd_json_null(json);
    pd_json_str(pd_json_key(json, "decoded_token"), bytes_of(style, token));
    pd_json_end_object(json);
}

void pd_oai_write_prompt_logprobs(pd_json *json, pd_oai_style style, const pd_gen_prompt_info *prompt) {
    pd_json_begin_array(json);
    pd_json_null(json);
    for (size_t i = 1; i < prompt->n_tokens; i++) {
        const pd_sample_result *result = &prompt->logprobs[i - 1];
        int32_t token = prompt->token_ids[i];
        uint32_t place = 0;
        while (place < prompt->n_top && result->top_tokens[place] != token) place++;
        pd_json_begin_object(json);
        /* The prompt's own token comes first, where vLLM's clients look for it. */
        write_ranked(json, style, token, result->logprob, place < prompt->n_top ? place + 1 : 0);
        for (uint32_t other = 0; other < prompt->n_top; other++)
            if (other != place)
                write_ranked(json, style, result->top_tokens[other], result->top_logprobs[other], other + 1);
        pd_json_end_object(json);
    }
    pd_json_end_array(json);
}
