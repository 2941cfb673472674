/* The reasons why a run's figures may not mean what they seem to. */
#ifndef PD_CLIENT_BENCH_WARNINGS_H
#define PD_CLIENT_BENCH_WARNINGS_H

#include "client/bench/benchmark.h"

/* Fills the measurement's `warnings` and `client_was_limit`. */
void pd_bench_find_warnings(const pd_benchmark *benchmark, const pd_target *target, pd_measurement *measurement);
/* Takes the first warning off `rest`; its data is NULL when there is none. */
pd_str pd_bench_next_warning(pd_str *rest);

#endif
