#include "tests/server/wire.h"

#include "base/math.h"

#include <endian.h>
#include <errno.h>
#include <llhttp.h>
#include <nghttp2/nghttp2.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { PATIENCE_MS = 60000, CHUNK_SIZE = 16 << 10 };

/* If nobody listens, the socket reads as closed. */
static int dial(const char *socket_path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", socket_path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    PD_ASSERT(fd >= 0);
    while (connect(fd, (const struct sockaddr *)&address, sizeof address) != 0 && errno == EINTR) continue;
    return fd;
}

/* What is sent fits the socket's buffer, so this cannot wait for a server that waits for us to read. */
static void send_all(int fd, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t sent = send(fd, (const char *)data + done, size - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return;
        if (sent > 0) done += (size_t)sent;
    }
}

/* 0 at the end. */
static size_t receive(int fd, char chunk[CHUNK_SIZE]) {
    int n_ready;
    do n_ready = poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, PATIENCE_MS);
    while (n_ready < 0 && errno == EINTR);
    PD_ASSERT(n_ready == 1);
    ssize_t size = read(fd, chunk, CHUNK_SIZE);
    return size > 0 ? (size_t)size : 0;
}

void wire_raw(const char *socket_path, pd_str bytes) {
    char chunk[CHUNK_SIZE];
    int fd = dial(socket_path);
    send_all(fd, bytes.data, bytes.size);
    shutdown(fd, SHUT_WR);
    while (receive(fd, chunk)) continue;
    close(fd);
}

/* ---------------------------------------------------------------- HTTP/1.1 */

static int on_body(llhttp_t *parser, const char *data, size_t size) {
    pd_buf_append(&((wire_reply *)parser->data)->body, data, size);
    return 0;
}

static int on_reply_end(llhttp_t *parser) {
    ((wire_reply *)parser->data)->status = parser->status_code;
    return 0;
}

wire_reply wire_http(const char *socket_path, const char *route, pd_str body) {
    pd_buf request = {0};
    pd_buf_printf(&request, "%s %s HTTP/1.1\r\nhost: test\r\nconnection: close\r\n", body.data ? "POST" : "GET", route);
    pd_buf_printf(&request, "content-type: application/json\r\ncontent-length: %zu\r\n\r\n", body.size);
    pd_buf_append(&request, body.data, body.size);
    int fd = dial(socket_path);
    send_all(fd, request.data, request.size);
    pd_buf_free(&request);

    static const llhttp_settings_t settings = {.on_body = on_body, .on_message_complete = on_reply_end};
    wire_reply reply = {.status = WIRE_BROKEN};
    llhttp_t parser;
    llhttp_init(&parser, HTTP_RESPONSE, &settings);
    parser.data = &reply;
    char chunk[CHUNK_SIZE];
    for (size_t size; (size = receive(fd, chunk));) {
        PD_ASSERT(reply.status == WIRE_BROKEN);
        PD_ASSERT(llhttp_execute(&parser, chunk, size) == HPE_OK);
    }
    close(fd);
    return reply;
}

/* ---------------------------------------------------------------- gRPC */

typedef struct {
    pd_str unsent;
    wire_reply reply;
    bool closed;
} grpc_call;

static ssize_t give_messages(nghttp2_session *session, int32_t stream, uint8_t *out, size_t room, uint32_t *flags,
                             nghttp2_data_source *source, void *user) {
    (void)session, (void)stream, (void)source;
    pd_str *unsent = &((grpc_call *)user)->unsent;
    size_t size = PD_MIN(room, unsent->size);
    memcpy(out, unsent->data, size);
    *unsent = (pd_str){unsent->data + size, unsent->size - size};
    if (!unsent->size) *flags |= NGHTTP2_DATA_FLAG_EOF;
    return (ssize_t)size;
}

