#include "base/math.h"
#include "client/bench/workload.h"
#include "tests/support/check.h"

#include <math.h>
#include <string.h>

enum { VOCAB = 50000, LENGTH = 48 };

static pd_workload draw(pd_workload_shape shape, size_t n_requests, uint64_t seed) {
    shape.n_prefixes = PD_MAX(shape.n_prefixes, 1);
    if (shape.burstiness == 0) shape.burstiness = 1;
    pd_workload workload;
    CHECK_OK(pd_workload_random(&shape, n_requests, seed, &workload, &check_error));
    return workload;
}

static uint32_t *prompt_of(const pd_workload *workload, size_t index, uint64_t seed) {
    uint32_t *tokens = check_alloc(workload->requests[index].input_len, sizeof *tokens);
    pd_workload_prompt(workload, index, seed, VOCAB, tokens);
    return tokens;
}

static size_t common_start(const uint32_t *a, const uint32_t *b, size_t length) {
    size_t count = 0;
    while (count < length && a[count] == b[count]) count++;
    return count;
}

/* A gamma distribution of shape k and mean 1 has the variance 1 / k. */
TEST(gaps_have_the_mean_and_variance_of_their_burstiness) {
    enum { N = 100000 };
    static const double shapes[] = {0.25, 1, 4};
    for (size_t i = 0; i < PD_COUNT(shapes); i++) {
        check_context("burstiness %g", shapes[i]);
        pd_workload w = draw((pd_workload_shape){.input_len = 1, .output_len = 1, .burstiness = shapes[i]}, N, 1);
        double squares = 0, n_long = 0;
        for (size_t j = 1; j < N; j++) {
            double gap = w.requests[j].at_seconds - w.requests[j - 1].at_seconds;
            CHECK(gap >= 0);
            squares += (gap - 1) * (gap - 1);
            n_long += gap > 2;
        }
        CHECK_NEAR(w.requests[N - 1].at_seconds, N - 1, 1e-6);
        CHECK_NEAR(squares / N * shapes[i], 1, 0.05);
        if (shapes[i] == 1) CHECK_NEAR(n_long / N, exp(-2), 0.005);
        pd_workload_free(&w);
    }
}

TEST(lengths_fill_their_range_and_stay_above_zero) {
    pd_workload_shape shape = {.input_len = 20, .output_len = 1, .range_ratio = 0.5, .prefix_len = 100};
    pd_workload w = draw(shape, 2000, 0);
    uint32_t least = UINT32_MAX, most = 0, longest = 0;
    for (size_t i = 0; i < w.n_requests; i++) {
        least = PD_MIN(least, w.requests[i].input_len);
        most = PD_MAX(most, w.requests[i].input_len);
        longest = PD_MAX(longest, w.requests[i].input_len + w.requests[i].output_len);
        CHECK(w.requests[i].output_len >= 1);
    }
    CHECK_EQ(least, 110);
    CHECK_EQ(most, 130);
    CHECK_EQ(longest, pd_workload_longest(&shape));
    pd_workload_free(&w);
}

TEST(prompts_share_exactly_their_prefix) {
    pd_workload w =
        draw((pd_workload_shape){.input_len = 16, .output_len = 1, .prefix_len = 32, .n_prefixes = 2}, 3, 0);
    const uint32_t *first = prompt_of(&w, 0, 7);
    CHECK_EQ(common_start(first, prompt_of(&w, 0, 7), LENGTH), LENGTH);
    CHECK_EQ(common_start(first, prompt_of(&w, 2, 7), LENGTH), 32);
    CHECK_EQ(common_start(first, prompt_of(&w, 1, 7), LENGTH), 0);
    CHECK_EQ(common_start(first, prompt_of(&w, 0, 8), LENGTH), 0);
    for (size_t i = 0; i < LENGTH; i++) CHECK(first[i] < VOCAB);
    pd_workload_free(&w);
}

TEST(equal_blocks_are_equal_tokens_up_to_the_shorter_prompt) {
    pd_bench_request requests[] = {{.input_len = 40, .n_blocks = 3},
                                   {.input_len = 40, .n_blocks = 3, .first_block = 3},
                                   {.input_len = 20, .n_blocks = 3}};
    pd_workload w = {requests, 3, (int64_t[]){5, 6, 7, 5, 6, 8}, 16};
    CHECK_EQ(common_start(prompt_of(&w, 0, 0), prompt_of(&w, 1, 0), 40), 32);
    CHECK_EQ(common_start(prompt_of(&w, 0, 0), prompt_of(&w, 2, 0), 20), 20);
}
