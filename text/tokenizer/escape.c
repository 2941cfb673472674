#include "text/tokenizer/escape.h"

#include "base/utf8.h"
#include "text/tokenizer/parts.h"
#include "text/tokenizer/unicode.h"

#include <string.h>

/* A digit is these two bytes, and then 0x90 plus its value. */
static const char DIGIT_START[] = "\xef\xb7";
enum { DIGIT_BYTES = 3, DIGIT_ZERO = 0x90 };

/* -1 if there is none. */
static int digit_at(pd_str text, size_t at) {
    if (at + DIGIT_BYTES > text.size || text.data[at] != DIGIT_START[0] || text.data[at + 1] != DIGIT_START[1])
        return -1;
    uint8_t last = (uint8_t)text.data[at + 2];
    return (last & 0xf0) == DIGIT_ZERO ? last & 0xf : -1;
}

static void put_digit(pd_buf *out, int value) {
    pd_buf_puts(out, DIGIT_START);
    pd_buf_putc(out, (char)(DIGIT_ZERO | value));
}

/* As a template's `trim` leaves it. Python counts four separators as white space, which Unicode does not. */
static pd_str trim_end(pd_str text) {
    for (;; text.size--) {
        text.size -= pd_trailing_space(text);
        if (!text.size || text.data[text.size - 1] < 0x1c || text.data[text.size - 1] > 0x1f) return text;
    }
}

static void escape(const pd_added_set *specials, pd_str text, pd_buf *out) {
    pd_str trimmed = trim_end(text);
    size_t copied = 0;
    for (size_t at = 0; at < text.size; at++) {
        bool may_start = specials->first_bytes[(uint8_t)text.data[at]] &&
                         pd_added_may_start(specials, at < trimmed.size ? trimmed : text, at);
        if (!may_start && digit_at(text, at) < 0) continue;
        pd_buf_append(out, text.data + copied, at - copied);
        copied = at + pd_utf8_char_size(text.data[at]);
        for (size_t i = at; i < copied; i++) {
            put_digit(out, (uint8_t)text.data[i] >> 4);
            put_digit(out, (uint8_t)text.data[i] & 0xf);
        }
    }
    pd_buf_append(out, text.data + copied, text.size - copied);
}

/* A normalizer can make a token out of other characters, such as capitals or full-width forms. */
static pd_status check_normal_form(const pd_tokenizer *tokenizer, pd_str escaped, pd_error *err) {
    pd_rewrite_memory memory = {0};
    pd_added_walk walk = {.set = &tokenizer->added.normalized, .piece = {escaped, true}};
    pd_status status = pd_normalize(tokenizer->normalizer, &memory, &walk.piece, err);
    pd_piece plain;
    for (int32_t id; status == PD_OK && (id = pd_added_next(&walk, &plain)) >= 0;)
        if (pd_tokenizer_is_special(tokenizer, id))
            status = pd_fail(err, PD_INVALID, "a message has text that the tokenizer would turn into a special token");
    pd_rewrite_memory_free(&memory);
    return status;
}

pd_status pd_tokenizer_escape(const pd_tokenizer *tokenizer, pd_str text, pd_buf *out, pd_error *err) {
    if (!pd_utf8_valid(text)) return pd_fail(err, PD_INVALID, "the text is not valid UTF-8");
    size_t start = out->size;
    escape(&tokenizer->added.specials, text, out);
    if (out->failed) return pd_fail_no_memory(err);
    if (!tokenizer->added.normalized.count || !text.size) return PD_OK;
    return check_normal_form(tokenizer, (pd_str){out->data + start, out->size - start}, err);
}

pd_status pd_unescape(pd_str *text, pd_buf *memory, pd_error *err) {
    if (!memmem(text->data, text->size, DIGIT_START, sizeof DIGIT_START - 1)) return PD_OK;
    pd_buf_truncate(memory, 0);
    for (size_t at = 0; at < text->size;) {
        int high = digit_at(*text, at), low = high < 0 ? -1 : digit_at(*text, at + DIGIT_BYTES);
        pd_buf_putc(memory, (char)(low < 0 ? text->data[at] : high << 4 | low));
        at += low < 0 ? 1 : 2 * DIGIT_BYTES;
    }
    if (memory->failed) return pd_fail_no_memory(err);
    *text = pd_buf_str(memory);
    return pd_utf8_valid(*text) ? PD_OK : pd_fail(err, PD_INVALID, "the chat template cuts an escaped character apart");
}
