/* The rules of strings, numbers, booleans and null. All cases that ask the same of a value share one. */
#include "text/grammar/schema.h"

#include "base/json_writer.h"
#include "base/math.h"
#include "text/grammar/formats.h"
#include "text/grammar/numbers.h"
#include "text/grammar/regex.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

typedef enum { WORD_RULE, STRING_RULE, NUMBER_RULE } rule_kind;

/* The rule's entry, which is PD_NO_STATE until the caller sets it. Valid until the next call. */
static uint32_t *find_rule(pd_schemas *schemas, rule_kind kind, uint32_t a, uint32_t b, uint32_t c) {
    uint32_t key[] = {kind, a, b, c}, id = pd_intern(schemas->nfa->work, &schemas->rules, key, sizeof key);
    return &schemas->rules.entries.at[id].value;
}

/* Languages that cost something to make are kept under a description of them, which begins with their kind. */
static pd_known_language *find_language(pd_schemas *schemas, char kind, pd_str description) {
    pd_work *work = schemas->nfa->work;
    char *key = pd_work_alloc(work, description.size + 1, 1);
    *key = kind;
    memcpy(key + 1, description.data, description.size);
    uint32_t id = pd_intern(work, &schemas->descriptions, key, description.size + 1);
    pd_work_free(work, key);
    if (id == schemas->languages.n) PD_PUSH(work, schemas->languages, {.max_length = PD_NO_LIMIT});
    return &schemas->languages.at[id];
}

static uint32_t new_exit(pd_nfa *nfa, const char *bytes, pd_move_kind kind) {
    uint32_t exit = pd_nfa_new_rule(nfa);
    pd_nfa_add_bytes(nfa, exit, bytes, kind, exit);
    return exit;
}

static void add_word(pd_schemas *schemas, uint32_t value, const json_t *word) {
    static const char *const words[][3] = {{"n", "ul", "l"}, {"t", "ru", "e"}, {"f", "als", "e"}};
    uint32_t which = json_is_null(word) ? 0 : json_is_true(word) ? 1 : 2;
    uint32_t *entry = find_rule(schemas, WORD_RULE, which, 0, 0);
    if (!*entry)
        *entry = pd_nfa_text(schemas->nfa, words[which][1], new_exit(schemas->nfa, words[which][2], PD_MOVE_RETURN));
    pd_nfa_add_bytes(schemas->nfa, value, words[which][0], PD_MOVE_CALL, *entry);
}

/* Strings */

typedef struct {
    pd_language language;
    uint32_t min, max; /* characters */
} strings;

static void match(pd_schemas *schemas, strings *s, pd_str pattern, bool as_whole) {
    pd_languages *pool = &schemas->nfa->languages;
    pd_known_language *known = find_language(schemas, as_whole ? 'w' : 'a', pattern);
    if (!known->is_made)
        known->language =
            as_whole ? pd_regex_whole(pool, pattern) : pd_regex_anywhere(pool, pattern, &known->max_length);
    known->is_made = true;
    s->language = pd_language_and(pool, known->language, s->language);
    s->max = PD_MIN(s->max, known->max_length);
}

static bool has_pattern_that_begins(pd_work *work, pd_term term, const char *beginning) {
    size_t size = strlen(beginning);
    pd_work_spend(work, 10 * (size_t)term.n);
    for (uint32_t i = 0; i < term.n; i++) {
        const json_t *pattern = json_object_get(term.at[i], "pattern");
        if (pattern && strncmp(json_string_value(pattern), beginning, size) == 0) return true;
    }
    return false;
}

/* Zod names formats of its own and spells them out as patterns, which it moves into an allOf if there are several. */
static void heed_format(pd_schemas *schemas, strings *s, pd_term term, const json_t *schema, const char *keyword) {
    pd_work *work = schemas->nfa->work;
    const json_t *value = json_object_get(schema, keyword);
    if (!value) return;
    pd_str name = pd_json_text(value);
    const pd_format *format = pd_format_find(name);
    if (!format && (pd_format_is_lacking(name) || !has_pattern_that_begins(work, term, "")))
        pd_work_fail(work, PD_UNSUPPORTED, "the \"%s\" \"%.*s\" is not supported", keyword, PD_QUOTED(name));
    if (!format || !format->pattern || (format->zods && has_pattern_that_begins(work, term, format->zods))) return;
    match(schemas, s, pd_str_of(format->pattern), true);
    if (format->max_length) s->max = PD_MIN(s->max, format->max_length);
}

