#include "client/bench/target.h"

#include "base/clock.h"
#include "base/json_reader.h"
#include "base/math.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { RETRY_MS = 100 };

pd_status pd_target_wait(pd_target *target, pd_call *call, pd_collected *collected, pd_error *err) {
    if (!call) return pd_fail_no_memory(err);
    while (!collected->ended) {
        if (target->interrupted) pd_call_cancel(call);
        uv_run(&target->loop, UV_RUN_ONCE);
    }
    if (collected->body.failed) return pd_fail_no_memory(err);
    *err = collected->result;
    return err->status;
}

static void on_signal(uv_signal_t *signal, int number) {
    (void)number;
    ((pd_target *)signal->data)->interrupted = true;
}

static void catch_signals(pd_target *target) {
    static const int numbers[] = {SIGINT, SIGTERM};
    for (size_t i = 0; i < PD_COUNT(numbers); i++) {
        uv_signal_init(&target->loop, &target->signals[i]);
        target->signals[i].data = target;
        uv_signal_start(&target->signals[i], on_signal, numbers[i]);
    }
}

/* Each HTTP request in flight holds a socket. */
static void allow_many_sockets(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static pd_status describe_when_ready(pd_target *target, pd_error *err) {
    uint64_t start_ns = pd_now_ns();
    for (;;) {
        pd_status status = target->protocol->describe(target, err);
        if (target->interrupted) return pd_fail(err, PD_CANCELLED, "interrupted");
        if (status != PD_UNAVAILABLE || pd_seconds_since(start_ns) >= target->options.ready_seconds) return status;
        uv_sleep(RETRY_MS);
    }
}

static pd_status read_http_options(pd_target *target, pd_error *err) {
    pd_target_options *options = &target->options;
    if (!options->path) options->path = "/v1/completions";
    for (const char *at = options->path; *at; at++)
        if ((unsigned char)*at <= ' ') return pd_fail(err, PD_INVALID, "the endpoint has a space or control character");
    if (options->path[0] != '/') return pd_fail(err, PD_INVALID, "the endpoint must start with /");
    target->is_chat = strstr(options->path, "chat/completions") != NULL;
    if (!options->extra_body) return PD_OK;
    json_error_t cause;
    if (pd_json_read(pd_str_of(options->extra_body), 0, &target->extra_body, &cause) == PD_NO_MEMORY)
        return pd_fail_no_memory(err);
    if (json_is_object(target->extra_body)) return PD_OK;
    return pd_fail(err, PD_INVALID, "the extra body must be a JSON object%s%s", target->extra_body ? "" : ": ",
                   target->extra_body ? "" : cause.text);
}

static pd_status connect_target(pd_target *target, pd_error *err) {
    const pd_target_options *options = &target->options;
    pd_endpoint endpoint;
    PD_TRY(pd_endpoint_resolve(options->url, &endpoint, err));
    target->protocol = endpoint.is_http ? &pd_openai_protocol : &pd_grpc_protocol;
    if (options->attention && endpoint.is_http) return pd_fail(err, PD_INVALID, "--attention needs a grpc:// URL");
    if (options->attention) target->protocol = &pd_attention_protocol;
    if (endpoint.is_http)
        PD_TRY(read_http_options(target, err));
    else if (options->path || options->extra_body)
        return pd_fail(err, PD_INVALID, "an endpoint or an extra body needs an http:// URL");
    PD_TRY(pd_channel_new(&target->loop, &endpoint,
                          &(pd_channel_options){.api_key = options->api_key, .ca_file = options->ca_file},
                          &target->channel, err));
    PD_TRY(describe_when_ready(target, err));
    if (target->model.failed) return pd_fail_no_memory(err);
    if (options->vocab_size) target->vocab_size = options->vocab_size;
    if (options->max_model_len) target->max_model_len = options->max_model_len;
    target->sends_text = options->text_prompts || target->is_chat || !target->vocab_size;
    return PD_OK;
}

pd_status pd_target_open(const pd_target_options *options, pd_target **out, pd_error *err) {
    pd_target *target = calloc(1, sizeof *target);
    if (!target) return pd_fail_no_memory(err);
    if (uv_loop_init(&target->loop) != 0) {
        free(target);
        return pd_fail(err, PD_IO, "cannot start an event loop");
    }
    target->options = *options;
    uv_loop_configure(&target->loop, UV_METRICS_IDLE_TIME);
    catch_signals(target);
    allow_many_sockets();
    pd_status status = connect_target(target, err);
    if (status == PD_OK)
        *out = target;
    else
        pd_target_close(target);
    return status;
}

void pd_target_close(pd_target *target) {
    if (!target) return;
    while (target->n_sessions) uv_run(&target->loop, UV_RUN_ONCE);
    pd_channel_close(target->channel);
    for (size_t i = 0; i < PD_COUNT(target->signals); i++) uv_close((uv_handle_t *)&target->signals[i], NULL);
    uv_run(&target->loop, UV_RUN_DEFAULT);
    uv_loop_close(&target->loop);
    json_decref(target->extra_body);
    pd_buf_free(&target->model);
    pd_buf_free(&target->noise);
    free(target);
}

bool pd_target_adapt(pd_target *target, const pd_error *refusal, unsigned refused_when_sent) {
    if (refusal->status != PD_INVALID || target->protocol != &pd_openai_protocol) return false;
    unsigned named = (strstr(refusal->message, "ignore_eos") ? PD_REFUSES_IGNORE_EOS : 0) |
                     (strstr(refusal->message, "stream_options") ? PD_REFUSES_STREAM_OPTIONS : 0);
    target->refused_fields |= named;
    return (named & ~refused_when_sent) != 0;
}
