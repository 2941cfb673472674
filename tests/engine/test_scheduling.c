/* Budgets, order and preemption. Every client also checks its tokens. */
#include "base/math.h"
#include "engine/queue.h"
#include "tests/engine/sim.h"
#include "tests/support/check.h"

static client *new_clients(uint32_t count, uint32_t n_prompt, uint32_t max_tokens) {
    client *clients = check_alloc(count, sizeof *clients);
    for (uint32_t i = 0; i < count; i++) client_init(&clients[i], i, n_prompt, max_tokens);
    return clients;
}

static uint32_t tokens_of_next_step(sim *s) {
    CHECK(sim_launch(s) && sim_collect(s));
    sim_read_events(s);
    return fake_stepper_counts(s->stepper).n_tokens;
}

static void turn_until(sim *s, const bool *flag) {
    while (!*flag) CHECK(sim_turn(s));
}

TEST(prompts_get_the_large_budget_only_while_nobody_decodes) {
    sim_config config = sim_default_config(200);
    config.device.limits.max_tokens = 64;
    config.engine.decode_step_tokens = 16;
    sim *s = sim_new(&config);
    client *c = new_clients(2, 100, 20);
    sim_submit(s, &c[0]);
    CHECK_EQ(tokens_of_next_step(s), 64);
    CHECK_EQ(tokens_of_next_step(s), 36);
    c[1].request.n_prompt = 47;
    sim_submit(s, &c[1]);
    CHECK_EQ(tokens_of_next_step(s), 16);
    CHECK_EQ(tokens_of_next_step(s), 16);
    CHECK_EQ(tokens_of_next_step(s), 16);
    CHECK_EQ(tokens_of_next_step(s), 3);
    CHECK_EQ(tokens_of_next_step(s), 2);
    sim_run(s);
    sim_free(s);
}

TEST(steps_overlap_and_compute_nothing_beyond_max_tokens) {
    sim_config config = sim_default_config(200);
    sim *s = sim_new(&config);
    client *c = new_clients(1, 10, 7);
    sim_submit(s, c);
    sim_run(s);
    CHECK(c->over);
    CHECK_EQ(sim_stats(s).computed_tokens, 10 + 7 - 1);
    CHECK_EQ(sim_stats(s).generation_tokens, 7);
    CHECK_EQ(fake_stepper_counts(s->stepper).n_overlapped_steps, 6);
    sim_free(s);
}

TEST(lower_priority_values_run_first) {
    static const int32_t priorities[] = {5, 0, -3, 0, 5};
    static const uint32_t order[] = {2, 1, 3, 0, 4};
    sim_config config = sim_default_config(200);
    config.device.limits.max_seqs = 1;
    sim *s = sim_new(&config);
    client *c = new_clients(5, 10, 5);
    for (uint32_t i = 0; i < 5; i++) {
        c[i].request.priority = priorities[i];
        sim_submit(s, &c[i]);
    }
    for (uint32_t i = 0; i < 5; i++) {
        turn_until(s, &c[order[i]].started);
        for (uint32_t later = i + 1; later < 5; later++) CHECK(!c[order[later]].started);
    }
    sim_run(s);
    sim_free(s);
}

TEST(a_large_request_of_low_priority_does_not_starve) {
    enum { N_URGENT = 3 * PD_MAX_BYPASSES };
    sim_config config = sim_default_config(30);
    sim *s = sim_new(&config);
    client *c = new_clients(N_URGENT + 1, 8, 8), *large = &c[N_URGENT];
    client_init(large, N_URGENT, 60, 60);
    large->request.priority = 9;
    sim_submit(s, large);
    for (uint32_t i = 0; i < N_URGENT; i++) sim_submit(s, &c[i]);
    turn_until(s, &large->started);
    CHECK(c[PD_MAX_BYPASSES - 1].started && !c[N_URGENT / 2].started);
    turn_until(s, &large->over);
    CHECK(!c[N_URGENT - 1].started);
    sim_run(s);
    sim_free(s);
}

