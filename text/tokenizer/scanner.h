/* A cursor over JSON text, for the two huge values of tokenizer.json. A tree of the vocabulary and the merges would
 * take six times the file's size and most of the loading time; everything else in the file goes to jansson. */
#ifndef PD_TEXT_TOKENIZER_SCANNER_H
#define PD_TEXT_TOKENIZER_SCANNER_H

#include "base/buffer.h"

#include <stdint.h>

/* After a syntax error `failed` is set, `at` stays where it happened, and every call does nothing. */
typedef struct {
    const char *at, *end;
    bool failed;
} pd_scanner;

static inline pd_scanner pd_scanner_of(pd_str text) { return (pd_scanner){text.data, text.data + text.size, false}; }

/* Takes `mark` if it comes next. */
bool pd_scan_accept(pd_scanner *scanner, char mark);
void pd_scan_expect(pd_scanner *scanner, char mark);
/* Whether an array or object, opened by the caller, has an item number `index`. Takes the comma or `closer`. */
bool pd_scan_has_item(pd_scanner *scanner, size_t index, char closer);
/* Appends a string's contents. */
void pd_scan_string(pd_scanner *scanner, pd_buf *out);
uint32_t pd_scan_unsigned(pd_scanner *scanner);
/* Passes over a value, checking no more than that its brackets and quotes close, and returns its text. */
pd_str pd_scan_skip(pd_scanner *scanner);

#endif
