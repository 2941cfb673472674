/* The "model" section: byte-pair encoding. A word starts as one symbol for each character, and the neighbours whose
 * merge has the lowest rank are joined, leftmost first, until no pair has a merge. */
#ifndef PD_TEXT_TOKENIZER_BPE_H
#define PD_TEXT_TOKENIZER_BPE_H

#include "text/tokenizer/fields.h"
#include "text/tokenizer/output.h"
#include "text/tokenizer/string_map.h"

#include <stdatomic.h>

enum { PD_BPE_TABLED_CHARS = 0x10000, PD_BPE_SEAM_BITS = 20 };

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; /* from 1; 0 in an empty slot */
} pd_merge;

typedef struct {
    pd_string_map vocabulary;
    uint32_t id_bound;
    size_t longest_token; /* in bytes */
    pd_merge *merges;     /* a hash table */
    unsigned merge_bits;
    int32_t unknown_id;      /* or -1, which drops unknown characters */
    bool unknown_is_missing; /* unk_token names no token, which is an error only when a text needs it */
    bool fuse_unknown, ignore_merges;
    int32_t byte_ids[256]; /* for byte fallback, or -1 */
    int32_t char_ids[PD_BPE_TABLED_CHARS];
    /* A one-hash Bloom filter of the pairs of characters that meet where some merge joins its two sides. No token spans
     * any other pair, so a long word (all of the text, for Llama 2 and Gemma) falls into short independent parts. */
    uint8_t seams[(1 << PD_BPE_SEAM_BITS) / 8];
    /* For each id, whether merging its own spelling is known to give just that token, as it does for most words.
     * Learned on first use, because working it out for all would double the loading time. */
    atomic_bool *merges_to_itself;
} pd_bpe;

/* `vocabulary` and `merges` are the JSON text of those members of `model`, in valid UTF-8. */
pd_status pd_bpe_load(const json_t *model, pd_str vocabulary, pd_str merges, pd_bpe **out, pd_error *err);
void pd_bpe_free(pd_bpe *bpe);

/* One thread's working memory. Zero-initialise it. */
typedef struct {
    pd_buf symbols, queue;
} pd_bpe_memory;

void pd_bpe_memory_free(pd_bpe_memory *memory);

pd_status pd_bpe_encode(const pd_bpe *bpe, pd_bpe_memory *memory, pd_str word, pd_id_output *out, pd_error *err);

static inline size_t pd_bpe_hash_pair(int32_t left, int32_t right, unsigned bits) {
    uint64_t hash = ((uint64_t)left << 32 | (uint64_t)right) * 0x9e3779b97f4a7c15U;
    return (hash ^ hash >> 32) * 0x9e3779b97f4a7c15U >> (64 - bits);
}

/* The pair's slot, or the empty one where it belongs. */
static inline pd_merge *pd_bpe_merge_slot(const pd_bpe *bpe, int32_t left, int32_t right) {
    for (size_t i = pd_bpe_hash_pair(left, right, bpe->merge_bits);; i++) {
        pd_merge *slot = &bpe->merges[i & (((size_t)1 << bpe->merge_bits) - 1)];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

#endif
