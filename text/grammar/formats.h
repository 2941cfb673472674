/* The values of JSON Schema's "format". */
#ifndef PD_TEXT_GRAMMAR_FORMATS_H
#define PD_TEXT_GRAMMAR_FORMATS_H

#include "base/buffer.h"

/* False for a format that we do not know. `*pattern` is for whole strings, and NULL if any string will do. */
bool pd_format_find(pd_str name, const char **pattern);

#endif
