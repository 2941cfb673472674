/* One Knuth-Morris-Pratt automaton for each stop. What is held back is always the start of some stop, so it needs no
 * buffer of its own. */
#include "text/stop_matcher.h"

#include "base/math.h"
#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    pd_str text;
    uint32_t *border; /* border[n]: the longest proper prefix of the first n bytes that is also their suffix */
    uint32_t matched; /* the stream ends with this many of the stop's bytes */
} stop;

struct pd_stop_matcher {
    bool include_stop;
    int found;
    pd_str held;
    size_t n_stops;
    stop stops[]; /* followed by their borders, then their texts */
};

static uint32_t advance(const stop *s, uint32_t matched, char byte) {
    while (matched && (matched == s->text.size || s->text.data[matched] != byte)) matched = s->border[matched];
    return matched + (s->text.data[matched] == byte);
}

pd_status pd_stop_matcher_new(const pd_str *stops, size_t n_stops, bool include_stop, pd_stop_matcher **out,
                              pd_error *err) {
    size_t total = 0;
    for (size_t i = 0; i < n_stops; i++) {
        if (!stops[i].size) return pd_fail(err, PD_INVALID, "a stop string is empty");
        if (!pd_utf8_valid(stops[i])) return pd_fail(err, PD_INVALID, "a stop string is not valid UTF-8");
        total += stops[i].size;
        if (total > INT32_MAX) return pd_fail(err, PD_INVALID, "the stop strings are too long");
    }
    pd_stop_matcher *matcher =
        calloc(1, sizeof *matcher + n_stops * sizeof(stop) + (total + n_stops) * sizeof(uint32_t) + total);
    if (!matcher) return pd_fail_no_memory(err);
    *matcher = (pd_stop_matcher){include_stop, PD_NO_STOP, {"", 0}, n_stops};

    uint32_t *borders = (uint32_t *)(matcher->stops + n_stops);
    char *texts = (char *)(borders + total + n_stops);
    for (size_t i = 0; i < n_stops; i++) {
        size_t size = stops[i].size;
        stop *s = &matcher->stops[i];
        *s = (stop){.text = {memcpy(texts, stops[i].data, size), size}, .border = borders};
        for (size_t n = 1; n < size; n++) borders[n + 1] = advance(s, borders[n], texts[n]);
        borders += size + 1;
        texts += size;
    }
    *out = matcher;
    return PD_OK;
}

void pd_stop_matcher_free(pd_stop_matcher *matcher) { free(matcher); }

/* Returns the longest stop that ends with this byte. */
static int step(pd_stop_matcher *matcher, char byte) {
    int longest = PD_NO_STOP;
    for (size_t i = 0; i < matcher->n_stops; i++) {
        stop *s = &matcher->stops[i];
        s->matched = advance(s, s->matched, byte);
        if (s->matched < s->text.size) continue;
        if (longest == PD_NO_STOP || s->text.size > matcher->stops[longest].text.size) longest = (int)i;
    }
    return longest;
}

static pd_str longest_unfinished_stop(const pd_stop_matcher *matcher) {
    pd_str longest = {"", 0};
    for (size_t i = 0; i < matcher->n_stops; i++) {
        const stop *s = &matcher->stops[i];
        size_t size = s->matched == s->text.size ? s->border[s->matched] : s->matched;
        if (size > longest.size) longest = (pd_str){s->text.data, size};
    }
    return longest;
}

int pd_stop_matcher_push(pd_stop_matcher *matcher, pd_str piece, bool may_stop, pd_buf *out) {
    if (matcher->found != PD_NO_STOP) return matcher->found;
    size_t taken = 0;
    while (taken < piece.size && matcher->found == PD_NO_STOP) {
        int ended = step(matcher, piece.data[taken++]);
        if (may_stop) matcher->found = ended;
    }

    bool found = matcher->found != PD_NO_STOP;
    pd_str withheld = {"", 0};
    if (!matcher->include_stop)
        withheld = found ? matcher->stops[matcher->found].text : longest_unfinished_stop(matcher);

    size_t released = matcher->held.size + taken - withheld.size;
    size_t from_held = PD_MIN(released, matcher->held.size);
    pd_buf_append(out, matcher->held.data, from_held);
    pd_buf_append(out, piece.data, released - from_held);
    matcher->held = found ? (pd_str){"", 0} : withheld;
    return matcher->found;
}

void pd_stop_matcher_flush(pd_stop_matcher *matcher, pd_buf *out) {
    pd_buf_append(out, matcher->held.data, matcher->held.size);
    matcher->held.size = 0;
    for (size_t i = 0; i < matcher->n_stops; i++) matcher->stops[i].matched = 0;
}
