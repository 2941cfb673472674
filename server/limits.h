/* What the server allows its clients. docs/operations.md says what happens at each limit. */
#ifndef PD_SERVER_LIMITS_H
#define PD_SERVER_LIMITS_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint32_t max_connections;
    uint32_t max_streams; /* of one HTTP/2 connection */
    size_t max_header_bytes;
    size_t max_body_bytes;      /* of one body or gRPC message */
    size_t max_bytes_in_flight; /* of all requests that have no reply yet, and of all replies that wait for a reader */

    double header_timeout_s; /* for a request's headers as a whole, and for silence in its body */
    double stall_timeout_s;  /* for a client that reads nothing of what waits for it */
    double idle_timeout_s;   /* for a connection without requests */
    double queue_timeout_s;  /* for a request of which nothing has started */
    double watchdog_s;       /* liveness fails when work is pending and no step has ended for this long */
    double drain_delay_s;    /* for load balancers to see readiness fail, after SIGTERM; requests are still let in */
    double drain_timeout_s;  /* for running requests, after that */
} pd_server_limits;

#endif
