/* HTTP/1.1 on llhttp. One request is served at a time; pipelined ones wait in `input`. The parser pauses after the
 * headers and after the body, so that all decisions are made outside it. */
#include "server/http/carrier.h"

#include "base/math.h"

#include <ctype.h>
#include <llhttp.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_PIPELINED_BYTES = 256 << 10,
    MAX_SKIPPED_BODY = 1 << 20, /* after a refusal, a longer body is not worth reading to keep the connection */
    MAX_SETTINGS_BYTES = 192,
};

typedef struct {
    pd_front *front;
    pd_conn *conn;
    llhttp_t parser;
    pd_buf input;
    size_t n_parsed;       /* of input */
    pd_exchange *exchange; /* NULL between requests */
    uint64_t idle_since_ms;
    bool is_http1; /* the first bytes were not HTTP/2's */

    /* Of the current request. */
    size_t head_size;
    char last_head_byte;
    bool keep_alive, chunked_reply;
} http1;

static const pd_protocol protocol;

/* The reply. */

static const char *reason_of(int http_status) {
    switch (http_status) {
    case 200: return "OK";
    case 204: return "No Content";
    case 400: return "Bad Request";
    case 401: return "Unauthorized";
    case 404: return "Not Found";
    case 405: return "Method Not Allowed";
    case 408: return "Request Timeout";
    case 413: return "Content Too Large";
    case 415: return "Unsupported Media Type";
    case 417: return "Expectation Failed";
    case 429: return "Too Many Requests";
    case 431: return "Request Header Fields Too Large";
    case 500: return "Internal Server Error";
    case 503: return "Service Unavailable";
    default: return "";
    }
}

static bool is_http_1_0(const http1 *self) { return self->parser.http_minor == 0; }

static bool can_skip_body(const http1 *self) {
    return !(self->parser.flags & F_CHUNKED) && self->parser.content_length <= MAX_SKIPPED_BODY &&
           !pd_exchange_header(self->exchange, "expect").data;
}

static void send_head(void *carrier, int http_status, pd_str headers, pd_body_kind body) {
    http1 *self = carrier;
    pd_buf *out = &self->conn->out;
    self->chunked_reply = body == PD_BODY_STREAMED && !is_http_1_0(self);
    if ((body == PD_BODY_STREAMED && !self->chunked_reply) || self->front->phase >= PD_PHASE_LEAVING ||
        (self->exchange->request != PD_REQUEST_COMPLETE && !can_skip_body(self)) || http_status == 408)
        self->keep_alive = false;

    pd_buf_printf(out, "HTTP/1.1 %d %s\r\n", http_status, reason_of(http_status));
    for (pd_str name, value; pd_headers_next(&headers, &name, &value);) {
        pd_buf_append(out, name.data, name.size);
        pd_buf_puts(out, ": ");
        pd_buf_append(out, value.data, value.size);
        pd_buf_puts(out, "\r\n");
    }
    if (self->chunked_reply) pd_buf_puts(out, "transfer-encoding: chunked\r\n");
    if (!self->keep_alive) pd_buf_puts(out, "connection: close\r\n");
    if (self->keep_alive && is_http_1_0(self)) pd_buf_puts(out, "connection: keep-alive\r\n");
    pd_buf_puts(out, "\r\n");
}

static void send_data(void *carrier, pd_str data) {
    http1 *self = carrier;
    if (self->chunked_reply) pd_buf_printf(&self->conn->out, "%zx\r\n", data.size);
    pd_buf_append(&self->conn->out, data.data, data.size);
    if (self->chunked_reply) pd_buf_puts(&self->conn->out, "\r\n");
}

static void send_end(void *carrier, pd_str trailers) {
    (void)trailers;
    http1 *self = carrier;
    if (self->chunked_reply) pd_buf_puts(&self->conn->out, "0\r\n\r\n");
}

static void send_continue(void *carrier) {
    http1 *self = carrier;
    if (!is_http_1_0(self)) pd_buf_puts(&self->conn->out, "HTTP/1.1 100 Continue\r\n\r\n");
}

static void abort_reply(void *carrier) {
    http1 *self = carrier;
    self->keep_alive = false;
}

static const pd_carrier_ops carrier_ops = {send_head, send_data, send_end, send_continue, abort_reply, false, NULL};

/* The parser's callbacks. They only collect. */

static pd_buf *head_of(llhttp_t *parser) {
    pd_exchange *exchange = ((http1 *)parser->data)->exchange;
    return exchange->request == PD_REQUEST_HEAD ? &exchange->head : NULL; /* trailers are dropped */
}

static int on_message_begin(llhttp_t *parser) {
    http1 *self = parser->data;
    self->exchange = pd_exchange_new(self->front, self->conn, &carrier_ops, self);
    if (!self->exchange) return -1;
    pd_buf_append(&self->exchange->head, ":method", sizeof ":method");
    return 0;
}

static int on_text(llhttp_t *parser, const char *data, size_t size) {
    if (head_of(parser)) pd_buf_append(head_of(parser), data, size);
    return 0;
}

