/* Any number of concurrent calls to one server, on the caller's libuv loop and thread.
 *
 * A channel opens connections as it needs them and keeps them for later calls: gRPC calls share HTTP/2 connections, and
 * each HTTP call has an HTTP/1.1 connection to itself while it lasts. Nothing is queued behind another call, so a
 * caller that wants thousands of HTTP calls raises RLIMIT_NOFILE first.
 *
 * Handlers run from the loop, never from inside a function of this header, and may call any of them. */
#ifndef PD_CLIENT_CORE_CHANNEL_H
#define PD_CLIENT_CORE_CHANNEL_H

#include "client/core/endpoint.h"
#include "proto/message.h"

#include <uv.h>

typedef struct pd_channel pd_channel;
typedef struct pd_call pd_call;

typedef struct {
    const char *api_key;               /* sent as a bearer token; may be NULL */
    const char *ca_file;               /* for TLS: the only authorities to trust; NULL for the system's */
    uint32_t max_calls_per_connection; /* for gRPC; 0 means 100. The server's own limit holds too */
} pd_channel_options;

/* Copies what it needs, and does not connect yet. */
pd_status pd_channel_new(uv_loop_t *loop, const pd_endpoint *endpoint, const pd_channel_options *options,
                         pd_channel **out, pd_error *err);
/* Cancels every call and frees the channel. Run the loop afterwards, for the handlers and to finish closing. Until
 * this is called, idle connections keep the loop alive. NULL is allowed. */
void pd_channel_close(pd_channel *channel);

typedef struct {
    /* One gRPC message (for pd_proto_decode), one event's data, or the next piece of a body. Borrowed. */
    void (*on_data)(void *context, pd_str data);
    /* Exactly once, and last; the call is gone when it returns. result->status is PD_OK, the server's refusal with its
     * message (429 and RESOURCE_EXHAUSTED are PD_BUSY), PD_UNAVAILABLE for a connection that failed or broke,
     * PD_TIMEOUT or PD_CANCELLED. */
    void (*on_end)(void *context, const pd_error *result);
    void *context;
} pd_call_handler;

/* One message out, or with `writes_more` the first, and any number back. */
typedef struct {
    const char *path; /* such as PD_GRPC_GENERATE_PATH */
    const pb_msgdesc_t *type;
    const void *message;
    uint64_t timeout_ms; /* for the whole call, and told to the server; 0 means none */
    bool writes_more;
} pd_grpc_call_options;

typedef struct {
    const char *path; /* such as "/v1/completions" */
    pd_str json;      /* a POST with this body; a GET if `data` is NULL */
    /* The reply is server-sent events: on_data gets the data of each, "[DONE]" included. */
    bool events;
    uint64_t timeout_ms;
} pd_http_call_options;

/* Both copy the request and send it at once. They return NULL, and no handler runs, only if memory ran out. The body of
 * a reply that is not 2xx goes into the result's message, not to on_data. */
pd_call *pd_call_grpc(pd_channel *channel, const pd_grpc_call_options *options, pd_call_handler handler);
pd_call *pd_call_http(pd_channel *channel, const pd_http_call_options *options, pd_call_handler handler);

/* For a gRPC call that `writes_more`, until on_end returns. The message is copied and waits for flow control; NULL says
 * that there are no more. */
void pd_call_write(pd_call *call, const pb_msgdesc_t *type, const void *message);

/* Tells the server to stop. No more data arrives, and on_end follows. Allowed, also twice, until on_end returns. */
void pd_call_cancel(pd_call *call);

#endif
