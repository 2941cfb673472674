/* Attention.Attend. A stream submits its requests as they come, so that they can share a round, and answers them in
 * order. It stops reading while it has too many unanswered, or its client does not read. */
#include "server/grpc/attention.h"

#include "base/math.h"
#include "server/grpc/tensor.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_UNANSWERED = 256, MAX_UNANSWERED_BYTES = 8 << 20 }; /* one request is let in whatever its size */

typedef struct {
    pd_attention_service *service;
    pd_call *call; /* NULL once it is over; the stream is freed when its requests have come back too */
    pd_session_chain chain;
    pd_list requests; /* unanswered, oldest first */
    size_t n_requests, n_bytes;
    pd_error refusal; /* of the request after those */
    bool is_answerable;
    pd_link link;
} stream;

typedef struct {
    pd_pending_call pending;
    stream *owner;
    pd_link link;
    bool is_done;
    size_t n_bytes;
    float memory[]; /* the statistics, o, and then q, k and v */
} request;

static size_t bytes_of(const pd_session_tensor *tensor) {
    return (size_t)tensor->n_tokens * tensor->n_heads * tensor->head_dim * pd_dtype_size(tensor->rows.type);
}

static size_t stats_bytes(const pd_session_call *call) {
    return (size_t)call->q.n_tokens * call->q.n_heads * sizeof(float);
}

/* ---------------------------------------------------------------- reading */

static pd_status read_tensor(const char *name, const paged_v1_Tensor *from, pd_session_tensor *to, pd_error *err) {
    PD_TRY(pd_tensor_check(name, from, PD_FLOAT_DTYPES, err));
    const uint32_t *shape = from->shape.items;
    if (from->shape.count != 3)
        return pd_fail(err, PD_INVALID, "%s has %zu axes, and must be [tokens, heads, dim]", name, from->shape.count);
    if (!shape[1] || !shape[2]) return pd_fail(err, PD_INVALID, "%s has no heads, or heads of no size", name);
    *to = (pd_session_tensor){{from->data.data, pd_dtype_of_wire(from->dtype)}, shape[0], shape[1], shape[2]};
    return PD_OK;
}

static char *keep_tensor(pd_session_tensor *tensor, char *to) {
    if (tensor->n_tokens) memcpy(to, tensor->rows.data, bytes_of(tensor));
    tensor->rows.data = to;
    return to + bytes_of(tensor);
}

static void on_done(pd_pending_call *pending) {
    request *self = PD_OWNER(pending, request, pending);
    stream *owner = self->owner;
    self->is_done = true;
    if (!owner->is_answerable) pd_list_append(&owner->service->answerable, &owner->link);
    owner->is_answerable = true;
}

/* Copies the tensors, since the bytes that they came in move on. */
static request *new_request(stream *owner, const pd_session_call *asked, bool has_stats) {
    size_t o_at = has_stats ? stats_bytes(asked) : 0, q_at = o_at + bytes_of(&asked->q);
    size_t n_bytes = sizeof(request) + q_at + bytes_of(&asked->q) + bytes_of(&asked->k) + bytes_of(&asked->v);
    request *self = malloc(n_bytes);
    if (!self) return NULL;
    *self = (request){.pending = {*asked, on_done}, .owner = owner, .n_bytes = n_bytes};
    pd_session_call *call = &self->pending.call;
    char *memory = (char *)self->memory;
    call->stats = has_stats ? self->memory : NULL;
    call->o = memory + o_at;
    keep_tensor(&call->v, keep_tensor(&call->k, keep_tensor(&call->q, memory + q_at)));
    return self;
}

static pd_status submit(stream *self, const paged_v1_AttendRequest *message, pd_error *err) {
    pd_session_call asked = {.verb = PD_SESSION_ATTEND,
                             .tenant = pd_exchange_tenant(pd_call_exchange(self->call)),
                             .session_id = message->session_id,
                             .chain = &self->chain,
                             .layer = message->layer};
    PD_TRY(read_tensor("q", &message->q, &asked.q, err));
    PD_TRY(read_tensor("k", &message->k, &asked.k, err));
    PD_TRY(read_tensor("v", &message->v, &asked.v, err));
    request *fresh = new_request(self, &asked, message->return_stats);
    if (!fresh) return pd_fail_no_memory(err);
    pd_status status = pd_attention_submit(self->service, &fresh->pending, err);
    if (status != PD_OK) {
        free(fresh);
        return status;
    }
    pd_list_append(&self->requests, &fresh->link);
    self->n_requests++;
    self->n_bytes += fresh->n_bytes;
    self->service->services->front->bytes_in_flight += fresh->n_bytes;
    return PD_OK;
}

