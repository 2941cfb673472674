/* Holds a reply to a JSON Schema, a regular expression, a list of choices or the form of a tool call.
 *
 *   schema --> byte automaton with calls --> deterministic machine --> masks of the costly states
 *    regex -----^  (nfa.h)                    (machine.h)               (masks.h)
 *
 * All that can take long happens while compiling, under a budget. A compiled grammar never changes, a byte moves it
 * in constant time, and no mask takes more than a short walk, whatever the client sent. Every state can be completed,
 * so no mask is empty. docs/structured-output.md says what is enforced. */
#ifndef PD_TEXT_GRAMMAR_H
#define PD_TEXT_GRAMMAR_H

#include "text/reply_parser.h"
#include "text/tokenizer.h"

#include <jansson.h>

enum { PD_MATCHER_MAX_ROLL_BACK = 31, PD_GRAMMAR_USUAL_MAX_BYTES = 512 << 20 };

typedef enum { PD_CONTENT_FREE, PD_CONTENT_SCHEMA, PD_CONTENT_REGEX, PD_CONTENT_CHOICE } pd_content_kind;

typedef struct {
    pd_content_kind kind;
    json_t *value;     /* a schema, a string, or an array of strings */
    const char *field; /* static; what an error calls it */
    bool is_compact;   /* JSON has no white space */
    bool is_closed;    /* an object that declares properties has no others, whatever its schema allows */
} pd_content_spec;

typedef struct {
    pd_content_spec content;
    pd_reply_format format; /* as the reply will be parsed */
    pd_thinking thinking;   /* reasoning is never constrained; what follows it is */

    /* Unless format.tools is PD_TOOLS_NONE */
    const json_t *tools; /* in OpenAI's form, each with a name */
    bool must_call;      /* the reply is calls and no content */
    pd_str tool_name;    /* if not empty, only this one may be called */
    bool single_call;
} pd_grammar_spec;

/* Whether the arguments of this tool's calls are held to its parameters. */
bool pd_grammar_enforces_tool(const json_t *tool, bool must_call);

typedef struct pd_grammar_cache pd_grammar_cache; /* one for each tokenizer; any number of threads may use it */
typedef struct pd_grammar pd_grammar;             /* counts its references atomically, and may outlive the cache */
typedef struct pd_matcher pd_matcher;             /* a place in one reply; for one thread at a time */

/* Borrows the tokenizer, and does no work until the first grammar. Ids from `vocab_size` on are never allowed.
 * `max_bytes` is for all grammars, in use or not; the cache keeps a quarter of that. NULL without memory. */
pd_grammar_cache *pd_grammar_cache_new(const pd_tokenizer *tokenizer, uint32_t vocab_size, size_t max_bytes);
void pd_grammar_cache_free(pd_grammar_cache *cache);

/* Finds or compiles it, which may take a second. Scopes share nothing, so that timing tells one nothing of another.
 * PD_UNSUPPORTED for what is not enforced or is too complex, PD_INVALID for what is malformed or can never be met,
 * PD_BUSY while the grammars in use take more than `max_bytes`. */
pd_status pd_grammar_get(pd_grammar_cache *cache, const pd_grammar_spec *spec, uint32_t scope, pd_grammar **out,
                         pd_error *err);
/* The same, but it leaves `*out` NULL where that would compile. */
pd_status pd_grammar_find(pd_grammar_cache *cache, const pd_grammar_spec *spec, uint32_t scope, pd_grammar **out,
                          pd_error *err);
void pd_grammar_release(pd_grammar *grammar);
size_t pd_grammar_size_bytes(const pd_grammar *grammar);

/* Starts before the first token, with a reference of its own. NULL without memory. */
pd_matcher *pd_matcher_new(pd_grammar *grammar);
void pd_matcher_free(pd_matcher *matcher);

/* Writes (vocab_size + 31) / 32 words: bit id % 32 of word id / 32 is set if that token may come next. Special tokens
 * never may, but for the markers of the reply's format. */
void pd_matcher_fill_mask(const pd_matcher *matcher, uint32_t *mask);
/* Takes any id. False if its bit is not set, or without memory; nothing has then changed. */
bool pd_matcher_accept(pd_matcher *matcher, int32_t token);
/* Undoes accepts that lie at most PD_MATCHER_MAX_ROLL_BACK behind the furthest place reached. */
void pd_matcher_roll_back(pd_matcher *matcher, uint32_t n_tokens);
bool pd_matcher_may_end(const pd_matcher *matcher);
bool pd_matcher_may_continue(const pd_matcher *matcher);

#endif
