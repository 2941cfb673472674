/* Python's classes and cases of characters, over valid UTF-8. */
#ifndef PD_TEXT_JINJA_UNICODE_H
#define PD_TEXT_JINJA_UNICODE_H

#include "text/jinja/value.h"

/* Return the character after or before `*at`, and move past it. */
uint32_t pd_jj_next_char(pd_str text, size_t *at);
uint32_t pd_jj_previous_char(pd_str text, size_t *at);
/* The first place from `at` on, or the last one up to `at`, that borders on no more white space. */
size_t pd_jj_skip_space(pd_str text, size_t at);
size_t pd_jj_skip_space_back(pd_str text, size_t at);

bool pd_jj_is_space(uint32_t code);
bool pd_jj_is_line_break(uint32_t code);
bool pd_jj_is_printable(uint32_t code);
bool pd_jj_is_alpha(uint32_t code);
bool pd_jj_is_decimal(uint32_t code);
bool pd_jj_is_digit(uint32_t code);
bool pd_jj_is_numeric(uint32_t code);
bool pd_jj_is_alnum(uint32_t code);
bool pd_jj_is_word(uint32_t code);

typedef enum { PD_JJ_LOWER, PD_JJ_UPPER, PD_JJ_TITLE, PD_JJ_CAPITALIZE, PD_JJ_SWAPCASE, PD_JJ_CASEFOLD } pd_jj_case;
pd_jj_value pd_jj_change_case(pd_jj_run *run, pd_jj_value string, pd_jj_case wanted);
/* islower, isupper or istitle. */
bool pd_jj_has_case(pd_jj_run *run, pd_str text, pd_jj_case wanted);

#endif
