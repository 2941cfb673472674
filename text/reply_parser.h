/* Splits a model's reply into reasoning, content and tool calls while it streams. A whole reply is a single
 * feed. However the text is cut, the events' joined texts are the same; time is linear in the reply.
 *
 *   <think>reasoning</think>content<tool_call>{"name": "f", "arguments": {...}}</tool_call>     Hermes, Qwen
 *   <|python_tag|>{"name": "f", "parameters": {...}}; {"name": ...}                             Llama 3
 *
 * Text that may begin a marker is held back until that is known. So are newlines at the edges of reasoning and after
 * it, and white space around calls, which are dropped because templates put them back.
 *
 * A call is held back until it is whole and valid; one that is malformed or cut short comes out as content, markers
 * included. Only a long call streams: it is announced once it has a name and PD_REPLY_CHECKED_SIZE bytes of valid
 * arguments. If that one goes wrong later, its arguments stay incomplete, as with OpenAI, and the rest is content.
 *
 * Special tokens: the parser works on text and needs to see <think>, </think>, <tool_call> and </tool_call>. Qwen and
 * DeepSeek do not mark these as special, so skip_special_tokens may stay on. For a tokenizer that does,
 * pd_reply_is_marker tells which special tokens to keep. Llama's <|python_tag|> is optional: keep it or skip it. */
#ifndef PD_TEXT_REPLY_PARSER_H
#define PD_TEXT_REPLY_PARSER_H

#include "base/buffer.h"

#include <stdint.h>

enum { PD_REPLY_CHECKED_SIZE = 256 };

typedef enum { PD_TOOLS_NONE, PD_TOOLS_HERMES, PD_TOOLS_LLAMA3_JSON } pd_tool_format;
typedef enum { PD_REASONING_NONE, PD_REASONING_THINK_TAGS } pd_reasoning_format;

/* With both NONE, all text passes through as content. Set `tools` to NONE for a request that offers no tools. */
typedef struct {
    pd_tool_format tools;
    pd_reasoning_format reasoning;
} pd_reply_format;

/* The values of --tool-call-parser (hermes, llama3_json, llama4_json, none) and --reasoning-parser (qwen3, deepseek_r1,
 * none, ...). PD_UNSUPPORTED, with the known names in the message, for any other. */
pd_status pd_tool_format_parse(const char *name, pd_tool_format *out, pd_error *err);
pd_status pd_reasoning_format_parse(const char *name, pd_reasoning_format *out, pd_error *err);
const char *pd_tool_format_name(pd_tool_format format);
const char *pd_reasoning_format_name(pd_reasoning_format format);

/* Whether the parser must see this token's text even where special tokens are skipped. */
bool pd_reply_is_marker(pd_reply_format format, pd_str token);
/* Whether the rendered prompt ends inside reasoning: with <think>, or with an assistant's unclosed reasoning. */
bool pd_reply_starts_in_reasoning(pd_reply_format format, pd_str prompt);

typedef enum { PD_THINKING_NEVER, PD_THINKING_OPTIONAL, PD_THINKING_STARTED } pd_thinking;

/* Whether a reply to this prompt may reason. A template turns that off by ending the prompt with </think>. */
pd_thinking pd_reply_thinking(pd_reply_format format, pd_str prompt);

typedef enum {
    PD_REPLY_REASONING,
    PD_REPLY_CONTENT,
    PD_REPLY_CALL_NAME,      /* begins a call; the text is the function's whole name */
    PD_REPLY_CALL_ARGUMENTS, /* the next piece of the call's JSON object; at least one follows each name */
} pd_reply_kind;

typedef struct {
    pd_reply_kind kind;
    uint32_t call_index; /* counts calls from 0 */
    pd_str text;         /* never empty; whole UTF-8 characters if the input was */
} pd_reply_event;

typedef struct pd_reply_parser pd_reply_parser;

/* One per choice. NULL if memory runs out. */
pd_reply_parser *pd_reply_parser_new(pd_reply_format format, bool starts_in_reasoning);
void pd_reply_parser_free(pd_reply_parser *parser);

/* Takes the reply's next text; `is_last` also releases all that was held back. Fails only with PD_NO_MEMORY. The events
 * belong to the parser and last until the next feed. Neighbours always differ in kind. */
pd_status pd_reply_parser_feed(pd_reply_parser *parser, pd_str text, bool is_last, const pd_reply_event **events,
                               size_t *n_events);
/* Calls announced so far. If there are any, a reply that stopped by itself has the finish reason "tool_calls". */
uint32_t pd_reply_parser_n_calls(const pd_reply_parser *parser);

#endif
