/* A method and its message. The call must end with a status, and its replies must be valid. The same bytes also go to
 * what a client parses. */
#include "base/math.h"
#include "base/utf8.h"
#include "paged/v1/inference.pb.h"
#include "proto/grpc.h"
#include "tests/fuzz/fuzz.h"
#include "tests/server/wire.h"

static void parse_as_client(pd_str bytes) {
    paged_v1_GenerateResponse response = {0};
    pd_error err = {0};
    if (fuzz_accepted(pd_proto_decode(bytes, paged_v1_GenerateResponse_fields, &response, &err), &err))
        pd_proto_release(paged_v1_GenerateResponse_fields, &response);
    for (pd_str message; fuzz_accepted(pd_grpc_next_message(&bytes, 100, &message, &err), &err) && message.data;)
        PD_ASSERT(message.size <= 100);
}

static void check_generated(pd_str body) {
    while (body.size) {
        pd_str message;
        paged_v1_GenerateResponse response = {0};
        PD_ASSERT(pd_grpc_next_message(&body, SIZE_MAX, &message, NULL) == PD_OK && message.data);
        PD_ASSERT(pd_proto_decode(message, paged_v1_GenerateResponse_fields, &response, NULL) == PD_OK);
        PD_ASSERT(pd_utf8_valid(response.text) && pd_utf8_valid(response.stop_string));
        pd_proto_release(paged_v1_GenerateResponse_fields, &response);
    }
}

void fuzz_one(pd_str input) {
    static const char *const methods[] = {PD_GRPC_GENERATE_PATH, PD_GRPC_INFO_PATH, PD_GRPC_HEALTH_CHECK_PATH,
                                          "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"};
    size_t method = fuzz_next_choice(&input, methods, PD_COUNT(methods));
    pd_str message = fuzz_next_bytes(&input), unframed = fuzz_next_bytes(&input);
    parse_as_client(message);
    if (method == PD_COUNT(methods)) return;

    wire_reply reply = wire_grpc(fuzz_server(), methods[method], message, unframed);
    PD_ASSERT(reply.status != WIRE_BROKEN && reply.status != PD_GRPC_UNAVAILABLE);
    if (method == 0) check_generated(pd_buf_str(&reply.body));
    pd_buf_free(&reply.body);
}
