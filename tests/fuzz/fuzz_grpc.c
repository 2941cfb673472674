/* Up to three calls, each a method, its message, and more bytes for the stream. A call must end with a status, and its
 * replies must be valid. The same bytes also go to what a client parses.
 *
 * In a call of the Attention service, 32 times "A" stands for the id of a session with 20 tokens in its first layer,
 * "B" for a fork of that, and "C" and on for the sessions that the input has opened or forked. */
#include "base/math.h"
#include "base/utf8.h"
#include "paged/v1/attention.pb.h"
#include "paged/v1/inference.pb.h"
#include "proto/grpc.h"
#include "tests/fuzz/fuzz.h"
#include "tests/server/tiny_sessions.h"

#include <string.h>

enum { MAX_CALLS = 3 };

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

static void check_tensor(const paged_v1_Tensor *tensor) {
    static const size_t sizes[] = {0, 4, 2, 2, 1, 1, 1};
    PD_ASSERT((size_t)tensor->dtype < PD_COUNT(sizes));
    size_t bytes = sizes[tensor->dtype];
    for (size_t axis = 0; axis < tensor->shape.count; axis++) bytes *= tensor->shape.items[axis];
    PD_ASSERT(bytes == tensor->data.size);
}

static void check_attended(pd_str body) {
    for (pd_str message; body.size;) {
        paged_v1_AttendResponse response = {0};
        PD_ASSERT(pd_grpc_next_message(&body, SIZE_MAX, &message, NULL) == PD_OK && message.data);
        PD_ASSERT(pd_proto_decode(message, paged_v1_AttendResponse_fields, &response, NULL) == PD_OK);
        check_tensor(&response.o);
        check_tensor(&response.stats);
        PD_ASSERT(response.o.shape.count == 3 && response.o.shape.items[0] <= response.length);
        pd_proto_release(paged_v1_AttendResponse_fields, &response);
    }
}

static void check_sdpa(pd_str body) {
    pd_str message;
    paged_v1_SdpaResponse r = {0};
    PD_ASSERT(pd_grpc_next_message(&body, SIZE_MAX, &message, NULL) == PD_OK && message.data && !body.size);
    PD_ASSERT(pd_proto_decode(message, paged_v1_SdpaResponse_fields, &r, NULL) == PD_OK && (r.has_o || r.has_d_q));
    const paged_v1_Tensor *tensors[] = {&r.o, &r.stats, &r.dropout_mask, &r.d_q, &r.d_k, &r.d_v, &r.d_bias};
    for (size_t i = 0; i < PD_COUNT(tensors); i++) check_tensor(tensors[i]);
    pd_proto_release(paged_v1_SdpaResponse_fields, &r);
}

typedef struct {
    tiny_id ids[2 + MAX_CALLS];
    size_t count;
} sessions;

static int status_of(wire_reply reply) {
    pd_buf_free(&reply.body);
    return reply.status;
}

static void note_session(sessions *all, const wire_reply *reply) {
    if (reply->status == PD_GRPC_OK) all->ids[all->count++] = tiny_id_of(reply);
}

static wire_reply call_for(const char *method, const char *id) {
    return tiny_call(fuzz_server(), method, paged_v1_Session_fields,
                     &(paged_v1_Session){id ? pd_str_of(id) : (pd_str){0}});
}

static void open_sessions(sessions *all) {
    wire_reply opened = call_for(PD_GRPC_ATTENTION_PATH("Open"), NULL);
    note_session(all, &opened);
    PD_ASSERT(status_of(opened) == PD_GRPC_OK);
    PD_ASSERT(status_of(tiny_attend(fuzz_server(), &all->ids[0], 0, 20)) == PD_GRPC_OK);
    wire_reply forked = call_for(PD_GRPC_ATTENTION_PATH("Fork"), all->ids[0].text);
    note_session(all, &forked);
    PD_ASSERT(status_of(forked) == PD_GRPC_OK);
}

/* In place: the bytes are our own copy. */
static void put_ids(const sessions *all, pd_str bytes) {
    for (size_t i = 0; i < all->count; i++) {
        char mark[PD_SESSION_ID_SIZE];
        memset(mark, 'A' + (int)i, sizeof mark);
        for (char *at; (at = memmem(bytes.data, bytes.size, mark, sizeof mark));)
            memcpy(at, all->ids[i].text, sizeof mark);
    }
}

static void make_call(pd_str *input, sessions *all) {
    enum { GENERATE, ATTEND, OPEN, FORK, LAST_ON_SESSIONS = FORK + 3, SDPA };
    static const char *const methods[] = {PD_GRPC_GENERATE_PATH,
                                          PD_GRPC_ATTENTION_PATH("Attend"),
                                          PD_GRPC_ATTENTION_PATH("Open"),
                                          PD_GRPC_ATTENTION_PATH("Fork"),
                                          PD_GRPC_ATTENTION_PATH("Truncate"),
                                          PD_GRPC_ATTENTION_PATH("Describe"),
                                          PD_GRPC_ATTENTION_PATH("Close"),
                                          PD_GRPC_ATTENTION_PATH("Sdpa"),
                                          PD_GRPC_ATTENTION_PATH("Geometry"),
                                          PD_GRPC_INFO_PATH,
                                          PD_GRPC_HEALTH_CHECK_PATH,
                                          "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"};
    size_t method = fuzz_next_choice(input, methods, PD_COUNT(methods));
    pd_str message = fuzz_next_bytes(input), unframed = fuzz_next_bytes(input);
    parse_as_client(message);
    if (method == PD_COUNT(methods)) return;
    if (method >= ATTEND && method <= LAST_ON_SESSIONS && !all->count) open_sessions(all);
    put_ids(all, message);
    put_ids(all, unframed);

    wire_reply reply = wire_grpc(fuzz_server(), methods[method], message, unframed);
    PD_ASSERT(reply.status != WIRE_BROKEN && reply.status != PD_GRPC_UNAVAILABLE);
    PD_ASSERT(method == GENERATE || reply.status != PD_GRPC_INTERNAL);
    if (method == GENERATE) check_generated(pd_buf_str(&reply.body));
    if (method == ATTEND) check_attended(pd_buf_str(&reply.body));
    if (method == OPEN || method == FORK) note_session(all, &reply);
    if (method == SDPA && reply.status == PD_GRPC_OK) check_sdpa(pd_buf_str(&reply.body));
    pd_buf_free(&reply.body);
}

void fuzz_one(pd_str input) {
    sessions all = {0};
    for (int i = 0; i < MAX_CALLS && input.size; i++) make_call(&input, &all);
    for (size_t i = 0; i < all.count; i++) {
        int status = status_of(call_for(PD_GRPC_ATTENTION_PATH("Close"), all.ids[i].text));
        PD_ASSERT(status == PD_GRPC_OK || status == PD_GRPC_NOT_FOUND);
    }
}
