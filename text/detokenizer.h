/* Turns ids into text one at a time, in constant time for each. Every piece is valid UTF-8: the bytes of an unfinished
 * character wait for the next token.
 *
 * Joined, the pieces equal pd_tokenizer_decode of the same ids, with one exception. When a run of byte-fallback tokens
 * (<0x0A>) turns out to be invalid, Hugging Face replaces the whole run, and a stream cannot take back the characters
 * that it has already given. */
#ifndef PD_TEXT_DETOKENIZER_H
#define PD_TEXT_DETOKENIZER_H

#include "base/utf8.h"
#include "text/tokenizer.h"

/* A plain value with nothing to free; a copy goes on independently. The fields are private. */
typedef struct {
    const pd_tokenizer *tokenizer;
    bool skip_special_tokens;
    bool started;      /* a token has been seen */
    bool broken_run;   /* the current run of byte-fallback tokens is invalid */
    uint32_t to_strip; /* leading spaces still to drop */
    uint8_t n_pending;
    char pending[PD_UTF8_MAX];
} pd_detokenizer;

/* Borrows the tokenizer. The text continues `prompt` (n_prompt may be 0), which is not given out: the first word then
 * keeps the leading space that a SentencePiece-style tokenizer drops at the start of a text. */
void pd_detokenizer_init(pd_detokenizer *detokenizer, const pd_tokenizer *tokenizer, bool skip_special_tokens,
                         const int32_t *prompt, size_t n_prompt);
/* Appends the text that `id` completes, which may be none. The caller checks out->failed. */
void pd_detokenizer_push(pd_detokenizer *detokenizer, int32_t id, pd_buf *out);
/* After the last token: appends U+FFFD for an unfinished character. */
void pd_detokenizer_flush(pd_detokenizer *detokenizer, pd_buf *out);

#endif
