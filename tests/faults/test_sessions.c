/* Whatever fails while attention sessions are served, a call gets the right reply or changes nothing. */
#include "base/log.h"
#include "base/math.h"
#include "paged/v1/attention.pb.h"
#include "proto/grpc.h"
#include "tests/faults/inject.h"
#include "tests/server/local_server.h"
#include "tests/server/tiny_sessions.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { N_PAGES = 33 };

typedef struct {
    pd_attender_ops ops; /* first, so that the attender leads here */
    const pd_attender_ops *real_ops;
    uint64_t failing_round, n_rounds;
    atomic_bool hangs;
    pd_model *model;
    pd_engine *engine;
    local_server local;
    char socket_path[PATH_MAX];
} rig;

static pd_status run_or_fail(pd_attender *attender, const pd_attend_round *round, pd_error *err) {
    rig *r = (rig *)attender->ops;
    while (r->hangs) usleep(1000);
    if (++r->n_rounds == r->failing_round) return pd_fail(err, PD_DEVICE, "the device is on fire");
    return r->real_ops->run(attender, round, err);
}

static pd_status load(void *context, pd_generator_config *out, pd_error *err) {
    static const char *const names[] = {"tiny"};
    rig *r = context;
    pd_engine_config config = pd_engine_default_config();
    PD_TRY(tiny_sessions_load(N_PAGES, &r->model, &config, err));
    r->real_ops = config.sessions.attender->ops;
    r->ops = *r->real_ops;
    r->ops.run = run_or_fail;
    config.sessions.attender->ops = &r->ops;
    PD_TRY(pd_engine_new(pd_model_stepper(r->model), &config, &r->engine, err));
    *out = (pd_generator_config){r->engine, .attention_only = true, .names = names, .n_names = 1, .vocab_size = 1};
    return PD_OK;
}

/* Each server is new, so that faults also meet what only the first call allocates. */
static rig *start_with(uint64_t failing_round, double watchdog_s) {
    rig *r = calloc(1, sizeof *r);
    CHECK(r);
    pd_log_set_level(PD_LOG_ERROR + 1);
    snprintf(r->socket_path, sizeof r->socket_path, "%s/socket", check_scratch_dir());
    r->failing_round = failing_round;
    r->local = (local_server){.config = pd_server_default_config(), .load = load, .context = r};
    r->local.config.uds_path = r->socket_path;
    r->local.config.limits.watchdog_s = watchdog_s;
    CHECK(local_server_start(&r->local) == PD_OK);
    return r;
}

static rig *start(uint64_t failing_round) { return start_with(failing_round, 120); }

static pd_status stop(rig *r) {
    pd_status status = local_server_stop(&r->local);
    pd_engine_free(r->engine);
    pd_model_free(r->model);
    free(r);
    return status;
}

typedef enum { OPEN, FILL, FORK, WRITE_FORK, TRUNCATE, WRITE_PARENT, DESCRIBE, CLOSE, SDPA, N_STEPS } step;

typedef struct {
    tiny_id parent, child;
    step next;
    pd_buf gist; /* the replies, but for ids */
} script;

static wire_reply send_sdpa(const char *path) {
    static const float values[] = {1, 2, 3, 4, 0, 1, 0, 1};
    paged_v1_Tensor x = {
        paged_v1_DType_DTYPE_F32, {(const uint32_t[]){1, 1, 4, 2}, 4}, {(const char *)values, sizeof values}};
    paged_v1_SdpaRequest request = {
        true, x, true, x, true, x, .kv_lengths = {(const uint32_t[]){3}, 1}, .has_d_o = true, .d_o = x};
    return tiny_call(path, PD_GRPC_ATTENTION_PATH("Sdpa"), paged_v1_SdpaRequest_fields, &request);
}

static wire_reply send_step(const char *path, const script *s) {
#define CALL(name, type, ...) tiny_call(path, PD_GRPC_ATTENTION_PATH(name), type##_fields, &(type){__VA_ARGS__})
    pd_str parent = pd_str_of(s->parent.text);
    switch (s->next) {
    case OPEN: return CALL("Open", paged_v1_OpenRequest, .left_bound = 30);
    case FILL: return tiny_attend(path, &s->parent, 1, 40);
    case FORK: return CALL("Fork", paged_v1_Session, parent);
    case WRITE_FORK: return tiny_attend(path, &s->child, 1, 10);
    case TRUNCATE: return CALL("Truncate", paged_v1_TruncateRequest, parent, 5);
    case WRITE_PARENT: return tiny_attend(path, &s->parent, 1, 1);
    case DESCRIBE: return CALL("Describe", paged_v1_Session, pd_str_of(s->child.text));
    case CLOSE: return CALL("Close", paged_v1_Session, parent);
    default: return send_sdpa(path);
    }
#undef CALL
}

