/* A connection's socket. It is polled rather than wrapped in a uv_stream_t, whose writes raise SIGPIPE: a library
 * cannot ask its host to ignore that signal. */
#include "client/core/internal.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CANNOT_CONNECT "cannot connect to %s: %s"

static void on_poll(uv_poll_t *poll, int status, int events);

static void watch(pd_link *link, int events) {
    if (events != link->watched_events) uv_poll_start(&link->poll, events, on_poll);
    link->watched_events = events;
}

static int start_connecting(const pd_endpoint_address *address) {
    int fd = socket(address->storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return -errno;
    if (address->storage.ss_family != AF_UNIX) setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (connect(fd, (const struct sockaddr *)&address->storage, address->size) == 0 || errno == EINPROGRESS) return fd;
    int cause = errno;
    close(fd);
    return -cause;
}

/* Starts on the next address that does not fail at once. Returns 0 or an errno. */
static int dial(pd_link *link) {
    const pd_endpoint *endpoint = &link->channel->endpoint;
    int fd = -EDESTADDRREQ;
    while (fd < 0 && link->next_address < endpoint->n_addresses)
        fd = start_connecting(&endpoint->addresses[link->next_address++]);
    if (fd < 0) return -fd;
    int code = uv_poll_init(link->channel->loop, &link->poll, fd);
    if (code < 0) {
        close(fd);
        return -code;
    }
    link->poll.data = link;
    link->fd = fd;
    link->state = PD_LINK_CONNECTING;
    link->watched_events = 0;
    watch(link, UV_WRITABLE);
    return 0;
}

static void after_socket_closed(uv_handle_t *poll) {
    pd_link *link = poll->data;
    if (link->channel) {
        int cause = dial(link);
        if (!cause) return;
        pd_link_close(link, PD_UNAVAILABLE, CANNOT_CONNECT, link->channel->endpoint.name, strerror(cause));
    }
    link->protocol->release(link);
    pd_buf_free(&link->output);
    pd_buf_free(&link->encrypted);
    free(link);
}

static void close_socket(pd_link *link) {
    uv_close((uv_handle_t *)&link->poll, after_socket_closed);
    close(link->fd);
}

void pd_link_close(pd_link *link, pd_status status, const char *format, ...) {
    if (!link->channel) return;
    pd_error cause = {.status = status};
    va_list args;
    va_start(args, format);
    vsnprintf(cause.message, sizeof cause.message, format, args);
    va_end(args);
    LIST_REMOVE(link, peers);
    link->channel = NULL;
    pd_tls_free(link->tls); /* now, since the channel and its context may go before the link does */
    link->tls = NULL;
    if (link->state != PD_LINK_REDIALLING) close_socket(link);
    link->protocol->on_closed(link, &cause);
}

void pd_link_flush(pd_link *link) {
    pd_buf *wire = link->tls ? &link->encrypted : &link->output;
    if (link->tls) pd_tls_write(link->tls, &link->output);
    if (link->output.failed || wire->failed) pd_link_close(link, PD_NO_MEMORY, "out of memory");
    if (!link->channel || link->state != PD_LINK_OPEN) return;
    while (link->sent < wire->size) {
        ssize_t sent = send(link->fd, wire->data + link->sent, wire->size - link->sent, MSG_NOSIGNAL);
        if (sent < 0 && errno == EINTR) continue;
        if (sent < 0 && errno == EAGAIN) {
            watch(link, UV_READABLE | UV_WRITABLE);
            return;
        }
        if (sent < 0) break; /* reading reports it, after any refusal that the server sent first */
        link->sent += (size_t)sent;
    }
    pd_buf_free(wire);
    link->sent = 0;
    watch(link, UV_READABLE);
}

static void start_talking(pd_link *link) {
    const pd_channel *channel = link->channel;
    link->state = PD_LINK_OPEN;
    if (channel->tls) {
        link->tls =
            pd_tls_connect(channel->tls, channel->endpoint.tls_host, link->protocol->alpn_name, &link->encrypted);
        if (!link->tls) pd_link_close(link, PD_UNAVAILABLE, "cannot start TLS with %s", channel->endpoint.name);
    }
    pd_link_flush(link);
}

static void finish_connecting(pd_link *link) {
    int cause = 0;
    if (getsockopt(link->fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause}) != 0) cause = errno;
    if (!cause) {
        start_talking(link);
    } else if (link->next_address < link->channel->endpoint.n_addresses) {
        link->state = PD_LINK_REDIALLING;
        close_socket(link);
    } else {
        pd_link_close(link, PD_UNAVAILABLE, CANNOT_CONNECT, link->channel->endpoint.name, strerror(cause));
    }
}

static void on_end_of_input(pd_link *link, bool cleanly) {
    link->ended_cleanly = cleanly;
    pd_link_close(link, PD_UNAVAILABLE, "%s closed the connection", link->channel->endpoint.name);
}

static void decrypt(pd_link *link, pd_str bytes) {
    char buffer[PD_TLS_RECORD_BYTES];
    pd_str text;
    pd_error error;
    pd_status status;
    while ((status = pd_tls_read(link->tls, &bytes, buffer, &text, &error)) == PD_OK && text.size) {
        link->protocol->on_bytes(link, text);
        if (!link->channel) return;
    }
    pd_link_flush(link); /* the handshake's next step, what waited for its end, or an alert */
    if (!link->channel || status == PD_OK) return;
    if (status == PD_CANCELLED)
        on_end_of_input(link, true);
    else
        pd_link_close(link, status, "TLS with %s failed: %s", link->channel->endpoint.name, error.message);
}

/* Returns whether there may be more to read. */
static bool receive(pd_link *link) {
    char bytes[1 << 16];
    ssize_t size = recv(link->fd, bytes, sizeof bytes, 0);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (size < 0)
        pd_link_close(link, PD_UNAVAILABLE, "lost the connection to %s: %s", link->channel->endpoint.name,
                      strerror(errno));
    else if (size == 0)
        on_end_of_input(link, !link->tls); /* anyone on the path can forge it, so TLS has its own */
    else
        (link->tls ? decrypt : link->protocol->on_bytes)(link, (pd_str){bytes, (size_t)size});
    return link->channel != NULL;
}

static void on_poll(uv_poll_t *poll, int status, int events) {
    pd_link *link = poll->data;
    if (status < 0) link->watched_events = 0; /* libuv has stopped polling */
    if (link->state == PD_LINK_CONNECTING) {
        finish_connecting(link);
    } else if (status < 0) {
        while (receive(link)) continue;
        pd_link_close(link, PD_UNAVAILABLE, "lost the connection");
    } else {
        if (events & UV_READABLE) receive(link);
        if (events & UV_WRITABLE) pd_link_flush(link);
    }
}

pd_link *pd_link_open(pd_channel *channel, struct pd_link_list *list, const pd_link_protocol *protocol, size_t size,
                      pd_error *err) {
    pd_link *link = calloc(1, size);
    if (!link) {
        (void)pd_fail_no_memory(err);
        return NULL;
    }
    link->channel = channel;
    link->protocol = protocol;
    int cause = dial(link);
    if (cause) {
        pd_error_set(err, PD_UNAVAILABLE, CANNOT_CONNECT, channel->endpoint.name, strerror(cause));
        free(link);
        return NULL;
    }
    LIST_INSERT_HEAD(list, link, peers);
    return link;
}
