#include "attention/backend.h"

#include <dlfcn.h>
#include <math.h>

static pd_status validate(const pd_attn_config *config, pd_error *err) {
    const pd_kv_format *kv = &config->kv;
    if (!kv->n_heads || !config->n_q_heads || config->n_q_heads % kv->n_heads)
        return pd_fail(err, PD_INVALID, "%u query heads cannot share %u KV heads", config->n_q_heads, kv->n_heads);
    if (!kv->head_dim) return pd_fail(err, PD_INVALID, "the head size is 0");
    if (!kv->page_tokens || kv->page_tokens & (kv->page_tokens - 1))
        return pd_fail(err, PD_INVALID, "a page of %u tokens is not a power of two", kv->page_tokens);
    if (!isfinite(config->scale)) return pd_fail(err, PD_INVALID, "the attention scale is not finite");
    if (!config->n_groups || config->n_groups > PD_MAX_KV_GROUPS)
        return pd_fail(err, PD_INVALID, "%u groups of layers are not 1 to %d", config->n_groups, PD_MAX_KV_GROUPS);
    if (!config->max_seqs || !config->max_rows || !config->max_keys || config->max_keys > INT32_MAX)
        return pd_fail(err, PD_INVALID, "limits of %u sequences, %u rows and %u keys are out of range",
                       config->max_seqs, config->max_rows, config->max_keys);
    return PD_OK;
}

pd_status pd_attn_new(pd_device *device, const pd_attn_config *config, pd_attn **out, pd_error *err) {
    PD_TRY(validate(config, err));
    if (device->kind == PD_DEVICE_CPU) return pd_cpu_attn_new(device, config, out, err);
    pd_attn_new_fn *create = (pd_attn_new_fn *)dlsym(device->module, PD_CUDA_ATTN_SYMBOL);
    if (!create) return pd_fail(err, PD_UNSUPPORTED, "the CUDA module lacks %s", PD_CUDA_ATTN_SYMBOL);
    return create(device, config, out, err);
}

pd_status pd_attn_ready(pd_attn *attn, pd_error *err) { return attn->ops->ready(attn, err); }

void pd_attn_free(pd_attn *attn) {
    if (attn) attn->ops->free(attn);
}

void pd_attn_prepare(pd_attn *attn, const pd_attn_batch *batch) { attn->ops->prepare(attn, batch); }

void pd_attn_run(pd_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out) {
    attn->ops->run(attn, group, layer, q, out);
}

const char *pd_attn_description(const pd_attn *attn) { return attn->description; }

pd_attn_stats pd_attn_get_stats(const pd_attn *attn) {
    return attn->ops->stats ? attn->ops->stats(attn) : (pd_attn_stats){0};
}
