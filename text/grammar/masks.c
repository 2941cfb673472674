/* Walking the whole vocabulary takes a millisecond, and a grammar may have thousands of states that allow most of it.
 * But two states allow the same tokens of n bytes if they read the same texts of n bytes. So each state gets a hash of
 * what it reads, one byte deeper in each round, and a trie is walked once for each hash. */
#include "text/grammar/masks.h"

#include "base/math.h"
#include "base/random.h"

#include <string.h>

enum {
    MAX_WALKED_STEPS = 2500, /* a walk that takes more is stored: about 10 microseconds */
    MAX_LAYERS = 48,
    UNCOUNTED = -(1 << 29), /* a count that meets no limit */
};

typedef struct {
    int32_t token, extra;
} allowed_token;

typedef struct {
    pd_work *work;
    const pd_draft_machine *draft;
    const pd_vocabulary *vocabulary;

    const bool *is_stored;          /* by state: whether its masks are being made */
    uint64_t *hashes, *next_hashes; /* by state */
    uint64_t *weights;              /* by move: the sum of a random number for each of its bytes */
    pd_ids changing;
    uint32_t depth;

    const pd_trie_node *nodes;
    int32_t room;
    size_t n_steps;
    pd_frame frames[PD_MAX_TOKEN_BYTES + 2];
    PD_VECTOR(allowed_token) allowed;

    pd_interner masks;
    PD_VECTOR(pd_mask_layer) layers;
} maker;

/* Hashes */

static uint32_t end_of_moves(const pd_draft_machine *draft, uint32_t state) {
    return state + 1 < draft->n_states ? draft->machine.states[state + 1].first_move : draft->n_moves;
}

/* Sums, unlike sequences, do not depend on how a state's bytes are cut into moves. */
static void start_hashes(maker *m, bool with_quotes) {
    const pd_draft_machine *draft = m->draft;
    uint64_t(*sums)[256] = pd_work_alloc(m->work, draft->n_map_bytes / 256, sizeof *sums);
    pd_work_spend(m->work, draft->n_map_bytes + (size_t)draft->n_moves);
    m->is_stored = with_quotes ? draft->is_outer : draft->is_text;
    m->depth = m->changing.n = 0;
    for (uint32_t i = 0; i < draft->n_map_bytes; i++)
        if ((with_quotes || (i % 256 != '"' && i % 256 != '\\')) && i % 256 != PD_END_OF_REPLY)
            sums[i / 256][draft->machine.maps[i]] += pd_random_at(0, i % 256);
    for (uint32_t state = 0; state < draft->n_states; state++) {
        m->hashes[state] = m->is_stored[state] ? 0 : pd_random_at(1, state);
        if (m->is_stored[state]) PD_PUSH(m->work, m->changing, state);
        const pd_machine_state *s = &draft->machine.states[state];
        for (uint32_t i = s->first_move; i < end_of_moves(draft, state); i++)
            m->weights[i] = sums[s->map / 256][i - s->first_move + 1];
    }
    pd_work_free(m->work, sums);
}

static uint64_t deeper_hash(const maker *m, uint32_t state) {
    const pd_draft_machine *draft = m->draft;
    bool is_bounded = draft->machine.states[state].limit != PD_NO_LIMIT; /* else the count does not matter */
    uint64_t sum = is_bounded;
    for (uint32_t i = draft->machine.states[state].first_move; i < end_of_moves(draft, state); i++) {
        pd_move move = draft->machine.moves[i];
        if (!m->weights[i] || move.kind >= PD_MOVE_RETURN) continue;
        uint64_t manner =
            move.kind == PD_MOVE_CALL ? 2 + (uint64_t)move.returns : is_bounded && move.kind == PD_MOVE_COUNTED;
        uint32_t room_lost = (uint32_t)(draft->room[state] - draft->room[move.target]);
        sum += m->weights[i] * pd_random_at(m->hashes[move.target], manner << 32 | room_lost);
    }
    return pd_random_at(sum, 0);
}

/* A hash that one round leaves alone is final: no text from that state is so long. */
static void deepen_hashes(maker *m, uint32_t depth) {
    for (; m->depth < depth; m->depth++) {
        for (uint32_t i = 0; i < m->changing.n; i++) {
            uint32_t state = m->changing.at[i];
            pd_work_spend(m->work, 1 + end_of_moves(m->draft, state) - m->draft->machine.states[state].first_move);
            m->next_hashes[state] = deeper_hash(m, state);
        }
        uint32_t n_kept = 0;
        for (uint32_t i = 0; i < m->changing.n; i++) {
            uint32_t state = m->changing.at[i];
            if (m->next_hashes[state] != m->hashes[state]) m->changing.at[n_kept++] = state;
            m->hashes[state] = m->next_hashes[state];
        }
        m->changing.n = n_kept;
    }
}

/* Walks */

static void allow(maker *m, int32_t token, pd_position end) {
    int32_t extra = 0, room = m->draft->room[end.state];
    if (!end.frame && room != PD_NO_LIMIT)
        extra = m->room - room + (end.count - UNCOUNTED) - m->vocabulary->n_characters[token];
    PD_PUSH(m->work, m->allowed, {token, extra});
}

