/* What is computed once, and what is not shared. Every client also checks its tokens. */
#include "tests/engine/sim.h"
#include "tests/support/check.h"

static uint32_t run_alone(sim *s, client *c) {
    sim_submit(s, c);
    sim_run(s);
    CHECK(c->over);
    return c->n_cached_tokens;
}

static uint32_t cached_of(sim *s, uint32_t text, uint32_t n_prompt) {
    client c;
    client_init(&c, text, n_prompt, 1);
    return run_alone(s, &c);
}

static uint32_t cached_in_scope(sim *s, const char *scope, const char *salt) {
    client c;
    client_init(&c, 0, 30, 1);
    c.request.cache_scope = pd_str_of(scope);
    c.request.cache_salt = pd_str_of(salt);
    return run_alone(s, &c);
}

TEST(whole_pages_hit_and_one_token_is_always_computed) {
    sim_config config = sim_default_config(100);
    sim *s = sim_new(&config);
    CHECK_EQ(cached_of(s, 0, 32), 0);
    CHECK_EQ(cached_of(s, 0, 32), 28);
    CHECK_EQ(cached_of(s, 0, 33), 32);
    CHECK_EQ(cached_of(s, 0, 10), 8);
    CHECK_EQ(sim_stats(s).prefix_hits, 68);
    CHECK_EQ(sim_stats(s).prefix_queries, 107);
    sim_free(s);
}

TEST(nothing_hits_with_caching_off) {
    sim_config config = sim_default_config(100);
    config.engine.prefix_caching = false;
    sim *s = sim_new(&config);
    CHECK_EQ(cached_of(s, 0, 32) + cached_of(s, 0, 32), 0);
    CHECK_EQ(sim_stats(s).n_free_pages, 100);
    sim_free(s);
}

TEST(generated_tokens_hit_in_the_next_turn) {
    sim_config config = sim_default_config(100);
    sim *s = sim_new(&config);
    client first, next;
    client_init(&first, 0, 10, 23);
    run_alone(s, &first);
    client_init(&next, 1, 40, 5);
    memcpy(next.choices[0].tokens, first.choices[0].tokens, 33 * sizeof(int32_t));
    CHECK_EQ(run_alone(s, &next), 32);
    sim_free(s);
}

TEST(eviction_takes_the_least_recently_used_tail_first) {
    sim_config config = sim_default_config(10);
    sim *s = sim_new(&config);
    cached_of(s, 0, 17);
    cached_of(s, 1, 17);
    cached_of(s, 0, 17);
    cached_of(s, 2, 13);
    CHECK_EQ(cached_of(s, 0, 17), 16);
    CHECK_EQ(cached_of(s, 1, 17), 8);
    sim_free(s);
}

TEST(scope_and_salt_both_have_to_match_in_every_tier) {
    sim_config config = sim_default_config(8);
    config.host_pages = 14;
    config.store_pages = 100;
    sim *s = sim_new(&config);
    CHECK_EQ(cached_in_scope(s, "ab", ""), 0);
    CHECK_EQ(cached_in_scope(s, "ab", ""), 28);
    CHECK_EQ(cached_in_scope(s, "a", "b"), 0);
    CHECK_EQ(cached_in_scope(s, "", "ab"), 0);
    CHECK_EQ(cached_in_scope(s, "ab", "b"), 0);
    CHECK_EQ(cached_in_scope(s, "", "ab"), 28);
    sim_free(s);
}

static void check_computed_once(uint32_t window) {
    sim_config config = sim_default_config(300);
    config.device.limits.max_tokens = 24;
    config.device.layout.n_groups = 2;
    config.device.layout.windows[1] = window;
    sim *s = sim_new(&config);
    client *c = check_alloc(6, sizeof *c);
    for (uint32_t i = 0; i < 6; i++) {
        client_init(&c[i], 0, 103, 1);
        c[i].choices[0].tokens[100] = (int32_t)i;
        sim_submit(s, &c[i]);
    }
    sim_run(s);
    CHECK_EQ(sim_stats(s).computed_tokens, 100 + 6 * 3);
    sim_free(s);
}

TEST(requests_that_arrive_together_compute_their_prefix_once) {
    check_computed_once(0);
    check_computed_once(9);
}

TEST(samples_share_their_prompt_even_with_caching_off) {
    sim_config config = sim_default_config(25 + 4 * 3);
    config.engine.prefix_caching = false;
    sim *s = sim_new(&config);
    client c;
    client_init(&c, 0, 102, 10);
    c.request.n_choices = 4;
    c.request.sampling.temperature = 1;
    run_alone(s, &c);
    CHECK(memcmp(c.choices[0].tokens, c.choices[1].tokens, sizeof c.choices[0].tokens) != 0);
    CHECK_EQ(sim_stats(s).computed_tokens, 101 + 4 * 10);
    CHECK_EQ(sim_stats(s).preemptions, 0);
    CHECK_EQ(fake_stepper_counts(s->stepper).n_copies, 3);
    sim_free(s);
}

