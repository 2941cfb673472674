#include "cli/bench_flags.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define FIELD(member) PD_FIELD(pd_bench_flags, member)

static const pd_flag target_flags[] = {
    {"model", FIELD(target.model), .alias = "served-model-name", .value_name = "NAME",
     .help = "by default, the first that the server lists"},
    {"endpoint", FIELD(target.path), .value_name = "PATH",
     .help = "/v1/completions (the default) or /v1/chat/completions"},
    {"vocab-size", FIELD(target.vocab_size), .help = "lets token ids be sent to a server that does not tell it"},
    {"max-model-len", FIELD(target.max_model_len), .help = "the context limit, if the server does not tell it"},
    {"text-prompts", FIELD(target.text_prompts), .help = "send words, about a token each, and not token ids"},
    {"attention", FIELD(target.attention),
     .help = "load the Attention service: a request is a session, and a token goes through every layer"},
    {"ready-check-timeout-sec", FIELD(target.ready_seconds), .value_name = "SECONDS",
     .help = "wait this long for the server to come up"},
    {0},
};

static const pd_flag request_flags[] = {
    {"num-prompts", FIELD(benchmark.n_requests), .min = 1, .max = PD_BENCH_MAX_REQUESTS,
     .help = "how many requests; by default 1000, or all of a trace"},
    {"random-input-len", FIELD(benchmark.shape.input_len), .alias = "input-len", .preset = "1024", .min = 1,
     .max = PD_BENCH_MAX_TOKENS, .help = "tokens of each prompt that are its own"},
    {"random-output-len", FIELD(benchmark.shape.output_len), .alias = "output-len", .preset = "128", .min = 1,
     .max = PD_BENCH_MAX_TOKENS, .help = "tokens of each reply"},
    {"random-range-ratio", FIELD(benchmark.shape.range_ratio), .max = 1,
     .help = "draw both lengths evenly from (1 - X) to (1 + X) times those"},
    {"random-prefix-len", FIELD(benchmark.shape.prefix_len), .max = PD_BENCH_MAX_TOKENS,
     .help = "shared tokens that go before each prompt"},
    {"num-prefixes", FIELD(benchmark.shape.n_prefixes), .preset = "1", .min = 1, .max = PD_BENCH_MAX_REQUESTS,
     .help = "how many different prefixes, used in turn"},
    {"seed", FIELD(benchmark.run.seed), .preset = "0", .help = "of prompts, lengths and arrival times"},
    {"num-warmups", FIELD(benchmark.n_warmups), .help = "requests to send first, unmeasured"},
    {0},
};

static const pd_flag load_flags[] = {
    {"max-concurrency", FIELD(benchmark.run.max_concurrency), .min = 1, .help = "the most requests in flight"},
    {"request-rate", FIELD(request_rate), .value_name = "X",
     .help = "requests a second; by default inf, which sends each as soon as it may"},
    {"burstiness", FIELD(benchmark.shape.burstiness), .preset = "1", .min = 0.01, .max = 1e6,
     .help = "1 is a Poisson process; less is burstier, more is steadier"},
    {0},
};

static const pd_flag trace_flags[] = {
    {"trace", FIELD(benchmark.trace_path), .value_name = "FILE", .help = "replay an Azure CSV or Mooncake JSONL trace"},
    {"speedup", FIELD(speedup), .value_name = "X", .help = "replay X times as fast; inf ignores the times"},
    {"trace-time-unit", FIELD(benchmark.trace.time_unit), .choices = "auto|s|ms|days", .preset = "auto",
     .help = "of timestamps that are plain numbers"},
    {"trace-date-order", FIELD(benchmark.trace.date_order), .choices = "auto|dmy|mdy", .preset = "auto",
     .help = "of dates such as 01/02/2024"},
    {"trace-block-size", FIELD(benchmark.trace.block_tokens), .preset = "512", .min = 1, .max = PD_BENCH_MAX_TOKENS,
     .help = "tokens that a hash id stands for"},
    {0},
};

