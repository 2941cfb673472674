/* Sends a workload and records when each token arrives. Times are seconds since the run began. */
#ifndef PD_CLIENT_BENCH_RUN_H
#define PD_CLIENT_BENCH_RUN_H

#include "client/bench/target.h"
#include "client/bench/workload.h"

/* One message of a reply that brought tokens. */
typedef struct {
    double at_seconds;
    double n_tokens; /* so far, these included */
} pd_bench_chunk;

typedef enum { PD_OUTCOME_UNFINISHED, PD_OUTCOME_COMPLETED, PD_OUTCOME_FAILED } pd_outcome_state;

typedef struct {
    pd_outcome_state state;
    /* When it was due, so that a request which the client held back still counts its wait. In a closed loop, when it
     * was sent. */
    double start_seconds;
    double end_seconds;
    double lag_seconds; /* from being both due and allowed to being sent */
    uint32_t input_len, output_len, cached_len, wanted_output_len;
    bool has_usage;
    pd_bench_chunk *chunks; /* a completed request has at least one */
    size_t n_chunks;
    char *error;
} pd_bench_outcome;

typedef struct {
    double seconds;
    size_t n_requests, n_running, n_completed, n_failed;
    uint64_t n_tokens;
} pd_bench_progress;

typedef struct {
    double speed;             /* divides the workload's times; INFINITY makes a closed loop */
    uint32_t max_concurrency; /* 0 means no limit */
    uint64_t seed;
    void (*on_progress)(const pd_bench_progress *progress, bool is_last); /* optional */
} pd_run_options;

typedef struct {
    pd_bench_outcome *outcomes; /* of the requests that were sent */
    size_t n_outcomes;
    double seconds;
    double busy_share; /* of that time, the part in which the client was not waiting for the server */
} pd_bench_run;

/* Requests that fail are outcomes, not a failure of the run. If the target is interrupted, the run ends early with
 * what it has. Free the run whatever the result. */
pd_status pd_bench_execute(pd_target *target, const pd_workload *workload, const pd_run_options *options,
                           pd_bench_run *run, pd_error *err);
void pd_bench_run_free(pd_bench_run *run);

#endif
