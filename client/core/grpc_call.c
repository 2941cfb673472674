/* gRPC calls, as streams of shared HTTP/2 connections. */
#include "client/core/internal.h"

#include "base/math.h"
#include "proto/grpc.h"

#include <nghttp2/nghttp2.h>
#include <stdlib.h>
#include <string.h>

enum { STREAM_WINDOW = 4 << 20, CONNECTION_WINDOW = 1 << 30, NO_CODE = -1 };

typedef struct grpc_link grpc_link;

typedef struct grpc_call {
    pd_call base;
    grpc_link *link; /* NULL once the call has left it */
    LIST_ENTRY(grpc_call) peers;
    int32_t stream_id;
    size_t request_sent;
    bool writes_more;
    int http_status, grpc_code;
    char escaped_message[3 * sizeof(pd_error)];
} grpc_call;

struct grpc_link {
    pd_link base;
    nghttp2_session *session;
    LIST_HEAD(, grpc_call) calls;
    uint32_t n_calls;
    bool in_session; /* nghttp2 is on the stack, and must not be asked for output */
};

static void send_frames(grpc_link *link) {
    if (link->in_session || !link->base.channel) return;
    link->in_session = true;
    const uint8_t *bytes = NULL;
    ssize_t size = 0;
    while ((size = nghttp2_session_mem_send(link->session, &bytes)) > 0)
        pd_buf_append(&link->base.output, bytes, (size_t)size);
    link->in_session = false;
    if (size < 0) pd_link_close(&link->base, PD_INTERNAL, "HTTP/2: %s", nghttp2_strerror((int)size));
    pd_link_flush(&link->base);
    if (!nghttp2_session_want_read(link->session) && !nghttp2_session_want_write(link->session))
        pd_link_close(&link->base, PD_UNAVAILABLE, "the server is going away, or does not speak gRPC");
}

static void leave_link(grpc_call *call) {
    nghttp2_session_set_stream_user_data(call->link->session, call->stream_id, NULL);
    LIST_REMOVE(call, peers);
    call->link->n_calls--;
    call->link = NULL;
}

static void abandon(pd_call *base) {
    grpc_call *call = (grpc_call *)base;
    grpc_link *link = call->link;
    if (!link) return;
    leave_link(call);
    nghttp2_submit_rst_stream(link->session, NGHTTP2_FLAG_NONE, call->stream_id, NGHTTP2_CANCEL);
    send_frames(link);
}

static void end_with_trailers(grpc_call *call) {
    if (call->grpc_code == NO_CODE) {
        pd_call_fail(&call->base, PD_UNAVAILABLE, "the reply has no gRPC status (HTTP %d)", call->http_status);
    } else if (call->grpc_code != PD_GRPC_OK) {
        pd_buf message = {0};
        pd_grpc_unescape(&message, pd_str_of(call->escaped_message));
        if (!message.size) pd_buf_printf(&message, "gRPC status %d", call->grpc_code);
        pd_call_fail(&call->base, pd_grpc_status_of(call->grpc_code), "%s", pd_buf_str(&message).data);
        pd_buf_free(&message);
    } else if (call->base.input.size) {
        pd_call_fail(&call->base, PD_INTERNAL, "the reply ends inside a message");
    } else {
        pd_call_end(&call->base, &(pd_error){PD_OK, ""});
    }
}

static int parse_code(const char *text) {
    size_t length = strlen(text);
    return length >= 1 && length <= 3 && strspn(text, "0123456789") == length ? (int)strtol(text, NULL, 10) : NO_CODE;
}

/* nghttp2 ends names and values with a NUL. */
static int on_header(nghttp2_session *session, const nghttp2_frame *frame, const uint8_t *name, size_t name_size,
                     const uint8_t *value, size_t value_size, uint8_t flags, void *link) {
    (void)value_size, (void)flags, (void)link;
    grpc_call *call = nghttp2_session_get_stream_user_data(session, frame->hd.stream_id);
    if (!call) return 0;
    pd_str key = {(const char *)name, name_size};
    const char *text = (const char *)value;
    if (pd_str_is(key, ":status")) call->http_status = parse_code(text);
    if (pd_str_is(key, "grpc-status")) call->grpc_code = parse_code(text);
    if (pd_str_is(key, "grpc-message")) snprintf(call->escaped_message, sizeof call->escaped_message, "%s", text);
    return 0;
}

