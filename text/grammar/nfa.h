/* The automaton as it is built: over bytes, with choices and with calls.
 *
 * A rule is the states of one kind of JSON value. A call reads the value's first byte and goes into the rule; the
 * rule's return goes to the state that the call named. Rule 0 is the reply itself. */
#ifndef PD_TEXT_GRAMMAR_NFA_H
#define PD_TEXT_GRAMMAR_NFA_H

#include "text/grammar/language.h"
#include "text/grammar/machine.h"

enum { PD_EDGE_FREE = PD_MOVE_RETURN_BEFORE + 1 }; /* reads nothing */

typedef struct {
    uint8_t low, high;
    uint8_t kind; /* a pd_move_kind, or PD_EDGE_FREE */
    uint32_t target, after_call;
    uint32_t next; /* of the same state; 0 ends the list */
} pd_edge;

typedef struct {
    uint32_t first_edge, rule;
    int32_t limit; /* the greatest count with which it can still be completed */
    bool is_text;  /* most tokens may follow, and only one with a quote can leave the rule */
} pd_nfa_state;

typedef struct {
    pd_work *work;
    pd_languages languages;
    PD_VECTOR(pd_nfa_state) states;
    PD_VECTOR(pd_edge) edges;
    uint32_t n_rules;
    pd_interner spellings; /* spell.c's */
} pd_nfa;

#define PD_FOR_EDGES(edge, nfa, state)                                                                            \
    for (const pd_edge *(edge) = (nfa)->edges.at + (nfa)->states.at[state].first_edge; (edge) != (nfa)->edges.at; \
         (edge) = (nfa)->edges.at + (edge)->next)

void pd_nfa_init(pd_nfa *nfa, pd_work *work);
/* Early, to make room. */
void pd_nfa_free(pd_nfa *nfa);
/* Each returns a state without edges: the first of a new rule, and another in the rule of `sibling`. */
uint32_t pd_nfa_new_rule(pd_nfa *nfa);
uint32_t pd_nfa_new_state(pd_nfa *nfa, uint32_t sibling);

void pd_nfa_add_edge(pd_nfa *nfa, uint32_t from, pd_edge edge);
void pd_nfa_add_bytes(pd_nfa *nfa, uint32_t from, const char *bytes, pd_move_kind kind, uint32_t target);
void pd_nfa_add_free(pd_nfa *nfa, uint32_t from, uint32_t target);

/* These return a new state, from which something leads to `next`. */
uint32_t pd_nfa_text(pd_nfa *nfa, const char *text, uint32_t next);
/* `value` is a state that has only calls, and serves as their pattern. */
uint32_t pd_nfa_call(pd_nfa *nfa, uint32_t value, uint32_t next);
/* Lets JSON's white space come first, and returns the same state. */
uint32_t pd_nfa_spaced(pd_nfa *nfa, uint32_t state);

/* Removes every edge after which the reply cannot be completed with `writable` bytes. */
void pd_nfa_prune(pd_nfa *nfa, const bool writable[256]);

/* spell.c. Each returns a state from which the language's texts lead to `next`, or to the state that is their label. */
uint32_t pd_spell_utf8(pd_nfa *nfa, pd_language language, uint32_t next);
uint32_t pd_spell_escaped(pd_nfa *nfa, pd_language language, uint32_t next);
/* Escaped too, for a rule that is one string. `max` may be PD_NO_LIMIT. */
uint32_t pd_spell_counted(pd_nfa *nfa, pd_language language, uint32_t min, uint32_t max, uint32_t next);

#endif
