/* The policies under workloads of real size, in simulated time. Each test prints its figures. */
#include "base/math.h"
#include "tests/engine/sim.h"
#include "tests/support/check.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void ignore(const pd_engine_event *event) { (void)event; }

static pd_request plain_request(const int32_t *prompt, uint32_t n_prompt, uint32_t max_tokens) {
    return (pd_request){.prompt = prompt,
                        .n_prompt = n_prompt,
                        .n_choices = 1,
                        .max_tokens = max_tokens,
                        .sampling = {.repetition_penalty = 1, .n_top = -1}};
}

/* ---------------------------------------------------------------- the Mooncake trace */

enum { BLOCK_TOKENS = 512, MAX_BLOCK_ID = 1 << 18, MAX_PROMPT = 131072, CACHE_TOKENS = 5000000 };

typedef struct {
    uint32_t n_input, n_output, n_blocks;
    uint32_t blocks[MAX_PROMPT / BLOCK_TOKENS];
} trace_row;

/* The trace's own blocks in one list by last use, and nothing else: no output, no pages, no request in progress. */
typedef struct {
    pd_list by_use;
    uint64_t n_tokens, n_hits;
    struct lru_block {
        pd_link link;
        uint32_t n_tokens; /* 0 if absent */
    } blocks[MAX_BLOCK_ID];
} ideal_lru;

static void ideal_serve(ideal_lru *lru, const trace_row *row) {
    for (uint32_t i = 0; i < row->n_blocks && lru->blocks[row->blocks[i]].n_tokens; i++)
        lru->n_hits += PD_MIN(BLOCK_TOKENS, row->n_input - i * BLOCK_TOKENS);
    for (uint32_t i = row->n_blocks; i-- > 0;) {
        struct lru_block *block = &lru->blocks[row->blocks[i]];
        if (block->n_tokens) pd_list_remove(&lru->by_use, &block->link);
        lru->n_tokens -= block->n_tokens;
        block->n_tokens = PD_MIN(BLOCK_TOKENS, row->n_input - i * BLOCK_TOKENS);
        lru->n_tokens += block->n_tokens;
        pd_list_append(&lru->by_use, &block->link);
    }
    while (lru->n_tokens > CACHE_TOKENS) {
        struct lru_block *oldest = PD_OWNER(pd_list_pop(&lru->by_use), struct lru_block, link);
        lru->n_tokens -= oldest->n_tokens;
        oldest->n_tokens = 0;
    }
}

static uint32_t field(const char *line, const char *name) {
    const char *at = strstr(line, name);
    CHECK(at);
    return (uint32_t)strtoul(at + strlen(name), NULL, 10);
}

static bool read_row(FILE *file, trace_row *row) {
    char line[4096];
    if (!fgets(line, sizeof line, file)) return false;
    row->n_input = field(line, "\"input_length\":");
    row->n_output = field(line, "\"output_length\":");
    row->n_blocks = PD_DIV_UP(row->n_input, BLOCK_TOKENS);
    char *at = strchr(line, '[');
    CHECK(at && row->n_blocks <= PD_COUNT(row->blocks));
    for (uint32_t i = 0; i < row->n_blocks; i++) {
        row->blocks[i] = (uint32_t)strtoul(at + 1, &at, 10);
        CHECK(row->blocks[i] < MAX_BLOCK_ID && *at == (i + 1 < row->n_blocks ? ',' : ']'));
    }
    return true;
}

TEST(the_hit_rate_on_the_mooncake_trace_is_that_of_an_ideal_lru) {
    const char *data = getenv("PAGED_TEST_DATA");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/traces/mooncake-conversation.jsonl", data ? data : "../shared/data");
    FILE *file = fopen(path, "r");
    if (!file) check_skip("the Mooncake trace is absent; set PAGED_TEST_DATA");
    sim_config config = sim_large_config(CACHE_TOKENS, 32);
    sim *s = sim_new(&config);
    s->receive = ignore;
    ideal_lru *lru = check_alloc(1, sizeof *lru);
    int32_t *prompt = check_alloc(MAX_PROMPT, sizeof *prompt);
    uint32_t n_rows = 0;
    for (trace_row row = {0}; read_row(file, &row); n_rows++) {
        ideal_serve(lru, &row);
        for (uint32_t i = 0; i < row.n_input; i++) prompt[i] = (int32_t)row.blocks[i / BLOCK_TOKENS] + 1;
        pd_request request = plain_request(prompt, row.n_input, row.n_output);
        sim_submit_request(s, &request);
        while (sim_stats(s).n_waiting > 4) sim_turn(s);
    }
    fclose(file);
    sim_run(s);
    pd_engine_stats stats = sim_stats(s);
    double rate = 100.0 * (double)stats.prefix_hits / (double)stats.prefix_queries;
    double ideal = 100.0 * (double)lru->n_hits / (double)stats.prefix_queries;
    printf("%u requests: %.2f%% of prompt tokens hit, against an ideal %.2f%%\n", n_rows, rate, ideal);
    CHECK_NEAR(ideal, 21, 2);
    CHECK_NEAR(rate, ideal, 1);
    sim_free(s);
}

