#include "server/net/net.h"

#include "base/log.h"

#include <ctype.h>
#include <netinet/tcp.h>
#include <stdlib.h>

enum {
    MAX_SURPLUS = 128,
    SURPLUS_LIFE_MS = 2000,
    LINGER_SILENCE_MS = 2000,
    STOPPING_LINGER_SILENCE_MS = 100,
    KEEPALIVE_DELAY_S = 60,
    /* Left to itself the kernel takes megabytes for a client that has stopped reading, and the engine would go on. */
    MAX_KERNEL_UNSENT = 64 << 10,
    MAX_UNREAD_TLS_ANSWERS = 256 << 10, /* in bytes; a handshake takes a few thousand */
};

void pd_socket_init(pd_socket *socket, uv_loop_t *loop, uv_handle_type type, void *data) {
    if (type == UV_TCP)
        uv_tcp_init(loop, &socket->tcp);
    else
        uv_pipe_init(loop, &socket->pipe, 0);
    socket->handle.data = data;
}

void pd_conn_mark_dirty(pd_conn *conn) {
    if (conn->dirty || conn->state >= PD_CONN_LINGERING) return;
    conn->dirty = true;
    conn->net->n_dirty++;
    TAILQ_INSERT_TAIL(&conn->net->dirty, conn, dirty_link);
}

static void mark_clean(pd_conn *conn) {
    if (!conn->dirty) return;
    conn->dirty = false;
    conn->net->n_dirty--;
    TAILQ_REMOVE(&conn->net->dirty, conn, dirty_link);
}

static void mark_urgent(pd_conn *conn) {
    pd_net *net = conn->net;
    pd_conn_mark_dirty(conn);
    TAILQ_REMOVE(&net->dirty, conn, dirty_link);
    TAILQ_INSERT_HEAD(&net->dirty, conn, dirty_link);
    net->n_urgent++;
}

static void end_protocol(pd_conn *conn) {
    if (conn->protocol) conn->protocol->destroy(conn->self);
    conn->protocol = NULL;
}

static void on_closed(uv_handle_t *handle) {
    pd_conn *conn = handle->data;
    end_protocol(conn);
    if (conn->net->next_to_tick == conn) conn->net->next_to_tick = LIST_NEXT(conn, link);
    LIST_REMOVE(conn, link);
    conn->net->n_conns--;
    conn->net->n_surplus -= conn->surplus;
    pd_tls_free(conn->tls);
    pd_buf_free(&conn->out);
    pd_buf_free(&conn->encrypted);
    pd_buf_free(&conn->sending);
    free(conn);
}

void pd_conn_close(pd_conn *conn) {
    if (conn->state == PD_CONN_CLOSED) return;
    conn->state = PD_CONN_CLOSED;
    mark_clean(conn);
    uv_close(&conn->socket.handle, on_closed);
}

void pd_conn_finish(pd_conn *conn) {
    if (conn->state != PD_CONN_OPEN) return;
    conn->state = PD_CONN_FINISHING;
    pd_conn_set_reading(conn, !conn->peer_closed);
    pd_conn_mark_dirty(conn);
}

static void lend_read_buffer(uv_handle_t *handle, size_t suggested_size, uv_buf_t *buffer) {
    (void)suggested_size;
    pd_conn *conn = handle->data;
    *buffer = uv_buf_init(conn->net->read_buffer, PD_NET_READ_SIZE);
}

/* A client that only shut down its sending side looks the same as one that left. It gets what is ready. */
static void on_end_of_input(pd_conn *conn) {
    conn->peer_closed = true;
    pd_conn_finish(conn);
}

/* No TLS record starts with a letter. Someone who forgot the "s" of "https" is told so in words. */
static void refuse_plain_text(pd_conn *conn) {
    pd_tls_close(conn->tls);
    pd_buf_puts(&conn->encrypted, "HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: text/plain\r\n\r\n"
                                  "this port speaks TLS: use https:// or grpcs://\n");
    pd_conn_finish(conn);
}