static int on_text_end(llhttp_t *parser) { return on_text(parser, "", 1); }
static int on_method_end(llhttp_t *parser) { return on_text(parser, "\0:path", sizeof "\0:path"); }

static int on_name(llhttp_t *parser, const char *data, size_t size) {
    char *name = head_of(parser) ? pd_buf_extend(head_of(parser), size) : NULL;
    for (size_t i = 0; name && i < size; i++) name[i] = (char)tolower((uint8_t)data[i]);
    return 0;
}

static int on_value_end(llhttp_t *parser) {
    pd_buf *head = head_of(parser);
    while (head && head->size && isblank((uint8_t)head->data[head->size - 1])) pd_buf_truncate(head, head->size - 1);
    return on_text_end(parser);
}

static int on_body(llhttp_t *parser, const char *data, size_t size) {
    pd_exchange_on_data(((http1 *)parser->data)->exchange, (pd_str){data, size});
    return 0;
}

static int pause_parser(llhttp_t *parser) {
    (void)parser;
    return HPE_PAUSED;
}

static const llhttp_settings_t settings = {
    .on_message_begin = on_message_begin,
    .on_method = on_text,
    .on_method_complete = on_method_end,
    .on_url = on_text,
    .on_url_complete = on_text_end,
    .on_header_field = on_name,
    .on_header_field_complete = on_text_end,
    .on_header_value = on_text,
    .on_header_value_complete = on_value_end,
    .on_headers_complete = pause_parser,
    .on_body = on_body,
    .on_message_complete = pause_parser,
};

/* The request. */

/* Once the framing is in doubt, nothing that follows can be trusted. */
static void refuse_framing(http1 *self, int http_status, const char *cause) {
    self->keep_alive = false;
    if (self->exchange)
        pd_exchange_refusef(self->exchange, http_status, PD_INVALID, "malformed HTTP request: %s", cause);
    pd_conn_finish(self->conn);
}

/* llhttp accepts folded lines and some bare line feeds, which a proxy in front of us might read otherwise. */
static bool has_plain_lines(http1 *self, pd_str bytes) {
    for (size_t i = 0; i < bytes.size; i++) {
        char byte = bytes.data[i];
        if (self->last_head_byte == '\n' && isblank((uint8_t)byte)) return false;
        if ((self->last_head_byte == '\r') != (byte == '\n')) return false;
        self->last_head_byte = byte;
    }
    return true;
}

static void on_head(http1 *self) {
    const pd_buf *head = &self->exchange->head;
    size_t n_codings = pd_headers_count(head, "transfer-encoding");
    if (self->parser.http_major != 1) {
        refuse_framing(self, 400, "unknown HTTP version");
    } else if (pd_headers_count(head, "host") > 1) {
        refuse_framing(self, 400, "more than one Host header");
    } else if (n_codings && (is_http_1_0(self) || pd_headers_count(head, "content-length"))) {
        refuse_framing(self, 400, "Transfer-Encoding goes with neither Content-Length nor HTTP/1.0");
    } else if (n_codings && (n_codings > 1 || !pd_header_is(pd_headers_find(head, "transfer-encoding"), "chunked") ||
                             !(self->parser.flags & F_CHUNKED))) {
        refuse_framing(self, 400, "the only Transfer-Encoding that is supported is chunked");
    } else {
        self->keep_alive =
            llhttp_should_keep_alive(&self->parser) && !self->conn->surplus && self->parser.method != HTTP_CONNECT;
        pd_exchange_on_head(self->exchange);
    }
}

/* Turning an upgrade down is always allowed, so any doubt about one leaves the connection as it is. */
static bool upgrade(http1 *self) {
    pd_exchange *exchange = self->exchange;
    pd_str encoded = pd_exchange_header(exchange, "http2-settings");
    uint8_t decoded[MAX_SETTINGS_BYTES];
    size_t size;
    if (!self->parser.upgrade || self->conn->tls || !self->keep_alive || is_http_1_0(self) ||
        exchange->reply != PD_REPLY_NONE || !pd_header_is(pd_exchange_header(exchange, "upgrade"), "h2c") ||
        !encoded.data ||
        sodium_base642bin(decoded, sizeof decoded, encoded.data, encoded.size, "=", &size, NULL,
                          sodium_base64_VARIANT_URLSAFE_NO_PADDING) != 0 ||
        !pd_http2_open(self->front, self->conn, exchange, (pd_str){(char *)decoded, size}))
        return false;
    self->exchange = NULL;
    pd_buf_puts(&self->conn->out, "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n");
    return true;
}

