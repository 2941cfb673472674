/* UTF-8 as Unicode defines it: no overlong forms, no surrogates, nothing above U+10FFFF. NUL is an ordinary character.
 */
#ifndef PD_BASE_UTF8_H
#define PD_BASE_UTF8_H

#include "base/buffer.h"

#include <stdint.h>

#define PD_UTF8_MAX 4                      /* bytes in a character */
#define PD_UTF8_REPLACEMENT "\xef\xbf\xbd" /* U+FFFD */

enum {
    PD_UTF8_INVALID = -1,
    PD_UTF8_INCOMPLETE = -2, /* the text ends inside a character that more bytes could finish */
};

/* Reads the character at the start of `data`, where size > 0, and returns how many bytes it takes. Where there is none,
 * `*code` is one of the values above and the result is the number of bytes that one U+FFFD stands for (at least 1). */
size_t pd_utf8_decode(const char *data, size_t size, int32_t *code);
/* Returns the number of bytes written. A surrogate or a value beyond U+10FFFF is written as U+FFFD. */
size_t pd_utf8_encode(uint32_t code, char out[PD_UTF8_MAX]);
void pd_utf8_append(pd_buf *out, uint32_t code);

/* The size of the longest prefix that is whole, valid characters. */
size_t pd_utf8_valid_prefix(pd_str text);
static inline bool pd_utf8_valid(pd_str text) { return pd_utf8_valid_prefix(text) == text.size; }
/* Appends `bytes` with U+FFFD for what is invalid, as Python's decode(errors="replace") does. */
void pd_utf8_append_lossy(pd_buf *out, pd_str bytes);

/* For "%.*s" in an error message: the start of a client's text, cut between characters. */
#define PD_QUOTED(text) pd_utf8_quoted_size(text), (text).data
static inline int pd_utf8_quoted_size(pd_str text) {
    enum { MAX_QUOTED_BYTES = 80 };
    if (text.size > MAX_QUOTED_BYTES) text.size = MAX_QUOTED_BYTES;
    return (int)pd_utf8_valid_prefix(text);
}

static inline bool pd_str_equal(pd_str a, pd_str b) {
    return a.size == b.size && (!a.size || __builtin_memcmp(a.data, b.data, a.size) == 0);
}

/* These three take valid text. */
size_t pd_utf8_count(pd_str text);
static inline bool pd_utf8_is_continuation(char byte) { return ((uint8_t)byte & 0xc0) == 0x80; }
static inline size_t pd_utf8_char_size(char lead) {
    uint8_t byte = (uint8_t)lead;
    return 1U + (byte >= 0xc0) + (byte >= 0xe0) + (byte >= 0xf0);
}

#endif
