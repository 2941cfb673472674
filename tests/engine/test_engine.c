/* The engine with its thread, and a real disk, as the server uses it. */
#include "base/clock.h"
#include "base/log.h"
#include "base/math.h"
#include "tests/engine/sim.h"
#include "tests/faults/inject.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <semaphore.h>
#include <stdlib.h>

typedef struct {
    pd_stepper *stepper;
    pd_engine *engine;
    sem_t woken;
} rig;

static void wake(void *context) { sem_post(context); }

static rig *start(const sim_config *config) {
    rig *r = check_alloc(1, sizeof *r);
    r->stepper = fake_stepper_new(&config->device);
    sem_init(&r->woken, 0, 0);
    CHECK_OK(pd_engine_new(r->stepper, &config->engine, &r->engine, &check_error));
    pd_engine_set_wake(r->engine, wake, &r->woken);
    return r;
}

static void stop(rig *r) {
    pd_engine_free(r->engine);
    fake_stepper_free(r->stepper);
    sem_destroy(&r->woken);
}

static pd_status submit(rig *r, client *c) {
    client_predict(c, &r->stepper->layout);
    pd_status status = pd_engine_submit(r->engine, &c->request, &c->id, &check_error);
    c->over = status != PD_OK;
    return status;
}

/* Events are read only after a wake-up, so a lost one is a failure. */
static void await_wake(rig *r) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += 60;
    CHECK(sem_timedwait(&r->woken, &until) == 0);
}

static void await_end(rig *r, const client *c) {
    while (!c->over) {
        await_wake(r);
        for (pd_engine_event event; pd_engine_next_event(r->engine, &event);) client_receive(&event);
    }
}

static void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL); }

static pd_engine_stats await_rest(rig *r) {
    for (uint64_t start_ns = pd_now_ns(); pd_seconds_since(start_ns) < 60; nap()) {
        pd_engine_stats stats = pd_engine_get_stats(r->engine);
        if (!stats.has_work && !stats.n_held_pages) return stats;
    }
    FAIL("the engine does not come to rest");
}

/* Cancels and pauses between two events, as a server does. */
static void read_rudely(rig *r, pd_rng *rng) {
    await_wake(r);
    for (pd_engine_event event; pd_engine_next_event(r->engine, &event);) {
        client_receive(&event);
        client *c = event.user;
        uint32_t action = pd_rng_below(rng, 100);
        if (action == 0) {
            pd_engine_cancel(r->engine, c->id);
            c->over = true;
        } else if (action == 1) {
            pd_engine_cancel_choice(r->engine, c->id, event.choice);
            client_note_cancelled_choice(c, event.choice);
        } else if (action < 10) {
            pd_engine_set_paused(r->engine, c->id, true);
            pd_engine_get_stats(r->engine);
            pd_engine_set_paused(r->engine, c->id, false);
        }
    }
}

TEST(serves_many_rude_clients_through_every_tier) {
    enum { N_CLIENTS = 600, N_OPEN = 24 };
    sim_config config = sim_default_config(80);
    config.device.layout.n_groups = 2;
    config.device.layout.windows[1] = 11;
    config.engine.n_tenants = 3;
    config.engine.host_tier_bytes = (size_t)300 * 4 * sizeof(toy_cell);
    config.engine.disk_dir = check_scratch_dir();
    config.engine.disk_tier_bytes = 200000;
    rig *r = start(&config);
    client *clients = check_alloc(N_CLIENTS, sizeof *clients);
    pd_rng rng = {.seed = 1};
    for (uint32_t i = 0; i < N_CLIENTS + N_OPEN; i++) {
        while (i >= N_OPEN && !clients[i - N_OPEN].over) read_rudely(r, &rng);
        if (i >= N_CLIENTS) continue;
        client_init_random(&clients[i], &rng, clients, i, 100, 3);
        CHECK_OK(submit(r, &clients[i]));
    }
    pd_engine_stats stats = await_rest(r);
    CHECK_EQ(stats.n_free_pages + stats.n_cached_pages, 80);
    CHECK(stats.prefix_hits && stats.host.saved_pages && stats.disk.saved_pages && stats.device.plans.hits);
    CHECK(stats.disk.used_bytes <= stats.disk.capacity_bytes);
    stop(r);
}

static uint32_t cached_after_start(const sim_config *config) {
    rig *r = start(config);
    client c;
    client_init(&c, 0, 150, 5);
    CHECK_OK(submit(r, &c));
    await_end(r, &c);
    stop(r);
    return c.n_cached_tokens;
}

