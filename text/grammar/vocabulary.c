#include "text/grammar/vocabulary.h"

#include "base/math.h"
#include "base/utf8.h"
#include "text/grammar/machine.h"
#include "text/reply_parser.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_SHORT_BYTES = 12 };

typedef struct {
    const uint8_t *bytes;
    uint32_t size;
    int32_t token;
} entry;

static bool is_marker(pd_str bytes) {
    return pd_reply_is_marker((pd_reply_format){PD_TOOLS_HERMES, PD_REASONING_THINK_TAGS}, bytes) ||
           pd_reply_is_marker((pd_reply_format){PD_TOOLS_LLAMA3_JSON, PD_REASONING_NONE}, bytes);
}

static void copy_bytes(pd_vocabulary *v, const pd_tokenizer *tokenizer) {
    for (int32_t token = 0; (uint32_t)token < v->n_tokens; token++) {
        pd_str bytes = pd_tokenizer_bytes(tokenizer, token);
        bool is_allowed = bytes.size <= PD_MAX_TOKEN_BYTES && !memchr(bytes.data, PD_END_OF_REPLY, bytes.size);
        if (pd_tokenizer_is_special(tokenizer, token)) {
            is_allowed = is_marker(bytes) && v->n_markers < PD_MAX_MARKERS;
            if (is_allowed) v->markers[v->n_markers++] = token;
        }
        if (is_allowed) pd_buf_append(&v->bytes, bytes.data, bytes.size);
        v->offsets[token + 1] = (uint32_t)v->bytes.size;
        if (is_allowed && bytes.size == 1) v->writable[(uint8_t)bytes.data[0]] = true;
        for (size_t i = 0; is_allowed && i < bytes.size; i++)
            v->n_characters[token] += !pd_utf8_is_continuation(bytes.data[i]);
        v->max_characters = PD_MAX(v->max_characters, v->n_characters[token]);
    }
}

static bool make_length_masks(pd_vocabulary *v) {
    size_t n_words = v->n_words;
    v->no_longer_than = calloc((v->max_characters + 1) * n_words + 1, sizeof *v->no_longer_than);
    if (!v->no_longer_than) return false;
    for (int32_t token = 0; (uint32_t)token < v->n_tokens; token++)
        pd_mask_allow(v->no_longer_than + v->n_characters[token] * n_words, token);
    for (size_t i = n_words; i < (v->max_characters + 1) * n_words; i++)
        v->no_longer_than[i] |= v->no_longer_than[i - n_words];
    return true;
}

static int compare_entries(const void *left, const void *right) {
    const entry *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, PD_MIN(a->size, b->size));
    return order ? order : (int)a->size - (int)b->size;
}

/* The end of the entries that belong under the same child as `first`. One that ends there comes first. */
static const entry *end_of_child(const entry *first, const entry *end, uint32_t depth) {
    const entry *next = first + 1;
    if (next < end && next->size == depth + 1) return next;
    while (next < end && next->bytes[depth] == first->bytes[depth]) next++;
    return next;
}

/* The entries are sorted, share `depth` bytes, and have more. */
static void add_children(pd_trie *trie, uint32_t *n_nodes, pd_trie_node *parent, const entry *first, const entry *end,
                         uint32_t depth) {
    parent->first_child = *n_nodes;
    for (const entry *at = first; at < end; at = end_of_child(at, end, depth)) parent->n_children++;
    *n_nodes += parent->n_children;
    trie->depth = PD_MAX(trie->depth, depth);
    pd_trie_node *child = &trie->nodes[parent->first_child];
    for (const entry *at = first, *next; at < end; at = next, child++) {
        bool ends_here = at->size == depth + 1;
        next = end_of_child(at, end, depth);
        *child = (pd_trie_node){.token = ends_here ? at->token : -1, .byte = at->bytes[depth]};
        add_children(trie, n_nodes, child, at + ends_here, next, depth + 1);
    }
}

static pd_trie_kind trie_of(pd_str bytes) {
    if (memchr(bytes.data, '"', bytes.size) || memchr(bytes.data, '\\', bytes.size)) return PD_TRIE_QUOTING;
    return bytes.size <= MAX_SHORT_BYTES ? PD_TRIE_SHORT : PD_TRIE_LONG;
}

static bool make_trie(pd_vocabulary *v, const pd_tokenizer *tokenizer, pd_trie_kind kind, entry *entries) {
    size_t n_entries = 0, max_nodes = 1;
    for (int32_t token = 0; (uint32_t)token < v->n_tokens; token++) {
        pd_str bytes = pd_vocabulary_bytes(v, token);
        if (!bytes.size || trie_of(bytes) != kind || pd_tokenizer_is_special(tokenizer, token)) continue;
        entries[n_entries++] = (entry){(const uint8_t *)bytes.data, (uint32_t)bytes.size, token};
        max_nodes += bytes.size;
    }
    qsort(entries, n_entries, sizeof *entries, compare_entries);
    pd_trie *trie = &v->tries[kind];
    if (!(trie->nodes = calloc(max_nodes, sizeof *trie->nodes))) return false;
    uint32_t n_nodes = 1;
    add_children(trie, &n_nodes, trie->nodes, entries, entries + n_entries, 0);
    pd_trie_node *smaller = realloc(trie->nodes, n_nodes * sizeof *smaller);
    if (smaller) trie->nodes = smaller;
    return true;
}

static bool fill(pd_vocabulary *v, const pd_tokenizer *tokenizer) {
    v->offsets = calloc(v->n_tokens + 1, sizeof *v->offsets);
    v->n_characters = calloc(v->n_tokens + 1, sizeof *v->n_characters);
    if (!v->offsets || !v->n_characters) return false;
    copy_bytes(v, tokenizer);
    entry *entries = calloc(v->n_tokens + 1, sizeof *entries);
    bool is_made = entries && !v->bytes.failed && make_length_masks(v);
    for (pd_trie_kind kind = 0; kind < PD_N_TRIES && is_made; kind++) is_made = make_trie(v, tokenizer, kind, entries);
    free(entries);
    return is_made;
}

pd_vocabulary *pd_vocabulary_new(const pd_tokenizer *tokenizer, uint32_t vocab_size) {
    pd_vocabulary *v = calloc(1, sizeof *v);
    if (!v) return NULL;
    atomic_init(&v->n_references, 1);
    v->n_tokens = PD_MIN(pd_tokenizer_size(tokenizer), vocab_size);
    v->n_words = PD_DIV_UP(vocab_size, 32);
    if (fill(v, tokenizer)) return v;
    pd_vocabulary_release(v);
    return NULL;
}

void pd_vocabulary_release(pd_vocabulary *vocabulary) {
    if (!vocabulary || atomic_fetch_sub(&vocabulary->n_references, 1) > 1) return;
    for (pd_trie_kind kind = 0; kind < PD_N_TRIES; kind++) free(vocabulary->tries[kind].nodes);
    pd_buf_free(&vocabulary->bytes);
    free(vocabulary->offsets);
    free(vocabulary->n_characters);
    free(vocabulary->no_longer_than);
    free(vocabulary);
}
