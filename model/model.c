#include "model/model.h"

#include "base/clock.h"
#include "base/log.h"
#include "model/family.h"
#include "model/fingerprint.h"
#include "model/runner.h"
#include "model/sizing.h"
#include "model/weightless.h"

#include <stdlib.h>

enum { DEFAULT_PAGE_TOKENS = 64 };

struct pd_model {
    pd_network network;
    pd_runner *runner;
    pd_stepper idle_stepper; /* without weights */
    pd_attender *attender;
    pd_step_limits limits;
    uint64_t free_bytes_at_start;
    uint64_t phase_start_ns;
};

static void end_phase(pd_model *model, const char *what) {
    pd_log_debug("%s in %.3f s", what, pd_seconds_since(model->phase_start_ns));
    model->phase_start_ns = pd_now_ns();
}

static pd_status open_device(pd_model *model, const pd_model_options *options, pd_error *err) {
    pd_dtype stored = model->network.config.dtype;
    pd_dtype narrow = stored == PD_F32 ? PD_BF16 : stored;
    pd_device_config config = {.kind = options->device,
                               .dtype = options->has_dtype ? options->dtype : narrow,
                               .n_threads = options->n_threads,
                               .deterministic = options->deterministic};
    PD_TRY(pd_device_open(&config, &model->network.device, err));
    pd_device *device = model->network.device;
    pd_log_info("device: %s (%s)", device->description, device->reason);
    uint64_t total_bytes;
    device->ops->memory(device, &model->free_bytes_at_start, &total_bytes);
    return pd_size_steps(&model->network.config, options, device->kind, &model->limits, err);
}

static pd_dtype choose_kv_type(const pd_network *network, const pd_model_options *options) {
    if (options->fp8_kv) return PD_FP8_E4M3;
    if (network->device->kind != PD_DEVICE_CPU) return network->device->activation_type;
    return options->has_dtype ? options->dtype : network->config.dtype;
}

static void plan_pool(pd_model *model, const pd_model_options *options) {
    pd_network *network = &model->network;
    pd_kv_memory_plan(&network->kv, &network->config, choose_kv_type(network, options),
                      options->page_tokens ? options->page_tokens : DEFAULT_PAGE_TOKENS, model->limits.max_seq_tokens);
}

static pd_status start_attention(pd_model *model, const pd_model_options *options, pd_error *err) {
    pd_network *network = &model->network;
    plan_pool(model, options);
    pd_attn_config config = {
        .choice = options->deterministic ? PD_ATTN_NATIVE : options->attention,
        .kv = network->kv.format,
        .n_q_heads = network->config.n_q_heads,
        .scale = network->config.attention_scale,
        .n_groups = network->kv.layout.n_groups,
        .max_seqs = model->limits.max_seqs,
        .max_rows = model->limits.max_tokens,
        .max_keys = model->limits.max_seq_tokens,
        .plan_dir = options->plan_dir,
    };
    for (uint32_t group = 0; group < config.n_groups; group++)
        config.windows[group] = network->kv.layout.windows[group];
    return pd_attn_new(network->device, &config, &network->attention, err);
}

static pd_status allocate_pool(pd_model *model, const pd_model_options *options, pd_error *err) {
    pd_device *device = model->network.device;
    pd_kv_memory *kv = &model->network.kv;
    pd_memory_use memory = {0};
    device->ops->memory(device, &memory.free_bytes, &memory.total_bytes);
    if (model->free_bytes_at_start > memory.free_bytes)
        memory.used_bytes = model->free_bytes_at_start - memory.free_bytes;
    uint64_t n_pages = 0;
    PD_TRY(pd_size_pool(&kv->layout, options, device->kind, memory, &n_pages, err));
    double gib = (double)n_pages * (double)kv->layout.page_bytes / (1 << 30);
    pd_status status = pd_kv_memory_allocate(kv, device, n_pages, err);
    if (status != PD_OK) {
        pd_error_prefix(err, "cannot allocate a KV pool of %.2f GiB", gib);
        return status;
    }
    size_t n_tokens = (size_t)((kv->layout.n_pages - 1) / kv->layout.n_groups) * kv->layout.page_tokens;
    pd_log_info("KV pool: %zu tokens in %u pages of %u, %s, %.2f GiB", n_tokens, kv->layout.n_pages - 1,
                kv->layout.page_tokens, pd_dtype_name(kv->format.type), gib);
    return PD_OK;
}

static pd_status add_attender(pd_model *model, const pd_model_options *options, pd_error *err) {
    static const pd_sdpa_backend backends[] = {
        [PD_ATTN_AUTO] = PD_SDPA_AUTO, [PD_ATTN_CUDNN] = PD_SDPA_CUDNN, [PD_ATTN_NATIVE] = PD_SDPA_NATIVE};
    const pd_network *network = &model->network;
    pd_attend_setup setup = {.device = {.kind = network->device->kind,
                                        .dtype = network->device->activation_type,
                                        .n_threads = options->n_threads,
                                        .deterministic = options->deterministic},
                             .backend = backends[options->attention],
                             .plan_dir = options->plan_dir};
    return pd_attender_new(&setup, &network->config, &network->kv, model->limits.max_seq_tokens, &model->attender, err);
}

