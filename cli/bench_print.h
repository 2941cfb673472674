/* What `paged bench` shows in a terminal. Progress and warnings go to stderr. */
#ifndef PD_CLI_BENCH_PRINT_H
#define PD_CLI_BENCH_PRINT_H

#include "client/bench/benchmark.h"

#include <stdio.h>

void pd_bench_print_plan(FILE *out, const pd_benchmark *benchmark);
void pd_bench_print_progress(const pd_bench_progress *progress, bool is_last);
void pd_bench_print_sweep_run(const pd_measurement *measurement);
void pd_bench_print_results(FILE *out, const pd_benchmark *benchmark, const pd_target *target);

#endif
