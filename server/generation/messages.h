/* From OpenAI's messages to the form that chat templates expect, as vLLM converts them. */
#ifndef PD_SERVER_GENERATION_MESSAGES_H
#define PD_SERVER_GENERATION_MESSAGES_H

#include "server/generation/generation.h"

/* Checks the request's messages and tools, rewrites the messages in place, and appends the prompt. Any thread. */
pd_status pd_gen_render_messages(const pd_generator_config *config, pd_gen_request *request, pd_buf *out,
                                 pd_error *err);
/* After rendering: appends the last message's text if it is the assistant's. */
void pd_gen_append_open_reply(const pd_gen_request *request, pd_buf *out);

#endif
