/* The rules of arrays and objects. Both count their commas, and are built from the closing bracket backwards. */
#include "text/grammar/schema.h"

#include "base/math.h"
#include "text/grammar/regex.h"

static uint32_t new_gap(pd_nfa *nfa, uint32_t sibling) { return pd_nfa_spaced(nfa, pd_nfa_new_state(nfa, sibling)); }

static void allow_closing(pd_nfa *nfa, uint32_t state, const char *bracket) {
    pd_nfa_add_bytes(nfa, state, bracket, PD_MOVE_RETURN, state);
}

/* `member` begins any member but the first, and is used for nothing else. */
static void allow_comma(pd_nfa *nfa, uint32_t state, uint32_t member, uint32_t max_members) {
    if (max_members < 2) return;
    if (max_members < PD_NO_LIMIT) nfa->states.at[member].limit = (int32_t)max_members - 1;
    pd_nfa_add_bytes(nfa, state, ",", PD_MOVE_COUNTED, member);
}

static uint32_t value_then(pd_schemas *schemas, pd_term term, uint32_t next) {
    return pd_nfa_spaced(schemas->nfa, pd_nfa_call(schemas->nfa, pd_term_value(schemas, term), next));
}

static _Noreturn void refuse(pd_work *work, pd_term term, const char *keyword, const char *circumstance) {
    work->place = pd_case_with(term, keyword);
    pd_work_fail(work, PD_UNSUPPORTED, "the keyword \"%s\" is not supported%s", keyword, circumstance);
}

/* Arrays. Before draft 2020-12, a tuple's were called "items", and the rest "additionalItems". */

static const json_t *prefix_of(const json_t *schema) {
    const json_t *items = json_object_get(schema, "items");
    return json_is_array(items) ? items : json_object_get(schema, "prefixItems");
}

static pd_term item_at(pd_schemas *schemas, pd_term term, size_t index) {
    pd_json_list list = {0};
    pd_work_spend(schemas->nfa->work, 30 * (size_t)term.n);
    for (uint32_t i = 0; i < term.n; i++) {
        const json_t *item = json_array_get(prefix_of(term.at[i]), index);
        if (!item) item = json_object_get(term.at[i], "items");
        if (json_is_array(item)) item = json_object_get(term.at[i], "additionalItems");
        if (item) PD_PUSH(schemas->nfa->work, list, item);
    }
    return pd_term_of(schemas, &list);
}

void pd_case_build_array(pd_schemas *schemas, pd_term term, uint32_t entry) {
    pd_nfa *nfa = schemas->nfa;
    uint32_t min = pd_case_min(term, "minItems"), max = pd_case_max(term, "maxItems"), n_distinct = PD_MAX(min, 1);
    for (uint32_t i = 0; i < term.n; i++) {
        if (json_is_true(json_object_get(term.at[i], "uniqueItems")) && max > 1)
            refuse(nfa->work, term, "uniqueItems", "");
        n_distinct = PD_MAX(n_distinct, (uint32_t)json_array_size(prefix_of(term.at[i])));
    }
    pd_nfa_spaced(nfa, entry);
    if (min == 0) allow_closing(nfa, entry, "]");
    if (min > max || max == 0) return;

    n_distinct = PD_MIN(n_distinct, max);
    uint32_t after = new_gap(nfa, entry);
    allow_closing(nfa, after, "]");
    if (n_distinct < max) allow_comma(nfa, after, value_then(schemas, item_at(schemas, term, n_distinct), after), max);
    for (uint32_t i = n_distinct - 1; i > 0; i--) {
        uint32_t item = value_then(schemas, item_at(schemas, term, i), after);
        after = new_gap(nfa, entry);
        allow_comma(nfa, after, item, PD_NO_LIMIT);
        if (i >= min) allow_closing(nfa, after, "]");
    }
    pd_nfa_add_free(nfa, entry, value_then(schemas, item_at(schemas, term, 0), after));
}

/* Objects. Declared properties come in their order, and any others after them. */

typedef struct {
    pd_schemas *schemas;
    pd_term term;
    uint32_t entry;
    pd_interner names; /* to whether it is required */
    uint32_t n_required, max;
    pd_language allowed_names;
} object;

static pd_str name_at(const object *o, uint32_t index) {
    return (pd_str){o->names.entries.at[index].key, o->names.entries.at[index].size};
}

static void list_names(object *o) {
    pd_work *work = o->schemas->nfa->work;
    const char *name;
    json_t *schema;
    for (uint32_t i = 0; i < o->term.n; i++)
        json_object_foreach(json_object_get(o->term.at[i], "properties"), name, schema) {
            pd_intern(work, &o->names, name, pd_str_of(name).size);
        }
    for (uint32_t i = 0; i < o->term.n; i++) {
        const json_t *required = json_object_get(o->term.at[i], "required");
        for (size_t k = 0; k < json_array_size(required); k++) {
            pd_str text = pd_json_text(json_array_get(required, k));
            uint32_t id = pd_intern(work, &o->names, text.data, text.size);
            o->n_required += !o->names.entries.at[id].value;
            o->names.entries.at[id].value = true;
        }
    }
}

static pd_language find_allowed_names(const object *o) {
    pd_json_list list = {0};
    for (uint32_t i = 0; i < o->term.n; i++) {
        const json_t *schema = json_object_get(o->term.at[i], "propertyNames");
        if (schema) PD_PUSH(o->schemas->nfa->work, list, schema);
    }
    return list.n ? pd_term_strings(o->schemas, pd_term_of(o->schemas, &list)) : PD_ANY_TEXT;
}

