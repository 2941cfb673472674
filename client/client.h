/* The blocking client's inside, which its files share. */
#ifndef PD_CLIENT_CLIENT_H
#define PD_CLIENT_CLIENT_H

#include "client/core/channel.h"
#include "client/paged_client.h"

struct pd_client {
    uv_loop_t loop;
    uv_async_t cancel;
    char *url, *api_key, *ca_file;
    uint64_t timeout_ms;
    pd_channel *channel; /* NULL until the first call */

    pd_call *call; /* in progress */
    pd_error error;
    pd_client_on_delta *on_delta;
    void *context; /* the callback's, or else the call's own */
    pd_buf delta_text;

    pd_client_model model;
    pd_buf model_text;
    pd_client_geometry geometry;
};

/* `on_data` gets the client as its context. Failures are in client->error. */
pd_status pd_client_start_call(pd_client *client, pd_grpc_call_options options, void (*on_data)(void *, pd_str));
pd_status pd_client_await_call(pd_client *client);
/* The two together. */
pd_status pd_client_run_call(pd_client *client, pd_grpc_call_options options, void (*on_data)(void *, pd_str));
/* For on_data. Fails the call if it returns false. */
bool pd_client_decode_reply(pd_client *client, pd_str bytes, const pb_msgdesc_t *type, void *message);

#endif
