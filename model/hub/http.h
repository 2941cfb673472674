/* Requests to the hub, through a libcurl that is loaded on first use. */
#ifndef PD_MODEL_HUB_HTTP_H
#define PD_MODEL_HUB_HTTP_H

#include "model/hub/settings.h"

#include <stdint.h>

typedef struct pd_hub_http pd_hub_http;

/* What the replies to one request said, redirects included. A header that none had is "" or -1. */
typedef struct {
    long code;
    char commit[64], tag[136];
    int64_t size;
    uint64_t body_offset; /* where in the file the body starts */
    char error_code[64], error_message[256];
    long retry_after_seconds;
} pd_hub_reply;

typedef struct {
    const char *url;
    uint64_t offset; /* a wish: see body_offset */
    /* Gets the body of a successful reply. NULL makes the request a HEAD. */
    pd_status (*on_body)(void *context, const pd_hub_reply *reply, pd_str bytes, pd_error *err);
    void *context;
} pd_hub_request;

/* Borrows the settings. */
pd_status pd_hub_http_new(const pd_hub_settings *settings, pd_hub_http **out, pd_error *err);
void pd_hub_http_free(pd_hub_http *http);

/* Follows redirects; only the endpoint's own scheme, host and port get the token. PD_UNAVAILABLE is worth another try,
 * and PD_NOT_FOUND and PD_UNAUTHENTICATED are the hub's 404, 401 and 403. */
pd_status pd_hub_http_fetch(pd_hub_http *http, const pd_hub_request *request, pd_hub_reply *reply, pd_error *err);

/* Waits before the next try, longer after each failure, or as long as the reply asks. */
void pd_hub_back_off(const pd_hub_reply *reply, int n_failures, const pd_error *cause);

#endif
