/* A Hugging Face tokenizer.json, giving the ids that transformers gives. A loaded tokenizer never changes, so any
 * number of threads may use it at once. Any id may be passed anywhere: one without a token has no text and is not
 * special. */
#ifndef PD_TEXT_TOKENIZER_H
#define PD_TEXT_TOKENIZER_H

#include "base/buffer.h"

#include <stdint.h>

typedef struct pd_tokenizer pd_tokenizer;

/* Reads tokenizer.json from a model's folder, and tokenizer_config.json and special_tokens_map.json if they are there.
 * PD_NOT_FOUND without tokenizer.json, PD_INVALID for a damaged file, PD_UNSUPPORTED for a part that we lack. */
pd_status pd_tokenizer_load(const char *folder, pd_tokenizer **out, pd_error *err);
void pd_tokenizer_free(pd_tokenizer *tokenizer);

/* A growable list of ids. Zero-initialise it. */
typedef struct {
    int32_t *ids; /* from malloc; the caller may take it over */
    size_t count, capacity;
} pd_tokens;

void pd_tokens_free(pd_tokens *tokens);

typedef struct {
    bool add_special_tokens; /* BOS and the like: true for a plain prompt, false for a rendered chat template */
    bool special_as_text;    /* "<|im_end|>" in the text stays text (transformers' split_special_tokens) */
    bool has_escapes;        /* parts of the text come from pd_tokenizer_escape */
    size_t max_tokens;       /* 0 for no limit */
} pd_encode_options;

/* Appends the ids of `text` to `out`; on failure `out` keeps its count. PD_INVALID if the text is not UTF-8.
 * PD_TOO_LARGE as soon as it is certain that there are more than max_tokens ids, without tokenizing the rest. */
pd_status pd_tokenizer_encode(const pd_tokenizer *tokenizer, pd_str text, pd_encode_options options, pd_tokens *out,
                              pd_error *err);
/* Appends `text` in a form that gives no special token, even if other text is put after it, and otherwise the same ids.
 * Encode the whole with `has_escapes`. PD_INVALID for text that normalizing would turn into a special token. */
pd_status pd_tokenizer_escape(const pd_tokenizer *tokenizer, pd_str text, pd_buf *out, pd_error *err);
/* Appends valid UTF-8, with U+FFFD for bytes that make no character. The caller checks out->failed. */
void pd_tokenizer_decode(const pd_tokenizer *tokenizer, const int32_t *ids, size_t count, bool skip_special_tokens,
                         pd_buf *out);

/* One more than the highest id that has a token. A model's vocabulary is often padded beyond it. */
uint32_t pd_tokenizer_size(const pd_tokenizer *tokenizer);
/* What a token adds in the middle of a text (" world"), which may be part of a character. The tokenizer owns it. */
pd_str pd_tokenizer_bytes(const pd_tokenizer *tokenizer, int32_t id);
/* A token as the vocabulary spells it ("Ġworld", "▁world", "<0x0A>"): valid UTF-8. The tokenizer owns it. */
pd_str pd_tokenizer_spelling(const pd_tokenizer *tokenizer, int32_t id);
/* The id of the token with this spelling, or -1. */
int32_t pd_tokenizer_find(const pd_tokenizer *tokenizer, pd_str spelling);
/* Whether skip_special_tokens drops it. */
bool pd_tokenizer_is_special(const pd_tokenizer *tokenizer, int32_t id);
/* The ids of the configuration's bos_token and eos_token, or -1. */
int32_t pd_tokenizer_bos(const pd_tokenizer *tokenizer);
int32_t pd_tokenizer_eos(const pd_tokenizer *tokenizer);

#endif
