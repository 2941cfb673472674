/* The OpenAI-compatible HTTP API, with vLLM's additions and /metrics. */
#ifndef PD_SERVER_OPENAI_ROUTES_H
#define PD_SERVER_OPENAI_ROUTES_H

#include "server/generation/generation.h"
#include "server/http/exchange.h"

/* Borrows the generator. Every exchange must have ended or be gone before that closes. */
pd_http_routes pd_openai_routes(pd_generator *generator);
/* The routes' `refuse`, for the time before there is a generator. */
void pd_openai_refuse(pd_exchange *exchange, int http_status, const pd_error *why);

#endif
