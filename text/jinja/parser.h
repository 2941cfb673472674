/* What the parsers of statements and of expressions share. Both are recursive descent. */
#ifndef PD_TEXT_JINJA_PARSER_H
#define PD_TEXT_JINJA_PARSER_H

#include "text/jinja/lexer.h"
#include "text/jinja/tree.h"

typedef struct {
    pd_jj_run *run;
    pd_jj_lexer lexer;
    pd_jj_token token; /* the next one to be used */
    pd_jj_dict *symbols;
    pd_jj_node *newest;
    uint32_t special_names; /* mentioned since the innermost macro began */
    bool in_loop;
    /* An unknown filter or test. One that stands under a condition is forgotten, and fails only if it is reached. */
    const pd_jj_node *unknown;
} pd_jj_parser;

/* Builds a chain through `next`. */
typedef struct {
    pd_jj_node *first, *last;
} pd_jj_chain;

void pd_jj_chain_add(pd_jj_chain *chain, pd_jj_node *node);
pd_jj_node *pd_jj_new_node(pd_jj_parser *parser, pd_jj_node_kind kind, pd_jj_node *subject);
pd_jj_node *pd_jj_new_constant(pd_jj_parser *parser, pd_jj_value value);

/* Returns the current token and reads the next. */
pd_jj_token pd_jj_advance(pd_jj_parser *parser);
/* These take the spelling of a name or of punctuation. */
bool pd_jj_at(const pd_jj_parser *parser, const char *text);
bool pd_jj_followed_by(const pd_jj_parser *parser, const char *text);
bool pd_jj_accept(pd_jj_parser *parser, const char *text);
void pd_jj_expect(pd_jj_parser *parser, const char *text);
void pd_jj_expect_kind(pd_jj_parser *parser, pd_jj_token_kind kind, const char *wanted);
_Noreturn void pd_jj_unexpected(pd_jj_parser *parser, const char *wanted);
/* Before each item in brackets: reads the comma, and returns false after the `closer`. */
bool pd_jj_more_items(pd_jj_parser *parser, const pd_jj_chain *items, const char *closer);
pd_jj_value pd_jj_parse_name(pd_jj_parser *parser);
pd_jj_node *pd_jj_parse_variable(pd_jj_parser *parser);

/* parse_expression.c */
typedef pd_jj_node *pd_jj_parse_function(pd_jj_parser *parser);
pd_jj_node *pd_jj_parse_expression(pd_jj_parser *parser);
/* An expression that leaves a following `if` alone. */
pd_jj_node *pd_jj_parse_or(pd_jj_parser *parser);
/* One item, or a tuple if commas follow it. */
pd_jj_node *pd_jj_parse_tuple(pd_jj_parser *parser, pd_jj_parse_function *parse_item);
/* From the filter's name on. */
pd_jj_node *pd_jj_parse_filter(pd_jj_parser *parser, pd_jj_node *subject);

#endif
