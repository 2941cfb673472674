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

void pd_schema_check_one_of(pd_schemas *schemas, const json_t *schema) {
    pd_work *work = schemas->nfa->work;
    const json_t *branches = json_object_get(schema, "oneOf");
    pd_terms *cases = pd_work_alloc(work, json_array_size(branches), sizeof *cases);
    for (size_t i = 0; i < json_array_size(branches); i++) {
        cases[i] = pd_schema_expand_branch(schemas, schema, json_array_get(branches, i));
        for (size_t k = 0; k < i; k++) {
            if (are_disjoint(schemas, cases[k], cases[i], 0)) continue;
            work->place = schema;
            pd_work_fail(work, PD_UNSUPPORTED,
                         "\"oneOf\" is not supported where a value may meet two branches, as here %zu and %zu: use "
                         "anyOf, or give each a required constant",
                         k, i);
        }
    }
}
