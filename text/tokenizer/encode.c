#include "base/utf8.h"
#include "text/tokenizer/escape.h"
#include "text/tokenizer/parts.h"

typedef struct {
    const pd_tokenizer *tokenizer;
    bool special_as_text, has_escapes;
    pd_buf unescaped;
    pd_id_output output;
    pd_rewrite_memory normalizer_memory;
    pd_word_sink words;
    pd_bpe_memory bpe_memory;
} encoding;

static pd_status encode_word(void *context, pd_str word, pd_error *err) {
    encoding *e = context;
    return pd_bpe_encode(e->tokenizer->bpe, &e->bpe_memory, word, &e->output, err);
}

/* Gives out the set's tokens, and hands the text between them to `encode_plain`. */
static pd_status encode_around(encoding *e, const pd_added_set *set, pd_piece piece,
                               pd_status (*encode_plain)(encoding *, pd_piece, pd_error *), pd_error *err) {
    pd_added_walk walk = {.set = set, .piece = piece, .special_as_text = e->special_as_text};
    for (;;) {
        pd_piece plain;
        int32_t id = pd_added_next(&walk, &plain);
        if (plain.text.size) PD_TRY(encode_plain(e, plain, err));
        if (id < 0) return PD_OK;
        PD_TRY(pd_id_output_put(&e->output, id, err));
    }
}

static pd_status encode_normalized(encoding *e, pd_piece piece, pd_error *err) {
    if (e->has_escapes) PD_TRY(pd_unescape(&piece.text, &e->unescaped, err));
    return pd_pretokenize(e->tokenizer->pretokenizer, piece, &e->words, err);
}

static pd_status encode_raw(encoding *e, pd_piece piece, pd_error *err) {
    PD_TRY(pd_normalize(e->tokenizer->normalizer, &e->normalizer_memory, &piece, err));
    return encode_around(e, &e->tokenizer->added.normalized, piece, encode_normalized, err);
}

static pd_status put_all(encoding *e, const pd_tokens *tokens, pd_error *err) {
    for (size_t i = 0; i < tokens->count; i++) PD_TRY(pd_id_output_put(&e->output, tokens->ids[i], err));
    return PD_OK;
}

static pd_status encode_text(encoding *e, pd_str text, bool add_special_tokens, pd_error *err) {
    const pd_tokenizer *t = e->tokenizer;
    if (add_special_tokens) PD_TRY(put_all(e, &t->post_processor.before, err));
    if (text.size) PD_TRY(encode_around(e, &t->added.raw, (pd_piece){text, true}, encode_raw, err));
    return add_special_tokens ? put_all(e, &t->post_processor.after, err) : PD_OK;
}

pd_status pd_tokenizer_encode(const pd_tokenizer *tokenizer, pd_str text, pd_encode_options options, pd_tokens *out,
                              pd_error *err) {
    size_t valid_size = pd_utf8_valid_prefix(text);
    if (valid_size < text.size) return pd_fail(err, PD_INVALID, "the text is not valid UTF-8 at byte %zu", valid_size);

    size_t old_count = out->count, limit = options.max_tokens ? options.max_tokens : SIZE_MAX;
    encoding e = {
        .tokenizer = tokenizer,
        .special_as_text = options.special_as_text || tokenizer->special_as_text,
        .has_escapes = options.has_escapes,
        .output = {.tokens = out, .limit = limit, .room = limit},
        .words = {.take = encode_word, .context = &e},
    };
    pd_status status = encode_text(&e, text, options.add_special_tokens, err);
    if (status != PD_OK) out->count = old_count;
    pd_rewrite_memory_free(&e.normalizer_memory);
    pd_buf_free(&e.unescaped);
    pd_word_sink_free(&e.words);
    pd_bpe_memory_free(&e.bpe_memory);
    return status;
}
