/* The subset construction, carried through calls.
 *
 * A family is a set of rules that one byte enters together, and each state belongs to one. The sets of those rules that
 * can end together are the family's outcomes. A site is a set of calls made together, and needs a state to return to
 * for each outcome of the family that it enters. Sites and outcomes turn up in any order, so each new one is paired
 * with all of the other kind that are known. */
#include "text/grammar/determinize.h"

#include "base/math.h"

#include <string.h>

enum { MAX_LIMITS = 64 }; /* different ones in a state, since a step may have to pass them all */

typedef struct {
    pd_ids sites, outcomes;
} family;

typedef struct {
    uint32_t edge, next;
} reader;

typedef struct {
    const pd_nfa *nfa;
    pd_work *work;
    pd_interner subsets;   /* a family, then states of the automaton */
    pd_interner rule_sets; /* the families' keys */
    pd_interner outcomes;  /* a family, then rules; to the number within the family, from 1 */
    pd_interner sites;     /* the caller's family, then pairs of a rule and the state after its call */
    pd_interner maps;
    PD_VECTOR(family) families;
    PD_VECTOR(pd_ids) returns; /* by site and outcome */
    PD_VECTOR(pd_machine_state) states;
    PD_VECTOR(pd_move) moves;

    uint32_t *visits, n_visits;
    pd_ids stack, members, rules, key;
    PD_VECTOR(reader) readers;
} builder;

static const uint32_t *words_of(const pd_interner *interner, uint32_t id, uint32_t *count) {
    *count = interner->entries.at[id].size / sizeof(uint32_t);
    return interner->entries.at[id].key;
}

static uint32_t intern_headed(builder *b, pd_interner *interner, uint32_t head, pd_ids *items) {
    pd_ids_sort(b->work, items);
    b->key.n = 0;
    PD_PUSH(b->work, b->key, head);
    for (uint32_t i = 0; i < items->n; i++) PD_PUSH(b->work, b->key, items->at[i]);
    items->n = 0;
    return pd_intern(b->work, interner, b->key.at, b->key.n * sizeof *b->key.at);
}

/* Of the states on the stack, and those that they lead to freely. */
static uint32_t take_subset(builder *b, uint32_t family_id) {
    b->n_visits++;
    while (b->stack.n) {
        uint32_t state = b->stack.at[--b->stack.n];
        if (b->visits[state] == b->n_visits) continue;
        b->visits[state] = b->n_visits;
        bool reads = false;
        PD_FOR_EDGES(edge, b->nfa, state) {
            pd_work_spend(b->work, 1);
            if (edge->kind == PD_EDGE_FREE) PD_PUSH(b->work, b->stack, edge->target);
            reads |= edge->kind != PD_EDGE_FREE;
        }
        if (reads) PD_PUSH(b->work, b->members, state);
    }
    return intern_headed(b, &b->subsets, family_id, &b->members);
}

static bool has_word(const uint32_t *words, uint32_t count, uint32_t wanted) {
    for (; count > 1; count -= count / 2)
        if (words[count / 2] <= wanted) words += count / 2;
    return *words == wanted;
}

static void connect(builder *b, uint32_t site, uint32_t outcome) {
    uint32_t n_site, n_outcome;
    const uint32_t *calls = words_of(&b->sites, site, &n_site), *rules = words_of(&b->outcomes, outcome, &n_outcome);
    pd_work_spend(b->work, n_site);
    for (uint32_t i = 1; i < n_site; i += 2)
        if (has_word(rules + 1, n_outcome - 1, calls[i])) PD_PUSH(b->work, b->stack, calls[i + 1]);
    PD_PUSH(b->work, b->returns.at[site], take_subset(b, calls[0]));
}

/* Moves. Each function takes the list of the edges that read one byte, and heeds those of one kind. */

#define FOR_READERS(edge, b, list)                                        \
    for (uint32_t link = (list); link; link = (b)->readers.at[link].next) \
        for (const pd_edge *(edge) = &(b)->nfa->edges.at[(b)->readers.at[link].edge]; (edge); (edge) = NULL)

static uint32_t find_site(builder *b, uint32_t caller, uint32_t callee, uint32_t list) {
    b->key.n = 0;
    PD_PUSH(b->work, b->key, caller);
    FOR_READERS(edge, b, list) {
        if (edge->kind != PD_MOVE_CALL) continue;
        PD_PUSH(b->work, b->key, b->nfa->states.at[edge->target].rule);
        PD_PUSH(b->work, b->key, edge->after_call);
    }
    uint32_t site = pd_intern(b->work, &b->sites, b->key.at, b->key.n * sizeof *b->key.at);
    if (site < b->returns.n) return site;
    PD_PUSH(b->work, b->returns, {0});
    family *entered = &b->families.at[callee];
    PD_PUSH(b->work, entered->sites, site);
    for (uint32_t i = 0; i < entered->outcomes.n; i++) connect(b, site, entered->outcomes.at[i]);
    return site;
}

