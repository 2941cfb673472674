/* What every request passes before a handler sees it: limits, CORS, the API key, readiness, the probes and the status
 * page. */
#ifndef PD_SERVER_HTTP_FRONT_H
#define PD_SERVER_HTTP_FRONT_H

#include "server/auth.h"
#include "server/http/exchange.h"
#include "server/limits.h"

#include <time.h>

typedef enum {
    PD_PHASE_LOADING,
    PD_PHASE_READY,
    PD_PHASE_LEAVING, /* not ready, but still serving while load balancers find that out */
    PD_PHASE_DRAINING,
    PD_PHASE_FAILED,
} pd_phase;

typedef struct {
    pd_server_limits limits;
    pd_auth auth;
    const char *const *allowed_origins;
    size_t n_allowed_origins;
    bool logs_requests;         /* at the level of information, not of debugging */
    pd_http_routes routes;      /* its `handle` is NULL until the model has loaded */
    pd_http_routes grpc;        /* its `handle` is called as soon as the headers are in; see duplex.h */
    struct pd_metrics *metrics; /* NULL unless there is a model */

    pd_phase phase;
    bool stuck; /* by the watchdog */

    size_t bytes_in_flight;
    size_t n_awaited; /* exchanges that a drain waits for */
    time_t date_time;
    char date[32];
} pd_front;

/* PD_UNAVAILABLE, with the reason, unless a load balancer should send work here. */
pd_status pd_front_check_ready(const pd_front *front, pd_error *err);

/* The request's headers are in. May refuse it. */
void pd_front_admit(pd_exchange *exchange);
/* The body is in too. */
void pd_front_dispatch(pd_exchange *exchange);

#endif
