#include "cli/serve_flags.h"

#include "base/log.h"
#include "base/math.h"

#include <string.h>

#define FIELD(member) PD_FIELD(pd_serve_options, member)
#define GIB (1024.0 * 1024 * 1024)
#define MAX_GIB 1e9
#define MAX_SECONDS 1e9
#define SESSION_SHARE 0.5
#define TEXT_FLAGS "--tokenizer, --chat-template and --default-chat-template-kwargs"

/* A CPU is near its full rate at this size, and a new request waits for the two steps that are ahead of it. */
enum { CPU_DECODE_STEP_TOKENS = 128 };

/* Flags whose choices fill an enum list them in that enum's order. */

const pd_flag pd_serve_operands[] = {
    {"MODEL", FIELD(model), .help = "a Hugging Face model: its folder, or its id on the hub"},
    {0},
};

static const pd_flag listening[] = {
    {"host", FIELD(host), .help = "the address to listen on", .value_name = "HOST", .preset = "127.0.0.1"},
    {"port", FIELD(port), .help = "for gRPC and HTTP alike; 0 picks a free one", .preset = "8000", .max = 65535},
    {"uds", FIELD(uds), .help = "listen on this Unix socket instead", .value_name = "PATH", .yields_to = "host|port"},
    {"ssl-certfile", FIELD(ssl_certfile), .help = "speak TLS, with this PEM certificate chain", .value_name = "FILE"},
    {"ssl-keyfile", FIELD(ssl_keyfile), .help = "its private key, if that is in another file", .value_name = "FILE"},
    {"api-key", FIELD(api_keys),
     .help = "keys, of which a client must send one; each has its own share and prefix cache", .value_name = "KEY",
     .takes_several = true},
    {"api-key-file", FIELD(api_key_file), .help = "more keys, one a line", .value_name = "FILE"},
    {"allowed-origins", FIELD(allowed_origins), .help = "an origin that browsers may call from, or *",
     .value_name = "ORIGIN"},
    {"log-level", FIELD(log_level), .help = "the least severe lines to log", .choices = "debug|info|warning|error",
     .preset = "info"},
    {"log-format", FIELD(log_format), .help = "json also logs a line for each request", .choices = "text|json",
     .preset = "text"},
    {"disable-uvicorn-access-log", FIELD(no_access_log), .help = "leave those lines out"},
    {0},
};

static const pd_flag model[] = {
    {"model", FIELD(model_flag), .help = "another way to give MODEL", .value_name = "MODEL", .yields_to = "MODEL"},
    {"revision", FIELD(revision), .help = "a branch, tag or commit on the hub", .value_name = "REVISION"},
    {"download-dir", FIELD(download_dir), .help = "in place of the Hugging Face cache", .value_name = "DIR"},
    {"served-model-name", FIELD(served_names), .value_name = "NAME", .takes_several = true,
     .help = "the names that clients use, if not MODEL; replies carry the first"},
    {"max-model-len", FIELD(loading.max_seq_tokens), .min = 1, .max = PD_MAX_POSITIONS, .zero_words = "auto|-1",
     .help = "tokens in a prompt and its reply; by default, or with auto, the model's context, or what the pool holds"},
    {"load-format", FIELD(load_format), .help = "dummy makes random weights from config.json alone",
     .choices = "auto|safetensors|dummy", .preset = "auto"},
    {"quantization", FIELD(quantization), .alias = "q", .choices = "fp8|compressed-tensors",
     .help = "fp8 rounds the weights as they load; an FP8 checkpoint needs no flag"},
    {"seed", FIELD(loading.dummy_seed), .help = "of the dummy weights", .preset = "0"},
    {"generation-config", FIELD(generation_config), .choices = "auto|vllm", .preset = "auto",
     .help = "auto takes sampling defaults from generation_config.json, vllm leaves them neutral"},
    {"override-generation-config", FIELD(sampling_defaults), .value_name = "JSON",
     .help = "other sampling defaults, such as '{\"temperature\": 0.6}'"},
    {"tokenizer", FIELD(tokenizer), .help = "another model, to take the tokenizer and chat template from",
     .value_name = "MODEL"},
    {"skip-tokenizer-init", FIELD(skip_tokenizer), .help = "take and give only token ids"},
    {"chat-template", FIELD(chat_template), .help = "in place of the model's", .value_name = "FILE"},
    {"default-chat-template-kwargs", FIELD(template_defaults), .value_name = "JSON",
     .help = "variables for the chat template, unless a request sets them"},
    {"escape-special-tokens", FIELD(escape_special_tokens), .help = "text in messages never becomes a special token"},
    {"tool-call-parser", FIELD(tool_call_parser), .value_name = "NAME",
     .help = "hermes, llama3_json or none; by default inferred from the template"},
    {"reasoning-parser", FIELD(reasoning_parser), .value_name = "NAME",
     .help = "qwen3, deepseek_r1 or none; by default inferred from the template"},
    {0},
};

