#include "server/net/net.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/math.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

enum { TICK_MS = 250, STOPPING_TICK_MS = 20, TICKS_PER_TURN = 1000, FLUSH_NS_PER_TURN = 500000 };
/* For surplus connections, checkpoints, the disk tier and the device's driver. */
enum { RESERVED_FILES = 512 };

static uint32_t fitting_connections(uint32_t wanted) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0) return wanted;
    rlim_t needed = (rlim_t)wanted + RESERVED_FILES;
    struct rlimit raised = {PD_MIN(needed, files.rlim_max), files.rlim_max};
    if (raised.rlim_cur > files.rlim_cur && setrlimit(RLIMIT_NOFILE, &raised) == 0) files = raised;
    if (files.rlim_cur >= needed) return wanted;
    uint32_t fitting = (uint32_t)(files.rlim_cur - PD_MIN(RESERVED_FILES, files.rlim_cur / 2));
    pd_log_warning("the limit on open files (ulimit -n) allows only %u connections", fitting);
    return fitting;
}

static void ignore_events(uv_poll_t *handle, int status, int events) { (void)handle, (void)status, (void)events; }

/* libuv grows its table of descriptors as connections come, and aborts if memory has run out just then. Watching the
 * highest one for a moment gives the table its final size. */
static void size_descriptor_table(pd_net *net) {
    int highest = (int)PD_MIN((int64_t)net->max_conns + RESERVED_FILES, getdtablesize()) - 1;
    int low = eventfd(0, EFD_CLOEXEC);
    if (low < 0) return;
    int high = fcntl(low, F_DUPFD_CLOEXEC, highest);
    close(low);
    if (high < 0) return;
    if (uv_poll_init(net->loop, &net->table_sizer, high) == 0) {
        uv_poll_start(&net->table_sizer, UV_READABLE, ignore_events);
        uv_close((uv_handle_t *)&net->table_sizer, NULL);
    }
    close(high);
}

static void do_nothing(uv_idle_t *handle) { (void)handle; }

/* A connection that gets dirty again waits for the next turn, so that none can keep the loop to itself. A step that
 * touched thousands is spread over several turns, so that new requests and probes get in between. */
static void flush_all(uv_prepare_t *handle) {
    pd_net *net = handle->data;
    uint32_t n = net->n_dirty, n_urgent = PD_MIN(n, net->n_urgent);
    net->n_urgent = 0;
    for (; n_urgent > 0 && net->n_dirty > 0; n_urgent--, n--) pd_conn_flush(TAILQ_FIRST(&net->dirty));
    for (uint64_t end_ns = pd_now_ns() + FLUSH_NS_PER_TURN; n > 0 && net->n_dirty > 0; n--) {
        pd_conn_flush(TAILQ_FIRST(&net->dirty));
        if (pd_now_ns() > end_ns) break;
    }
    if (net->n_dirty)
        uv_idle_start(&net->hurry, do_nothing);
    else
        uv_idle_stop(&net->hurry);
}

static void tick(uv_timer_t *handle) {
    pd_net *net = handle->data;
    for (size_t i = 0; i < net->n_listeners; i++)
        if (net->listeners[i].starved) pd_net_accept(&net->listeners[i]);
    pd_conn *conn = net->next_to_tick ? net->next_to_tick : LIST_FIRST(&net->conns);
    for (int i = 0; conn && i < TICKS_PER_TURN; i++, conn = LIST_NEXT(conn, link))
        pd_conn_tick(conn, uv_now(net->loop));
    net->next_to_tick = conn;
    if (conn) uv_timer_start(handle, tick, 1, uv_timer_get_repeat(handle));
}

void pd_net_init(pd_net *net, uv_loop_t *loop, const pd_server_limits *limits, bool (*on_open)(void *, pd_conn *),
                 void *context) {
    net->loop = loop;
    net->limits = limits;
    net->on_open = on_open;
    net->context = context;
    net->max_conns = fitting_connections(limits->max_connections);
    size_descriptor_table(net);
    TAILQ_INIT(&net->dirty);
    uv_prepare_init(loop, &net->flusher);
    uv_idle_init(loop, &net->hurry);
    uv_timer_init(loop, &net->ticker);
    net->flusher.data = net->ticker.data = net;
    uv_prepare_start(&net->flusher, flush_all);
    uv_timer_start(&net->ticker, tick, TICK_MS, TICK_MS);
}

void pd_net_drain(pd_net *net) {
    for (pd_conn *conn = LIST_FIRST(&net->conns); conn; conn = LIST_NEXT(conn, link))
        if (conn->state == PD_CONN_OPEN && conn->protocol->drain) conn->protocol->drain(conn->self);
}

static void close_listeners(pd_net *net) {
    for (; net->n_listeners > 0; net->n_listeners--)
        uv_close(&net->listeners[net->n_listeners - 1].socket.handle, NULL);
}

void pd_net_stop(pd_net *net, const pd_error *why) {
    net->stopping = true;
    close_listeners(net);
    uv_timer_start(&net->ticker, tick, STOPPING_TICK_MS, STOPPING_TICK_MS);
    for (pd_conn *conn = LIST_FIRST(&net->conns); conn; conn = LIST_NEXT(conn, link)) {
        if (conn->state != PD_CONN_OPEN) continue;
        conn->protocol->stop(conn->self, why);
        pd_conn_finish(conn);
    }
}

void pd_net_close(pd_net *net) {
    if (uv_is_closing((uv_handle_t *)&net->ticker)) return;
    close_listeners(net);
    for (pd_conn *conn = LIST_FIRST(&net->conns); conn; conn = LIST_NEXT(conn, link)) pd_conn_close(conn);
    uv_close((uv_handle_t *)&net->flusher, NULL);
    uv_close((uv_handle_t *)&net->hurry, NULL);
    uv_close((uv_handle_t *)&net->ticker, NULL);
}
