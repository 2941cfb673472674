/* The JSON bodies of the POST routes. Types are checked here, and values by the generation layer. */
#ifndef PD_SERVER_OPENAI_REQUEST_H
#define PD_SERVER_OPENAI_REQUEST_H

#include "server/generation/request.h"

typedef enum { PD_OAI_COMPLETION = 1, PD_OAI_CHAT = 2, PD_OAI_TOKENIZE = 4, PD_OAI_DETOKENIZE = 8 } pd_oai_route;

/* What shapes the reply, as opposed to the generation. */
typedef struct {
    bool is_chat;
    bool stream, include_usage, continuous_usage;
    bool echo, skip_special_tokens, hide_reasoning;
    bool logprobs, prompt_logprobs;
    uint32_t n_top;
    bool return_token_ids, return_tokens_as_token_ids, return_token_strs;
} pd_oai_options;

typedef struct {
    pd_gen_request generation; /* for /detokenize, the ids are its one prompt */
    pd_oai_options options;
} pd_oai_request;

/* `out` starts zeroed; free its `generation` also after a failure. Any thread. */
pd_status pd_oai_parse_request(pd_oai_route route, pd_str body, pd_oai_request *out, pd_error *err);

/* The field that a refusal is about, such as "top_p" or "messages[2]", or nothing. Both here and in the generation
 * layer, a message about one field begins with its name. */
pd_str pd_oai_blamed_field(const char *message);

#endif
