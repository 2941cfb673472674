#include "text/grammar/schema.h"

#include "base/math.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 128, MAX_TERM_SIZE = 64 };
#define BEING_EXPANDED UINT32_MAX

/* Terms */

static void add_schema(pd_work *work, pd_json_list *list, const json_t *schema) {
    pd_work_spend(work, 2 + list->n / 4);
    if (!schema || json_is_true(schema)) return;
    for (uint32_t i = 0; i < list->n; i++)
        if (list->at[i] == schema) return;
    if (list->n == MAX_TERM_SIZE)
        pd_work_fail(work, PD_UNSUPPORTED, "more than %d subschemas apply to one value", MAX_TERM_SIZE);
    PD_PUSH(work, *list, schema);
}

pd_term pd_term_of(pd_schemas *schemas, pd_json_list *list) {
    pd_work *work = schemas->nfa->work;
    uint32_t id = pd_intern(work, &schemas->terms, list->at, list->n * sizeof *list->at);
    pd_work_free(work, list->at);
    return (pd_term){id, list->n, schemas->terms.entries.at[id].key};
}

pd_term pd_term_of_one(pd_schemas *schemas, const json_t *schema) {
    pd_json_list list = {0};
    add_schema(schemas->nfa->work, &list, schema);
    return pd_term_of(schemas, &list);
}

static pd_term join(pd_schemas *schemas, pd_term a, pd_term b) {
    pd_json_list list = {0};
    for (uint32_t i = 0; i < a.n + b.n; i++) add_schema(schemas->nfa->work, &list, i < a.n ? a.at[i] : b.at[i - a.n]);
    return pd_term_of(schemas, &list);
}

/* References */

static const json_t *follow_step(pd_work *work, const json_t *from, char *step) {
    char *out = step;
    for (const char *in = step; *in; in++) {
        bool is_escape = in[0] == '~' && (in[1] == '0' || in[1] == '1');
        *out++ = (char)(is_escape ? "~/"[*++in - '0'] : *in);
    }
    *out = 0;
    pd_work_spend(work, 20);
    if (!json_is_array(from)) return json_object_get(from, step);
    return *step && !step[strspn(step, "0123456789")] ? json_array_get(from, strtoul(step, NULL, 10)) : NULL;
}

static void decode_percents(char *text) {
    char *out = text;
    for (const char *in = text; *in; in++) {
        bool is_escape = in[0] == '%' && isxdigit((uint8_t)in[1]) && isxdigit((uint8_t)in[2]);
        *out++ = (char)(is_escape ? strtol((char[]){in[1], in[2], 0}, NULL, 16) : *in);
        in += is_escape ? 2 : 0;
    }
    *out = 0;
}

static const json_t *resolve(pd_work *work, pd_str reference) {
    char *path = pd_work_copy(work, reference.data, reference.size);
    decode_percents(path);
    if (path[0] != '#' || (path[1] && path[1] != '/'))
        pd_work_fail(work, PD_UNSUPPORTED, "the \"$ref\" \"%.*s\" is not supported, only \"#\" and \"#/...\"",
                     PD_QUOTED(reference));
    const json_t *target = work->root;
    for (strsep(&path, "/"); path && target;) target = follow_step(work, target, strsep(&path, "/"));
    if (!target) pd_work_fail(work, PD_INVALID, "the \"$ref\" \"%.*s\" leads nowhere", PD_QUOTED(reference));
    return target;
}

/* Expanding */

static pd_terms cases_of(pd_schemas *schemas, const json_t *schema);

static pd_terms only(pd_schemas *schemas, pd_term term) {
    pd_terms cases = {0};
    PD_PUSH(schemas->nfa->work, cases, term);
    return cases;
}

/* Frees `a`. */
static pd_terms multiply(pd_schemas *schemas, pd_terms a, pd_terms b) {
    pd_terms cases = {0};
    for (uint32_t i = 0; i < a.n; i++)
        for (uint32_t k = 0; k < b.n; k++) {
            pd_term both = join(schemas, a.at[i], b.at[k]);
            pd_work_spend(schemas->nfa->work, 30 * (size_t)both.n);
            if (pd_case_types(both)) PD_PUSH(schemas->nfa->work, cases, both);
        }
    pd_work_free(schemas->nfa->work, a.at);
    return cases;
}

/* Pydantic leaves a tag that has a default out of "required", but cannot read the union without it. */
static pd_term tag_of(pd_schemas *schemas, const json_t *schema) {
    json_t *name = json_object_get(json_object_get(schema, "discriminator"), "propertyName");
    if (!json_is_string(name)) return pd_term_of_one(schemas, NULL);
    return pd_term_of_one(schemas, pd_work_keep(schemas->nfa->work, json_pack("{s:[O]}", "required", name)));
}

