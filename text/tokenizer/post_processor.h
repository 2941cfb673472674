/* The "post_processor" section: the ids that go around a text when special tokens are asked for. */
#ifndef PD_TEXT_TOKENIZER_POST_PROCESSOR_H
#define PD_TEXT_TOKENIZER_POST_PROCESSOR_H

#include "text/tokenizer.h"
#include "text/tokenizer/fields.h"

/* Zero-initialise it. */
typedef struct {
    pd_tokens before, after;
} pd_post_processor;

/* Every id must be below `id_bound`. The caller frees the result, after a failure too. */
pd_status pd_post_processor_load(const json_t *root, uint32_t id_bound, pd_post_processor *out, pd_error *err);
void pd_post_processor_free(pd_post_processor *processor);

#endif