TEST(stopping_flushes_the_disk_tier_for_the_same_model_only) {
    for (uint32_t host_pages = 0; host_pages <= 100; host_pages += 100) {
        sim_config config = sim_default_config(40);
        config.engine.disk_dir = check_scratch_dir();
        config.engine.host_tier_bytes = (size_t)host_pages * 4 * sizeof(toy_cell);
        CHECK_EQ(cached_after_start(&config), 0);
        CHECK_EQ(cached_after_start(&config), 148);
        config.device.layout.fingerprint[31] = 1;
        CHECK_EQ(cached_after_start(&config), 0);
    }
}

TEST(pages_keep_moving_while_a_step_runs) {
    sim_config config = sim_default_config(100);
    config.device.limits.max_tokens = 64;
    config.device.saves_per_step = 16;
    config.engine.host_tier_bytes = (size_t)2 * 4 * sizeof(toy_cell); /* one save at a time */
    rig *r = start(&config);
    client c;
    client_init(&c, 0, 150, 1);
    CHECK_OK(submit(r, &c));
    await_end(r, &c);
    CHECK_EQ(c.choices[0].n_received, 1);
    stop(r);
}

TEST(a_device_failure_at_any_call_ends_every_request_once) {
    pd_log_set_level(PD_LOG_ERROR + 1);
    for (uint64_t call = 1; call <= 60; call++) {
        check_context("call %d", (int)call);
        sim_config config = sim_default_config(40);
        config.device.limits.max_seqs = 2;
        config.device.failing_call = call;
        config.engine.host_tier_bytes = 1000;
        rig *r = start(&config);
        client *c = check_alloc(5, sizeof *c);
        for (uint32_t i = 0; i < 5; i++) client_init(&c[i], i, 20, 30);
        for (uint32_t i = 0; i < 4; i++) submit(r, &c[i]);
        while (!pd_engine_failure(r->engine)) nap();
        for (uint32_t i = 0; i < 4; i++) await_end(r, &c[i]);
        CHECK_EQ(submit(r, &c[4]), PD_UNAVAILABLE);
        CHECK_CONTAINS(check_error.message, "the device fell over");
        stop(r);
    }
    pd_log_set_level(PD_LOG_INFO);
}

static uint64_t n_restored_pages; /* in all lives: what a single one finds on the disk depends on timing */

/* Two lives of an engine on one folder: the first fills both tiers, and the second restores from the disk. Whatever
 * fails, each request ends once, with the right answer or an error. Returns the last life's calls of the step table. */
static uint64_t live_twice(uint64_t failing_call) {
    enum { N_CLIENTS = 5 };
    sim_config config = sim_default_config(12);
    config.engine.host_tier_bytes = (size_t)4 * 4 * sizeof(toy_cell);
    config.engine.disk_dir = check_scratch_dir();
    config.engine.disk_tier_bytes = 1500;
    client *c = check_alloc(N_CLIENTS, sizeof *c);
    uint64_t n_calls = 0;
    for (int life = 0; life < 2; life++) {
        config.device.failing_call = life ? failing_call : 0;
        rig r = {.stepper = fake_stepper_new(&config.device)};
        sem_init(&r.woken, 0, 0);
        fault_expose(true);
        if (pd_engine_new(r.stepper, &config.engine, &r.engine, &check_error) == PD_OK) {
            pd_engine_set_wake(r.engine, wake, &r.woken);
            for (uint32_t i = 0; i < N_CLIENTS; i++) {
                client_init(&c[i], i % 3, 17, 4);
                c[i].request.n_choices = 1 + i % 2;
                c[i].may_lack_memory = true;
                CHECK(submit(&r, &c[i]) == PD_OK || fault_fired() || pd_engine_failure(r.engine));
                if (i < 3) await_end(&r, &c[i]);
            }
            for (uint32_t i = 0; i < N_CLIENTS; i++) await_end(&r, &c[i]);
            CHECK(failing_call || !pd_engine_failure(r.engine));
            if (!failing_call) n_restored_pages += await_rest(&r).disk.restored_pages;
        } else {
            CHECK(fault_fired() && (check_error.status == PD_NO_MEMORY || check_error.status == PD_IO));
        }
        pd_engine_free(r.engine);
        fault_expose(false);
        n_calls = fake_stepper_counts(r.stepper).n_calls;
        r.engine = NULL;
        stop(&r);
    }
    return n_calls;
}

