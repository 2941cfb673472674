#include "client/bench/workload.h"

#include "base/math.h"
#include "base/random.h"

#include <math.h>
#include <stdlib.h>

/* Each use of the seed has a sequence of its own, so that changing the rate, say, leaves the lengths alone. */
typedef enum { FOR_LENGTHS, FOR_GAPS, FOR_BLOCKS, FOR_PROMPTS } purpose;

static pd_rng rng_for(uint64_t seed, purpose use, uint64_t index) {
    return (pd_rng){.seed = pd_random_at(pd_random_at(seed, use), index)};
}

static double draw_normal(pd_rng *rng) {
    double radius = sqrt(-2 * log((double)pd_rng_unit(rng)));
    return radius * cos(2 * M_PI * pd_rng_unit(rng));
}

/* Marsaglia and Tsang's method, which needs a shape of at least 1; a smaller one is reached by a uniform factor. */
static double draw_gamma(pd_rng *rng, double shape) {
    double factor = shape < 1 ? pow(pd_rng_unit(rng), 1 / shape) : 1;
    double d = (shape < 1 ? shape + 1 : shape) - 1.0 / 3;
    for (;;) {
        double x = draw_normal(rng), v = pow(1 + x / sqrt(9 * d), 3);
        if (v > 0 && log((double)pd_rng_unit(rng)) < x * x / 2 + d - d * v + d * log(v)) return d * v * factor;
    }
}

static uint32_t spread_of(uint32_t length, double range_ratio) { return (uint32_t)lround(length * range_ratio); }

static uint32_t draw_length(pd_rng *rng, uint32_t length, double range_ratio) {
    uint32_t spread = spread_of(length, range_ratio), least = PD_MAX(length - spread, 1);
    return least + pd_rng_below(rng, length + spread - least + 1);
}

uint32_t pd_workload_longest(const pd_workload_shape *shape) {
    return shape->prefix_len + shape->input_len + spread_of(shape->input_len, shape->range_ratio) + shape->output_len +
           spread_of(shape->output_len, shape->range_ratio);
}

/* The gaps are scaled to a mean of exactly 1, so that every seed offers the same load. */
static void draw_arrivals(pd_workload *workload, double burstiness, uint64_t seed) {
    pd_rng rng = rng_for(seed, FOR_GAPS, 0);
    double total = 0;
    for (size_t i = 1; i < workload->n_requests; i++) {
        total += draw_gamma(&rng, burstiness);
        workload->requests[i].at_seconds = total;
    }
    for (size_t i = 1; i < workload->n_requests && total > 0; i++)
        workload->requests[i].at_seconds =
            workload->requests[i].at_seconds / total * (double)(workload->n_requests - 1);
}

pd_status pd_workload_random(const pd_workload_shape *shape, size_t n_requests, uint64_t seed, pd_workload *workload,
                             pd_error *err) {
    *workload = (pd_workload){
        .requests = calloc(n_requests, sizeof *workload->requests),
        .n_requests = n_requests,
        .blocks = calloc(shape->n_prefixes, sizeof *workload->blocks),
        .block_tokens = shape->prefix_len,
    };
    if (!workload->requests || !workload->blocks) {
        pd_workload_free(workload);
        return pd_fail_no_memory(err);
    }
    for (uint32_t i = 0; i < shape->n_prefixes; i++) workload->blocks[i] = i;
    pd_rng rng = rng_for(seed, FOR_LENGTHS, 0);
    for (size_t i = 0; i < n_requests; i++) {
        pd_bench_request *request = &workload->requests[i];
        request->input_len = shape->prefix_len + draw_length(&rng, shape->input_len, shape->range_ratio);
        request->output_len = draw_length(&rng, shape->output_len, shape->range_ratio);
        request->n_blocks = shape->prefix_len > 0;
        request->first_block = i % shape->n_prefixes;
    }
    draw_arrivals(workload, shape->burstiness, seed);
    return PD_OK;
}

void pd_workload_free(pd_workload *workload) {
    free(workload->requests);
    free(workload->blocks);
    *workload = (pd_workload){0};
}

void pd_workload_prompt(const pd_workload *workload, size_t index, uint64_t seed, uint32_t vocab_size,
                        uint32_t *tokens) {
    const pd_bench_request *request = &workload->requests[index];
    uint32_t at = 0;
    for (uint32_t block = 0; block < request->n_blocks; block++) {
        pd_rng rng = rng_for(seed, FOR_BLOCKS, (uint64_t)workload->blocks[request->first_block + block]);
        uint32_t end = PD_MIN(at + workload->block_tokens, request->input_len);
        while (at < end) tokens[at++] = pd_rng_below(&rng, vocab_size);
    }
    pd_rng rng = rng_for(seed, FOR_PROMPTS, index);
    while (at < request->input_len) tokens[at++] = pd_rng_below(&rng, vocab_size);
}

void pd_workload_spell(const uint32_t *words, size_t n_words, pd_buf *out) {
    static const char *const spellings[PD_WORKLOAD_WORDS] = {
        "the",  "of",   "and",  "to",    "in",   "is",    "that",  "for",   "it",    "with", "as",   "on",   "was",
        "at",   "by",   "from", "time",  "year", "way",   "day",   "world", "life",  "hand", "part", "work", "case",
        "home", "city", "book", "water", "room", "house", "game",  "line",  "name",  "team", "idea", "body", "door",
        "car",  "good", "new",  "first", "last", "long",  "great", "small", "large", "old",  "high", "make", "know",
        "take", "see",  "come", "think", "look", "want",  "give",  "use",   "find",  "tell", "ask",  "call",
    };
    for (size_t i = 0; i < n_words; i++) {
        if (i) pd_buf_putc(out, ' ');
        pd_buf_puts(out, spellings[words[i]]);
    }
}
