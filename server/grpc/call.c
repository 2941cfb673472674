#include "server/grpc/call.h"

#include "server/http/duplex.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SMALL_REQUEST_BYTES = 64 << 10, MAX_KEPT_CAPACITY = 512 };

struct pd_call {
    pd_exchange *exchange; /* NULL once the call is over */
    const pd_grpc_method *method;
    void *method_context;
    size_t max_request_bytes;
    const pd_exchange_events *events;
    void *context;
    pd_buf frame;
    size_t n_taken;      /* bytes of the body, by pd_call_next_request */
    uv_timer_t deadline; /* the call is freed when this has closed */
};

/* Where nothing was sent before, the status goes with the headers. */
static void send_status(pd_exchange *exchange, pd_grpc_code code, const char *message) {
    char digits[12];
    snprintf(digits, sizeof digits, "%d", (int)code);
    pd_exchange_add_header(exchange, "grpc-status", digits);
    pd_buf escaped = {0};
    pd_grpc_escape(&escaped, pd_str_of(message));
    if (escaped.size) pd_exchange_add_header(exchange, "grpc-message", escaped.data);
    pd_buf_free(&escaped);
    if (pd_exchange_begun(exchange)) {
        pd_exchange_end(exchange);
        return;
    }
    pd_exchange_add_header(exchange, "grpc-accept-encoding", "identity");
    pd_exchange_reply(exchange, 200, PD_GRPC_CONTENT_TYPE, (pd_str){0});
}

void pd_call_refuse(pd_exchange *exchange, int http_status, const pd_error *why) {
    (void)http_status;
    send_status(exchange, pd_grpc_code_of(why->status), why->message);
}

static void on_closed(uv_handle_t *handle) {
    pd_call *call = handle->data;
    pd_buf_free(&call->frame);
    free(call);
}

static void release(pd_call *call) {
    call->exchange = NULL;
    uv_close((uv_handle_t *)&call->deadline, on_closed);
}

static void finish(pd_call *call, pd_grpc_code code, const char *message) {
    send_status(call->exchange, code, message);
    release(call);
}

void pd_call_finish(pd_call *call, const pd_error *error) {
    finish(call, pd_grpc_code_of(error ? error->status : PD_OK), error ? error->message : "");
}

static void on_gone(void *context) {
    pd_call *call = context;
    if (call->events) call->events->on_gone(call->context);
    release(call);
}

static void on_deadline(uv_timer_t *timer) {
    pd_call *call = timer->data;
    if (call->events) call->events->on_gone(call->context);
    finish(call, PD_GRPC_DEADLINE_EXCEEDED, "the deadline has passed");
}

/* Returns false if that has ended the call. */
static bool next_message(pd_call *call, pd_str *input, pd_str *message) {
    pd_error err;
    pd_status status = pd_grpc_next_message(input, call->max_request_bytes, message, &err);
    if (status == PD_UNSUPPORTED)
        finish(call, PD_GRPC_UNIMPLEMENTED, err.message);
    else if (status != PD_OK)
        pd_call_finish(call, &err);
    else if (!message->data && input->size && pd_exchange_body_complete(call->exchange))
        finish(call, PD_GRPC_INVALID_ARGUMENT, "the request ends inside a message");
    return call->exchange != NULL;
}

static void read_one_request(pd_call *call) {
    pd_str rest = pd_exchange_body(call->exchange), message;
    if (!next_message(call, &rest, &message)) return;
    bool complete = pd_exchange_body_complete(call->exchange);
    if (message.data ? rest.size > 0 : complete)
        finish(call, PD_GRPC_UNIMPLEMENTED, "this method takes exactly one request");
    else if (complete)
        call->method->on_request(call->method_context, call, message);
}

/* Requests wait while the client does not read, so that short ones cannot pile up long replies. */
static void read_request_stream(pd_call *call) {
    pd_str body = pd_exchange_body(call->exchange), rest = body, message;
    while (!pd_exchange_check_congested(call->exchange)) {
        if (!next_message(call, &rest, &message)) return;
        if (!message.data) break;
        call->method->on_request(call->method_context, call, message);
        if (!call->exchange) return;
    }
    pd_exchange_consume_body(call->exchange, body.size - rest.size);
    if (!rest.size && pd_exchange_body_complete(call->exchange)) pd_call_finish(call, NULL);
}

static void on_body(void *context) {
    pd_call *call = context;
    if (call->method->kind == PD_CALL_REQUEST_STREAM)
        read_request_stream(call);
    else if (call->method->kind == PD_CALL_PACED_STREAM)
        call->method->on_request(call->method_context, call, (pd_str){0});
    else
        read_one_request(call);
}

static void on_pressure(void *context, bool congested) {
    pd_call *call = context;
    if (call->events && call->events->on_pressure) call->events->on_pressure(call->context, congested);
    if (call->exchange && !congested && call->method->kind == PD_CALL_REQUEST_STREAM) read_request_stream(call);
}

static const pd_exchange_events exchange_events = {on_gone, on_pressure};

