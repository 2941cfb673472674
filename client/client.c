/* The blocking client: a private loop that runs while a call lasts. */
#include "client/client.h"

#include "client/request.h"
#include "proto/grpc.h"

#include <stdlib.h>
#include <string.h>

static void on_cancel(uv_async_t *async) {
    pd_client *client = async->data;
    if (client->call) pd_call_cancel(client->call);
}

pd_client *pd_client_new(const char *url, const char *api_key) {
    pd_client *client = calloc(1, sizeof *client);
    if (!client) return NULL;
    if (uv_loop_init(&client->loop) != 0) goto free_client;
    if (uv_async_init(&client->loop, &client->cancel, on_cancel) != 0) goto close_loop;
    client->cancel.data = client;
    client->url = strdup(url ? url : "");
    client->api_key = strdup(api_key ? api_key : "");
    if (client->url && client->api_key) return client;
    pd_client_free(client);
    return NULL;

close_loop:
    uv_loop_close(&client->loop);
free_client:
    free(client);
    return NULL;
}

void pd_client_free(pd_client *client) {
    if (!client) return;
    pd_channel_close(client->channel);
    uv_close((uv_handle_t *)&client->cancel, NULL);
    uv_run(&client->loop, UV_RUN_DEFAULT);
    uv_loop_close(&client->loop);
    pd_buf_free(&client->delta_text);
    pd_buf_free(&client->model_text);
    free(client->url);
    free(client->api_key);
    free(client->ca_file);
    free(client);
}

static void disconnect(pd_client *client) {
    pd_channel_close(client->channel);
    client->channel = NULL;
}

pd_client_code pd_client_set_ca_file(pd_client *client, const char *path) {
    client->error = (pd_error){0};
    char *copy = path ? strdup(path) : NULL;
    if (path && !copy) return (pd_client_code)pd_grpc_code_of(pd_fail_no_memory(&client->error));
    free(client->ca_file);
    client->ca_file = copy;
    disconnect(client);
    return PD_CLIENT_OK;
}

void pd_client_set_timeout(pd_client *client, uint64_t timeout_ms) { client->timeout_ms = timeout_ms; }
void pd_client_cancel(pd_client *client) { uv_async_send(&client->cancel); }
const char *pd_client_error(const pd_client *client) { return client->error.message; }

static void on_end(void *context, const pd_error *result) {
    pd_client *client = context;
    client->call = NULL;
    if (client->error.status == PD_OK) client->error = *result;
    /* The server may have moved: look its name up again next time. */
    if (result->status == PD_UNAVAILABLE) disconnect(client);
}

pd_status pd_client_start_call(pd_client *client, pd_grpc_call_options options, void (*on_data)(void *, pd_str)) {
    /* Notices a connection that the server has closed meanwhile, and drops a cancellation meant for an earlier call. */
    uv_run(&client->loop, UV_RUN_NOWAIT);
    if (!client->channel) {
        pd_endpoint endpoint;
        PD_TRY(pd_endpoint_resolve(client->url, &endpoint, &client->error));
        PD_TRY(pd_channel_new(&client->loop, &endpoint,
                              &(pd_channel_options){.api_key = client->api_key, .ca_file = client->ca_file},
                              &client->channel, &client->error));
    }
    options.timeout_ms = client->timeout_ms;
    client->call = pd_call_grpc(client->channel, &options, (pd_call_handler){on_data, on_end, client});
    return client->call ? PD_OK : pd_fail_no_memory(&client->error);
}

pd_status pd_client_await_call(pd_client *client) {
    while (client->call) uv_run(&client->loop, UV_RUN_ONCE);
    return client->error.status;
}

pd_status pd_client_run_call(pd_client *client, pd_grpc_call_options options, void (*on_data)(void *, pd_str)) {
    PD_TRY(pd_client_start_call(client, options, on_data));
    return pd_client_await_call(client);
}

