#include "client/bench/warnings.h"

#include <string.h>

static const double max_busy_share = 0.8, min_judged_seconds = 0.2;
/* Lateness matters once it is both noticeable and a real part of the time to the first token. */
static const double max_lag_ms = 5, max_lag_share = 0.1;
static const double max_chance_hits = 0.05;

static void check_client(pd_measurement *m) {
    double lag_ms = pd_sample_percentile(&m->summary.lags, 99);
    bool was_busy = m->run.busy_share > max_busy_share && m->run.seconds > min_judged_seconds;
    bool was_late =
        lag_ms > max_lag_ms && lag_ms > max_lag_share * pd_sample_percentile(&m->summary.latencies[PD_TTFT], 99);
    m->client_was_limit = was_busy || was_late;
    if (was_busy)
        pd_buf_printf(&m->warnings,
                      "the client is the bottleneck: it was busy for %.0f%% of the run; give it a core of its own, or "
                      "split the load between several clients\n",
                      100 * m->run.busy_share);
    else if (was_late)
        pd_buf_printf(&m->warnings,
                      "the client is the bottleneck: it sent requests up to %.0f ms late (p99), and the latencies "
                      "include that\n",
                      lag_ms);
}

static void check_server(const pd_benchmark *benchmark, const pd_target *target, pd_measurement *m) {
    const pd_bench_summary *s = &m->summary;
    if (target->refused_fields & PD_REFUSES_IGNORE_EOS)
        pd_buf_puts(&m->warnings, "the server refuses ignore_eos, so requests were sent again without it\n");
    if (target->refused_fields & PD_REFUSES_STREAM_OPTIONS)
        pd_buf_puts(&m->warnings, "the server refuses stream_options, so requests were sent again without them\n");
    if (s->n_short && target->options.sampling.ignore_eos)
        pd_buf_printf(&m->warnings, "%zu of %zu replies were shorter than asked for\n", s->n_short, s->n_completed);
    if (s->n_without_usage)
        pd_buf_printf(&m->warnings, "%zu of %zu replies gave no usage; each piece of their text counts as one token\n",
                      s->n_without_usage, s->n_completed);
    bool shares_nothing = !benchmark->workload.block_tokens && !target->is_chat;
    if (shares_nothing && (double)s->cached_tokens > max_chance_hits * (double)s->input_tokens)
        pd_buf_printf(&m->warnings,
                      "%.0f%% of the input came from the server's prefix cache, though no prompts share a prefix; "
                      "use another --seed than last time\n",
                      100 * (double)s->cached_tokens / (double)s->input_tokens);
}

void pd_bench_find_warnings(const pd_benchmark *benchmark, const pd_target *target, pd_measurement *measurement) {
    if (benchmark->n_skipped) pd_buf_printf(&measurement->warnings, "%s\n", pd_buf_str(&benchmark->skipped_note).data);
    if (measurement->interrupted)
        pd_buf_printf(&measurement->warnings, "interrupted: the figures cover %zu of %zu requests\n",
                      measurement->summary.n_completed, measurement->n_requests);
    check_client(measurement);
    check_server(benchmark, target, measurement);
}

pd_str pd_bench_next_warning(pd_str *rest) {
    const char *end = memchr(rest->data, '\n', rest->size);
    if (!end) return (pd_str){0};
    pd_str warning = {rest->data, (size_t)(end - rest->data)};
    *rest = (pd_str){end + 1, rest->size - warning.size - 1};
    return warning;
}
