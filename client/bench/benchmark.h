/* A whole benchmark: the workload, a warm-up, and one run or a sweep of them, each measured and judged. */
#ifndef PD_CLIENT_BENCH_BENCHMARK_H
#define PD_CLIENT_BENCH_BENCHMARK_H

#include "client/bench/summary.h"
#include "client/bench/sweep.h"
#include "client/bench/trace.h"

enum { PD_MAX_PERCENTILES = 16, PD_MAX_SWEEP_RUNS = 64 };

typedef struct {
    bool enabled;
    double seconds;    /* of arrivals in each run, unless the number of requests is fixed */
    double attainment; /* the share of requests that must be good */
    double tolerance;
    uint32_t max_runs;
} pd_sweep_options;

typedef struct pd_measurement pd_measurement;

typedef struct {
    const char *trace_path; /* NULL: random requests of `shape` */
    pd_trace_options trace;
    pd_workload_shape shape;
    uint32_t n_requests; /* 0: a whole trace, 1000 random requests, or what fills a sweep's time */
    uint32_t n_warmups;
    pd_run_options run; /* its speed is a trace's speed-up, or else requests a second; a sweep starts there */
    pd_latency_limits limits;
    pd_sweep_options sweep;
    void (*on_sweep_run)(const pd_measurement *measurement); /* optional */

    /* For reports. */
    const char *label;
    double percentiles[PD_MAX_PERCENTILES];
    size_t n_percentiles;
    bool is_detailed;
} pd_benchmark_options;

struct pd_measurement {
    size_t n_requests;
    double speed, request_rate; /* offered; both may be INFINITY */
    pd_bench_run run;
    pd_bench_summary summary;
    double attainment;
    bool passed, interrupted, client_was_limit;
    pd_buf warnings; /* lines of our own words, each ended by a line feed */
};

/* Zero-initialise it. */
typedef struct {
    const pd_benchmark_options *options;
    pd_workload workload;
    size_t n_skipped; /* rows of the trace that the server could not take */
    pd_buf skipped_note;
    pd_measurement *measurements;
    size_t n_measurements;
    const pd_measurement *result; /* of a sweep: the highest load that passed, or else the last */
    pd_sweep sweep;
} pd_benchmark;

/* Reads the trace, or draws the requests. It borrows the options. Free the benchmark whatever the result. */
pd_status pd_benchmark_plan(const pd_benchmark_options *options, pd_benchmark *benchmark, pd_error *err);
pd_status pd_benchmark_run(pd_benchmark *benchmark, pd_target *target, pd_error *err);
void pd_benchmark_free(pd_benchmark *benchmark);

#endif
