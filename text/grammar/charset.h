/* Sets of code points, for the classes of a regular expression. */
#ifndef PD_TEXT_GRAMMAR_CHARSET_H
#define PD_TEXT_GRAMMAR_CHARSET_H

#include "text/grammar/language.h"

typedef struct {
    uint32_t low, high;
} pd_code_range;

typedef PD_VECTOR(pd_code_range) pd_charset;

/* Validators disagree on \d, \w, \s and the dot. JavaScript reads them narrowly, and Python and Rust widely. */
typedef enum { PD_DIALECT_NARROW, PD_DIALECT_WIDE } pd_dialect;

void pd_charset_add(pd_work *work, pd_charset *set, uint32_t low, uint32_t high);
/* `letter` is d, w, s or the dot. */
void pd_charset_add_shorthand(pd_work *work, pd_charset *set, char letter, pd_dialect dialect);
/* A general category, such as L or Lu. False for any other name. */
bool pd_charset_add_category(pd_work *work, pd_charset *set, pd_str name);
/* Frees `other`. */
void pd_charset_absorb(pd_work *work, pd_charset *set, pd_charset other);

/* Both leave the ranges ascending and apart. */
void pd_charset_merge(pd_work *work, pd_charset *set);
void pd_charset_invert(pd_work *work, pd_charset *set);

#endif
