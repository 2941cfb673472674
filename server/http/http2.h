/* What http2.c, the connection, shares with http2_stream.c. */
#ifndef PD_SERVER_HTTP_HTTP2_H
#define PD_SERVER_HTTP_HTTP2_H

#include "server/http/carrier.h"

#include <nghttp2/nghttp2.h>

typedef struct pd_h2_stream pd_h2_stream;

typedef struct {
    pd_front *front;
    pd_conn *conn;
    nghttp2_session *session;
    LIST_HEAD(, pd_h2_stream) streams;
    LIST_HEAD(, pd_h2_stream) touched; /* those whose backlog has changed since the last flush */
    pd_h2_stream *upgraded;            /* the request that came as HTTP/1.1, until the client's SETTINGS arrive */
    uint64_t idle_since_ms;
    uint32_t n_invalid_frames;
} pd_http2;

struct pd_h2_stream {
    pd_http2 *owner;
    pd_exchange *exchange;
    int32_t id;
    LIST_ENTRY(pd_h2_stream) link, touched_link;
    size_t head_size;
    bool touched;
    bool deferred; /* nghttp2 has found `out` empty, and waits to be told of more */
    bool ended;    /* nothing follows `out` but `trailers` */
    pd_buf out, trailers;
    size_t n_sent; /* of `out` */
    uint64_t last_progress_ms;
};

/* Takes over `exchange`, or makes one if that is NULL. Returns NULL if memory has run out. */
pd_h2_stream *pd_h2_stream_new(pd_http2 *owner, int32_t id, pd_exchange *exchange);
void pd_h2_stream_free(pd_h2_stream *stream);
void pd_h2_stream_reset(pd_h2_stream *stream, uint32_t error_code);
/* Tells the handlers of touched streams about their readers. */
void pd_http2_report_pressure(pd_http2 *self);

#endif
