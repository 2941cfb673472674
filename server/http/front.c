#include "server/http/front.h"

#include "server/http/carrier.h"
#include "server/http/cors.h"
#include "server/status/page.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_OPEN_BODY_BYTES = 4 << 10 };

static pd_status check_phase(const pd_front *front, pd_error *err) {
    switch (front->phase) {
    case PD_PHASE_READY: return PD_OK;
    case PD_PHASE_LOADING: return pd_fail(err, PD_UNAVAILABLE, "the model is still loading");
    case PD_PHASE_LEAVING:
    case PD_PHASE_DRAINING: return pd_fail(err, PD_UNAVAILABLE, "the server is shutting down");
    default: return pd_fail(err, PD_UNAVAILABLE, "the server has failed and is shutting down");
    }
}

static pd_status check_alive(const pd_front *front, pd_error *err) {
    if (front->stuck) return pd_fail(err, PD_UNAVAILABLE, "the engine has work but makes no progress");
    return front->phase == PD_PHASE_FAILED ? check_phase(front, err) : PD_OK;
}

pd_status pd_front_check_ready(const pd_front *front, pd_error *err) {
    PD_TRY(check_phase(front, err));
    return check_alive(front, err);
}

/* These need no key, and are answered under any load and in any phase. */
static bool is_open(const pd_exchange *exchange) {
    static const char health[] = "/grpc.health.v1.Health/";
    pd_str path = exchange->path;
    if (exchange->is_grpc) return strncmp(path.data, health, sizeof health - 1) == 0;
    return pd_str_is(path, "/health") || pd_str_is(path, "/livez") || pd_str_is(path, "/metrics") ||
           pd_str_is(path, "/") || pd_cors_is_preflight(exchange);
}

static void guard_entry(pd_exchange *exchange) {
    pd_front *front = exchange->front;
    pd_error why;
    pd_status key = pd_auth_check(&front->auth, pd_exchange_header(exchange, "authorization"), &exchange->tenant, &why);
    exchange->is_authenticated = key == PD_OK && front->auth.n_keys;
    if (key != PD_OK)
        pd_exchange_refuse(exchange, 401, &why);
    else if (front->phase != PD_PHASE_LEAVING && check_phase(front, &why) != PD_OK)
        pd_exchange_refuse(exchange, 503, &why);
    else if (exchange->conn->surplus)
        pd_exchange_refusef(exchange, 429, PD_BUSY, "the server has too many connections; try again shortly");
    else if (front->bytes_in_flight > front->limits.max_bytes_in_flight)
        pd_exchange_refuse_overload(exchange);
    else
        pd_exchange_set_awaited(exchange, true);
}

static void guard_body(pd_exchange *exchange) {
    pd_str length = pd_exchange_header(exchange, "content-length");
    pd_str encoding = pd_exchange_header(exchange, "content-encoding");
    pd_str expect = pd_exchange_header(exchange, "expect");
    if (length.data && strtoull(length.data, NULL, 10) > exchange->max_body_bytes)
        pd_exchange_refuse_large_body(exchange);
    else if (encoding.size && !pd_header_is(encoding, "identity"))
        pd_exchange_refusef(exchange, 415, PD_UNSUPPORTED, "compressed request bodies are not supported");
    else if (pd_header_is(expect, "100-continue"))
        exchange->ops->send_continue(exchange->carrier);
    else if (expect.size)
        pd_exchange_refusef(exchange, 417, PD_UNSUPPORTED, "the only expectation that can be met is 100-continue");
}

void pd_front_admit(pd_exchange *exchange) {
    exchange->is_open = is_open(exchange);
    if (exchange->is_open)
        exchange->max_body_bytes = MAX_OPEN_BODY_BYTES;
    else
        guard_entry(exchange);
    if (exchange->reply != PD_REPLY_NONE) return;
    if (exchange->is_grpc)
        exchange->front->grpc.handle(exchange->front->grpc.context, exchange);
    else
        guard_body(exchange);
}

static void refuse_method(pd_exchange *exchange) {
    pd_exchange_refusef(exchange, 405, PD_INVALID, "%s takes only GET", exchange->path.data);
}

static void answer_root(pd_exchange *exchange) {
    if (pd_str_is(exchange->method, "GET"))
        pd_status_page_reply(exchange);
    else
        refuse_method(exchange);
}

static void answer_probe(pd_exchange *exchange, pd_status (*check)(const pd_front *, pd_error *)) {
    pd_error why;
    if (!pd_str_is(exchange->method, "GET"))
        refuse_method(exchange);
    else if (check(exchange->front, &why) != PD_OK)
        pd_exchange_refuse(exchange, 503, &why);
    else
        pd_exchange_reply(exchange, 200, NULL, (pd_str){0});
}

void pd_front_dispatch(pd_exchange *exchange) {
    pd_front *front = exchange->front;
    if (pd_cors_is_preflight(exchange))
        pd_cors_answer_preflight(exchange);
    else if (pd_str_is(exchange->path, "/health"))
        answer_probe(exchange, pd_front_check_ready);
    else if (pd_str_is(exchange->path, "/livez"))
        answer_probe(exchange, check_alive);
    else if (pd_str_is(exchange->path, "/"))
        answer_root(exchange);
    else if (front->routes.handle)
        front->routes.handle(front->routes.context, exchange);
    else
        answer_probe(exchange, check_phase); /* /metrics, before there is a model */
}
