#include "client/core/endpoint.h"

#include "base/buffer.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>

static bool skip(const char **text, const char *start) {
    if (strncmp(*text, start, strlen(start)) != 0) return false;
    *text += strlen(start);
    return true;
}

static pd_status use_unix_socket(const char *path, pd_endpoint *endpoint, pd_error *err) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strncmp(path, "///", 3) == 0) path += 2;
    if (!*path || strlen(path) >= sizeof address.sun_path)
        return pd_fail(err, PD_INVALID, "a socket's path must have 1 to %zu bytes", sizeof address.sun_path - 1);
    memcpy(address.sun_path, path, strlen(path) + 1);
    memcpy(&endpoint->addresses[0].storage, &address, sizeof address);
    endpoint->addresses[0].size = sizeof address;
    endpoint->n_addresses = 1;
    snprintf(endpoint->name, sizeof endpoint->name, "%s", path);
    snprintf(endpoint->authority, sizeof endpoint->authority, "localhost");
    return PD_OK;
}

static pd_status look_up(const char *host, const char *port, pd_endpoint *endpoint, pd_error *err) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found = NULL;
    int code = getaddrinfo(host, port, &hints, &found);
    if (code != 0) return pd_fail(err, PD_UNAVAILABLE, "cannot find the host %s: %s", host, gai_strerror(code));
    for (struct addrinfo *at = found; at && endpoint->n_addresses < PD_ENDPOINT_MAX_ADDRESSES; at = at->ai_next) {
        pd_endpoint_address *address = &endpoint->addresses[endpoint->n_addresses++];
        memcpy(&address->storage, at->ai_addr, at->ai_addrlen);
        address->size = at->ai_addrlen;
    }
    freeaddrinfo(found);
    return PD_OK;
}

static bool is_port(const char *text) {
    long port = strtol(text, NULL, 10);
    return !text[strspn(text, "0123456789")] && port >= 1 && port <= 65535;
}

static pd_status use_host(pd_endpoint *endpoint, bool is_tls, pd_error *err) {
    char copy[PD_ENDPOINT_MAX_TEXT];
    memcpy(copy, endpoint->authority, sizeof copy);
    bool bracketed = copy[0] == '[';
    char *host = copy + bracketed, *end = host + strcspn(host, bracketed ? "]" : ":");
    const char *port = end + (bracketed && *end);
    if (end == host || (bracketed && !*end) || strchr(host, '@'))
        return pd_fail(err, PD_INVALID, "the URL must name a host, as in http://127.0.0.1:8000");
    if (!*port && (is_tls || endpoint->is_http)) port = is_tls ? ":443" : ":80";
    if (!skip(&port, ":") || !is_port(port))
        return pd_fail(err, PD_INVALID, "the URL needs a port from 1 to 65535 after its host");
    *end = '\0';
    if (is_tls) snprintf(endpoint->tls_host, sizeof endpoint->tls_host, "%s", host);
    return look_up(host, port, endpoint, err);
}

static void set_prefix(pd_endpoint *endpoint, const char *path) {
    size_t length = strlen(path);
    while (length && path[length - 1] == '/') length--;
    if (length >= 3 && pd_str_is((pd_str){path + length - 3, 3}, "/v1")) length -= 3;
    memcpy(endpoint->prefix, path, length);
}

pd_status pd_endpoint_resolve(const char *url, pd_endpoint *endpoint, pd_error *err) {
    *endpoint = (pd_endpoint){0};
    endpoint->is_http = skip(&url, "http+unix:");
    if (endpoint->is_http || skip(&url, "unix:")) return use_unix_socket(url, endpoint, err);
    bool is_https = skip(&url, "https://"), is_tls = is_https || skip(&url, "grpcs://");
    endpoint->is_http = is_https || (!is_tls && skip(&url, "http://"));
    if (!is_tls && !endpoint->is_http && !skip(&url, "grpc://") && strstr(url, "://"))
        return pd_fail(err, PD_INVALID, "the URL must start with http://, https://, grpc://, grpcs:// or unix:");
    if (strlen(url) >= PD_ENDPOINT_MAX_TEXT) return pd_fail(err, PD_INVALID, "the URL is too long");
    for (const char *at = url; *at; at++)
        if ((unsigned char)*at <= ' ') return pd_fail(err, PD_INVALID, "the URL has a space or a control character");

    size_t authority_length = strcspn(url, "/");
    memcpy(endpoint->authority, url, authority_length);
    memcpy(endpoint->name, url, authority_length);
    set_prefix(endpoint, url + authority_length);
    return use_host(endpoint, is_tls, err);
}
