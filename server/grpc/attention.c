#include "server/grpc/attention.h"

#include "base/clock.h"
#include "base/math.h"
#include "server/grpc/tensor.h"

#include <stdlib.h>

enum { MAX_EXPIRY_PERIOD_MS = 1000, EXPIRY_CHECKS = 4 }; /* in an idle timeout */

static const pd_error no_memory = {PD_NO_MEMORY, "out of memory"};

/* ---------------------------------------------------------------- life */

static void wake_loop(void *context) { uv_async_send(context); }

static void take_done(uv_async_t *handle) {
    pd_attention_service *self = handle->data;
    for (pd_session_call *call; (call = pd_sessions_next_done(self->sessions));) {
        pd_pending_call *pending = PD_OWNER(call, pd_pending_call, call);
        self->n_pending--;
        pending->on_done(pending);
    }
    pd_attend_answer_all(self);
}

static void expire(uv_timer_t *timer) {
    pd_sessions_expire(((pd_attention_service *)timer->data)->sessions, pd_now_ns());
}

static pd_status start(pd_grpc_services *services, pd_error *err) {
    pd_sessions *sessions = pd_engine_sessions(pd_generator_get_config(services->generator)->engine);
    if (!sessions) return pd_fail(err, PD_UNSUPPORTED, "this server runs without the Attention service");
    const pd_sessions_config *config = pd_sessions_get_config(sessions);
    pd_attention_service *self = malloc(sizeof *self);
    if (!self) return pd_fail_no_memory(err);
    *self = (pd_attention_service){.services = services, .sessions = sessions, .attender = config->attender};
    int result = uv_async_init(services->loop, &self->wake, take_done);
    if (result != 0) {
        free(self);
        return pd_fail(err, PD_IO, "cannot start the Attention service: %s", uv_strerror(result));
    }
    uv_timer_init(services->loop, &self->expiry);
    self->wake.data = self->expiry.data = self;
    uint64_t period_ms = (uint64_t)PD_MIN(config->idle_timeout_s * 1000 / EXPIRY_CHECKS + 1, MAX_EXPIRY_PERIOD_MS);
    uv_timer_start(&self->expiry, expire, period_ms, period_ms);
    pd_sessions_set_wake(sessions, wake_loop, &self->wake);
    services->attention = self;
    return PD_OK;
}

pd_attention_service *pd_attention_service_for(pd_grpc_services *services, pd_call *call) {
    pd_error err;
    if (!services->attention && start(services, &err) != PD_OK) pd_call_finish(call, &err);
    return services->attention;
}

pd_status pd_attention_submit(pd_attention_service *self, pd_pending_call *pending, pd_error *err) {
    PD_TRY(pd_sessions_submit(self->sessions, &pending->call, err));
    self->n_pending++;
    return PD_OK;
}

pd_status pd_attention_check_room(const pd_front *front, pd_error *err) {
    if (front->bytes_in_flight <= front->limits.max_bytes_in_flight) return PD_OK;
    return pd_fail(err, PD_BUSY, "the server holds too many bytes of other requests; try again shortly");
}

static void free_service(uv_handle_t *handle) { free(handle->data); }

static void close_wake(uv_handle_t *handle) {
    uv_close((uv_handle_t *)&((pd_attention_service *)handle->data)->wake, free_service);
}

static bool is_stuck(const pd_attention_service *self) {
    pd_engine_stats stats = pd_engine_get_stats(pd_generator_get_config(self->services->generator)->engine);
    return pd_engine_is_stuck(&stats, self->services->front->limits.watchdog_s);
}

bool pd_grpc_close(pd_grpc_services *services) {
    pd_attention_service *self = services->attention;
    if (!self) return true;
    pd_sessions_set_wake(self->sessions, NULL, NULL);
    pd_sessions_refuse_all(self->sessions);
    for (take_done(&self->wake); self->n_pending && !is_stuck(self); take_done(&self->wake)) uv_sleep(1);
    bool closed = !self->n_pending && pd_sdpa_service_close(self->sdpa);
    uv_close((uv_handle_t *)&self->expiry, close_wake);
    services->attention = NULL;
    return closed;
}

/* ---------------------------------------------------------------- calls with one reply */

typedef struct {
    pd_pending_call pending;
    pd_attention_service *service;
    pd_call *call; /* NULL once the client has left */
    pd_session_chain chain;
    uint32_t lengths[PD_MAX_LAYERS];
} unary;

