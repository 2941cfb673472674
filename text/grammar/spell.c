/* From code points to bytes. UTF-8 and JSON's \u escapes both write a number as a few digits, so one routine splits a
 * range of numbers into ranges of digits for all of them. No spelling leads to a surrogate or an overlong form. */
#include "text/grammar/nfa.h"

#include "base/math.h"

#include <string.h>

typedef struct {
    uint8_t n_bits; /* 0 for a fixed byte */
    uint8_t zero;   /* the byte, or the hexadecimal digit, that stands for 0 */
    bool is_hex;
} digit;

typedef struct {
    uint32_t low, high, offset; /* the code points that it writes, and what is taken from them first */
    uint8_t n_bits, n_digits;
    digit digits[12];
} form;

/* clang-format off */
#define TAIL {6, 0x80, false}
#define ESCAPE {0, '\\', false}, {0, 'u', false}
#define NIBBLE {4, 0, true}
#define SURROGATE(second_digit) ESCAPE, {0, 0xd, true}, {2, second_digit, true}, NIBBLE, NIBBLE
/* clang-format on */

enum { MANY_ARCS = 200 }; /* as in \p{L}, whose escapes would take far more states than its UTF-8 */
enum { ASCII, N_UTF8_FORMS = 5 };
static const form forms[] = {
    {0, 0x7f, 0, 7, 1, {{7, 0, false}}},
    {0x80, 0x7ff, 0, 11, 2, {{5, 0xc0, false}, TAIL}},
    {0x800, 0xd7ff, 0, 16, 3, {{4, 0xe0, false}, TAIL, TAIL}},
    {0xe000, 0xffff, 0, 16, 3, {{4, 0xe0, false}, TAIL, TAIL}},
    {0x10000, PD_MAX_CODE, 0, 21, 4, {{3, 0xf0, false}, TAIL, TAIL, TAIL}},
    {0, 0xd7ff, 0, 16, 6, {ESCAPE, NIBBLE, NIBBLE, NIBBLE, NIBBLE}},
    {0xe000, 0xffff, 0, 16, 6, {ESCAPE, NIBBLE, NIBBLE, NIBBLE, NIBBLE}},
    {0x10000, PD_MAX_CODE, 0x10000, 20, 12, {SURROGATE(8), SURROGATE(0xc)}},
};

/* What is left to write of a character: any number from `low` to `high`, in the form's digits from `place` on. */
typedef struct {
    uint32_t form, place, n_bits, low, high, target;
} remainder;

static uint32_t state_within(pd_nfa *nfa, uint32_t target) {
    uint32_t state = pd_nfa_new_state(nfa, target);
    nfa->states.at[state].limit = nfa->states.at[target].limit;
    nfa->states.at[state].is_text = true;
    return state;
}

static void add_range(pd_nfa *nfa, uint32_t from, uint32_t low, uint32_t high, pd_move_kind kind, uint32_t target) {
    if (low <= high) pd_nfa_add_edge(nfa, from, (pd_edge){(uint8_t)low, (uint8_t)high, kind, target, 0, 0});
}

static void add_digits(pd_nfa *nfa, uint32_t from, digit d, uint32_t low, uint32_t high, pd_move_kind kind,
                       uint32_t target) {
    low += d.zero;
    high += d.zero;
    if (!d.is_hex) {
        add_range(nfa, from, low, high, kind, target);
        return;
    }
    add_range(nfa, from, '0' + low, '0' + PD_MIN(high, 9), kind, target);
    add_range(nfa, from, 'A' + PD_MAX(low, 10) - 10, 'A' + high - 10, kind, target);
    add_range(nfa, from, 'a' + PD_MAX(low, 10) - 10, 'a' + high - 10, kind, target);
}

static void add_remainder(pd_nfa *nfa, uint32_t from, remainder left, pd_move_kind kind);

static uint32_t state_of_remainder(pd_nfa *nfa, remainder left) {
    if (left.place == forms[left.form].n_digits) return left.target;
    uint32_t id = pd_intern(nfa->work, &nfa->spellings, &left, sizeof left);
    if (nfa->spellings.entries.at[id].value) return nfa->spellings.entries.at[id].value;
    uint32_t state = nfa->spellings.entries.at[id].value = state_within(nfa, left.target);
    add_remainder(nfa, state, left, PD_MOVE_PLAIN);
    return state;
}

/* The first digit and the last may allow only some of what follows. Those between them allow all. */
static void add_remainder(pd_nfa *nfa, uint32_t from, remainder left, pd_move_kind kind) {
    digit d = forms[left.form].digits[left.place];
    uint32_t shift = left.n_bits - d.n_bits, all = (1U << shift) - 1;
    for (uint32_t low = left.low, high; low <= left.high; low = high + 1) {
        bool is_whole = !(low & all) && (low | all) <= left.high;
        high = is_whole ? ((left.high + 1) & ~all) - 1 : PD_MIN(low | all, left.high);
        remainder rest = {left.form, left.place + 1, shift, low & all, high & all, left.target};
        add_digits(nfa, from, d, low >> shift, high >> shift, kind, state_of_remainder(nfa, rest));
    }
}