pd_terms pd_schema_expand_branch(pd_schemas *schemas, const json_t *schema, const json_t *branch) {
    pd_term own = join(schemas, pd_term_of_one(schemas, schema), tag_of(schemas, schema));
    return multiply(schemas, only(schemas, own), cases_of(schemas, branch));
}

static pd_terms multiply_by_union(pd_schemas *schemas, pd_terms cases, const json_t *schema, const char *keyword) {
    pd_work *work = schemas->nfa->work;
    const json_t *branches = json_object_get(schema, keyword);
    if (!branches) return cases;
    pd_terms any = {0};
    for (size_t i = 0; i < json_array_size(branches); i++) {
        pd_terms branch = pd_schema_expand_branch(schemas, schema, json_array_get(branches, i));
        for (uint32_t k = 0; k < branch.n; k++) PD_PUSH(work, any, branch.at[k]);
        pd_work_free(work, branch.at);
    }
    cases = multiply(schemas, cases, any);
    pd_work_free(work, any.at);
    return cases;
}

static pd_terms expand(pd_schemas *schemas, const json_t *schema) {
    pd_work *work = schemas->nfa->work;
    pd_schema_check_keywords(work, schema);
    const json_t *negated = json_object_get(schema, "not"), *reference = json_object_get(schema, "$ref");
    if (json_is_false(schema) || (negated && !json_is_false(negated))) return (pd_terms){0};
    pd_terms cases = only(schemas, pd_term_of_one(schemas, schema));
    if (reference) cases = multiply(schemas, cases, cases_of(schemas, resolve(work, pd_json_text(reference))));
    const json_t *parts = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(parts); i++)
        cases = multiply(schemas, cases, cases_of(schemas, json_array_get(parts, i)));
    if (json_object_get(schema, "oneOf")) PD_PUSH(work, schemas->one_ofs, schema);
    return multiply_by_union(schemas, multiply_by_union(schemas, cases, schema, "anyOf"), schema, "oneOf");
}

/* Borrowed. */
static pd_terms cases_of(pd_schemas *schemas, const json_t *schema) {
    pd_work *work = schemas->nfa->work;
    uint32_t id = pd_intern(work, &schemas->expanded, &schema, sizeof schema);
    if (schemas->expanded.entries.at[id].value == BEING_EXPANDED)
        pd_work_fail(work, PD_INVALID, "a \"$ref\" leads back to itself, with no array or object in between");
    if (!schemas->expanded.entries.at[id].value) {
        if (++schemas->depth > MAX_DEPTH)
            pd_work_fail(work, PD_UNSUPPORTED, "references and unions are nested more than %d deep", MAX_DEPTH);
        schemas->expanded.entries.at[id].value = BEING_EXPANDED;
        PD_PUSH(work, schemas->expansions, expand(schemas, schema));
        schemas->expanded.entries.at[id].value = schemas->expansions.n;
        schemas->depth--;
    }
    return schemas->expansions.at[schemas->expanded.entries.at[id].value - 1];
}

pd_terms pd_term_expand(pd_schemas *schemas, pd_term term) {
    pd_terms cases = only(schemas, pd_term_of_one(schemas, NULL));
    for (uint32_t i = 0; i < term.n; i++) cases = multiply(schemas, cases, cases_of(schemas, term.at[i]));
    return cases;
}

/* The steps that comparing it takes. */
static size_t weigh(const json_t *value) {
    size_t weight = 2 + json_string_length(value) / 64;
    for (size_t i = 0; i < json_array_size(value); i++) weight += weigh(json_array_get(value, i));
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)value, name, member) weight += 10 + strlen(name) / 8 + weigh(member);
    return weight;
}

static json_t *as_const(json_t *value) { return json_pack("{s:O}", "const", value); }

pd_term pd_case_narrowed(pd_schemas *schemas, pd_term term, const json_t *value) {
    pd_work *work = schemas->nfa->work;
    json_t *list = pd_work_keep(work, json_array()), *map = pd_work_keep(work, json_object()), *member;
    json_int_t n_items = (json_int_t)json_array_size(value);
    pd_work_spend(work, 50 * weigh(value) + 1000 * (json_array_size(value) + json_object_size(value)));
    int failed = 0;
    for (size_t i = 0; i < json_array_size(value); i++)
        failed |= json_array_append_new(list, as_const(json_array_get(value, i)));
    const char *name;
    json_object_foreach((json_t *)value, name, member) {
        failed |= json_object_set_new(map, name, as_const(member)) | json_array_append_new(list, json_string(name));
    }
    if (failed) pd_work_fail_no_memory(work);
    json_t *schema = json_is_array(value)
                         ? json_pack("{s:O,s:I,s:b}", "prefixItems", list, "minItems", n_items, "items", 0)
                         : json_pack("{s:O,s:O,s:b}", "properties", map, "required", list, "additionalProperties", 0);
    return join(schemas, pd_term_of_one(schemas, pd_work_keep(work, schema)), term);
}

