#include "text/detokenizer.h"

#include "text/tokenizer/parts.h"

#include <string.h>

/* Below, `out` is NULL while the prompt passes through. */

static void give(pd_detokenizer *d, const char *text, size_t size, pd_buf *out) {
    for (; d->to_strip && size && *text == ' '; text++, size--) d->to_strip--;
    if (!size) return;
    d->to_strip = 0;
    if (out) pd_buf_append(out, text, size);
}

/* Byte-level decoding replaces a broken character as a whole, and byte fallback each of its bytes. */
static void give_up_pending(pd_detokenizer *d, pd_buf *out) {
    size_t count = d->tokenizer->decoder.byte_fallback ? d->n_pending : d->n_pending > 0;
    for (size_t i = 0; i < count; i++) give(d, PD_UTF8_REPLACEMENT, strlen(PD_UTF8_REPLACEMENT), out);
    d->n_pending = 0;
}

/* Returns false, with the byte left pending, if it makes the pending bytes invalid. */
static bool add_byte(pd_detokenizer *d, char byte, pd_buf *out) {
    d->pending[d->n_pending++] = byte;
    int32_t code;
    pd_utf8_decode(d->pending, d->n_pending, &code);
    if (code >= 0) {
        give(d, d->pending, d->n_pending, out);
        d->n_pending = 0;
    }
    return code != PD_UTF8_INVALID;
}

static void push_fallback_byte(pd_detokenizer *d, char byte, pd_buf *out) {
    if (d->broken_run)
        d->pending[d->n_pending++] = byte;
    else
        d->broken_run = !add_byte(d, byte, out);
    if (d->broken_run) give_up_pending(d, out);
}

static void push_bytes(pd_detokenizer *d, pd_str bytes, pd_buf *out) {
    size_t at = d->n_pending ? 0 : pd_utf8_valid_prefix(bytes);
    give(d, bytes.data, at, out);
    while (at < bytes.size) {
        bool valid = add_byte(d, bytes.data[at], out);
        /* The byte that breaks a character may begin the next. */
        if (valid || d->n_pending == 1) at++;
        if (!valid) give_up_pending(d, out);
    }
}

static void push_without_marks(pd_detokenizer *d, pd_str spelling, pd_str mark, pd_buf *out) {
    for (size_t at = 0, size; at < spelling.size; at += size) {
        size = pd_utf8_char_size(spelling.data[at]);
        if (size != mark.size || memcmp(spelling.data + at, mark.data, size) != 0)
            give(d, spelling.data + at, size, out);
    }
}

/* NULL for an id that is passed over as if it were not there. */
static const pd_token_entry *visible_entry(const pd_detokenizer *d, int32_t id) {
    const pd_token_entry *entry = pd_token_entry_of(d->tokenizer, id);
    return entry && !(entry->special && d->skip_special_tokens) ? entry : NULL;
}

void pd_detokenizer_push(pd_detokenizer *detokenizer, int32_t id, pd_buf *out) {
    const pd_token_entry *entry = visible_entry(detokenizer, id);
    if (!entry) return;
    const pd_decoder *decoder = &detokenizer->tokenizer->decoder;
    pd_str bytes = pd_tokenizer_bytes(detokenizer->tokenizer, id);
    if (decoder->byte_fallback && !entry->is_byte) pd_detokenizer_flush(detokenizer, out);

    if (entry->is_byte)
        push_fallback_byte(detokenizer, bytes.data[0], out);
    else if (!detokenizer->started && decoder->first_token_mark.size)
        push_without_marks(detokenizer, entry->spelling, decoder->first_token_mark, out);
    else
        push_bytes(detokenizer, bytes, out);
    detokenizer->started = true;
}

void pd_detokenizer_flush(pd_detokenizer *detokenizer, pd_buf *out) {
    give_up_pending(detokenizer, out);
    detokenizer->broken_run = false;
}

void pd_detokenizer_init(pd_detokenizer *detokenizer, const pd_tokenizer *tokenizer, bool skip_special_tokens,
                         const int32_t *prompt, size_t n_prompt) {
    *detokenizer = (pd_detokenizer){
        .tokenizer = tokenizer,
        .skip_special_tokens = skip_special_tokens,
        .to_strip = tokenizer->decoder.strip_spaces,
    };
    /* Only the prompt's last few tokens bear on what follows. */
    size_t start = n_prompt;
    for (size_t seen = 0; start > 0 && seen < PD_UTF8_MAX + (size_t)detokenizer->to_strip;)
        seen += visible_entry(detokenizer, prompt[--start]) != NULL;
    for (size_t i = start; i < n_prompt; i++) {
        pd_detokenizer_push(detokenizer, prompt[i], NULL);
        detokenizer->broken_run = false; /* we may have come in halfway through a character */
    }
}

/* Whether the run of byte-fallback tokens at the start of `ids` is invalid. */
static bool run_breaks(pd_detokenizer trial, const int32_t *ids, size_t count) {
    for (size_t i = 0; i < count && !trial.broken_run; i++) {
        const pd_token_entry *entry = visible_entry(&trial, ids[i]);
        if (entry && !entry->is_byte) break;
        pd_detokenizer_push(&trial, ids[i], NULL);
    }
    return trial.broken_run || trial.n_pending;
}

void pd_tokenizer_decode(const pd_tokenizer *tokenizer, const int32_t *ids, size_t count, bool skip_special_tokens,
                         pd_buf *out) {
    pd_detokenizer d;
    pd_detokenizer_init(&d, tokenizer, skip_special_tokens, NULL, 0);
    bool in_run = false;
    for (size_t i = 0; i < count; i++) {
        const pd_token_entry *entry = visible_entry(&d, ids[i]);
        if (!entry) continue;
        if (entry->is_byte && !in_run) d.broken_run = run_breaks(d, ids + i, count - i);
        in_run = entry->is_byte;
        pd_detokenizer_push(&d, ids[i], out);
    }
    pd_detokenizer_flush(&d, out);
}
