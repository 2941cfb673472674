/* Patterns in tokenizer.json are written for Oniguruma, and we run them on PCRE2. */
#ifndef PD_TEXT_TOKENIZER_REGEX_DIALECT_H
#define PD_TEXT_TOKENIZER_REGEX_DIALECT_H

#include "base/buffer.h"

/* Appends a PCRE2 pattern that means the same as `pattern`, which a NUL must follow. PD_UNSUPPORTED for syntax that
 * PCRE2 would silently read otherwise. */
pd_status pd_regex_translate(pd_str pattern, pd_buf *out, pd_error *err);

#endif
