#include "base/math.h"
#include "base/random.h"
#include "base/utf8.h"
#include "tests/support/check.h"
#include "text/stop_matcher.h"

#include <string.h>

static bool ends_with(const char *text, size_t size, const char *ending, size_t ending_size) {
    return size >= ending_size && memcmp(text + size - ending_size, ending, ending_size) == 0;
}

typedef struct {
    pd_str stops[4];
    size_t n_stops;
    bool include_stop;
    size_t armed_from; /* a stop must end beyond this many bytes */
} rules;

/* By brute force: which stop `text` holds, and how many of its bytes may have been sent. */
static int expect(const rules *r, pd_str text, size_t *n_sent) {
    for (size_t end = r->armed_from + 1; end <= text.size; end++) {
        int found = PD_NO_STOP;
        for (size_t i = 0; i < r->n_stops; i++)
            if (ends_with(text.data, end, r->stops[i].data, r->stops[i].size) &&
                (found == PD_NO_STOP || r->stops[i].size > r->stops[found].size))
                found = (int)i;
        if (found == PD_NO_STOP) continue;
        *n_sent = r->include_stop ? end : end - r->stops[found].size;
        return found;
    }
    *n_sent = text.size;
    for (size_t i = 0; i < r->n_stops && !r->include_stop; i++)
        for (size_t size = 1; size < r->stops[i].size; size++)
            if (ends_with(text.data, text.size, r->stops[i].data, size)) *n_sent = PD_MIN(*n_sent, text.size - size);
    return PD_NO_STOP;
}

static pd_str random_text(pd_rng *rng, uint32_t n_chars) {
    static const char *const alphabet[] = {"a", "a", "b", "é", "è"};
    char *text = check_alloc(n_chars + 1, PD_UTF8_MAX), *end = text;
    while (n_chars--) end = stpcpy(end, alphabet[pd_rng_below(rng, PD_COUNT(alphabet))]);
    return pd_str_of(text);
}

static void check_stream(pd_rng *rng) {
    rules r = {.n_stops = pd_rng_below(rng, PD_COUNT(r.stops) + 1), .include_stop = pd_rng_below(rng, 4) == 0};
    for (size_t i = 0; i < r.n_stops; i++) r.stops[i] = random_text(rng, 1 + pd_rng_below(rng, 6));
    pd_stop_matcher *matcher;
    CHECK_OK(pd_stop_matcher_new(r.stops, r.n_stops, r.include_stop, &matcher, &check_error));

    pd_buf text = {0}, sent = {0};
    int found = PD_NO_STOP;
    size_t n_sent = 0;
    for (uint32_t i = 0, n_unarmed = pd_rng_below(rng, 4); i < 12; i++) {
        pd_str piece = random_text(rng, pd_rng_below(rng, 5));
        pd_buf_append(&text, piece.data, piece.size);
        if (i < n_unarmed) r.armed_from = text.size;
        found = pd_stop_matcher_push(matcher, piece, i >= n_unarmed, &sent);
        CHECK_EQ(found, expect(&r, pd_buf_str(&text), &n_sent));
        CHECK_EQ(sent.size, n_sent);
        CHECK(pd_utf8_valid(pd_buf_str(&sent)));
    }
    pd_stop_matcher_flush(matcher, &sent);
    if (found != PD_NO_STOP) pd_buf_truncate(&text, n_sent);
    CHECK_STR(pd_buf_str(&sent).data, pd_buf_str(&text).data);
    pd_buf_free(&text);
    pd_buf_free(&sent);
    pd_stop_matcher_free(matcher);
}

TEST(agrees_with_brute_force_after_every_piece) {
    for (unsigned seed = 0; seed < 3000; seed++) {
        check_context("seed %u", seed);
        check_stream(&(pd_rng){.seed = seed});
    }
}

TEST(refuses_an_empty_or_invalid_stop) {
    pd_stop_matcher *matcher;
    CHECK_EQ(pd_stop_matcher_new(&(pd_str){"", 0}, 1, false, &matcher, &check_error), PD_INVALID);
    CHECK_CONTAINS(check_error.message, "empty");
    CHECK_EQ(pd_stop_matcher_new(&(pd_str){"\xc3", 1}, 1, false, &matcher, &check_error), PD_INVALID);
    CHECK_CONTAINS(check_error.message, "UTF-8");
}
