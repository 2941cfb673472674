/* Everything at once on a tiny pool. A seed picks the geometry, the requests and the order of all that can race.
 * PD_SIM_SEEDS=FIRST:COUNT runs other seeds. */
#include "base/math.h"
#include "tests/engine/seer.h"
#include "tests/engine/sim.h"
#include "tests/support/check.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { N_CLIENTS = 48, DEFAULT_SEEDS = 1500 };

typedef struct {
    uint64_t hits, preemptions, copies, overlapped_steps, from_host, from_store, damaged, faults;
    uint64_t accepted, rejected, finished_constraints;
} coverage;

static char seed_note[64];

/* A broken invariant aborts, past the harness. */
static void name_seed(int signal_number) {
    (void)signal_number;
    (void)!write(STDERR_FILENO, seed_note, strlen(seed_note));
}

static uint32_t between(pd_rng *rng, uint32_t least, uint32_t most) {
    return least + pd_rng_below(rng, most - least + 1);
}

static sim_config random_config(pd_rng *rng) {
    sim_config config = sim_default_config(0);
    pd_kv_layout *layout = &config.device.layout;
    layout->page_tokens = 1U << between(rng, 0, 3);
    layout->n_groups = between(rng, 1, 3);
    layout->n_pages = 1 + layout->n_groups * between(rng, 3, 24) + between(rng, 0, 2);
    for (uint32_t g = 0; g < layout->n_groups; g++) layout->windows[g] = between(rng, 0, 2) ? 0 : between(rng, 1, 20);
    pd_step_limits *limits = &config.device.limits;
    limits->max_seqs = between(rng, 1, 8);
    limits->max_tokens = between(rng, 1, 48);
    limits->max_logit_rows = limits->max_seqs + between(rng, 0, 6);
    limits->max_seq_tokens = between(rng, 16, 96);
    config.device.seed = pd_rng_next(rng);
    config.engine.decode_step_tokens = between(rng, 1, 32);
    config.engine.n_tenants = between(rng, 1, 3);
    config.engine.prefix_caching = between(rng, 0, 7);
    if (config.engine.prefix_caching && between(rng, 0, 1)) config.host_pages = between(rng, 1, 150);
    if (config.engine.prefix_caching && between(rng, 0, 1)) config.store_pages = between(rng, 1, 300);
    config.staging_pages = between(rng, 2, 8);
    config.device.draft_costs.doubling_rows = between(rng, 1, 200);
    if (between(rng, 0, 1))
        config.engine.speculation =
            (pd_speculation_config){.n_tokens = between(rng, 1, PD_MAX_DRAFT_TOKENS), .max_seqs = between(rng, 1, 12)};
    return config;
}

static void disturb(sim *s, pd_rng *rng, client *clients, uint32_t n_clients) {
    client *c = &clients[n_clients - 1 - pd_rng_below(rng, PD_MIN(n_clients, 12))];
    uint32_t action = pd_rng_below(rng, 8);
    if (action == 0)
        sim_cancel(s, c);
    else if (action == 1)
        sim_cancel_choice(s, c, pd_rng_below(rng, c->request.n_choices));
    else
        sim_set_paused(s, c, !c->paused);
}

static void run_clients(sim *s, pd_rng *rng, client *clients, uint32_t max_tokens) {
    uint32_t n_clients = 0, pace = between(rng, 1, 12), rudeness = between(rng, 0, 8);
    while (n_clients < N_CLIENTS) {
        uint32_t action = pd_rng_below(rng, 200);
        if (action < pace) {
            client_init_random(&clients[n_clients], rng, clients, n_clients, max_tokens, s->ledger.n_tenants);
            sim_submit(s, &clients[n_clients++]);
        } else if (action < pace + rudeness && n_clients) {
            disturb(s, rng, clients, n_clients);
        } else if (action < 110) {
            sim_launch(s);
        } else if (action < 170) {
            sim_collect(s);
        } else {
            sim_read_events(s);
        }
    }
    sim_run(s);
    for (client *c = clients; c < clients + N_CLIENTS; c++) {
        CHECK(c->over || c->paused); /* a stalled reader holds up nobody else */
        CHECK(c->n_cached_tokens <= client_sharable_tokens(c, clients, N_CLIENTS));
    }
    for (client *c = clients; c < clients + N_CLIENTS; c++) sim_set_paused(s, c, false);
    sim_run(s);
    for (client *c = clients; c < clients + N_CLIENTS; c++) CHECK(c->over);
}