static const pd_flag sampling_flags[] = {
    {"temperature", FIELD(temperature), .help = "0 is greedy. All of these are the server's choice by default"},
    {"top-p", FIELD(top_p), .help = "sample from the likeliest tokens that add up to X"},
    {"top-k", FIELD(top_k), .min = -1, .max = INT32_MAX, .help = "sample from the N likeliest tokens"},
    {"min-p", FIELD(min_p), .help = "drop tokens under X times as likely as the best"},
    {"presence-penalty", FIELD(presence_penalty), .min = -INFINITY, .help = "as in the OpenAI API"},
    {"frequency-penalty", FIELD(frequency_penalty), .min = -INFINITY, .help = "as in the OpenAI API"},
    {"repetition-penalty", FIELD(repetition_penalty), .help = "above 1 discourages repeats"},
    {"ignore-eos", FIELD(target.sampling.ignore_eos), .preset = "true", .help = "make each reply run to its length"},
    {"extra-body", FIELD(target.extra_body), .value_name = "JSON", .help = "further members for each HTTP request"},
    {0},
};

static const pd_flag limit_flags[] = {
    {"goodput", FIELD(goodput), .value_name = "NAME:MS", .takes_several = true,
     .help = "limits of a good request, of ttft, tpot, e2el and itl (its longest gap)"},
    {"sweep", FIELD(benchmark.sweep.enabled), .help = "find the highest rate or speed-up that meets the limits"},
    {"sweep-attainment", FIELD(benchmark.sweep.attainment), .preset = "0.99", .min = 0.01, .max = 1,
     .help = "the share of requests that must be good"},
    {"sweep-seconds", FIELD(benchmark.sweep.seconds), .preset = "10", .min = 0.01,
     .help = "how long each run sends for, unless --num-prompts is given"},
    {"sweep-tolerance", FIELD(benchmark.sweep.tolerance), .preset = "0.05", .min = 0.001,
     .help = "stop when the answer is known to this share"},
    {"sweep-max-runs", FIELD(benchmark.sweep.max_runs), .preset = "16", .min = 1, .max = PD_MAX_SWEEP_RUNS,
     .help = "stop after this many runs"},
    {0},
};

static const pd_flag result_flags[] = {
    {"json", FIELD(json), .value_name = "FILE", .help = "write the figures; - is standard output"},
    {"save-detailed", FIELD(benchmark.is_detailed), .help = "add each request's lengths and times to the JSON"},
    {"html", FIELD(html), .value_name = "FILE", .help = "write a page of plots"},
    {"overlay", FIELD(overlays), .value_name = "FILE", .takes_several = true, .help = "saved JSON to add to the page"},
    {"run", FIELD(runs), .preset = "true", .help = "with --no-run, only draw the overlays"},
    {"label", FIELD(benchmark.label), .help = "the run's name; the page joins runs of one name"},
    {"metric-percentiles", FIELD(percentiles), .value_name = "LIST", .preset = "50,90,95,99",
     .help = "percentiles to report; 99 always is"},
    {"disable-tqdm", FIELD(hides_progress), .alias = "quiet", .help = "show no progress"},
    {"dry-run", FIELD(is_dry_run), .help = "print the planned requests, and send nothing"},
    {0},
};

static const pd_flag vllm_flags[] = {
    {"base-url", FIELD(base_url), .value_name = "URL", .help = "in place of --url"},
    {"host", FIELD(host), .value_name = "HOST", .help = "with --port, in place of --url"},
    {"port", FIELD(port), .min = 1, .max = 65535, .help = "with --host, in place of --url"},
    {"backend", FIELD(backend), .choices = "openai|vllm|openai-chat", .help = "openai-chat picks the chat endpoint"},
    {"save-result", FIELD(saves_result), .help = "in place of --json, with the next two"},
    {"result-dir", FIELD(result_dir), .value_name = "FOLDER", .help = "by default the current one"},
    {"result-filename", FIELD(result_filename), .value_name = "NAME", .help = "by default made from the time"},
    {"dataset-name", FIELD(ignored), .choices = "random", .help = "the only one; see --trace"},
    {"percentile-metrics", FIELD(ignored), .value_name = "LIST", .help = "changes nothing: all are reported"},
    {"tokenizer", FIELD(ignored), .value_name = "NAME", .help = "changes nothing: none is needed"},
    {0},
};

