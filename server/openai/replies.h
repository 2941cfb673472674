/* Whole JSON replies, and errors in OpenAI's shape. */
#ifndef PD_SERVER_OPENAI_REPLIES_H
#define PD_SERVER_OPENAI_REPLIES_H

#include "base/json_writer.h"
#include "server/http/exchange.h"

int pd_oai_http_status(pd_status status);
/* Appends {"error": {...}}. */
void pd_oai_write_error(pd_buf *out, const pd_error *error);
void pd_oai_reply_error(pd_exchange *exchange, const pd_error *error);
/* 200, or an error if `body` ran out of memory. Frees it. */
void pd_oai_reply(pd_exchange *exchange, const char *content_type, pd_buf *body);
static inline void pd_oai_reply_json(pd_exchange *exchange, pd_buf *body) {
    pd_oai_reply(exchange, "application/json", body);
}

void pd_oai_write_ids(pd_json *json, const int32_t *ids, size_t count);

#endif
