/* Python's operators, and Jinja's rules for `.` and `[]`. */
#ifndef PD_TEXT_JINJA_OPERATORS_H
#define PD_TEXT_JINJA_OPERATORS_H

#include "text/jinja/value.h"

typedef enum {
    PD_JJ_EQUAL,
    PD_JJ_NOT_EQUAL,
    PD_JJ_LESS,
    PD_JJ_LESS_EQUAL,
    PD_JJ_GREATER,
    PD_JJ_GREATER_EQUAL,
    PD_JJ_IN,
    PD_JJ_NOT_IN,
    PD_JJ_ADD,
    PD_JJ_SUBTRACT,
    PD_JJ_JOIN,
    PD_JJ_MULTIPLY,
    PD_JJ_DIVIDE,
    PD_JJ_FLOOR_DIVIDE,
    PD_JJ_MODULO,
    PD_JJ_POWER,
} pd_jj_operator;

const char *pd_jj_operator_spelling(pd_jj_operator op);
pd_jj_value pd_jj_operate(pd_jj_run *run, pd_jj_operator op, pd_jj_value a, pd_jj_value b);
pd_jj_value pd_jj_negate(pd_jj_run *run, pd_jj_value number);
/* The integer part. */
pd_jj_value pd_jj_truncate(pd_jj_run *run, double real);
/* A list of exactly `count` items. */
pd_jj_value pd_jj_unpack(pd_jj_run *run, pd_jj_value iterable, size_t count);

#define PD_JJ_NOT_FOUND SIZE_MAX
/* The byte at which `needle` first or last occurs. */
size_t pd_jj_find(pd_jj_run *run, pd_str text, pd_str needle);
size_t pd_jj_find_last(pd_jj_run *run, pd_str text, pd_str needle);

/* access.c. `object.name` tries an attribute and then an item, `object[key]` the other way round, and the attr filter
 * only an attribute. What is missing is undefined. */
pd_jj_value pd_jj_get_attribute(pd_jj_run *run, pd_jj_value object, pd_jj_value name);
pd_jj_value pd_jj_get_item(pd_jj_run *run, pd_jj_value object, pd_jj_value key);
pd_jj_value pd_jj_get_own_attribute(pd_jj_run *run, pd_jj_value object, pd_jj_value name);
/* Bounds that are not given have their defaults. */
pd_jj_value pd_jj_slice(pd_jj_run *run, pd_jj_value object, pd_jj_value start, pd_jj_value stop, pd_jj_value step);
/* The first `count` characters of a string. */
pd_jj_value pd_jj_head(pd_jj_run *run, pd_jj_value string, int64_t count);

/* format.c: `pattern % values`. */
pd_jj_value pd_jj_percent_format(pd_jj_run *run, pd_jj_value pattern, pd_jj_value values);

#endif
