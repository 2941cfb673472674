#include "client/bench/report.h"

#include "base/json_writer.h"
#include "client/bench/warnings.h"

#include <time.h>

enum { FORMAT_VERSION = 1 };

static void put_count(pd_json *json, const char *key, uint64_t value) { pd_json_uint(pd_json_key(json, key), value); }
static void put_real(pd_json *json, const char *key, double value) { pd_json_double(pd_json_key(json, key), value); }

/* 0 stands for none. */
static void put_optional_count(pd_json *json, const char *key, uint64_t value) {
    if (value)
        put_count(json, key, value);
    else
        pd_json_null(pd_json_key(json, key));
}

static void put_rate(pd_json *json, const char *key, double value) {
    if (isinf(value))
        pd_json_string(pd_json_key(json, key), "inf");
    else
        put_real(json, key, value);
}

static void write_setup(pd_json *json, const pd_benchmark *benchmark, const pd_target *target) {
    const pd_benchmark_options *options = benchmark->options;
    char date[32];
    struct tm local;
    strftime(date, sizeof date, "%Y%m%d-%H%M%S", localtime_r(&(time_t){time(NULL)}, &local));
    put_count(json, "format_version", FORMAT_VERSION);
    pd_json_string(pd_json_key(json, "date"), date);
    pd_json_string(pd_json_key(json, "backend"), target->is_chat ? "openai-chat" : target->protocol->name);
    pd_json_string(pd_json_key(json, "label"), options->label);
    pd_json_str(pd_json_key(json, "model_id"), pd_buf_str(&target->model));
    pd_json_string(pd_json_key(json, "prompt_format"), target->sends_text ? "text" : "tokens");
    pd_json_string(pd_json_key(json, "trace"), options->trace_path);
    put_count(json, "seed", options->run.seed);
    put_real(json, "burstiness", options->trace_path ? NAN : options->shape.burstiness);
    put_optional_count(json, "max_concurrency", options->run.max_concurrency);
    put_count(json, "skipped", benchmark->n_skipped);
    pd_json_begin_object(pd_json_key(json, "limits_ms"));
    for (int i = 0; i < PD_N_LATENCIES; i++)
        if (options->limits.ms[i] > 0) put_real(json, pd_latency_names[i], options->limits.ms[i]);
    pd_json_end_object(json);
}

static void write_totals(pd_json *json, const pd_benchmark_options *options, const pd_measurement *m) {
    const pd_bench_summary *s = &m->summary;
    bool has_limits = pd_latency_limits_any(&options->limits);
    put_count(json, "num_prompts", m->n_requests);
    put_rate(json, "request_rate", m->request_rate);
    if (options->trace_path) put_rate(json, "speedup", m->speed);
    put_real(json, "duration", s->seconds);
    put_count(json, "completed", s->n_completed);
    put_count(json, "failed", s->n_failed);
    put_count(json, "unfinished", s->n_unfinished);
    pd_json_bool(pd_json_key(json, "interrupted"), m->interrupted);
    put_count(json, "total_input_tokens", s->input_tokens);
    put_count(json, "total_cached_tokens", s->cached_tokens);
    put_count(json, "total_output_tokens", s->output_tokens);
    put_real(json, "request_throughput", (double)s->n_completed / s->seconds);
    put_real(json, "request_goodput", has_limits ? (double)s->n_good / s->seconds : NAN);
    put_real(json, "attainment", has_limits ? m->attainment : NAN);
    put_real(json, "output_throughput", (double)s->output_tokens / s->seconds);
    put_real(json, "total_token_throughput", (double)(s->input_tokens + s->output_tokens) / s->seconds);
    put_real(json, "decode_throughput", s->decode_throughput);
    put_real(json, "decode_duration", s->decode_seconds);
    put_real(json, "max_output_tokens_per_s", s->peak_throughput);
    put_count(json, "max_concurrent_requests", s->peak_running);
    put_real(json, "client_busy_share", m->run.busy_share);
    put_real(json, "p99_send_lag_ms", pd_sample_percentile(&s->lags, 99));
}

static void put_latency(pd_json *json, const char *figure, pd_latency latency, double ms) {
    char key[64];
    snprintf(key, sizeof key, "%s_%s_ms", figure, pd_latency_names[latency]);
    put_real(json, key, ms);
}

static void write_latency(pd_json *json, const pd_benchmark_options *options, pd_latency latency,
                          const pd_sample *sample) {
    put_latency(json, "mean", latency, sample->mean);
    put_latency(json, "median", latency, pd_sample_percentile(sample, 50));
    put_latency(json, "std", latency, sample->deviation);
    put_latency(json, "max", latency, pd_sample_percentile(sample, 100));
    for (size_t i = 0; i < options->n_percentiles; i++) {
        char figure[32];
        snprintf(figure, sizeof figure, "p%.10g", options->percentiles[i]);
        put_latency(json, figure, latency, pd_sample_percentile(sample, options->percentiles[i]));
    }
}

