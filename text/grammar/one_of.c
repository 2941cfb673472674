/* Proves that no value meets two branches: by their types, their constants, or a property that one of them requires. */
#include "text/grammar/schema.h"

enum { MAX_DEPTH = 3 };

static bool are_disjoint(pd_schemas *schemas, pd_terms a, pd_terms b, int depth);

static bool values_differ(pd_work *work, pd_term a, pd_term b) {
    pd_json_list in_a = {0}, in_b = {0};
    bool a_is_listed = pd_case_values(work, a, &in_a), b_is_listed = pd_case_values(work, b, &in_b);
    bool differ = a_is_listed || b_is_listed;
    for (uint32_t i = 0; i < in_a.n && differ; i++) {
        differ = b_is_listed || !(pd_type_of(in_a.at[i]) & pd_case_types(b));
        pd_work_spend(work, (in_b.n + 1) * (4 + json_string_length(in_a.at[i]) / 64));
        for (uint32_t k = 0; k < in_b.n && differ; k++) differ = !pd_may_be_equal(in_a.at[i], in_b.at[k]);
    }
    for (uint32_t k = 0; k < in_b.n && differ && !a_is_listed; k++)
        differ = !(pd_type_of(in_b.at[k]) & pd_case_types(a));
    pd_work_free(work, in_a.at);
    pd_work_free(work, in_b.at);
    return differ;
}

static bool property_differs(pd_schemas *schemas, pd_term a, pd_term b, pd_str name, int depth) {
    pd_terms in_a = pd_term_expand(schemas, pd_case_property(schemas, a, name));
    pd_terms in_b = pd_term_expand(schemas, pd_case_property(schemas, b, name));
    bool differs = are_disjoint(schemas, in_a, in_b, depth + 1);
    pd_work_free(schemas->nfa->work, in_a.at);
    pd_work_free(schemas->nfa->work, in_b.at);
    return differs;
}

static bool required_differs(pd_schemas *schemas, pd_term a, pd_term b, int depth) {
    for (uint32_t i = 0; i < a.n; i++) {
        const json_t *required = json_object_get(a.at[i], "required");
        for (size_t k = 0; k < json_array_size(required); k++)
            if (property_differs(schemas, a, b, pd_json_text(json_array_get(required, k)), depth)) return true;
    }
    return false;
}

static bool cases_are_disjoint(pd_schemas *schemas, pd_term a, pd_term b, int depth) {
    pd_work_spend(schemas->nfa->work, 10 + 10 * (size_t)(a.n + b.n));
    unsigned shared = pd_case_types(a) & pd_case_types(b);
    if (!shared || values_differ(schemas->nfa->work, a, b)) return true;
    return shared == PD_TYPE_OBJECT && depth < MAX_DEPTH &&
           (required_differs(schemas, a, b, depth) || required_differs(schemas, b, a, depth));
}

static bool are_disjoint(pd_schemas *schemas, pd_terms a, pd_terms b, int depth) {
    pd_work_spend(schemas->nfa->work, 2);
    for (uint32_t i = 0; i < a.n; i++)
        for (uint32_t k = 0; k < b.n; k++)
            if (!cases_are_disjoint(schemas, a.at[i], b.at[k], depth)) return false;
    return true;
}

/* The usual union has a constant for each branch, which can be checked without comparing every pair. */

typedef struct {
    pd_schemas *schemas;
    pd_interner strings, others; /* to the branch that has the value, from 1 */
    uint32_t branch;
} claims;

static bool claim(claims *c, const json_t *value) {
    double key[] = {json_is_number(value) ? -1 : (double)json_typeof(value), json_number_value(value) + 0.0};
    pd_str text = json_is_string(value) ? pd_json_text(value) : (pd_str){(const char *)key, sizeof key};
    pd_interner *seen = json_is_string(value) ? &c->strings : &c->others;
    uint32_t id = pd_intern(c->schemas->nfa->work, seen, text.data, text.size);
    if (!seen->entries.at[id].value) seen->entries.at[id].value = c->branch;
    return seen->entries.at[id].value == c->branch;
}

static bool claim_values(claims *c, pd_terms cases) {
    pd_work *work = c->schemas->nfa->work;
    pd_json_list values = {0};
    bool are_own = true;
    for (uint32_t i = 0; i < cases.n && are_own; i++) are_own = pd_case_values(work, cases.at[i], &values);
    for (uint32_t i = 0; i < values.n && are_own; i++) are_own = claim(c, values.at[i]);
    pd_work_free(work, values.at);
    return are_own;
}

static bool is_required(pd_work *work, pd_term term, const json_t *name) {
    for (uint32_t i = 0; i < term.n; i++) {
        const json_t *required = json_object_get(term.at[i], "required");
        pd_work_spend(work, 20 + json_array_size(required) * (2 + json_string_length(name) / 64));
        for (size_t k = 0; k < json_array_size(required); k++)
            if (json_equal(json_array_get(required, k), name)) return true;
    }
    return false;
}

static bool claim_tags(claims *c, pd_terms cases, const json_t *name) {
    pd_work *work = c->schemas->nfa->work;
    bool are_own = true;
    for (uint32_t i = 0; i < cases.n && are_own; i++) {
        if (pd_case_types(cases.at[i]) != PD_TYPE_OBJECT || !is_required(work, cases.at[i], name)) return false;
        pd_terms tags = pd_term_expand(c->schemas, pd_case_property(c->schemas, cases.at[i], pd_json_text(name)));
        are_own = claim_values(c, tags);
        pd_work_free(work, tags.at);
    }
    return are_own;
}

/* By the values of that property or, without one, by their own. */
static bool are_told_apart(pd_schemas *schemas, const pd_terms *branches, size_t n_branches, const json_t *name) {
    claims c = {.schemas = schemas};
    bool are_own = true;
    for (c.branch = 1; c.branch <= n_branches && are_own; c.branch++)
        are_own = name ? claim_tags(&c, branches[c.branch - 1], name) : claim_values(&c, branches[c.branch - 1]);
    pd_interner_free(schemas->nfa->work, &c.strings);
    pd_interner_free(schemas->nfa->work, &c.others);
    return are_own;
}

static bool have_constants(pd_schemas *schemas, const pd_terms *branches, size_t n_branches) {
    for (uint32_t i = 0; branches->n && i < branches->at->n; i++) {
        const json_t *required = json_object_get(branches->at->at[i], "required");
        for (size_t k = 0; k < json_array_size(required); k++)
            if (are_told_apart(schemas, branches, n_branches, json_array_get(required, k))) return true;
    }
    return are_told_apart(schemas, branches, n_branches, NULL);
}

void pd_schema_check_one_of(pd_schemas *schemas, const json_t *schema) {
    pd_work *work = schemas->nfa->work;
    const json_t *listed = json_object_get(schema, "oneOf");
    size_t n_branches = json_array_size(listed);
    pd_terms *branches = pd_work_alloc(work, n_branches, sizeof *branches);
    for (size_t i = 0; i < n_branches; i++)
        branches[i] = pd_schema_expand_branch(schemas, schema, json_array_get(listed, i));
    if (have_constants(schemas, branches, n_branches)) return;
    for (size_t i = 0; i < n_branches; i++)
        for (size_t k = 0; k < i; k++) {
            if (are_disjoint(schemas, branches[k], branches[i], 0)) continue;
            work->place = schema;
            pd_work_fail(work, PD_UNSUPPORTED,
                         "\"oneOf\" is not supported where a value may meet two branches, as here %zu and %zu: use "
                         "anyOf, or give each a required constant",
                         k, i);
        }
}
