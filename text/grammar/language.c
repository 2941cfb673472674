#include "text/grammar/language.h"

#include "base/math.h"
#include "base/utf8.h"

void pd_languages_init(pd_languages *pool, pd_work *work) {
    *pool = (pd_languages){.work = work};
    pd_language_new(pool, PD_REJECTED);
    pd_language_add_arc(pool, pd_language_new(pool, PD_ACCEPTED), 0, PD_MAX_CODE, PD_ANY_TEXT);
}

pd_language pd_language_new(pd_languages *pool, uint32_t label) {
    PD_PUSH(pool->work, pool->states, {.label = label});
    return pool->states.n - 1;
}

void pd_language_add_arc(pd_languages *pool, pd_language from, uint32_t low, uint32_t high, pd_language target) {
    pd_language_state *state = &pool->states.at[from];
    if (target == PD_NO_TEXT || low > high) return;
    if (!state->n_arcs) state->first_arc = pool->arcs.n;
    PD_ASSERT(state->first_arc + state->n_arcs == pool->arcs.n);
    pd_arc last = state->n_arcs ? pd_language_arc(pool, from, state->n_arcs - 1) : (pd_arc){0};
    if (last.target == target && last.high + 1 == low) {
        pool->arcs.at[pool->arcs.n - 1].high = high;
        return;
    }
    PD_PUSH(pool->work, pool->arcs, {low, high, target});
    state->n_arcs++;
}

pd_language pd_language_after(pd_languages *pool, pd_str prefix, pd_language rest) {
    pd_work_spend(pool->work, prefix.size * 4);
    for (size_t end = prefix.size, start; end && rest != PD_NO_TEXT; end = start) {
        start = end - 1;
        while (start && pd_utf8_is_continuation(prefix.data[start])) start--;
        int32_t code;
        pd_utf8_decode(prefix.data + start, end - start, &code);
        PD_ASSERT(code >= 0);
        pd_language state = pd_language_new(pool, PD_REJECTED);
        pd_language_add_arc(pool, state, (uint32_t)code, (uint32_t)code, rest);
        rest = state;
    }
    return rest;
}

pd_language pd_language_word(pd_languages *pool, pd_str word, uint32_t label) {
    return pd_language_after(pool, word, pd_language_new(pool, label));
}

pd_language pd_language_at_least(pd_languages *pool, uint32_t length, uint32_t label) {
    pd_work_spend(pool->work, (size_t)length * 4);
    pd_language rest = label == PD_ACCEPTED ? PD_ANY_TEXT : pd_language_new(pool, label);
    if (rest != PD_ANY_TEXT) pd_language_add_arc(pool, rest, 0, PD_MAX_CODE, rest);
    while (length--) {
        pd_language state = pd_language_new(pool, PD_REJECTED);
        pd_language_add_arc(pool, state, 0, PD_MAX_CODE, rest);
        rest = state;
    }
    return rest;
}

/* Two automata in step */

typedef enum { AND, OR, WITHOUT } operation;

typedef struct {
    pd_languages *pool;
    operation operation;
    pd_interner pairs; /* to the state of each */
} product;

static pd_language state_of_pair(product *p, pd_language a, pd_language b) {
    if (a == PD_NO_TEXT) return p->operation == OR ? b : PD_NO_TEXT;
    if (b == PD_NO_TEXT) return p->operation == AND ? PD_NO_TEXT : a;
    if (b == PD_ANY_TEXT && p->operation != OR) return p->operation == AND ? a : PD_NO_TEXT;
    pd_language pair[] = {a, b};
    uint32_t id = pd_intern(p->pool->work, &p->pairs, pair, sizeof pair);
    if (p->pairs.entries.at[id].value) return p->pairs.entries.at[id].value;
    uint32_t label = p->pool->states.at[a].label, other = p->pool->states.at[b].label;
    if (p->operation == OR)
        label = label ? label : other;
    else if ((other != PD_REJECTED) != (p->operation == AND))
        label = PD_REJECTED;
    return p->pairs.entries.at[id].value = pd_language_new(p->pool, label);
}

/* Where `code` leads, which only grows between calls. Lowers `*high` to where that stops being so. */
static pd_language follow(const pd_languages *pool, pd_language state, uint32_t *index, uint32_t code, uint32_t *high) {
    for (; *index < pool->states.at[state].n_arcs; ++*index) {
        pd_arc arc = pd_language_arc(pool, state, *index);
        if (arc.high < code) continue;
        *high = PD_MIN(*high, arc.low <= code ? arc.high : arc.low - 1);
        return arc.low <= code ? arc.target : PD_NO_TEXT;
    }
    return PD_NO_TEXT;
}

