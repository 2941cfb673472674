/* The blocking client's calls on the Attention service. */
#include "client/client.h"

#include "base/math.h"
#include "paged/v1/attention.pb.h"
#include "proto/grpc.h"

#include <string.h>

#define CALL(name, request_type, ...) \
    ((pd_grpc_call_options){          \
        .path = PD_GRPC_ATTENTION_PATH(name), .type = request_type##_fields, .message = &(request_type){__VA_ARGS__}})

#define MAX_TENSOR_BYTES 0x1p31

static pd_client_code code_of(pd_status status) { return (pd_client_code)pd_grpc_code_of(status); }

/* These structs have not grown yet, so none is shorter than ours. */
static pd_status check_size(const void *given, size_t own_size, const char *name, pd_error *err) {
    size_t size = *(const size_t *)given;
    if (size < own_size) return pd_fail(err, PD_INVALID, "set struct_size to sizeof(%s)", name);
    for (size_t i = own_size; i < size; i++)
        if (((const char *)given)[i]) return pd_fail(err, PD_INVALID, "the request needs a newer client library");
    return PD_OK;
}

#define CHECK_SIZE(given, type, err) check_size(given, sizeof(type), #type, err)

static pd_str id_of(const pd_client_session *session) {
    return session ? (pd_str){session->id, strnlen(session->id, sizeof session->id)} : (pd_str){0};
}

/* What one reply goes into. */
typedef struct {
    const void *request;
    void *out;
    size_t n_replies;
} exchange;

static pd_status call_once(pd_client *client, pd_grpc_call_options options, void (*on_reply)(void *, pd_str),
                           const void *request, void *out) {
    exchange state = {.request = request, .out = out};
    client->error = (pd_error){0};
    client->context = &state;
    pd_status status = pd_client_run_call(client, options, on_reply);
    client->context = NULL;
    return status != PD_OK || state.n_replies ? status : pd_fail(&client->error, PD_INTERNAL, "the reply is empty");
}

/* NULL if the reply is damaged. */
static exchange *take_reply(pd_client *client, pd_str bytes, const pb_msgdesc_t *type, void *message) {
    exchange *state = client->context;
    state->n_replies++;
    return pd_client_decode_reply(client, bytes, type, message) ? state : NULL;
}

static void reject_reply(pd_client *client) {
    pd_error_set(&client->error, PD_INTERNAL, "the server's reply does not fit the request");
    pd_call_cancel(client->call);
}

/* ---------------------------------------------------------------- sessions */

static void on_geometry(void *context, pd_str bytes) {
    paged_v1_GeometryResponse r = {0};
    exchange *state = take_reply(context, bytes, paged_v1_GeometryResponse_fields, &r);
    if (state)
        *(pd_client_geometry *)state->out = (pd_client_geometry){r.layers,
                                                                 r.q_heads,
                                                                 r.kv_heads,
                                                                 r.head_dim,
                                                                 (pd_client_dtype)r.kv_dtype,
                                                                 r.page_tokens,
                                                                 r.max_tokens,
                                                                 r.max_sessions,
                                                                 r.idle_timeout_seconds};
}

pd_client_code pd_client_get_geometry(pd_client *client, const pd_client_geometry **geometry) {
    pd_status status =
        call_once(client, CALL("Geometry", paged_v1_GeometryRequest, 0), on_geometry, NULL, &client->geometry);
    *geometry = status == PD_OK ? &client->geometry : NULL;
    return code_of(status);
}

static void on_session(void *context, pd_str bytes) {
    paged_v1_Session reply = {0};
    pd_client_session session = {0};
    exchange *state = take_reply(context, bytes, paged_v1_Session_fields, &reply);
    if (!state) return;
    if (!reply.session_id.size || reply.session_id.size >= sizeof session.id) {
        reject_reply(context);
        return;
    }
    memcpy(session.id, reply.session_id.data, reply.session_id.size);
    *(pd_client_session *)state->out = session;
}

pd_client_code pd_client_open(pd_client *client, const pd_client_session_options *options, pd_client_session *out) {
    if (options && CHECK_SIZE(options, pd_client_session_options, &client->error) != PD_OK)
        return code_of(client->error.status);
    pd_client_session_options o = options ? *options : (pd_client_session_options){0};
    return code_of(call_once(client,
                             CALL("Open", paged_v1_OpenRequest, .left_bound = o.left_bound, .has_scale = o.scale.given,
                                  .scale = (float)o.scale.value, .alibi = o.alibi, .bidirectional = o.bidirectional,
                                  .rolling = o.rolling),
                             on_session, NULL, out));
}

pd_client_code pd_client_fork(pd_client *client, const pd_client_session *session, pd_client_session *out) {
    return code_of(call_once(client, CALL("Fork", paged_v1_Session, id_of(session)), on_session, NULL, out));
}

static void on_nothing(void *context, pd_str bytes) {
    take_reply(context, bytes, paged_v1_CloseResponse_fields, &(paged_v1_CloseResponse){0});
}

pd_client_code pd_client_truncate(pd_client *client, const pd_client_session *session, uint32_t length) {
    return code_of(
        call_once(client, CALL("Truncate", paged_v1_TruncateRequest, id_of(session), length), on_nothing, NULL, NULL));
}

pd_client_code pd_client_close(pd_client *client, const pd_client_session *session) {
    return code_of(call_once(client, CALL("Close", paged_v1_Session, id_of(session)), on_nothing, NULL, NULL));
}

static void on_state(void *context, pd_str bytes) {
    pd_client *client = context;
    paged_v1_SessionState reply = {0};
    exchange *state = take_reply(client, bytes, paged_v1_SessionState_fields, &reply);
    if (!state) return;
    uint32_t layer = *(const uint32_t *)state->request;
    if (layer < reply.lengths.count)
        *(uint32_t *)state->out = reply.lengths.items[layer];
    else
        pd_error_set(&client->error, PD_INVALID, "there is no layer %u: the model has %zu", layer, reply.lengths.count);
    pd_proto_release(paged_v1_SessionState_fields, &reply);
}

pd_client_code pd_client_length(pd_client *client, const pd_client_session *session, uint32_t layer, uint32_t *length) {
    return code_of(call_once(client, CALL("Describe", paged_v1_Session, id_of(session)), on_state, &layer, length));
}

/* ---------------------------------------------------------------- tensors */

static size_t count_axes(const pd_client_tensor *tensor) {
    size_t count = 0;
    while (count < PD_COUNT(tensor->shape) && tensor->shape[count]) count++;
    return count;
}

static double count_elements(const pd_client_tensor *tensor, size_t n_axes) {
    double count = 1;
    for (size_t axis = 0; axis < n_axes; axis++) count *= tensor->shape[axis];
    return count;
}

static double element_bytes(pd_client_dtype type) {
    return type == PD_CLIENT_F32 || type == PD_CLIENT_I32 ? 4 : type == PD_CLIENT_F16 || type == PD_CLIENT_BF16 ? 2 : 1;
}

static pd_status convert_tensor(const char *name, const pd_client_tensor *from, size_t n_axes, bool *has,
                                paged_v1_Tensor *to, pd_error *err) {
    *has = from->dtype != 0;
    if (!*has) return PD_OK;
    double bytes = count_elements(from, n_axes) * element_bytes(from->dtype);
    if (bytes >= MAX_TENSOR_BYTES) return pd_fail(err, PD_TOO_LARGE, "%s is too large for a message", name);
    if (bytes > 0 && !from->data) return pd_fail(err, PD_INVALID, "the data of %s is NULL", name);
    *to = (paged_v1_Tensor){(paged_v1_DType)from->dtype, {from->shape, n_axes}, {from->data, (size_t)bytes}};
    return PD_OK;
}

#define CONVERT(name, n_axes) convert_tensor(#name, &from->name, n_axes, &to->has_##name, &to->name, err)

/* The caller's buffer has the size that its own request implies, whatever the server says. */
static bool copy_result(void *to, double bytes, const paged_v1_Tensor *from) {
    if (to && (double)from->data.size != bytes) return false;
    if (to && from->data.size) memcpy(to, from->data.data, from->data.size);
    return true;
}

/* ---------------------------------------------------------------- Attend */

typedef struct {
    const pd_client_attend_request *next; /* to be answered */
    size_t n_left;
} attending;

static const pd_client_attend_request *after(const pd_client_attend_request *request) {
    return (const void *)((const char *)request + request->struct_size);
}

static pd_status convert_attend(const pd_client_attend_request *from, paged_v1_AttendRequest *to, pd_error *err) {
    PD_TRY(CHECK_SIZE(from, pd_client_attend_request, err));
    if (!from->o && from->q.shape[0]) return pd_fail(err, PD_INVALID, "o is NULL");
    *to = (paged_v1_AttendRequest){id_of(from->session), from->layer, .return_stats = from->stats != NULL};
    PD_TRY(CONVERT(q, 3));
    PD_TRY(CONVERT(k, 3));
    return CONVERT(v, 3);
}

static void on_attended(void *context, pd_str bytes) {
    pd_client *client = context;
    attending *state = client->context;
    const pd_client_attend_request *request = state->next;
    paged_v1_AttendResponse reply = {0};
    if (!pd_client_decode_reply(client, bytes, paged_v1_AttendResponse_fields, &reply)) return;
    if (state->n_left &&
        copy_result(request->o, count_elements(&request->q, 3) * element_bytes(request->q.dtype), &reply.o) &&
        copy_result(request->stats, count_elements(&request->q, 2) * sizeof(float), &reply.stats))
        *state = (attending){after(request), state->n_left - 1};
    else
        reject_reply(client);
    pd_proto_release(paged_v1_AttendResponse_fields, &reply);
}

/* Nothing is sent unless all can be. */
static pd_status attend(pd_client *client, const attending *state) {
    paged_v1_AttendRequest message;
    const pd_client_attend_request *request = state->next;
    for (size_t i = 0; i < state->n_left; i++, request = after(request))
        PD_TRY(convert_attend(request, &message, &client->error));
    request = state->next;
    convert_attend(request, &message, NULL);
    pd_grpc_call_options options = {PD_GRPC_ATTENTION_PATH("Attend"), paged_v1_AttendRequest_fields, &message,
                                    .writes_more = state->n_left > 1};
    PD_TRY(pd_client_start_call(client, options, on_attended));
    for (size_t i = 1; i < state->n_left; i++) {
        convert_attend(request = after(request), &message, NULL);
        pd_call_write(client->call, options.type, &message);
    }
    if (options.writes_more) pd_call_write(client->call, NULL, NULL);
    PD_TRY(pd_client_await_call(client));
    return state->n_left ? pd_fail(&client->error, PD_INTERNAL, "the reply ends early") : PD_OK;
}

pd_client_code pd_client_attend(pd_client *client, const pd_client_attend_request *requests, size_t n_requests,
                                size_t *n_answered) {
    attending state = {requests, n_requests};
    client->error = (pd_error){0};
    client->context = &state;
    pd_status status = n_requests ? attend(client, &state) : PD_OK;
    client->context = NULL;
    if (n_answered) *n_answered = n_requests - state.n_left;
    return code_of(status);
}

/* ---------------------------------------------------------------- Sdpa */

static pd_status convert_sdpa(const pd_client_sdpa_request *from, paged_v1_SdpaRequest *to, pd_error *err) {
    PD_TRY(CHECK_SIZE(from, pd_client_sdpa_request, err));
    if (!from->d_o.dtype && (from->d_q || from->d_k || from->d_v))
        return pd_fail(err, PD_INVALID, "gradients need d_o");
#define SAME(name) .name = from->name
#define LIST(name) .name = { from->name.items, from->name.count }
#define TENSOR(name) PD_TRY(CONVERT(name, count_axes(&from->name)));
    /* clang-format off */
    *to = (paged_v1_SdpaRequest){
        .layout = from->token_major ? paged_v1_SdpaRequest_Layout_LAYOUT_BSHD : paged_v1_SdpaRequest_Layout_LAYOUT_BHSD,
        .has_scale = from->scale.given, .scale = (float)from->scale.value,
        .return_stats = from->stats != NULL, .return_d_bias = from->d_bias != NULL,
        SAME(causal), SAME(bottom_right), SAME(alibi), SAME(left_bound), SAME(right_bound), SAME(deterministic),
        SAME(dropout_probability), SAME(dropout_seed), SAME(dropout_offset),
        LIST(q_lengths), LIST(kv_lengths), LIST(q_offsets), LIST(kv_offsets),
    };
    TENSOR(q) TENSOR(k) TENSOR(v) TENSOR(d_o) TENSOR(alibi_slopes) TENSOR(bias) TENSOR(mask)
    TENSOR(k_pages) TENSOR(v_pages) TENSOR(dropout_mask)
    /* clang-format on */
#undef SAME
#undef LIST
#undef TENSOR
            return PD_OK;
}

static double bytes_like(const pd_client_tensor *tensor, pd_client_dtype type) {
    return count_elements(tensor, count_axes(tensor)) * element_bytes(type);
}

static void on_sdpa(void *context, pd_str bytes) {
    paged_v1_SdpaResponse reply = {0};
    exchange *state = take_reply(context, bytes, paged_v1_SdpaResponse_fields, &reply);
    if (!state) return;
    const pd_client_sdpa_request *r = state->request;
    size_t last = PD_MAX(count_axes(&r->q), 1) - 1, v_last = PD_MAX(count_axes(&r->v), 1) - 1;
    double n_rows = count_elements(&r->q, last);
    bool fits = copy_result(r->o, n_rows * r->v.shape[v_last] * element_bytes(r->q.dtype), &reply.o) &&
                copy_result(r->stats, n_rows * sizeof(float), &reply.stats) &&
                copy_result(r->d_q, bytes_like(&r->q, r->q.dtype), &reply.d_q) &&
                copy_result(r->d_k, bytes_like(&r->k, r->q.dtype), &reply.d_k) &&
                copy_result(r->d_v, bytes_like(&r->v, r->q.dtype), &reply.d_v) &&
                copy_result(r->d_bias, bytes_like(&r->bias, r->bias.dtype), &reply.d_bias);
    if (!fits) reject_reply(context);
    pd_proto_release(paged_v1_SdpaResponse_fields, &reply);
}

pd_client_code pd_client_sdpa(pd_client *client, const pd_client_sdpa_request *request) {
    paged_v1_SdpaRequest message;
    pd_grpc_call_options options = {PD_GRPC_ATTENTION_PATH("Sdpa"), paged_v1_SdpaRequest_fields, .message = &message};
    pd_status status = convert_sdpa(request, &message, &client->error);
    return code_of(status == PD_OK ? call_once(client, options, on_sdpa, request, NULL) : status);
}
