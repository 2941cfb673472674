#include "cli/serve_load.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "cli/progress.h"
#include "model/weightless.h"

#include <stdlib.h>

static pd_status find_folders(pd_served_model *served, bool skip_weights, pd_error *err) {
    const pd_serve_options *options = served->options;
    pd_hub_options hub = {.revision = options->revision,
                          .cache_dir = options->download_dir,
                          .skip_weights = skip_weights,
                          .on_progress = pd_show_download};
    PD_TRY(pd_hub_resolve(pd_serve_model_name(options), &hub, &served->folder, err));
    if (!options->tokenizer) return PD_OK;
    hub.revision = NULL;
    hub.skip_weights = true;
    return pd_hub_resolve(options->tokenizer, &hub, &served->tokenizer_folder, err);
}

static pd_status load_text(pd_served_model *served, pd_error *err) {
    const pd_serve_options *options = served->options;
    if (options->skip_tokenizer || options->loading.weightless) return PD_OK;
    const char *folder = options->tokenizer ? served->tokenizer_folder.data : served->folder.data;
    uint64_t start_ns = pd_now_ns();
    pd_status status = pd_tokenizer_load(folder, &served->tokenizer, err);
    if (status == PD_NOT_FOUND && !options->tokenizer && !options->chat_template) {
        pd_log_warning("%s has no tokenizer.json: requests must give token ids, and replies have no text", folder);
        return PD_OK;
    }
    PD_TRY(status);
    status = pd_chat_template_load(folder, options->chat_template, &served->chat_template, err);
    pd_log_debug("tokenizer and chat template loaded in %.3f s", pd_seconds_since(start_ns));
    if (status != PD_NOT_FOUND || options->chat_template) return status;
    pd_log_info("the model has no chat template: chat requests need --chat-template");
    return PD_OK;
}

typedef struct {
    pd_served_model *served;
    pd_status status;
    pd_error err;
} text_job;

static void *run_text_job(void *context) {
    text_job *job = context;
    job->status = load_text(job->served, &job->err);
    return NULL;
}

/* Leaves `dir` empty for a user without a home. */
static void find_plan_dir(const pd_serve_options *options, pd_buf *dir) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (options->plan_dir)
        pd_buf_puts(dir, options->plan_dir);
    else if (cache && cache[0] == '/')
        pd_buf_printf(dir, "%s/paged/plans", cache);
    else if (home && home[0])
        pd_buf_printf(dir, "%s/.cache/paged/plans", home);
}

/* A large tokenizer takes a good part of a second, which the device spends on the weights. */
static pd_status load_model_and_text(pd_served_model *served, const pd_model_config *config, pd_model_options options,
                                     pd_error *err) {
    text_job job = {.served = served};
    pthread_t thread;
    bool threaded = pd_thread_start(&thread, "paged-load-text", run_text_job, &job, NULL) == PD_OK;
    if (!threaded) run_text_job(&job);

    pd_buf plan_dir = {0};
    find_plan_dir(served->options, &plan_dir);
    options.plan_dir = plan_dir.size ? plan_dir.data : NULL;
    options.folder = served->folder.data;
    pd_status status = pd_model_load(config, &options, &served->model, err);
    pd_buf_free(&plan_dir);

    if (threaded) pthread_join(thread, NULL);
    return status != PD_OK || job.status == PD_OK ? status : pd_fail(err, job.status, "%s", job.err.message);
}

static pd_status start_engine(pd_served_model *served, pd_error *err) {
    pd_stepper *stepper = pd_model_stepper(served->model);
    const pd_step_limits *limits = &stepper->limits;
    uint32_t fitting = pd_engine_fitting_tokens(&stepper->layout, limits);
    if (fitting < served->options->loading.max_seq_tokens)
        return pd_fail(err, PD_INVALID,
                       "--max-model-len %u does not fit: the KV pool holds a sequence of %u tokens; lower it, or raise "
                       "--kv-cache-tokens or --gpu-memory-utilization",
                       limits->max_seq_tokens, fitting);
    if (fitting < limits->max_seq_tokens)
        pd_log_info("--max-model-len shrank from %u to %u to fit the KV pool", limits->max_seq_tokens, fitting);
    pd_log_info("limits: a context of %u tokens, and %u sequences and %u tokens in a step", fitting, limits->max_seqs,
                limits->max_tokens);
    pd_engine_config config;
    PD_TRY(pd_serve_engine_config(served->options, pd_model_device_kind(served->model), &config, err));
    if (config.sessions.pool_share > 0) config.sessions.attender = pd_model_attender(served->model);
    if (served->options->loading.weightless) PD_TRY(pd_attender_warm_up(config.sessions.attender, err));
    return pd_engine_new(stepper, &config, &served->engine, err);
}