/* Goes on until a step fails, and returns its status. */
static int play(const rig *r, script *s) {
    for (; s->next < N_STEPS; s->next++) {
        wire_reply reply = send_step(r->socket_path, s);
        if (s->next == OPEN || s->next == FORK)
            *(s->next == OPEN ? &s->parent : &s->child) = tiny_id_of(&reply);
        else if (reply.status == PD_GRPC_OK)
            for (size_t i = 0; i < reply.body.size; i++) pd_buf_printf(&s->gist, "%02x", (uint8_t)reply.body.data[i]);
        pd_buf_free(&reply.body);
        if (reply.status != PD_GRPC_OK) return reply.status;
    }
    return PD_GRPC_OK;
}

static pd_buf play_unharmed(void) {
    rig *r = start(0);
    script s = {0};
    CHECK(local_server_await_ready(&r->local));
    CHECK_EQ(play(r, &s), PD_GRPC_OK);
    CHECK_EQ(stop(r), PD_OK);
    return s.gist;
}

/* A call that was refused has changed nothing, so it can be made again. One whose connection broke may have. */
static void play_with_retries(const rig *r, const pd_buf *want) {
    script s = {0};
    int status;
    for (int tries = 0; (status = play(r, &s)) == PD_GRPC_RESOURCE_EXHAUSTED || status == PD_GRPC_INTERNAL; tries++)
        CHECK(fault_fired() && tries < 1000);
    if (status == PD_GRPC_OK)
        CHECK_STR(s.gist.data, want->data);
    else
        CHECK(status == WIRE_BROKEN && fault_fired());
    pd_buf_free(&s.gist);
}

static void sweep_sessions(fault_kind kind, uint32_t stride) {
    pd_buf want = play_unharmed();
    for (fault_sweep sweep = {kind, "sessions", .stride = stride}; fault_next(&sweep);) {
        rig *r = start(0);
        bool is_ready = local_server_await_ready(&r->local);
        if (is_ready) play_with_retries(r, &want);
        CHECK_EQ(stop(r) == PD_OK, is_ready);
    }
    pd_buf_free(&want);
}

TEST(any_one_allocation_may_fail) { sweep_sessions(FAULT_MEMORY, 5); }
TEST(memory_may_run_out_at_any_point) { sweep_sessions(FAULT_FAMINE, 23); }

TEST(a_device_failure_in_any_round_reaches_the_client_and_ends_the_server) {
    static const step steps_with_rounds[] = {FILL, WRITE_FORK, WRITE_PARENT};
    for (size_t i = 0; i < PD_COUNT(steps_with_rounds); i++) {
        rig *r = start(i + 1);
        script s = {0};
        CHECK(local_server_await_ready(&r->local));
        CHECK_EQ(play(r, &s), PD_GRPC_INTERNAL);
        CHECK_EQ(s.next, steps_with_rounds[i]);
        CHECK_EQ(stop(r), PD_DEVICE);
        pd_buf_free(&s.gist);
    }
}

static void await_liveness(const rig *r, int wanted) {
    for (int ms = 0; ms < 60000; ms += 5, usleep(5000)) {
        wire_reply reply = wire_http(r->socket_path, "/livez", (pd_str){0});
        pd_buf_free(&reply.body);
        if (reply.status == wanted) return;
    }
    FAIL("/livez never gave %d", wanted);
}

/* Returns the rig if every step succeeded. */
static void *play_aside(void *context) {
    script s = {0};
    int status = play(context, &s);
    pd_buf_free(&s.gist);
    return status == PD_GRPC_OK ? context : NULL;
}

TEST(the_watchdog_sees_a_round_that_hangs) {
    rig *r = start_with(0, 0.2);
    pthread_t client;
    void *outcome = NULL;
    CHECK(local_server_await_ready(&r->local));
    r->hangs = true;
    CHECK(pthread_create(&client, NULL, play_aside, r) == 0);
    await_liveness(r, 503);
    r->hangs = false;
    CHECK(pthread_join(client, &outcome) == 0 && outcome == r);
    await_liveness(r, 200);
    CHECK_EQ(stop(r), PD_OK);
}
