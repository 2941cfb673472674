/* A state machine over single bytes, which is why the cuts between feeds cannot matter. No byte is read more than a
 * few times: what turns out not to be a marker or a call is released, never scanned again. */
#include "text/reply_parser.h"

#include "base/math.h"
#include "text/call_reader.h"

#include <stdlib.h>
#include <string.h>

typedef enum { THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE, PYTHON_TAG, N_MARKERS } marker;

/* Each has "<" as its first byte and nowhere else. */
static const char *const MARKERS[N_MARKERS] = {"<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"};

typedef enum { IN_REASONING, IN_CONTENT, IN_CALL, BEFORE_CALL_CLOSE } phase;

struct pd_reply_parser {
    pd_reply_format format;
    phase phase;
    bool may_open_reasoning; /* nothing but white space has come */
    bool skips_newlines;     /* just after <think> or </think> */
    bool has_content, follows_call;
    pd_str marker_start; /* the part of a marker that has been matched */
    pd_buf held;         /* white space that may prove to be a separator, then any call that may prove malformed */

    pd_call_reader call;
    bool is_announced;
    uint32_t n_calls;

    pd_buf events, event_text; /* of one feed; the events get their pointers when it ends */
};

static bool uses(pd_reply_format format, marker which) {
    if (which == THINK_OPEN || which == THINK_CLOSE) return format.reasoning == PD_REASONING_THINK_TAGS;
    return format.tools == (which == PYTHON_TAG ? PD_TOOLS_LLAMA3_JSON : PD_TOOLS_HERMES);
}

bool pd_reply_is_marker(pd_reply_format format, pd_str token) {
    for (marker which = 0; which < N_MARKERS; which++)
        if (uses(format, which) && pd_str_is(token, MARKERS[which])) return true;
    return false;
}

static const char *find(const char *start, const char *end, const char *text) {
    return memmem(start, (size_t)(end - start), text, strlen(text));
}

/* A <think> in a user's message must not count, so one that is not at the very end has to follow the assistant's
 * header directly, with no other header after it. */
bool pd_reply_starts_in_reasoning(pd_reply_format format, pd_str prompt) {
    enum { HEADER_SIZE = 32 };
    if (!uses(format, THINK_OPEN) || !prompt.size) return false;
    const char *open = NULL, *end = prompt.data + prompt.size;
    for (const char *at = prompt.data; (at = find(at, end, MARKERS[THINK_OPEN])); at++) open = at;
    if (!open) return false;
    const char *rest = open + strlen(MARKERS[THINK_OPEN]);
    while (rest < end && pd_json_is_space(*rest)) rest++;
    if (rest == end) return true;
    const char *header = open - PD_MIN(open - prompt.data, HEADER_SIZE);
    return (find(header, open, "assistant") || find(header, open, "Assistant")) &&
           !find(rest, end, MARKERS[THINK_CLOSE]) && !find(rest, end, "<|") && !find(rest, end, "<｜");
}

pd_thinking pd_reply_thinking(pd_reply_format format, pd_str prompt) {
    if (!uses(format, THINK_OPEN)) return PD_THINKING_NEVER;
    if (pd_reply_starts_in_reasoning(format, prompt)) return PD_THINKING_STARTED;
    while (prompt.size && pd_json_is_space(prompt.data[prompt.size - 1])) prompt.size--;
    size_t size = PD_MIN(strlen(MARKERS[THINK_CLOSE]), prompt.size);
    pd_str last = {prompt.data + prompt.size - size, size};
    return pd_str_is(last, MARKERS[THINK_CLOSE]) ? PD_THINKING_NEVER : PD_THINKING_OPTIONAL;
}

pd_reply_parser *pd_reply_parser_new(pd_reply_format format, bool starts_in_reasoning) {
    pd_reply_parser *parser = calloc(1, sizeof *parser);
    if (!parser) return NULL;
    parser->format = format;
    parser->may_open_reasoning = uses(format, THINK_OPEN);
    parser->skips_newlines = starts_in_reasoning && parser->may_open_reasoning;
    parser->phase = parser->skips_newlines ? IN_REASONING : IN_CONTENT;
    return parser;
}