static strings case_strings(pd_schemas *schemas, pd_term term, const pd_json_list *listed) {
    pd_languages *pool = &schemas->nfa->languages;
    pd_ids words = {0};
    for (uint32_t i = 0; listed && i < listed->n; i++)
        if (json_is_string(listed->at[i]))
            PD_PUSH(pool->work, words, pd_language_word(pool, pd_json_text(listed->at[i]), PD_ACCEPTED));
    if (!(pd_case_types(term) & PD_TYPE_STRING) || (listed && !words.n)) return (strings){.language = PD_NO_TEXT};
    strings s = {listed ? pd_language_any_of(pool, &words) : PD_ANY_TEXT, pd_case_min(term, "minLength"),
                 pd_case_max(term, "maxLength")};
    for (uint32_t i = 0; i < term.n; i++) {
        const json_t *pattern = json_object_get(term.at[i], "pattern");
        pool->work->place = term.at[i];
        if (pattern) match(schemas, &s, pd_json_text(pattern), false);
        heed_format(schemas, &s, term, term.at[i], "format");
        heed_format(schemas, &s, term, term.at[i], "contentEncoding");
    }
    return s;
}

static void add_strings(pd_schemas *schemas, uint32_t value, strings s) {
    pd_nfa *nfa = schemas->nfa;
    if (s.language == PD_NO_TEXT) return;
    uint32_t *entry = find_rule(schemas, STRING_RULE, s.language, s.min, s.max);
    if (!*entry) *entry = pd_spell_counted(nfa, s.language, s.min, s.max, new_exit(nfa, "\"", PD_MOVE_RETURN));
    pd_nfa_add_bytes(nfa, value, "\"", PD_MOVE_CALL, *entry);
}

/* A key shares its object's frame, so its length is part of its language. */
pd_language pd_term_strings(pd_schemas *schemas, pd_term term) {
    pd_languages *pool = &schemas->nfa->languages;
    pd_terms cases = pd_term_expand(schemas, term);
    pd_ids languages = {0};
    for (uint32_t i = 0; i < cases.n; i++) {
        pd_json_list values = {0};
        bool is_listed = pd_case_values(pool->work, cases.at[i], &values);
        strings s = case_strings(schemas, cases.at[i], is_listed ? &values : NULL);
        s.language = pd_language_and(pool, s.language, pd_language_at_least(pool, s.min, PD_ACCEPTED));
        if (s.max < PD_NO_LIMIT)
            s.language = pd_language_without(pool, s.language, pd_language_at_least(pool, s.max + 1, PD_ACCEPTED));
        PD_PUSH(pool->work, languages, s.language);
    }
    pd_work_free(pool->work, cases.at);
    return pd_language_any_of(pool, &languages);
}

/* Numbers */

static long double exact_value(const json_t *number) {
    return json_is_integer(number) ? (long double)json_integer_value(number) : json_real_value(number);
}

/* Upper bounds come here negated. A real beyond 2^53 may have been rounded outwards, so its own value is left out. */
static void tighten(pd_bound *low, const json_t *number, int sign, bool is_exclusive) {
    if (!json_is_number(number)) return;
    pd_bound bound = {sign * exact_value(number), is_exclusive};
    if (fabs(json_real_value(number)) > 0x1p53) bound.value = nextafter((double)bound.value, INFINITY);
    if (bound.value > low->value || (bound.value == low->value && is_exclusive)) *low = bound;
}

static pd_bound case_bound(pd_term term, const char *keyword, const char *exclusive_keyword, int sign) {
    pd_bound bound = {-INFINITY, false};
    for (uint32_t i = 0; i < term.n; i++) {
        const json_t *exclusive = json_object_get(term.at[i], exclusive_keyword); /* in draft 4, a flag */
        tighten(&bound, json_object_get(term.at[i], keyword), sign, json_is_true(exclusive));
        tighten(&bound, exclusive, sign, true);
    }
    return (pd_bound){sign * bound.value, bound.is_exclusive};
}

static void heed_integer_format(pd_number_range *range, const json_t *format) {
    bool is_signed;
    int n_bits = format ? pd_format_integer_bits(pd_json_text(format), &is_signed) : 0;
    if (!n_bits) return;
    long double end = ldexpl(1, n_bits - is_signed), least = is_signed ? -end : 0;
    if (range->low.value < least) range->low = (pd_bound){least, false};
    if (range->high.value >= end) range->high = (pd_bound){end, true};
    range->has_fractions = false;
}

static uint32_t common_divisor(uint32_t a, uint32_t b) { return b ? common_divisor(b, a % b) : a; }

static void heed_multiple(pd_work *work, pd_number_range *range, const json_t *number) {
    if (!number) return;
    double value = json_number_value(number);
    uint32_t divisor = value == floor(value) && value <= PD_MAX_DIVISOR ? (uint32_t)value : 0;
    if (divisor && range->divisor) divisor *= range->divisor / common_divisor(range->divisor, divisor);
    if (!divisor || divisor > PD_MAX_DIVISOR)
        pd_work_fail(work, PD_UNSUPPORTED, "\"multipleOf\" is not supported, except as an integer up to %d",
                     PD_MAX_DIVISOR);
    range->divisor = divisor;
    range->has_fractions = false;
}