static pd_status read_sampling_defaults(const pd_served_model *served, uint32_t vocab_size, pd_generation_defaults *out,
                                        pd_error *err) {
    bool only_eos = pd_str_is(pd_str_of(served->options->generation_config), "vllm");
    PD_TRY(pd_generation_defaults_read(served->folder.data, vocab_size, only_eos, out, err));
    return pd_serve_override_sampling(served->options, out, err);
}

static pd_status add_template_defaults(const pd_served_model *served, pd_error *err) {
    json_t *variables = NULL;
    pd_status status = pd_serve_template_defaults(served->options, &variables, err);
    if (status == PD_OK && variables)
        status = served->chat_template
                     ? pd_chat_template_add_defaults(served->chat_template, variables, err)
                     : pd_fail(err, PD_INVALID, "--default-chat-template-kwargs needs a chat template");
    json_decref(variables);
    return status;
}

static pd_status choose_reply_format(const pd_served_model *served, pd_reply_format *out, pd_error *err) {
    const pd_serve_options *options = served->options;
    if (!served->chat_template) return PD_OK;
    *out = pd_chat_template_reply_format(served->chat_template);
    if (options->tool_call_parser) PD_TRY(pd_tool_format_parse(options->tool_call_parser, &out->tools, err));
    if (options->reasoning_parser) PD_TRY(pd_reasoning_format_parse(options->reasoning_parser, &out->reasoning, err));
    pd_log_info("chat: tool-call parser %s, reasoning parser %s", pd_tool_format_name(out->tools),
                pd_reasoning_format_name(out->reasoning));
    return PD_OK;
}

pd_status pd_served_model_load(void *context, pd_generator_config *out, pd_error *err) {
    pd_served_model *served = context;
    const pd_serve_options *options = served->options;
    pd_model_options model_options = pd_serve_model_options(options);
    pd_model_config config;
    PD_TRY(find_folders(served, model_options.dummy_weights || model_options.weightless, err));
    if (model_options.weightless) {
        PD_TRY(pd_weightless_config_read(served->folder.data, &config, err));
    } else {
        PD_TRY(pd_model_config_read(served->folder.data, &config, err));
        PD_TRY(read_sampling_defaults(served, config.vocab_size, &out->defaults, err));
    }
    PD_TRY(load_model_and_text(served, &config, model_options, err));
    PD_TRY(add_template_defaults(served, err));
    PD_TRY(choose_reply_format(served, &out->reply_format, err));
    PD_TRY(start_engine(served, err));

    int32_t eos = served->tokenizer ? pd_tokenizer_eos(served->tokenizer) : -1;
    if (eos >= 0 && (uint32_t)eos < config.vocab_size) pd_generation_defaults_add_eos(&out->defaults, eos);
    out->engine = served->engine;
    out->tokenizer = served->tokenizer;
    out->chat_template = served->chat_template;
    out->escape_special_tokens = options->escape_special_tokens;
    out->attention_only = model_options.weightless;
    out->root = served->default_name = pd_serve_model_name(options);
    out->names = options->served_names.count ? options->served_names.items : &served->default_name;
    out->n_names = options->served_names.count ? options->served_names.count : 1;
    out->vocab_size = config.vocab_size;
    out->prefix_caching = options->prefix_caching;
    out->kv_type_name = pd_dtype_name(pd_model_kv_type(served->model));
    return PD_OK;
}

void pd_served_model_free(pd_served_model *served) {
    pd_engine_free(served->engine);
    pd_model_free(served->model);
    if (served->chat_template) pd_chat_template_free(served->chat_template);
    if (served->tokenizer) pd_tokenizer_free(served->tokenizer);
    pd_buf_free(&served->tokenizer_folder);
    pd_buf_free(&served->folder);
}
