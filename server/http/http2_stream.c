/* An HTTP/2 stream, and how it sends a reply. Data waits in the stream until flow control lets nghttp2 fetch it. */
#include "server/http/http2.h"

#include "base/math.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_REPLY_HEADERS = 32, MAX_KEPT_CAPACITY = 1024 };

static void check(pd_h2_stream *stream, int result) {
    if (nghttp2_is_fatal(result)) pd_conn_close(stream->owner->conn);
}

static nghttp2_nv header_of(pd_str name, pd_str value) {
    return (nghttp2_nv){(uint8_t *)name.data, (uint8_t *)value.data, name.size, value.size, NGHTTP2_NV_FLAG_NONE};
}

static size_t list_headers(nghttp2_nv list[MAX_REPLY_HEADERS], size_t count, pd_str headers) {
    for (pd_str name, value; pd_headers_next(&headers, &name, &value); count++) {
        PD_ASSERT(count < MAX_REPLY_HEADERS);
        list[count] = header_of(name, value);
        /* It never repeats, and would only push the others out of the compression table. */
        if (pd_str_is(name, "x-request-id")) list[count].flags = NGHTTP2_NV_FLAG_NO_INDEX;
    }
    return count;
}

static void touch(pd_h2_stream *stream) {
    if (!stream->touched) LIST_INSERT_HEAD(&stream->owner->touched, stream, touched_link);
    stream->touched = true;
}

static void drop_sent(pd_h2_stream *stream) {
    if (stream->n_sent < stream->out.size - stream->n_sent) return; /* keeps the copying linear */
    pd_buf_consume(&stream->out, stream->n_sent);
    stream->n_sent = 0;
    if (!stream->out.size && stream->out.capacity > MAX_KEPT_CAPACITY) pd_buf_free(&stream->out);
}

static ssize_t fetch_data(nghttp2_session *session, int32_t id, uint8_t *to, size_t room, uint32_t *flags,
                          nghttp2_data_source *source, void *user) {
    (void)user;
    pd_h2_stream *stream = source->ptr;
    size_t waiting = stream->out.size - stream->n_sent, size = PD_MIN(waiting, room);
    stream->deferred = !waiting && !stream->ended;
    if (stream->deferred) return NGHTTP2_ERR_DEFERRED;
    if (size) memcpy(to, stream->out.data + stream->n_sent, size);
    stream->n_sent += size;
    stream->last_progress_ms = pd_conn_now_ms(stream->owner->conn);
    drop_sent(stream);
    pd_exchange_set_backlog(stream->exchange, waiting - size);
    touch(stream);

    if (size == waiting && stream->ended) {
        *flags |= NGHTTP2_DATA_FLAG_EOF;
        nghttp2_nv list[MAX_REPLY_HEADERS];
        size_t count = list_headers(list, 0, pd_buf_str(&stream->trailers));
        if (count) *flags |= NGHTTP2_DATA_FLAG_NO_END_STREAM;
        if (count && nghttp2_submit_trailer(session, id, list, count) != 0) return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
    return (ssize_t)size;
}

static void send_head(void *carrier, int http_status, pd_str headers, pd_body_kind body) {
    pd_h2_stream *stream = carrier;
    char status[12];
    snprintf(status, sizeof status, "%d", http_status);
    nghttp2_nv list[MAX_REPLY_HEADERS];
    list[0] = header_of(pd_str_of(":status"), pd_str_of(status));
    size_t count = list_headers(list, 1, headers);
    nghttp2_data_provider provider = {.source.ptr = stream, .read_callback = fetch_data};
    stream->last_progress_ms = pd_conn_now_ms(stream->owner->conn);
    check(stream, nghttp2_submit_response(stream->owner->session, stream->id, list, count,
                                          body == PD_BODY_NONE ? NULL : &provider));
}

/* Call it before adding to `out`. */
static void wake(pd_h2_stream *stream) {
    if (!stream->out.size) stream->last_progress_ms = pd_conn_now_ms(stream->owner->conn);
    if (stream->deferred) check(stream, nghttp2_session_resume_data(stream->owner->session, stream->id));
    stream->deferred = false;
}

static void send_data(void *carrier, pd_str data) {
    pd_h2_stream *stream = carrier;
    wake(stream);
    touch(stream);
    pd_buf_append(&stream->out, data.data, data.size);
    if (stream->out.failed) pd_conn_close(stream->owner->conn);
}

static void send_end(void *carrier, pd_str trailers) {
    pd_h2_stream *stream = carrier;
    wake(stream);
    stream->ended = true;
    if (trailers.size) pd_buf_append(&stream->trailers, trailers.data, trailers.size);
    if (stream->trailers.failed) pd_conn_close(stream->owner->conn);
}

static void send_continue(void *carrier) {
    pd_h2_stream *stream = carrier;
    nghttp2_nv status = header_of(pd_str_of(":status"), pd_str_of("100"));
    check(stream, nghttp2_submit_headers(stream->owner->session, 0, stream->id, NULL, &status, 1, NULL));
}

void pd_h2_stream_reset(pd_h2_stream *stream, uint32_t error_code) {
    check(stream, nghttp2_submit_rst_stream(stream->owner->session, 0, stream->id, error_code));
    pd_conn_mark_dirty(stream->owner->conn);
}

static void abort_reply(void *carrier) { pd_h2_stream_reset(carrier, NGHTTP2_INTERNAL_ERROR); }

/* nghttp2 shrinks a window by withholding updates, so the client keeps what it has been granted. */
static void pause_body(void *carrier, bool paused) {
    pd_h2_stream *stream = carrier;
    check(stream,
          nghttp2_session_set_local_window_size(stream->owner->session, 0, stream->id, paused ? 0 : PD_STREAM_WINDOW));
    if (!paused) pd_conn_mark_dirty(stream->owner->conn);
}

static const pd_carrier_ops carrier_ops = {send_head,   send_data, send_end,  send_continue,
                                           abort_reply, true,      pause_body};

pd_h2_stream *pd_h2_stream_new(pd_http2 *owner, int32_t id, pd_exchange *exchange) {
    pd_h2_stream *stream = malloc(sizeof *stream);
    if (stream && !exchange) exchange = pd_exchange_new(owner->front, owner->conn, &carrier_ops, stream);
    if (!stream || !exchange) {
        free(stream);
        return NULL;
    }
    *stream = (pd_h2_stream){.owner = owner, .exchange = exchange, .id = id};
    exchange->ops = &carrier_ops;
    exchange->carrier = stream;
    LIST_INSERT_HEAD(&owner->streams, stream, link);
    nghttp2_session_set_stream_user_data(owner->session, id, stream);
    return stream;
}

void pd_h2_stream_free(pd_h2_stream *stream) {
    pd_exchange_free(stream->exchange);
    if (stream->owner->upgraded == stream) stream->owner->upgraded = NULL;
    if (stream->touched) LIST_REMOVE(stream, touched_link);
    LIST_REMOVE(stream, link);
    pd_buf_free(&stream->out);
    pd_buf_free(&stream->trailers);
    free(stream);
}

void pd_http2_report_pressure(pd_http2 *self) {
    /* A handler that writes puts its stream back at the list's head, which this walk has passed. */
    for (pd_h2_stream *stream = LIST_FIRST(&self->touched), *next; stream; stream = next) {
        next = LIST_NEXT(stream, touched_link);
        LIST_REMOVE(stream, touched_link);
        stream->touched = false;
        pd_exchange_report_pressure(stream->exchange);
    }
}