static void walk(maker *m, const pd_trie_node *parent, pd_position from, uint32_t depth) {
    const pd_machine *machine = &m->draft->machine;
    const uint8_t *map = pd_machine_map(machine, from.state);
    const pd_trie_node *node = m->nodes + parent->first_child, *end = node + parent->n_children;
    m->n_steps += parent->n_children / 4;
    for (; node < end; node++) {
        pd_position at = from;
        if (!map[node->byte] || !pd_machine_step(machine, &at, node->byte, m->frames, depth)) continue;
        m->n_steps += 2;
        if (node->token >= 0) allow(m, node->token, at);
        if (node->n_children) walk(m, node, at, depth + 1);
    }
}

/* Takes the tokens with the first one's `extra` out of the list. */
static void add_layer(maker *m, uint32_t *mask) {
    size_t size = m->vocabulary->n_words * sizeof *mask;
    int32_t extra = m->allowed.n ? m->allowed.at[0].extra : 0;
    uint32_t n_left = 0;
    pd_work_spend(m->work, m->allowed.n / 2);
    memset(mask, 0, size);
    for (uint32_t i = 0; i < m->allowed.n; i++) {
        if (m->allowed.at[i].extra == extra)
            pd_mask_allow(mask, m->allowed.at[i].token);
        else
            m->allowed.at[n_left++] = m->allowed.at[i];
    }
    m->allowed.n = n_left;
    PD_PUSH(m->work, m->layers, {pd_intern(m->work, &m->masks, mask, size), extra, !n_left});
}

/* Returns the first layer, or 0 for a walk that is quick enough to repeat. */
static uint32_t make_layers(maker *m, uint32_t state) {
    m->allowed.n = 0;
    m->n_steps = 0;
    m->room = m->draft->room[state];
    walk(m, m->nodes, (pd_position){.state = state, .count = UNCOUNTED}, 1);
    pd_work_spend(m->work, m->n_steps);
    if (m->n_steps <= MAX_WALKED_STEPS) return 0;
    uint32_t first = m->layers.n, *mask = pd_work_alloc(m->work, m->vocabulary->n_words, sizeof *mask);
    do {
        if (m->layers.n - first == MAX_LAYERS)
            pd_work_fail(m->work, PD_UNSUPPORTED,
                         "too complex: a pattern with long counts has a \"maxLength\" as well");
        add_layer(m, mask);
    } while (m->allowed.n);
    pd_work_free(m->work, mask);
    return first;
}

static void store_trie(maker *m, pd_trie_kind kind, pd_state_masks *of_state) {
    pd_interner known = {0};
    m->nodes = m->vocabulary->tries[kind].nodes;
    deepen_hashes(m, m->vocabulary->tries[kind].depth);
    for (uint32_t state = 0; state < m->draft->n_states; state++) {
        of_state[state].room = m->draft->room[state];
        if (!m->is_stored[state]) continue;
        uint32_t n_known = known.entries.n, id = pd_intern(m->work, &known, &m->hashes[state], sizeof *m->hashes);
        if (id == n_known) known.entries.at[id].value = make_layers(m, state);
        of_state[state].first_layer[kind] = known.entries.at[id].value;
    }
    pd_interner_free(m->work, &known);
}

void pd_store_masks(pd_work *work, const pd_draft_machine *draft, const pd_vocabulary *vocabulary,
                    pd_stored_masks *out) {
    maker m = {.work = work, .draft = draft, .vocabulary = vocabulary};
    m.hashes = pd_work_alloc(work, draft->n_states, sizeof *m.hashes);
    m.next_hashes = pd_work_alloc(work, draft->n_states, sizeof *m.next_hashes);
    m.weights = pd_work_alloc(work, draft->n_moves, sizeof *m.weights);
    pd_state_masks *of_state = pd_work_alloc(work, draft->n_states, sizeof *of_state);
    PD_PUSH(work, m.layers, {0});
    start_hashes(&m, false);
    for (pd_trie_kind kind = 0; kind < PD_TRIE_QUOTING; kind++) store_trie(&m, kind, of_state);
    /* Within JSON, a quote cuts a walk short. In reasoning and other plain text it is a character like any other. */
    start_hashes(&m, true);
    store_trie(&m, PD_TRIE_QUOTING, of_state);

    size_t mask_bytes = vocabulary->n_words * sizeof *out->words;
    char *words = pd_work_alloc(work, m.masks.entries.n, mask_bytes);
    for (size_t i = 0; i < m.masks.entries.n; i++)
        memcpy(words + i * mask_bytes, m.masks.entries.at[i].key, mask_bytes);
    out->of_state = pd_work_export(work, of_state, draft->n_states * sizeof *of_state);
    out->layers = pd_work_export(work, m.layers.at, m.layers.n * sizeof *m.layers.at);
    out->words = pd_work_export(work, words, m.masks.entries.n * mask_bytes);
}
