#include "text/tokenizer/bpe.h"

#include "base/math.h"
#include "base/utf8.h"

/* Symbols form a linked list within an array, so that positions stay put while they merge. */
typedef struct {
    int32_t id, previous, next; /* -1 where there is no neighbour */
    uint32_t rank;              /* of the merge with the next symbol, or 0 */
    int32_t merged;             /* what that merge gives */
} symbol;

/* A binary min-heap of rank << 32 | position. An entry is stale once the symbol there has another rank. */
typedef struct {
    uint64_t *keys;
    size_t count;
} merge_queue;

static void push(merge_queue *queue, uint64_t key) {
    size_t at = queue->count++;
    for (; at && queue->keys[(at - 1) / 2] > key; at = (at - 1) / 2) queue->keys[at] = queue->keys[(at - 1) / 2];
    queue->keys[at] = key;
}

static uint64_t pop(merge_queue *queue) {
    uint64_t *keys = queue->keys, lowest = keys[0], last = keys[--queue->count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < queue->count; at = child) {
        child += keys[child + 1] < keys[child]; /* at worst this reads `last`, in its old place */
        if (keys[child] >= last) break;
        keys[at] = keys[child];
    }
    keys[at] = last;
    return lowest;
}

static void offer_pair(const pd_bpe *bpe, symbol *symbols, int32_t at, merge_queue *queue) {
    symbol *left = &symbols[at];
    left->rank = 0;
    if (left->next < 0) return;
    const pd_merge *merge = pd_bpe_merge_slot(bpe, left->id, symbols[left->next].id);
    left->rank = merge->rank;
    left->merged = merge->merged;
    if (merge->rank) push(queue, (uint64_t)merge->rank << 32 | (uint32_t)at);
}

static void merge_all(const pd_bpe *bpe, symbol *symbols, int32_t count, merge_queue *queue) {
    for (int32_t at = 0; at < count; at++) {
        symbols[at].previous = at - 1;
        symbols[at].next = at + 1 < count ? at + 1 : -1;
        offer_pair(bpe, symbols, at, queue);
    }
    while (queue->count) {
        uint64_t key = pop(queue);
        int32_t at = (int32_t)(uint32_t)key;
        symbol *left = &symbols[at];
        if (left->rank != key >> 32) continue;
        symbol *right = &symbols[left->next];
        right->rank = 0;
        left->id = left->merged;
        left->next = right->next;
        if (left->next >= 0) symbols[left->next].previous = at;
        if (left->previous >= 0) offer_pair(bpe, symbols, left->previous, queue);
        offer_pair(bpe, symbols, at, queue);
    }
}

typedef struct {
    pd_str text;
    int32_t code, id; /* the id is -1 if the vocabulary lacks it */
} character;

static inline character read_character(const pd_bpe *bpe, pd_str text, size_t at) {
    character c = {.text = {text.data + at, 1}, .code = (uint8_t)text.data[at]};
    if (c.code >= 0x80) c.text.size = pd_utf8_decode(c.text.data, text.size - at, &c.code);
    c.id = c.code < PD_BPE_TABLED_CHARS ? bpe->char_ids[c.code] : pd_string_map_get(&bpe->vocabulary, c.text);
    return c;
}

static bool has_byte_tokens(const pd_bpe *bpe, pd_str text) {
    for (size_t i = 0; i < text.size; i++)
        if (bpe->byte_ids[(uint8_t)text.data[i]] < 0) return false;
    return true;
}

/* Fills in the first symbols, of which there is at most one for each byte. An unknown token waits for the next known
 * character, so byte tokens overtake it, as they do in `tokenizers`. */
static pd_status spell_out(const pd_bpe *bpe, pd_str part, symbol *symbols, int32_t *out_count, pd_error *err) {
    int32_t count = 0;
    bool unknown_waits = false;
    for (size_t at = 0; at < part.size;) {
        character c = read_character(bpe, part, at);
        at += c.text.size;
        if (c.id < 0 && has_byte_tokens(bpe, c.text)) {
            for (size_t i = 0; i < c.text.size; i++) symbols[count++].id = bpe->byte_ids[(uint8_t)c.text.data[i]];
            continue;
        }
        if (c.id < 0 && bpe->unknown_is_missing)
            return pd_fail(err, PD_INVALID, "the tokenizer has no token for U+%04X, and no unknown token", c.code);
        if (unknown_waits && (c.id >= 0 || !bpe->fuse_unknown)) symbols[count++].id = bpe->unknown_id;
        if (c.id >= 0) symbols[count++].id = c.id;
        unknown_waits = c.id < 0 && bpe->unknown_id >= 0;
    }
    if (unknown_waits) symbols[count++].id = bpe->unknown_id;
    *out_count = count;
    return PD_OK;
}