static void write_problems(pd_json *json, const pd_measurement *m) {
    pd_json_begin_array(pd_json_key(json, "error_counts"));
    for (size_t i = 0; i < m->summary.n_error_kinds; i++) {
        pd_json_begin_object(json);
        pd_json_string(pd_json_key(json, "message"), m->summary.errors[i].message);
        put_count(json, "count", m->summary.errors[i].count);
        pd_json_end_object(json);
    }
    pd_json_end_array(json);
    pd_json_begin_array(pd_json_key(json, "warnings"));
    for (pd_str rest = pd_buf_str(&m->warnings); rest.size;) pd_json_str(json, pd_bench_next_warning(&rest));
    pd_json_end_array(json);
}

static void write_series(pd_json *json, const char *key, const pd_bench_summary *s, size_t offset, double scale) {
    pd_json_begin_array(pd_json_key(json, key));
    for (size_t i = 0; i < s->n_bins; i++)
        pd_json_double(json, round(*(const double *)((const char *)&s->timeline[i] + offset) * scale * 100) / 100);
    pd_json_end_array(json);
}

static void write_timeline(pd_json *json, const pd_bench_summary *s) {
    pd_json_begin_object(pd_json_key(json, "timeline"));
    put_real(json, "bin_seconds", s->bin_seconds);
    write_series(json, "output_throughput", s, offsetof(pd_timeline_bin, n_tokens), 1 / s->bin_seconds);
    write_series(json, "concurrent_requests", s, offsetof(pd_timeline_bin, n_running), 1);
    write_series(json, "max_ttft_ms", s, offsetof(pd_timeline_bin, max_ttft_ms), 1);
    write_series(json, "max_itl_ms", s, offsetof(pd_timeline_bin, max_itl_ms), 1);
    pd_json_end_object(json);
}

static void write_measurement(pd_json *json, const pd_benchmark_options *options, const pd_measurement *m) {
    write_totals(json, options, m);
    for (int i = 0; i < PD_N_LATENCIES; i++) write_latency(json, options, (pd_latency)i, &m->summary.latencies[i]);
    write_problems(json, m);
    write_timeline(json, &m->summary);
}

typedef enum { INPUT_LENS, OUTPUT_LENS, START_TIMES, TTFTS, LATENCIES, ITLS, ERRORS, N_DETAILS } detail;

static void write_detail(pd_json *json, detail which, const pd_bench_outcome *o) {
    switch (which) {
    case INPUT_LENS: pd_json_uint(json, o->input_len); break;
    case OUTPUT_LENS: pd_json_uint(json, o->output_len); break;
    case START_TIMES: pd_json_double(json, o->start_seconds); break;
    case TTFTS: pd_json_double(json, o->n_chunks ? o->chunks[0].at_seconds - o->start_seconds : 0); break;
    case LATENCIES:
        pd_json_double(json, o->n_chunks ? o->chunks[o->n_chunks - 1].at_seconds - o->start_seconds : 0);
        break;
    case ITLS:
        pd_json_begin_array(json);
        for (size_t i = 1; i < o->n_chunks; i++)
            pd_json_float(json, (float)(o->chunks[i].at_seconds - o->chunks[i - 1].at_seconds));
        pd_json_end_array(json);
        break;
    default: pd_json_string(json, o->state == PD_OUTCOME_UNFINISHED ? "interrupted" : o->error ? o->error : "");
    }
}

static void write_details(pd_json *json, const pd_bench_run *run) {
    static const char *const keys[N_DETAILS] = {"input_lens", "output_lens", "start_times", "ttfts",
                                                "latencies",  "itls",        "errors"};
    for (int which = 0; which < N_DETAILS; which++) {
        pd_json_begin_array(pd_json_key(json, keys[which]));
        for (size_t i = 0; i < run->n_outcomes; i++) write_detail(json, (detail)which, &run->outcomes[i]);
        pd_json_end_array(json);
    }
}

static void write_sweep(pd_json *json, const pd_benchmark *benchmark) {
    pd_json_begin_object(pd_json_key(json, "sweep"));
    put_rate(json, "max_request_rate", benchmark->result->passed ? benchmark->result->request_rate : NAN);
    pd_json_bool(pd_json_key(json, "found_limit"), benchmark->result->passed && benchmark->sweep.lowest_failure > 0);
    pd_json_begin_array(pd_json_key(json, "runs"));
    for (size_t i = 0; i < benchmark->n_measurements; i++) {
        pd_json_begin_object(json);
        pd_json_bool(pd_json_key(json, "passed"), benchmark->measurements[i].passed);
        write_measurement(json, benchmark->options, &benchmark->measurements[i]);
        pd_json_end_object(json);
    }
    pd_json_end_array(json);
    pd_json_end_object(json);
}

void pd_bench_write_json(const pd_benchmark *benchmark, const pd_target *target, pd_buf *out) {
    pd_json json = {.out = out};
    pd_json_begin_object(&json);
    write_setup(&json, benchmark, target);
    write_measurement(&json, benchmark->options, benchmark->result);
    if (benchmark->options->is_detailed) write_details(&json, &benchmark->result->run);
    if (benchmark->options->sweep.enabled) write_sweep(&json, benchmark);
    pd_json_end_object(&json);
    pd_buf_putc(out, '\n');
}