static void deliver_messages(pd_call *call, pd_str bytes) {
    pd_buf_append(&call->input, bytes.data, bytes.size);
    if (call->input.failed) pd_call_fail(call, PD_NO_MEMORY, "out of memory");
    pd_str rest = pd_buf_str(&call->input), message;
    while (!call->ended) {
        pd_error err;
        if (pd_grpc_next_message(&rest, PD_MAX_REPLY_MESSAGE, &message, &err) != PD_OK) pd_call_end(call, &err);
        if (call->ended || !message.data) break;
        call->handler.on_data(call->handler.context, message);
    }
    pd_buf_consume(&call->input, call->input.size - rest.size);
}

static int on_data(nghttp2_session *session, uint8_t flags, int32_t stream_id, const uint8_t *bytes, size_t size,
                   void *link) {
    (void)flags, (void)link;
    grpc_call *call = nghttp2_session_get_stream_user_data(session, stream_id);
    if (call && call->http_status == 200) deliver_messages(&call->base, (pd_str){(const char *)bytes, size});
    return 0;
}

/* A server may refuse a call while its request is still being sent, so the reply's end does not wait for ours. */
static int on_frame(nghttp2_session *session, const nghttp2_frame *frame, void *link) {
    (void)link;
    bool ends_reply = (frame->hd.type == NGHTTP2_HEADERS || frame->hd.type == NGHTTP2_DATA) &&
                      (frame->hd.flags & NGHTTP2_FLAG_END_STREAM);
    grpc_call *call = ends_reply ? nghttp2_session_get_stream_user_data(session, frame->hd.stream_id) : NULL;
    if (!call) return 0;
    /* A reset after a finished stream would count against the server's limit on resets. */
    if (nghttp2_session_get_stream_local_close(session, call->stream_id) == 1) leave_link(call);
    end_with_trailers(call);
    return 0;
}

static int on_stream_close(nghttp2_session *session, int32_t stream_id, uint32_t code, void *link) {
    (void)link;
    grpc_call *call = nghttp2_session_get_stream_user_data(session, stream_id);
    if (!call) return 0;
    leave_link(call);
    pd_call_fail(&call->base, PD_UNAVAILABLE, "the server reset the call: %s", nghttp2_http2_strerror(code));
    return 0;
}

static ssize_t read_request(nghttp2_session *session, int32_t stream_id, uint8_t *out, size_t room, uint32_t *flags,
                            nghttp2_data_source *source, void *link) {
    (void)source, (void)link;
    grpc_call *call = nghttp2_session_get_stream_user_data(session, stream_id);
    if (!call || (!call->base.request.size && call->writes_more)) return NGHTTP2_ERR_DEFERRED;
    size_t size = PD_MIN(room, call->base.request.size - call->request_sent);
    if (size) memcpy(out, call->base.request.data + call->request_sent, size);
    call->request_sent += size;
    if (call->request_sent == call->base.request.size) {
        if (!call->writes_more) *flags |= NGHTTP2_DATA_FLAG_EOF;
        pd_buf_free(&call->base.request);
        call->request_sent = 0;
    }
    return (ssize_t)size;
}

static void on_bytes(pd_link *base, pd_str bytes) {
    grpc_link *link = (grpc_link *)base;
    link->in_session = true;
    ssize_t result = nghttp2_session_mem_recv(link->session, (const uint8_t *)bytes.data, bytes.size);
    link->in_session = false;
    if (result < 0) pd_link_close(base, PD_UNAVAILABLE, "HTTP/2: %s", nghttp2_strerror((int)result));
    send_frames(link);
}

static void on_closed(pd_link *base, const pd_error *cause) {
    grpc_link *link = (grpc_link *)base;
    for (grpc_call *call; (call = LIST_FIRST(&link->calls));) {
        leave_link(call);
        pd_call_end(&call->base, cause);
    }
}

static void release(pd_link *base) { nghttp2_session_del(((grpc_link *)base)->session); }