static int on_header(nghttp2_session *session, const nghttp2_frame *frame, const uint8_t *name, size_t name_size,
                     const uint8_t *value, size_t value_size, uint8_t flags, void *user) {
    (void)session, (void)value_size, (void)flags;
    wire_reply *reply = &((grpc_call *)user)->reply;
    if (!pd_str_is((pd_str){(const char *)name, name_size}, "grpc-status")) return 0;
    PD_ASSERT(reply->status == WIRE_BROKEN && (frame->hd.flags & NGHTTP2_FLAG_END_STREAM));
    reply->status = (int)strtol((const char *)value, NULL, 10);
    return 0;
}

static int on_data(nghttp2_session *session, uint8_t flags, int32_t stream, const uint8_t *data, size_t size,
                   void *user) {
    (void)session, (void)flags, (void)stream;
    pd_buf_append(&((grpc_call *)user)->reply.body, data, size);
    return 0;
}

static int on_stream_close(nghttp2_session *session, int32_t stream, uint32_t code, void *user) {
    (void)session, (void)stream;
    PD_ASSERT(code != NGHTTP2_PROTOCOL_ERROR && code != NGHTTP2_STREAM_CLOSED);
    ((grpc_call *)user)->closed = true;
    return 0;
}

static nghttp2_nv header(const char *name, const char *value) {
    return (nghttp2_nv){(uint8_t *)name, (uint8_t *)value, strlen(name), strlen(value), NGHTTP2_NV_FLAG_NONE};
}

static nghttp2_session *begin_call(const char *method, grpc_call *call) {
    nghttp2_session_callbacks *callbacks;
    nghttp2_session *session;
    PD_ASSERT(nghttp2_session_callbacks_new(&callbacks) == 0);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
    PD_ASSERT(nghttp2_session_client_new(&session, callbacks, call) == 0);
    nghttp2_session_callbacks_del(callbacks);

    const nghttp2_nv headers[] = {header(":method", "POST"), header(":scheme", "http"),
                                  header(":path", method),   header(":authority", "test"),
                                  header("te", "trailers"),  header("content-type", "application/grpc")};
    PD_ASSERT(nghttp2_submit_settings(session, NGHTTP2_FLAG_NONE, NULL, 0) == 0);
    PD_ASSERT(nghttp2_submit_request(session, NULL, headers, PD_COUNT(headers),
                                     &(nghttp2_data_provider){.read_callback = give_messages}, NULL) > 0);
    return session;
}

/* In one piece, so that the server reads the same pieces in every run. */
static void send_frames(int fd, nghttp2_session *session) {
    pd_buf frames = {0};
    const uint8_t *data;
    for (ssize_t size; (size = nghttp2_session_mem_send(session, &data)) > 0;)
        pd_buf_append(&frames, data, (size_t)size);
    send_all(fd, frames.data, frames.size);
    pd_buf_free(&frames);
}

wire_reply wire_grpc(const char *socket_path, const char *method, pd_str message, pd_str more) {
    pd_buf body = {0};
    pd_buf_putc(&body, 0);
    pd_buf_append(&body, &(uint32_t){htobe32((uint32_t)message.size)}, sizeof(uint32_t));
    pd_buf_append(&body, message.data, message.size);
    pd_buf_append(&body, more.data, more.size);
    grpc_call call = {.unsent = pd_buf_str(&body), .reply.status = WIRE_BROKEN};
    nghttp2_session *session = begin_call(method, &call);
    int fd = dial(socket_path);
    char chunk[CHUNK_SIZE];
    send_frames(fd, session);
    for (size_t size; (size = receive(fd, chunk));) {
        PD_ASSERT(nghttp2_session_mem_recv(session, (const uint8_t *)chunk, size) == (ssize_t)size);
        if (call.closed)
            shutdown(fd, SHUT_WR);
        else
            send_frames(fd, session);
    }
    close(fd);
    nghttp2_session_del(session);
    pd_buf_free(&body);
    return call.reply;
}
