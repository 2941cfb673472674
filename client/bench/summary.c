#include "client/bench/summary.h"

#include "base/math.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const char *const pd_latency_names[PD_N_LATENCIES] = {"ttft", "tpot", "itl", "e2el"};

/* Shorter bins would show single steps and not a rate. */
static const double min_bin_seconds = 0.05;

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void add_value(pd_sample *sample, double value) { sample->values[sample->count++] = value; }

static void finish_sample(pd_sample *sample) {
    qsort(sample->values, sample->count, sizeof *sample->values, compare_doubles);
    double sum = 0, squares = 0;
    for (size_t i = 0; i < sample->count; i++) sum += sample->values[i];
    sample->mean = sample->count ? sum / (double)sample->count : NAN;
    for (size_t i = 0; i < sample->count; i++) squares += pow(sample->values[i] - sample->mean, 2);
    sample->deviation = sample->count ? sqrt(squares / (double)sample->count) : NAN;
}

double pd_sample_percentile(const pd_sample *sample, double percent) {
    if (!sample->count) return NAN;
    double position = percent / 100 * (double)(sample->count - 1);
    size_t below = (size_t)position, above = PD_MIN(below + 1, sample->count - 1);
    return sample->values[below] + (position - (double)below) * (sample->values[above] - sample->values[below]);
}

bool pd_latency_limits_any(const pd_latency_limits *limits) {
    for (int i = 0; i < PD_N_LATENCIES; i++)
        if (limits->ms[i] > 0) return true;
    return false;
}

static pd_timeline_bin *bin_at(pd_bench_summary *summary, double seconds) {
    return &summary->timeline[PD_MIN((size_t)(seconds / summary->bin_seconds), summary->n_bins - 1)];
}

static void add_latencies(pd_bench_summary *summary, const pd_bench_outcome *outcome, const pd_latency_limits *limits) {
    const pd_bench_chunk *chunks = outcome->chunks;
    double ms[PD_N_LATENCIES] = {
        [PD_TTFT] = 1e3 * (chunks[0].at_seconds - outcome->start_seconds),
        [PD_E2EL] = 1e3 * (chunks[outcome->n_chunks - 1].at_seconds - outcome->start_seconds),
    };
    add_value(&summary->latencies[PD_TTFT], ms[PD_TTFT]);
    add_value(&summary->latencies[PD_E2EL], ms[PD_E2EL]);
    if (outcome->output_len > 1) {
        ms[PD_TPOT] = (ms[PD_E2EL] - ms[PD_TTFT]) / (outcome->output_len - 1);
        add_value(&summary->latencies[PD_TPOT], ms[PD_TPOT]);
    }
    pd_timeline_bin *bin = bin_at(summary, outcome->start_seconds);
    bin->max_ttft_ms = fmax(bin->max_ttft_ms, ms[PD_TTFT]);
    for (size_t i = 1; i < outcome->n_chunks; i++) {
        double gap_ms = 1e3 * (chunks[i].at_seconds - chunks[i - 1].at_seconds);
        add_value(&summary->latencies[PD_ITL], gap_ms);
        ms[PD_ITL] = fmax(ms[PD_ITL], gap_ms);
        bin = bin_at(summary, chunks[i].at_seconds);
        bin->max_itl_ms = fmax(bin->max_itl_ms, gap_ms);
    }
    bool is_good = true;
    for (int i = 0; i < PD_N_LATENCIES; i++) is_good &= limits->ms[i] == 0 || ms[i] <= limits->ms[i];
    summary->n_good += is_good;
}

static void add_completed(pd_bench_summary *summary, const pd_bench_outcome *outcome, const pd_latency_limits *limits) {
    summary->n_completed++;
    summary->n_short += outcome->output_len < outcome->wanted_output_len;
    summary->n_without_usage += !outcome->has_usage;
    summary->input_tokens += outcome->input_len;
    summary->output_tokens += outcome->output_len;
    summary->cached_tokens += outcome->cached_len;
    add_latencies(summary, outcome, limits);
}

static void add_failed(pd_bench_summary *summary, const char *message) {
    summary->n_failed++;
    size_t kind = 0;
    while (kind < summary->n_error_kinds && strcmp(summary->errors[kind].message, message) != 0) kind++;
    if (kind == PD_MAX_ERROR_KINDS) return;
    summary->n_error_kinds = PD_MAX(summary->n_error_kinds, kind + 1);
    summary->errors[kind].message = message;
    summary->errors[kind].count++;
}

static void add_running_time(pd_bench_summary *summary, const pd_bench_outcome *outcome) {
    pd_timeline_bin *last = bin_at(summary, outcome->end_seconds);
    for (pd_timeline_bin *bin = bin_at(summary, outcome->start_seconds); bin <= last; bin++) {
        double from = (double)(bin - summary->timeline) * summary->bin_seconds;
        double overlap = fmin(outcome->end_seconds, from + summary->bin_seconds) - fmax(outcome->start_seconds, from);
        bin->n_running += fmax(overlap, 0) / summary->bin_seconds;
    }
}

/* A token is taken to grow evenly over the gap before it. Counting whole tokens instead would gain or lose a step's
 * worth at each end of a span, by the order in which the streams of that step were read. */
