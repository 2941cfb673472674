/* The "decoder" section. It runs over every token once, at loading, which leaves the detokenizer only to join bytes and
 * to treat the start of a text. A chain of stages that cannot be taken apart in this way is refused. */
#ifndef PD_TEXT_TOKENIZER_DECODER_H
#define PD_TEXT_TOKENIZER_DECODER_H

#include "text/tokenizer/metaspace.h"
#include "text/tokenizer/pattern.h"

typedef struct {
    struct {
        pd_pattern pattern;
        pd_str content;
    } replacements[PD_MAX_STAGES];
    size_t n_replacements;
    bool byte_level, byte_fallback;
    bool fused;  /* the stages so far have joined the tokens into one string */
    bool spaced; /* there is no decoder, so a space goes between tokens */

    uint32_t strip_spaces;   /* at most this many are dropped from the start of a text */
    pd_str first_token_mark; /* if not empty, the first token is its spelling without this character */
} pd_decoder;

/* `out` starts zeroed and borrows from `root`. The caller frees it, after a failure too. */
pd_status pd_decoder_load(const json_t *root, pd_decoder *out, pd_error *err);
void pd_decoder_free(pd_decoder *decoder);

/* Appends what a token adds in the middle of a text, and tells whether it is a byte-fallback token. */
pd_status pd_decoder_apply(const pd_decoder *decoder, pd_rewrite_memory *memory, pd_str spelling, pd_buf *out,
                           bool *is_byte, pd_error *err);

#endif