const pd_flag_group pd_bench_flag_groups[] = {
    {"Server", pd_server_choice_flags, offsetof(pd_bench_flags, server)},
    {"Model", target_flags, 0},
    {"Requests", request_flags, 0},
    {"Load", load_flags, 0},
    {"Traces", trace_flags, 0},
    {"Sampling", sampling_flags, 0},
    {"Limits", limit_flags, 0},
    {"Results", result_flags, 0},
    {"As vllm bench serve spells them", vllm_flags, 0},
    {0},
};

static pd_status read_speed(const char *flag, const char *text, double *speed, pd_error *err) {
    char *end = NULL;
    *speed = strtod(text, &end);
    if (end != text && !*end && *speed >= 1e-9) return PD_OK;
    return pd_fail(err, PD_INVALID, "--%s must be a number above 0, or inf, not '%s'", flag, text);
}

static pd_status resolve_load(pd_bench_flags *flags, pd_error *err) {
    pd_benchmark_options *b = &flags->benchmark;
    const pd_workload_shape *shape = &b->shape;
    if (b->trace_path && (flags->request_rate || shape->burstiness != 1))
        return pd_fail(err, PD_INVALID, "a trace has its own times; use --speedup, not --request-rate or --burstiness");
    if (b->trace_path &&
        (shape->input_len != 1024 || shape->output_len != 128 || shape->range_ratio > 0 || shape->prefix_len))
        return pd_fail(err, PD_INVALID, "a trace has its own lengths, so the --random flags cannot apply");
    if (!b->trace_path && flags->speedup) return pd_fail(err, PD_INVALID, "--speedup needs --trace");
    if (shape->n_prefixes > 1 && !shape->prefix_len)
        return pd_fail(err, PD_INVALID, "--num-prefixes needs --random-prefix-len");
    b->run.speed = b->trace_path || b->sweep.enabled ? 1 : INFINITY;
    if (flags->speedup) PD_TRY(read_speed("speedup", flags->speedup, &b->run.speed, err));
    if (flags->request_rate) PD_TRY(read_speed("request-rate", flags->request_rate, &b->run.speed, err));
    if (b->sweep.enabled && isinf(b->run.speed)) return pd_fail(err, PD_INVALID, "--sweep cannot start from inf");
    if (b->sweep.enabled && !pd_latency_limits_any(&b->limits))
        return pd_fail(err, PD_INVALID, "--sweep needs limits, such as --goodput ttft:500 tpot:50");
    return PD_OK;
}

static pd_status read_limit(pd_str text, pd_latency_limits *limits, pd_error *err) {
    for (int i = 0; i < PD_N_LATENCIES; i++) {
        size_t length = strlen(pd_latency_names[i]);
        if (strncasecmp(text.data, pd_latency_names[i], length) != 0 || text.data[length] != ':') continue;
        char *end = NULL;
        limits->ms[i] = strtod(text.data + length + 1, &end);
        if (end == text.data + text.size && limits->ms[i] > 0 && isfinite(limits->ms[i])) return PD_OK;
    }
    return pd_fail(err, PD_INVALID,
                   "--goodput takes ttft, tpot, itl or e2el with milliseconds, as in ttft:500, not '%.*s'",
                   (int)text.size, text.data);
}

static pd_status read_limits(pd_text_list goodput, pd_latency_limits *limits, pd_error *err) {
    for (size_t i = 0; i < goodput.count; i++)
        for (const char *at = goodput.items[i]; *at; at += strspn(at, ", ")) {
            size_t size = strcspn(at, ", ");
            PD_TRY(read_limit((pd_str){at, size}, limits, err));
            at += size;
        }
    return PD_OK;
}

static void add_percentile(pd_benchmark_options *b, double percent) {
    for (size_t i = 0; i < b->n_percentiles; i++)
        if (b->percentiles[i] == percent) return;
    b->percentiles[b->n_percentiles++] = percent;
}