static bool start_session(grpc_link *link) {
    nghttp2_session_callbacks *callbacks = NULL;
    if (nghttp2_session_callbacks_new(&callbacks) != 0) return false;
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
    nghttp2_session *session = NULL;
    int code = nghttp2_session_client_new(&session, callbacks, link);
    nghttp2_session_callbacks_del(callbacks);
    if (code != 0) return false;
    link->session = session;
    nghttp2_settings_entry settings[] = {{NGHTTP2_SETTINGS_ENABLE_PUSH, 0},
                                         {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, STREAM_WINDOW}};
    return nghttp2_submit_settings(session, NGHTTP2_FLAG_NONE, settings, PD_COUNT(settings)) == 0 &&
           nghttp2_session_set_local_window_size(session, NGHTTP2_FLAG_NONE, 0, CONNECTION_WINDOW) == 0;
}

static grpc_link *link_with_room(pd_channel *channel, pd_error *err) {
    static const pd_link_protocol protocol = {on_bytes, on_closed, release, "h2"};
    pd_link *base = NULL;
    LIST_FOREACH(base, &channel->grpc_links, peers) {
        grpc_link *link = (grpc_link *)base;
        uint32_t limit = nghttp2_session_get_remote_settings(link->session, NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS);
        if (link->n_calls < PD_MIN(limit, channel->max_calls_per_connection) &&
            nghttp2_session_check_request_allowed(link->session))
            return link;
    }
    base = pd_link_open(channel, &channel->grpc_links, &protocol, sizeof(grpc_link), err);
    if (!base || start_session((grpc_link *)base)) return (grpc_link *)base;
    pd_link_close(base, PD_NO_MEMORY, "out of memory");
    (void)pd_fail_no_memory(err);
    return NULL;
}

static nghttp2_nv header(const char *name, const char *value) {
    return (nghttp2_nv){(uint8_t *)name, (uint8_t *)value, strlen(name), strlen(value), NGHTTP2_NV_FLAG_NONE};
}

static pd_status submit(pd_channel *channel, grpc_call *call, const pd_grpc_call_options *options, pd_error *err) {
    pd_grpc_frame(&call->base.request, options->type, options->message);
    if (call->base.request.failed) return pd_fail_no_memory(err);
    grpc_link *link = link_with_room(channel, err);
    if (!link) return err->status;

    nghttp2_nv headers[9] = {
        header(":method", "POST"),
        header(":scheme", channel->tls ? "https" : "http"),
        header(":path", options->path),
        header(":authority", channel->endpoint.authority),
        header("content-type", PD_GRPC_CONTENT_TYPE),
        header("te", "trailers"),
        header("user-agent", PD_USER_AGENT),
    };
    size_t n_headers = 7;
    char timeout[PD_GRPC_TIMEOUT_SIZE];
    if (options->timeout_ms) {
        pd_grpc_format_timeout(PD_MIN(options->timeout_ms, UINT64_MAX / 2000000) * 1000000, timeout);
        headers[n_headers++] = header("grpc-timeout", timeout);
    }
    if (channel->authorization.size) headers[n_headers++] = header("authorization", channel->authorization.data);
    nghttp2_data_provider body = {.read_callback = read_request};
    call->stream_id = nghttp2_submit_request(link->session, NULL, headers, n_headers, &body, call);
    if (call->stream_id < 0) return pd_fail(err, PD_INTERNAL, "HTTP/2: %s", nghttp2_strerror(call->stream_id));
    call->link = link;
    LIST_INSERT_HEAD(&link->calls, call, peers);
    link->n_calls++;
    send_frames(link);
    return PD_OK;
}

pd_call *pd_call_grpc(pd_channel *channel, const pd_grpc_call_options *options, pd_call_handler handler) {
    grpc_call *call = (grpc_call *)pd_call_new(channel, sizeof *call, options->timeout_ms, handler, abandon);
    if (!call) return NULL;
    call->grpc_code = NO_CODE;
    call->writes_more = options->writes_more;
    pd_error err;
    if (submit(channel, call, options, &err) != PD_OK) pd_call_end(&call->base, &err);
    return &call->base;
}

void pd_call_write(pd_call *call, const pb_msgdesc_t *type, const void *message) {
    grpc_call *self = (grpc_call *)call;
    PD_ASSERT(self->writes_more);
    self->writes_more = message != NULL;
    if (!self->link) return;
    if (message) pd_grpc_frame(&call->request, type, message);
    /* Resuming also fails, harmlessly, if the stream was not waiting for us. */
    if (call->request.failed || nghttp2_session_resume_data(self->link->session, self->stream_id) == NGHTTP2_ERR_NOMEM)
        pd_call_fail(call, PD_NO_MEMORY, "out of memory");
    else
        send_frames(self->link);
}
