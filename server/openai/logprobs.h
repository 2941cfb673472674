/* The three JSON forms of logprobs. Any thread. */
#ifndef PD_SERVER_OPENAI_LOGPROBS_H
#define PD_SERVER_OPENAI_LOGPROBS_H

#include "base/json_writer.h"
#include "server/generation/delta.h"
#include "server/openai/request.h"
#include "text/tokenizer.h"

/* How a request wants its choices written. */
typedef struct {
    const pd_tokenizer *tokenizer; /* may be NULL */
    const pd_oai_options *options;
} pd_oai_style;

/* {"content": [...]} */
void pd_oai_write_chat_logprobs(pd_json *json, pd_oai_style style, const pd_gen_delta *delta);
/* Four parallel arrays, over the tokens of `echoed`, unless that is NULL, and then the delta's. `text_offset`, the
 * characters before them, is advanced past them. */
void pd_oai_write_completion_logprobs(pd_json *json, pd_oai_style style, const pd_gen_prompt_info *echoed,
                                      const pd_gen_delta *delta, uint64_t *text_offset);
/* By how much an echoed prompt advances text_offset. */
uint64_t pd_oai_echo_width(const pd_gen_prompt_info *prompt);
/* vLLM's prompt_logprobs: null, then for each further token an object keyed by token id. */
void pd_oai_write_prompt_logprobs(pd_json *json, pd_oai_style style, const pd_gen_prompt_info *prompt);

#endif