static void check_at_rest(const sim *s) {
    pd_engine_stats stats = sim_stats(s);
    CHECK_EQ(stats.n_held_pages + stats.n_running + stats.n_waiting, 0);
    CHECK_EQ(pd_kv_pool_available(s->core.cache.pool), s->stepper->layout.n_pages - 1);
    CHECK_EQ(s->ledger.queued.n_requests + s->ledger.queued.n_tokens + s->ledger.n_started_choices, 0);
}

static void simulate(uint64_t seed, client *clients, coverage *seen) {
    pd_rng rng = {.seed = seed};
    sim_config config = random_config(&rng);
    seer drafter = seer_of(clients, N_CLIENTS, between(&rng, 0, 40), pd_rng_next(&rng));
    config.engine.speculation.drafter = &drafter.base;
    memset(clients, 0, N_CLIENTS * sizeof *clients);
    sim *s = sim_new(&config);
    uint32_t max_tokens = pd_engine_fitting_tokens(&s->stepper->layout, &s->stepper->limits);
    run_clients(s, &rng, clients, max_tokens);
    check_at_rest(s);
    for (client *c = clients; c < clients + N_CLIENTS; c++) {
        seen->faults += c->must_fail;
        seen->finished_constraints += c->choices[0].reason == PD_FINISH_CONSTRAINT;
    }

    uint32_t n_prompt = between(&rng, 1, max_tokens);
    uint64_t n_preemptions = sim_stats(s).preemptions;
    client_init(clients, 0, n_prompt, max_tokens - n_prompt);
    sim_submit(s, clients);
    sim_run(s);
    CHECK(clients->over);
    check_at_rest(s);

    pd_engine_stats stats = sim_stats(s);
    CHECK_EQ(stats.preemptions, n_preemptions);
    seen->hits += stats.prefix_hits;
    seen->preemptions += stats.preemptions;
    seen->accepted += stats.accepted_tokens;
    seen->rejected += stats.draft_tokens - stats.accepted_tokens;
    seen->from_host += stats.host.restored_pages;
    seen->from_store += stats.disk.restored_pages;
    seen->damaged += stats.disk.failed_pages;
    seen->copies += fake_stepper_counts(s->stepper).n_copies;
    seen->overlapped_steps += fake_stepper_counts(s->stepper).n_overlapped_steps;
    sim_free(s);
}

TEST(every_answer_is_right_and_every_page_comes_back) {
    char *range = getenv("PD_SIM_SEEDS");
    uint64_t first = range ? strtoull(range, &range, 10) : 0;
    uint64_t count = !range ? DEFAULT_SEEDS : *range == ':' ? strtoull(range + 1, NULL, 10) : 1;
    client *clients = check_alloc(N_CLIENTS, sizeof *clients);
    coverage seen = {0};
    signal(SIGABRT, name_seed);
    for (uint64_t seed = first; seed < first + count; seed++) {
        snprintf(seed_note, sizeof seed_note, "with seed %llu\n", (unsigned long long)seed);
        check_context("seed %llu", (unsigned long long)seed);
        simulate(seed, clients, &seen);
    }
    if (count < 100) return;
    /* The run means little unless it went down each path, and often. */
    check_context("coverage");
    CHECK(seen.hits > count && seen.preemptions > count && seen.copies > count && seen.overlapped_steps > count);
    CHECK(seen.from_host > count && seen.from_store > count && seen.damaged > count && seen.faults > count);
    CHECK(seen.accepted > 10 * count && seen.rejected > 10 * count && seen.finished_constraints > count);
}
