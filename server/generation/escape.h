#ifndef PD_SERVER_GENERATION_ESCAPE_H
#define PD_SERVER_GENERATION_ESCAPE_H

#include "text/chat_template.h"
#include "text/tokenizer.h"

/* Like pd_chat_template_render, but every string and key of the input first passes pd_tokenizer_escape. */
pd_status pd_gen_render_escaped(const pd_chat_template *chat, const pd_tokenizer *tokenizer, pd_chat_input input,
                                pd_buf *out, pd_error *err);

#endif
