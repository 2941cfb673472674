/* The flags of `paged serve`, and the configuration of each layer that follows from them. */
#ifndef PD_CLI_SERVE_FLAGS_H
#define PD_CLI_SERVE_FLAGS_H

#include "cli/flags.h"
#include "engine/engine.h"
#include "model/model.h"
#include "server/server.h"

/* A number that is zero, or not `given`, leaves its layer's default in place. */
typedef struct {
    const char *host, *uds, *ssl_certfile, *ssl_keyfile, *api_key_file;
    uint32_t port;
    pd_text_list api_keys, allowed_origins;
    uint32_t log_level, log_format;
    bool no_access_log;

    const char *model, *model_flag, *revision, *download_dir;
    pd_text_list served_names;
    const char *load_format, *generation_config, *sampling_defaults;
    const char *tokenizer, *chat_template, *template_defaults, *tool_call_parser, *reasoning_parser;
    bool escape_special_tokens, skip_tokenizer;

    pd_model_options loading;
    const char *dtype, *kv_cache_dtype, *quantization, *plan_dir;

    bool prefix_caching;
    const char *speculative_config;
    pd_optional_int decode_step_tokens, max_queued_requests, max_queued_tokens;
    double kv_host_gib, kv_disk_gib;
    const char *kv_disk_dir;

    pd_optional_real session_share;
    uint32_t max_sessions;
    double session_timeout_s;

    pd_server_limits limits;
    pd_optional_real shutdown_timeout;

    /* vLLM's, which change nothing here or are refused */
    bool ignored_switch, chunked_prefill, lora, log_requests;
    double ignored_number;
    uint32_t tensor_parallel_size, pipeline_parallel_size, data_parallel_size;
    const char *ignored_text;
} pd_serve_options;

extern const pd_flag pd_serve_operands[];
extern const pd_flag_group pd_serve_flag_groups[];

/* Refuses features that we lack, malformed JSON, and flags that contradict each other. */
pd_status pd_serve_check_options(const pd_serve_options *options, pd_error *err);

/* MODEL, however it was given. */
const char *pd_serve_model_name(const pd_serve_options *options);
/* All but the folders. */
pd_model_options pd_serve_model_options(const pd_serve_options *options);
/* All but the attender. */
pd_status pd_serve_engine_config(const pd_serve_options *options, pd_device_kind kind, pd_engine_config *out,
                                 pd_error *err);
pd_server_config pd_serve_server_config(const pd_serve_options *options);
pd_status pd_serve_override_sampling(const pd_serve_options *options, pd_generation_defaults *out, pd_error *err);
/* Leaves `*out` NULL without the flag. The caller releases it in any case. */
pd_status pd_serve_template_defaults(const pd_serve_options *options, json_t **out, pd_error *err);

#endif
