/* When drafts are made, what n-grams guess, and the flag's JSON. Every client also checks its tokens. */
#include "base/math.h"
#include "engine/ngram.h"
#include "tests/engine/seer.h"
#include "tests/engine/sim.h"
#include "tests/support/check.h"

#include <string.h>

enum { N_PROMPT = 10, N_OUTPUT = 140, DRAFT_TOKENS = 4, MAX_DRAFTING_SEQS = 4 };

/* ---------------------------------------------------------------- backing off */

static const pd_draft_costs usual = {0.3F, 64};

typedef struct {
    sim *sim;
    client *clients;
    seer drafter;
} scene;

static scene *start(uint32_t n_clients, uint32_t error_percent, pd_draft_costs costs) {
    scene *s = check_alloc(1, sizeof *s);
    s->clients = check_alloc(n_clients, sizeof *s->clients);
    s->drafter = seer_of(s->clients, n_clients, error_percent, 1);
    sim_config config = sim_default_config(400);
    config.device.limits.max_logit_rows = 64;
    config.device.draft_costs = costs;
    config.engine.speculation =
        (pd_speculation_config){.n_tokens = DRAFT_TOKENS, .max_seqs = MAX_DRAFTING_SEQS, .drafter = &s->drafter.base};
    s->sim = sim_new(&config);
    for (uint32_t i = 0; i < n_clients; i++) {
        client_init(&s->clients[i], i, N_PROMPT, N_OUTPUT);
        sim_submit(s->sim, &s->clients[i]);
    }
    return s;
}

static pd_engine_stats finish(scene *s) {
    sim_run(s->sim);
    CHECK(s->clients->over);
    pd_engine_stats stats = sim_stats(s->sim);
    sim_free(s->sim);
    return stats;
}

TEST(right_guesses_soon_fill_whole_drafts) {
    pd_engine_stats stats = finish(start(1, 0, usual));
    CHECK(stats.steps < N_OUTPUT / (1 + DRAFT_TOKENS) + 6);
    CHECK_EQ(stats.accepted_tokens, stats.draft_tokens);
    CHECK_EQ(stats.accepted_at[0], stats.drafts);
    CHECK_EQ(stats.steps + stats.accepted_tokens, N_OUTPUT);
    CHECK_EQ(stats.computed_tokens, N_PROMPT + N_OUTPUT - 1);
}

TEST(wrong_guesses_cost_no_row_and_no_overlap) {
    scene *s = start(1, 100, usual);
    sim_run(s->sim);
    CHECK_EQ(fake_stepper_counts(s->sim->stepper).n_overlapped_steps, N_OUTPUT - 1);
    CHECK_EQ(finish(s).drafts, 0);
}

TEST(drafts_stop_when_they_fail_and_resume_when_they_would_not) {
    scene *s = start(1, 0, usual);
    while (s->clients->choices[0].n_received < 40) CHECK(sim_turn(s->sim));
    s->drafter.error_percent = 100;
    for (int i = 0; i < 20; i++) CHECK(sim_turn(s->sim));
    uint64_t n_drafts = sim_stats(s->sim).drafts,
             n_overlapped = fake_stepper_counts(s->sim->stepper).n_overlapped_steps;
    for (int i = 0; i < 10; i++) CHECK(sim_turn(s->sim));
    CHECK_EQ(sim_stats(s->sim).drafts, n_drafts);
    CHECK_EQ(fake_stepper_counts(s->sim->stepper).n_overlapped_steps, n_overlapped + 10);
    s->drafter.error_percent = 0;
    CHECK(finish(s).drafts > n_drafts + 10);
}

TEST(a_large_batch_has_no_drafts) {
    CHECK(finish(start(MAX_DRAFTING_SEQS, 0, usual)).drafts > 0);
    CHECK_EQ(finish(start(MAX_DRAFTING_SEQS + 1, 0, usual)).drafts, 0);
}

TEST(drafts_are_rarer_where_their_overhead_is_more) {
    CHECK(finish(start(1, 70, usual)).drafts > 40);
    CHECK_EQ(finish(start(1, 70, (pd_draft_costs){2, 64})).drafts, 0);
}

TEST(drafts_are_shorter_where_rows_cost_more) {
    pd_engine_stats cheap = finish(start(2, 35, usual)), dear = finish(start(2, 35, (pd_draft_costs){0, 3}));
    CHECK(cheap.draft_tokens > 3 * cheap.drafts);
    CHECK(dear.drafts > 0 && dear.draft_tokens < 5 * dear.drafts / 2);
}

