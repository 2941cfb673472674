/* The values of JSON Schema's "format". */
#ifndef PD_TEXT_GRAMMAR_FORMATS_H
#define PD_TEXT_GRAMMAR_FORMATS_H

#include "base/buffer.h"

typedef struct {
    const char *name;
    const char *pattern; /* for the whole string; NULL if any will do */
    unsigned max_length; /* 0 for none */
    const char *zods;    /* if Zod means something else by the name, how the pattern begins in which it says what */
} pd_format;

/* NULL for one that we do not know. */
const pd_format *pd_format_find(pd_str name);
/* Whether JSON Schema defines it, and we do not enforce it. */
bool pd_format_is_lacking(pd_str name);
/* The bits of an integer such as OpenAPI's int32, or 0 for any other format. */
int pd_format_integer_bits(pd_str name, bool *is_signed);

#endif