bool pd_client_decode_reply(pd_client *client, pd_str bytes, const pb_msgdesc_t *type, void *message) {
    if (pd_proto_decode(bytes, type, message, &client->error) == PD_OK) return true;
    pd_error_set(&client->error, PD_INTERNAL, "the server's reply: %s", client->error.message);
    pd_call_cancel(client->call);
    return false;
}

/* Copies the texts into `storage`, each with a NUL, and points them there. */
static bool terminate_texts(pd_client *client, pd_buf *storage, pd_str *const *texts) {
    if (storage->failed) pd_buf_free(storage);
    pd_buf_truncate(storage, 0);
    for (pd_str *const *text = texts; *text; text++) {
        pd_buf_append(storage, (*text)->data, (*text)->size);
        pd_buf_putc(storage, '\0');
    }
    if (storage->failed) {
        (void)pd_fail_no_memory(&client->error);
        return false;
    }
    for (const char *at = storage->data; *texts; at += (*texts++)->size + 1) (*texts)->data = at;
    return true;
}

static void on_info(void *context, pd_str bytes) {
    pd_client *client = context;
    paged_v1_InfoResponse info = {0};
    if (!pd_client_decode_reply(client, bytes, paged_v1_InfoResponse_fields, &info)) return;
    if (terminate_texts(client, &client->model_text, (pd_str *[]){&info.model, &info.version, NULL}))
        client->model = (pd_client_model){
            .model = info.model.data,
            .server_version = info.version.data,
            .vocab_size = info.vocab_size,
            .max_model_len = info.max_model_len,
            .has_tokenizer = info.has_tokenizer,
            .has_chat_template = info.has_chat_template,
        };
    pd_proto_release(paged_v1_InfoResponse_fields, &info);
}

pd_client_code pd_client_info(pd_client *client, const pd_client_model **model) {
    client->error = (pd_error){0};
    client->model = (pd_client_model){0};
    pd_grpc_call_options options = {
        .path = PD_GRPC_INFO_PATH, .type = paged_v1_InfoRequest_fields, .message = &(paged_v1_InfoRequest){0}};
    pd_status status = pd_client_run_call(client, options, on_info);
    if (status == PD_OK && !client->model.model) status = pd_fail(&client->error, PD_INTERNAL, "the reply is empty");
    *model = status == PD_OK ? &client->model : NULL;
    return (pd_client_code)pd_grpc_code_of(status);
}

static void on_response(void *context, pd_str bytes) {
    pd_client *client = context;
    paged_v1_GenerateResponse response = {0};
    if (!pd_client_decode_reply(client, bytes, paged_v1_GenerateResponse_fields, &response)) return;
    bool go_on =
        terminate_texts(client, &client->delta_text,
                        (pd_str *[]){&response.text, &response.reasoning_content, &response.finish_reason, NULL});
    pd_client_delta delta = {
        .index = response.index,
        .text = response.text.data,
        .text_size = response.text.size,
        .reasoning = response.reasoning_content.data,
        .reasoning_size = response.reasoning_content.size,
        .token_ids = response.token_ids.items,
        .n_token_ids = response.token_ids.count,
        .finish_reason = response.finish_reason.data,
        .prompt_tokens = response.usage.prompt_tokens,
        .completion_tokens = response.usage.completion_tokens,
        .cached_tokens = response.usage.cached_tokens,
    };
    if (!go_on || !client->on_delta(client->context, &delta)) pd_call_cancel(client->call);
    pd_proto_release(paged_v1_GenerateResponse_fields, &response);
}

pd_client_code pd_client_generate(pd_client *client, const pd_client_request *request, pd_client_on_delta *on_delta,
                                  void *context) {
    client->error = (pd_error){0};
    client->on_delta = on_delta;
    client->context = context;
    paged_v1_GenerateRequest message;
    pd_grpc_call_options options = {
        .path = PD_GRPC_GENERATE_PATH, .type = paged_v1_GenerateRequest_fields, .message = &message};
    pd_status status = pd_client_request_convert(request, &message, &client->error);
    if (status == PD_OK) status = pd_client_run_call(client, options, on_response);
    pd_client_request_release(&message);
    return (pd_client_code)pd_grpc_code_of(status);
}
