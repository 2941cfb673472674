/* A finished benchmark as JSON, and results as one web page. Both append to `out`, and leave its `failed` flag to the
 * caller. */
#ifndef PD_CLIENT_BENCH_REPORT_H
#define PD_CLIENT_BENCH_REPORT_H

#include "client/bench/benchmark.h"

/* With the keys of `vllm bench serve`, where it has one for the same thing. */
void pd_bench_write_json(const pd_benchmark *benchmark, const pd_target *target, pd_buf *out);

/* Adds a result to `results`, which starts empty. `name` is for messages, and is the label of a result without one. */
pd_status pd_bench_page_add(pd_buf *results, pd_str json, const char *name, pd_error *err);
void pd_bench_write_page(pd_str results, pd_buf *out);

extern const pd_str pd_bench_page_template;

#endif