static void add_in_forms(pd_nfa *nfa, uint32_t from, uint32_t first_form, uint32_t end_form, pd_arc arc,
                         pd_move_kind kind) {
    for (uint32_t i = first_form; i < end_form; i++) {
        uint32_t low = PD_MAX(arc.low, forms[i].low), high = PD_MIN(arc.high, forms[i].high);
        if (low > high) continue;
        remainder whole = {i, 0, forms[i].n_bits, low - forms[i].offset, high - forms[i].offset, arc.target};
        add_remainder(nfa, from, whole, kind);
    }
}

/* Any character that has to be escaped may be, in either way, and so may those of a range that goes beyond ASCII,
 * unless it is one of very many. */
static void add_escaped(pd_nfa *nfa, uint32_t from, pd_arc arc, pd_move_kind kind, bool is_one_of_many) {
    static const char meanings[] = "\b\t\n\f\r\"/\\", letters[] = "btnfr\"/\\";
    static const uint32_t unescaped[][2] = {{' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, 0x7f}};
    for (size_t i = 0; i < PD_COUNT(unescaped); i++)
        add_range(nfa, from, PD_MAX(arc.low, unescaped[i][0]), PD_MIN(arc.high, unescaped[i][1]), kind, arc.target);
    add_in_forms(nfa, from, ASCII + 1, N_UTF8_FORMS, arc, kind);

    uint32_t backslash = PD_NO_STATE;
    for (size_t i = 0; meanings[i]; i++) {
        if ((uint32_t)meanings[i] < arc.low || (uint32_t)meanings[i] > arc.high) continue;
        if (!backslash) pd_nfa_add_bytes(nfa, from, "\\", kind, backslash = state_within(nfa, arc.target));
        pd_nfa_add_bytes(nfa, backslash, (char[]){letters[i], 0}, PD_MOVE_PLAIN, arc.target);
    }
    if (arc.high < 0x7f || is_one_of_many) arc.high = PD_MIN(arc.high, ' ' - 1);
    add_in_forms(nfa, from, N_UTF8_FORMS, PD_COUNT(forms), arc, kind);
}

typedef struct {
    pd_nfa *nfa;
    bool is_escaped;
    pd_move_kind kind; /* of a character's first byte */
    uint32_t next;
    uint32_t visit; /* states of the language that carry it have been given one of ours, in their note */
    pd_ids pending;
} speller;

static uint32_t state_of(speller *s, pd_language language) {
    pd_language_state *state = &s->nfa->languages.states.at[language];
    if (state->visit == s->visit) return state->note;
    state->visit = s->visit;
    PD_PUSH(s->nfa->work, s->pending, language);
    return state->note = state_within(s->nfa, s->next);
}

static uint32_t spell(speller *s, pd_language start) {
    pd_nfa *nfa = s->nfa;
    uint32_t first = state_of(s, start);
    while (s->pending.n) {
        pd_language language = s->pending.at[--s->pending.n];
        pd_language_state state = nfa->languages.states.at[language];
        if (nfa->states.at[state.note].limit < 0) continue;
        if (state.label) pd_nfa_add_free(nfa, state.note, state.label == PD_ACCEPTED ? s->next : state.label);
        for (uint32_t i = 0; i < state.n_arcs; i++) {
            pd_work_spend(nfa->work, 12);
            pd_arc arc = pd_language_arc(&nfa->languages, language, i);
            arc.target = state_of(s, arc.target);
            if (s->is_escaped)
                add_escaped(nfa, state.note, arc, s->kind, state.n_arcs > MANY_ARCS);
            else
                add_in_forms(nfa, state.note, ASCII, N_UTF8_FORMS, arc, s->kind);
        }
    }
    pd_work_free(nfa->work, s->pending.at);
    return first;
}

uint32_t pd_spell_utf8(pd_nfa *nfa, pd_language language, uint32_t next) {
    return spell(&(speller){.nfa = nfa, .next = next, .visit = ++nfa->languages.n_visits}, language);
}

uint32_t pd_spell_escaped(pd_nfa *nfa, pd_language language, uint32_t next) {
    /* Named after `next`, so that an object's sets of keys, which share most of their states, share ours too. */
    uint32_t visit = UINT32_MAX - next;
    return spell(&(speller){.nfa = nfa, .is_escaped = true, .next = next, .visit = visit}, language);
}

/* The minimum is part of the language, and the maximum is left to the frame's count. */
uint32_t pd_spell_counted(pd_nfa *nfa, pd_language language, uint32_t min, uint32_t max, uint32_t next) {
    pd_languages *pool = &nfa->languages;
    language = min > max ? PD_NO_TEXT : pd_language_and(pool, language, pd_language_at_least(pool, min, PD_ACCEPTED));
    pd_distances all = max < PD_NO_LIMIT ? pd_language_measure(pool, language) : (pd_distances){0};
    speller s = {.nfa = nfa, .is_escaped = true, .kind = PD_MOVE_COUNTED, .next = next, .visit = ++pool->n_visits};
    nfa->states.at[next].limit = (int32_t)max;
    nfa->states.at[next].is_text = true;
    for (uint32_t i = 0; i < all.n; i++) {
        pd_distance d = all.at[i];
        uint32_t state = state_of(&s, d.state);
        /* A state with one count can be completed always or never. Alike limits let such states share masks. */
        uint32_t needed = d.has_one_length ? 0 : d.to_end;
        nfa->states.at[state].limit = (uint64_t)d.from_start + d.to_end > max ? -1 : (int32_t)(max - needed);
    }
    pd_work_free(nfa->work, all.at);
    return spell(&s, language);
}