void pd_reply_parser_free(pd_reply_parser *parser) {
    if (!parser) return;
    pd_buf_free(&parser->held);
    pd_buf_free(&parser->events);
    pd_buf_free(&parser->event_text);
    pd_call_reader_free(&parser->call);
    free(parser);
}

static void emit(pd_reply_parser *parser, pd_reply_kind kind, pd_str text) {
    if (!text.size) return;
    pd_buf_append(&parser->event_text, text.data, text.size);
    pd_reply_event *last =
        parser->events.size ? (pd_reply_event *)(parser->events.data + parser->events.size) - 1 : NULL;
    if (last && last->kind == kind) {
        last->text.size += text.size;
        return;
    }
    pd_reply_event event = {kind, kind >= PD_REPLY_CALL_NAME ? parser->n_calls - 1 : 0, {NULL, text.size}};
    pd_buf_append(&parser->events, &event, sizeof event);
}

static void release(pd_reply_parser *parser, pd_reply_kind kind, pd_buf *text) {
    emit(parser, kind, pd_buf_str(text));
    pd_buf_truncate(text, 0);
}

static void release_call(pd_reply_parser *parser) {
    if (!parser->is_announced) {
        parser->is_announced = true;
        parser->n_calls++;
        emit(parser, PD_REPLY_CALL_NAME, pd_buf_str(&parser->call.name));
    }
    release(parser, PD_REPLY_CALL_ARGUMENTS, &parser->call.arguments);
    pd_buf_truncate(&parser->held, 0);
}

static void begin_call(pd_reply_parser *parser, const char *opener) {
    pd_buf_puts(&parser->held, opener);
    pd_call_reader_start(&parser->call, parser->format.tools != PD_TOOLS_HERMES);
    parser->is_announced = parser->may_open_reasoning = false;
    parser->phase = IN_CALL;
}

static void end_call(pd_reply_parser *parser) {
    release_call(parser);
    parser->follows_call = true;
    parser->phase = IN_CONTENT;
}

static void abandon_call(pd_reply_parser *parser) {
    release(parser, PD_REPLY_CONTENT, &parser->held);
    parser->has_content = true;
    parser->follows_call = false;
    parser->phase = IN_CONTENT;
}

/* Text that is neither a marker nor a separator. */
static void take_plain(pd_reply_parser *parser, pd_str text) {
    if (parser->phase == BEFORE_CALL_CLOSE) abandon_call(parser);
    if (parser->follows_call && !parser->has_content) pd_buf_truncate(&parser->held, 0);
    pd_reply_kind kind = parser->phase == IN_REASONING ? PD_REPLY_REASONING : PD_REPLY_CONTENT;
    release(parser, kind, &parser->held);
    emit(parser, kind, text);
    parser->has_content |= kind == PD_REPLY_CONTENT;
    parser->may_open_reasoning = parser->follows_call = false;
}

static bool expects(const pd_reply_parser *parser, marker which) {
    if (!uses(parser->format, which)) return false;
    if (which == THINK_OPEN) return parser->may_open_reasoning;
    if (which == THINK_CLOSE) return parser->phase == IN_REASONING;
    return which == CALL_CLOSE ? parser->phase == BEFORE_CALL_CLOSE : parser->phase != IN_REASONING;
}

static void take_marker(pd_reply_parser *parser, marker which) {
    if (which == THINK_OPEN || which == THINK_CLOSE) {
        pd_buf_truncate(&parser->held, 0);
        parser->phase = which == THINK_OPEN ? IN_REASONING : IN_CONTENT;
        parser->may_open_reasoning = false;
        parser->skips_newlines = true;
        return;
    }
    if (parser->phase == BEFORE_CALL_CLOSE) end_call(parser);
    if (which != CALL_CLOSE) begin_call(parser, MARKERS[which]);
}

