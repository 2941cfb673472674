/* Regular expressions, in the syntax that JavaScript, Python and Rust have in common. Where they give a class different
 * members, a text has to satisfy them all. */
#ifndef PD_TEXT_GRAMMAR_REGEX_H
#define PD_TEXT_GRAMMAR_REGEX_H

#include "text/grammar/charset.h"

/* `pattern` is UTF-8. */
pd_language pd_regex_whole(pd_languages *pool, pd_str pattern);
/* A caller that can bound the length more cheaply passes `max_length`, with its mark for no limit. If that is lowered,
 * the language lacks that bound. */
pd_language pd_regex_anywhere(pd_languages *pool, pd_str pattern, uint32_t *max_length);

/* Between the parser and the compiler */

typedef enum {
    PD_REGEX_SET,
    PD_REGEX_SEQUENCE,
    PD_REGEX_ALTERNATIVES,
    PD_REGEX_REPEAT,
    PD_REGEX_START,
    PD_REGEX_END,
    PD_REGEX_AHEAD,
    PD_REGEX_NOT_AHEAD,
} pd_regex_kind;

#define PD_REGEX_UNBOUNDED UINT32_MAX

typedef struct pd_regex_node {
    pd_regex_kind kind;
    struct pd_regex_node *last_child, *previous;
    uint32_t min, max;
    pd_charset set;
} pd_regex_node;

pd_regex_node *pd_regex_parse(pd_work *work, pd_str pattern);

#endif
