/* Listening sockets and their connections, as streams of bytes. What the bytes mean is a protocol's business.
 *
 * Nothing is written where it is produced. A protocol marks its connection dirty, and just before the loop waits again
 * each dirty connection is flushed with one write. So a step's tokens for a thousand streams of one connection cost one
 * system call, and no callback ever runs inside the call that caused it. */
#ifndef PD_SERVER_NET_NET_H
#define PD_SERVER_NET_NET_H

#include "base/buffer.h"
#include "proto/tls.h"
#include "server/limits.h"

#include <sys/queue.h>
#include <uv.h>

typedef struct pd_net pd_net;
typedef struct pd_conn pd_conn;

typedef struct {
    void (*receive)(void *self, pd_str bytes);
    /* Appends what it has to conn->out and calls pd_conn_send. */
    void (*flush)(void *self);
    /* A few times a second, for timeouts. */
    void (*tick)(void *self, uint64_t now_ms);
    /* The server has begun to drain: tell the client to go elsewhere. May be NULL. */
    void (*drain)(void *self);
    /* The server is about to exit: end every request with `why`. */
    void (*stop)(void *self, const pd_error *why);
    /* Nothing more will be sent or received. */
    void (*destroy)(void *self);
} pd_protocol;

typedef union {
    uv_handle_t handle;
    uv_stream_t stream;
    uv_tcp_t tcp;
    uv_pipe_t pipe;
} pd_socket;

typedef enum {
    PD_CONN_OPEN,
    PD_CONN_FINISHING, /* sends what is left, and ignores what it reads */
    PD_CONN_LINGERING, /* has sent all; closing with unread input would reset the socket and lose the reply */
    PD_CONN_CLOSED,
} pd_conn_state;

struct pd_conn {
    /* For the protocol, which may also put another in its place. */
    const pd_protocol *protocol;
    void *self;
    pd_buf out;
    pd_conn_state state;
    bool surplus; /* beyond the limit on connections: it lives only long enough for a probe or a refusal */

    pd_net *net;
    pd_socket socket;
    LIST_ENTRY(pd_conn) link;
    TAILQ_ENTRY(pd_conn) dirty_link;
    bool dirty, reading, peer_closed, has_spoken;
    bool has_had_its_turn; /* reads no more until it is flushed */
    uv_write_t write;
    pd_tls *tls;        /* NULL without TLS */
    pd_buf encrypted;   /* takes the place of `out` on the way to the socket */
    pd_buf sending;     /* what the socket did not take at once */
    size_t unsent_seen; /* of that, at the last tick */
    uint64_t opened_ms, last_progress_ms, linger_end_ms;
};

typedef struct {
    pd_socket socket;
    pd_net *net;
    bool starved; /* a connection waits that there was no memory for */
} pd_listener;

enum { PD_NET_MAX_LISTENERS = 4, PD_NET_READ_SIZE = 64 << 10 };

struct pd_net {
    uv_loop_t *loop;
    const pd_server_limits *limits;
    /* Sets the protocol of a new connection, or returns false. */
    bool (*on_open)(void *context, pd_conn *conn);
    void *context;
    pd_tls_context *tls; /* borrowed; set it before listening, for TLS on every connection */

    pd_listener listeners[PD_NET_MAX_LISTENERS];
    size_t n_listeners;
    bool beyond_loopback;

    LIST_HEAD(, pd_conn) conns;
    TAILQ_HEAD(, pd_conn) dirty;
    uint32_t n_conns, n_surplus, n_dirty, max_conns;
    uint32_t n_urgent; /* at most this many at the head of `dirty` have just read something */
    bool stopping;
    uv_prepare_t flusher;
    uv_idle_t hurry; /* keeps the loop from waiting while connections are dirty */
    uv_timer_t ticker;
    uv_poll_t table_sizer;
    pd_conn *next_to_tick;              /* while a round of ticks is spread over several turns */
    char read_buffer[PD_NET_READ_SIZE]; /* shared: a protocol copies what it keeps */
};

/* Takes a zeroed `net` and borrows `limits`. Raises the process's limit on open files. */
void pd_net_init(pd_net *net, uv_loop_t *loop, const pd_server_limits *limits, bool (*on_open)(void *, pd_conn *),
                 void *context);
/* Listens on every address of `host`. Both log where they listen. */
pd_status pd_net_listen_tcp(pd_net *net, const char *host, uint16_t port, pd_error *err);
pd_status pd_net_listen_unix(pd_net *net, const char *path, pd_error *err);
/* Listening goes on, so that probes are answered. */
void pd_net_drain(pd_net *net);
/* Stops listening, ends every request with `why`, and lets the connections finish. Wait for n_conns to reach 0. */
void pd_net_stop(pd_net *net, const pd_error *why);
/* Closes all that is still open. The loop must run once more before `net` is freed. */
void pd_net_close(pd_net *net);

/* For protocols. None of these calls back. */

void pd_conn_mark_dirty(pd_conn *conn);
void pd_conn_send(pd_conn *conn);
/* Bytes that the socket has not taken yet. */
size_t pd_conn_backlog(const pd_conn *conn);
void pd_conn_set_reading(pd_conn *conn, bool reading);
/* Closes once all is sent. */
void pd_conn_finish(pd_conn *conn);
void pd_conn_close(pd_conn *conn);

static inline uint64_t pd_conn_now_ms(const pd_conn *conn) { return uv_now(conn->net->loop); }
static inline uint64_t pd_ms_of(double seconds) { return (uint64_t)(seconds * 1e3); }

/* Between the files of this folder. */

void pd_socket_init(pd_socket *socket, uv_loop_t *loop, uv_handle_type type, void *data);
void pd_net_accept(pd_listener *listener);
void pd_conn_flush(pd_conn *conn);
void pd_conn_tick(pd_conn *conn, uint64_t now_ms);

#endif
