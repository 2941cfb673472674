/* From a term to the calls that read a value of it. Rules for strings and numbers are made at once, and shared by all
 * cases that ask the same of them. Those for containers wait in a list, so that recursion needs no stack. */
#include "text/grammar/schema.h"

#include "base/json_writer.h"
#include "base/math.h"
#include "text/grammar/formats.h"
#include "text/grammar/numbers.h"
#include "text/grammar/regex.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

typedef enum { WORD_RULE, STRING_RULE, NUMBER_RULE, CONTAINER_RULE } rule_kind;

/* The rule's entry, which is PD_NO_STATE until the caller sets it. Valid until the next call. */
static uint32_t *find_rule(pd_schemas *schemas, rule_kind kind, uint32_t a, uint32_t b, uint32_t c) {
    uint32_t key[] = {kind, a, b, c}, id = pd_intern(schemas->nfa->work, &schemas->rules, key, sizeof key);
    return &schemas->rules.entries.at[id].value;
}

/* Languages that cost something to make are kept under a description of them, which begins with their kind. */
static uint32_t *find_language(pd_schemas *schemas, char kind, pd_str description) {
    pd_work *work = schemas->nfa->work;
    char *key = pd_work_alloc(work, description.size + 1, 1);
    *key = kind;
    for (size_t i = 0; i < description.size; i++) key[i + 1] = description.data[i];
    uint32_t id = pd_intern(work, &schemas->patterns, key, description.size + 1);
    pd_work_free(work, key);
    return &schemas->patterns.entries.at[id].value;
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

static pd_language matching(pd_schemas *schemas, pd_language language, pd_str pattern, bool as_whole) {
    pd_languages *pool = &schemas->nfa->languages;
    uint32_t *known = find_language(schemas, as_whole ? 'w' : 'a', pattern);
    if (!*known) *known = 1 + (as_whole ? pd_regex_whole : pd_regex_anywhere)(pool, pattern);
    return pd_language_and(pool, *known - 1, language);
}

/* All but the lengths. Zod spells out its own formats as patterns. */
static pd_language case_strings(pd_schemas *schemas, pd_term term) {
    pd_work *work = schemas->nfa->work;
    pd_language language = PD_ANY_TEXT;
    for (uint32_t i = 0; i < term.n; i++) {
        const json_t *pattern = json_object_get(term.at[i], "pattern"), *format = json_object_get(term.at[i], "format");
        const char *spelt_out = NULL;
        work->place = term.at[i];
        if (format && !pd_format_find(pd_json_text(format), &spelt_out) && !pattern)
            pd_work_fail(work, PD_UNSUPPORTED, "the \"format\" \"%.*s\" is not supported",
                         PD_QUOTED(pd_json_text(format)));
        if (spelt_out) language = matching(schemas, language, pd_str_of(spelt_out), true);
        if (pattern) language = matching(schemas, language, pd_json_text(pattern), false);
    }
    return language;
}

static pd_language listed_strings(pd_schemas *schemas, pd_term term, pd_json_list values) {
    pd_languages *pool = &schemas->nfa->languages;
    pd_ids words = {0};
    for (uint32_t i = 0; i < values.n; i++)
        if (json_is_string(values.at[i]))
            PD_PUSH(pool->work, words, pd_language_word(pool, pd_json_text(values.at[i]), PD_ACCEPTED));
    return words.n ? pd_language_and(pool, pd_language_any_of(pool, &words), case_strings(schemas, term)) : PD_NO_TEXT;
}

static void add_strings(pd_schemas *schemas, uint32_t value, pd_term term, pd_language language) {
    pd_nfa *nfa = schemas->nfa;
    uint32_t min = pd_case_min(term, "minLength"), max = pd_case_max(term, "maxLength");
    if (language == PD_NO_TEXT) return;
    uint32_t *entry = find_rule(schemas, STRING_RULE, language, min, max);
    if (!*entry) *entry = pd_spell_counted(nfa, language, min, max, new_exit(nfa, "\"", PD_MOVE_RETURN));
    pd_nfa_add_bytes(nfa, value, "\"", PD_MOVE_CALL, *entry);
}

pd_language pd_term_strings(pd_schemas *schemas, pd_term term) {
    pd_languages *pool = &schemas->nfa->languages;
    pd_terms cases = pd_term_expand(schemas, term);
    pd_ids languages = {0};
    for (uint32_t i = 0; i < cases.n; i++) {
        pd_term one = cases.at[i];
        pd_json_list values = {0};
        if (!(pd_case_types(one) & PD_TYPE_STRING)) continue;
        pd_language language = pd_case_values(pool->work, one, &values) ? listed_strings(schemas, one, values)
                                                                        : case_strings(schemas, one);
        uint32_t min = pd_case_min(one, "minLength"), max = pd_case_max(one, "maxLength");
        language = pd_language_and(pool, language, pd_language_at_least(pool, min, PD_ACCEPTED));
        if (max < PD_NO_LIMIT)
            language = pd_language_without(pool, language, pd_language_at_least(pool, max + 1, PD_ACCEPTED));
        PD_PUSH(pool->work, languages, language);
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

static pd_number_range case_range(pd_work *work, pd_term term) {
    pd_number_range range = {case_bound(term, "minimum", "exclusiveMinimum", 1),
                             case_bound(term, "maximum", "exclusiveMaximum", -1),
                             pd_case_types(term) & PD_TYPE_FRACTION, 0};
    for (uint32_t i = 0; i < term.n; i++) {
        double divisor = json_number_value(json_object_get(term.at[i], "multipleOf")), common = divisor;
        if (divisor == 0) continue;
        while (range.divisor && divisor == floor(divisor) && common <= PD_MAX_DIVISOR &&
               fmod(common, range.divisor) != 0)
            common += divisor;
        work->place = term.at[i];
        if (common != floor(common) || common > PD_MAX_DIVISOR)
            pd_work_fail(work, PD_UNSUPPORTED, "\"multipleOf\" is not supported, except as an integer up to %d",
                         PD_MAX_DIVISOR);
        range.divisor = (uint32_t)common;
        range.has_fractions = false;
    }
    return range;
}

static pd_language case_numbers(pd_schemas *schemas, pd_term term) {
    pd_number_range range = case_range(schemas->nfa->work, term);
    char description[128];
    pd_work_spend(schemas->nfa->work, 200);
    snprintf(description, sizeof description, "%La %d %La %d %d %u", range.low.value, range.low.is_exclusive,
             range.high.value, range.high.is_exclusive, range.has_fractions, range.divisor);
    uint32_t *known = find_language(schemas, 'n', pd_str_of(description));
    if (!*known) *known = 1 + pd_number_range_language(&schemas->nfa->languages, &range);
    return *known - 1;
}

static pd_language number_word(pd_languages *pool, const json_t *number) {
    char text[32];
    pd_buf spelt = {0};
    pd_work_spend(pool->work, 500);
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

/* Values */

static void add_container(pd_schemas *schemas, uint32_t value, pd_term term, unsigned type) {
    uint32_t *entry = find_rule(schemas, CONTAINER_RULE, term.id, type, 0);
    if (!*entry) {
        *entry = pd_nfa_new_rule(schemas->nfa);
        PD_PUSH(schemas->nfa->work, schemas->pending, {term, *entry, type});
    }
    pd_nfa_add_bytes(schemas->nfa, value, type == PD_TYPE_ARRAY ? "[" : "{", PD_MOVE_CALL, *entry);
}

static void add_listed(pd_schemas *schemas, uint32_t value, pd_term term, pd_json_list values) {
    add_strings(schemas, value, term, listed_strings(schemas, term, values));
    add_numbers(schemas, value, listed_numbers(schemas, term, values));
    for (uint32_t i = 0; i < values.n; i++) {
        unsigned type = pd_type_of(values.at[i]);
        if (type & (PD_TYPE_NULL | PD_TYPE_BOOLEAN)) add_word(schemas, value, values.at[i]);
        if (type & (PD_TYPE_ARRAY | PD_TYPE_OBJECT))
            add_container(schemas, value, pd_case_narrowed(schemas, term, values.at[i]), type);
    }
}

static void add_typed(pd_schemas *schemas, uint32_t value, pd_term term) {
    unsigned types = pd_case_types(term);
    if (types & PD_TYPE_NULL) add_word(schemas, value, json_null());
    if (types & PD_TYPE_BOOLEAN) add_word(schemas, value, json_true()), add_word(schemas, value, json_false());
    if (types & PD_TYPE_INTEGER) add_numbers(schemas, value, case_numbers(schemas, term));
    if (types & PD_TYPE_STRING) add_strings(schemas, value, term, case_strings(schemas, term));
    if (types & PD_TYPE_ARRAY) add_container(schemas, value, term, PD_TYPE_ARRAY);
    if (types & PD_TYPE_OBJECT) add_container(schemas, value, term, PD_TYPE_OBJECT);
}

/* Subschemas that only refer or describe are left out, so that every reference to one definition shares its rules. */
static pd_term essence(pd_schemas *schemas, pd_term term) {
    pd_json_list list = {0};
    for (uint32_t i = 0; i < term.n; i++)
        if (pd_schema_has_plain_keywords(schemas->nfa->work, term.at[i])) PD_PUSH(schemas->nfa->work, list, term.at[i]);
    return pd_term_of(schemas, &list);
}

static uint32_t case_value(pd_schemas *schemas, pd_term term) {
    pd_work *work = schemas->nfa->work;
    uint32_t key[] = {term.id, 0}, id = pd_intern(work, &schemas->values, key, sizeof key);
    if (schemas->values.entries.at[id].value) return schemas->values.entries.at[id].value;
    uint32_t value = schemas->values.entries.at[id].value = pd_nfa_new_state(schemas->nfa, 0);
    pd_json_list values = {0};
    pd_work_spend(work, 150 * (size_t)term.n);
    if (pd_case_values(work, term, &values))
        add_listed(schemas, value, term, values);
    else
        add_typed(schemas, value, term);
    pd_work_free(work, values.at);
    return value;
}

uint32_t pd_term_value(pd_schemas *schemas, pd_term term) {
    pd_nfa *nfa = schemas->nfa;
    uint32_t id = pd_intern(nfa->work, &schemas->values, &term.id, sizeof term.id);
    if (schemas->values.entries.at[id].value) return schemas->values.entries.at[id].value;
    uint32_t value = schemas->values.entries.at[id].value = pd_nfa_new_state(nfa, 0);
    pd_terms cases = pd_term_expand(schemas, term);
    for (uint32_t i = 0; i < cases.n; i++) {
        uint32_t one = case_value(schemas, essence(schemas, cases.at[i]));
        for (uint32_t k = nfa->states.at[one].first_edge; k; k = nfa->edges.at[k].next)
            pd_nfa_add_edge(nfa, value, nfa->edges.at[k]);
    }
    pd_work_free(nfa->work, cases.at);
    return value;
}

uint32_t pd_schema_compile(pd_schemas *schemas, const json_t *root, bool is_object) {
    pd_work *work = schemas->nfa->work;
    pd_json_list list = {0};
    work->root = root;
    PD_PUSH(work, list, root);
    if (is_object) PD_PUSH(work, list, pd_work_keep(work, json_pack("{s:s}", "type", "object")));
    uint32_t value = pd_term_value(schemas, pd_term_of(schemas, &list));
    while (schemas->pending.n) {
        pd_pending_rule rule = schemas->pending.at[--schemas->pending.n];
        (rule.type == PD_TYPE_ARRAY ? pd_case_build_array : pd_case_build_object)(schemas, rule.term, rule.entry);
    }
    while (schemas->one_ofs.n) pd_schema_check_one_of(schemas, schemas->one_ofs.at[--schemas->one_ofs.n]);
    work->place = NULL;
    return value;
}
