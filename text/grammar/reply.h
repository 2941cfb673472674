#ifndef PD_TEXT_GRAMMAR_REPLY_H
#define PD_TEXT_GRAMMAR_REPLY_H

#include "text/grammar.h"
#include "text/grammar/nfa.h"

/* Builds and prunes the automaton of a whole reply, and returns its start. Fails if no reply can meet the spec. */
uint32_t pd_reply_build(pd_nfa *nfa, const pd_grammar_spec *spec, const bool writable[256]);

#endif
