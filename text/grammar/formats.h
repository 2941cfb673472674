/* The values of JSON Schema's "format". */
#ifndef PD_TEXT_GRAMMAR_FORMATS_H
#define PD_TEXT_GRAMMAR_FORMATS_H

#include "base/buffer.h"

typedef struct {
    const char *name;
    const char *pattern;    /* for the whole string; NULL if any will do */
    unsigned max_length;    /* 0 for none */
    bool yields_to_pattern; /* Zod means something else by the name, and says what in a pattern */
} pd_format;

/* NULL for one that we do not know. */
const pd_format *pd_format_find(pd_str name);

#endif