static const pd_flag device[] = {
    {"device", FIELD(loading.device), .help = "auto takes a GPU if one works", .choices = "auto|cpu|cuda",
     .preset = "auto"},
    {"dtype", FIELD(dtype), .choices = "auto|bfloat16|float16|half|float32|float", .preset = "auto",
     .help = "of the KV pool, and of a GPU's weights and activations; float32 needs the CPU"},
    {"attention-backend", FIELD(loading.attention), .help = "auto takes the faster for each shape",
     .choices = "auto|cudnn|native", .preset = "auto"},
    {"threads", FIELD(loading.n_threads), .help = "by default one per usable core", .min = 1, .max = 1024},
    {"plan-dir", FIELD(plan_dir), .value_name = "DIR",
     .help = "where attention plans are kept; by default paged/plans in the user's cache folder"},
    {"enforce-eager", FIELD(loading.eager), .help = "record no CUDA graphs: a quicker start and slower steps"},
    {0},
};

static const pd_flag batching[] = {
    {"max-num-seqs", FIELD(loading.max_seqs), .help = "sequences that run at once; by default 256", .min = 1,
     .max = 1 << 14},
    {"max-num-batched-tokens", FIELD(loading.max_step_tokens), .min = 1, .max = 1 << 18,
     .help = "tokens in a step; by default 512 on the CPU, and on a GPU 8192"},
    {"decode-step-tokens", FIELD(decode_step_tokens), .min = 1, .max = 1 << 18,
     .help = "the same while streams decode, if less; by default 2048 on a GPU and 128 on a CPU"},
    {"deterministic", FIELD(loading.deterministic),
     .help = "the same bits whatever the batch; for dense models without FP8 or speculation"},
    {"max-queued-requests", FIELD(max_queued_requests), .help = "requests that may wait; more get 429",
     .max = INT32_MAX},
    {"max-queued-tokens", FIELD(max_queued_tokens), .help = "prompt tokens that may wait", .min = 1},
    {"speculative-config", FIELD(speculative_config), .value_name = "JSON",
     .help = "speculative decoding, such as {\"method\": \"ngram\", \"num_speculative_tokens\": 4}"},
    {0},
};

