#include "client/bench/benchmark.h"

#include "base/math.h"
#include "base/random.h"
#include "client/bench/warnings.h"

#include <stdlib.h>

enum { DEFAULT_REQUESTS = 1000, MIN_SWEEP_REQUESTS = 4, MAX_SWEEP_REQUESTS = 100000, MAX_LINES_NAMED = 5 };

static pd_status draw_requests(pd_benchmark *benchmark, size_t n_requests, uint64_t seed, pd_error *err) {
    pd_workload_free(&benchmark->workload);
    return pd_workload_random(&benchmark->options->shape, n_requests, seed, &benchmark->workload, err);
}

pd_status pd_benchmark_plan(const pd_benchmark_options *options, pd_benchmark *benchmark, pd_error *err) {
    benchmark->options = options;
    if (!options->trace_path)
        return draw_requests(benchmark, options->n_requests ? options->n_requests : DEFAULT_REQUESTS, options->run.seed,
                             err);
    PD_TRY(pd_trace_load(options->trace_path, &options->trace, &benchmark->workload, err));
    if (options->n_requests)
        benchmark->workload.n_requests = PD_MIN(benchmark->workload.n_requests, options->n_requests);
    return PD_OK;
}

static pd_status skip_unfit_rows(pd_benchmark *benchmark, uint32_t max_model_len, pd_error *err) {
    pd_workload *workload = &benchmark->workload;
    pd_buf lines = {0};
    size_t n_rows = workload->n_requests;
    workload->n_requests = 0;
    for (size_t i = 0; i < n_rows; i++) {
        pd_bench_request row = workload->requests[i];
        if (row.input_len && row.output_len && (!max_model_len || row.input_len + row.output_len <= max_model_len))
            workload->requests[workload->n_requests++] = row;
        else if (++benchmark->n_skipped <= MAX_LINES_NAMED)
            pd_buf_printf(&lines, "%s%u", lines.size ? ", " : "", row.line);
    }
    if (!benchmark->n_skipped) return PD_OK;
    pd_buf *note = &benchmark->skipped_note;
    pd_buf_printf(note, "skipped %zu of the trace's %zu rows, which have a length of 0", benchmark->n_skipped, n_rows);
    if (max_model_len) pd_buf_printf(note, " or exceed the server's context of %u tokens", max_model_len);
    pd_buf_printf(note, " (line%s %s%s)", benchmark->n_skipped > 1 ? "s" : "", pd_buf_str(&lines).data,
                  benchmark->n_skipped > MAX_LINES_NAMED ? ", ..." : "");
    pd_buf_free(&lines);
    return workload->n_requests ? PD_OK : pd_fail(err, PD_INVALID, "nothing to send: %s", pd_buf_str(note).data);
}

static pd_status fit_context(pd_benchmark *benchmark, uint32_t max_model_len, pd_error *err) {
    if (benchmark->options->trace_path) return skip_unfit_rows(benchmark, max_model_len, err);
    uint32_t longest = pd_workload_longest(&benchmark->options->shape);
    if (!max_model_len || longest <= max_model_len) return PD_OK;
    return pd_fail(err, PD_INVALID,
                   "requests of up to %u tokens exceed the server's context of %u; lower --random-input-len or "
                   "--random-output-len",
                   longest, max_model_len);
}

/* Its prompts have another seed, so that they leave nothing in the prefix cache for the run to find. */
static pd_status warm_up(const pd_benchmark *benchmark, pd_target *target, pd_error *err) {
    const pd_benchmark_options *options = benchmark->options;
    pd_workload workload = benchmark->workload;
    pd_run_options closed_loop = options->run;
    closed_loop.speed = INFINITY;
    pd_status status = PD_OK;
    for (size_t left = options->n_warmups; left && status == PD_OK && !target->interrupted;
         left -= workload.n_requests) {
        workload.n_requests = PD_MIN(left, benchmark->workload.n_requests);
        closed_loop.seed = pd_random_at(~options->run.seed, left);
        pd_bench_run run;
        status = pd_bench_execute(target, &workload, &closed_loop, &run, err);
        pd_bench_run_free(&run);
    }
    return status;
}

static double offered_rate(const pd_benchmark *benchmark, const pd_workload *workload, double speed) {
    if (!benchmark->options->trace_path) return speed;
    double span = workload->requests[workload->n_requests - 1].at_seconds - workload->requests[0].at_seconds;
    return span > 0 ? (double)(workload->n_requests - 1) / span * speed : INFINITY;
}

