/* Character classes and mappings, as the Rust libraries behind `tokenizers` have them. All text is valid UTF-8. */
#ifndef PD_TEXT_TOKENIZER_UNICODE_H
#define PD_TEXT_TOKENIZER_UNICODE_H

#include "base/buffer.h"

#include <stdint.h>

/* The sizes in bytes of the white space at either end. */
size_t pd_leading_space(pd_str text);
size_t pd_trailing_space(pd_str text);
/* Whether the first, or the last, character is one that \w matches. */
bool pd_starts_with_word(pd_str text);
bool pd_ends_with_word(pd_str text);

/* These append to `out`, whose `failed` the caller checks. */
void pd_lowercase(pd_str text, pd_buf *out);
void pd_strip_marks(pd_str text, pd_buf *out);
void pd_normal_form(pd_str text, bool compatibility, bool compose, pd_buf *out);

/* Byte-level vocabularies spell each of the 256 bytes as a printable character. */
void pd_spell_bytes(pd_str bytes, pd_buf *out);
/* The reverse. A spelling with a character outside that alphabet stands for itself. */
void pd_unspell_bytes(pd_str spelling, pd_buf *out);

#endif
