/* From a term to the calls that read a value of it. The rules of arrays and objects wait in a list, so that a recursive
 * schema needs no recursion here. */
#include "text/grammar/schema.h"

static void add_containers(pd_schemas *schemas, uint32_t value, pd_term term, unsigned types) {
    for (unsigned type = PD_TYPE_ARRAY; type <= PD_TYPE_OBJECT; type *= 2) {
        if (!(types & type)) continue;
        uint32_t entry = pd_nfa_new_rule(schemas->nfa);
        PD_PUSH(schemas->nfa->work, schemas->pending, {term, entry, type});
        pd_nfa_add_bytes(schemas->nfa, value, type == PD_TYPE_ARRAY ? "[" : "{", PD_MOVE_CALL, entry);
    }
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
    bool is_listed = pd_case_values(work, term, &values);
    pd_case_add_scalars(schemas, value, term, is_listed ? &values : NULL);
    if (!is_listed) add_containers(schemas, value, term, pd_case_types(term));
    for (uint32_t i = 0; i < values.n; i++)
        if (json_is_array(values.at[i]) || json_is_object(values.at[i]))
            add_containers(schemas, value, pd_case_narrowed(schemas, term, values.at[i]), pd_type_of(values.at[i]));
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

uint32_t pd_schema_compile(pd_schemas *schemas, const json_t *root, const json_t *also) {
    pd_work *work = schemas->nfa->work;
    pd_json_list list = {0};
    work->root = root;
    PD_PUSH(work, list, root);
    if (also) PD_PUSH(work, list, also);
    uint32_t value = pd_term_value(schemas, pd_term_of(schemas, &list));
    while (schemas->pending.n) {
        pd_pending_rule rule = schemas->pending.at[--schemas->pending.n];
        (rule.type == PD_TYPE_ARRAY ? pd_case_build_array : pd_case_build_object)(schemas, rule.term, rule.entry);
    }
    while (schemas->one_ofs.n) pd_schema_check_one_of(schemas, schemas->one_ofs.at[--schemas->one_ofs.n]);
    work->place = NULL;
    return value;
}