static bool is_protobuf(pd_str content_type) {
    const char *subtype = content_type.data + strlen(PD_GRPC_CONTENT_TYPE);
    return subtype[0] != '+' || strncmp(subtype, "+proto", strlen("+proto")) == 0;
}

static void start_deadline(pd_call *call) {
    pd_str timeout = pd_exchange_header(call->exchange, "grpc-timeout");
    uint64_t timeout_ns;
    if (!timeout.data) return;
    if (!pd_grpc_parse_timeout(timeout, &timeout_ns)) {
        finish(call, PD_GRPC_INVALID_ARGUMENT, "grpc-timeout is malformed");
        return;
    }
    /* The loop's clock is rounded down, and a deadline must not come early. */
    uv_update_time(call->deadline.loop);
    uv_timer_start(&call->deadline, on_deadline, timeout_ns ? timeout_ns / 1000000 + 2 : 0, 0);
}

void pd_call_start(uv_loop_t *loop, pd_exchange *exchange, const pd_grpc_method *method, void *context,
                   size_t max_request_bytes) {
    pd_call *call = NULL;
    if (!method || !pd_str_is(pd_exchange_method(exchange), "POST")) {
        send_status(exchange, PD_GRPC_UNIMPLEMENTED, "there is no such method");
    } else if (!is_protobuf(pd_exchange_header(exchange, "content-type"))) {
        send_status(exchange, PD_GRPC_UNIMPLEMENTED, "the only encoding that is supported is protobuf");
    } else if (!(call = malloc(sizeof *call))) {
        send_status(exchange, PD_GRPC_RESOURCE_EXHAUSTED, "out of memory");
    } else {
        bool is_paced = method->kind == PD_CALL_PACED_STREAM;
        if (method->kind != PD_CALL_LARGE_REQUEST && !is_paced) max_request_bytes = MAX_SMALL_REQUEST_BYTES;
        *call = (pd_call){exchange, method, context, .max_request_bytes = max_request_bytes};
        uv_timer_init(loop, &call->deadline);
        call->deadline.data = call;
        pd_exchange_watch(exchange, &exchange_events, call);
        pd_exchange_stream_body(exchange, on_body,
                                max_request_bytes + PD_GRPC_PREFIX_SIZE + (is_paced ? PD_PAUSE_SLACK : 0),
                                is_paced || method->kind == PD_CALL_REQUEST_STREAM);
        start_deadline(call);
    }
}

pd_exchange *pd_call_exchange(const pd_call *call) { return call->exchange; }
pd_buf pd_call_take_request(pd_call *call) { return pd_exchange_take_body(call->exchange); }

void pd_call_watch(pd_call *call, const pd_exchange_events *events, void *context) {
    call->events = events;
    call->context = context;
}

void *pd_call_watcher(const pd_call *call) { return call->context; }

void pd_call_send_framed(pd_call *call, pd_str frame) {
    if (!pd_exchange_begun(call->exchange)) pd_exchange_begin(call->exchange, 200, PD_GRPC_CONTENT_TYPE);
    pd_exchange_write(call->exchange, frame);
}

void pd_call_send(pd_call *call, const pb_msgdesc_t *type, const void *message) {
    pd_grpc_frame(&call->frame, type, message);
    if (call->frame.failed) pd_exchange_drop_connection(call->exchange);
    pd_call_send_framed(call, call->frame.failed ? (pd_str){0} : pd_buf_str(&call->frame));
    pd_buf_truncate(&call->frame, 0);
    if (call->frame.capacity > MAX_KEPT_CAPACITY) pd_buf_free(&call->frame);
}

bool pd_call_decode(pd_call *call, pd_str bytes, const pb_msgdesc_t *type, void *message) {
    pd_error err;
    if (pd_proto_decode(bytes, type, message, &err) == PD_OK) return true;
    pd_call_finish(call, &err);
    return false;
}

pd_status pd_call_next_request(pd_call *call, pd_str *message, pd_error *err) {
    pd_str body = pd_exchange_body(call->exchange), rest = {body.data + call->n_taken, body.size - call->n_taken};
    PD_TRY(pd_grpc_next_message(&rest, call->max_request_bytes, message, err));
    call->n_taken = body.size - rest.size;
    if (!message->data && rest.size && pd_exchange_body_complete(call->exchange))
        return pd_fail(err, PD_INVALID, "the request ends inside a message");
    return PD_OK;
}

void pd_call_pace(pd_call *call, bool wants_more, bool is_busy) {
    if (call->n_taken) pd_exchange_consume_body(call->exchange, call->n_taken);
    call->n_taken = 0;
    pd_exchange_pause_body(call->exchange, !wants_more);
    pd_exchange_set_awaited(call->exchange, is_busy || pd_exchange_body(call->exchange).size);
}

bool pd_call_requests_ended(const pd_call *call) {
    return pd_exchange_body_complete(call->exchange) && !pd_exchange_body(call->exchange).size;
}

bool pd_call_is_congested(const pd_call *call) { return pd_exchange_check_congested(call->exchange); }
