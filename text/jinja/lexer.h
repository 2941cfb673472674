/* Cuts a template into tokens, and applies the rules that remove white space around tags. */
#ifndef PD_TEXT_JINJA_LEXER_H
#define PD_TEXT_JINJA_LEXER_H

#include "text/jinja/value.h"

typedef enum {
    PD_JJ_TOKEN_END,
    PD_JJ_TOKEN_TEXT,
    PD_JJ_TOKEN_OUTPUT_BEGIN,
    PD_JJ_TOKEN_OUTPUT_END,
    PD_JJ_TOKEN_TAG_BEGIN,
    PD_JJ_TOKEN_TAG_END,
    PD_JJ_TOKEN_NAME,
    PD_JJ_TOKEN_LITERAL,
    PD_JJ_TOKEN_PUNCTUATION,
} pd_jj_token_kind;

typedef struct {
    pd_jj_token_kind kind;
    uint32_t line;
    pd_str text;       /* as in the source */
    pd_jj_value value; /* of a literal */
} pd_jj_token;

/* A copy can read ahead without disturbing the original. */
typedef struct {
    pd_str source;
    size_t at;
    size_t counted; /* `line` is the line of this byte */
    uint32_t line;
    pd_jj_token_kind closer; /* the token that ends the open tag; PD_JJ_TOKEN_END outside tags */
    size_t open_brackets;
} pd_jj_lexer;

pd_jj_lexer pd_jj_lexer_new(pd_jj_run *run, pd_str source);
pd_jj_token pd_jj_lex(pd_jj_run *run, pd_jj_lexer *lexer);

/* literals.c. Read the string or number that `text` begins with, and set `*size` to its length. */
pd_jj_value pd_jj_read_string(pd_jj_run *run, pd_str text, size_t *size);
pd_jj_value pd_jj_read_number(pd_jj_run *run, pd_str text, bool allow_real, size_t *size);
/* Python's int(text, base) and float(text). PD_JJ_ABSENT if the text is no such number. */
pd_jj_value pd_jj_parse_int(pd_jj_run *run, pd_str text, int64_t base);
pd_jj_value pd_jj_parse_real(pd_jj_run *run, pd_str text);

#endif