static const pd_flag pool[] = {
    {"block-size", FIELD(loading.page_tokens), .help = "tokens in a page, a power of two", .preset = "64", .min = 1,
     .max = 4096},
    {"gpu-memory-utilization", FIELD(loading.memory_fraction), .preset = "0.9", .min = 0.001, .max = 1,
     .help = "the share of a GPU's memory for the model and the pool together"},
    {"kv-cache-tokens", FIELD(loading.pool_tokens), .min = 1, .max = 1e12,
     .help = "the pool's size, whatever the share above; on the CPU the default is what 4 GiB hold"},
    {"kv-cache-dtype", FIELD(kv_cache_dtype), .help = "fp8 holds twice the tokens of a 16-bit type",
     .choices = "auto|fp8|fp8_e4m3", .preset = "auto"},
    {"enable-prefix-caching", FIELD(prefix_caching), .help = "reuse the pages of equal prefixes", .preset = "true"},
    {"kv-host-gib", FIELD(kv_host_gib), .help = "host memory for cached pages", .max = MAX_GIB},
    {"kv-disk-dir", FIELD(kv_disk_dir), .help = "a folder for cached pages, which outlive a restart",
     .value_name = "DIR"},
    {"kv-disk-gib", FIELD(kv_disk_gib), .help = "the most that folder may hold", .min = 1e-9, .max = MAX_GIB},
    {0},
};

#define SECONDS .value_name = "SECONDS", .min = 0.001, .max = MAX_SECONDS

static const pd_flag sessions[] = {
    {"attention-only", FIELD(loading.weightless), .help = "serve only attention: load no weights and no tokenizer"},
    {"attention-pool-share", FIELD(session_share), .max = 1,
     .help = "of the KV pool, for sessions; by default 0.5, or 1 with --attention-only; 0 turns the service off"},
    {"max-attention-sessions", FIELD(max_sessions), .help = "open at once", .preset = "4096", .min = 1, .max = 1 << 20},
    {"attention-idle-timeout", FIELD(session_timeout_s), .help = "a session without calls is then closed",
     .preset = "600", SECONDS},
    {0},
};

static const pd_flag limits[] = {
    {"max-connections", FIELD(limits.max_connections), .help = "open at once", .min = 1},
    {"max-streams", FIELD(limits.max_streams), .help = "of one HTTP/2 connection", .min = 1, .max = INT32_MAX},
    {"max-header-bytes", FIELD(limits.max_header_bytes), .help = "of one request", .min = 1024, .max = INT32_MAX},
    {"max-body-bytes", FIELD(limits.max_body_bytes), .help = "of one body or gRPC message", .min = 1, .max = INT32_MAX},
    {"max-bytes-in-flight", FIELD(limits.max_bytes_in_flight), .help = "of all buffered requests and replies",
     .min = 1},
    {"header-timeout", FIELD(limits.header_timeout_s), .help = "for a request's headers, and for silence in its body",
     SECONDS},
    {"stall-timeout", FIELD(limits.stall_timeout_s), .help = "for a client that has stopped reading", SECONDS},
    {"idle-timeout", FIELD(limits.idle_timeout_s), .help = "for a connection without requests", SECONDS},
    {"queue-timeout", FIELD(limits.queue_timeout_s), .help = "for a request to leave the queue; then it gets 429",
     SECONDS},
    {"watchdog-timeout", FIELD(limits.watchdog_s), .help = "/livez fails when a step takes longer", SECONDS},
    {"shutdown-delay", FIELD(limits.drain_delay_s), .value_name = "SECONDS", .max = MAX_SECONDS,
     .help = "after SIGTERM, fail readiness but go on serving, until load balancers have noticed"},
    {"shutdown-timeout", FIELD(shutdown_timeout), .help = "for running requests, after SIGTERM and that delay",
     .value_name = "SECONDS", .max = MAX_SECONDS},
    {0},
};