TEST(a_window_lets_a_sequence_outgrow_the_pool) {
    sim_config config = sim_default_config(3);
    config.device.layout.windows[0] = 8;
    sim *s = sim_new(&config);
    client c;
    client_init(&c, 0, 90, 70);
    run_alone(s, &c);
    CHECK_EQ(sim_stats(s).computed_tokens, 159);
    sim_free(s);
}

TEST(a_hybrid_model_hits_without_the_pages_that_left_its_window) {
    sim_config config = sim_default_config(25 + 3);
    config.device.layout.n_groups = 2;
    config.device.layout.windows[0] = 8;
    sim *s = sim_new(&config);
    CHECK_EQ(pd_engine_fitting_tokens(&s->stepper->layout, &s->stepper->limits), 100);
    CHECK_EQ(cached_of(s, 0, 98), 0);
    CHECK_EQ(cached_of(s, 0, 98), 96);
    CHECK_EQ(cached_of(s, 0, 50), 0); /* the full group has this prefix, but the window's pages are gone */
    sim_free(s);
}

TEST(a_faulted_request_fails_alone_and_leaves_no_bad_page) {
    sim_config config = sim_default_config(100);
    config.device.limits.max_tokens = 8;
    sim *s = sim_new(&config);
    client *c = check_alloc(3, sizeof *c);
    for (uint32_t i = 0; i < 3; i++) {
        client_init(&c[i], 0, 40, 5);
        if (i < 2) c[i].choices[0].tokens[20] = TOY_BAD_KEYS;
        sim_submit(s, &c[i]);
    }
    sim_run(s);
    CHECK(c[0].must_fail && c[0].over && c[1].over && c[2].over);
    CHECK_EQ(c[1].n_cached_tokens, 16);
    CHECK_EQ(c[2].choices[0].n_received, 5);
    sim_free(s);
}

TEST(a_restore_holds_up_only_its_own_request) {
    sim_config config = sim_default_config(36);
    config.host_pages = 200;
    sim *s = sim_new(&config);
    cached_of(s, 0, 121);
    cached_of(s, 1, 143);
    client restored, other;
    client_init(&restored, 0, 121, 4);
    client_init(&other, 2, 3, 4);
    sim_submit(s, &restored);
    sim_submit(s, &other);
    CHECK(sim_launch(s));
    sim_read_events(s);
    CHECK(other.started && !restored.started);
    sim_run(s);
    CHECK_EQ(restored.n_cached_tokens, 120);
    CHECK_EQ(sim_stats(s).host.restored_pages, 30);
    sim_free(s);
}

TEST(hits_on_the_device_keep_a_prefix_in_the_host_tier) {
    sim_config config = sim_default_config(12);
    config.host_pages = 20;
    sim *s = sim_new(&config);
    for (uint32_t i = 1; i < 10; i++) {
        cached_of(s, 0, 17);
        cached_of(s, i, 17);
    }
    cached_of(s, 10, 47);
    CHECK_EQ(cached_of(s, 0, 17), 16);
    CHECK_EQ(sim_stats(s).host.saved_pages, 4 + 9 * 4 + 11);
    sim_free(s);
}

TEST(pages_go_down_before_the_next_in_line_can_evict_them) {
    sim_config config = sim_default_config(10);
    config.host_pages = 200;
    sim *s = sim_new(&config);
    client *c = check_alloc(5, sizeof *c);
    for (uint32_t i = 0; i < 5; i++) {
        client_init(&c[i], i, 37, 1);
        sim_submit(s, &c[i]);
    }
    sim_run(s);
    for (uint32_t i = 0; i < 5; i++) CHECK_EQ(cached_of(s, i, 37), 36);
    sim_free(s);
}

TEST(a_store_that_falls_behind_counts_the_pages_that_it_misses) {
    sim_config config = sim_default_config(10);
    config.store_pages = 1000;
    sim *s = sim_new(&config);
    client *c = check_alloc(20, sizeof *c);
    for (uint32_t i = 0; i < 20; i++) {
        client_init(&c[i], i, 37, 1);
        sim_submit(s, &c[i]);
    }
    sim_run(s);
    pd_tier_stats disk = sim_stats(s).disk;
    CHECK(disk.saved_pages && disk.skipped_pages);
    CHECK_EQ(disk.saved_pages + disk.skipped_pages, 20 * 9);
    sim_free(s);
}

TEST(a_hit_in_the_staging_area_counts_for_the_store) {
    sim_config config = sim_default_config(10);
    config.store_pages = config.staging_pages = 100;
    sim *s = sim_new(&config);
    cached_of(s, 0, 37);
    cached_of(s, 1, 37);
    CHECK_EQ(cached_of(s, 0, 37), 36);
    CHECK_EQ(sim_stats(s).disk.restored_pages, 9);
    CHECK_EQ(sim_stats(s).host.restored_pages, 0);
    sim_free(s);
}