/* Parses up to the next pause. Returns false if it needs more input. */
static bool parse(http1 *self) {
    bool in_head = !self->exchange || self->exchange->request == PD_REQUEST_HEAD;
    size_t head_room = self->front->limits.max_header_bytes - self->head_size;
    pd_str bytes = {pd_buf_str(&self->input).data + self->n_parsed, self->input.size - self->n_parsed};
    if (in_head) bytes.size = PD_MIN(bytes.size, head_room);
    llhttp_errno_t result = llhttp_execute(&self->parser, bytes.data, bytes.size);
    if (result != HPE_OK && result != HPE_PAUSED) {
        refuse_framing(self, 400, llhttp_get_error_reason(&self->parser));
        return false;
    }
    if (result == HPE_PAUSED) bytes.size = (size_t)(llhttp_get_error_pos(&self->parser) - bytes.data);
    llhttp_resume(&self->parser);
    self->n_parsed += bytes.size;
    if (in_head) self->head_size += bytes.size;

    if (in_head && !has_plain_lines(self, bytes)) {
        refuse_framing(self, 400, "a header line is folded, or does not end in CR LF");
    } else if (in_head && result == HPE_PAUSED) {
        on_head(self);
    } else if (in_head && bytes.size == head_room) {
        if (self->exchange) pd_exchange_refuse_large_head(self->exchange);
        pd_conn_finish(self->conn);
    } else if (result == HPE_PAUSED && !upgrade(self)) {
        pd_exchange_on_complete(self->exchange);
    }
    return result == HPE_PAUSED;
}

/* The connection. */

/* The next request waits until this one's reply has mostly left, which bounds what pipelining can pile up. */
static bool is_over(const http1 *self) {
    const pd_exchange *exchange = self->exchange;
    return exchange && exchange->reply == PD_REPLY_ENDED && pd_conn_backlog(self->conn) <= PD_BACKLOG_HIGH &&
           (exchange->request == PD_REQUEST_COMPLETE || !self->keep_alive);
}

static void retire(http1 *self) {
    pd_exchange_free(self->exchange);
    self->exchange = NULL;
    if (!self->keep_alive) pd_conn_finish(self->conn);
    llhttp_reset(&self->parser);
    self->head_size = 0;
    self->keep_alive = false;
    self->idle_since_ms = pd_conn_now_ms(self->conn);
}

static void destroy(void *context) {
    http1 *self = context;
    pd_exchange_free(self->exchange);
    pd_buf_free(&self->input);
    free(self);
}

/* Returns false while the first bytes could still be either protocol's. */
static bool tell_protocol(http1 *self) {
    static const char preface[] = "PRI ";
    size_t size = PD_MIN(self->input.size, sizeof preface - 1);
    self->is_http1 = self->is_http1 || memcmp(pd_buf_str(&self->input).data, preface, size) != 0;
    if (!self->is_http1 && size == sizeof preface - 1 && !pd_http2_open(self->front, self->conn, NULL, (pd_str){0}))
        pd_conn_close(self->conn);
    return self->is_http1;
}

/* Serves as much of the input as it can. Returns false if HTTP/2 has taken over, and `self` is gone. */
static bool advance(http1 *self) {
    pd_conn *conn = self->conn;
    for (bool more = tell_protocol(self); conn->protocol == &protocol;) {
        if (is_over(self)) retire(self);
        bool waiting = self->exchange && self->exchange->request == PD_REQUEST_COMPLETE;
        if (!more || waiting || conn->state != PD_CONN_OPEN) break;
        more = parse(self);
    }
    pd_buf_consume(&self->input, self->n_parsed);
    self->n_parsed = 0;
    if (conn->protocol != &protocol) {
        pd_conn_set_reading(conn, true);
        pd_conn_mark_dirty(conn);
        conn->protocol->receive(conn->self, pd_buf_str(&self->input));
        destroy(self);
        return false;
    }
    if (!self->input.size) pd_buf_free(&self->input);
    /* Reading goes on during a reply, because that is how a client's leaving shows. */
    if (conn->state == PD_CONN_OPEN) pd_conn_set_reading(conn, self->input.size < MAX_PIPELINED_BYTES);
    return true;
}

static void receive(void *context, pd_str bytes) {
    http1 *self = context;
    pd_buf_append(&self->input, bytes.data, bytes.size);
    if (self->input.failed)
        pd_conn_close(self->conn);
    else
        advance(self);
}

static void flush(void *context) {
    http1 *self = context;
    if (!advance(self)) return;
    pd_conn_send(self->conn);
    if (!self->exchange) return;
    pd_exchange_set_backlog(self->exchange, pd_conn_backlog(self->conn));
    pd_exchange_report_pressure(self->exchange);
    if (is_over(self)) pd_conn_mark_dirty(self->conn);
}

static void tick(void *context, uint64_t now_ms) {
    http1 *self = context;
    if (self->exchange ? pd_exchange_check_timeout(self->exchange, now_ms)
                       : now_ms - self->idle_since_ms > pd_ms_of(self->front->limits.idle_timeout_s))
        pd_conn_finish(self->conn);
}

static void stop(void *context, const pd_error *why) {
    http1 *self = context;
    if (self->exchange) pd_exchange_refuse(self->exchange, 503, why);
}

static const pd_protocol protocol = {receive, flush, tick, NULL, stop, destroy};

bool pd_http_open(void *front, pd_conn *conn) {
    http1 *self = malloc(sizeof *self);
    if (!self) return false;
    *self = (http1){.front = front, .conn = conn, .idle_since_ms = pd_conn_now_ms(conn)};
    llhttp_init(&self->parser, HTTP_REQUEST, &settings);
    self->parser.data = self;
    conn->protocol = &protocol;
    conn->self = self;
    return true;
}
