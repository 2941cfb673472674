#include "cli/bench_print.h"

#include "cli/terminal.h"
#include "client/bench/warnings.h"

#include <inttypes.h>
#include <sys/ioctl.h>
#include <unistd.h>

static const double log_seconds = 10;

void pd_bench_print_plan(FILE *out, const pd_benchmark *benchmark) {
    const pd_workload *workload = &benchmark->workload;
    fputs("seconds\tinput\toutput\tshared blocks\n", out);
    for (size_t i = 0; i < workload->n_requests; i++) {
        const pd_bench_request *request = &workload->requests[i];
        fprintf(out, "%.6f\t%u\t%u\t", request->at_seconds / benchmark->options->run.speed, request->input_len,
                request->output_len);
        for (uint32_t j = 0; j < request->n_blocks; j++)
            fprintf(out, "%s%" PRId64, j ? " " : "", workload->blocks[request->first_block + j]);
        fputc('\n', out);
    }
}

/* On a terminal one line is redrawn; a log gets a line now and then. */
void pd_bench_print_progress(const pd_bench_progress *progress, bool is_last) {
    static pd_bench_progress second_ago;
    static double rate, logged_seconds;
    bool is_live = pd_terminal_takes_escapes(stderr);
    if (is_last) {
        if (is_live) fputs("\r\x1b[K", stderr);
        second_ago = (pd_bench_progress){0};
        logged_seconds = 0;
        return;
    }
    double elapsed = progress->seconds - second_ago.seconds;
    if (elapsed >= 1 || second_ago.seconds == 0) rate = (double)(progress->n_tokens - second_ago.n_tokens) / elapsed;
    if (elapsed >= 1) second_ago = *progress;
    char line[160];
    snprintf(line, sizeof line, "%.0f s: %zu of %zu done, %zu in flight, %zu failed, %.0f tokens/s", progress->seconds,
             progress->n_completed + progress->n_failed, progress->n_requests, progress->n_running, progress->n_failed,
             rate);
    struct winsize window = {0};
    if (is_live) {
        int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
        fprintf(stderr, "\r%.*s\x1b[K", columns - 1, line);
    } else if (progress->seconds >= logged_seconds + log_seconds) {
        logged_seconds = progress->seconds;
        fprintf(stderr, "%s\n", line);
    }
}

void pd_bench_print_sweep_run(const pd_measurement *measurement) {
    const pd_sample *latencies = measurement->summary.latencies;
    fprintf(stderr, "%9.2f requests/s: %5.1f%% of %zu good, p99 TTFT %.1f ms, p99 TPOT %.1f ms: %s%s\n",
            measurement->request_rate, 100 * measurement->attainment, measurement->n_requests,
            pd_sample_percentile(&latencies[PD_TTFT], 99), pd_sample_percentile(&latencies[PD_TPOT], 99),
            measurement->passed ? "met" : "missed",
            measurement->client_was_limit ? " (the client was the bottleneck)" : "");
}

static void print_totals(FILE *out, const pd_benchmark *benchmark) {
    const pd_measurement *m = benchmark->result;
    const pd_bench_summary *s = &m->summary;
    fprintf(out, "Requests      %zu completed, %zu failed", s->n_completed, s->n_failed);
    if (s->n_unfinished) fprintf(out, ", %zu unfinished", s->n_unfinished);
    if (benchmark->n_skipped) fprintf(out, ", %zu skipped", benchmark->n_skipped);
    fprintf(out, " in %.2f s, at most %zu at once\n", s->seconds, s->peak_running);
    fprintf(out, "Tokens        %" PRIu64 " in (%" PRIu64 " cached), %" PRIu64 " out\n", s->input_tokens,
            s->cached_tokens, s->output_tokens);
    if (isfinite(m->request_rate)) fprintf(out, "Offered       %.2f requests/s\n", m->request_rate);
    fprintf(out, "Throughput    %.2f requests/s, %.1f output tokens/s, %.1f tokens/s in all\n",
            (double)s->n_completed / s->seconds, (double)s->output_tokens / s->seconds,
            (double)(s->input_tokens + s->output_tokens) / s->seconds);
    if (!isnan(s->decode_throughput))
        fprintf(out, "Decode        %.1f tokens/s in the %.2f s when all streams were decoding\n", s->decode_throughput,
                s->decode_seconds);
    if (pd_latency_limits_any(&benchmark->options->limits))
        fprintf(out, "Goodput       %.2f requests/s; %.1f%% met the limits\n", (double)s->n_good / s->seconds,
                100 * m->attainment);
}

static void print_latencies(FILE *out, const pd_benchmark_options *options, const pd_bench_summary *summary) {
    static const char *const titles[PD_N_LATENCIES] = {"First token (TTFT)", "Per token (TPOT)", "Token gap (ITL)",
                                                       "Request (E2EL)"};
    fprintf(out, "\n%-18s %9s", "Latency, ms", "mean");
    for (size_t i = 0; i < options->n_percentiles; i++) {
        char heading[32];
        snprintf(heading, sizeof heading, "p%g", options->percentiles[i]);
        fprintf(out, " %9s", heading);
    }
    fprintf(out, " %9s\n", "max");
    for (int latency = 0; latency < PD_N_LATENCIES; latency++) {
        const pd_sample *sample = &summary->latencies[latency];
        if (!sample->count) continue;
        fprintf(out, "%-18s %9.2f", titles[latency], sample->mean);
        for (size_t i = 0; i < options->n_percentiles; i++)
            fprintf(out, " %9.2f", pd_sample_percentile(sample, options->percentiles[i]));
        fprintf(out, " %9.2f\n", pd_sample_percentile(sample, 100));
    }
}

static void print_verdict(FILE *out, const pd_benchmark *benchmark) {
    const pd_measurement *best = benchmark->result;
    if (!best->passed) {
        fputs("\nNo rate that was tried met the limits.\n", out);
        return;
    }
    fprintf(out, "\nHighest rate that met the limits: %.2f requests/s", best->request_rate);
    if (benchmark->options->trace_path) fprintf(out, " (--speedup %.4g)", best->speed);
    fputs(benchmark->sweep.lowest_failure > 0 ? "\n" : ". None missed them, so the server's limit is higher.\n", out);
}

static void print_problems(const pd_measurement *m) {
    for (size_t i = 0; i < m->summary.n_error_kinds; i++) {
        fprintf(stderr, "error: %zu failed with: ", m->summary.errors[i].count);
        pd_terminal_print_line(stderr, pd_str_of(m->summary.errors[i].message));
        fputc('\n', stderr);
    }
    for (pd_str rest = pd_buf_str(&m->warnings); rest.size;) {
        pd_str warning = pd_bench_next_warning(&rest);
        fprintf(stderr, "warning: %.*s\n", (int)warning.size, warning.data);
    }
}

void pd_bench_print_results(FILE *out, const pd_benchmark *benchmark, const pd_target *target) {
    fputs("Model         ", out);
    pd_terminal_print_line(out, pd_buf_str(&target->model));
    if (target->options.attention)
        fprintf(out, " (attention sessions of %u layers)\n", target->geometry.layers);
    else
        fprintf(out, " (%s, prompts as %s)\n", target->protocol->name, target->sends_text ? "text" : "token ids");
    print_totals(out, benchmark);
    if (benchmark->result->summary.n_completed) print_latencies(out, benchmark->options, &benchmark->result->summary);
    if (benchmark->options->sweep.enabled) print_verdict(out, benchmark);
    fflush(out);
    print_problems(benchmark->result);
}