/* A schema that declares its properties and is silent on others gets none: its author has no use for them. */
static bool wants_others(const object *o) {
    for (uint32_t i = 0; i < o->term.n; i++)
        if (json_is_false(json_object_get(o->term.at[i], "additionalProperties"))) return false;
    return !pd_case_with(o->term, "properties") ||
           (!o->schemas->is_closed && pd_case_with(o->term, "additionalProperties"));
}

/* The state after a key's text. */
static uint32_t key_end(const object *o, pd_term value, uint32_t next) {
    pd_nfa *nfa = o->schemas->nfa;
    uint32_t colon = pd_nfa_spaced(nfa, pd_nfa_text(nfa, ":", value_then(o->schemas, value, next)));
    return pd_nfa_text(nfa, "\"", colon);
}

/* Only as Pydantic writes a dictionary with constrained keys: every key matches the one pattern. */
static pd_language patterned_keys(const object *o, void *only, uint32_t next) {
    pd_languages *pool = &o->schemas->nfa->languages;
    pd_language matching = pd_regex_anywhere(pool, pd_str_of(json_object_iter_key(only)), NULL);
    uint32_t label = key_end(o, pd_term_of_one(o->schemas, json_object_iter_value(only)), next);
    return pd_language_and(pool, pd_language_at_least(pool, 0, label), matching);
}

static uint32_t count_rules_for_others(const object *o) {
    uint32_t count = 0;
    for (const json_t *const *schema = o->term.at; schema < o->term.at + o->term.n; schema++)
        count += json_object_get(*schema, "additionalProperties") || json_object_get(*schema, "patternProperties");
    return count;
}

/* Each key's label is the state after it. */
static pd_language other_keys(const object *o, uint32_t next) {
    pd_languages *pool = &o->schemas->nfa->languages;
    for (uint32_t i = 0; i < o->term.n; i++) {
        json_t *patterns = json_object_get(o->term.at[i], "patternProperties");
        if (!json_object_size(patterns)) continue;
        if (json_object_size(patterns) > 1 || count_rules_for_others(o) > 1 || o->names.entries.n)
            refuse(pool->work, o->term, "patternProperties", ", except as a dictionary's one pattern");
        pool->work->place = o->term.at[i];
        return patterned_keys(o, json_object_iter(patterns), next);
    }
    if (!wants_others(o)) return PD_NO_TEXT;
    pd_ids declared = {0};
    for (uint32_t i = 0; i < o->names.entries.n; i++)
        PD_PUSH(pool->work, declared, pd_language_word(pool, name_at(o, i), PD_ACCEPTED));
    uint32_t label = key_end(o, pd_case_property(o->schemas, o->term, (pd_str){0}), next);
    return pd_language_without(pool, pd_language_at_least(pool, 0, label), pd_language_any_of(pool, &declared));
}

static uint32_t member_with(const object *o, pd_language keys) {
    pd_nfa *nfa = o->schemas->nfa;
    return pd_nfa_spaced(nfa, pd_nfa_text(nfa, "\"", pd_spell_escaped(nfa, keys, o->entry)));
}

static void follow_member(const object *o, uint32_t after, pd_language keys, bool may_close) {
    if (may_close) allow_closing(o->schemas->nfa, after, "}");
    if (keys != PD_NO_TEXT) allow_comma(o->schemas->nfa, after, member_with(o, keys), o->max);
}

void pd_case_build_object(pd_schemas *schemas, pd_term term, uint32_t entry) {
    pd_nfa *nfa = schemas->nfa;
    pd_languages *pool = &nfa->languages;
    object o = {.schemas = schemas, .term = term, .entry = entry, .max = pd_case_max(term, "maxProperties")};
    list_names(&o);
    o.allowed_names = find_allowed_names(&o);
    uint32_t min = pd_case_min(term, "minProperties"), after = new_gap(nfa, entry);
    pd_language keys = pd_language_and(pool, other_keys(&o, after), o.allowed_names);
    if (keys == PD_NO_TEXT && o.max >= o.names.entries.n && o.max) o.max = PD_NO_LIMIT;
    if (o.max < PD_NO_LIMIT && o.n_required) refuse(nfa->work, term, "maxProperties", " beside required properties");
    if (min > PD_MAX(o.n_required, 1)) refuse(nfa->work, term, "minProperties", " above 1 and the number required");

    /* `after` follows property i, and `keys` are those that may come next. */
    bool may_close = true;
    follow_member(&o, after, keys, may_close);
    for (uint32_t i = o.names.entries.n; i--;) {
        if (o.names.entries.at[i].value) {
            keys = PD_NO_TEXT;
            may_close = false;
        }
        uint32_t label = key_end(&o, pd_case_property(schemas, term, name_at(&o, i)), after);
        if (pd_language_has(pool, o.allowed_names, name_at(&o, i)))
            keys = pd_language_or(pool, pd_language_word(pool, name_at(&o, i), label), keys);
        if (i) follow_member(&o, after = new_gap(nfa, entry), keys, may_close);
    }
    pd_nfa_spaced(nfa, entry);
    if (may_close && min == 0) allow_closing(nfa, entry, "}");
    if (o.max) pd_nfa_add_free(nfa, entry, member_with(&o, keys));
    pd_interner_free(nfa->work, &o.names);
}
