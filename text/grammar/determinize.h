#ifndef PD_TEXT_GRAMMAR_DETERMINIZE_H
#define PD_TEXT_GRAMMAR_DETERMINIZE_H

#include "text/grammar/nfa.h"

/* A machine in the work's memory, with what only the compiler needs to know of it. */
typedef struct {
    pd_machine machine;
    uint32_t n_states, n_moves, n_map_bytes, n_returns;
    bool *is_text;  /* by state */
    bool *is_outer; /* by state: outside every JSON value, so that no frame or count bears on what may follow */
    int32_t *room;  /* by state: the greatest count with which any of its alternatives can be completed */
} pd_draft_machine;

/* The automaton has been pruned, and `start` has edges. */
pd_draft_machine pd_determinize(const pd_nfa *nfa, uint32_t start);

#endif
