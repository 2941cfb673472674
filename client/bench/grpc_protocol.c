#include "client/bench/target.h"

#include "client/request.h"
#include "proto/grpc.h"

static pd_status describe(pd_target *target, pd_error *err) {
    pd_collected collected = {0};
    pd_grpc_call_options call = {PD_GRPC_INFO_PATH, paged_v1_InfoRequest_fields, &(paged_v1_InfoRequest){0},
                                 .timeout_ms = PD_DESCRIBE_TIMEOUT_MS};
    pd_status status =
        pd_target_wait(target, pd_call_grpc(target->channel, &call, pd_collector(&collected)), &collected, err);
    paged_v1_InfoResponse info = {0};
    if (status == PD_OK)
        status = pd_proto_decode(pd_buf_str(&collected.body), paged_v1_InfoResponse_fields, &info, err);
    if (status == PD_OK) {
        pd_str model = target->options.model ? pd_str_of(target->options.model) : info.model;
        pd_buf_append(&target->model, model.data, model.size);
        target->vocab_size = info.vocab_size;
        target->max_model_len = info.max_model_len;
        pd_proto_release(paged_v1_InfoResponse_fields, &info);
    }
    pd_buf_free(&collected.body);
    return status;
}

static pd_call *send_request(pd_target *target, const pd_client_request *request, pd_call_handler handler) {
    paged_v1_GenerateRequest message;
    pd_grpc_call_options options = {PD_GRPC_GENERATE_PATH, paged_v1_GenerateRequest_fields, &message,
                                    .timeout_ms = target->options.timeout_ms};
    pd_call *call = NULL;
    if (pd_client_request_convert(request, &message, NULL) == PD_OK)
        call = pd_call_grpc(target->channel, &options, handler);
    pd_client_request_release(&message);
    return call;
}

static pd_status read_response(const pd_target *target, pd_str data, pd_bench_reply *reply, pd_error *err) {
    (void)target;
    paged_v1_GenerateResponse response = {0};
    PD_TRY(pd_proto_decode(data, paged_v1_GenerateResponse_fields, &response, err));
    reply->n_streamed += (uint32_t)response.token_ids.count;
    reply->is_finished |= response.finish_reason.size > 0;
    if (response.has_usage) {
        reply->prompt_tokens = response.usage.prompt_tokens;
        reply->completion_tokens = response.usage.completion_tokens;
        reply->cached_tokens = response.usage.cached_tokens;
    }
    pd_proto_release(paged_v1_GenerateResponse_fields, &response);
    return PD_OK;
}

const pd_target_protocol pd_grpc_protocol = {"grpc", describe, send_request, read_response};
