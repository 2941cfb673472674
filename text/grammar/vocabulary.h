/* A tokenizer's tokens, arranged for masks. Only its two counters ever change. */
#ifndef PD_TEXT_GRAMMAR_VOCABULARY_H
#define PD_TEXT_GRAMMAR_VOCABULARY_H

#include "text/tokenizer.h"

#include <stdatomic.h>

enum { PD_MAX_TOKEN_BYTES = 255, PD_MAX_MARKERS = 8 }; /* a longer token is never allowed */

/* The tokens are dealt into three tries. Only the last one's can end a string, or hold fewer characters than they seem
 * to. Whether the others may follow in a string depends on its state and count alone, so their masks can be stored.
 * They are parted by length because states that allow the same short tokens are far more common than equal ones. */
typedef enum { PD_TRIE_SHORT, PD_TRIE_LONG, PD_TRIE_QUOTING, PD_N_TRIES } pd_trie_kind;

/* A node's children lie side by side. Of tokens with equal bytes, all but one are childless twins. */
typedef struct {
    uint32_t first_child;
    int32_t token; /* or -1 */
    uint32_t n_children : 24;
    uint32_t byte : 8;
} pd_trie_node;

typedef struct {
    pd_trie_node *nodes; /* the root first */
    uint32_t depth;
} pd_trie;

typedef struct {
    atomic_uint n_references;
    atomic_size_t grammar_bytes; /* of all that refer to it */
    uint32_t n_tokens, n_words;
    pd_trie tries[PD_N_TRIES];

    pd_buf bytes;
    uint32_t *offsets; /* into `bytes`, by token, and one more. A token that no grammar allows has none */
    uint8_t *n_characters;
    bool writable[256]; /* by a token of one byte */

    /* [n][word]: the tokens that begin at most n characters, for n below max_characters. */
    uint32_t *no_longer_than, max_characters;

    /* Special tokens that are markers of some reply format. They have bytes, and are in no trie. */
    int32_t markers[PD_MAX_MARKERS];
    uint32_t n_markers;
} pd_vocabulary;

/* NULL without memory. */
pd_vocabulary *pd_vocabulary_new(const pd_tokenizer *tokenizer, uint32_t vocab_size);
void pd_vocabulary_release(pd_vocabulary *vocabulary);

static inline pd_str pd_vocabulary_bytes(const pd_vocabulary *vocabulary, int32_t token) {
    if ((uint32_t)token >= vocabulary->n_tokens) return (pd_str){"", 0};
    const uint32_t *offset = &vocabulary->offsets[token];
    return (pd_str){pd_buf_str(&vocabulary->bytes).data + offset[0], offset[1] - offset[0]};
}

static inline void pd_mask_allow(uint32_t *mask, int32_t token) {
    mask[(uint32_t)token / 32] |= 1U << (uint32_t)token % 32;
}

#endif