static bool extend_marker(pd_reply_parser *parser, char byte) {
    pd_str start = parser->marker_start;
    if (!start.size && byte != '<') return false;
    for (marker which = 0; which < N_MARKERS; which++) {
        const char *text = MARKERS[which];
        if (!expects(parser, which) || (start.size && strncmp(text, start.data, start.size) != 0) ||
            text[start.size] != byte)
            continue;
        bool is_whole = !text[start.size + 1];
        parser->marker_start = (pd_str){text, is_whole ? 0 : start.size + 1};
        if (is_whole) take_marker(parser, which);
        return true;
    }
    return false;
}

static void abandon_marker(pd_reply_parser *parser) {
    if (parser->marker_start.size) take_plain(parser, parser->marker_start);
    parser->marker_start.size = 0;
}

static bool may_be_separator(const pd_reply_parser *parser, char byte) {
    if (parser->phase == IN_REASONING) return byte == '\n';
    if (parser->follows_call && parser->format.tools == PD_TOOLS_LLAMA3_JSON && (byte == ';' || byte == ','))
        return true;
    return pd_json_is_space(byte) && (parser->may_open_reasoning || parser->format.tools != PD_TOOLS_NONE);
}

/* Returns false if the byte ends the call without being part of it. */
static bool take_call_byte(pd_reply_parser *parser, char byte) {
    pd_call_progress progress = pd_call_reader_feed(&parser->call, byte);
    if (progress == PD_CALL_MALFORMED) {
        abandon_call(parser);
        return false;
    }
    pd_buf_putc(&parser->held, byte);
    if (parser->is_announced || (parser->call.name.size && parser->call.arguments.size > PD_REPLY_CHECKED_SIZE))
        release_call(parser);
    if (progress == PD_CALL_COMPLETE && parser->call.is_untagged)
        end_call(parser);
    else if (progress == PD_CALL_COMPLETE)
        parser->phase = BEFORE_CALL_CLOSE;
    return true;
}

static void take_byte(pd_reply_parser *parser, char byte) {
    if (parser->phase == IN_CALL && take_call_byte(parser, byte)) return;
    if (parser->skips_newlines && byte == '\n') return;
    parser->skips_newlines = false;
    if (extend_marker(parser, byte)) return;
    abandon_marker(parser);
    if (extend_marker(parser, byte)) return;
    bool awaits_bare_call = parser->format.tools == PD_TOOLS_LLAMA3_JSON && parser->phase == IN_CONTENT &&
                            (!parser->has_content || parser->follows_call);
    if (awaits_bare_call && byte == '{') {
        begin_call(parser, "");
        take_call_byte(parser, byte);
    } else if (may_be_separator(parser, byte)) {
        pd_buf_putc(&parser->held, byte);
    } else {
        take_plain(parser, (pd_str){&byte, 1});
    }
}

static void finish(pd_reply_parser *parser) {
    if (parser->phase == BEFORE_CALL_CLOSE) {
        parser->marker_start.size = 0; /* the closing tag is missing or cut short, but the call is whole */
        end_call(parser);
    }
    if (parser->phase == IN_CALL) abandon_call(parser);
    abandon_marker(parser);
    if (parser->phase == IN_CONTENT && !parser->follows_call) release(parser, PD_REPLY_CONTENT, &parser->held);
}

pd_status pd_reply_parser_feed(pd_reply_parser *parser, pd_str text, bool is_last, const pd_reply_event **events,
                               size_t *n_events) {
    pd_buf_truncate(&parser->events, 0);
    pd_buf_truncate(&parser->event_text, 0);
    for (size_t i = 0; i < text.size; i++) take_byte(parser, text.data[i]);
    if (is_last) finish(parser);
    if (parser->events.failed || parser->event_text.failed || parser->held.failed ||
        pd_call_reader_out_of_memory(&parser->call))
        return PD_NO_MEMORY;
    pd_reply_event *made = (pd_reply_event *)parser->events.data;
    *events = made;
    *n_events = parser->events.size / sizeof *made;
    for (size_t i = 0, offset = 0; i < *n_events; offset += made[i++].text.size)
        made[i].text.data = parser->event_text.data + offset;
    return PD_OK;
}

uint32_t pd_reply_parser_n_calls(const pd_reply_parser *parser) { return parser->n_calls; }
