/* paged.v1.Attention, as its three files share it: attention.c has its life and the calls with one reply, attend.c the
 * stream, and sdpa.c the call without a session. */
#ifndef PD_SERVER_GRPC_ATTENTION_H
#define PD_SERVER_GRPC_ATTENTION_H

#include "server/grpc/services.h"

typedef struct pd_sdpa_service pd_sdpa_service;

/* A call on a session. */
typedef struct pd_pending_call {
    pd_session_call call;
    void (*on_done)(struct pd_pending_call *pending);
} pd_pending_call;

struct pd_attention_service {
    pd_grpc_services *services;
    pd_sessions *sessions;
    const pd_attender *attender;
    uv_async_t wake;
    uv_timer_t expiry;
    size_t n_pending;
    pd_list answerable;    /* streams with a call that has just come back */
    pd_sdpa_service *sdpa; /* NULL before the first such call */
};

/* Starts the service if this is its first call. NULL if that has ended the call. */
pd_attention_service *pd_attention_service_for(pd_grpc_services *services, pd_call *call);
/* As pd_sessions_submit. */
pd_status pd_attention_submit(pd_attention_service *self, pd_pending_call *pending, pd_error *err);

/* PD_BUSY while the server holds more than its limit of bytes in flight. */
pd_status pd_attention_check_room(const pd_front *front, pd_error *err);

/* Sends what the answerable streams have ready. */
void pd_attend_answer_all(pd_attention_service *service);
/* Waits a moment for a pass that is running. If that goes on, frees nothing and returns false. Takes NULL. */
bool pd_sdpa_service_close(pd_sdpa_service *self);

#endif
