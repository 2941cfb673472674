#include "server/net/net.h"

#include "base/log.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { BACKLOG = 65535 }; /* the kernel lowers it to net.core.somaxconn */

static void on_connection(uv_stream_t *stream, int status) {
    if (status == 0) pd_net_accept(stream->data);
}

static pd_listener *add_listener(pd_net *net, uv_handle_type type) {
    pd_listener *listener = &net->listeners[net->n_listeners++];
    listener->net = net;
    pd_socket_init(&listener->socket, net->loop, type, listener);
    return listener;
}

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} address;

static in_port_t *port_of(address *at) { return at->any.sa_family == AF_INET ? &at->v4.sin_port : &at->v6.sin6_port; }

static bool is_loopback(const address *at) {
    if (at->any.sa_family == AF_INET) return ntohl(at->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&at->v6.sin6_addr);
}

/* Returns 0 or a libuv error. If `*port` is 0, it becomes the port that was picked. */
static int listen_at(pd_net *net, const struct addrinfo *info, uint16_t *port) {
    address at = {0};
    socklen_t size = info->ai_addrlen;
    memcpy(&at, info->ai_addr, size);
    *port_of(&at) = htons(*port);
    int fd = socket(info->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return -errno;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (info->ai_family == AF_INET6) setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(fd, &at.any, size) != 0 || getsockname(fd, &at.any, &size) != 0) {
        int result = -errno;
        close(fd);
        return result;
    }
    pd_listener *listener = add_listener(net, UV_TCP);
    int result = uv_tcp_open(&listener->socket.tcp, fd);
    if (result != 0) close(fd);
    if (result == 0) result = uv_listen(&listener->socket.stream, BACKLOG, on_connection);
    if (result != 0) return result;
    *port = ntohs(*port_of(&at));
    net->beyond_loopback |= !is_loopback(&at);
    char name[NI_MAXHOST] = "";
    getnameinfo(&at.any, size, name, sizeof name, NULL, 0, NI_NUMERICHOST);
    pd_log_info(info->ai_family == AF_INET6 ? "listening on [%s]:%u" : "listening on %s:%u", name, *port);
    return 0;
}

static bool came_before(const struct addrinfo *first, const struct addrinfo *info) {
    for (; first != info; first = first->ai_next)
        if (first->ai_addrlen == info->ai_addrlen && !memcmp(first->ai_addr, info->ai_addr, info->ai_addrlen))
            return true;
    return false;
}

pd_status pd_net_listen_tcp(pd_net *net, const char *host, uint16_t port, pd_error *err) {
    char bare[NI_MAXHOST];
    size_t length = strlen(host);
    bool bracketed = length > 2 && host[0] == '[' && host[length - 1] == ']';
    snprintf(bare, sizeof bare, "%.*s", (int)(bracketed ? length - 2 : length), host + bracketed);
    struct addrinfo *found;
    int result = getaddrinfo(bare, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (result != 0) return pd_fail(err, PD_INVALID, "cannot resolve the host \"%s\": %s", host, gai_strerror(result));

    /* "localhost" often names ::1 too, even where IPv6 is turned off. */
    bool fatal = false;
    for (struct addrinfo *info = found; info && !fatal && net->n_listeners < PD_NET_MAX_LISTENERS;
         info = info->ai_next) {
        if (came_before(found, info)) continue;
        result = listen_at(net, info, &port);
        fatal = result != 0 && result != UV_EADDRNOTAVAIL && result != UV_EAFNOSUPPORT;
    }
    freeaddrinfo(found);
    if (net->n_listeners && !fatal) return PD_OK;
    return pd_fail(err, PD_IO, "cannot listen on %s port %u: %s", host, port, uv_strerror(result));
}

/* A daemon that was killed leaves its socket file behind. */
static void remove_if_stale(const struct sockaddr_un *at) {
    struct stat info;
    if (lstat(at->sun_path, &info) != 0 || !S_ISSOCK(info.st_mode)) return;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0) return;
    if (connect(fd, (const struct sockaddr *)at, sizeof *at) != 0 && errno == ECONNREFUSED) unlink(at->sun_path);
    close(fd);
}

pd_status pd_net_listen_unix(pd_net *net, const char *path, pd_error *err) {
    struct sockaddr_un at = {.sun_family = AF_UNIX};
    if (!*path || strlen(path) >= sizeof at.sun_path)
        return pd_fail(err, PD_INVALID, "the path of a Unix socket must have 1 to %zu bytes", sizeof at.sun_path - 1);
    memcpy(at.sun_path, path, strlen(path));
    remove_if_stale(&at);
    pd_listener *listener = add_listener(net, UV_NAMED_PIPE);
    int result = uv_pipe_bind(&listener->socket.pipe, path); /* closing it removes the file */
    if (result == 0) result = uv_listen(&listener->socket.stream, BACKLOG, on_connection);
    if (result != 0) return pd_fail(err, PD_IO, "cannot listen on %s: %s", path, uv_strerror(result));
    pd_log_info("listening on unix:%s", path);
    return PD_OK;
}
