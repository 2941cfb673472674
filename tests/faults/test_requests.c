/* Whatever fails during a request, the client gets the right reply or learns that the server has failed. */
#include "base/log.h"
#include "base/math.h"
#include "tests/faults/inject.h"
#include "tests/faults/requests.h"
#include "tests/server/counting_model.h"
#include "tests/server/local_server.h"
#include "tests/server/wire.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    counting_model model;
    local_server local;
    char socket_path[PATH_MAX];
} rig;

/* Not from check_alloc, because the server's threads outlive a test that fails. */
static rig *start(uint64_t failing_call) {
    rig *r = calloc(1, sizeof *r);
    CHECK(r);
    pd_log_set_level(PD_LOG_ERROR + 1);
    snprintf(r->socket_path, sizeof r->socket_path, "%s/socket", check_scratch_dir());
    r->model.failing_call = failing_call;
    r->local = (local_server){.config = pd_server_default_config(), .load = counting_model_load, .context = &r->model};
    r->local.config.uds_path = r->socket_path;
    CHECK(local_server_start(&r->local) == PD_OK && local_server_await_ready(&r->local));
    return r;
}

static pd_status stop(rig *r) {
    pd_status status = local_server_stop(&r->local);
    counting_model_free(&r->model);
    free(r);
    return status;
}

/* Returns whether it succeeded. */
static bool send_and_compare(const rig *r, const fault_request *request, const pd_buf *want) {
    pd_buf got = {0};
    bool succeeded = fault_request_send(r->socket_path, request, &got);
    if (succeeded) CHECK_STR(got.data, want->data);
    pd_buf_free(&got);
    return succeeded;
}

static void await_rest(const rig *r) {
    for (int ms = 0; ms < 60000; ms++, usleep(1000)) {
        pd_engine_stats stats = pd_engine_get_stats(r->model.engine);
        if (!stats.has_work && !stats.n_held_pages && !stats.n_running && !stats.n_waiting) return;
    }
    FAIL("the engine does not come to rest");
}

static void sweep_requests(fault_kind kind, uint32_t stride) {
    rig *r = start(0);
    for (const fault_request *request = fault_requests; request->name; request++) {
        pd_buf want = {0};
        CHECK(fault_request_send(r->socket_path, request, &want));
        for (fault_sweep sweep = {kind, request->name, .stride = stride}; fault_next(&sweep);) {
            CHECK(send_and_compare(r, request, &want) || fault_fired());
            await_rest(r);
        }
        pd_buf_free(&want);
    }
    CHECK_EQ(stop(r), PD_OK);
}

TEST(any_one_allocation_may_fail) { sweep_requests(FAULT_MEMORY, 3); }
TEST(memory_may_run_out_at_any_point) { sweep_requests(FAULT_FAMINE, 13); }

TEST(memory_may_run_out_for_a_connection_with_a_high_descriptor) {
    int taken[200];
    rig *r = start(0);
    for (size_t i = 0; i < PD_COUNT(taken); i++) taken[i] = dup(STDERR_FILENO);
    for (fault_sweep sweep = {FAULT_MEMORY, "health", .stride = 1}; fault_next(&sweep);) {
        wire_reply reply = wire_http(r->socket_path, "/health", (pd_str){0});
        pd_buf_free(&reply.body);
        CHECK(reply.status == 200 || fault_fired());
    }
    for (size_t i = 0; i < PD_COUNT(taken); i++) close(taken[i]);
    CHECK_EQ(stop(r), PD_OK);
}

TEST(a_device_failure_at_any_call_reaches_the_client_and_ends_the_server) {
    for (const fault_request *request = fault_requests; request->name; request++) {
        rig *r = start(0);
        pd_buf want = {0};
        CHECK(fault_request_send(r->socket_path, request, &want));
        await_rest(r);
        uint64_t n_calls = r->model.n_calls;
        CHECK_EQ(stop(r), PD_OK);
        for (uint64_t call = 1; call <= n_calls; call += getenv("PAGED_TEST_FULL") ? 1 : 16) {
            check_context("%s, call %d", request->name, (int)call);
            r = start(call);
            bool succeeded = send_and_compare(r, request, &want);
            CHECK_EQ(stop(r) == PD_DEVICE || succeeded, true);
            CHECK(!succeeded || call > 3);
        }
        pd_buf_free(&want);
    }
}