static pd_status measure(pd_benchmark *benchmark, pd_target *target, const pd_workload *workload,
                         const pd_run_options *run, pd_error *err) {
    pd_measurement *m = &benchmark->measurements[benchmark->n_measurements++];
    m->n_requests = workload->n_requests;
    m->speed = run->speed;
    m->request_rate = offered_rate(benchmark, workload, run->speed);
    PD_TRY(pd_bench_execute(target, workload, run, &m->run, err));
    PD_TRY(pd_bench_summarize(&m->run, &benchmark->options->limits, &m->summary, err));
    m->interrupted = target->interrupted;
    m->attainment = (double)m->summary.n_good / (double)PD_MAX(m->summary.n_completed + m->summary.n_failed, 1);
    m->passed = !m->interrupted && m->attainment >= benchmark->options->sweep.attainment;
    if (m->passed || !benchmark->result || !benchmark->result->passed) benchmark->result = m;
    pd_bench_find_warnings(benchmark, target, m);
    return m->warnings.failed ? pd_fail_no_memory(err) : PD_OK;
}

/* `part` borrows from the benchmark's workload. */
static pd_status plan_sweep_run(pd_benchmark *benchmark, const pd_run_options *run, pd_workload *part, pd_error *err) {
    const pd_benchmark_options *options = benchmark->options;
    double span = options->sweep.seconds * run->speed;
    if (!options->n_requests && !options->trace_path)
        PD_TRY(
            draw_requests(benchmark, (size_t)fmin(fmax(span, MIN_SWEEP_REQUESTS), MAX_SWEEP_REQUESTS), run->seed, err));
    *part = benchmark->workload;
    if (!options->n_requests && options->trace_path)
        while (part->n_requests > MIN_SWEEP_REQUESTS && part->requests[part->n_requests - 1].at_seconds > span)
            part->n_requests--;
    return PD_OK;
}

/* A lower load cannot help a server that answers nothing, nor one that misses the limits with a request at a time. */
static bool is_hopeless(const pd_benchmark *benchmark, const pd_measurement *last) {
    return benchmark->sweep.highest_pass == 0 && (!last->summary.n_completed || last->summary.peak_running == 1);
}

static pd_status sweep(pd_benchmark *benchmark, pd_target *target, pd_error *err) {
    const pd_benchmark_options *options = benchmark->options;
    pd_run_options run = options->run;
    while (run.speed > 0 && benchmark->n_measurements < options->sweep.max_runs) {
        pd_workload part;
        PD_TRY(plan_sweep_run(benchmark, &run, &part, err));
        PD_TRY(measure(benchmark, target, &part, &run, err));
        const pd_measurement *last = &benchmark->measurements[benchmark->n_measurements - 1];
        if (last->interrupted) break;
        if (options->on_sweep_run) options->on_sweep_run(last);
        run.speed = pd_sweep_next(&benchmark->sweep, run.speed, last->passed, options->sweep.tolerance);
        run.seed = pd_random_at(run.seed, 0); /* or this run's prompts would be in the cache */
        if (is_hopeless(benchmark, last)) break;
    }
    return PD_OK;
}

pd_status pd_benchmark_run(pd_benchmark *benchmark, pd_target *target, pd_error *err) {
    const pd_benchmark_options *options = benchmark->options;
    PD_TRY(fit_context(benchmark, target->max_model_len, err));
    benchmark->measurements = calloc(options->sweep.enabled ? options->sweep.max_runs : 1, sizeof(pd_measurement));
    if (!benchmark->measurements) return pd_fail_no_memory(err);
    PD_TRY(warm_up(benchmark, target, err));
    if (options->sweep.enabled) return sweep(benchmark, target, err);
    return measure(benchmark, target, &benchmark->workload, &options->run, err);
}

void pd_benchmark_free(pd_benchmark *benchmark) {
    for (size_t i = 0; i < benchmark->n_measurements; i++) {
        pd_bench_summary_free(&benchmark->measurements[i].summary);
        pd_bench_run_free(&benchmark->measurements[i].run);
        pd_buf_free(&benchmark->measurements[i].warnings);
    }
    free(benchmark->measurements);
    pd_buf_free(&benchmark->skipped_note);
    pd_workload_free(&benchmark->workload);
}
