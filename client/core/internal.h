/* What the channel shares with its two protocols.
 *
 * Calls and connections end in two steps. Ending unlinks one at once; its memory goes, and a call's on_end runs, when
 * libuv has closed its handle. So a handler can cancel or close anything while a parser is still on the stack. */
#ifndef PD_CLIENT_CORE_INTERNAL_H
#define PD_CLIENT_CORE_INTERNAL_H

#include "client/core/channel.h"
#include "proto/tls.h"

#include <sys/queue.h>

#define PD_USER_AGENT "paged/" PD_VERSION
enum { PD_MAX_REPLY_MESSAGE = 64 << 20 };

typedef struct pd_link pd_link;
LIST_HEAD(pd_link_list, pd_link);

struct pd_channel {
    uv_loop_t *loop;
    pd_endpoint endpoint;
    pd_tls_context *tls;  /* NULL without TLS */
    pd_buf authorization; /* the header's value, or empty */
    uint32_t max_calls_per_connection;
    struct pd_link_list grpc_links, idle_http_links, busy_http_links;
};

/* A protocol's call struct starts with this. */
struct pd_call {
    uv_timer_t timer;
    pd_call_handler handler;
    void (*abandon)(pd_call *call); /* takes an ended call off its connection, if it is still on one */
    pd_buf request, input;
    bool ended;
    pd_error result;
};

pd_call *pd_call_new(pd_channel *channel, size_t size, uint64_t timeout_ms, pd_call_handler handler,
                     void (*abandon)(pd_call *call));
/* The first result counts. */
void pd_call_end(pd_call *call, const pd_error *result);
void pd_call_fail(pd_call *call, pd_status status, const char *format, ...) PD_PRINTF(3, 4);

typedef struct {
    void (*on_bytes)(pd_link *link, pd_str bytes);
    /* Once, from pd_link_close. Ends the link's calls. */
    void (*on_closed)(pd_link *link, const pd_error *cause);
    /* Frees the protocol's state, but not the struct. */
    void (*release)(pd_link *link);
    const char *alpn_name;
} pd_link_protocol;

/* A connection. A protocol's connection struct starts with this. */
struct pd_link {
    uv_poll_t poll;
    LIST_ENTRY(pd_link) peers;
    pd_channel *channel; /* NULL once closed */
    const pd_link_protocol *protocol;
    int fd, watched_events;
    size_t next_address;
    enum { PD_LINK_CONNECTING, PD_LINK_REDIALLING, PD_LINK_OPEN } state;
    bool ended_cleanly; /* by the server, with no reset */
    pd_buf output;      /* append, then flush */
    pd_tls *tls;
    pd_buf encrypted; /* takes the place of `output` on the way to the socket */
    size_t sent;
};

/* Starts connecting a zeroed struct of `size` bytes and puts it in `list`. NULL on failure. */
pd_link *pd_link_open(pd_channel *channel, struct pd_link_list *list, const pd_link_protocol *protocol, size_t size,
                      pd_error *err);
static inline bool pd_link_has_unsent(const pd_link *link) { return link->output.size || link->encrypted.size; }
/* May close the link. */
void pd_link_flush(pd_link *link);
void pd_link_close(pd_link *link, pd_status status, const char *format, ...) PD_PRINTF(3, 4);

#endif