/* What a case says */

unsigned pd_case_types(pd_term term) {
    unsigned types = PD_TYPE_ANY;
    for (uint32_t i = 0; i < term.n; i++) types &= pd_schema_types(term.at[i]);
    return types;
}

unsigned pd_type_of(const json_t *value) {
    double number = json_number_value(value);
    if (json_is_number(value)) return number == floor(number) ? PD_TYPE_INTEGER : PD_TYPE_FRACTION;
    if (json_is_string(value)) return PD_TYPE_STRING;
    if (json_is_array(value)) return PD_TYPE_ARRAY;
    if (json_is_object(value)) return PD_TYPE_OBJECT;
    return json_is_null(value) ? PD_TYPE_NULL : PD_TYPE_BOOLEAN;
}

const json_t *pd_case_with(pd_term term, const char *keyword) {
    for (uint32_t i = 0; i < term.n; i++)
        if (json_object_get(term.at[i], keyword)) return term.at[i];
    return NULL;
}

uint32_t pd_case_min(pd_term term, const char *keyword) {
    double min = 0;
    for (uint32_t i = 0; i < term.n; i++) min = fmax(min, json_number_value(json_object_get(term.at[i], keyword)));
    return (uint32_t)fmin(min, PD_NO_LIMIT);
}

uint32_t pd_case_max(pd_term term, const char *keyword) {
    double max = PD_NO_LIMIT;
    for (uint32_t i = 0; i < term.n; i++) {
        const json_t *value = json_object_get(term.at[i], keyword);
        if (value) max = fmin(max, json_number_value(value));
    }
    return (uint32_t)max;
}

bool pd_may_be_equal(const json_t *a, const json_t *b) {
    if (json_is_number(a) && json_is_number(b)) return json_number_value(a) == json_number_value(b);
    return json_typeof(a) == json_typeof(b) && (!json_is_string(a) || json_equal(a, b));
}

static bool is_listed(pd_work *work, const json_t *schema, const json_t *value, const json_t *source) {
    const json_t *constant = json_object_get(schema, "const"), *list = json_object_get(schema, "enum");
    size_t weight = weigh(value);
    pd_work_spend(work, 20 + weight);
    if (constant && !json_equal(constant, value)) return false;
    for (size_t i = 0; list != source && i < json_array_size(list); i++) {
        pd_work_spend(work, weight);
        if (json_equal(json_array_get(list, i), value)) return true;
    }
    return !list || list == source;
}

bool pd_case_values(pd_work *work, pd_term term, pd_json_list *out) {
    pd_work_spend(work, 30 * (size_t)term.n);
    const json_t *constant = json_object_get(pd_case_with(term, "const"), "const");
    const json_t *list = constant ? NULL : json_object_get(pd_case_with(term, "enum"), "enum");
    unsigned types = pd_case_types(term);
    for (size_t i = 0; i < (constant ? 1 : json_array_size(list)); i++) {
        const json_t *value = constant ? constant : json_array_get(list, i);
        bool is_allowed = types & pd_type_of(value);
        pd_work_spend(work, 4);
        for (uint32_t k = 0; k < term.n && is_allowed; k++) is_allowed = is_listed(work, term.at[k], value, list);
        if (is_allowed) PD_PUSH(work, *out, value);
    }
    return constant || list;
}

pd_term pd_case_property(pd_schemas *schemas, pd_term term, pd_str name) {
    pd_json_list list = {0};
    pd_work_spend(schemas->nfa->work, (30 + name.size / 4) * term.n);
    for (uint32_t i = 0; i < term.n; i++) {
        const json_t *schema = NULL;
        if (name.data) schema = json_object_getn(json_object_get(term.at[i], "properties"), name.data, name.size);
        if (!schema && !json_object_size(json_object_get(term.at[i], "patternProperties")))
            schema = json_object_get(term.at[i], "additionalProperties");
        add_schema(schemas->nfa->work, &list, schema);
    }
    return pd_term_of(schemas, &list);
}