/* ---------------------------------------------------------------- a flooding key */

enum { N_MEASURED = 1000, QUEUE_LIMIT = 1000 };

typedef struct {
    uint32_t n_prompt, n_output; /* means: each is drawn from half to one and a half times this */
    uint32_t pool_tokens;
    double per_second; /* of each key under the even load, which is about half of what the device can do */
} load;

static double now_ms;
static double ttfts_ms[N_MEASURED]; /* each holds the time of arrival until the first token comes */
static uint32_t n_answered;

static void note_first_token(const pd_engine_event *event) {
    if (!event->user || event->kind != PD_EVENT_TOKEN || event->index != 0) return;
    *(double *)event->user = now_ms - *(double *)event->user;
    n_answered++;
}

static void arrive(sim *s, const load *shape, pd_rng *rng, uint32_t tenant, double *ttft_ms) {
    static int32_t prompt[8192];
    prompt[0] = (int32_t)pd_rng_below(rng, INT32_MAX);
    pd_request request = plain_request(prompt, shape->n_prompt / 2 + pd_rng_below(rng, shape->n_prompt),
                                       shape->n_output / 2 + pd_rng_below(rng, shape->n_output));
    request.tenant = tenant;
    request.user = ttft_ms;
    pd_status status = pd_ledger_check_room(&s->ledger, &request, NULL);
    CHECK(status == PD_OK || tenant == 0);
    if (status == PD_OK) sim_submit_request(s, &request);
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Tenant 1's, when tenant 0 sends `flood` times as much. Steps cost about what those of an 8B model do on an H100. */
static double p99_ttft_ms(const load *shape, double flood) {
    sim_config config = sim_large_config(shape->pool_tokens, 256);
    config.engine.n_tenants = 2;
    config.engine.max_queued_requests = QUEUE_LIMIT;
    sim *s = sim_new(&config);
    s->receive = note_first_token;
    pd_rng rngs[2] = {{.seed = 1}, {.seed = 2}};
    double next_ms[2] = {0, 5000}, gap_ms[2] = {1000 / shape->per_second / flood, 1000 / shape->per_second};
    uint32_t n_sent = n_answered = 0;
    for (now_ms = 0; n_answered < N_MEASURED;) {
        for (uint32_t t = 0; t < 2; t++) {
            for (; next_ms[t] <= now_ms; next_ms[t] -= gap_ms[t] * logf(pd_rng_unit(&rngs[t]))) {
                double *ttft_ms = t == 1 && n_sent < N_MEASURED ? &ttfts_ms[n_sent++] : NULL;
                if (ttft_ms) *ttft_ms = next_ms[t];
                arrive(s, shape, &rngs[t], t, ttft_ms);
            }
        }
        while (sim_launch(s)) {
        }
        if (sim_collect(s)) {
            fake_counts step = fake_stepper_counts(s->stepper);
            now_ms += PD_MAX(5.5, 0.026 * step.n_tokens) + 0.04 * step.n_seqs;
        } else {
            now_ms = PD_MIN(next_ms[0], next_ms[1]);
        }
        sim_read_events(s);
    }
    sim_free(s);
    qsort(ttfts_ms, N_MEASURED, sizeof *ttfts_ms, compare_doubles);
    return ttfts_ms[N_MEASURED * 99 / 100];
}

TEST(a_flooding_key_costs_another_little_time_to_first_token) {
    static const load loads[] = {
        {512, 128, 400000, 12},   /* the flood runs out of slots */
        {4096, 256, 400000, 2},   /* of pages */
        {128, 1024, 400000, 3.5}, /* of slots, and holds each for long */
    };
    for (const load *shape = loads; shape < loads + PD_COUNT(loads); shape++) {
        double even = p99_ttft_ms(shape, 1), flooded = p99_ttft_ms(shape, 20);
        printf("%u in, %u out: p99 of %.0f ms under an even load, %.0f ms beside a flood\n", shape->n_prompt,
               shape->n_output, even, flooded);
        CHECK(flooded <= 3 * even);
    }
}