static pd_status admit(stream *self, pd_str bytes, pd_error *err) {
    const pd_front *front = self->service->services->front;
    if (front->phase >= PD_PHASE_DRAINING) return pd_front_check_ready(front, err);
    PD_TRY(pd_attention_check_room(front, err));
    paged_v1_AttendRequest message = {0};
    PD_TRY(pd_proto_decode(bytes, paged_v1_AttendRequest_fields, &message, err));
    pd_status status = submit(self, &message, err);
    pd_proto_release(paged_v1_AttendRequest_fields, &message);
    return status;
}

static bool has_room(const stream *self) {
    return self->refusal.status == PD_OK && self->n_requests < MAX_UNANSWERED && self->n_bytes < MAX_UNANSWERED_BYTES &&
           !pd_call_is_congested(self->call);
}

static void read_requests(stream *self) {
    pd_str bytes;
    while (has_room(self) && pd_call_next_request(self->call, &bytes, &self->refusal) == PD_OK && bytes.data)
        admit(self, bytes, &self->refusal);
    pd_call_pace(self->call, has_room(self), self->n_requests > 0);
}

/* ---------------------------------------------------------------- answering */

static void end_call(stream *self, const pd_error *error) {
    pd_call_finish(self->call, error);
    self->call = NULL;
}

static void answer(stream *self, const pd_session_call *done) {
    if (done->error.status != PD_OK) {
        end_call(self, &done->error);
        return;
    }
    uint32_t shape[] = {done->q.n_tokens, done->q.n_heads, done->q.head_dim};
    paged_v1_AttendResponse response = {
        .has_o = true,
        .o = {pd_wire_type_of(done->q.rows.type), {shape, 3}, {done->o, bytes_of(&done->q)}},
        .has_stats = done->stats != NULL,
        .stats = {PD_DTYPE(F32), {shape, 2}, {(const char *)done->stats, stats_bytes(done)}},
        .length = done->length,
    };
    pd_call_send(self->call, paged_v1_AttendResponse_fields, &response);
}

static void answer_requests(stream *self) {
    while (self->requests.first) {
        request *oldest = PD_OWNER(self->requests.first, request, link);
        if (!oldest->is_done) return;
        if (self->call) answer(self, &oldest->pending.call);
        pd_list_pop(&self->requests);
        self->n_requests--;
        self->n_bytes -= oldest->n_bytes;
        self->service->services->front->bytes_in_flight -= oldest->n_bytes;
        free(oldest);
    }
}

/* Does all that can be done now. May free the stream. */
static void advance(stream *self) {
    answer_requests(self);
    if (self->call) read_requests(self);
    if (self->n_requests) return;
    if (self->call && self->refusal.status != PD_OK) end_call(self, &self->refusal);
    if (self->call && pd_call_requests_ended(self->call)) end_call(self, NULL);
    if (!self->call) free(self);
}

void pd_attend_answer_all(pd_attention_service *service) {
    for (pd_link *link; (link = pd_list_pop(&service->answerable));) {
        stream *self = PD_OWNER(link, stream, link);
        self->is_answerable = false;
        advance(self);
    }
}

static void on_gone(void *context) {
    stream *self = context;
    self->call = NULL;
    atomic_store(&self->chain.is_broken, true);
    advance(self);
}

static void on_pressure(void *context, bool congested) {
    (void)congested;
    advance(context);
}

void pd_grpc_attend(void *context, pd_call *call, pd_str message) {
    static const pd_exchange_events events = {on_gone, on_pressure};
    (void)message;
    stream *self = pd_call_watcher(call);
    if (!self) {
        pd_attention_service *service = pd_attention_service_for(context, call);
        if (!service) return;
        self = malloc(sizeof *self);
        if (!self) {
            pd_call_finish(call, &(pd_error){PD_NO_MEMORY, "out of memory"});
            return;
        }
        *self = (stream){.service = service, .call = call};
        pd_call_watch(call, &events, self);
    }
    advance(self);
}
