/* An exchange as seen by the protocol that carries it, and by the other files of this folder. */
#ifndef PD_SERVER_HTTP_CARRIER_H
#define PD_SERVER_HTTP_CARRIER_H

#include "server/http/access_log.h"
#include "server/http/duplex.h"
#include "server/http/front.h"
#include "server/http/headers.h"
#include "server/net/net.h"

/* A reader is congested above the first backlog, until it is back below the second. */
enum { PD_BACKLOG_HIGH = 32 << 10, PD_BACKLOG_LOW = 8 << 10 };
enum { PD_MAX_REQUEST_ID = 128 };

typedef enum { PD_BODY_NONE, PD_BODY_SIZED, PD_BODY_STREAMED } pd_body_kind;

/* These only queue bytes: they neither call back nor free the exchange. Headers are as in headers.h. */
typedef struct {
    /* With PD_BODY_NONE, that is the whole reply. */
    void (*send_head)(void *carrier, int http_status, pd_str headers, pd_body_kind body);
    void (*send_data)(void *carrier, pd_str data);
    void (*send_end)(void *carrier, pd_str trailers);
    void (*send_continue)(void *carrier);
    void (*abort)(void *carrier);
    bool can_carry_grpc;
    void (*pause_body)(void *carrier, bool paused); /* if it can */
} pd_carrier_ops;

typedef enum { PD_REQUEST_HEAD, PD_REQUEST_BODY, PD_REQUEST_COMPLETE } pd_request_stage;
typedef enum { PD_REPLY_NONE, PD_REPLY_BEGUN, PD_REPLY_ENDED } pd_reply_stage;

struct pd_exchange {
    pd_front *front;
    pd_conn *conn;
    const pd_carrier_ops *ops;
    void *carrier;

    pd_request_stage request;
    pd_buf head; /* the carrier fills it, with ":method" and ":path" as in HTTP/2 */
    pd_buf body;
    size_t max_body_bytes;
    pd_str method, path; /* within `head` */
    uint64_t arrival_ns;
    uint64_t deadline_ms; /* for the part of the request that is still to come */
    uint32_t tenant;
    bool is_head, is_grpc, is_awaited, open_ended, is_paused;
    bool is_open, is_authenticated; /* it needs no key; it has shown one */
    char request_id[PD_MAX_REQUEST_ID + 1];

    pd_reply_stage reply;
    pd_buf reply_headers;
    const pd_exchange_events *events; /* NULL unless a handler holds the exchange */
    void (*on_body)(void *context);
    void *context;
    bool congested;
    pd_access_record record;

    size_t taken_bytes, backlog; /* a body that the handler took; reply bytes that the carrier holds */
    size_t charged_bytes;        /* its share of front->bytes_in_flight */
};

/* NULL if memory has run out. */
pd_exchange *pd_exchange_new(pd_front *front, pd_conn *conn, const pd_carrier_ops *ops, void *carrier);

/* Each of these may call the handler back. */

void pd_exchange_on_head(pd_exchange *exchange);
void pd_exchange_on_data(pd_exchange *exchange, pd_str data);
void pd_exchange_on_complete(pd_exchange *exchange);
/* After a flush, with `backlog` up to date. */
void pd_exchange_report_pressure(pd_exchange *exchange);
/* Whether the rest of the request is overdue. If so, it has been refused. */
bool pd_exchange_check_timeout(pd_exchange *exchange, uint64_t now_ms);
/* Ends the exchange at any stage, with an error reply if that is still possible. */
void pd_exchange_refuse(pd_exchange *exchange, int http_status, const pd_error *why);
void pd_exchange_refusef(pd_exchange *exchange, int http_status, pd_status status, const char *format, ...)
    PD_PRINTF(4, 5);
void pd_exchange_refuse_large_head(pd_exchange *exchange);
void pd_exchange_refuse_large_body(pd_exchange *exchange);
void pd_exchange_refuse_overload(pd_exchange *exchange);
/* Takes NULL. */
void pd_exchange_free(pd_exchange *exchange);

/* These do not. */

void pd_exchange_set_backlog(pd_exchange *exchange, size_t backlog);
/* Brings front->bytes_in_flight up to date. */
void pd_exchange_recharge(pd_exchange *exchange);

/* Starts a new connection as HTTP/1.1, which hands it to HTTP/2 when the client asks. For pd_net_init. */
bool pd_http_open(void *front, pd_conn *conn);
/* Takes the connection over. `upgraded` is NULL or the request that asked for it, whose HTTP2-Settings are `settings`.
 * On failure nothing has changed. */
bool pd_http2_open(pd_front *front, pd_conn *conn, pd_exchange *upgraded, pd_str settings);

#endif