static const pd_flag accepted[] = {
    {"tensor-parallel-size", FIELD(tensor_parallel_size), .help = "only 1", .alias = "tp", .min = 1},
    {"pipeline-parallel-size", FIELD(pipeline_parallel_size), .help = "only 1", .alias = "pp", .min = 1},
    {"data-parallel-size", FIELD(data_parallel_size), .help = "only 1", .alias = "dp", .min = 1},
    {"trust-remote-code", FIELD(ignored_switch), .help = "no code from a checkpoint is ever run"},
    {"enable-auto-tool-choice", FIELD(ignored_switch), .help = "always on"},
    {"enable-chunked-prefill", FIELD(chunked_prefill), .help = "always on", .preset = "true"},
    {"async-scheduling", FIELD(ignored_switch), .help = "always on"},
    {"enable-prompt-tokens-details", FIELD(ignored_switch), .help = "always on"},
    {"enable-request-id-headers", FIELD(ignored_switch), .help = "always on"},
    {"enable-tokenizer-info-endpoint", FIELD(ignored_switch), .help = "always on"},
    {"scheduling-policy", FIELD(ignored_text), .help = "a request's priority always counts",
     .choices = "fcfs|priority"},
    {"max-logprobs", FIELD(ignored_number), .help = "only 20", .value_name = "N", .min = PD_MAX_TOP_LOGPROBS,
     .max = PD_MAX_TOP_LOGPROBS},
    {"tokenizer-mode", FIELD(ignored_text), .help = "tokenizer.json is read", .choices = "auto|hf"},
    {"runner", FIELD(ignored_text), .help = "models only generate", .choices = "auto|generate", .alias = "task"},
    {"language-model-only", FIELD(ignored_switch), .help = "always on"},
    {"distributed-executor-backend", FIELD(ignored_text), .help = "a daemon is one process", .choices = "uni|mp"},
    {"disable-custom-all-reduce", FIELD(ignored_switch), .help = "a daemon drives one GPU"},
    {"disable-log-requests", FIELD(ignored_switch), .help = "prompts are never logged"},
    {"uvicorn-log-level", FIELD(ignored_text), .help = "see --log-level", .value_name = "LEVEL"},
    {"disable-log-stats", FIELD(ignored_switch), .help = "statistics are only in /metrics"},
    {"swap-space", FIELD(ignored_number), .help = "preempted requests are recomputed"},
    {0},
};

static const pd_flag refused[] = {
    {"enable-lora", FIELD(lora), .help = "LoRA adapters"},
    {"enable-log-requests", FIELD(log_requests), .help = "prompts in the log"},
    {0},
};

const pd_flag_group pd_serve_flag_groups[] = {
    {.title = "Listening", .flags = listening},
    {.title = "Model", .flags = model},
    {.title = "Device", .flags = device},
    {.title = "Batching", .flags = batching},
    {.title = "KV pool", .flags = pool},
    {.title = "The Attention service", .flags = sessions},
    {.title = "Limits on clients (docs/operations.md has the defaults)", .flags = limits},
    {.title = "Accepted for vLLM's sake", .flags = accepted},
    {.title = "Not supported", .flags = refused},
    {0},
};

static pd_status read_speculation(const pd_serve_options *options, pd_speculation_config *out, pd_error *err) {
    if (!options->speculative_config) return PD_OK;
    pd_status status = pd_speculation_config_parse(options->speculative_config, out, err);
    if (status != PD_OK) pd_error_prefix(err, "--speculative-config");
    return status;
}

/* Leaves `*out` NULL for a flag that was not given. */
static pd_status read_json_flag(const char *flag, const char *text, json_t **out, pd_error *err) {
    if (!text) return PD_OK;
    pd_status status = pd_gen_parse_json(pd_str_of(text), out, err);
    if (status == PD_OK && !json_is_object(*out)) status = pd_fail(err, PD_INVALID, "not a JSON object");
    if (status != PD_OK) pd_error_prefix(err, "%s", flag);
    return status;
}

pd_status pd_serve_override_sampling(const pd_serve_options *options, pd_generation_defaults *out, pd_error *err) {
    static const char flag[] = "--override-generation-config";
    json_t *values = NULL;
    pd_status status = read_json_flag(flag, options->sampling_defaults, &values, err);
    if (status == PD_OK && values && (status = pd_generation_defaults_override(out, values, err)) != PD_OK)
        pd_error_prefix(err, "%s", flag);
    json_decref(values);
    return status;
}

