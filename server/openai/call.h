/* What every POST route has in common: an exchange that may go at any time, and work that may be out on a thread. The
 * call is destroyed once the exchange is over and no work is out. */
#ifndef PD_SERVER_OPENAI_CALL_H
#define PD_SERVER_OPENAI_CALL_H

#include "server/generation/generation.h"
#include "server/http/exchange.h"
#include "server/openai/request.h"

typedef struct pd_oai_call pd_oai_call;

typedef struct {
    /* On any thread. It may use the call's `body`, `request` and `out`, and what the loop leaves alone meanwhile. */
    pd_status (*run)(pd_oai_call *call, pd_error *err);
    /* Afterwards on the loop, unless that failed (then the client gets the error) or the exchange is over. */
    void (*then)(pd_oai_call *call);
} pd_oai_work;

/* The first member of a route's own struct. */
struct pd_oai_call {
    pd_generator *generator;
    pd_exchange *exchange; /* NULL once it is over */
    pd_oai_route route;
    pd_buf body;
    pd_oai_request request;
    pd_generation *generation;
    bool streaming; /* the reply has begun, as server-sent events */
    pd_buf out;
    void (*release)(pd_oai_call *call); /* frees what the route's own members hold; may be NULL */

    const pd_oai_work *work; /* NULL unless some is out */
    pd_job job;
    pd_error error;
};

/* A zeroed struct of `size` bytes that has taken the body. NULL if the exchange had to be refused. */
pd_oai_call *pd_oai_call_new(pd_generator *generator, pd_exchange *exchange, pd_oai_route route, size_t size);
/* From `body`, which it frees, into `request`. For a pd_oai_work's `run`. */
pd_status pd_oai_call_parse(pd_oai_call *call, pd_error *err);

/* After any of these the call may be gone. */

/* Does small work at once. One at a time. */
void pd_oai_call_do(pd_oai_call *call, const pd_oai_work *work, size_t size_bytes);
/* Sends `out` as the whole reply. */
void pd_oai_call_reply(pd_oai_call *call);
/* Ends a stream with [DONE]. */
void pd_oai_call_end_stream(pd_oai_call *call);
/* An error reply or, in a stream, a last event. */
void pd_oai_call_fail(pd_oai_call *call, const pd_error *error);

/* The routes. */
void pd_oai_complete(pd_generator *generator, pd_exchange *exchange, pd_oai_route route);
void pd_oai_convert_tokens(pd_generator *generator, pd_exchange *exchange, pd_oai_route route);

#endif
