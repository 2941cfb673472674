#include "base/math.h"
#include "client/core/events.h"
#include "tests/support/check.h"

TEST(events_are_the_same_however_the_body_is_cut) {
    pd_str body = pd_str_of(": a comment\n\ndata: one\n\nevent: x\r\ndata:two\r\ndata:  lines\r\n\r\n"
                            "data\r\rdatum: no\ndata2: no\n\ndata: [DONE]\n\ndata: unfinished\n");
    for (size_t step = 1; step <= body.size; step++) {
        check_context("pieces of %zu", step);
        pd_event_reader reader = {0};
        pd_buf seen = {0};
        for (size_t at = 0; at < body.size; at += step) {
            for (pd_str piece = {body.data + at, PD_MIN(step, body.size - at)}, data; piece.size;) {
                CHECK_OK(pd_event_next(&reader, &piece, 100, &data, &check_error));
                if (data.data) pd_buf_printf(&seen, "<%s>", data.data);
            }
        }
        CHECK_STR(seen.data, "<one><two\n lines><><[DONE]>");
        pd_buf_free(&seen);
        pd_event_reader_free(&reader);
    }
}

TEST(an_endless_event_is_refused) {
    pd_event_reader reader = {0};
    pd_str input = pd_str_of("data: 123\ndata: 456\ndata: 789\n"), data;
    CHECK_EQ(pd_event_next(&reader, &input, 16, &data, NULL), PD_TOO_LARGE);
    pd_event_reader_free(&reader);
}
