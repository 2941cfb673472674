/* What transformers adds to tokenizer.json from the files beside it. */
#ifndef PD_TEXT_TOKENIZER_CONFIG_H
#define PD_TEXT_TOKENIZER_CONFIG_H

#include "text/tokenizer.h"

/* Applies the tokenizer's `config` and `special_tokens_map`, either of which may be NULL, to its added tokens. */
pd_status pd_tokenizer_configure(pd_tokenizer *tokenizer, pd_error *err);

#endif
