/* Added tokens are found in the text before it is split into words: some in the text as it came, the others after it
 * has been normalized. Of those that start first, the longest wins. */
#ifndef PD_TEXT_TOKENIZER_ADDED_TOKENS_H
#define PD_TEXT_TOKENIZER_ADDED_TOKENS_H

#include "text/tokenizer/bpe.h"
#include "text/tokenizer/normalizer.h"

typedef struct {
    pd_str content; /* borrowed */
    bool special, normalized, single_word, lstrip, rstrip;
    int32_t id;
    pd_str text; /* what it matches and decodes to: its content, normalized if it asks for that */
} pd_added_token;

/* The tokens of one pass, sorted by their text. */
typedef struct {
    const pd_added_token **tokens;
    size_t count;
    bool first_bytes[256];
} pd_added_set;

/* Zero-initialise it. */
typedef struct {
    pd_buf list;           /* of pd_added_token */
    pd_string_map indexes; /* from content to a place in the list */
    int32_t id_bound;
    pd_buf normalized_texts;
    pd_added_set raw, normalized;
    pd_added_set specials; /* of both passes, by their content */
    pd_added_token *special_copies;
} pd_added_tokens;

static inline size_t pd_added_count(const pd_added_tokens *added) { return added->list.size / sizeof(pd_added_token); }
static inline pd_added_token *pd_added_at(const pd_added_tokens *added, size_t index) {
    return (pd_added_token *)added->list.data + index;
}

/* Reads a token's content and flags from an object, or from a bare string, which is a special token. */
pd_status pd_added_token_read(const json_t *json, pd_added_token *out, pd_error *err);
/* Adds a token, or replaces the flags of the one with this content. As in `tokenizers`, its id is the one that it has
 * in the vocabulary or else the next free one, whatever the file says. */
pd_status pd_added_put(pd_added_tokens *added, const pd_bpe *bpe, pd_added_token token, pd_error *err);
/* NULL if there is none. Valid until the next put. */
pd_added_token *pd_added_find(const pd_added_tokens *added, pd_str content);
/* After the last put: fills in each token's text, and the sets. */
pd_status pd_added_finish(pd_added_tokens *added, const pd_normalizer *normalizer, pd_error *err);
void pd_added_free(pd_added_tokens *added);

/* Whether one of the set's tokens starts at `start`, or would if the right text followed. */
bool pd_added_may_start(const pd_added_set *set, pd_str text, size_t start);

/* Walks through a text. Set the first three fields and zero the rest. */
typedef struct {
    const pd_added_set *set;
    pd_piece piece;
    bool special_as_text;
    size_t searched, given, space_end;
} pd_added_walk;

/* Gives the plain text, which may be empty, up to the next token, and returns that token's id; or gives the rest of the
 * text and returns -1. */
int32_t pd_added_next(pd_added_walk *walk, pd_piece *plain);

#endif
