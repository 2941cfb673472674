#include "text/grammar/compiled.h"

#include "base/math.h"

#include <stdlib.h>
#include <string.h>

enum { HISTORY = PD_MATCHER_MAX_ROLL_BACK + 1 };

typedef struct {
    pd_position position;
    uint32_t n_frames;
} place;

struct pd_matcher {
    pd_grammar *grammar;
    /* Frames are only ever added, so that an earlier place stays valid. Beyond them is room for one token's. */
    pd_frame *frames;
    uint32_t capacity;
    place history[HISTORY]; /* a ring, by the number of tokens accepted */
    uint32_t n_tokens;
};

static place current(const pd_matcher *matcher) { return matcher->history[matcher->n_tokens % HISTORY]; }

static bool make_room(pd_matcher *matcher, uint32_t n_frames) {
    uint32_t needed = n_frames + PD_MAX_TOKEN_BYTES + 1, capacity = needed + n_frames;
    if (needed <= matcher->capacity) return true;
    pd_frame *frames = realloc(matcher->frames, capacity * sizeof *frames);
    if (!frames) return false;
    matcher->frames = frames;
    matcher->capacity = capacity;
    return true;
}

pd_matcher *pd_matcher_new(pd_grammar *grammar) {
    pd_matcher *matcher = calloc(1, sizeof *matcher);
    if (!matcher || !make_room(matcher, 1)) {
        free(matcher);
        return NULL;
    }
    atomic_fetch_add(&grammar->n_references, 1);
    matcher->grammar = grammar;
    matcher->history[0] = (place){{.state = grammar->machine.start}, 1};
    return matcher;
}

void pd_matcher_free(pd_matcher *matcher) {
    if (!matcher) return;
    pd_grammar_release(matcher->grammar);
    free(matcher->frames);
    free(matcher);
}

static bool read_bytes(const pd_matcher *matcher, place *at, pd_str bytes) {
    for (size_t i = 0; i < bytes.size; i++) {
        if (!pd_machine_step(&matcher->grammar->machine, &at->position, (uint8_t)bytes.data[i], matcher->frames,
                             at->n_frames))
            return false;
        at->n_frames += at->position.frame == at->n_frames;
    }
    return bytes.size > 0;
}

static bool can_read(const pd_matcher *matcher, pd_str bytes) {
    place at = current(matcher);
    return read_bytes(matcher, &at, bytes);
}

/* A special token's text reaches the client only if the reply's parser needs it. */
static bool is_hidden(const pd_grammar *grammar, int32_t token) {
    const pd_vocabulary *vocabulary = grammar->vocabulary;
    for (uint32_t i = 0; i < vocabulary->n_markers; i++)
        if (vocabulary->markers[i] == token)
            return !pd_reply_is_marker(grammar->format, pd_vocabulary_bytes(vocabulary, token));
    return false;
}

bool pd_matcher_accept(pd_matcher *matcher, int32_t token) {
    place at = current(matcher);
    if (is_hidden(matcher->grammar, token) ||
        !read_bytes(matcher, &at, pd_vocabulary_bytes(matcher->grammar->vocabulary, token)) ||
        !make_room(matcher, at.n_frames))
        return false;
    matcher->history[++matcher->n_tokens % HISTORY] = at;
    return true;
}

void pd_matcher_roll_back(pd_matcher *matcher, uint32_t n_tokens) {
    PD_ASSERT(n_tokens <= PD_MIN(matcher->n_tokens, PD_MATCHER_MAX_ROLL_BACK));
    matcher->n_tokens -= n_tokens;
}

bool pd_matcher_may_end(const pd_matcher *matcher) {
    return can_read(matcher, (pd_str){&(char){(char)PD_END_OF_REPLY}, 1});
}

bool pd_matcher_may_continue(const pd_matcher *matcher) {
    const uint8_t *map = pd_machine_map(&matcher->grammar->machine, current(matcher).position.state);
    for (uint32_t byte = 0; byte < PD_END_OF_REPLY; byte++)
        if (map[byte] && matcher->grammar->vocabulary->writable[byte] &&
            can_read(matcher, (pd_str){&(char){(char)byte}, 1}))
            return true;
    return false;
}

/* Masks */

typedef struct {
    pd_machine machine;
    const pd_trie_node *nodes;
    pd_frame *frames;
    uint32_t *mask;
} walker;

static void walk(const walker *w, const pd_trie_node *parent, pd_position from, uint32_t spare_frame) {
    const uint8_t *map = pd_machine_map(&w->machine, from.state);
    const pd_trie_node *node = w->nodes + parent->first_child, *end = node + parent->n_children;
    for (; node < end; node++) {
        if (!map[node->byte]) continue;
        pd_position at = from;
        if (!pd_machine_step(&w->machine, &at, node->byte, w->frames, spare_frame)) continue;
        if (node->token >= 0) pd_mask_allow(w->mask, node->token);
        if (node->n_children) walk(w, node, at, spare_frame + 1);
    }
}

typedef uint32_t four_words __attribute__((vector_size(16), aligned(4), may_alias));

static void add_where(uint32_t *mask, const uint32_t *a, const uint32_t *b, uint32_t n_words) {
    uint32_t i = 0;
    for (; i + 4 <= n_words; i += 4)
        *(four_words *)(mask + i) |= *(const four_words *)(a + i) & *(const four_words *)(b + i);
    for (; i < n_words; i++) mask[i] |= a[i] & b[i];
}

static void add_layers(const pd_grammar *grammar, const pd_mask_layer *layer, int64_t room, uint32_t *mask) {
    const pd_vocabulary *vocabulary = grammar->vocabulary;
    size_t n_words = vocabulary->n_words;
    do {
        const uint32_t *tokens = grammar->masks.words + layer->mask * n_words;
        int64_t longest = room - layer->extra;
        if (longest < 0) continue;
        bool all_fit = longest >= vocabulary->max_characters;
        add_where(mask, tokens, all_fit ? tokens : vocabulary->no_longer_than + (size_t)longest * n_words,
                  vocabulary->n_words);
    } while (!layer++->is_last);
}

void pd_matcher_fill_mask(const pd_matcher *matcher, uint32_t *mask) {
    const pd_grammar *grammar = matcher->grammar;
    const pd_vocabulary *vocabulary = grammar->vocabulary;
    place at = current(matcher);
    const pd_state_masks *stored = &grammar->masks.of_state[at.position.state];
    memset(mask, 0, vocabulary->n_words * sizeof *mask);
    for (int kind = 0; kind < PD_N_TRIES; kind++) {
        walker w = {grammar->machine, vocabulary->tries[kind].nodes, matcher->frames, mask};
        if (stored->first_layer[kind])
            add_layers(grammar, &grammar->masks.layers[stored->first_layer[kind]],
                       (int64_t)stored->room - at.position.count, mask);
        else
            walk(&w, w.nodes, at.position, at.n_frames);
    }
    for (uint32_t i = 0; i < vocabulary->n_markers; i++) {
        int32_t token = vocabulary->markers[i];
        if (can_read(matcher, pd_vocabulary_bytes(vocabulary, token)) && !is_hidden(grammar, token))
            pd_mask_allow(mask, token);
    }
}
