/* An exchange's life, and its request. */
#include "server/http/carrier.h"
#include "server/http/duplex.h"

#include "base/clock.h"
#include "base/math.h"

#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OVERHEAD_BYTES = 1024 };     /* of an exchange and its carrier's stream, roughly */
enum { MIN_BODY_BYTES_PER_MS = 1 }; /* so that a trickle cannot hold memory for ever */
enum { RANDOM_ID_BYTES = 16 };
enum { LARGE_BODY_BYTES = 512 << 10 };

static uint64_t full_deadline_ms(const pd_exchange *exchange) {
    return pd_conn_now_ms(exchange->conn) + pd_ms_of(exchange->front->limits.header_timeout_s);
}

pd_exchange *pd_exchange_new(pd_front *front, pd_conn *conn, const pd_carrier_ops *ops, void *carrier) {
    pd_exchange *exchange = malloc(sizeof *exchange);
    if (!exchange) return NULL;
    *exchange = (pd_exchange){.front = front, .conn = conn, .ops = ops, .carrier = carrier, .arrival_ns = pd_now_ns()};
    exchange->max_body_bytes = front->limits.max_body_bytes;
    exchange->method = exchange->path = pd_str_of("");
    exchange->deadline_ms = full_deadline_ms(exchange);
    return exchange;
}

void pd_exchange_free(pd_exchange *exchange) {
    if (!exchange) return;
    if (exchange->events) exchange->events->on_gone(exchange->context);
    if (exchange->request != PD_REQUEST_HEAD && exchange->reply != PD_REPLY_ENDED)
        pd_access_log(exchange, PD_ENDING_DISCONNECTED);
    pd_exchange_set_awaited(exchange, false);
    exchange->front->bytes_in_flight -= exchange->charged_bytes;
    pd_buf_free(&exchange->head);
    pd_buf_free(&exchange->body);
    pd_buf_free(&exchange->reply_headers);
    free(exchange);
}

void pd_exchange_recharge(pd_exchange *exchange) {
    size_t bytes =
        OVERHEAD_BYTES + exchange->head.size + exchange->body.size + exchange->taken_bytes + exchange->backlog;
    exchange->front->bytes_in_flight += bytes - exchange->charged_bytes;
    exchange->charged_bytes = bytes;
}

void pd_exchange_set_awaited(pd_exchange *exchange, bool awaited) {
    exchange->front->n_awaited += (size_t)awaited - exchange->is_awaited;
    exchange->is_awaited = awaited;
}

static bool is_safe_id(pd_str id) {
    for (size_t i = 0; i < id.size; i++)
        if ((uint8_t)id.data[i] <= ' ' || (uint8_t)id.data[i] > '~' || strchr("\"'\\", id.data[i])) return false;
    return id.size > 0 && id.size <= PD_MAX_REQUEST_ID;
}

static void choose_request_id(pd_exchange *exchange) {
    pd_str given = pd_exchange_header(exchange, "x-request-id");
    if (is_safe_id(given)) {
        memcpy(exchange->request_id, given.data, given.size);
        return;
    }
    uint8_t bytes[RANDOM_ID_BYTES];
    randombytes_buf(bytes, sizeof bytes);
    sodium_bin2hex(exchange->request_id, sizeof exchange->request_id, bytes, sizeof bytes);
}

/* Adds the bare path to the headers, under a name that no client can send. */
static void add_bare_path(pd_buf *head) {
    pd_str target = pd_headers_find(head, ":path");
    if (!target.data) return;
    const char *path = target.data;
    const char *authority = path[0] == '/' ? NULL : strstr(path, "://"); /* as a proxy writes it */
    if (authority) path = authority + 3 + strcspn(authority + 3, "/?");
    size_t offset = (size_t)(path - head->data), size = strcspn(path, "?#");
    pd_buf_append(head, ":bare", sizeof ":bare");
    char *copy = pd_buf_extend(head, size + 1);
    if (!copy) return;
    memcpy(copy, head->data + offset, size);
    copy[size] = '\0';
}

