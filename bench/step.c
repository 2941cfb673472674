/* Whole steps of a model with dummy weights, queued back to back with no server around them, as a JSON line each. This
 * is what the device alone allows, and what to tune kernels against.
 *
 *   bench_step [--fp8 | --deterministic] FOLDER SEQS:QUERIES:KEYS[:TOP_P]...
 *
 * 64:1:1024 is 64 greedy decodes at a context of 1,024. */
#include "base/clock.h"
#include "base/math.h"
#include "bench/dummy_model.h"

#include <string.h>

enum {
    PAGE = 64,
    MAX_SHAPES = 32,
    MAX_SEQS = 1024,
    MAX_QUERIES = 1 << 16,
    MAX_PAGES = 1 << 16,
    MIN_STEPS = 5,
    MAX_STEPS = 200
};

typedef struct {
    uint32_t n_seqs, n_queries, n_keys;
    float top_p;
} shape;

static bool parse(char *text, shape *s) {
    uint32_t *const counts[] = {&s->n_seqs, &s->n_queries, &s->n_keys};
    s->top_p = strtof(bench_read_counts(text, counts, PD_COUNT(counts)), &text);
    return !*text && s->n_seqs && s->n_seqs <= MAX_SEQS && s->n_queries &&
           s->n_queries <= PD_MIN(s->n_keys, MAX_QUERIES) &&
           (uint64_t)s->n_seqs * PD_DIV_UP(s->n_keys, PAGE) * PD_MAX_KV_GROUPS <= MAX_PAGES;
}

static pd_step make_step(const pd_stepper *stepper, shape s) {
    static pd_step_seq seqs[MAX_SEQS];
    static int32_t tokens[MAX_QUERIES + MAX_SEQS], pages[MAX_PAGES];
    pd_rng rng = {0};
    for (size_t i = 0; i < PD_COUNT(tokens); i++) tokens[i] = (int32_t)pd_rng_below(&rng, stepper->limits.vocab_size);
    for (int32_t i = 0; i < MAX_PAGES; i++) pages[i] = i + 1;
    const int32_t *next_table = pages;
    for (uint32_t i = 0; i < s.n_seqs; i++) {
        seqs[i] = (pd_step_seq){
            .slot = i,
            .n_computed = s.n_keys - s.n_queries,
            .n_tokens = s.n_queries,
            .tokens = tokens + i,
            .samples = true,
            .sampling = {.repetition_penalty = 1, .temperature = s.top_p > 0 ? 1 : 0, .top_p = s.top_p, .n_top = -1}};
        for (uint32_t group = 0; group < stepper->layout.n_groups; group++, next_table += PD_DIV_UP(s.n_keys, PAGE))
            seqs[i].pages[group] = next_table;
    }
    return (pd_step){.seqs = seqs, .n_seqs = s.n_seqs};
}

static void submit(pd_stepper *stepper, const pd_step *step) {
    REQUIRE(stepper->ops->forward(stepper, step, &bench_error));
    REQUIRE(stepper->ops->sample(stepper, step, &bench_error));
}

static double step_seconds(pd_stepper *stepper, const pd_step *step) {
    const pd_seq_result *results;
    double samples[MAX_STEPS];
    size_t count = 0;
    submit(stepper, step);
    for (uint64_t start_ns = pd_now_ns(), last_ns = start_ns;
         count < MIN_STEPS || (count < MAX_STEPS && pd_seconds_since(start_ns) < 0.15);) {
        submit(stepper, step);
        REQUIRE(stepper->ops->collect(stepper, &results, &bench_error));
        samples[count++] = pd_seconds_since(last_ns);
        last_ns = pd_now_ns();
    }
    REQUIRE(stepper->ops->collect(stepper, &results, &bench_error));
    return bench_median(samples, count);
}

int main(int argc, char **argv) {
    const bool fp8 = argc > 1 && strcmp(argv[1], "--fp8") == 0;
    const bool deterministic = argc > 1 && strcmp(argv[1], "--deterministic") == 0;
    if (fp8 || deterministic) argc--, argv++;
    shape shapes[MAX_SHAPES];
    const int n_shapes = argc - 2;
    pd_model_options options = {.folder = argv[argc > 1], .deterministic = deterministic, .page_tokens = PAGE};
    if (fp8) options.quantization = PD_QUANTIZATION_FP8;
    bool valid = n_shapes > 0 && n_shapes <= MAX_SHAPES;
    for (shape *s = shapes; valid && s < shapes + n_shapes && (valid = parse(argv[2 + (s - shapes)], s)); s++) {
        options.max_seqs = PD_MAX(options.max_seqs, s->n_seqs);
        options.max_step_tokens = PD_MAX(options.max_step_tokens, s->n_seqs * s->n_queries);
        options.max_seq_tokens = PD_MAX(options.max_seq_tokens, s->n_keys);
        options.pool_tokens = PD_MAX(options.pool_tokens, s->n_seqs * PD_ROUND_UP((uint64_t)s->n_keys, PAGE));
    }
    if (!valid) return bench_usage("bench_step [--fp8 | --deterministic] FOLDER SEQS:QUERIES:KEYS[:TOP_P]...");

    pd_model *model = bench_dummy_model(options);
    for (int i = 0; i < n_shapes; i++) {
        pd_step step = make_step(pd_model_stepper(model), shapes[i]);
        printf("{\"shape\": \"%s\", \"ms\": %.3f}\n", argv[2 + i], step_seconds(pd_model_stepper(model), &step) * 1e3);
    }
    pd_model_free(model);
    return 0;
}
