/* HTTP/1.1 calls, one at a time on each connection. */
#include "client/core/internal.h"

#include "base/json_reader.h"
#include "base/math.h"
#include "client/core/events.h"

#include <jansson.h>
#include <llhttp.h>
#include <string.h>

enum { MAX_ERROR_BODY = 16 << 10 };

typedef struct http_link http_link;

typedef struct {
    pd_call base;
    pd_channel *channel;
    http_link *link; /* NULL once the call has left it */
    bool wants_events, has_reply;
} http_call;

struct http_link {
    pd_link base;
    llhttp_t parser;
    pd_event_reader events;
    http_call *call; /* NULL while idle */
    bool is_reused;
};

static void send_request(http_call *call, bool may_reuse);

static http_call *take_call(http_link *link) {
    http_call *call = link->call;
    if (call) call->link = NULL;
    link->call = NULL;
    return call;
}

static void abandon(pd_call *base) {
    http_link *link = ((http_call *)base)->link;
    if (!link) return;
    take_call(link);
    pd_link_close(&link->base, PD_CANCELLED, "cancelled");
}

static pd_status status_of(int code) {
    switch (code) {
    case 401:
    case 403: return PD_UNAUTHENTICATED;
    case 404: return PD_NOT_FOUND;
    case 408:
    case 504: return PD_TIMEOUT;
    case 413: return PD_TOO_LARGE;
    case 429: return PD_BUSY;
    case 502:
    case 503: return PD_UNAVAILABLE;
    default: return code / 100 == 4 ? PD_INVALID : PD_INTERNAL;
    }
}

static void end_with_reply(pd_call *call, int code) {
    if (code / 100 == 2) {
        pd_call_end(call, &(pd_error){PD_OK, ""});
        return;
    }
    pd_str body = pd_buf_str(&call->input);
    json_t *json;
    pd_json_read(body, 0, &json, NULL);
    const char *message = json_string_value(json_object_get(json_object_get(json, "error"), "message"));
    if (!message) message = body.data;
    int length = (int)strcspn(message, "\r\n");
    pd_call_fail(call, status_of(code), "HTTP %d%s%.*s", code, length ? ": " : "", length, message);
    json_decref(json);
}

static void deliver_events(http_link *link, pd_call *call, pd_str bytes) {
    while (bytes.size && !call->ended) {
        pd_error err;
        pd_str data;
        if (pd_event_next(&link->events, &bytes, PD_MAX_REPLY_MESSAGE, &data, &err) != PD_OK)
            pd_call_end(call, &err);
        else if (data.data)
            call->handler.on_data(call->handler.context, data);
    }
}

static int on_body(llhttp_t *parser, const char *bytes, size_t size) {
    http_link *link = parser->data;
    if (!link->call) return 0;
    pd_call *call = &link->call->base;
    if (parser->status_code / 100 != 2)
        pd_buf_append(&call->input, bytes, PD_MIN(size, MAX_ERROR_BODY - call->input.size));
    else if (link->call->wants_events)
        deliver_events(link, call, (pd_str){bytes, size});
    else
        call->handler.on_data(call->handler.context, (pd_str){bytes, size});
    return 0;
}

static int on_message_complete(llhttp_t *parser) {
    http_link *link = parser->data;
    if (parser->status_code / 100 == 1 || !link->call) return 0;
    end_with_reply(&take_call(link)->base, parser->status_code);
    pd_event_reader_free(&link->events);
    link->events = (pd_event_reader){0};
    if (!link->base.channel) return 0;
    /* After an early refusal, the rest of the request would be taken for the start of the next. */
    if (!llhttp_should_keep_alive(parser) || pd_link_has_unsent(&link->base)) {
        pd_link_close(&link->base, PD_CANCELLED, "done");
        return 0;
    }
    link->is_reused = true;
    LIST_REMOVE(&link->base, peers);
    LIST_INSERT_HEAD(&link->base.channel->idle_http_links, &link->base, peers);
    return 0;
}

static void on_bytes(pd_link *base, pd_str bytes) {
    http_link *link = (http_link *)base;
    if (!link->call) {
        pd_link_close(base, PD_UNAVAILABLE, "a reply to nothing");
        return;
    }
    link->call->has_reply = true;
    if (llhttp_execute(&link->parser, bytes.data, bytes.size) != HPE_OK)
        pd_link_close(base, PD_UNAVAILABLE, "the reply is not HTTP/1.1: %s", llhttp_get_error_reason(&link->parser));
}

static void on_closed(pd_link *base, const pd_error *cause) {
    http_link *link = (http_link *)base;
    if (base->ended_cleanly) llhttp_finish(&link->parser); /* a body without a length ends here */
    http_call *call = take_call(link);
    if (!call) return;
    /* The server may have closed an idle connection just as the request left. */
    if (link->is_reused && !call->has_reply && cause->status == PD_UNAVAILABLE)
        send_request(call, false);
    else
        pd_call_end(&call->base, cause);
}

static void release(pd_link *base) { pd_event_reader_free(&((http_link *)base)->events); }

static http_link *find_link(pd_channel *channel, bool may_reuse, pd_error *err) {
    static const pd_link_protocol protocol = {on_bytes, on_closed, release, "http/1.1"};
    static const llhttp_settings_t settings = {.on_body = on_body, .on_message_complete = on_message_complete};
    pd_link *idle = may_reuse ? LIST_FIRST(&channel->idle_http_links) : NULL;
    if (idle) {
        LIST_REMOVE(idle, peers);
        LIST_INSERT_HEAD(&channel->busy_http_links, idle, peers);
        return (http_link *)idle;
    }
    http_link *link = (http_link *)pd_link_open(channel, &channel->busy_http_links, &protocol, sizeof *link, err);
    if (!link) return NULL;
    llhttp_init(&link->parser, HTTP_RESPONSE, &settings);
    link->parser.data = link;
    return link;
}

static void send_request(http_call *call, bool may_reuse) {
    pd_error err;
    http_link *link = find_link(call->channel, may_reuse, &err);
    if (!link) {
        pd_call_end(&call->base, &err);
        return;
    }
    link->call = call;
    call->link = link;
    pd_buf_append(&link->base.output, call->base.request.data, call->base.request.size);
    pd_link_flush(&link->base);
}

static void write_request(pd_buf *out, const pd_channel *channel, const pd_http_call_options *options) {
    pd_buf_printf(out, "%s %s%s HTTP/1.1\r\nHost: %s\r\nUser-Agent: " PD_USER_AGENT "\r\n",
                  options->json.data ? "POST" : "GET", channel->endpoint.prefix, options->path,
                  channel->endpoint.authority);
    if (channel->authorization.size) pd_buf_printf(out, "Authorization: %s\r\n", channel->authorization.data);
    if (options->json.data)
        pd_buf_printf(out, "Content-Type: application/json\r\nContent-Length: %zu\r\n", options->json.size);
    pd_buf_puts(out, "\r\n");
    pd_buf_append(out, options->json.data, options->json.size);
}

pd_call *pd_call_http(pd_channel *channel, const pd_http_call_options *options, pd_call_handler handler) {
    http_call *call = (http_call *)pd_call_new(channel, sizeof *call, options->timeout_ms, handler, abandon);
    if (!call) return NULL;
    call->channel = channel;
    call->wants_events = options->events;
    write_request(&call->base.request, channel, options);
    if (call->base.request.failed)
        pd_call_fail(&call->base, PD_NO_MEMORY, "out of memory");
    else
        send_request(call, true);
    return &call->base;
}
