/* What a generation gives out. All that a delta points to lasts for the callback only, unless stated. */
#ifndef PD_SERVER_GENERATION_DELTA_H
#define PD_SERVER_GENERATION_DELTA_H

#include "base/buffer.h"
#include "device/ops.h"

typedef struct {
    uint64_t prompt_tokens;     /* each prompt once, whatever n is */
    uint64_t cached_tokens;     /* of those */
    uint64_t completion_tokens; /* so far; an ending token counts */
} pd_gen_usage;

/* A prompt as the model saw it. It lasts until the generation is freed. */
typedef struct {
    const int32_t *token_ids;
    uint32_t n_tokens;
    pd_str text; /* only with echo; of messages, the last one's content if it is the assistant's */
    /* Only with prompt_logprobs: n_tokens - 1 of them, the first for token_ids[1]. Each has n_top alternatives. */
    const pd_sample_result *logprobs;
    uint32_t n_top;
} pd_gen_prompt_info;

/* A call's first piece has `id` and `name`. Its `arguments`, joined, are a JSON object. */
typedef struct {
    uint32_t index; /* among the choice's calls */
    pd_str id, name, arguments;
} pd_gen_call_piece;

typedef enum { PD_GEN_UNFINISHED, PD_GEN_STOP, PD_GEN_LENGTH, PD_GEN_TOOL_CALLS } pd_gen_finish;

/* What is new in one choice. There is one for every sampled token, at once, even if it adds no text. */
typedef struct {
    uint32_t choice;                  /* the prompt's place times n, plus the sample's */
    const pd_gen_prompt_info *prompt; /* in a choice's first delta; otherwise NULL */

    const int32_t *token_ids;
    const pd_sample_result *logprobs; /* NULL, or one for each id, with n_top alternatives */
    uint32_t n_tokens, n_top;

    pd_str text, reasoning; /* valid UTF-8; only replies to messages have reasoning and calls */
    const pd_gen_call_piece *calls;
    uint32_t n_calls;

    pd_gen_finish finish; /* set in the choice's last delta, with at most one of the next two */
    pd_str stop_string;   /* empty for none */
    int32_t stop_token;   /* one of stop_token_ids, or -1 */

    pd_gen_usage usage; /* of this choice alone, this delta included */
} pd_gen_delta;

/* "stop", "length", "tool_calls", or NULL. */
const char *pd_gen_finish_name(pd_gen_finish finish);

#endif
