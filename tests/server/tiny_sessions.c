#include "tests/server/tiny_sessions.h"

#include "paged/v1/attention.pb.h"
#include "proto/grpc.h"

#include <string.h>

pd_status tiny_sessions_load(uint32_t n_pages, pd_model **out, pd_engine_config *config, pd_error *err) {
    pd_model_config geometry = {.dtype = PD_F16,
                                .vocab_size = 1,
                                .max_positions = TINY_MAX_TOKENS,
                                .n_layers = TINY_LAYERS,
                                .n_q_heads = TINY_Q_HEADS,
                                .n_kv_heads = 1,
                                .head_dim = TINY_HEAD_DIM};
    pd_model_options options = {.weightless = true,
                                .device = PD_DEVICE_CPU,
                                .n_threads = 1,
                                .max_seqs = 1,
                                .page_tokens = TINY_PAGE_TOKENS,
                                .pool_tokens = (uint64_t)(n_pages - 1) * TINY_PAGE_TOKENS};
    PD_TRY(pd_model_load(&geometry, &options, out, err));
    config->sessions = (pd_sessions_config){pd_model_attender(*out), 0.5, .max_sessions = 8, .idle_timeout_s = 600};
    return PD_OK;
}

wire_reply tiny_call(const char *socket_path, const char *method, const pb_msgdesc_t *type, const void *message) {
    pd_buf bytes = {0};
    pd_proto_encode(&bytes, type, message);
    wire_reply reply = wire_grpc(socket_path, method, pd_buf_str(&bytes), (pd_str){0});
    pd_buf_free(&bytes);
    return reply;
}

wire_reply tiny_attend(const char *socket_path, const tiny_id *id, uint32_t layer, uint32_t n_tokens) {
    float values[TINY_MAX_TOKENS * TINY_Q_HEADS * TINY_HEAD_DIM];
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) values[i] = (float)(i % 7) / 4;
    size_t kv_bytes = sizeof(float) * n_tokens * TINY_HEAD_DIM;
    const uint32_t q_shape[] = {n_tokens, TINY_Q_HEADS, TINY_HEAD_DIM}, kv_shape[] = {n_tokens, 1, TINY_HEAD_DIM};
    paged_v1_Tensor q = {paged_v1_DType_DTYPE_F32, {q_shape, 3}, {(const char *)values, TINY_Q_HEADS * kv_bytes}};
    paged_v1_Tensor kv = {paged_v1_DType_DTYPE_F32, {kv_shape, 3}, {(const char *)values, kv_bytes}};
    paged_v1_AttendRequest request = {pd_str_of(id->text), layer, true, q, true, kv, true, kv, .return_stats = true};
    return tiny_call(socket_path, PD_GRPC_ATTENTION_PATH("Attend"), paged_v1_AttendRequest_fields, &request);
}

tiny_id tiny_id_of(const wire_reply *reply) {
    tiny_id id = {0};
    if (reply->status != PD_GRPC_OK) return id;
    pd_str body = pd_buf_str(&reply->body), message;
    paged_v1_Session session = {0};
    PD_ASSERT(pd_grpc_next_message(&body, SIZE_MAX, &message, NULL) == PD_OK && message.data);
    PD_ASSERT(pd_proto_decode(message, paged_v1_Session_fields, &session, NULL) == PD_OK);
    PD_ASSERT(session.session_id.size == PD_SESSION_ID_SIZE);
    memcpy(id.text, session.session_id.data, PD_SESSION_ID_SIZE);
    return id;
}
