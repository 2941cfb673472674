#include "server/http/cors.h"

#include "server/http/carrier.h"

#include <string.h>

/* The entry that allows the request's origin, or NULL. */
static const char *allowed_origin(const pd_exchange *exchange) {
    pd_str origin = pd_exchange_header(exchange, "origin");
    for (size_t i = 0; origin.data && i < exchange->front->n_allowed_origins; i++) {
        const char *allowed = exchange->front->allowed_origins[i];
        if (strcmp(allowed, "*") == 0 || pd_header_is(origin, allowed)) return allowed;
    }
    return NULL;
}

bool pd_cors_is_preflight(const pd_exchange *exchange) {
    return exchange->front->n_allowed_origins && !exchange->is_grpc && pd_str_is(exchange->method, "OPTIONS") &&
           pd_exchange_header(exchange, "origin").data &&
           pd_exchange_header(exchange, "access-control-request-method").data;
}

void pd_cors_answer_preflight(pd_exchange *exchange) {
    if (!allowed_origin(exchange)) {
        pd_exchange_refusef(exchange, 400, PD_INVALID, "this origin is not among the server's --allowed-origins");
        return;
    }
    /* "*" would not cover Authorization. The parsers have refused control characters, so the value is safe to echo. */
    pd_str wanted = pd_exchange_header(exchange, "access-control-request-headers");
    if (wanted.size) pd_exchange_add_header(exchange, "access-control-allow-headers", wanted.data);
    pd_exchange_add_header(exchange, "access-control-allow-methods", "GET, POST");
    pd_exchange_add_header(exchange, "access-control-max-age", "600");
    pd_exchange_reply(exchange, 204, NULL, (pd_str){0});
}

void pd_cors_add_headers(pd_exchange *exchange) {
    if (!exchange->front->n_allowed_origins || exchange->is_grpc) return;
    pd_exchange_add_header(exchange, "vary", "origin");
    const char *allowed = allowed_origin(exchange);
    if (!allowed) return;
    pd_exchange_add_header(exchange, "access-control-allow-origin",
                           strcmp(allowed, "*") == 0 ? allowed : pd_exchange_header(exchange, "origin").data);
    pd_exchange_add_header(exchange, "access-control-expose-headers", "x-request-id, retry-after");
}