static void *reserve(pd_buf *buf, size_t size) {
    if (size > buf->size) pd_buf_extend(buf, size - buf->size);
    return buf->failed ? NULL : buf->data;
}

static pd_status encode_part(const pd_bpe *bpe, pd_bpe_memory *memory, pd_str part, pd_id_output *out, pd_error *err) {
    int32_t whole = part.size <= bpe->longest_token ? pd_string_map_get(&bpe->vocabulary, part) : -1;
    if (whole >= 0 && atomic_load_explicit(&bpe->merges_to_itself[whole], memory_order_relaxed))
        return pd_id_output_put(out, whole, err);

    if (part.size > INT32_MAX) return pd_fail(err, PD_TOO_LARGE, "the text has a word of more than 2 GiB");
    symbol *symbols = reserve(&memory->symbols, part.size * sizeof *symbols);
    /* Each merge takes one entry off the queue and adds at most two. */
    merge_queue queue = {.keys = reserve(&memory->queue, 2 * part.size * sizeof *queue.keys)};
    if (!symbols || !queue.keys) return pd_fail_no_memory(err);
    int32_t count;
    PD_TRY(spell_out(bpe, part, symbols, &count, err));
    if (!count) return PD_OK;

    merge_all(bpe, symbols, count, &queue);
    if (symbols[0].next < 0 && symbols[0].id == whole)
        atomic_store_explicit(&bpe->merges_to_itself[whole], true, memory_order_relaxed);
    for (int32_t at = 0; at >= 0; at = symbols[at].next) PD_TRY(pd_id_output_put(out, symbols[at].id, err));
    return PD_OK;
}

static bool may_merge(const pd_bpe *bpe, character before, character after) {
    if (before.id < 0 || after.id < 0) return true; /* their symbols are not spelled like them */
    size_t bit = pd_bpe_hash_pair(before.code, after.code, PD_BPE_SEAM_BITS);
    return bpe->seams[bit / 8] >> bit % 8 & 1;
}

static pd_status encode_in_parts(const pd_bpe *bpe, pd_bpe_memory *memory, pd_str word, pd_id_output *out,
                                 pd_error *err) {
    character before = {.id = -1};
    size_t start = 0, known_bytes = 0;
    for (size_t at = 0; at < word.size; at += before.text.size) {
        character after = read_character(bpe, word, at);
        if (!may_merge(bpe, before, after)) {
            PD_TRY(encode_part(bpe, memory, (pd_str){word.data + start, at - start}, out, err));
            start = at;
            known_bytes = 0;
        }
        /* A part too long to fit, even as the longest tokens, is refused before it takes time and memory. */
        if (after.id >= 0) known_bytes += after.text.size;
        if (known_bytes > PD_MIN(out->room, UINT32_MAX) * bpe->longest_token) return pd_id_output_overflow(out, err);
        before = after;
    }
    return encode_part(bpe, memory, (pd_str){word.data + start, word.size - start}, out, err);
}

pd_status pd_bpe_encode(const pd_bpe *bpe, pd_bpe_memory *memory, pd_str word, pd_id_output *out, pd_error *err) {
    enum { SHORT_WORD_BYTES = 24 };
    if (bpe->ignore_merges && word.size <= bpe->longest_token) {
        int32_t id = pd_string_map_get(&bpe->vocabulary, word);
        if (id >= 0) return pd_id_output_put(out, id, err);
    }
    return word.size <= SHORT_WORD_BYTES ? encode_part(bpe, memory, word, out, err)
                                         : encode_in_parts(bpe, memory, word, out, err);
}

void pd_bpe_memory_free(pd_bpe_memory *memory) {
    pd_buf_free(&memory->symbols);
    pd_buf_free(&memory->queue);
}
