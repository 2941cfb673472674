/* A request as an Attention session: Open, then the prompt and each later token through every layer, then Close. As in
 * a model, a layer waits for the one before it. To the run it all looks like one call, with a message for each token.
 */
#include "client/bench/target.h"

#include "base/dtype.h"
#include "base/math.h"
#include "base/random.h"
#include "client/core/internal.h"
#include "paged/v1/attention.pb.h"
#include "proto/grpc.h"

#include <stdlib.h>

enum { MAX_CHUNK_BYTES = 2 << 20, MAX_CHUNK_TOKENS = 512, MAX_HEAD_ELEMENTS = 1 << 20, CLOSE_TIMEOUT_MS = 10000 };

static pd_dtype type_of(const pd_client_geometry *g) {
    return g->kv_dtype == PD_CLIENT_F32 ? PD_F32 : g->kv_dtype == PD_CLIENT_F16 ? PD_F16 : PD_BF16;
}

static size_t head_bytes(const pd_client_geometry *g) { return g->head_dim * pd_dtype_size(type_of(g)); }
static size_t token_bytes(const pd_client_geometry *g) {
    return (g->q_heads + 2 * (size_t)g->kv_heads) * head_bytes(g);
}

static uint32_t chunk_tokens(const pd_client_geometry *g) {
    return (uint32_t)PD_MAX(1, PD_MIN(MAX_CHUNK_BYTES / token_bytes(g), MAX_CHUNK_TOKENS));
}

static pd_status make_noise(pd_target *target, pd_error *err) {
    pd_dtype type = type_of(&target->geometry);
    size_t bytes = chunk_tokens(&target->geometry) * token_bytes(&target->geometry);
    char *noise = pd_buf_extend(&target->noise, bytes);
    if (!noise) return pd_fail_no_memory(err);
    for (size_t at = 0; at < bytes; at += pd_dtype_size(type))
        pd_from_f32(noise + at, type, &(float){2 * pd_random_unit(pd_random_at(0, at)) - 1}, 1);
    return PD_OK;
}

static pd_status describe(pd_target *target, pd_error *err) {
    pd_collected collected = {0};
    paged_v1_GeometryResponse r = {0};
    pd_grpc_call_options call = {PD_GRPC_ATTENTION_PATH("Geometry"), paged_v1_GeometryRequest_fields,
                                 &(paged_v1_GeometryRequest){0}, .timeout_ms = PD_DESCRIBE_TIMEOUT_MS};
    pd_status status =
        pd_target_wait(target, pd_call_grpc(target->channel, &call, pd_collector(&collected)), &collected, err);
    if (status == PD_OK)
        status = pd_proto_decode(pd_buf_str(&collected.body), paged_v1_GeometryResponse_fields, &r, err);
    pd_buf_free(&collected.body);
    PD_TRY(status);
    if (!r.layers || !r.head_dim || !r.kv_heads || r.kv_heads > r.q_heads ||
        (uint64_t)r.q_heads * r.head_dim > MAX_HEAD_ELEMENTS)
        return pd_fail(err, PD_INVALID, "the server's geometry makes no sense");
    PD_TRY(pd_grpc_protocol.describe(target, err));
    target->geometry =
        (pd_client_geometry){r.layers, r.q_heads, r.kv_heads, r.head_dim, .kv_dtype = (pd_client_dtype)r.kv_dtype};
    target->max_model_len = r.max_tokens;
    return make_noise(target, err);
}

/* ---------------------------------------------------------------- a session */

typedef struct session session;

typedef struct {
    pd_call base;
    session *owner;
} outer_call;

/* It outlives a request that is cancelled, until it has been closed. */
struct session {
    pd_target *target;
    pd_call *outer; /* NULL once the request is over */
    pd_call *inner; /* the gRPC call in progress; NULL between them, and for Close */
    pd_buf id;
    pd_error result;
    uint32_t n_prompt, max_tokens;
    uint32_t n_cached, n_new, layer; /* where it is: `n_new` tokens are on their way through the layers */
};

static void on_closed(void *context, const pd_error *result) {
    session *self = context;
    if (self->outer) pd_call_end(self->outer, self->result.status == PD_OK ? result : &self->result);
    self->target->n_sessions--;
    pd_buf_free(&self->id);
    free(self);
}

static void ignore(void *context, pd_str data) { (void)context, (void)data; }

static void close_session(void *context, const pd_error *result) {
    session *self = context;
    self->inner = NULL;
    self->result = *result;
    pd_grpc_call_options call = {PD_GRPC_ATTENTION_PATH("Close"), paged_v1_Session_fields,
                                 &(paged_v1_Session){pd_buf_str(&self->id)}, .timeout_ms = CLOSE_TIMEOUT_MS};
    if (!self->id.size || !pd_call_grpc(self->target->channel, &call, (pd_call_handler){ignore, on_closed, self}))
        on_closed(self, &(pd_error){PD_NO_MEMORY, "out of memory"});
}