static pd_number_range case_range(pd_work *work, pd_term term) {
    pd_number_range range = {case_bound(term, "minimum", "exclusiveMinimum", 1),
                             case_bound(term, "maximum", "exclusiveMaximum", -1),
                             pd_case_types(term) & PD_TYPE_FRACTION, 0};
    for (uint32_t i = 0; i < term.n; i++) {
        work->place = term.at[i];
        heed_integer_format(&range, json_object_get(term.at[i], "format"));
        heed_multiple(work, &range, json_object_get(term.at[i], "multipleOf"));
    }
    return range;
}

static pd_language case_numbers(pd_schemas *schemas, pd_term term) {
    pd_number_range range = case_range(schemas->nfa->work, term);
    char description[128];
    pd_work_spend(schemas->nfa->work, 200);
    snprintf(description, sizeof description, "%La %d %La %d %d %u", range.low.value, range.low.is_exclusive,
             range.high.value, range.high.is_exclusive, range.has_fractions, range.divisor);
    pd_known_language *known = find_language(schemas, 'n', pd_str_of(description));
    if (!known->is_made) known->language = pd_number_range_language(&schemas->nfa->languages, &range);
    known->is_made = true;
    return known->language;
}

static pd_language number_word(pd_languages *pool, const json_t *number) {
    char text[32];
    pd_buf spelt = {0};
    pd_work_spend(pool->work, json_is_real(number) ? 1000 : 50);
    if (fabs(json_real_value(number)) >= 0x1p63) /* it may be an integer that was rounded when it was read */
        pd_work_fail(pool->work, PD_UNSUPPORTED, "a number beyond 64 bits is not supported in \"enum\" or \"const\"");
    if (json_is_integer(number))
        pd_buf_printf(&spelt, "%" PRId64, (int64_t)json_integer_value(number));
    else
        pd_buf_put_double(&spelt, json_real_value(number));
    bool failed = spelt.failed;
    snprintf(text, sizeof text, "%s", pd_buf_str(&spelt).data);
    pd_buf_free(&spelt); /* before anything can jump away */
    if (failed) pd_work_fail_no_memory(pool->work);
    return pd_language_word(pool, pd_str_of(text), PD_ACCEPTED);
}

static pd_language listed_numbers(pd_schemas *schemas, pd_term term, pd_json_list values) {
    pd_languages *pool = &schemas->nfa->languages;
    pd_number_range range = case_range(pool->work, term);
    pd_ids words = {0};
    pd_work_spend(pool->work, 50 * (size_t)values.n);
    for (uint32_t i = 0; i < values.n; i++)
        if (json_is_number(values.at[i]) && pd_number_range_has(&range, exact_value(values.at[i])))
            PD_PUSH(pool->work, words, number_word(pool, values.at[i]));
    return pd_language_any_of(pool, &words);
}

/* No bracket opens a number, so its first byte makes the call. */
static void add_numbers(pd_schemas *schemas, uint32_t value, pd_language language) {
    pd_nfa *nfa = schemas->nfa;
    if (language == PD_NO_TEXT) return;
    uint32_t *first = find_rule(schemas, NUMBER_RULE, language, 0, 0);
    if (!*first) {
        uint32_t exit = new_exit(nfa, ",]} \t\n\r\xff", PD_MOVE_RETURN_BEFORE);
        *first = pd_spell_utf8(nfa, language, exit);
        for (uint32_t state = exit; state < nfa->states.n; state++) nfa->states.at[state].is_text = false;
    }
    for (uint32_t i = nfa->states.at[*first].first_edge; i; i = nfa->edges.at[i].next) {
        pd_edge edge = nfa->edges.at[i];
        edge.kind = PD_MOVE_CALL;
        pd_nfa_add_edge(nfa, value, edge);
    }
}

void pd_case_add_scalars(pd_schemas *schemas, uint32_t value, pd_term term, const pd_json_list *listed) {
    add_strings(schemas, value, case_strings(schemas, term, listed));
    if (listed) {
        add_numbers(schemas, value, listed_numbers(schemas, term, *listed));
        for (uint32_t i = 0; i < listed->n; i++)
            if (pd_type_of(listed->at[i]) & (PD_TYPE_NULL | PD_TYPE_BOOLEAN)) add_word(schemas, value, listed->at[i]);
        return;
    }
    unsigned types = pd_case_types(term);
    if (types & PD_TYPE_NULL) add_word(schemas, value, json_null());
    if (types & PD_TYPE_BOOLEAN) add_word(schemas, value, json_true());
    if (types & PD_TYPE_BOOLEAN) add_word(schemas, value, json_false());
    if (types & PD_TYPE_INTEGER) add_numbers(schemas, value, case_numbers(schemas, term));
}