TEST(tenants_share_tokens_evenly_whatever_their_requests_and_priorities) {
    enum { N_EACH = 120 };
    sim_config config = sim_default_config(400);
    config.device.limits.max_tokens = 32;
    config.engine.n_tenants = 2;
    sim *s = sim_new(&config);
    client *large = new_clients(N_EACH, 100, 1), *small = new_clients(N_EACH, 20, 1);
    for (uint32_t i = 0; i < N_EACH; i++) {
        large[i].request.priority = -100;
        sim_submit(s, &large[i]);
    }
    for (uint32_t i = 0; i < N_EACH; i++) {
        small[i].request.tenant = 1;
        small[i].request.cache_scope = pd_str_of("small");
        sim_submit(s, &small[i]);
    }
    turn_until(s, &small[99].over);
    CHECK(large[17].over && !large[23].over);
    sim_run(s);
    sim_free(s);
}

/* Three requests of three pages each fill the pool, and each needs a fourth. Returns the one that ends last. */
static uint32_t last_of_three(int32_t priority_of_second, bool first_is_paused) {
    sim_config config = sim_default_config(9);
    sim *s = sim_new(&config);
    client *c = new_clients(3, 9, 7);
    c[1].request.priority = priority_of_second;
    for (uint32_t i = 0; i < 3; i++) sim_submit(s, &c[i]);
    sim_turn(s);
    sim_set_paused(s, &c[0], first_is_paused);
    while (!sim_stats(s).preemptions) CHECK(sim_turn(s));
    sim_set_paused(s, &c[0], false);
    while (c[0].over + c[1].over + c[2].over < 2) CHECK(sim_turn(s));
    uint32_t last = !c[0].over ? 0 : !c[1].over ? 1 : 2;
    sim_run(s);
    CHECK_EQ(sim_stats(s).preemptions, 1);
    sim_free(s);
    return last;
}

TEST(preemption_takes_the_stalled_then_the_lowest_priority_then_the_newest) {
    CHECK_EQ(last_of_three(1, true), 0);
    CHECK_EQ(last_of_three(1, false), 1);
    CHECK_EQ(last_of_three(0, false), 2);
}

TEST(pages_on_their_way_back_spare_a_preemption) {
    sim_config config = sim_default_config(4);
    sim *s = sim_new(&config);
    client *c = new_clients(2, 8, 1);
    c[1].request.max_tokens = 8;
    for (uint32_t i = 0; i < 2; i++) sim_submit(s, &c[i]);
    sim_run(s);
    CHECK(c[0].over && c[1].over);
    CHECK_EQ(sim_stats(s).preemptions, 0);
    sim_free(s);
}

TEST(a_stalled_reader_stops_and_gives_up_its_slot) {
    sim_config config = sim_default_config(100);
    config.device.limits.max_seqs = 1;
    sim *s = sim_new(&config);
    client *c = new_clients(2, 10, 50);
    sim_submit(s, &c[0]);
    sim_turn(s);
    sim_set_paused(s, &c[0], true);
    sim_run(s);
    CHECK_EQ(c[0].choices[0].n_received, 2);
    sim_submit(s, &c[1]);
    sim_run(s);
    CHECK(c[1].over && !c[0].over);
    sim_set_paused(s, &c[0], false);
    sim_run(s);
    CHECK(c[0].over);
    sim_free(s);
}

TEST(a_tenant_that_holds_every_slot_yields_one) {
    sim_config config = sim_default_config(400);
    config.engine.n_tenants = 2;
    sim *s = sim_new(&config);
    client *c = new_clients(12, 4, 150);
    for (uint32_t i = 0; i < 11; i++) sim_submit(s, &c[i]);
    sim_turn(s);
    c[11].request.tenant = 1;
    sim_submit(s, &c[11]);
    for (uint32_t i = 0; i < 3; i++) sim_turn(s);
    CHECK(c[11].choices[0].n_received > 0);
    sim_run(s);
    CHECK_EQ(sim_stats(s).preemptions, 1);
    sim_free(s);
}

TEST(prompt_logprobs_come_in_slices_and_take_no_hit) {
    sim_config config = sim_default_config(100);
    sim *s = sim_new(&config);
    client *c = new_clients(2, 41, 1);
    sim_submit(s, &c[0]);
    sim_run(s);
    client_init(&c[1], 0, 41, 0);
    c[1].request.prompt_logprobs = true;
    sim_submit(s, &c[1]);
    CHECK_EQ(tokens_of_next_step(s), 16);
    CHECK_EQ(tokens_of_next_step(s), 16);
    CHECK_EQ(tokens_of_next_step(s), 8);
    CHECK(c[1].over);
    CHECK_EQ(c[1].n_scores, 40);
    sim_free(s);
}
