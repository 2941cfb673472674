/* One gRPC call, on an HTTP/2 exchange. A method owns the call until it calls pd_call_finish or its on_gone runs, and
 * as with an exchange, no function here calls back. */
#ifndef PD_SERVER_GRPC_CALL_H
#define PD_SERVER_GRPC_CALL_H

#include "proto/grpc.h"
#include "server/http/exchange.h"

#include <uv.h>

typedef struct pd_call pd_call;

typedef enum {
    PD_CALL_SMALL_REQUEST,
    PD_CALL_LARGE_REQUEST,  /* up to the limit on bodies */
    PD_CALL_REQUEST_STREAM, /* of small ones; the call ends with OK after the last */
    /* Of large ones, which the method takes at its own pace. on_request gets no message: it says that bytes have come.
     */
    PD_CALL_PACED_STREAM,
} pd_call_kind;

typedef struct {
    const char *path;
    pd_call_kind kind;
    /* For each request. `message` lasts until it returns or finishes the call. */
    void (*on_request)(void *context, pd_call *call, pd_str message);
} pd_grpc_method;

/* `method` is NULL for a path that has none. */
void pd_call_start(uv_loop_t *loop, pd_exchange *exchange, const pd_grpc_method *method, void *context,
                   size_t max_request_bytes);
/* For pd_http_routes. */
void pd_call_refuse(pd_exchange *exchange, int http_status, const pd_error *why);

pd_exchange *pd_call_exchange(const pd_call *call);
/* Moves out the buffer that holds the message of a call with one request. The caller frees it. */
pd_buf pd_call_take_request(pd_call *call);

/* on_gone also runs when the deadline passes. */
void pd_call_watch(pd_call *call, const pd_exchange_events *events, void *context);
/* The context that it is watched with, or NULL. */
void *pd_call_watcher(const pd_call *call);
void pd_call_send(pd_call *call, const pb_msgdesc_t *type, const void *message);
/* What pd_grpc_frame has made. */
void pd_call_send_framed(pd_call *call, pd_str frame);
/* `error` is NULL for OK. */
void pd_call_finish(pd_call *call, const pd_error *error);
/* Decodes `bytes` as pd_proto_decode does, or finishes the call and returns false. */
bool pd_call_decode(pd_call *call, pd_str bytes, const pb_msgdesc_t *type, void *message);

/* For PD_CALL_PACED_STREAM. Take any number of requests, then call pd_call_pace, which ends their life. */

/* message->data is NULL if none is whole yet. */
pd_status pd_call_next_request(pd_call *call, pd_str *message, pd_error *err);
/* Unless the method `wants_more`, flow control stops the client. A drain waits for a call that `is_busy`. */
void pd_call_pace(pd_call *call, bool wants_more, bool is_busy);
/* Whether the client has sent its last request, and that has been taken. */
bool pd_call_requests_ended(const pd_call *call);
/* If true, on_pressure follows when the client has caught up. */
bool pd_call_is_congested(const pd_call *call);

#endif