pd_status pd_serve_template_defaults(const pd_serve_options *options, json_t **out, pd_error *err) {
    return read_json_flag("--default-chat-template-kwargs", options->template_defaults, out, err);
}

/* They are read again when they are needed, which may be a long download later. */
static pd_status check_json_flags(const pd_serve_options *options, pd_error *err) {
    PD_TRY(read_speculation(options, &(pd_speculation_config){0}, err));
    PD_TRY(pd_serve_override_sampling(options, &(pd_generation_defaults){.top_p = 1, .repetition_penalty = 1}, err));
    json_t *variables = NULL;
    pd_status status = pd_serve_template_defaults(options, &variables, err);
    json_decref(variables);
    return status;
}

pd_status pd_serve_check_options(const pd_serve_options *options, pd_error *err) {
    bool has_tier = options->kv_host_gib > 0 || options->kv_disk_dir;
    uint32_t page_tokens = options->loading.page_tokens;
    bool wants_text = options->tokenizer || options->chat_template || options->template_defaults;
    bool lacks_model = !options->model && !options->model_flag;
    const struct {
        bool applies;
        const char *message;
    } refusals[] = {
        {lacks_model && (options->api_keys.count > 1 || options->served_names.count > 1),
         "MODEL is missing: put it before --api-key and --served-model-name, which take every word up to the next flag"},
        {lacks_model, "MODEL is missing"},
        {options->model && options->model_flag, "give MODEL or --model, not both"},
        {options->speculative_config && options->loading.deterministic,
         "--deterministic excludes --speculative-config"},
        {options->loading.weightless && (has_tier || options->quantization || options->speculative_config),
         "--attention-only excludes --kv-host-gib, --kv-disk-dir, --quantization and --speculative-config"},
        {options->loading.weightless && options->session_share.given && options->session_share.value == 0,
         "--attention-only needs an --attention-pool-share above 0"},
        {options->lora, "--enable-lora is not supported: merge the adapter into the weights"},
        {options->log_requests, "--enable-log-requests is not supported: prompts are never logged"},
        {options->ssl_keyfile && !options->ssl_certfile, "--ssl-keyfile needs --ssl-certfile"},
        {options->tensor_parallel_size > 1, "--tensor-parallel-size above 1 is not supported: a daemon drives one GPU"},
        {options->pipeline_parallel_size > 1, "--pipeline-parallel-size above 1 is not supported"},
        {options->data_parallel_size > 1, "--data-parallel-size above 1 is not supported: run a daemon per GPU"},
        {!options->chunked_prefill, "--no-enable-chunked-prefill is not supported: raise --max-num-batched-tokens"},
        {(page_tokens & (page_tokens - 1)) != 0, "--block-size must be a power of two"},
        {has_tier && !options->prefix_caching, "--kv-host-gib and --kv-disk-dir need prefix caching"},
        {options->kv_disk_gib > 0 && !options->kv_disk_dir, "--kv-disk-gib needs --kv-disk-dir"},
        {options->skip_tokenizer && wants_text, "--skip-tokenizer-init excludes " TEXT_FLAGS},
        {options->loading.weightless && wants_text, "--attention-only excludes " TEXT_FLAGS},
    };
    for (size_t i = 0; i < PD_COUNT(refusals); i++)
        if (refusals[i].applies) return pd_fail(err, PD_INVALID, "%s", refusals[i].message);
    for (size_t i = 0; i < options->served_names.count; i++)
        if (!*options->served_names.items[i]) return pd_fail(err, PD_INVALID, "--served-model-name cannot be empty");
    pd_reply_format format;
    if (options->tool_call_parser) PD_TRY(pd_tool_format_parse(options->tool_call_parser, &format.tools, err));
    if (options->reasoning_parser) PD_TRY(pd_reasoning_format_parse(options->reasoning_parser, &format.reasoning, err));
    return check_json_flags(options, err);
}

