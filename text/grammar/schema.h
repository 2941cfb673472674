/* Reading a JSON Schema.
 *
 * A value often has to meet several subschemas at once: through allOf, through a $ref with siblings, or as a property
 * that two of those declare. So the unit here is a term, a list of subschemas that all apply. Expanding a term follows
 * its references and multiplies out its unions, and gives cases: terms of which only the plain keywords count. */
#ifndef PD_TEXT_GRAMMAR_SCHEMA_H
#define PD_TEXT_GRAMMAR_SCHEMA_H

#include "text/grammar/nfa.h"

enum {
    PD_TYPE_NULL = 1,
    PD_TYPE_BOOLEAN = 2,
    PD_TYPE_INTEGER = 4,
    PD_TYPE_FRACTION = 8,
    PD_TYPE_STRING = 16,
    PD_TYPE_ARRAY = 32,
    PD_TYPE_OBJECT = 64,
    PD_TYPE_ANY = 127,
};

/* Equal terms have equal ids. */
typedef struct {
    uint32_t id, n;
    const json_t *const *at;
} pd_term;

typedef PD_VECTOR(const json_t *) pd_json_list;
typedef PD_VECTOR(pd_term) pd_terms;

typedef struct {
    pd_term term;
    uint32_t entry;
    unsigned type;
} pd_pending_rule;

typedef struct {
    bool is_made;
    pd_language language;
    uint32_t max_length;
} pd_known_language;

/* Serves any number of schemas, one after another. Only `nfa` and `is_closed` are the caller's to set. */
typedef struct {
    pd_nfa *nfa;
    bool is_closed;

    pd_interner terms;
    pd_interner expanded; /* a subschema, to an index from 1 in `expansions` */
    PD_VECTOR(pd_terms) expansions;
    uint32_t depth;
    pd_json_list one_ofs; /* subschemas whose oneOf has not yet been checked */

    pd_interner values;       /* a term's id, or a case's and a 0, to its calls */
    pd_interner rules;        /* what a scalar's rule depends on, to its entry */
    pd_interner descriptions; /* of patterns and ranges, numbered as `languages` is */
    PD_VECTOR(pd_known_language) languages;
    PD_VECTOR(pd_pending_rule) pending;
} pd_schemas;

/* values.c. These return a state for pd_nfa_call. `also`, which may be NULL, is a schema for the outermost value. */
uint32_t pd_schema_compile(pd_schemas *schemas, const json_t *root, const json_t *also);
uint32_t pd_term_value(pd_schemas *schemas, pd_term term);

/* scalars.c. Adds calls to `value`. `listed` is what pd_case_values gave, or NULL if nothing is. */
void pd_case_add_scalars(pd_schemas *schemas, uint32_t value, pd_term term, const pd_json_list *listed);
/* The strings that meet the term, for the names of properties. */
pd_language pd_term_strings(pd_schemas *schemas, pd_term term);

/* containers.c. They fill in a rule, whose entry comes after the opening bracket. */
void pd_case_build_array(pd_schemas *schemas, pd_term term, uint32_t entry);
void pd_case_build_object(pd_schemas *schemas, pd_term term, uint32_t entry);

/* keywords.c. Fails on a keyword that is malformed or not enforced. */
void pd_schema_check_keywords(pd_work *work, const json_t *schema);
/* Whether it has any that is enforced, other than references and unions. */
bool pd_schema_has_plain_keywords(pd_work *work, const json_t *schema);
unsigned pd_schema_types(const json_t *schema);

/* one_of.c. oneOf is compiled as anyOf, which is right only if no value can meet two of its branches. */
void pd_schema_check_one_of(pd_schemas *schemas, const json_t *schema);

/* schema.c. pd_term_of frees the list. */
pd_term pd_term_of(pd_schemas *schemas, pd_json_list *list);
pd_term pd_term_of_one(pd_schemas *schemas, const json_t *schema);
/* The caller frees them. */
pd_terms pd_term_expand(pd_schemas *schemas, pd_term term);
/* The cases of one branch of `schema`'s anyOf or oneOf, with the schema's own plain keywords. */
pd_terms pd_schema_expand_branch(pd_schemas *schemas, const json_t *schema, const json_t *branch);
/* A case that an array or object of its enum or const stands in, as keywords. */
pd_term pd_case_narrowed(pd_schemas *schemas, pd_term term, const json_t *value);

unsigned pd_case_types(pd_term term);
unsigned pd_type_of(const json_t *value);
/* The first subschema that has the keyword, or NULL. */
const json_t *pd_case_with(pd_term term, const char *keyword);
/* The greatest of a keyword such as minItems, or 0, and the least of one such as maxItems, or PD_NO_LIMIT. */
uint32_t pd_case_min(pd_term term, const char *keyword);
uint32_t pd_case_max(pd_term term, const char *keyword);
/* Whether an enum or const limits it; if so, lists the values that they and the types allow. */
bool pd_case_values(pd_work *work, pd_term term, pd_json_list *out);
/* Whether JSON Schema may take them for equal: 1 and 1.0 are, and any two arrays or objects count as such. */
bool pd_may_be_equal(const json_t *a, const json_t *b);
/* What a property has to meet. With a NULL `name.data`, one that is not declared. */
pd_term pd_case_property(pd_schemas *schemas, pd_term term, pd_str name);

#endif
