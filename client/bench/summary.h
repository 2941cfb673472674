/* The figures of a run. Only completed requests count towards throughput and latency. */
#ifndef PD_CLIENT_BENCH_SUMMARY_H
#define PD_CLIENT_BENCH_SUMMARY_H

#include "client/bench/run.h"

/* Time to the first token; time per output token after it; gap between messages; time to the last token. */
typedef enum { PD_TTFT, PD_TPOT, PD_ITL, PD_E2EL, PD_N_LATENCIES } pd_latency;
extern const char *const pd_latency_names[PD_N_LATENCIES];

/* In milliseconds, sorted. Of an empty sample, every figure is NaN. */
typedef struct {
    double *values;
    size_t count;
    double mean, deviation;
} pd_sample;

/* Interpolates between neighbours, as numpy does. */
double pd_sample_percentile(const pd_sample *sample, double percent);

/* What a good request stays within, in milliseconds; 0 means no limit. That on PD_ITL is for its longest gap. */
typedef struct {
    double ms[PD_N_LATENCIES];
} pd_latency_limits;

bool pd_latency_limits_any(const pd_latency_limits *limits);

enum { PD_TIMELINE_BINS = 120, PD_MAX_ERROR_KINDS = 8 };

typedef struct {
    double n_tokens, n_running; /* the second is a mean over the bin */
    double max_ttft_ms;         /* of the requests that started in the bin, or NaN */
    double max_itl_ms;          /* of the gaps that ended in it, or NaN */
} pd_timeline_bin;

typedef struct {
    double seconds;
    size_t n_completed, n_failed, n_unfinished, n_good;
    size_t n_short, n_without_usage;
    uint64_t input_tokens, output_tokens, cached_tokens;
    pd_sample latencies[PD_N_LATENCIES], lags;
    /* Tokens a second from the last stream's first token to the first stream's last. NaN unless that is a span. */
    double decode_throughput, decode_seconds;
    double peak_throughput; /* the most tokens in one whole second of the run */
    size_t peak_running;
    struct {
        const char *message; /* borrowed from the run */
        size_t count;
    } errors[PD_MAX_ERROR_KINDS]; /* the first few that differ */
    size_t n_error_kinds;
    pd_timeline_bin timeline[PD_TIMELINE_BINS];
    size_t n_bins;
    double bin_seconds;
} pd_bench_summary;

/* Free the summary whatever the result. */
pd_status pd_bench_summarize(const pd_bench_run *run, const pd_latency_limits *limits, pd_bench_summary *summary,
                             pd_error *err);
void pd_bench_summary_free(pd_bench_summary *summary);

#endif