static void decrypt(pd_conn *conn, pd_str bytes) {
    char buffer[PD_TLS_RECORD_BYTES];
    pd_str text;
    pd_error error;
    pd_status status;
    while ((status = pd_tls_read(conn->tls, &bytes, buffer, &text, &error)) == PD_OK && text.size) {
        conn->protocol->receive(conn->self, text);
        if (conn->state != PD_CONN_OPEN) return;
    }
    if (status == PD_CANCELLED) {
        on_end_of_input(conn);
    } else if (status != PD_OK) {
        pd_log_debug("dropping a client, for TLS has failed: %s", error.message);
        pd_conn_finish(conn);
    } else if (conn->encrypted.size > MAX_UNREAD_TLS_ANSWERS) {
        pd_conn_close(conn);
    }
}

static void receive(pd_conn *conn, pd_str bytes) {
    mark_urgent(conn);
    /* While reads fill the buffer libuv makes 32 in a row, and a few uploads would keep everyone else waiting. */
    conn->has_had_its_turn = bytes.size == PD_NET_READ_SIZE;
    if (conn->has_had_its_turn) uv_read_stop(&conn->socket.stream);
    if (!conn->tls)
        conn->protocol->receive(conn->self, bytes);
    else if (!conn->has_spoken && isupper((uint8_t)bytes.data[0]))
        refuse_plain_text(conn);
    else
        decrypt(conn, bytes);
    conn->has_spoken = true;
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer) {
    pd_conn *conn = stream->data;
    if (size == UV_EOF && conn->state != PD_CONN_LINGERING) {
        on_end_of_input(conn);
    } else if (size < 0) {
        pd_conn_close(conn);
    } else if (size > 0 && conn->state == PD_CONN_OPEN) {
        receive(conn, (pd_str){buffer->base, (size_t)size});
    } else if (size > 0 && conn->state == PD_CONN_LINGERING) {
        conn->last_progress_ms = pd_conn_now_ms(conn);
    }
}

static void update_reading(pd_conn *conn) {
    if (!conn->reading || conn->has_had_its_turn)
        uv_read_stop(&conn->socket.stream);
    else if (uv_read_start(&conn->socket.stream, lend_read_buffer, on_read) != 0)
        pd_conn_close(conn);
}

void pd_conn_set_reading(pd_conn *conn, bool reading) {
    if (conn->reading == reading || conn->state == PD_CONN_CLOSED) return;
    conn->reading = reading;
    update_reading(conn);
}

size_t pd_conn_backlog(const pd_conn *conn) {
    return conn->out.size + conn->encrypted.size + uv_stream_get_write_queue_size(&conn->socket.stream);
}

static void on_written(uv_write_t *write, int status) {
    pd_conn *conn = write->handle->data;
    pd_buf_free(&conn->sending);
    if (status == 0)
        pd_conn_mark_dirty(conn);
    else
        pd_conn_close(conn);
}

void pd_conn_send(pd_conn *conn) {
    pd_buf *wire = conn->tls ? &conn->encrypted : &conn->out;
    if (conn->tls && !conn->sending.size) pd_tls_write(conn->tls, &conn->out);
    if (conn->out.failed || wire->failed) pd_conn_close(conn);
    if (!wire->size || conn->sending.size || conn->state >= PD_CONN_LINGERING) return;
    uv_buf_t bytes = {.base = wire->data, .len = wire->size};
    int result = uv_try_write(&conn->socket.stream, &bytes, 1);
    size_t taken = result > 0 ? (size_t)result : 0;
    if (taken == bytes.len) {
        pd_buf_free(wire);
        return;
    }
    conn->sending = *wire;
    *wire = (pd_buf){0};
    bytes = (uv_buf_t){.base = bytes.base + taken, .len = bytes.len - taken};
    conn->unsent_seen = bytes.len;
    conn->last_progress_ms = pd_conn_now_ms(conn);
    if ((result < 0 && result != UV_EAGAIN) || uv_write(&conn->write, &conn->socket.stream, &bytes, 1, on_written) != 0)
        pd_conn_close(conn);
}

