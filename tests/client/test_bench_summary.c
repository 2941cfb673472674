#include "client/bench/summary.h"
#include "client/bench/sweep.h"
#include "tests/support/check.h"

/* A token at `first`, and then one every `gap` seconds. */
static pd_bench_outcome stream(double start, double first, double gap, uint32_t n_tokens) {
    pd_bench_chunk *chunks = check_alloc(n_tokens, sizeof *chunks);
    for (uint32_t i = 0; i < n_tokens; i++) chunks[i] = (pd_bench_chunk){first + i * gap, i + 1};
    return (pd_bench_outcome){.state = PD_OUTCOME_COMPLETED,
                              .start_seconds = start,
                              .end_seconds = chunks[n_tokens - 1].at_seconds,
                              .input_len = 10,
                              .output_len = n_tokens,
                              .chunks = chunks,
                              .n_chunks = n_tokens};
}

static pd_bench_summary *summarize(pd_bench_outcome *outcomes, size_t count, double seconds, pd_latency_limits limits) {
    pd_bench_summary *summary = check_alloc(1, sizeof *summary);
    CHECK_OK(pd_bench_summarize(&(pd_bench_run){outcomes, count, seconds, 0}, &limits, summary, &check_error));
    return summary;
}

TEST(counts_completed_requests_only) {
    pd_bench_outcome outcomes[] = {
        stream(0, 0.1, 0.01, 11),
        {.state = PD_OUTCOME_FAILED, .start_seconds = 0.05, .end_seconds = 0.06, .input_len = 99, .error = "busy"},
        stream(0.5, 0.8, 0.05, 3),
        stream(1, 1.2, 0, 1),
        {.state = PD_OUTCOME_FAILED, .start_seconds = 1.5, .end_seconds = 1.6, .error = "busy"},
        {.state = PD_OUTCOME_UNFINISHED, .start_seconds = 1.7, .end_seconds = 2},
    };
    pd_bench_summary *s = summarize(outcomes, 6, 2, (pd_latency_limits){{[PD_TTFT] = 250, [PD_TPOT] = 20}});
    CHECK(s->n_completed == 3 && s->n_failed == 2 && s->n_unfinished == 1 && s->n_good == 2);
    CHECK(s->input_tokens == 30 && s->output_tokens == 15 && s->peak_running == 2);
    CHECK(s->n_error_kinds == 1 && s->errors[0].count == 2);
    CHECK_NEAR(s->latencies[PD_TTFT].mean, 200, 1e-9);
    CHECK_NEAR(pd_sample_percentile(&s->latencies[PD_TTFT], 75), 250, 1e-9);
    CHECK_NEAR(s->latencies[PD_TPOT].mean, 30, 1e-9); /* a single token has no time per token */
    CHECK_EQ(s->latencies[PD_ITL].count, 12);
    CHECK_NEAR(s->peak_throughput, 14, 0);
    CHECK(isnan(s->decode_throughput));
    double n_tokens = 0, running_seconds = 0;
    for (size_t i = 0; i < s->n_bins; i++) {
        n_tokens += s->timeline[i].n_tokens;
        running_seconds += s->timeline[i].n_running * s->bin_seconds;
    }
    CHECK_NEAR(n_tokens, 15, 0);
    CHECK_NEAR(running_seconds, 0.2 + 0.01 + 0.4 + 0.2 + 0.1 + 0.3, 1e-9);
    pd_bench_summary_free(s);
}

TEST(decode_throughput_does_not_depend_on_the_order_within_a_step) {
    for (int sign = -1; sign <= 1; sign += 2) {
        pd_bench_outcome outcomes[4];
        for (int i = 0; i < 4; i++) outcomes[i] = stream(0, 1 + 0.02 * i + sign * 1e-6 * i, 0.01, 12);
        pd_bench_summary *s = summarize(outcomes, 4, 2, (pd_latency_limits){0});
        CHECK_NEAR(s->decode_seconds, 0.05, 1e-5);
        CHECK_NEAR(s->decode_throughput, 400, 1e-6);
        pd_bench_summary_free(s);
    }
}

TEST(an_empty_run_has_no_figures) {
    pd_bench_summary *s = summarize(NULL, 0, 0.001, (pd_latency_limits){0});
    CHECK(isnan(s->latencies[PD_TTFT].mean) && isnan(pd_sample_percentile(&s->latencies[PD_ITL], 99)));
    pd_bench_summary_free(s);
}

TEST(a_sweep_closes_in_on_the_limit_from_either_side) {
    for (int power = -4; power <= 6; power++) {
        double limit = pow(3, power), load = 1;
        check_context("a limit of %g", limit);
        pd_sweep sweep = {0};
        for (int n_runs = 0; load > 0; n_runs++) {
            CHECK(n_runs < 16);
            load = pd_sweep_next(&sweep, load, load <= limit, 0.05);
        }
        CHECK(sweep.highest_pass <= limit && sweep.highest_pass * 1.05 >= limit);
    }
}
