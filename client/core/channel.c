#include "client/core/internal.h"

#include <stdarg.h>
#include <stdlib.h>

enum { DEFAULT_CALLS_PER_CONNECTION = 100 };

pd_status pd_channel_new(uv_loop_t *loop, const pd_endpoint *endpoint, const pd_channel_options *options,
                         pd_channel **out, pd_error *err) {
    const char *key = options->api_key ? options->api_key : "";
    for (const char *at = key; *at; at++)
        if ((unsigned char)*at < ' ' || *at == 0x7f)
            return pd_fail(err, PD_INVALID, "the API key has a control character");
    /* Whoever names an authority expects it to be asked. */
    if (options->ca_file && !endpoint->tls_host[0])
        return pd_fail(err, PD_INVALID, "a CA file needs an https:// or grpcs:// URL");
    pd_channel *channel = calloc(1, sizeof *channel);
    if (!channel) return pd_fail_no_memory(err);
    channel->loop = loop;
    channel->endpoint = *endpoint;
    channel->max_calls_per_connection =
        options->max_calls_per_connection ? options->max_calls_per_connection : DEFAULT_CALLS_PER_CONNECTION;
    if (*key) pd_buf_printf(&channel->authorization, "Bearer %s", key);
    pd_status status = channel->authorization.failed ? pd_fail_no_memory(err) : PD_OK;
    if (status == PD_OK && endpoint->tls_host[0]) status = pd_tls_client_context(options->ca_file, &channel->tls, err);
    if (status == PD_OK)
        *out = channel;
    else
        pd_channel_close(channel);
    return status;
}

static void close_links(struct pd_link_list *list) {
    while (!LIST_EMPTY(list)) pd_link_close(LIST_FIRST(list), PD_CANCELLED, "cancelled");
}

void pd_channel_close(pd_channel *channel) {
    if (!channel) return;
    close_links(&channel->grpc_links);
    close_links(&channel->busy_http_links);
    close_links(&channel->idle_http_links);
    pd_tls_context_free(channel->tls);
    pd_buf_free(&channel->authorization);
    free(channel);
}

static void on_deadline(uv_timer_t *timer) { pd_call_fail(timer->data, PD_TIMEOUT, "the deadline passed"); }

pd_call *pd_call_new(pd_channel *channel, size_t size, uint64_t timeout_ms, pd_call_handler handler,
                     void (*abandon)(pd_call *call)) {
    pd_call *call = calloc(1, size);
    if (!call) return NULL;
    call->handler = handler;
    call->abandon = abandon;
    uv_timer_init(channel->loop, &call->timer);
    call->timer.data = call;
    if (timeout_ms) {
        uv_update_time(channel->loop); /* the loop may not have run for long */
        uv_timer_start(&call->timer, on_deadline, timeout_ms, 0);
    }
    return call;
}

static void report_and_free(uv_handle_t *timer) {
    pd_call *call = timer->data;
    call->handler.on_end(call->handler.context, &call->result);
    pd_buf_free(&call->request);
    pd_buf_free(&call->input);
    free(call);
}

void pd_call_end(pd_call *call, const pd_error *result) {
    if (call->ended) return;
    call->ended = true;
    call->result = *result;
    call->abandon(call);
    uv_close((uv_handle_t *)&call->timer, report_and_free);
}

void pd_call_fail(pd_call *call, pd_status status, const char *format, ...) {
    pd_error result = {.status = status};
    va_list args;
    va_start(args, format);
    vsnprintf(result.message, sizeof result.message, format, args);
    va_end(args);
    pd_call_end(call, &result);
}

void pd_call_cancel(pd_call *call) { pd_call_fail(call, PD_CANCELLED, "cancelled"); }
