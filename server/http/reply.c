/* An exchange's reply. */
#include "server/http/carrier.h"
#include "server/http/cors.h"
#include "server/http/duplex.h"

#include <stdio.h>
#include <string.h>

void pd_exchange_add_header(pd_exchange *exchange, const char *name, const char *value) {
    if (exchange->is_grpc && strcmp(name, "grpc-status") == 0) pd_access_note_grpc_status(&exchange->record, value);
    pd_headers_add(&exchange->reply_headers, pd_str_of(name), pd_str_of(value));
}

static void add_default_header(pd_exchange *exchange, const char *name, const char *value) {
    if (!pd_headers_count(&exchange->reply_headers, name)) pd_exchange_add_header(exchange, name, value);
}

static const char *current_date(pd_front *front) {
    time_t now = time(NULL);
    struct tm parts;
    if (now != front->date_time && gmtime_r(&now, &parts))
        strftime(front->date, sizeof front->date, "%a, %d %b %Y %H:%M:%S GMT", &parts);
    front->date_time = now;
    return front->date;
}

static void send_head(pd_exchange *exchange, int http_status, const char *content_type, pd_body_kind body) {
    PD_ASSERT(exchange->reply == PD_REPLY_NONE);
    exchange->reply = PD_REPLY_BEGUN;
    exchange->record.http_status = http_status;
    if (content_type) pd_exchange_add_header(exchange, "content-type", content_type);
    pd_exchange_add_header(exchange, "x-request-id", exchange->request_id);
    if (!exchange->is_grpc) pd_exchange_add_header(exchange, "date", current_date(exchange->front));
    if (http_status == 429 || http_status == 503) add_default_header(exchange, "retry-after", "1");
    if (http_status == 401) add_default_header(exchange, "www-authenticate", "Bearer");
    if (http_status == 405) add_default_header(exchange, "allow", "GET, HEAD");
    pd_cors_add_headers(exchange);

    if (exchange->reply_headers.failed) pd_exchange_drop_connection(exchange);
    exchange->ops->send_head(exchange->carrier, http_status, pd_buf_str(&exchange->reply_headers),
                             exchange->is_head ? PD_BODY_NONE : body);
    pd_buf_free(&exchange->reply_headers);
    exchange->taken_bytes = 0;
    pd_exchange_recharge(exchange);
    pd_conn_mark_dirty(exchange->conn);
}

/* The carrier may need the exchange for a while yet, but nobody needs its body. */
static void let_go(pd_exchange *exchange, pd_ending ending) {
    pd_access_log(exchange, ending);
    exchange->reply = PD_REPLY_ENDED;
    exchange->events = NULL;
    exchange->taken_bytes = 0;
    pd_exchange_consume_body(exchange, exchange->body.size);
    pd_conn_mark_dirty(exchange->conn);
}

void pd_exchange_reply(pd_exchange *exchange, int http_status, const char *content_type, pd_str body) {
    if (!exchange->is_grpc && http_status != 204) {
        char length[24];
        snprintf(length, sizeof length, "%zu", body.size);
        pd_exchange_add_header(exchange, "content-length", length);
    }
    send_head(exchange, http_status, content_type, body.size ? PD_BODY_SIZED : PD_BODY_NONE);
    if (body.size) {
        pd_exchange_write(exchange, body);
        pd_exchange_end(exchange);
    } else {
        let_go(exchange, PD_ENDING_COMPLETE);
    }
}

void pd_exchange_begin(pd_exchange *exchange, int http_status, const char *content_type) {
    send_head(exchange, http_status, content_type, PD_BODY_STREAMED);
}

bool pd_exchange_begun(const pd_exchange *exchange) { return exchange->reply != PD_REPLY_NONE; }

void pd_exchange_write(pd_exchange *exchange, pd_str data) {
    PD_ASSERT(exchange->reply == PD_REPLY_BEGUN);
    if (!data.size || exchange->is_head || exchange->conn->state >= PD_CONN_LINGERING) return;
    exchange->ops->send_data(exchange->carrier, data);
    pd_exchange_set_backlog(exchange, exchange->backlog + data.size);
    pd_conn_mark_dirty(exchange->conn);
}

void pd_exchange_end(pd_exchange *exchange) {
    PD_ASSERT(exchange->reply == PD_REPLY_BEGUN);
    if (exchange->reply_headers.failed) pd_exchange_drop_connection(exchange);
    if (!exchange->is_head) exchange->ops->send_end(exchange->carrier, pd_buf_str(&exchange->reply_headers));
    let_go(exchange, PD_ENDING_COMPLETE);
}

void pd_exchange_abort(pd_exchange *exchange) {
    exchange->ops->abort(exchange->carrier);
    let_go(exchange, PD_ENDING_BROKEN_OFF);
}

void pd_exchange_drop_connection(pd_exchange *exchange) { pd_conn_close(exchange->conn); }

void pd_exchange_set_backlog(pd_exchange *exchange, size_t backlog) {
    exchange->backlog = backlog;
    pd_exchange_recharge(exchange);
}

bool pd_exchange_check_congested(pd_exchange *exchange) {
    exchange->congested |= exchange->backlog > PD_BACKLOG_HIGH;
    return exchange->congested;
}

void pd_exchange_report_pressure(pd_exchange *exchange) {
    bool congested = exchange->backlog > (exchange->congested ? PD_BACKLOG_LOW : PD_BACKLOG_HIGH);
    if (congested == exchange->congested) return;
    exchange->congested = congested;
    if (exchange->events && exchange->events->on_pressure) exchange->events->on_pressure(exchange->context, congested);
}
