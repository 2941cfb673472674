/* Finds stop strings in text that arrives in pieces, and holds back text that may begin one. The first stop to be
 * completed wins, and of several that end together the longest, so the result does not depend on how the text was cut.
 * Each byte takes amortised constant time for each stop. Given whole UTF-8 characters, it gives out whole characters.
 */
#ifndef PD_TEXT_STOP_MATCHER_H
#define PD_TEXT_STOP_MATCHER_H

#include "base/buffer.h"

typedef struct pd_stop_matcher pd_stop_matcher;

#define PD_NO_STOP (-1)

/* One for each stream. Copies the stops; there may be none. PD_INVALID for one that is empty or not UTF-8.
 * With `include_stop` the text ends after the stop instead of before it, and nothing needs holding back. */
pd_status pd_stop_matcher_new(const pd_str *stops, size_t n_stops, bool include_stop, pd_stop_matcher **out,
                              pd_error *err);
void pd_stop_matcher_free(pd_stop_matcher *matcher);

/* Takes the next piece and appends to `out` the text that is now safe to send. Returns PD_NO_STOP or the index of the
 * stop that matched; after a match the rest of the piece is dropped, and later calls add nothing and return the same.
 * While `may_stop` is false (min_tokens is not reached), stops that end in this piece pass as text. */
int pd_stop_matcher_push(pd_stop_matcher *matcher, pd_str piece, bool may_stop, pd_buf *out);
/* At the end of the stream: appends what is held back, which is nothing after a match. */
void pd_stop_matcher_flush(pd_stop_matcher *matcher, pd_buf *out);

#endif