static double tokens_by(const pd_bench_outcome *outcome, double seconds) {
    const pd_bench_chunk *next = outcome->chunks, *end = next + outcome->n_chunks;
    while (next < end && next->at_seconds <= seconds) next++;
    if (next == outcome->chunks) return 0;
    const pd_bench_chunk *last = next - 1;
    if (next == end) return last->n_tokens;
    double share = (seconds - last->at_seconds) / (next->at_seconds - last->at_seconds);
    return last->n_tokens + share * (next->n_tokens - last->n_tokens);
}

static void find_decode_throughput(const pd_bench_run *run, pd_bench_summary *summary) {
    const pd_bench_outcome *end = run->outcomes + run->n_outcomes;
    double from = 0, to = INFINITY, n_tokens = 0;
    for (const pd_bench_outcome *outcome = run->outcomes; outcome < end; outcome++) {
        if (!outcome->n_chunks) continue;
        from = fmax(from, outcome->chunks[0].at_seconds);
        to = fmin(to, outcome->chunks[outcome->n_chunks - 1].at_seconds);
    }
    summary->decode_seconds = summary->decode_throughput = NAN;
    if (!summary->n_completed || to <= from) return;
    for (const pd_bench_outcome *outcome = run->outcomes; outcome < end; outcome++)
        if (outcome->n_chunks) n_tokens += tokens_by(outcome, to) - tokens_by(outcome, from);
    summary->decode_seconds = to - from;
    summary->decode_throughput = n_tokens / (to - from);
}

static bool count_tokens_over_time(const pd_bench_run *run, pd_bench_summary *summary) {
    double *by_second = calloc((size_t)run->seconds + 1, sizeof *by_second);
    if (!by_second) return false;
    for (size_t i = 0; i < run->n_outcomes; i++) {
        const pd_bench_chunk *chunks = run->outcomes[i].chunks;
        for (size_t j = 0; j < run->outcomes[i].n_chunks; j++) {
            double n_tokens = chunks[j].n_tokens - (j ? chunks[j - 1].n_tokens : 0);
            bin_at(summary, chunks[j].at_seconds)->n_tokens += n_tokens;
            double *second = &by_second[(size_t)chunks[j].at_seconds];
            *second += n_tokens;
            summary->peak_throughput = fmax(summary->peak_throughput, *second);
        }
    }
    free(by_second);
    return true;
}

/* The outcomes are in order of their start. */
static bool find_peak_running(const pd_bench_run *run, pd_bench_summary *summary) {
    double *ends = calloc(run->n_outcomes + 1, sizeof *ends);
    if (!ends) return false;
    for (size_t i = 0; i < run->n_outcomes; i++) ends[i] = run->outcomes[i].end_seconds;
    qsort(ends, run->n_outcomes, sizeof *ends, compare_doubles);
    for (size_t i = 0, n_ended = 0; i < run->n_outcomes; i++) {
        while (n_ended < i && ends[n_ended] <= run->outcomes[i].start_seconds) n_ended++;
        summary->peak_running = PD_MAX(summary->peak_running, i + 1 - n_ended);
    }
    free(ends);
    return true;
}

static bool allocate_samples(const pd_bench_run *run, pd_bench_summary *summary) {
    size_t n_chunks = 0;
    for (size_t i = 0; i < run->n_outcomes; i++) n_chunks += run->outcomes[i].n_chunks;
    for (int i = 0; i < PD_N_LATENCIES; i++) {
        summary->latencies[i].values = calloc((i == PD_ITL ? n_chunks : run->n_outcomes) + 1, sizeof(double));
        if (!summary->latencies[i].values) return false;
    }
    summary->lags.values = calloc(run->n_outcomes + 1, sizeof(double));
    return summary->lags.values != NULL;
}

pd_status pd_bench_summarize(const pd_bench_run *run, const pd_latency_limits *limits, pd_bench_summary *summary,
                             pd_error *err) {
    *summary = (pd_bench_summary){.seconds = run->seconds};
    summary->n_bins = (size_t)fmin(fmax(run->seconds / min_bin_seconds, 1), PD_TIMELINE_BINS);
    summary->bin_seconds = run->seconds / (double)summary->n_bins;
    for (size_t i = 0; i < summary->n_bins; i++) summary->timeline[i] = (pd_timeline_bin){0, 0, NAN, NAN};
    if (!allocate_samples(run, summary) || !count_tokens_over_time(run, summary) || !find_peak_running(run, summary))
        return pd_fail_no_memory(err);
    for (size_t i = 0; i < run->n_outcomes; i++) {
        const pd_bench_outcome *outcome = &run->outcomes[i];
        if (outcome->state == PD_OUTCOME_COMPLETED) add_completed(summary, outcome, limits);
        if (outcome->state == PD_OUTCOME_FAILED) add_failed(summary, outcome->error);
        summary->n_unfinished += outcome->state == PD_OUTCOME_UNFINISHED;
        add_value(&summary->lags, 1e3 * outcome->lag_seconds);
        add_running_time(summary, outcome);
    }
    for (int i = 0; i < PD_N_LATENCIES; i++) finish_sample(&summary->latencies[i]);
    finish_sample(&summary->lags);
    find_decode_throughput(run, summary);
    return PD_OK;
}

void pd_bench_summary_free(pd_bench_summary *summary) {
    for (int i = 0; i < PD_N_LATENCIES; i++) free(summary->latencies[i].values);
    free(summary->lags.values);
    *summary = (pd_bench_summary){0};
}
