/* An HTTP/2 connection on nghttp2. */
#include "server/http/http2.h"

#include "base/math.h"

#include <stdlib.h>

enum {
    /* Request bodies are taken in at once and bounded by other limits, so the windows need only fill the link. */
    CONNECTION_WINDOW = 16 << 20,
    MAX_WRITE_BYTES = 512 << 10,
    FRAME_BYTES = 16 << 10,
    HEADER_OVERHEAD = 32, /* as SETTINGS_MAX_HEADER_LIST_SIZE counts */

    /* A client may cancel all its streams twice over at once, and this many a second for ever. */
    RESETS_PER_SECOND = 2000,
    /* Each invalid frame makes us reset a stream, which the limit on the client's resets would not see. */
    MAX_INVALID_FRAMES = 1000,
};

static pd_h2_stream *stream_of(const pd_http2 *self, int32_t id) {
    return nghttp2_session_get_stream_user_data(self->session, id);
}

static bool opens_request(const nghttp2_frame *frame) {
    return frame->hd.type == NGHTTP2_HEADERS && frame->headers.cat == NGHTTP2_HCAT_REQUEST;
}

static bool ends_stream(const nghttp2_frame *frame) {
    return (frame->hd.type == NGHTTP2_HEADERS || frame->hd.type == NGHTTP2_DATA) &&
           (frame->hd.flags & NGHTTP2_FLAG_END_STREAM);
}

/* Streams that are open go on. */
static void go_away(pd_http2 *self) {
    nghttp2_submit_goaway(self->session, 0, nghttp2_session_get_last_proc_stream_id(self->session), NGHTTP2_NO_ERROR,
                          NULL, 0);
    pd_conn_mark_dirty(self->conn);
}

static void give_up(pd_http2 *self, uint32_t error_code) {
    nghttp2_session_terminate_session(self->session, error_code);
    pd_conn_finish(self->conn);
}

static bool is_swamped(const pd_http2 *self) {
    return self->front->bytes_in_flight / 2 > self->front->limits.max_bytes_in_flight;
}

static int on_begin_headers(nghttp2_session *session, const nghttp2_frame *frame, void *user) {
    pd_http2 *self = user;
    if (!opens_request(frame)) return 0;
    /* Even a refusal takes memory until it is read. A connection's first stream is spared, for it may be a probe. */
    bool has_room = !is_swamped(self) || LIST_EMPTY(&self->streams);
    if (has_room && pd_h2_stream_new(self, frame->hd.stream_id, NULL)) return 0;
    return nghttp2_submit_rst_stream(session, 0, frame->hd.stream_id, NGHTTP2_REFUSED_STREAM) == 0
               ? 0
               : NGHTTP2_ERR_CALLBACK_FAILURE;
}

static int on_header(nghttp2_session *session, const nghttp2_frame *frame, const uint8_t *name, size_t name_size,
                     const uint8_t *value, size_t value_size, uint8_t flags, void *user) {
    (void)session, (void)flags;
    pd_h2_stream *stream = stream_of(user, frame->hd.stream_id);
    if (!stream || !opens_request(frame)) return 0;
    stream->head_size += name_size + value_size + HEADER_OVERHEAD;
    if (stream->head_size <= stream->owner->front->limits.max_header_bytes)
        pd_headers_add(&stream->exchange->head, (pd_str){(const char *)name, name_size},
                       (pd_str){(const char *)value, value_size});
    return 0;
}

static void on_head(pd_http2 *self, pd_h2_stream *stream) {
    if (stream->head_size > self->front->limits.max_header_bytes)
        pd_exchange_refuse_large_head(stream->exchange);
    else
        pd_exchange_on_head(stream->exchange);
    if (self->conn->surplus) go_away(self);
}

/* Streams may be opened while there is room and ended later, all at once, when their replies would find none. */
static void on_end(pd_http2 *self, pd_h2_stream *stream) {
    bool is_alone = LIST_FIRST(&self->streams) == stream && !LIST_NEXT(stream, link);
    if (is_swamped(self) && !is_alone && !stream->exchange->open_ended) pd_exchange_refuse_overload(stream->exchange);
    pd_exchange_on_complete(stream->exchange);
}

