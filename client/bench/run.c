#include "client/bench/run.h"

#include "base/clock.h"
#include "base/list.h"
#include "base/math.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { PROGRESS_MS = 200 };
/* A burst is sent in slices of this long, between which replies are read and timed. */
static const double slice_seconds = 0.001;

typedef struct {
    pd_target *target;
    const pd_workload *workload;
    const pd_run_options *options;
    pd_bench_run *run;
    uint64_t start_ns;
    pd_list streams;
    pd_bench_progress progress;
    double allowed_seconds; /* when the limit on concurrency last stopped holding requests back */
    bool out_of_memory;
    int alarm_fd; /* libuv's timers count whole milliseconds, which would show in every latency */
    uv_poll_t alarm;
    uv_timer_t ticker;
    int n_open_handles;
} runner;

/* A request in flight. */
typedef struct {
    pd_link link;
    runner *runner;
    size_t index;
    pd_call *call;
    unsigned refused_when_sent;
    pd_bench_reply reply;
    pd_buf chunks;
    char *error;
} stream;

static double now(const runner *r) { return pd_seconds_since(r->start_ns); }

static bool is_full(const runner *r) {
    return r->options->max_concurrency && r->progress.n_running >= r->options->max_concurrency;
}

static void add_chunk(stream *s, double at_seconds) {
    pd_bench_chunk chunk = {at_seconds, s->reply.n_streamed};
    pd_buf_append(&s->chunks, &chunk, sizeof chunk);
}

static void keep_error(stream *s, const char *message) {
    if (!s->error) s->error = strdup(message);
    if (!s->error) s->runner->out_of_memory = true;
}

static void on_data(void *context, pd_str data) {
    stream *s = context;
    runner *r = s->runner;
    double at_seconds = now(r);
    uint32_t before = s->reply.n_streamed;
    pd_error err;
    if (r->target->protocol->read(r->target, data, &s->reply, &err) != PD_OK) {
        keep_error(s, err.message);
        pd_call_cancel(s->call);
    } else if (s->reply.n_streamed > before) {
        add_chunk(s, at_seconds);
        r->progress.n_tokens += s->reply.n_streamed - before;
    }
}

static void record_completion(stream *s, pd_bench_outcome *outcome) {
    const pd_bench_reply *reply = &s->reply;
    if (!s->chunks.size) add_chunk(s, outcome->end_seconds);
    s->runner->out_of_memory |= s->chunks.failed;
    outcome->state = PD_OUTCOME_COMPLETED;
    outcome->has_usage = reply->completion_tokens > 0;
    if (reply->prompt_tokens) outcome->input_len = reply->prompt_tokens;
    outcome->output_len = outcome->has_usage ? reply->completion_tokens : reply->n_streamed;
    outcome->cached_len = reply->cached_tokens;
    outcome->chunks = (pd_bench_chunk *)s->chunks.data;
    outcome->n_chunks = s->chunks.size / sizeof *outcome->chunks;
    s->chunks = (pd_buf){0};
    /* Where a server joins tokens and says so only at the end, they are taken to have been spread evenly. */
    double scale = reply->n_streamed ? (double)outcome->output_len / reply->n_streamed : 0;
    for (size_t i = 0; i < outcome->n_chunks; i++)
        outcome->chunks[i].n_tokens = scale > 0 ? outcome->chunks[i].n_tokens * scale : outcome->output_len;
}

static void retire(stream *s) {
    runner *r = s->runner;
    if (is_full(r)) r->allowed_seconds = now(r);
    r->progress.n_running--;
    pd_list_remove(&r->streams, &s->link);
    pd_buf_free(&s->chunks);
    free(s);
}

static void send_stream(stream *s);

static void on_end(void *context, const pd_error *result) {
    stream *s = context;
    runner *r = s->runner;
    if (pd_target_adapt(r->target, result, s->refused_when_sent)) {
        send_stream(s);
        return;
    }
    pd_bench_outcome *outcome = &r->run->outcomes[s->index];
    outcome->end_seconds = now(r);
    bool was_stopped = result->status == PD_CANCELLED && (r->target->interrupted || r->out_of_memory);
    if (result->status != PD_OK && !was_stopped) keep_error(s, result->message);
    if (result->status == PD_OK && !s->reply.is_finished)
        keep_error(s, s->chunks.size ? "the stream ended before its last message" : "the reply is not a stream");
    if (s->error) {
        outcome->state = PD_OUTCOME_FAILED;
        outcome->error = s->error;
        r->progress.n_failed++;
    } else if (result->status == PD_OK) {
        record_completion(s, outcome);
        r->progress.n_completed++;
    }
    retire(s);
}

static void send_stream(stream *s) {
    runner *r = s->runner;
    pd_target *target = r->target;
    const pd_bench_request *planned = &r->workload->requests[s->index];
    pd_client_request request = target->options.sampling;
    request.model = pd_buf_str(&target->model).data;
    request.max_tokens = planned->output_len;
    uint32_t *tokens = malloc(planned->input_len * sizeof *tokens);
    pd_buf text = {0};
    if (tokens && target->sends_text) {
        pd_workload_prompt(r->workload, s->index, r->options->seed, PD_WORKLOAD_WORDS, tokens);
        pd_workload_spell(tokens, planned->input_len, &text);
        request.prompt = text.data;
    } else if (tokens) {
        pd_workload_prompt(r->workload, s->index, r->options->seed, target->vocab_size, tokens);
        request.prompt_token_ids = tokens;
        request.n_prompt_token_ids = planned->input_len;
    }
    s->refused_when_sent = target->refused_fields;
    s->call =
        tokens && !text.failed ? target->protocol->send(target, &request, (pd_call_handler){on_data, on_end, s}) : NULL;
    pd_buf_free(&text);
    free(tokens);
    if (s->call) return;
    r->out_of_memory = true;
    retire(s);
}