static pd_move make_call(builder *b, uint32_t caller, uint32_t list) {
    FOR_READERS(edge, b, list) {
        if (edge->kind != PD_MOVE_CALL) continue;
        PD_PUSH(b->work, b->rules, b->nfa->states.at[edge->target].rule);
        PD_PUSH(b->work, b->stack, edge->target);
    }
    uint32_t callee = intern_headed(b, &b->rule_sets, 0, &b->rules);
    if (callee == b->families.n) PD_PUSH(b->work, b->families, {0});
    uint32_t target = take_subset(b, callee);
    return (pd_move){target, PD_MOVE_CALL, find_site(b, caller, callee, list)};
}

static pd_move make_return(builder *b, uint32_t family_id, pd_move_kind kind, uint32_t list) {
    FOR_READERS(edge, b, list) {
        if (edge->kind == kind) PD_PUSH(b->work, b->rules, b->nfa->states.at[edge->target].rule);
    }
    uint32_t outcome = intern_headed(b, &b->outcomes, family_id, &b->rules);
    if (!b->outcomes.entries.at[outcome].value) {
        family *left = &b->families.at[family_id];
        PD_PUSH(b->work, left->outcomes, outcome);
        b->outcomes.entries.at[outcome].value = left->outcomes.n;
        for (uint32_t i = 0; i < left->sites.n; i++) connect(b, left->sites.at[i], outcome);
    }
    return (pd_move){b->outcomes.entries.at[outcome].value - 1, kind, 0};
}

/* Within JSON, all edges that read a byte are of one kind. Outside it, a call goes before plain text. */
static pd_move make_move(builder *b, uint32_t family_id, uint32_t list) {
    pd_move_kind kind = PD_MOVE_PLAIN;
    FOR_READERS(edge, b, list) kind = PD_MAX(kind, edge->kind);
    if (kind == PD_MOVE_CALL) return make_call(b, family_id, list);
    if (kind >= PD_MOVE_RETURN) return make_return(b, family_id, kind, list);
    FOR_READERS(edge, b, list) PD_PUSH(b->work, b->stack, edge->target);
    return (pd_move){take_subset(b, family_id), kind, 0};
}

/* States */

static uint32_t next_cut(const uint64_t cuts[4], uint32_t byte) {
    for (byte++; byte < 256; byte = (byte | 63) + 1)
        if (cuts[byte / 64] >> byte % 64) return byte + (uint32_t)__builtin_ctzll(cuts[byte / 64] >> byte % 64);
    return 256;
}

/* Cuts the bytes into runs that the same edges read, and lists those edges under each run's first byte. */
static void list_readers(builder *b, const uint32_t *members, uint32_t n_members, uint64_t cuts[4],
                         uint32_t lists[256]) {
    for (uint32_t i = 0; i < n_members; i++) PD_FOR_EDGES(edge, b->nfa, members[i]) {
            uint8_t end = (uint8_t)(edge->high + 1);
            cuts[edge->low / 64] |= 1ULL << edge->low % 64;
            cuts[end / 64] |= 1ULL << end % 64;
        }
    b->readers.n = 0;
    PD_PUSH(b->work, b->readers, {0});
    for (uint32_t i = 0; i < n_members; i++) PD_FOR_EDGES(edge, b->nfa, members[i]) {
            for (uint32_t at = edge->low; edge->kind != PD_EDGE_FREE && at <= edge->high; at = next_cut(cuts, at)) {
                pd_work_spend(b->work, 4);
                PD_PUSH(b->work, b->readers, {(uint32_t)(edge - b->nfa->edges.at), lists[at]});
                lists[at] = b->readers.n - 1;
            }
        }
}

static uint8_t number_move(builder *b, uint32_t first_move, pd_move move) {
    uint32_t i = first_move;
    while (i < b->moves.n && memcmp(&b->moves.at[i], &move, sizeof move) != 0) i++;
    pd_work_spend(b->work, (i - first_move) / 4);
    if (i == b->moves.n) PD_PUSH(b->work, b->moves, move);
    return (uint8_t)(i - first_move + 1); /* UTF-8 leaves a dozen bytes unused, so it fits */
}