static int on_frame(nghttp2_session *session, const nghttp2_frame *frame, void *user) {
    (void)session;
    pd_http2 *self = user;
    /* curl has little room for what follows a 101, so the reply waits until the client speaks HTTP/2. */
    if (self->upgraded) pd_exchange_on_complete(self->upgraded->exchange);
    self->upgraded = NULL;
    pd_h2_stream *stream = stream_of(self, frame->hd.stream_id);
    if (stream && opens_request(frame)) on_head(self, stream);
    if (stream && ends_stream(frame)) on_end(self, stream);
    return 0;
}

static int on_data(nghttp2_session *session, uint8_t flags, int32_t id, const uint8_t *data, size_t size, void *user) {
    (void)session, (void)flags;
    pd_h2_stream *stream = stream_of(user, id);
    if (stream) pd_exchange_on_data(stream->exchange, (pd_str){(const char *)data, size});
    return 0;
}

static int on_invalid_frame(nghttp2_session *session, const nghttp2_frame *frame, int error, void *user) {
    (void)session, (void)frame, (void)error;
    pd_http2 *self = user;
    if (++self->n_invalid_frames == MAX_INVALID_FRAMES) give_up(self, NGHTTP2_ENHANCE_YOUR_CALM);
    return 0;
}

static int on_frame_sent(nghttp2_session *session, const nghttp2_frame *frame, void *user) {
    pd_h2_stream *stream = ends_stream(frame) ? stream_of(user, frame->hd.stream_id) : NULL;
    /* The reply is whole, so the rest of the request is of no use. */
    if (stream && !nghttp2_session_get_stream_remote_close(session, stream->id))
        pd_h2_stream_reset(stream, NGHTTP2_NO_ERROR);
    return 0;
}

static int on_stream_closed(nghttp2_session *session, int32_t id, uint32_t error_code, void *user) {
    (void)session, (void)error_code;
    pd_http2 *self = user;
    pd_h2_stream *stream = stream_of(self, id);
    if (stream) pd_h2_stream_free(stream);
    self->idle_since_ms = pd_conn_now_ms(self->conn);
    return 0;
}

static void receive(void *context, pd_str bytes) {
    pd_http2 *self = context;
    ssize_t result = nghttp2_session_mem_recv(self->session, (const uint8_t *)bytes.data, bytes.size);
    /* Errors of protocol do not come back: nghttp2 answers them itself. These are floods, and the like. */
    size_t max_queued_frames = 4 * (size_t)self->front->limits.max_streams + MAX_INVALID_FRAMES;
    if (result < 0 || nghttp2_session_get_outbound_queue_size(self->session) > max_queued_frames)
        pd_conn_close(self->conn);
}

static void flush(void *context) {
    pd_http2 *self = context;
    pd_conn *conn = self->conn;
    ssize_t size = 1;
    /* While the socket is full, data stays with its stream, where it shows as that stream's backlog. */
    for (bool full = pd_conn_backlog(conn) > conn->out.size; !full && size > 0;
         full = conn->out.size >= MAX_WRITE_BYTES || conn->state == PD_CONN_CLOSED) {
        const uint8_t *bytes;
        size = nghttp2_session_mem_send(self->session, &bytes);
        if (size > 0) pd_buf_append(&conn->out, bytes, (size_t)size);
    }
    if (size < 0) pd_conn_close(conn);
    pd_conn_send(conn);
    if (size > 0 && !pd_conn_backlog(conn)) pd_conn_mark_dirty(conn);
    pd_http2_report_pressure(self);
    if (!nghttp2_session_want_read(self->session) && !nghttp2_session_want_write(self->session)) pd_conn_finish(conn);
}