TEST(constrained_steps_overlap) {
    sim_config config = sim_default_config(400);
    sim *s = sim_new(&config);
    client *c = check_alloc(8, sizeof *c);
    for (uint32_t i = 0; i < 8; i++) {
        client_init(&c[i], i, N_PROMPT, N_OUTPUT);
        client_constrain(&c[i], i);
        sim_submit(s, &c[i]);
    }
    sim_run(s);
    CHECK(sim_stats(s).steps > 20);
    CHECK_EQ(fake_stepper_counts(s->stepper).n_overlapped_steps, sim_stats(s).steps - 1);
    sim_free(s);
}

/* ---------------------------------------------------------------- n-grams */

/* A letter is a token. */
static const char *guesses_after(const char *text, uint32_t min_match, uint32_t max_match) {
    int32_t *tokens = check_alloc(strlen(text), sizeof *tokens), guesses[DRAFT_TOKENS];
    for (size_t i = 0; text[i]; i++) tokens[i] = (unsigned char)text[i];
    pd_ngram_drafter ngram = pd_ngram_drafter_of(min_match, max_match);
    pd_draft draft = {
        .tokens = tokens, .n_tokens = (uint32_t)strlen(text), .guesses = guesses, .n_guesses = DRAFT_TOKENS};
    ngram.drafter.propose(&ngram.drafter, &draft, 1);
    char *letters = check_alloc(DRAFT_TOKENS + 1, 1);
    for (uint32_t i = 0; i < draft.n_guesses; i++) letters[i] = (char)guesses[i];
    return letters;
}

TEST(ngrams_follow_the_longest_and_then_the_latest_match) {
    CHECK_STR(guesses_after("abc1234 bc5678 abc", 2, 8), "1234");
    CHECK_STR(guesses_after("abc1234 bc5678 abc", 2, 2), "5678");
    CHECK_STR(guesses_after("abc1234 bc5678 abc", 4, 8), "");
    CHECK_STR(guesses_after("ab1234ab5678ab", 1, 8), "5678");
    CHECK_STR(guesses_after("xyzxy", 2, 8), "zxyz");
    CHECK_STR(guesses_after("aa", 1, 8), "aaaa");
    CHECK_STR(guesses_after("aa", 2, 8), "");
    CHECK_STR(guesses_after("a", 1, 1), "");
}

/* ---------------------------------------------------------------- the flag */

#define NGRAM(members) "{\"method\": \"ngram\", \"num_speculative_tokens\": " members "}"

TEST(a_bound_on_matches_moves_the_other_default) {
    static const struct {
        const char *json;
        uint32_t min_match, max_match;
    } cases[] = {{NGRAM("3"), 2, 8},
                 {NGRAM("3, \"prompt_lookup_max\": 1, \"prompt_lookup_min\": null"), 1, 1},
                 {NGRAM("3, \"prompt_lookup_min\": 12"), 12, 12},
                 {NGRAM("3, \"prompt_lookup_min\": 3, \"prompt_lookup_max\": 5"), 3, 5}};
    for (size_t i = 0; i < PD_COUNT(cases); i++) {
        pd_speculation_config config;
        check_context("%s", cases[i].json);
        CHECK_OK(pd_speculation_config_parse(cases[i].json, &config, &check_error));
        CHECK_EQ(config.n_tokens, 3);
        CHECK_EQ(config.min_match, cases[i].min_match);
        CHECK_EQ(config.max_match, cases[i].max_match);
    }
}

TEST(a_bad_config_is_refused_by_its_cause) {
    static const char *const cases[][2] = {
        {"", "JSON"},
        {"4", "JSON object"},
        {"{\"method\": \"eagle\"}", "'eagle' is not supported"},
        {"{\"method\": \"ngram\"}", "'num_speculative_tokens' is needed"},
        {NGRAM("0"), "from 1 to 15"},
        {NGRAM("16"), "from 1 to 15"},
        {NGRAM("2.5"), "whole number"},
        {NGRAM("\"4\""), "whole number"},
        {NGRAM("4, \"num_speculative_tokens\": 5"), "duplicate"},
        {NGRAM("4, \"model\": \"draft\""), "'model' is not supported"},
        {NGRAM("4, \"prompt_lookup_min\": 5, \"prompt_lookup_max\": 4"), "(5) is more than"},
    };
    for (size_t i = 0; i < PD_COUNT(cases); i++) {
        check_context("%s", cases[i][0]);
        CHECK(pd_speculation_config_parse(cases[i][0], &(pd_speculation_config){0}, &check_error) != PD_OK);
        CHECK_CONTAINS(check_error.message, cases[i][1]);
    }
}
