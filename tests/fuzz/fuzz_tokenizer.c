/* tokenizer.json, a text, tokenizer_config.json and special_tokens_map.json. The text's bytes also serve as ids. */
#include "tests/fuzz/fuzz.h"
#include "text/detokenizer.h"

enum { MAX_IDS = 256 };

static void decode(const pd_tokenizer *tokenizer, const int32_t *ids, size_t count, bool skip_special) {
    pd_buf text = {0};
    pd_tokenizer_decode(tokenizer, ids, count, skip_special, &text);
    PD_ASSERT(pd_utf8_valid(pd_buf_str(&text)));
    pd_detokenizer stream;
    pd_detokenizer_init(&stream, tokenizer, skip_special, ids, count / 4);
    for (size_t i = count / 4; i <= count; i++) {
        pd_buf_truncate(&text, 0);
        if (i < count)
            pd_detokenizer_push(&stream, ids[i], &text);
        else
            pd_detokenizer_flush(&stream, &text);
        PD_ASSERT(pd_utf8_valid(pd_buf_str(&text)));
    }
    pd_buf_free(&text);
}

/* A limit lets through exactly the texts that fit it. */
static void check_limit(const pd_tokenizer *tokenizer, pd_str text, pd_encode_options options, size_t count) {
    pd_tokens tokens = {0};
    options.max_tokens = count;
    PD_ASSERT(pd_tokenizer_encode(tokenizer, text, options, &tokens, NULL) == PD_OK && tokens.count == count);
    options.max_tokens = count - 1;
    PD_ASSERT(pd_tokenizer_encode(tokenizer, text, options, &tokens, NULL) == PD_TOO_LARGE);
    pd_tokens_free(&tokens);
}

static void encode(const pd_tokenizer *tokenizer, pd_str text, pd_encode_options options) {
    pd_tokens tokens = {0};
    pd_error err = {0};
    if (fuzz_accepted(pd_tokenizer_encode(tokenizer, text, options, &tokens, &err), &err)) {
        for (size_t i = 0; i < tokens.count; i++) PD_ASSERT((uint32_t)tokens.ids[i] < pd_tokenizer_size(tokenizer));
        if (tokens.count > 1) check_limit(tokenizer, text, options, tokens.count);
        decode(tokenizer, tokens.ids, tokens.count, options.add_special_tokens);
    }
    pd_tokens_free(&tokens);
}

static void escape(const pd_tokenizer *tokenizer, pd_str text) {
    pd_buf escaped = {0};
    pd_error err = {0};
    if (fuzz_accepted(pd_tokenizer_escape(tokenizer, text, &escaped, &err), &err))
        encode(tokenizer, pd_buf_str(&escaped), (pd_encode_options){.has_escapes = true});
    pd_buf_free(&escaped);
}

void fuzz_one(pd_str input) {
    fuzz_put_file("tokenizer.json", fuzz_next_part(&input));
    pd_str text = fuzz_next_part(&input);
    fuzz_put_file("tokenizer_config.json", fuzz_next_part(&input));
    fuzz_put_file("special_tokens_map.json", fuzz_next_part(&input));
    pd_tokenizer *tokenizer = NULL;
    pd_error err = {0};
    if (!fuzz_accepted(pd_tokenizer_load(fuzz_folder(), &tokenizer, &err), &err)) return;
    encode(tokenizer, text, (pd_encode_options){.add_special_tokens = true});
    encode(tokenizer, text, (pd_encode_options){.special_as_text = true, .has_escapes = true});
    escape(tokenizer, text);

    int32_t ids[MAX_IDS];
    size_t count = 0;
    for (; count < text.size && count < MAX_IDS; count++) {
        ids[count] = (uint8_t)text.data[count] % 32 - 1;
        PD_ASSERT(pd_utf8_valid(pd_tokenizer_spelling(tokenizer, ids[count])));
    }
    decode(tokenizer, ids, count, false);
    pd_tokenizer_free(tokenizer);
}
