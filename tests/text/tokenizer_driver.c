/* Answers one line of JSON with one line of JSON. tests/support/tokenizer_driver.py is the other side. */
#include "text/detokenizer.h"
#include "text/tokenizer/fields.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static pd_tokenizer *tokenizer;

static double cpu_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }
static json_t *string_of(pd_str text) { return json_stringn(text.data, text.size); }
static json_t *failure(const pd_error *err) {
    static const char *const names[PD_INTERNAL + 1] = {[PD_INVALID] = "invalid",
                                                       [PD_UNSUPPORTED] = "unsupported",
                                                       [PD_NOT_FOUND] = "not found",
                                                       [PD_TOO_LARGE] = "too large"};
    pd_buf message = {0};
    pd_utf8_append_lossy(&message, pd_str_of(err->message));
    json_t *reply = json_pack("{ss?so}", "status", names[err->status], "error", string_of(pd_buf_str(&message)));
    pd_buf_free(&message);
    return reply;
}

static json_t *load(const char *folder) {
    pd_tokenizer_free(tokenizer);
    tokenizer = NULL;
    pd_error err;
    double start = cpu_seconds();
    if (pd_tokenizer_load(folder, &tokenizer, &err) != PD_OK) return failure(&err);
    return json_pack("{sfsisisi}", "seconds", cpu_seconds() - start, "size", (int)pd_tokenizer_size(tokenizer), "bos",
                     pd_tokenizer_bos(tokenizer), "eos", pd_tokenizer_eos(tokenizer));
}

static json_t *encode(const json_t *request, const json_t *texts) {
    pd_encode_options options = {
        .add_special_tokens = pd_field_flag(request, "add_special_tokens", true),
        .special_as_text = pd_field_flag(request, "special_as_text", false),
        .max_tokens = (size_t)json_integer_value(json_object_get(request, "max_tokens")),
    };
    json_t *lists = json_array();
    double seconds = 0;
    for (size_t i = 0; i < json_array_size(texts); i++) {
        pd_tokens tokens = {0};
        pd_error err;
        double start = cpu_seconds();
        pd_status status =
            pd_tokenizer_encode(tokenizer, pd_field_string(json_array_get(texts, i)), options, &tokens, &err);
        seconds += cpu_seconds() - start;
        json_t *ids = json_array();
        for (size_t j = 0; j < tokens.count; j++) json_array_append_new(ids, json_integer(tokens.ids[j]));
        json_array_append_new(lists, ids);
        pd_tokens_free(&tokens);
        if (status == PD_OK) continue;
        json_decref(lists);
        return failure(&err);
    }
    return json_pack("{sosf}", "ids", lists, "seconds", seconds);
}

/* Gives the whole decoding of the ids, and the pieces of a stream that takes the first n_prompt as its prompt. */
static json_t *decode(const json_t *request, const json_t *list) {
    bool skip = pd_field_flag(request, "skip_special_tokens", false);
    size_t count = json_array_size(list), n_prompt = (size_t)json_integer_value(json_object_get(request, "n_prompt"));
    int32_t *ids = calloc(count + 1, sizeof *ids);
    PD_ASSERT(ids);
    for (size_t i = 0; i < count; i++) ids[i] = (int32_t)json_integer_value(json_array_get(list, i));

    pd_buf text = {0};
    json_t *pieces = json_array();
    pd_detokenizer stream;
    pd_detokenizer_init(&stream, tokenizer, skip, ids, n_prompt);
    for (size_t i = n_prompt; i <= count; i++) {
        if (i < count)
            pd_detokenizer_push(&stream, ids[i], &text);
        else
            pd_detokenizer_flush(&stream, &text);
        PD_ASSERT(pd_utf8_valid(pd_buf_str(&text)));
        json_array_append_new(pieces, string_of(pd_buf_str(&text)));
        pd_buf_truncate(&text, 0);
    }
    pd_tokenizer_decode(tokenizer, ids, count, skip, &text);
    json_t *reply = json_pack("{soso}", "text", string_of(pd_buf_str(&text)), "pieces", pieces);
    pd_buf_free(&text);
    free(ids);
    return reply;
}

static json_t *describe(int32_t id) {
    pd_str spelling = pd_tokenizer_spelling(tokenizer, id), bytes = pd_tokenizer_bytes(tokenizer, id);
    json_t *values = json_array();
    for (size_t i = 0; i < bytes.size; i++) json_array_append_new(values, json_integer((uint8_t)bytes.data[i]));
    return json_pack("{sososbsi}", "spelling", string_of(spelling), "bytes", values, "special",
                     pd_tokenizer_is_special(tokenizer, id), "found", pd_tokenizer_find(tokenizer, spelling));
}

static json_t *answer(const json_t *request) {
    const json_t *argument;
    if ((argument = json_object_get(request, "load"))) return load(json_string_value(argument));
    PD_ASSERT(tokenizer);
    if ((argument = json_object_get(request, "encode"))) return encode(request, argument);
    if ((argument = json_object_get(request, "decode"))) return decode(request, argument);
    return describe((int32_t)json_integer_value(json_object_get(request, "describe")));
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *request = json_loadb(line, (size_t)size, JSON_ALLOW_NUL, NULL);
        PD_ASSERT(request);
        json_t *reply = answer(request);
        PD_ASSERT(json_dumpf(reply, stdout, JSON_COMPACT) == 0);
        putchar('\n');
        fflush(stdout);
        json_decref(reply);
        json_decref(request);
    }
    free(line);
    pd_tokenizer_free(tokenizer);
    return 0;
}