static void read_head(pd_exchange *exchange) {
    exchange->request = PD_REQUEST_BODY;
    exchange->deadline_ms = full_deadline_ms(exchange);
    add_bare_path(&exchange->head);
    pd_str method = pd_exchange_header(exchange, ":method"), path = pd_exchange_header(exchange, ":bare");
    exchange->is_head = pd_str_is(method, "HEAD");
    if (method.data) exchange->method = exchange->is_head ? pd_str_of("GET") : method;
    if (path.data) exchange->path = path;

    /* Not application/grpc-web, which is another protocol. */
    pd_str type = pd_exchange_header(exchange, "content-type");
    size_t size = strlen("application/grpc");
    exchange->is_grpc = exchange->ops->can_carry_grpc && type.size >= size &&
                        !memcmp(type.data, "application/grpc", size) && strchr("+;", type.data[size]);
    choose_request_id(exchange);
    pd_exchange_recharge(exchange);
}

void pd_exchange_on_head(pd_exchange *exchange) {
    read_head(exchange);
    if (exchange->head.failed)
        pd_exchange_refusef(exchange, 503, PD_NO_MEMORY, "out of memory");
    else
        pd_front_admit(exchange);
}

/* Doubling a large body would copy megabytes on the loop's thread. Pages that stay untouched cost nothing. A
 * stream of messages does double: the allocator hands its smaller buffers out again without new page faults. */
static void append_body(pd_exchange *exchange, pd_str data) {
    pd_buf *body = &exchange->body;
    if (!exchange->open_ended && body->size <= LARGE_BODY_BYTES && body->size + data.size > LARGE_BODY_BYTES) {
        pd_str length = pd_exchange_header(exchange, "content-length");
        size_t most = PD_MIN(length.data ? strtoull(length.data, NULL, 10) : SIZE_MAX, exchange->max_body_bytes);
        if (most > body->size) pd_buf_reserve(body, most - body->size);
    }
    pd_buf_append(body, data.data, data.size);
}

/* A probe's few bytes always fit. More would let streams that need no key, or that rest, fill the memory. */
static bool fits_in_flight(const pd_exchange *exchange, size_t size) {
    const pd_front *front = exchange->front;
    if (!exchange->is_awaited && exchange->body.size + size <= OVERHEAD_BYTES) return true;
    return front->bytes_in_flight + size <= front->limits.max_bytes_in_flight;
}

void pd_exchange_on_data(pd_exchange *exchange, pd_str data) {
    uint64_t earned_ms = exchange->deadline_ms + data.size / MIN_BODY_BYTES_PER_MS;
    exchange->deadline_ms = PD_MIN(earned_ms, full_deadline_ms(exchange));
    if (exchange->reply == PD_REPLY_ENDED) return;
    if (exchange->body.size + data.size > exchange->max_body_bytes) {
        pd_exchange_refuse_large_body(exchange);
    } else if (!fits_in_flight(exchange, data.size)) {
        pd_exchange_refuse_overload(exchange);
    } else {
        append_body(exchange, data);
        pd_exchange_recharge(exchange);
        if (exchange->body.failed)
            pd_exchange_refusef(exchange, 503, PD_NO_MEMORY, "out of memory");
        else if (exchange->on_body)
            exchange->on_body(exchange->context);
    }
}

void pd_exchange_on_complete(pd_exchange *exchange) {
    exchange->request = PD_REQUEST_COMPLETE;
    if (exchange->reply == PD_REPLY_ENDED) return;
    if (exchange->on_body)
        exchange->on_body(exchange->context);
    else
        pd_front_dispatch(exchange);
}

bool pd_exchange_check_timeout(pd_exchange *exchange, uint64_t now_ms) {
    if (exchange->open_ended && (!exchange->body.size || exchange->congested || exchange->is_paused))
        exchange->deadline_ms = full_deadline_ms(exchange);
    if (exchange->request == PD_REQUEST_COMPLETE || now_ms <= exchange->deadline_ms) return false;
    pd_exchange_refusef(exchange, 408, PD_TIMEOUT, "the request's %s took too long to arrive",
                        exchange->request == PD_REQUEST_HEAD ? "headers" : "body");
    return true;
}