static void send_reply(const unary *self) {
    const pd_session_call *done = &self->pending.call;
    if (done->new_id[0]) {
        pd_call_send(self->call, paged_v1_Session_fields, &(paged_v1_Session){pd_str_of(done->new_id)});
    } else if (done->verb == PD_SESSION_DESCRIBE) {
        paged_v1_SessionState state = {{self->lengths, self->service->attender->geometry.n_layers}};
        pd_call_send(self->call, paged_v1_SessionState_fields, &state);
    } else {
        pd_call_send(self->call, paged_v1_CloseResponse_fields, &(paged_v1_CloseResponse){0}); /* as any empty one */
    }
}

static void on_done(pd_pending_call *pending) {
    unary *self = PD_OWNER(pending, unary, pending);
    bool succeeded = pending->call.error.status == PD_OK;
    if (self->call && succeeded) send_reply(self);
    if (self->call)
        pd_call_finish(self->call, succeeded ? NULL : &pending->call.error);
    else if (pending->call.new_id[0])
        pd_sessions_abandon(self->service->sessions, &pending->call);
    free(self);
}

static void on_gone(void *context) {
    unary *self = context;
    self->call = NULL;
    atomic_store(&self->chain.is_broken, true);
}

static void submit(pd_grpc_services *services, pd_call *call, const pd_session_call *asked) {
    static const pd_exchange_events events = {.on_gone = on_gone};
    pd_attention_service *service = pd_attention_service_for(services, call);
    if (!service) return;
    unary *self = malloc(sizeof *self);
    if (!self) {
        pd_call_finish(call, &no_memory);
        return;
    }
    *self = (unary){.pending = {*asked, on_done}, .service = service, .call = call};
    pd_session_call *own = &self->pending.call;
    own->tenant = pd_exchange_tenant(pd_call_exchange(call));
    own->lengths = self->lengths;
    /* A session that is being closed cannot be found any more, so that call is never cancelled. */
    own->chain = own->verb == PD_SESSION_CLOSE ? NULL : &self->chain;
    pd_call_watch(call, &events, self);
    if (pd_attention_submit(service, &self->pending, &own->error) != PD_OK) on_done(&self->pending);
}

void pd_grpc_open(void *context, pd_call *call, pd_str message) {
    paged_v1_OpenRequest request = {0};
    if (!pd_call_decode(call, message, paged_v1_OpenRequest_fields, &request)) return;
    pd_attend_options options = {request.scale, request.left_bound, request.alibi, request.bidirectional};
    if (request.has_scale && !(request.scale > 0))
        pd_call_finish(call, &(pd_error){PD_INVALID, "scale must be above 0"});
    else
        submit(context, call,
               &(pd_session_call){.verb = PD_SESSION_OPEN, .options = options, .rolling = request.rolling});
}

static void submit_for_session(pd_grpc_services *services, pd_call *call, pd_str message, pd_session_verb verb) {
    paged_v1_Session session = {0};
    if (pd_call_decode(call, message, paged_v1_Session_fields, &session))
        submit(services, call, &(pd_session_call){.verb = verb, .session_id = session.session_id});
}

void pd_grpc_fork(void *context, pd_call *call, pd_str message) {
    submit_for_session(context, call, message, PD_SESSION_FORK);
}

void pd_grpc_close_session(void *context, pd_call *call, pd_str message) {
    submit_for_session(context, call, message, PD_SESSION_CLOSE);
}

void pd_grpc_describe(void *context, pd_call *call, pd_str message) {
    submit_for_session(context, call, message, PD_SESSION_DESCRIBE);
}

void pd_grpc_truncate(void *context, pd_call *call, pd_str message) {
    paged_v1_TruncateRequest request = {0};
    if (!pd_call_decode(call, message, paged_v1_TruncateRequest_fields, &request)) return;
    submit(context, call,
           &(pd_session_call){.verb = PD_SESSION_TRUNCATE, .session_id = request.session_id, .length = request.length});
}

void pd_grpc_geometry(void *context, pd_call *call, pd_str message) {
    if (!pd_call_decode(call, message, paged_v1_GeometryRequest_fields, &(paged_v1_GeometryRequest){0})) return;
    const pd_attention_service *self = pd_attention_service_for(context, call);
    if (!self) return;
    const pd_attend_geometry *geometry = &self->attender->geometry;
    const pd_sessions_config *config = pd_sessions_get_config(self->sessions);
    paged_v1_GeometryResponse reply = {
        .layers = geometry->n_layers,
        .q_heads = geometry->n_q_heads,
        .kv_heads = geometry->kv.n_heads,
        .head_dim = geometry->kv.head_dim,
        .kv_dtype = pd_wire_type_of(geometry->kv.type),
        .page_tokens = geometry->kv.page_tokens,
        .max_tokens = pd_sessions_max_tokens(self->sessions),
        .max_sessions = config->max_sessions,
        .idle_timeout_seconds = config->idle_timeout_s,
    };
    pd_call_send(call, paged_v1_GeometryResponse_fields, &reply);
    pd_call_finish(call, NULL);
}
