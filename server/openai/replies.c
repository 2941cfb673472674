#include "server/openai/replies.h"

#include "server/openai/request.h"
#include "server/openai/routes.h"

int pd_oai_http_status(pd_status status) {
    switch (status) {
    case PD_INVALID:
    case PD_UNSUPPORTED: return 400;
    case PD_UNAUTHENTICATED: return 401;
    case PD_NOT_FOUND: return 404;
    case PD_TOO_LARGE: return 413;
    case PD_BUSY: return 429;
    case PD_UNAVAILABLE: return 503;
    case PD_TIMEOUT: return 504;
    default: return 500;
    }
}

static const char *type_of(int http_status) {
    switch (http_status) {
    case 401: return "authentication_error";
    case 404: return "not_found_error";
    case 429: return "rate_limit_error";
    default: return http_status < 500 ? "invalid_request_error" : "server_error";
    }
}

static void write_error(pd_buf *out, int http_status, const char *message) {
    pd_json json = {.out = out};
    pd_json_begin_object(&json);
    pd_json_begin_object(pd_json_key(&json, "error"));
    pd_json_string(pd_json_key(&json, "message"), message);
    pd_json_string(pd_json_key(&json, "type"), type_of(http_status));
    pd_str field = pd_oai_blamed_field(message);
    pd_json_key(&json, "param");
    if (field.size && (http_status == 400 || http_status == 404))
        pd_json_str(&json, field);
    else
        pd_json_null(&json);
    pd_json_int(pd_json_key(&json, "code"), http_status); /* as in vLLM: within a stream, nothing else carries it */
    pd_json_end_object(&json);
    pd_json_end_object(&json);
}

void pd_oai_write_error(pd_buf *out, const pd_error *error) {
    write_error(out, pd_oai_http_status(error->status), error->message);
}

void pd_openai_refuse(pd_exchange *exchange, int http_status, const pd_error *why) {
    pd_buf body = {0};
    write_error(&body, http_status, why->message);
    pd_exchange_reply(exchange, http_status, "application/json", body.failed ? pd_str_of("") : pd_buf_str(&body));
    pd_buf_free(&body);
}

void pd_oai_reply_error(pd_exchange *exchange, const pd_error *error) {
    pd_openai_refuse(exchange, pd_oai_http_status(error->status), error);
}

void pd_oai_reply(pd_exchange *exchange, const char *content_type, pd_buf *body) {
    if (body->failed)
        pd_oai_reply_error(exchange, &(pd_error){PD_NO_MEMORY, "out of memory"});
    else
        pd_exchange_reply(exchange, 200, content_type, pd_buf_str(body));
    pd_buf_free(body);
}

void pd_oai_write_ids(pd_json *json, const int32_t *ids, size_t count) {
    pd_json_begin_array(json);
    for (size_t i = 0; i < count; i++) pd_json_int(json, ids[i]);
    pd_json_end_array(json);
}