static void set_limit(builder *b, pd_machine_state *state, uint32_t family_id, const uint32_t *members,
                      uint32_t count) {
    for (uint32_t i = 0; i < count; i++) PD_PUSH(b->work, b->members, (uint32_t)b->nfa->states.at[members[i]].limit);
    pd_ids_sort(b->work, &b->members);
    if (b->members.n > MAX_LIMITS)
        pd_work_fail(b->work, PD_UNSUPPORTED, "a union has more than %d different maximum lengths", MAX_LIMITS);
    state->limit = count ? (int32_t)b->members.at[0] : PD_NO_LIMIT;
    b->members.n = 0;
    for (uint32_t i = 0; i < count; i++)
        if (b->nfa->states.at[members[i]].limit > state->limit) PD_PUSH(b->work, b->members, members[i]);
    if (b->members.n) state->beyond = intern_headed(b, &b->subsets, family_id, &b->members);
}

static void add_state(builder *b, uint32_t id) {
    uint32_t n_words, lists[256] = {0};
    const uint32_t *words = words_of(&b->subsets, id, &n_words);
    pd_machine_state state = {.first_move = b->moves.n};
    uint64_t cuts[4] = {0};
    uint8_t map[256] = {0};
    pd_work_spend(b->work, 30);
    list_readers(b, words + 1, n_words - 1, cuts, lists);
    for (uint32_t low = 0, end; low < 256; low = end) {
        end = next_cut(cuts, low);
        if (lists[low])
            memset(map + low, number_move(b, state.first_move, make_move(b, words[0], lists[low])), end - low);
    }
    state.map = pd_intern(b->work, &b->maps, map, sizeof map) * (uint32_t)sizeof map;
    set_limit(b, &state, words[0], words + 1, n_words - 1);
    PD_PUSH(b->work, b->states, state);
}

/* Until now, a call has named its site. */
static pd_ids lay_out_returns(builder *b) {
    pd_ids all = {0};
    for (uint32_t site = 0; site < b->returns.n; site++) {
        b->sites.entries.at[site].value = all.n;
        for (uint32_t i = 0; i < b->returns.at[site].n; i++) PD_PUSH(b->work, all, b->returns.at[site].at[i]);
    }
    for (uint32_t i = 0; i < b->moves.n; i++)
        if (b->moves.at[i].kind == PD_MOVE_CALL)
            b->moves.at[i].returns = b->sites.entries.at[b->moves.at[i].returns].value;
    return all;
}

static pd_draft_machine gather(builder *b, uint32_t start) {
    pd_ids returns = lay_out_returns(b);
    pd_draft_machine draft = {
        .machine = {b->states.at, pd_work_alloc(b->work, b->maps.entries.n, 256), b->moves.at, returns.at, start, 0},
        .n_states = b->states.n,
        .n_moves = b->moves.n,
        .n_map_bytes = b->maps.entries.n * 256,
        .n_returns = returns.n,
        .is_text = pd_work_alloc(b->work, b->states.n, sizeof *draft.is_text),
        .is_outer = pd_work_alloc(b->work, b->states.n, sizeof *draft.is_outer),
        .room = pd_work_alloc(b->work, b->states.n, sizeof *draft.room),
    };
    for (size_t i = 0; i < b->maps.entries.n; i++) memcpy(draft.machine.maps + i * 256, b->maps.entries.at[i].key, 256);
    for (uint32_t id = 0, n_words; id < b->states.n; id++) {
        const uint32_t *words = words_of(&b->subsets, id, &n_words);
        draft.is_outer[id] = words[0] == 0;
        for (uint32_t i = 1; i < n_words; i++) {
            draft.is_text[id] |= b->nfa->states.at[words[i]].is_text;
            draft.room[id] = PD_MAX(draft.room[id], b->nfa->states.at[words[i]].limit);
        }
    }
    return draft;
}

pd_draft_machine pd_determinize(const pd_nfa *nfa, uint32_t start) {
    builder b = {.nfa = nfa, .work = nfa->work, .visits = pd_work_alloc(nfa->work, nfa->states.n, sizeof *b.visits)};
    intern_headed(&b, &b.rule_sets, 0, &b.rules); /* the reply's family, and then PD_NO_STATE */
    PD_PUSH(b.work, b.families, {0});
    take_subset(&b, 0);
    PD_PUSH(b.work, b.stack, start);
    start = take_subset(&b, 0);
    for (uint32_t id = 0; id < b.subsets.entries.n; id++) add_state(&b, id);
    pd_draft_machine draft = gather(&b, start);
    pd_interner_free(b.work, &b.subsets);
    return draft;
}