static void tick(void *context, uint64_t now_ms) {
    pd_http2 *self = context;
    const pd_server_limits *limits = &self->front->limits;
    if (LIST_EMPTY(&self->streams) && now_ms - self->idle_since_ms > pd_ms_of(limits->idle_timeout_s))
        give_up(self, NGHTTP2_NO_ERROR);
    for (pd_h2_stream *stream = LIST_FIRST(&self->streams); stream; stream = LIST_NEXT(stream, link)) {
        /* No other frame can pass a block of headers that is unfinished. */
        bool blocks_all = stream->exchange->request == PD_REQUEST_HEAD;
        if (blocks_all && now_ms > stream->exchange->deadline_ms) give_up(self, NGHTTP2_ENHANCE_YOUR_CALM);
        if (!blocks_all) pd_exchange_check_timeout(stream->exchange, now_ms);
        bool waits = stream->out.size || stream->ended;
        if (waits && now_ms - stream->last_progress_ms > pd_ms_of(limits->stall_timeout_s)) {
            stream->last_progress_ms = now_ms;
            pd_h2_stream_reset(stream, NGHTTP2_CANCEL);
        }
    }
}

/* This GOAWAY names no last stream yet, so requests that are on their way still get an answer. */
static void drain(void *context) {
    pd_http2 *self = context;
    nghttp2_submit_shutdown_notice(self->session);
    pd_conn_mark_dirty(self->conn);
}

static void stop(void *context, const pd_error *why) {
    pd_http2 *self = context;
    for (pd_h2_stream *stream = LIST_FIRST(&self->streams); stream; stream = LIST_NEXT(stream, link))
        pd_exchange_refuse(stream->exchange, 503, why);
    go_away(self);
}

static void destroy(void *context) {
    pd_http2 *self = context;
    /* Deleting a session reports no stream as closed. */
    for (pd_h2_stream *stream = LIST_FIRST(&self->streams), *next; stream; stream = next) {
        next = LIST_NEXT(stream, link);
        pd_h2_stream_free(stream);
    }
    nghttp2_session_del(self->session);
    free(self);
}

static const pd_protocol protocol = {receive, flush, tick, drain, stop, destroy};

static bool new_session(pd_http2 *self) {
    const pd_server_limits *limits = &self->front->limits;
    nghttp2_session_callbacks *callbacks = NULL;
    nghttp2_option *options = NULL;
    bool ok = nghttp2_session_callbacks_new(&callbacks) == 0 && nghttp2_option_new(&options) == 0;
    if (ok) {
        nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks, on_begin_headers);
        nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
        nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
        nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
        nghttp2_session_callbacks_set_on_invalid_frame_recv_callback(callbacks, on_invalid_frame);
        nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, on_frame_sent);
        nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_closed);
        nghttp2_option_set_no_closed_streams(options, 1);
        nghttp2_option_set_stream_reset_rate_limit(options, 2 * (uint64_t)limits->max_streams + RESETS_PER_SECOND,
                                                   RESETS_PER_SECOND);
        nghttp2_option_set_max_continuations(options, 8 + limits->max_header_bytes / FRAME_BYTES);
        nghttp2_session *session;
        ok = nghttp2_session_server_new2(&session, callbacks, self, options) == 0;
        if (ok) self->session = session;
    }
    nghttp2_option_del(options);
    nghttp2_session_callbacks_del(callbacks);
    return ok;
}

static bool send_settings(pd_http2 *self) {
    const nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, self->front->limits.max_streams},
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, PD_STREAM_WINDOW},
    };
    return nghttp2_submit_settings(self->session, 0, settings, PD_COUNT(settings)) == 0 &&
           nghttp2_session_set_local_window_size(self->session, 0, 0, CONNECTION_WINDOW) == 0;
}

static bool adopt(pd_http2 *self, pd_exchange *exchange, pd_str settings) {
    if (nghttp2_session_upgrade2(self->session, (const uint8_t *)settings.data, settings.size, exchange->is_head, NULL))
        return false;
    self->upgraded = pd_h2_stream_new(self, 1, exchange);
    return self->upgraded != NULL;
}

bool pd_http2_open(pd_front *front, pd_conn *conn, pd_exchange *upgraded, pd_str settings) {
    pd_http2 *self = malloc(sizeof *self);
    if (!self) return false;
    *self = (pd_http2){.front = front, .conn = conn, .idle_since_ms = pd_conn_now_ms(conn)};
    if (!new_session(self) || !send_settings(self) || (upgraded && !adopt(self, upgraded, settings))) {
        destroy(self);
        return false;
    }
    conn->protocol = &protocol;
    conn->self = self;
    return true;
}
