/* One HTTP request and its reply, the same over HTTP/1.1 and HTTP/2. Everything here runs on the loop's thread.
 *
 * A handler gets an exchange once the whole body has arrived, and owns it until one of these, whichever comes first:
 *   - it calls pd_exchange_reply, pd_exchange_end or pd_exchange_abort, now or on a later turn of the loop;
 *   - its on_gone is called.
 * After that it must not touch the exchange, or any text that it got from it.
 *
 * No function here fails or calls back: if memory runs out or the socket breaks, on_gone follows on a later turn.
 * Replies are copied, and all that a turn of the loop produced for one connection leaves in one write. */
#ifndef PD_SERVER_HTTP_EXCHANGE_H
#define PD_SERVER_HTTP_EXCHANGE_H

#include "base/buffer.h"

#include <stdint.h>

typedef struct pd_exchange pd_exchange;

/* Where the server sends every request but gRPC calls, the probes, the status page and CORS preflights. */
typedef struct {
    /* Called only while the model is ready, and with the API key checked (/metrics needs none). Answers unknown paths
     * and methods too. While the server drains, no new request but /metrics is let in. */
    void (*handle)(void *context, pd_exchange *exchange);
    /* Words a refusal of the server's own (any 4xx, or 503) and must call pd_exchange_reply
     * with `http_status` before it returns. It has no context, because it is needed while the model still loads. The
     * request may be incomplete. The server adds Retry-After to any 429 or 503, and WWW-Authenticate to any 401. */
    void (*refuse)(pd_exchange *exchange, int http_status, const pd_error *why);
    void *context;
} pd_http_routes;

/* The request. Each text is also NUL-terminated; only the body can hold a NUL. */

/* In capitals. HEAD arrives as GET, and the body of its reply is dropped. */
pd_str pd_exchange_method(const pd_exchange *exchange);
/* Without the query, and not percent-decoded. */
pd_str pd_exchange_path(const pd_exchange *exchange);
/* The first header of this lower-case name. `data` is NULL if there is none. */
pd_str pd_exchange_header(const pd_exchange *exchange, const char *name);
/* The client's x-request-id if that is 1 to 128 characters of printable ASCII without space, quote or backslash, or
 * else 32 random hexadecimal digits. Every reply carries it. */
pd_str pd_exchange_request_id(const pd_exchange *exchange);
/* The index of the API key that was used. 0 if the server has no keys. */
uint32_t pd_exchange_tenant(const pd_exchange *exchange);
/* When the request began to arrive, by pd_now_ns. */
uint64_t pd_exchange_arrival_ns(const pd_exchange *exchange);
pd_str pd_exchange_body(const pd_exchange *exchange);
/* Moves the body out, for a worker thread that may outlive the exchange. The caller frees it with pd_buf_free. It
 * counts against the server's limit on bytes in flight until the reply begins. */
pd_buf pd_exchange_take_body(pd_exchange *exchange);

/* A handler that keeps the exchange past its return must watch it. */
typedef struct {
    /* The client has left, or the server gave up on it. Cancel the work. */
    void (*on_gone)(void *context);
    /* True when the client has fallen behind in reading, false when it has caught up. Writes are still taken meanwhile,
     * but their source should pause. May be NULL. */
    void (*on_pressure)(void *context, bool congested);
} pd_exchange_events;

/* Borrows `events`. */
void pd_exchange_watch(pd_exchange *exchange, const pd_exchange_events *events, void *context);

/* The reply. */

/* For the request's line in the log, also from within on_gone. The last call counts. */
void pd_exchange_note_tokens(pd_exchange *exchange, uint64_t prompt, uint64_t cached, uint64_t completion);
/* The same, for an error that comes after the status, in a stream of events. */
void pd_exchange_note_late_error(pd_exchange *exchange, int http_status);

/* Before pd_exchange_reply or pd_exchange_begin. `name` is in lower case, and neither text is the client's. */
void pd_exchange_add_header(pd_exchange *exchange, const char *name, const char *value);
/* A whole reply. `content_type` may be NULL if the body is empty. */
void pd_exchange_reply(pd_exchange *exchange, int http_status, const char *content_type, pd_str body);

/* A streamed reply: begin, any number of writes, end. */
void pd_exchange_begin(pd_exchange *exchange, int http_status, const char *content_type);
void pd_exchange_write(pd_exchange *exchange, pd_str data);
void pd_exchange_end(pd_exchange *exchange);
/* Breaks the reply off, begun or not, so that the client cannot take it for whole. */
void pd_exchange_abort(pd_exchange *exchange);

#endif