static pd_status load_weightless(pd_model *model, const pd_model_options *options, pd_error *err) {
    const pd_model_config *config = &model->network.config;
    pd_log_info("attention only: %u layers, %u query and %u KV heads of size %u", config->n_layers, config->n_q_heads,
                config->n_kv_heads, config->head_dim);
    PD_TRY(open_device(model, options, err));
    plan_pool(model, options);
    PD_TRY(allocate_pool(model, options, err));
    model->idle_stepper = pd_weightless_stepper(&model->network.kv.layout, &model->limits);
    return PD_OK;
}

/* Attention plans build in the background while the weights load, and the pool takes what all else has left. */
static pd_status load(pd_model *model, const pd_checkpoint *checkpoint, const pd_model_options *options,
                      pd_error *err) {
    pd_network *network = &model->network;
    PD_TRY(open_device(model, options, err));
    end_phase(model, "device opened");
    PD_TRY(start_attention(model, options, err));
    end_phase(model, "attention started");
    PD_TRY(pd_weights_load(network->device, &network->config, checkpoint, options->dummy_seed, &network->weights, err));
    end_phase(model, "weights loaded");
    if (options->fingerprinted) {
        PD_TRY(pd_fingerprint_network(network, checkpoint, options->dummy_seed, err));
        end_phase(model, "weights fingerprinted");
    }
    PD_TRY(pd_runner_new(network, &model->limits, &model->runner, err));
    end_phase(model, "activations and scratch space allocated");
    PD_TRY(pd_attn_ready(network->attention, err));
    end_phase(model, "attention ready");
    pd_log_info("attention: %s", pd_attn_description(network->attention));
    PD_TRY(allocate_pool(model, options, err));
    end_phase(model, "pool allocated");
    PD_TRY(pd_runner_start(model->runner, options->eager, err));
    PD_TRY(network->device->ops->sync(network->device, err));
    end_phase(model, "warm-up and graphs done");
    return PD_OK;
}

static void log_model(const pd_model_config *config, const pd_model_options *options) {
    const char *fp8 = !config->fp8 ? "" : config->stored_in_fp8 ? " and FP8" : ", rounded to FP8";
    pd_log_info("model: %s, %u layers, %s weights in %s%s", config->family->model_type, config->n_layers,
                options->dummy_weights ? "random" : "stored", pd_dtype_name(config->dtype), fp8);
    if (config->experts.n_experts)
        pd_log_info("experts: %u of %u for each token", config->experts.n_chosen, config->experts.n_experts);
}

/* What cannot run deterministically, or NULL. */
static const char *varies_with_batch(const pd_model_config *config, const pd_model_options *options) {
    if (!options->weightless && config->experts.n_experts) return "a mixture of experts";
    if (!options->weightless && config->fp8) return "an FP8 checkpoint";
    if (options->quantization == PD_QUANTIZATION_FP8) return "--quantization fp8";
    if (options->fp8_kv) return "--kv-cache-dtype fp8";
    if (options->attention == PD_ATTN_CUDNN) return "--attention-backend cudnn";
    return NULL;
}

static pd_status load_weighted(pd_model *model, const pd_model_options *options, pd_error *err) {
    log_model(&model->network.config, options);
    pd_checkpoint *checkpoint = NULL;
    if (!options->dummy_weights) PD_TRY(pd_checkpoint_open(options->folder, &checkpoint, err));
    model->phase_start_ns = pd_now_ns();
    pd_status status = load(model, checkpoint, options, err);
    pd_checkpoint_close(checkpoint);
    return status;
}

pd_status pd_model_load(const pd_model_config *config, const pd_model_options *options, pd_model **out, pd_error *err) {
    const char *obstacle = options->deterministic ? varies_with_batch(config, options) : NULL;
    if (obstacle) return pd_fail(err, PD_UNSUPPORTED, "--deterministic is not supported with %s", obstacle);
    if (options->quantization == PD_QUANTIZATION_STORED && !config->fp8)
        return pd_fail(err, PD_INVALID, "this --quantization needs a quantized checkpoint; fp8 rounds any other");
    pd_model *model = calloc(1, sizeof *model);
    if (!model) return pd_fail_no_memory(err);
    model->network.config = *config;
    if (options->quantization == PD_QUANTIZATION_FP8 && !config->fp8) model->network.config.fp8 = PD_FP8_PER_OUTPUT;
    pd_status status = options->weightless ? load_weightless(model, options, err) : load_weighted(model, options, err);
    if (status == PD_OK) status = add_attender(model, options, err);
    if (status != PD_OK) {
        pd_model_free(model);
        return status;
    }
    *out = model;
    return PD_OK;
}

void pd_model_free(pd_model *model) {
    if (!model) return;
    pd_device *device = model->network.device;
    pd_error already_reported;
    if (device) device->ops->sync(device, &already_reported);
    pd_attender_free(model->attender);
    pd_runner_free(model->runner);
    if (model->network.attention) pd_attn_free(model->network.attention);
    if (device) pd_device_close(device);
    free(model);
}

pd_stepper *pd_model_stepper(pd_model *model) {
    return model->runner ? pd_runner_stepper(model->runner) : &model->idle_stepper;
}

pd_attender *pd_model_attender(pd_model *model) { return model->attender; }
pd_device_kind pd_model_device_kind(const pd_model *model) { return model->network.device->kind; }
pd_dtype pd_model_kv_type(const pd_model *model) { return model->network.kv.format.type; }