static void linger(pd_conn *conn) {
    uv_os_fd_t fd;
    if (conn->peer_closed || uv_fileno(&conn->socket.handle, &fd) != 0 || shutdown(fd, SHUT_WR) != 0) {
        pd_conn_close(conn);
        return;
    }
    conn->state = PD_CONN_LINGERING;
    end_protocol(conn);
    conn->last_progress_ms = pd_conn_now_ms(conn);
    conn->linger_end_ms = conn->last_progress_ms + pd_ms_of(conn->net->limits->header_timeout_s);
}

static bool has_sent_all(const pd_conn *conn) {
    return conn->state == PD_CONN_FINISHING && !conn->dirty && !conn->sending.size;
}

void pd_conn_flush(pd_conn *conn) {
    mark_clean(conn);
    if (conn->has_had_its_turn) {
        conn->has_had_its_turn = false;
        update_reading(conn);
    }
    conn->protocol->flush(conn->self);
    if (conn->tls && has_sent_all(conn)) {
        pd_tls_close(conn->tls);
        pd_conn_send(conn);
    }
    if (has_sent_all(conn)) linger(conn);
}

static bool has_stalled(pd_conn *conn, uint64_t now_ms) {
    size_t unsent = uv_stream_get_write_queue_size(&conn->socket.stream);
    if (!unsent) return false;
    if (unsent != conn->unsent_seen) conn->last_progress_ms = now_ms;
    conn->unsent_seen = unsent;
    return now_ms - conn->last_progress_ms > pd_ms_of(conn->net->limits->stall_timeout_s);
}

static bool is_handshake_overdue(const pd_conn *conn, uint64_t now_ms) {
    return conn->tls && conn->state == PD_CONN_OPEN && !pd_tls_is_open(conn->tls) &&
           now_ms - conn->opened_ms > pd_ms_of(conn->net->limits->header_timeout_s);
}

void pd_conn_tick(pd_conn *conn, uint64_t now_ms) {
    if (conn->state == PD_CONN_CLOSED) return;
    if ((conn->surplus && now_ms - conn->opened_ms > SURPLUS_LIFE_MS) || is_handshake_overdue(conn, now_ms)) {
        pd_conn_close(conn);
    } else if (conn->state == PD_CONN_LINGERING) {
        uint64_t silence_ms = conn->net->stopping ? STOPPING_LINGER_SILENCE_MS : LINGER_SILENCE_MS;
        if (now_ms - conn->last_progress_ms > silence_ms || now_ms > conn->linger_end_ms) pd_conn_close(conn);
    } else if (has_stalled(conn, now_ms)) {
        pd_log_debug("dropping a client that has stopped reading");
        pd_conn_close(conn);
    } else if (conn->state == PD_CONN_OPEN) {
        conn->protocol->tick(conn->self, now_ms);
    }
}

static void tune_tcp(uv_tcp_t *tcp) {
    uv_tcp_nodelay(tcp, 1);
    uv_tcp_keepalive(tcp, 1, KEEPALIVE_DELAY_S);
    uv_os_fd_t fd;
    if (uv_fileno((uv_handle_t *)tcp, &fd) == 0)
        setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){MAX_KERNEL_UNSENT}, sizeof(int));
}

void pd_net_accept(pd_listener *listener) {
    pd_net *net = listener->net;
    pd_conn *conn = calloc(1, sizeof *conn);
    listener->starved = !conn;
    if (!conn) return;
    conn->net = net;
    conn->opened_ms = uv_now(net->loop);
    conn->surplus = net->n_conns - net->n_surplus >= net->max_conns;
    LIST_INSERT_HEAD(&net->conns, conn, link);
    net->n_conns++;
    net->n_surplus += conn->surplus;
    pd_socket_init(&conn->socket, net->loop, listener->socket.handle.type, conn);
    if (uv_accept(&listener->socket.stream, &conn->socket.stream) != 0 ||
        (conn->surplus && net->n_surplus > MAX_SURPLUS) ||
        (net->tls && !(conn->tls = pd_tls_accept(net->tls, &conn->encrypted))) || !net->on_open(net->context, conn)) {
        pd_conn_close(conn);
        return;
    }
    if (conn->socket.handle.type == UV_TCP) tune_tcp(&conn->socket.tcp);
    pd_conn_set_reading(conn, true);
}
