/* A grammar's inside, for this folder only. */
#ifndef PD_TEXT_GRAMMAR_COMPILED_H
#define PD_TEXT_GRAMMAR_COMPILED_H

#include "text/grammar.h"
#include "text/grammar/masks.h"

struct pd_grammar {
    atomic_uint n_references;
    size_t size_bytes;
    pd_vocabulary *vocabulary;
    pd_reply_format format;
    pd_machine machine;
    pd_stored_masks masks;
};

/* `input_bytes` is about the size of the spec as text. */
pd_status pd_grammar_compile(pd_vocabulary *vocabulary, const pd_grammar_spec *spec, size_t input_bytes,
                             pd_grammar **out, pd_error *err);

#endif
