/* What gRPC needs of an exchange beyond exchange.h: the body as it arrives, and trailers. HTTP/2 only. */
#ifndef PD_SERVER_HTTP_DUPLEX_H
#define PD_SERVER_HTTP_DUPLEX_H

#include "server/http/exchange.h"

/* The bytes that a client may send ahead on a stream, and the most that can still arrive once its body is paused: a
 * pause before the client has acknowledged the window can leave it twice that. */
enum { PD_STREAM_WINDOW = 4 << 20, PD_PAUSE_SLACK = 2 * PD_STREAM_WINDOW };

/* `on_body` gets the context of pd_exchange_watch, whenever the body has grown and when it is complete. A stream that
 * is `open_ended` may rest while its body is empty, and a drain does not wait for it. */
void pd_exchange_stream_body(pd_exchange *exchange, void (*on_body)(void *context), size_t max_bytes, bool open_ended);
bool pd_exchange_body_complete(const pd_exchange *exchange);
/* Drops the body's first bytes. `max_bytes` applies to what is left. */
void pd_exchange_consume_body(pd_exchange *exchange, size_t size);
/* While it is paused, the client gets no more window for this stream. */
void pd_exchange_pause_body(pd_exchange *exchange, bool paused);
/* Whether a drain waits for the exchange. */
void pd_exchange_set_awaited(pd_exchange *exchange, bool awaited);

/* From then on, pd_exchange_add_header adds trailers. */
bool pd_exchange_begun(const pd_exchange *exchange);
/* If true, a call of on_pressure(false) will follow once the client has caught up. */
bool pd_exchange_check_congested(pd_exchange *exchange);
/* For a handler that has run out of memory. It still owns the exchange, and on_gone follows. */
void pd_exchange_drop_connection(pd_exchange *exchange);

#endif
