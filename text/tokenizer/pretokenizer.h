/* The "pre_tokenizer" section: cuts text into words, which no token crosses. Each word passes through all the stages
 * before the next one is looked for, so no list of them is built and the consumer can stop early. */
#ifndef PD_TEXT_TOKENIZER_PRETOKENIZER_H
#define PD_TEXT_TOKENIZER_PRETOKENIZER_H

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/piece.h"

typedef struct pd_pretokenizer pd_pretokenizer;

/* Borrows from `root`. */
pd_status pd_pretokenizer_load(const json_t *root, pd_pretokenizer **out, pd_error *err);
void pd_pretokenizer_free(pd_pretokenizer *pretokenizer);

/* Set the first two fields and zero the rest. */
typedef struct {
    pd_status (*take)(void *context, pd_str word, pd_error *err); /* a word is never empty; a failure ends the walk */
    void *context;
    pd_buf buffers[PD_MAX_STAGES];
    pd_search_memory search;
} pd_word_sink;

void pd_word_sink_free(pd_word_sink *sink);

pd_status pd_pretokenize(const pd_pretokenizer *pretokenizer, pd_piece piece, pd_word_sink *sink, pd_error *err);

#endif