TEST(any_call_may_fail_while_pages_move_between_tiers) {
    pd_log_set_level(PD_LOG_ERROR + 1);
    for (fault_sweep sweep = {FAULT_MEMORY, "memory", .stride = 5}; fault_next(&sweep);) live_twice(0);
    for (fault_sweep sweep = {FAULT_FAMINE, "famine", .stride = 7}; fault_next(&sweep);) live_twice(0);
    for (fault_sweep sweep = {FAULT_DISK, "disk", .stride = 11}; fault_next(&sweep);) live_twice(0);
    for (uint64_t call = 1; live_twice(call) >= call; call += getenv("PAGED_TEST_FULL") ? 1 : 11)
        check_context("the device, after call %d", (int)call);
    CHECK(n_restored_pages > 0);
    pd_log_set_level(PD_LOG_INFO);
}

TEST(waits_for_an_owner_that_falls_behind_and_stops_with_requests_open) {
    enum { N_CLIENTS = 40 };
    sim_config config = sim_default_config(400);
    rig *r = start(&config);
    client *c = check_alloc(N_CLIENTS, sizeof *c);
    for (uint32_t i = 0; i < N_CLIENTS; i++) {
        client_init(&c[i], i, 10, 150);
        CHECK_OK(submit(r, &c[i]));
    }
    while (pd_engine_get_stats(r->engine).generation_tokens < 900) nap();
    for (int i = 0; i < 20; i++) nap();
    pd_engine_stats stalled = pd_engine_get_stats(r->engine);
    CHECK(stalled.has_work && stalled.generation_tokens <= 1024);
    await_end(r, &c[N_CLIENTS / 2]);
    CHECK(pd_engine_get_stats(r->engine).progress_ns > stalled.progress_ns);
    stop(r);
}

/* Nothing has started as far as the owner knows until it reads events, so these counts do not race. */
static uint32_t count_accepted(rig *r, uint32_t tenant, pd_request_id *last) {
    client c;
    client_init(&c, 0, 10, 1);
    c.request.tenant = tenant;
    uint32_t count = 0;
    while (pd_engine_submit(r->engine, &c.request, last, &check_error) == PD_OK) CHECK(++count < 100);
    CHECK_EQ(check_error.status, PD_BUSY);
    return count;
}

TEST(a_full_queue_refuses_but_not_a_tenant_below_its_share) {
    sim_config config = sim_default_config(40);
    config.engine.n_tenants = 2;
    config.engine.max_queued_requests = 6;
    rig *r = start(&config);
    pd_request_id last;
    CHECK_EQ(count_accepted(r, 0, &last), 8 + 6);
    pd_engine_cancel(r->engine, last);
    pd_request_id stale = last;
    CHECK_EQ(count_accepted(r, 0, &last), 1);
    pd_engine_cancel(r->engine, stale);
    CHECK_EQ(count_accepted(r, 0, &last), 0);
    CHECK_EQ(count_accepted(r, 1, &last), 3);
    stop(r);

    config.engine.max_queued_tokens = 35;
    r = start(&config);
    CHECK_EQ(count_accepted(r, 0, &last), 4);
    CHECK_EQ(count_accepted(r, 1, &last), 2);
    stop(r);
}

static void check_refused(rig *r, client *c, const char *cause) {
    CHECK_EQ(pd_engine_submit(r->engine, &c->request, &c->id, &check_error), PD_INVALID);
    CHECK_CONTAINS(check_error.message, cause);
    client_init(c, 0, 10, 5);
}

TEST(refuses_what_is_malformed_or_can_never_fit) {
    sim_config config = sim_default_config(10);
    rig *r = start(&config);
    client c;
    client_init(&c, 0, 0, 5);
    check_refused(r, &c, "empty");
    c.request.max_tokens = 31;
    check_refused(r, &c, "the KV pool's 40 tokens");
    c.request.max_tokens = UINT32_MAX;
    check_refused(r, &c, "40 tokens");
    c.request.min_tokens = 6;
    check_refused(r, &c, "min_tokens");
    c.request.n_choices = PD_MAX_CHOICES + 1;
    check_refused(r, &c, "n must");
    c.request.sampling.n_top = PD_MAX_TOP_LOGPROBS + 1;
    check_refused(r, &c, "logprobs");
    c.choices[0].tokens[9] = -1;
    check_refused(r, &c, "prompt token id -1");
    c.stop = TOY_VOCAB;
    c.request.n_stop_tokens = 1;
    check_refused(r, &c, "stop token id 24");
    c.bias.token = TOY_VOCAB;
    c.request.sampling.n_biases = 1;
    check_refused(r, &c, "biased token id 24");
    c.request.sampling.biases = (pd_logit_bias[]){{3, 1}, {4, 1}, {3, 2}};
    c.request.sampling.n_biases = 3;
    check_refused(r, &c, "two logit biases");

    c.request.max_tokens = 30;
    CHECK_OK(submit(r, &c));
    await_end(r, &c);
    stop(r);
}