static pd_language combine(pd_languages *pool, operation how, pd_language a, pd_language b) {
    product p = {.pool = pool, .operation = how};
    pd_language start = state_of_pair(&p, a, b);
    for (uint32_t id = 0; id < p.pairs.entries.n; id++) {
        const pd_language *pair = p.pairs.entries.at[id].key;
        pd_language state = p.pairs.entries.at[id].value;
        for (uint32_t low = 0, high, in_a = 0, in_b = 0; low <= PD_MAX_CODE; low = high + 1) {
            pd_work_spend(pool->work, 4);
            high = PD_MAX_CODE;
            a = follow(pool, pair[0], &in_a, low, &high);
            b = follow(pool, pair[1], &in_b, low, &high);
            pd_language_add_arc(pool, state, low, high, state_of_pair(&p, a, b));
        }
    }
    pd_interner_free(pool->work, &p.pairs);
    return start;
}

pd_language pd_language_and(pd_languages *pool, pd_language a, pd_language b) { return combine(pool, AND, a, b); }
pd_language pd_language_or(pd_languages *pool, pd_language a, pd_language b) { return combine(pool, OR, a, b); }

pd_language pd_language_without(pd_languages *pool, pd_language a, pd_language b) {
    return combine(pool, WITHOUT, a, b);
}

pd_language pd_language_any_of(pd_languages *pool, pd_ids *languages) {
    pd_language *at = languages->at;
    for (uint32_t stride = 1; stride < languages->n; stride *= 2)
        for (uint32_t i = 0; i + stride < languages->n; i += 2 * stride)
            at[i] = pd_language_or(pool, at[i], at[i + stride]);
    pd_language all = languages->n ? at[0] : PD_NO_TEXT;
    pd_work_free(pool->work, at);
    *languages = (pd_ids){0};
    return all;
}

bool pd_language_has(const pd_languages *pool, pd_language language, pd_str text) {
    for (size_t at = 0; at < text.size;) {
        int32_t code;
        uint32_t index = 0, high = 0;
        at += pd_utf8_decode(text.data + at, text.size - at, &code);
        language = follow(pool, language, &index, (uint32_t)code, &high);
        pd_work_spend(pool->work, 4 + index);
    }
    return pool->states.at[language].label != PD_REJECTED;
}

/* Distances */

typedef struct {
    uint32_t source, next;
} way_in;

typedef struct {
    pd_distances states;
    pd_ids first_way; /* by state, into `ways`; 0 ends a list */
    PD_VECTOR(way_in) ways;
} survey;

static uint32_t reach(pd_languages *pool, survey *s, pd_language language, uint32_t from_start) {
    pd_language_state *state = &pool->states.at[language];
    if (state->visit == pool->n_visits) return state->note;
    state->visit = pool->n_visits;
    PD_PUSH(pool->work, s->states, {language, from_start, state->label ? 0 : UINT32_MAX, false});
    PD_PUSH(pool->work, s->first_way, 0);
    return state->note = s->states.n - 1;
}

/* States lie in the order of their distance, so those that are nearer have been marked. */
static void mark_single_lengths(survey *s) {
    for (uint32_t i = 0; i < s->states.n; i++) {
        pd_distance *to = &s->states.at[i];
        to->has_one_length = true;
        for (uint32_t way = s->first_way.at[i]; way; way = s->ways.at[way].next) {
            const pd_distance *from = &s->states.at[s->ways.at[way].source];
            to->has_one_length &= from->has_one_length && from->from_start + 1 == to->from_start;
        }
    }
}

pd_distances pd_language_measure(pd_languages *pool, pd_language language) {
    pd_work *work = pool->work;
    survey s = {0};
    pd_ids queue = {0};
    pool->n_visits++;
    PD_PUSH(work, s.ways, {0});
    reach(pool, &s, language, 0);
    for (uint32_t i = 0; i < s.states.n; i++) {
        pd_distance from = s.states.at[i];
        if (from.to_end == 0) PD_PUSH(work, queue, i);
        for (uint32_t k = 0; k < pool->states.at[from.state].n_arcs; k++) {
            pd_work_spend(work, 4);
            uint32_t to = reach(pool, &s, pd_language_arc(pool, from.state, k).target, from.from_start + 1);
            PD_PUSH(work, s.ways, {i, s.first_way.at[to]});
            s.first_way.at[to] = s.ways.n - 1;
        }
    }
    for (uint32_t i = 0; i < queue.n; i++)
        for (uint32_t way = s.first_way.at[queue.at[i]]; way; way = s.ways.at[way].next) {
            uint32_t source = s.ways.at[way].source;
            if (s.states.at[source].to_end != UINT32_MAX) continue;
            s.states.at[source].to_end = s.states.at[queue.at[i]].to_end + 1;
            PD_PUSH(work, queue, source);
        }
    mark_single_lengths(&s);
    pd_work_free(work, queue.at);
    pd_work_free(work, s.ways.at);
    pd_work_free(work, s.first_way.at);
    return s.states;
}
