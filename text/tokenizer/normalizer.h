/* The "normalizer" section: rewrites text before it is split. */
#ifndef PD_TEXT_TOKENIZER_NORMALIZER_H
#define PD_TEXT_TOKENIZER_NORMALIZER_H

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/piece.h"

typedef struct pd_normalizer pd_normalizer;

/* Borrows from `root`. */
pd_status pd_normalizer_load(const json_t *root, pd_normalizer **out, pd_error *err);
void pd_normalizer_free(pd_normalizer *normalizer);

/* The new text may lie in `memory`, until its next use. */
pd_status pd_normalize(const pd_normalizer *normalizer, pd_rewrite_memory *memory, pd_piece *piece, pd_error *err);

#endif
