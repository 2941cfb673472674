#include "model/fingerprint.h"

#include "device/cpu/cpu.h"
#include "model/family.h"

#include <inttypes.h>
#include <sodium.h>

/* Raise it whenever the same checkpoint would fill a page differently, beyond rounding. */
enum { PAGE_CONTENT_VERSION = 1 };

static void describe_config(const pd_model_config *config, pd_buf *text) {
    pd_buf_printf(text, "%s %d sizes %u %u %u %u heads %u %u %u window %u arithmetic %a %a %a %d biases %d %d %d\n",
                  config->family->model_type, config->dtype, config->vocab_size, config->n_layers, config->hidden_size,
                  config->mlp_size, config->n_q_heads, config->n_kv_heads, config->head_dim, config->window,
                  config->norm_epsilon, config->attention_scale, config->embedding_scale, config->activation,
                  config->qkv_bias, config->output_bias, config->mlp_bias);
    for (const pd_rope *rope = config->ropes; rope < config->ropes + PD_N_LAYER_KINDS; rope++)
        pd_buf_printf(text, "rope %d %a %a %a %u %a %a %a %a %d\n", rope->kind, rope->theta, rope->factor, rope->gain,
                      rope->original_positions, rope->low_freq_factor, rope->high_freq_factor, rope->beta_fast,
                      rope->beta_slow, rope->truncate);
    /* A model without these keeps the fingerprint that its stored pages have. */
    if (config->fp8) pd_buf_printf(text, "fp8 weights %d %d\n", config->fp8, config->stored_in_fp8);
    const pd_experts_config *experts = &config->experts;
    for (uint32_t i = 0; i < config->n_layers; i++)
        if (experts->sparse[i])
            pd_buf_printf(text, "experts %u %u %u %u %d\n", i, experts->n_experts, experts->n_chosen,
                          experts->expert_size, experts->renormalised);
}

static void describe_pool(const pd_network *network, pd_buf *text) {
    const pd_kv_memory *kv = &network->kv;
    pd_buf_printf(text, "activations %d pool %d %u\n", network->device->activation_type, kv->format.type,
                  kv->format.page_tokens);
    for (uint32_t i = 0; i < network->config.n_layers; i++) {
        const pd_layer_weights *layer = &network->weights.layers[i];
        pd_buf_printf(text, "layer %d %u %u %u %a %a\n", network->config.layer_kinds[i], kv->places[i].group,
                      kv->places[i].slab, kv->layout.windows[kv->places[i].group], layer->key_scale,
                      layer->value_scale);
    }
}

/* Where rounding may not differ, a page also depends on the kernels that computed it. */
static void describe_kernels(const pd_device *device, pd_buf *text) {
    if (device->kind == PD_DEVICE_CPU)
        pd_buf_printf(text, "deterministic " PD_VERSION " CPU %d\n", pd_cpu_get_isa(device));
    else
        pd_buf_printf(text, "deterministic " PD_VERSION " %s\n", device->description);
}

pd_status pd_fingerprint_network(pd_network *network, const pd_checkpoint *checkpoint, uint64_t dummy_seed,
                                 pd_error *err) {
    if (sodium_init() < 0) return pd_fail(err, PD_INTERNAL, "libsodium could not start");
    pd_buf text = {0};
    pd_buf_printf(&text, "version %d\n", PAGE_CONTENT_VERSION);
    describe_config(&network->config, &text);
    describe_pool(network, &text);
    if (network->device->deterministic) describe_kernels(network->device, &text);
    pd_status status = PD_OK;
    if (checkpoint)
        status = pd_checkpoint_identify(checkpoint, &text, err);
    else
        pd_buf_printf(&text, "dummy %" PRIu64 "\n", dummy_seed);
    pd_kv_layout *layout = &network->kv.layout;
    crypto_generichash(layout->fingerprint, sizeof layout->fingerprint, (const uint8_t *)text.data, text.size, NULL, 0);
    if (status == PD_OK && text.failed) status = pd_fail_no_memory(err);
    pd_buf_free(&text);
    return status;
}
