/* The ids of one text as they are produced, under its limit. */
#ifndef PD_TEXT_TOKENIZER_OUTPUT_H
#define PD_TEXT_TOKENIZER_OUTPUT_H

#include "text/tokenizer.h"

typedef struct {
    pd_tokens *tokens;
    size_t limit, room; /* in all, and from now on */
} pd_id_output;

bool pd_tokens_grow(pd_tokens *tokens);

static inline pd_status pd_id_output_overflow(const pd_id_output *out, pd_error *err) {
    return pd_fail(err, PD_TOO_LARGE, "the text has more than %zu tokens", out->limit);
}

static inline pd_status pd_id_output_put(pd_id_output *out, int32_t id, pd_error *err) {
    pd_tokens *tokens = out->tokens;
    if (!out->room) return pd_id_output_overflow(out, err);
    if (tokens->count == tokens->capacity && !pd_tokens_grow(tokens)) return pd_fail_no_memory(err);
    tokens->ids[tokens->count++] = id;
    out->room--;
    return PD_OK;
}

#endif