void pd_exchange_refuse(pd_exchange *exchange, int http_status, const pd_error *why) {
    if (exchange->reply == PD_REPLY_ENDED) return;
    if (exchange->request == PD_REQUEST_HEAD) read_head(exchange);
    if (exchange->events) exchange->events->on_gone(exchange->context);
    exchange->events = NULL;
    pd_buf_free(&exchange->reply_headers);
    if (exchange->is_grpc)
        exchange->front->grpc.refuse(exchange, http_status, why);
    else if (exchange->reply == PD_REPLY_NONE)
        exchange->front->routes.refuse(exchange, http_status, why);
    else
        pd_exchange_abort(exchange);
}

void pd_exchange_refusef(pd_exchange *exchange, int http_status, pd_status status, const char *format, ...) {
    pd_error why = {.status = status};
    va_list args;
    va_start(args, format);
    vsnprintf(why.message, sizeof why.message, format, args);
    va_end(args);
    pd_exchange_refuse(exchange, http_status, &why);
}

void pd_exchange_refuse_large_head(pd_exchange *exchange) {
    pd_exchange_refusef(exchange, 431, PD_TOO_LARGE, "the request's headers are larger than the limit of %zu bytes",
                        exchange->front->limits.max_header_bytes);
}

void pd_exchange_refuse_large_body(pd_exchange *exchange) {
    pd_exchange_refusef(exchange, 413, PD_TOO_LARGE, "the request's body is larger than the limit of %zu bytes",
                        exchange->max_body_bytes);
}

void pd_exchange_refuse_overload(pd_exchange *exchange) {
    pd_exchange_refusef(exchange, 429, PD_BUSY, "the server holds too many bytes of other requests; try again shortly");
}

pd_str pd_exchange_method(const pd_exchange *exchange) { return exchange->method; }
pd_str pd_exchange_path(const pd_exchange *exchange) { return exchange->path; }
pd_str pd_exchange_header(const pd_exchange *exchange, const char *name) {
    return pd_headers_find(&exchange->head, name);
}
pd_str pd_exchange_request_id(const pd_exchange *exchange) { return pd_str_of(exchange->request_id); }
uint32_t pd_exchange_tenant(const pd_exchange *exchange) { return exchange->tenant; }
uint64_t pd_exchange_arrival_ns(const pd_exchange *exchange) { return exchange->arrival_ns; }
pd_str pd_exchange_body(const pd_exchange *exchange) { return pd_buf_str(&exchange->body); }
bool pd_exchange_body_complete(const pd_exchange *exchange) { return exchange->request == PD_REQUEST_COMPLETE; }

pd_buf pd_exchange_take_body(pd_exchange *exchange) {
    pd_buf body = exchange->body;
    exchange->body = (pd_buf){0};
    exchange->taken_bytes += body.size;
    return body;
}

void pd_exchange_consume_body(pd_exchange *exchange, size_t size) {
    pd_buf_consume(&exchange->body, size);
    if (!exchange->body.size) pd_buf_free(&exchange->body);
    pd_exchange_recharge(exchange);
}

void pd_exchange_pause_body(pd_exchange *exchange, bool paused) {
    if (paused != exchange->is_paused) exchange->ops->pause_body(exchange->carrier, paused);
    exchange->is_paused = paused;
}

void pd_exchange_watch(pd_exchange *exchange, const pd_exchange_events *events, void *context) {
    exchange->events = events;
    exchange->context = context;
}

void pd_exchange_stream_body(pd_exchange *exchange, void (*on_body)(void *context), size_t max_bytes, bool open_ended) {
    exchange->max_body_bytes = max_bytes;
    exchange->on_body = on_body;
    exchange->open_ended = open_ended;
    if (open_ended) pd_exchange_set_awaited(exchange, false);
}
