/* A model's reply and two stop strings. Whole or in pieces, the reply must give the same results. */
#include "base/math.h"
#include "base/utf8.h"
#include "tests/fuzz/fuzz.h"
#include "text/reply_parser.h"
#include "text/stop_matcher.h"

static pd_str next_piece(pd_str *text, size_t least_size) {
    size_t size = PD_MIN(least_size, text->size);
    while (size < text->size && pd_utf8_is_continuation(text->data[size])) size++;
    pd_str piece = {text->data, size};
    *text = (pd_str){text->data + size, text->size - size};
    return piece;
}

/* Writes the events' texts, with a heading wherever the kind or the call changes. */
static pd_buf parse(pd_reply_format format, bool in_reasoning, pd_str text, size_t piece_size) {
    pd_buf log = {0};
    pd_reply_parser *parser = pd_reply_parser_new(format, in_reasoning);
    int64_t last_heading = -1;
    do {
        const pd_reply_event *events;
        size_t n_events;
        pd_str piece = next_piece(&text, piece_size);
        PD_ASSERT(pd_reply_parser_feed(parser, piece, text.size == 0, &events, &n_events) == PD_OK);
        for (const pd_reply_event *event = events; n_events--; event++) {
            PD_ASSERT(event->text.size && pd_utf8_valid(event->text));
            int64_t heading = event->kind + (event->kind >= PD_REPLY_CALL_NAME ? 4LL * event->call_index : 0);
            if (heading != last_heading) pd_buf_printf(&log, "\xff%ld ", heading);
            last_heading = heading;
            pd_buf_append(&log, event->text.data, event->text.size);
        }
    } while (text.size);
    pd_reply_parser_free(parser);
    return log;
}

static pd_buf cut_at_stop(const pd_str stops[2], pd_str text, size_t piece_size) {
    pd_buf kept = {0};
    pd_stop_matcher *matcher = NULL;
    pd_error err = {0};
    if (!fuzz_accepted(pd_stop_matcher_new(stops, 2, text.size % 2, &matcher, &err), &err)) return kept;
    while (text.size) pd_stop_matcher_push(matcher, next_piece(&text, piece_size), true, &kept);
    pd_stop_matcher_flush(matcher, &kept);
    pd_stop_matcher_free(matcher);
    PD_ASSERT(pd_utf8_valid(pd_buf_str(&kept)));
    return kept;
}

static void check_same(pd_buf whole, pd_buf pieced) {
    fuzz_check_equal(&whole, &pieced);
    pd_buf_free(&whole);
    pd_buf_free(&pieced);
}

void fuzz_one(pd_str input) {
    pd_str text = fuzz_next_part(&input), stops[2];
    for (size_t i = 0; i < PD_COUNT(stops); i++) stops[i] = fuzz_next_part(&input);
    text.size = pd_utf8_valid_prefix(text);
    size_t piece_size = 1 + text.size % 5;
    bool in_reasoning = text.size % 3 == 0;
    for (pd_tool_format tools = PD_TOOLS_NONE; tools <= PD_TOOLS_LLAMA3_JSON; tools++) {
        pd_reply_format format = {tools, PD_REASONING_THINK_TAGS};
        check_same(parse(format, in_reasoning, text, SIZE_MAX), parse(format, in_reasoning, text, piece_size));
    }
    check_same(cut_at_stop(stops, text, SIZE_MAX), cut_at_stop(stops, text, piece_size));
}
