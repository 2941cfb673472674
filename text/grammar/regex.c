/* A parsed pattern becomes a graph of places, built from its end backwards, and sets of places become states. Since
 * all that follows a lookahead is built before it, a lookahead is the intersection of two finished languages. */
#include "text/grammar/regex.h"

#include "base/math.h"

#include <stdlib.h>

typedef enum { READ, FORK, ONLY_AT_START, NOT_AT_START, ONLY_AT_END, LANGUAGE } place_kind;

typedef struct {
    place_kind kind;
    uint32_t next, other;
    const pd_charset *set;
    uint32_t visits[2]; /* by whether the text has ended */
} place;

/* A member of a set is a READ place, or with this bit a language. */
#define IS_LANGUAGE 0x80000000U

typedef struct {
    pd_languages *pool;
    pd_work *work;
    pd_str pattern;
    PD_VECTOR(place) places;
    uint32_t n_open_loops, n_visits;
    pd_language only_empty;
    pd_ids stack, members;
} compiler;

static uint32_t add_place(compiler *c, place_kind kind, uint32_t next, uint32_t other) {
    PD_PUSH(c->work, c->places, {.kind = kind, .next = next, .other = other});
    return c->places.n - 1;
}

/* Sets of places */

static void visit(compiler *c, uint32_t index, bool has_ended) { PD_PUSH(c->work, c->stack, index * 2 + has_ended); }

static void add_language(compiler *c, pd_language language, bool has_ended) {
    if (has_ended) language = c->pool->states.at[language].label ? c->only_empty : PD_NO_TEXT;
    if (language != PD_NO_TEXT) PD_PUSH(c->work, c->members, language | IS_LANGUAGE);
}

/* Adds to the members whatever the places on the stack lead to without reading. */
static void close_members(compiler *c, bool at_start) {
    c->n_visits++;
    while (c->stack.n) {
        pd_work_spend(c->work, 3);
        uint32_t item = c->stack.at[--c->stack.n];
        bool has_ended = item % 2;
        place *at = &c->places.at[item / 2];
        if (at->visits[has_ended] == c->n_visits) continue;
        at->visits[has_ended] = c->n_visits;
        if (at->kind == READ && !has_ended) PD_PUSH(c->work, c->members, item / 2);
        if (at->kind == LANGUAGE) add_language(c, at->next, has_ended);
        if (at->kind == FORK) visit(c, at->other, has_ended);
        if (at->kind == FORK || at->kind == (at_start ? ONLY_AT_START : NOT_AT_START)) visit(c, at->next, has_ended);
        if (at->kind == ONLY_AT_END) visit(c, at->next, true);
    }
    pd_ids_sort(c->work, &c->members);
}

static pd_language state_of_members(compiler *c, pd_interner *sets, bool at_start) {
    close_members(c, at_start);
    uint32_t n_members = c->members.n, label = PD_REJECTED;
    c->members.n = 0;
    if (!n_members) return PD_NO_TEXT;
    for (const uint32_t *member = c->members.at; member < c->members.at + n_members; member++) {
        if (!(*member & IS_LANGUAGE)) continue;
        pd_language language = *member & ~IS_LANGUAGE;
        if (language == PD_ANY_TEXT || n_members == 1) return language;
        label |= c->pool->states.at[language].label;
    }
    uint32_t id = pd_intern(c->work, sets, c->members.at, n_members * sizeof *c->members.at);
    if (!sets->entries.at[id].value) sets->entries.at[id].value = pd_language_new(c->pool, label);
    return sets->entries.at[id].value;
}

typedef PD_VECTOR(pd_arc) arc_list;

/* Here an arc's target is a place, or with the bit a language. */
static void gather_arcs(compiler *c, const pd_interned *set, arc_list *arcs) {
    const uint32_t *members = set->key;
    for (uint32_t i = 0; i < set->size / sizeof *members; i++) {
        pd_language language = members[i] & ~IS_LANGUAGE;
        for (uint32_t k = 0; members[i] & IS_LANGUAGE && k < c->pool->states.at[language].n_arcs; k++) {
            pd_arc arc = pd_language_arc(c->pool, language, k);
            PD_PUSH(c->work, *arcs, {arc.low, arc.high, arc.target | IS_LANGUAGE});
        }
        const place *at = members[i] & IS_LANGUAGE ? NULL : &c->places.at[members[i]];
        for (uint32_t k = 0; at && k < at->set->n; k++)
            PD_PUSH(c->work, *arcs, {at->set->at[k].low, at->set->at[k].high, at->next});
    }
}