const char *pd_serve_model_name(const pd_serve_options *options) {
    return options->model ? options->model : options->model_flag;
}

static bool is(const char *value, const char *word) { return strcmp(value, word) == 0; }

pd_model_options pd_serve_model_options(const pd_serve_options *options) {
    pd_model_options out = options->loading;
    const char *dtype = options->dtype;
    out.dummy_weights = is(options->load_format, "dummy");
    out.has_dtype = !is(dtype, "auto");
    out.dtype = is(dtype, "bfloat16") ? PD_BF16 : is(dtype, "float16") || is(dtype, "half") ? PD_F16 : PD_F32;
    out.fp8_kv = !is(options->kv_cache_dtype, "auto");
    if (options->quantization)
        out.quantization = is(options->quantization, "fp8") ? PD_QUANTIZATION_FP8 : PD_QUANTIZATION_STORED;
    out.fingerprinted = options->kv_disk_dir != NULL;
    return out;
}

pd_status pd_serve_engine_config(const pd_serve_options *options, pd_device_kind kind, pd_engine_config *out,
                                 pd_error *err) {
    pd_engine_config config = pd_engine_default_config();
    config.prefix_caching = options->prefix_caching;
    config.n_tenants = (uint32_t)PD_MAX(options->api_keys.count, 1);
    if (kind == PD_DEVICE_CPU) config.decode_step_tokens = CPU_DECODE_STEP_TOKENS;
    if (options->decode_step_tokens.given) config.decode_step_tokens = (uint32_t)options->decode_step_tokens.value;
    if (options->max_queued_requests.given) config.max_queued_requests = (uint32_t)options->max_queued_requests.value;
    if (options->max_queued_tokens.given) config.max_queued_tokens = (uint64_t)options->max_queued_tokens.value;
    config.host_tier_bytes = (uint64_t)(options->kv_host_gib * GIB);
    config.disk_dir = options->kv_disk_dir;
    if (options->kv_disk_gib > 0) config.disk_tier_bytes = (uint64_t)(options->kv_disk_gib * GIB);
    config.sessions = (pd_sessions_config){.pool_share = options->loading.weightless ? 1 : SESSION_SHARE,
                                           .max_sessions = options->max_sessions,
                                           .idle_timeout_s = options->session_timeout_s};
    if (options->session_share.given) config.sessions.pool_share = options->session_share.value;
    *out = config;
    return read_speculation(options, &out->speculation, err);
}

pd_server_config pd_serve_server_config(const pd_serve_options *options) {
    pd_server_config config = pd_server_default_config();
    config.host = options->host;
    config.port = (uint16_t)options->port;
    config.uds_path = options->uds;
    config.tls_chain_file = options->ssl_certfile;
    config.tls_key_file = options->ssl_keyfile ? options->ssl_keyfile : options->ssl_certfile;
    config.api_keys = options->api_keys.items;
    config.n_api_keys = options->api_keys.count;
    config.allowed_origins = options->allowed_origins.items;
    config.n_allowed_origins = options->allowed_origins.count;
    config.log_requests = options->log_format == PD_LOG_JSON && !options->no_access_log;
#define OVERRIDE(limit) \
    if (options->limits.limit > 0) config.limits.limit = options->limits.limit
    OVERRIDE(max_connections);
    OVERRIDE(max_streams);
    OVERRIDE(max_header_bytes);
    OVERRIDE(max_body_bytes);
    OVERRIDE(max_bytes_in_flight);
    OVERRIDE(header_timeout_s);
    OVERRIDE(stall_timeout_s);
    OVERRIDE(idle_timeout_s);
    OVERRIDE(queue_timeout_s);
    OVERRIDE(watchdog_s);
    OVERRIDE(drain_delay_s);
#undef OVERRIDE
    if (options->shutdown_timeout.given) config.limits.drain_timeout_s = options->shutdown_timeout.value;
    return config;
}