static void on_attended(void *context, pd_str data);

static void send_layer(session *self) {
    const pd_client_geometry *g = &self->target->geometry;
    self->n_new = self->n_cached < self->n_prompt ? PD_MIN(self->n_prompt - self->n_cached, chunk_tokens(g)) : 1;
    uint32_t q_shape[] = {self->n_new, g->q_heads, g->head_dim}, kv_shape[] = {self->n_new, g->kv_heads, g->head_dim};
    size_t q_bytes = head_bytes(g) * self->n_new * g->q_heads, kv_bytes = head_bytes(g) * self->n_new * g->kv_heads;
    paged_v1_DType type = type_of(g) == PD_BF16 ? paged_v1_DType_DTYPE_BF16 : (paged_v1_DType)g->kv_dtype;
    const char *noise = self->target->noise.data;
    paged_v1_AttendRequest request = {
        .session_id = pd_buf_str(&self->id),
        .layer = self->layer,
        .has_q = true,
        .has_k = true,
        .has_v = true,
        .q = {type, {q_shape, 3}, {noise, q_bytes}},
        .k = {type, {kv_shape, 3}, {noise + q_bytes, kv_bytes}},
        .v = {type, {kv_shape, 3}, {noise + q_bytes + kv_bytes, kv_bytes}},
    };
    pd_grpc_call_options call = {PD_GRPC_ATTENTION_PATH("Attend"), paged_v1_AttendRequest_fields, &request,
                                 .writes_more = true};
    if (self->inner) {
        pd_call_write(self->inner, call.type, &request);
        return;
    }
    self->inner = pd_call_grpc(self->target->channel, &call, (pd_call_handler){on_attended, close_session, self});
    if (!self->inner) close_session(self, &(pd_error){PD_NO_MEMORY, "out of memory"});
}

static uint32_t tokens_made(const session *self) {
    return self->n_cached < self->n_prompt ? 0 : self->n_cached - self->n_prompt + 1;
}

static void on_attended(void *context, pd_str data) {
    session *self = context;
    (void)data;
    if (tokens_made(self) == self->max_tokens) return;
    if (++self->layer == self->target->geometry.layers) {
        self->layer = 0;
        self->n_cached += self->n_new;
        const pd_call_handler *run = &self->outer->handler;
        if (tokens_made(self)) run->on_data(run->context, (pd_str){(const char *)self, sizeof *self});
    }
    if (tokens_made(self) < self->max_tokens)
        send_layer(self);
    else
        pd_call_write(self->inner, NULL, NULL);
}

static void keep_id(void *context, pd_str data) {
    paged_v1_Session opened = {0};
    if (pd_proto_decode(data, paged_v1_Session_fields, &opened, NULL) == PD_OK)
        pd_buf_append(&((session *)context)->id, opened.session_id.data, opened.session_id.size);
}

static void on_opened(void *context, const pd_error *result) {
    session *self = context;
    self->inner = NULL;
    if (result->status == PD_OK && self->outer)
        send_layer(self);
    else
        close_session(self, result);
}

static void abandon(pd_call *outer) {
    session *self = ((outer_call *)outer)->owner;
    if (!self) return;
    self->outer = NULL;
    if (self->inner) pd_call_cancel(self->inner);
}

static pd_call *send_request(pd_target *target, const pd_client_request *request, pd_call_handler handler) {
    pd_call *outer = pd_call_new(target->channel, sizeof(outer_call), target->options.timeout_ms, handler, abandon);
    if (!outer) return NULL;
    session *self = malloc(sizeof *self);
    if (!self) {
        pd_call_fail(outer, PD_NO_MEMORY, "out of memory");
        return outer;
    }
    *self =
        (session){target, outer, .n_prompt = (uint32_t)request->n_prompt_token_ids, .max_tokens = request->max_tokens};
    ((outer_call *)outer)->owner = self;
    target->n_sessions++;
    pd_grpc_call_options call = {PD_GRPC_ATTENTION_PATH("Open"), paged_v1_OpenRequest_fields,
                                 .message = &(paged_v1_OpenRequest){0}};
    self->inner = pd_call_grpc(target->channel, &call, (pd_call_handler){keep_id, on_opened, self});
    if (!self->inner) on_closed(self, &(pd_error){PD_NO_MEMORY, "out of memory"});
    return outer;
}

/* `data` is the session itself. */
static pd_status read_token(const pd_target *target, pd_str data, pd_bench_reply *reply, pd_error *err) {
    (void)target, (void)err;
    const session *self = (const void *)data.data;
    reply->n_streamed = reply->completion_tokens = tokens_made(self);
    reply->is_finished = reply->n_streamed == self->max_tokens;
    return PD_OK;
}

const pd_target_protocol pd_attention_protocol = {"attention", describe, send_request, read_token};
