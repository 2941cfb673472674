/* A model's chat template: turns messages into the prompt's text, as transformers' apply_chat_template does.
 * A loaded template never changes, so any number of threads may render it at once. */
#ifndef PD_TEXT_CHAT_TEMPLATE_H
#define PD_TEXT_CHAT_TEMPLATE_H

#include "base/buffer.h"
#include "text/reply_parser.h"

#include <jansson.h>

typedef struct pd_chat_template pd_chat_template;

/* `override` is the value of --chat-template: a file or, as vLLM allows, a template's text. If it is NULL, the template
 * comes from `model_dir`: chat_template.jinja (and additional_chat_templates/tool_use.jinja), else
 * tokenizer_config.json (a string, or a list of named templates), else chat_template.json. Either way the special
 * tokens (bos_token, ...) come from tokenizer_config.json and special_tokens_map.json. `model_dir` may be NULL.
 *
 * PD_NOT_FOUND means only that the model has no template, which is usual for base models. Any other failure names the
 * file and, for a syntax error, the line. */
pd_status pd_chat_template_load(const char *model_dir, const char *override, pd_chat_template **out, pd_error *err);
/* From a template's text, with no special tokens. */
pd_status pd_chat_template_new(pd_str source, pd_chat_template **out, pd_error *err);
void pd_chat_template_free(pd_chat_template *chat);
/* An object of variables for every render whose `kwargs` do not set them. Only before threads share the template. */
pd_status pd_chat_template_add_defaults(pd_chat_template *chat, json_t *variables, pd_error *err);

/* All borrowed, and not modified. The values reach the template as they are, so the caller first does what vLLM does:
 * gives `content` the form that pd_chat_template_wants_parts asks for, and parses the `arguments` of each tool call
 * from a string into an object. (Templates that need `arguments` as a string, as DeepSeek's do, or that fail on a
 * string that could not be parsed, are handled here.) */
typedef struct {
    const json_t *messages; /* an array of objects */
    const json_t *tools;    /* an array, or NULL */
    const json_t *kwargs;   /* chat_template_kwargs: an object of further variables, or NULL */
    bool add_generation_prompt;
    bool continue_final_message; /* leaves the last message open; PD_INVALID together with add_generation_prompt */
} pd_chat_input;

/* Appends the prompt to `out`. It holds any BOS already: tokenize it without adding special tokens.
 * PD_INVALID if the template refuses the input (the message is then the text given to raise_exception), trips over it,
 * or passes its bounds on steps, depth, memory or output (the message gives the template's line). Else PD_NO_MEMORY. */
pd_status pd_chat_template_render(const pd_chat_template *chat, const pd_chat_input *input, pd_buf *out, pd_error *err);

/* True if the template loops over a message's content, and so wants [{"type": "text", "text": ...}]. Otherwise it wants
 * one string, with the parts joined by "\n". */
bool pd_chat_template_wants_parts(const pd_chat_template *chat);
/* The text of the default template. */
pd_str pd_chat_template_source(const pd_chat_template *chat);
/* The forms of tool calls and reasoning that the template teaches the model; NONE where it shows none that we parse. */
pd_reply_format pd_chat_template_reply_format(const pd_chat_template *chat);

#endif
