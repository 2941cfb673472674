/* Where a server is. These spellings are understood:
 *
 *   grpc://HOST:PORT   HOST:PORT   unix:PATH
 *   http://HOST[:PORT][/PREFIX]    http+unix:PATH
 *
 * grpcs:// and https:// are the same over TLS. An IPv6 address goes in brackets. A prefix's final "/v1" is dropped, so
 * that an OpenAI base URL works as it is. */
#ifndef PD_CLIENT_CORE_ENDPOINT_H
#define PD_CLIENT_CORE_ENDPOINT_H

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <sys/socket.h>

enum { PD_ENDPOINT_MAX_ADDRESSES = 4, PD_ENDPOINT_MAX_TEXT = 272 };

typedef struct {
    struct sockaddr_storage storage;
    socklen_t size;
} pd_endpoint_address;

typedef struct {
    bool is_http;                         /* what the URL asks for; a channel carries both kinds of call regardless */
    char tls_host[PD_ENDPOINT_MAX_TEXT];  /* what the certificate must name; empty without TLS */
    char name[PD_ENDPOINT_MAX_TEXT];      /* for messages */
    char authority[PD_ENDPOINT_MAX_TEXT]; /* for the Host header */
    char prefix[PD_ENDPOINT_MAX_TEXT];    /* goes before the path of every HTTP call */
    pd_endpoint_address addresses[PD_ENDPOINT_MAX_ADDRESSES]; /* tried in turn */
    size_t n_addresses;
} pd_endpoint;

/* Blocks while it looks the host's name up. */
pd_status pd_endpoint_resolve(const char *url, pd_endpoint *endpoint, pd_error *err);

#endif