static void start_next(runner *r, double due_seconds, double at_seconds) {
    stream *s = calloc(1, sizeof *s);
    r->out_of_memory |= !s;
    if (!s) return;
    *s = (stream){.runner = r, .index = r->run->n_outcomes++};
    const pd_bench_request *planned = &r->workload->requests[s->index];
    bool is_closed_loop = isinf(r->options->speed);
    r->run->outcomes[s->index] = (pd_bench_outcome){
        .start_seconds = is_closed_loop ? at_seconds : due_seconds,
        .lag_seconds = is_closed_loop ? 0 : at_seconds - fmax(due_seconds, r->allowed_seconds),
        .input_len = planned->input_len,
        .wanted_output_len = planned->output_len,
    };
    pd_list_append(&r->streams, &s->link);
    r->progress.n_running++;
    send_stream(s);
}

static void set_alarm(runner *r, double at_seconds) {
    uint64_t at_ns = r->start_ns + (uint64_t)ceil(fmin(at_seconds, 1e9) * 1e9);
    struct itimerspec time = {.it_value = {(time_t)(at_ns / 1000000000), (long)(at_ns % 1000000000)}};
    timerfd_settime(r->alarm_fd, TFD_TIMER_ABSTIME, &time, NULL);
}

static void send_due(runner *r) {
    double slice_end = now(r) + slice_seconds;
    while (r->run->n_outcomes < r->workload->n_requests && !is_full(r) && !r->out_of_memory) {
        double due = r->workload->requests[r->run->n_outcomes].at_seconds / r->options->speed, at = now(r);
        if (due > at || at > slice_end) {
            set_alarm(r, due);
            return;
        }
        start_next(r, due, at);
    }
}

/* Waking the loop is all that it is for. */
static void on_alarm(uv_poll_t *alarm, int status, int events) {
    (void)status, (void)events;
    uint64_t expirations = 0;
    ssize_t size = read(((runner *)alarm->data)->alarm_fd, &expirations, sizeof expirations);
    (void)size;
}

static void report_progress(runner *r, bool is_last) {
    r->progress.seconds = now(r);
    if (r->options->on_progress) r->options->on_progress(&r->progress, is_last);
}

static void on_tick(uv_timer_t *ticker) { report_progress(ticker->data, false); }

static void on_handle_closed(uv_handle_t *handle) { ((runner *)handle->data)->n_open_handles--; }

static void drive(runner *r) {
    uv_loop_t *loop = &r->target->loop;
    uint64_t idle_before_ns = uv_metrics_idle_time(loop);
    r->start_ns = pd_now_ns();
    while (!r->target->interrupted) {
        send_due(r);
        if (r->out_of_memory || (!r->streams.first && r->run->n_outcomes == r->workload->n_requests)) break;
        uv_run(loop, UV_RUN_ONCE);
    }
    while (r->streams.first) {
        for (pd_link *link = r->streams.first; link; link = link->next)
            pd_call_cancel(PD_OWNER(link, stream, link)->call);
        uv_run(loop, UV_RUN_ONCE);
    }
    r->run->seconds = now(r);
    r->run->busy_share = fmax(0, 1 - (double)(uv_metrics_idle_time(loop) - idle_before_ns) * 1e-9 / r->run->seconds);
    report_progress(r, true);
}

pd_status pd_bench_execute(pd_target *target, const pd_workload *workload, const pd_run_options *options,
                           pd_bench_run *run, pd_error *err) {
    *run = (pd_bench_run){.outcomes = calloc(workload->n_requests, sizeof *run->outcomes)};
    if (!run->outcomes) return pd_fail_no_memory(err);
    runner r = {.target = target, .workload = workload, .options = options, .run = run, .n_open_handles = 2};
    r.progress.n_requests = workload->n_requests;
    r.alarm_fd = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    if (r.alarm_fd < 0 || uv_poll_init(&target->loop, &r.alarm, r.alarm_fd) != 0) {
        if (r.alarm_fd >= 0) close(r.alarm_fd);
        return pd_fail(err, PD_IO, "cannot make a timer");
    }
    uv_timer_init(&target->loop, &r.ticker);
    r.alarm.data = r.ticker.data = &r;
    uv_poll_start(&r.alarm, UV_READABLE, on_alarm);
    uv_timer_start(&r.ticker, on_tick, PROGRESS_MS, PROGRESS_MS);

    drive(&r);

    uv_close((uv_handle_t *)&r.alarm, on_handle_closed);
    uv_close((uv_handle_t *)&r.ticker, on_handle_closed);
    while (r.n_open_handles) uv_run(&target->loop, UV_RUN_NOWAIT);
    close(r.alarm_fd);
    return r.out_of_memory ? pd_fail_no_memory(err) : PD_OK;
}

void pd_bench_run_free(pd_bench_run *run) {
    for (size_t i = 0; i < run->n_outcomes; i++) {
        free(run->outcomes[i].chunks);
        free(run->outcomes[i].error);
    }
    free(run->outcomes);
    *run = (pd_bench_run){0};
}
