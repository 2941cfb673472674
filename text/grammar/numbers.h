/* The ways to write the numbers of a range. */
#ifndef PD_TEXT_GRAMMAR_NUMBERS_H
#define PD_TEXT_GRAMMAR_NUMBERS_H

#include "text/grammar/language.h"

enum { PD_MAX_DIVISOR = 1000 };

typedef struct {
    long double value; /* holds every int64_t and every double; infinite if there is no bound */
    bool is_exclusive;
} pd_bound;

typedef struct {
    pd_bound low, high;
    bool has_fractions;
    uint32_t divisor; /* 0 for none; with one, there are no fractions */
} pd_number_range;

bool pd_number_range_has(const pd_number_range *range, long double value);
/* Each text is in the range also once it has been rounded to a double. Runs of digits are bounded, so that a model
 * cannot lose itself in one. */
pd_language pd_number_range_language(pd_languages *pool, const pd_number_range *range);

#endif
