/* The flags of `paged bench`, and what they mean to the load harness. */
#ifndef PD_CLI_BENCH_FLAGS_H
#define PD_CLI_BENCH_FLAGS_H

#include "cli/client_flags.h"
#include "client/bench/benchmark.h"

typedef struct {
    pd_server_choice server;
    const char *base_url, *host, *backend;
    uint32_t port;
    pd_target_options target;
    pd_optional_real temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
    pd_optional_int top_k;

    pd_benchmark_options benchmark;
    const char *request_rate, *speedup, *percentiles;
    pd_text_list goodput;

    const char *json, *html, *result_dir, *result_filename;
    pd_text_list overlays;
    bool runs, is_dry_run, saves_result, hides_progress;
    const char *ignored;
} pd_bench_flags;

extern const pd_flag_group pd_bench_flag_groups[];

/* Text that the resolved flags point into. */
typedef struct {
    char url[PD_ENDPOINT_MAX_TEXT], json[4096];
} pd_bench_flag_text;

/* Checks the flags against each other, and completes `target`, `benchmark` and `json` from the rest. */
pd_status pd_bench_flags_resolve(pd_bench_flags *flags, pd_bench_flag_text *text, pd_error *err);

#endif