static int compare_arcs(const void *left, const void *right) {
    uint32_t a = ((const pd_arc *)left)->low, b = ((const pd_arc *)right)->low;
    return (a > b) - (a < b);
}

/* Sweeps upwards through the code points. The arcs that cover `low` are those from `first` to `end`. */
static void add_arcs(compiler *c, pd_interner *sets, pd_language state, const arc_list *arcs) {
    if (!arcs->n) return;
    pd_work_spend(c->work, (size_t)arcs->n * 2 * (size_t)(32 - __builtin_clz(arcs->n)));
    qsort(arcs->at, arcs->n, sizeof *arcs->at, compare_arcs);
    pd_arc *first = arcs->at, *end = first, *last = arcs->at + arcs->n;
    for (uint32_t low = first->low, high; first < last; low = high + 1) {
        while (end < last && end->low == low) end++;
        high = end < last ? end->low - 1 : PD_MAX_CODE;
        pd_work_spend(c->work, 4 + (size_t)(end - first));
        for (const pd_arc *arc = first; arc < end; arc++) {
            high = PD_MIN(high, arc->high);
            if (arc->target & IS_LANGUAGE)
                PD_PUSH(c->work, c->members, arc->target);
            else
                visit(c, arc->target, false);
        }
        pd_language_add_arc(c->pool, state, low, high, state_of_members(c, sets, false));
        for (pd_arc *arc = first; arc < end; arc++)
            if (arc->high == high) *arc = *first++;
    }
}

static pd_language determinize(compiler *c, uint32_t first_place, bool at_start) {
    pd_interner sets = {0};
    arc_list arcs = {0};
    visit(c, first_place, false);
    pd_language start = state_of_members(c, &sets, at_start);
    for (uint32_t id = 0; id < sets.entries.n; id++) {
        arcs.n = 0;
        gather_arcs(c, &sets.entries.at[id], &arcs);
        add_arcs(c, &sets, sets.entries.at[id].value, &arcs);
    }
    pd_interner_free(c->work, &sets);
    pd_work_free(c->work, arcs.at);
    return start;
}

/* The graph. Each function returns the place that matches the node and goes on to `next`. */

static uint32_t build(compiler *c, const pd_regex_node *node, uint32_t next);

static uint32_t build_repeat(compiler *c, const pd_regex_node *node, uint32_t next) {
    uint32_t first = next;
    if (node->max == PD_REGEX_UNBOUNDED) {
        first = add_place(c, FORK, next, next);
        c->n_open_loops++;
        uint32_t body = build(c, node->last_child, first);
        c->n_open_loops--;
        c->places.at[first].other = body;
    } else {
        for (uint32_t i = node->min; i < node->max; i++)
            first = add_place(c, FORK, next, build(c, node->last_child, first));
    }
    for (uint32_t i = 0; i < node->min; i++) first = build(c, node->last_child, first);
    return first;
}

/* Twice, since a ^ within it or after it matches only if nothing has been read. */
static uint32_t build_lookahead(compiler *c, const pd_regex_node *node, uint32_t next) {
    if (c->n_open_loops)
        pd_work_fail(c->work, PD_UNSUPPORTED,
                     "the pattern \"%.*s\" has a lookahead under * or +, which is not supported",
                     PD_QUOTED(c->pattern));
    uint32_t ahead = build(c, node->last_child, add_place(c, LANGUAGE, PD_ANY_TEXT, 0)), cases[2];
    for (int at_start = 0; at_start < 2; at_start++) {
        pd_language rest = determinize(c, next, at_start), seen = determinize(c, ahead, at_start);
        rest = (node->kind == PD_REGEX_AHEAD ? pd_language_and : pd_language_without)(c->pool, rest, seen);
        cases[at_start] = add_place(c, at_start ? ONLY_AT_START : NOT_AT_START, add_place(c, LANGUAGE, rest, 0), 0);
    }
    return add_place(c, FORK, cases[0], cases[1]);
}

