#include "server/http/access_log.h"

#include "base/clock.h"
#include "base/json_writer.h"
#include "base/log.h"
#include "base/math.h"
#include "proto/grpc.h"
#include "server/http/carrier.h"
#include "server/metrics/metrics.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SHOWN_BYTES = 200 };
/* W3C Trace Context: VERSION-TRACE-PARENT-FLAGS. */
enum { TRACE_AT = 3, TRACE_SIZE = 32, PARENT_AT = 36, PARENT_SIZE = 16, TRACEPARENT_SIZE = 55 };

static const char *const ending_names[] = {"complete", "error", "broken_off", "disconnected"};

void pd_exchange_note_tokens(pd_exchange *exchange, uint64_t prompt, uint64_t cached, uint64_t completion) {
    pd_access_record *record = &exchange->record;
    record->has_tokens = true;
    record->prompt_tokens = prompt;
    record->cached_tokens = cached;
    record->completion_tokens = completion;
}

void pd_exchange_note_late_error(pd_exchange *exchange, int http_status) { exchange->record.late_status = http_status; }

void pd_access_note_grpc_status(pd_access_record *record, const char *digits) {
    record->has_grpc_status = true;
    record->grpc_status = (int)strtol(digits, NULL, 10);
}

/* Empty unless the header is valid. A later version may have more fields, which are left out. */
static pd_str read_traceparent(const pd_exchange *exchange) {
    static const char shape[] = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
    const pd_str none = {"", 0};
    pd_str header = pd_exchange_header(exchange, "traceparent");
    const char *text = header.data;
    if (header.size < TRACEPARENT_SIZE || strncmp(text, "ff", 2) == 0) return none;
    for (size_t i = 0; i < TRACEPARENT_SIZE; i++)
        if (!strchr(shape[i] == '-' ? "-" : "0123456789abcdef", text[i])) return none;
    if (header.size > TRACEPARENT_SIZE && (strncmp(text, "00", 2) == 0 || text[TRACEPARENT_SIZE] != '-')) return none;
    if (strspn(text + TRACE_AT, "0") == TRACE_SIZE || strspn(text + PARENT_AT, "0") == PARENT_SIZE) return none;
    return (pd_str){text, TRACEPARENT_SIZE};
}

static pd_str shortened(pd_str text) { return (pd_str){text.data, PD_MIN(text.size, MAX_SHOWN_BYTES)}; }

static void write_request(pd_json *json, const pd_exchange *exchange) {
    pd_json_string(pd_json_key(json, "request_id"), exchange->request_id);
    pd_str traceparent = read_traceparent(exchange);
    if (traceparent.size) {
        pd_json_str(pd_json_key(json, "traceparent"), traceparent);
        pd_json_str(pd_json_key(json, "trace_id"), (pd_str){traceparent.data + TRACE_AT, TRACE_SIZE});
    }
    pd_json_string(pd_json_key(json, "protocol"), exchange->is_grpc ? "grpc" : "http");
    pd_json_str(pd_json_key(json, "method"), exchange->is_head ? pd_str_of("HEAD") : shortened(exchange->method));
    pd_json_str(pd_json_key(json, "path"), shortened(exchange->path));
    if (exchange->is_authenticated) pd_json_uint(pd_json_key(json, "tenant"), exchange->tenant);
}

static void write_reply(pd_json *json, const pd_access_record *record) {
    if (record->http_status) pd_json_int(pd_json_key(json, "status"), record->http_status);
    if (record->has_grpc_status) pd_json_int(pd_json_key(json, "grpc_status"), record->grpc_status);
    if (!record->has_tokens) return;
    pd_json_uint(pd_json_key(json, "prompt_tokens"), record->prompt_tokens);
    pd_json_uint(pd_json_key(json, "cached_tokens"), record->cached_tokens);
    pd_json_uint(pd_json_key(json, "completion_tokens"), record->completion_tokens);
}

static void log_as_json(pd_log_level level, const pd_exchange *exchange, pd_ending ending, double duration_ms) {
    pd_buf members = {0};
    pd_json json = {.out = &members};
    write_request(&json, exchange);
    write_reply(&json, &exchange->record);
    pd_json_string(pd_json_key(&json, "outcome"), ending_names[ending]);
    pd_json_double(pd_json_key(&json, "duration_ms"), duration_ms);
    pd_log_json(level, "request", members.failed ? (pd_str){0} : pd_buf_str(&members));
    pd_buf_free(&members);
}

static void log_as_text(pd_log_level level, const pd_exchange *exchange, pd_ending ending, double duration_ms) {
    pd_str traceparent = read_traceparent(exchange);
    pd_log(level, "%d for %.20s %.*s, request %s, %s after %.1f ms%s%.*s", exchange->record.http_status,
           exchange->method.data, MAX_SHOWN_BYTES, exchange->path.data, exchange->request_id, ending_names[ending],
           duration_ms, traceparent.size ? ", traceparent " : "", (int)traceparent.size, traceparent.data);
}

static void count_refusal(pd_metrics *metrics, const pd_access_record *record) {
    int http = record->late_status ? record->late_status : record->http_status, grpc = record->grpc_status;
    if (http == 429 || grpc == PD_GRPC_RESOURCE_EXHAUSTED)
        metrics->refusals[PD_REFUSAL_OVERLOAD]++;
    else if (http == 401 || grpc == PD_GRPC_UNAUTHENTICATED)
        metrics->refusals[PD_REFUSAL_KEY]++;
    else if (http / 100 == 4 || grpc == PD_GRPC_INVALID_ARGUMENT || grpc == PD_GRPC_NOT_FOUND ||
             grpc == PD_GRPC_UNIMPLEMENTED)
        metrics->refusals[PD_REFUSAL_INVALID]++;
}

void pd_access_log(const pd_exchange *exchange, pd_ending ending) {
    if (exchange->front->metrics) count_refusal(exchange->front->metrics, &exchange->record);
    /* A router may scrape the metrics twenty times a second. */
    pd_log_level level = exchange->front->logs_requests && !exchange->is_open ? PD_LOG_INFO : PD_LOG_DEBUG;
    if (!pd_log_wants(level)) return;
    const pd_access_record *record = &exchange->record;
    if (ending == PD_ENDING_COMPLETE && (record->http_status >= 400 || record->grpc_status || record->late_status))
        ending = PD_ENDING_ERROR;
    double duration_ms = round(pd_seconds_since(exchange->arrival_ns) * 1e6) / 1e3;
    if (pd_log_get_format() == PD_LOG_JSON)
        log_as_json(level, exchange, ending, duration_ms);
    else
        log_as_text(level, exchange, ending, duration_ms);
}