static pd_status read_percentiles(const char *text, pd_benchmark_options *b, pd_error *err) {
    for (const char *at = text; *at;) {
        char *end = NULL;
        double percent = strtod(at, &end);
        if (end == at || (*end && *end != ',') || !(percent >= 0 && percent <= 100) ||
            b->n_percentiles == PD_MAX_PERCENTILES - 1)
            return pd_fail(err, PD_INVALID, "--metric-percentiles takes up to %d numbers from 0 to 100, not '%s'",
                           PD_MAX_PERCENTILES - 1, text);
        add_percentile(b, percent);
        at = end + (*end == ',');
    }
    add_percentile(b, 99);
    return PD_OK;
}

#define OPTIONAL(field) \
    (target->sampling.field.given = flags->field.given, target->sampling.field.value = flags->field.value)

static void resolve_target(pd_bench_flags *flags, pd_bench_flag_text *text) {
    pd_target_options *target = &flags->target;
    const char *host = flags->host ? flags->host : "127.0.0.1";
    bool needs_brackets = strchr(host, ':') && host[0] != '[';
    snprintf(text->url, sizeof text->url, "http://%s%s%s:%u", needs_brackets ? "[" : "", host,
             needs_brackets ? "]" : "", flags->port ? flags->port : 8000);
    target->url = flags->base_url ? flags->base_url : flags->host || flags->port ? text->url : flags->server.url;
    target->api_key = flags->server.api_key;
    target->ca_file = flags->server.ca_file;
    target->timeout_ms = pd_server_choice_timeout_ms(&flags->server);
    if (!target->path && flags->backend && strcmp(flags->backend, "openai-chat") == 0)
        target->path = "/v1/chat/completions";
    target->sampling.struct_size = sizeof target->sampling;
    OPTIONAL(temperature);
    OPTIONAL(top_p);
    OPTIONAL(top_k);
    OPTIONAL(min_p);
    OPTIONAL(presence_penalty);
    OPTIONAL(frequency_penalty);
    OPTIONAL(repetition_penalty);
}

static pd_status resolve_results(pd_bench_flags *flags, pd_bench_flag_text *text, pd_error *err) {
    if (flags->overlays.count && !flags->html) return pd_fail(err, PD_INVALID, "--overlay needs --html");
    if (!flags->runs && !flags->overlays.count) return pd_fail(err, PD_INVALID, "--no-run needs --overlay");
    if (flags->saves_result || flags->result_dir || flags->result_filename) {
        if (flags->json) return pd_fail(err, PD_INVALID, "give --json or --save-result, not both");
        char name[64];
        struct tm local;
        strftime(name, sizeof name, "paged-bench-%Y%m%d-%H%M%S.json", localtime_r(&(time_t){time(NULL)}, &local));
        const char *file = flags->result_filename ? flags->result_filename : name;
        bool has_folder = flags->result_dir && file[0] != '/';
        if (snprintf(text->json, sizeof text->json, "%s%s%s", has_folder ? flags->result_dir : "",
                     has_folder ? "/" : "", file) >= (int)sizeof text->json)
            return pd_fail(err, PD_INVALID, "the result's path is too long");
        flags->json = text->json;
    }
    if (!flags->runs && flags->json) return pd_fail(err, PD_INVALID, "with --no-run there is no JSON to write");
    return PD_OK;
}

static pd_status check_attention(const pd_bench_flags *flags, pd_error *err) {
    bool samples = flags->temperature.given || flags->top_p.given || flags->top_k.given || flags->min_p.given ||
                   flags->presence_penalty.given || flags->frequency_penalty.given || flags->repetition_penalty.given;
    if (flags->target.attention && (samples || flags->target.text_prompts || flags->benchmark.shape.prefix_len))
        return pd_fail(err, PD_INVALID, "--attention excludes the sampling flags, --text-prompts and prefixes");
    return PD_OK;
}

pd_status pd_bench_flags_resolve(pd_bench_flags *flags, pd_bench_flag_text *text, pd_error *err) {
    PD_TRY(read_limits(flags->goodput, &flags->benchmark.limits, err));
    PD_TRY(read_percentiles(flags->percentiles, &flags->benchmark, err));
    PD_TRY(resolve_load(flags, err));
    PD_TRY(check_attention(flags, err));
    resolve_target(flags, text);
    return resolve_results(flags, text, err);
}