static uint32_t build(compiler *c, const pd_regex_node *node, uint32_t next) {
    pd_work_spend(c->work, 8);
    const pd_regex_node *child = node->last_child;
    uint32_t first = next;
    switch (node->kind) {
    case PD_REGEX_SET:
        first = add_place(c, READ, next, 0);
        c->places.at[first].set = &node->set;
        break;
    case PD_REGEX_SEQUENCE:
        for (; child; child = child->previous) first = build(c, child, first);
        break;
    case PD_REGEX_ALTERNATIVES:
        first = build(c, child, next);
        while ((child = child->previous)) first = add_place(c, FORK, first, build(c, child, next));
        break;
    case PD_REGEX_REPEAT: return build_repeat(c, node, next);
    case PD_REGEX_START: return add_place(c, ONLY_AT_START, next, 0);
    case PD_REGEX_END: return add_place(c, ONLY_AT_END, next, 0);
    case PD_REGEX_AHEAD:
    case PD_REGEX_NOT_AHEAD: return build_lookahead(c, node, next);
    }
    return first;
}

/* Whether every match begins at the start, so that no other beginning needs to be followed. */
static bool is_anchored(const pd_regex_node *root) {
    for (const pd_regex_node *sequence = root->last_child; sequence; sequence = sequence->previous) {
        const pd_regex_node *first = sequence->last_child;
        while (first && first->previous) first = first->previous;
        if (!first || first->kind != PD_REGEX_START) return false;
    }
    return true;
}

static bool repeats_a_set(const pd_regex_node *node) {
    return node->kind == PD_REGEX_REPEAT && node->last_child->kind == PD_REGEX_SET;
}

/* For the commonest forms, such as ^[a-z]{1,500}$ and ^(?=.*\d)[A-Z].{7,63}$, where only the last count varies. */
static void lift_max_length(pd_regex_node *root, uint32_t *max_length) {
    pd_regex_node *end = root->last_child->last_child, *last = end ? end->previous : NULL;
    if (root->last_child->previous || !last || !is_anchored(root) || end->kind != PD_REGEX_END) return;
    if (!repeats_a_set(last) || last->max == last->min) return;
    uint64_t length = last->max;
    for (const pd_regex_node *node = last->previous; node->previous; node = node->previous) {
        if (node->kind == PD_REGEX_SET)
            length++;
        else if (repeats_a_set(node) && node->min == node->max)
            length += node->min;
        else if (node->kind != PD_REGEX_AHEAD && node->kind != PD_REGEX_NOT_AHEAD)
            return;
    }
    if (length >= *max_length) return;
    *max_length = (uint32_t)length;
    last->max = PD_REGEX_UNBOUNDED;
}

static pd_language compile(pd_languages *pool, pd_str pattern, bool anywhere, uint32_t *max_length) {
    compiler c = {.pool = pool, .work = pool->work, .pattern = pattern};
    c.only_empty = pd_language_new(pool, PD_ACCEPTED);
    pd_regex_node *root = pd_regex_parse(c.work, pattern);
    if (max_length) lift_max_length(root, max_length);
    uint32_t first = build(&c, root, add_place(&c, LANGUAGE, anywhere ? PD_ANY_TEXT : c.only_empty, 0));
    pd_regex_node any = {.kind = PD_REGEX_SET, .set = {&(pd_code_range){0, PD_MAX_CODE}, 1, 1}};
    pd_regex_node skipped = {.kind = PD_REGEX_REPEAT, .last_child = &any, .max = PD_REGEX_UNBOUNDED};
    if (anywhere && !is_anchored(root)) first = build(&c, &skipped, first);
    pd_language language = determinize(&c, first, true);
    pd_work_free(c.work, c.places.at);
    pd_work_free(c.work, c.stack.at);
    pd_work_free(c.work, c.members.at);
    return language;
}

pd_language pd_regex_whole(pd_languages *pool, pd_str pattern) { return compile(pool, pattern, false, NULL); }

pd_language pd_regex_anywhere(pd_languages *pool, pd_str pattern, uint32_t *max_length) {
    return compile(pool, pattern, true, max_length);
}
