#include "attention/sdpa/context.h"

#include "attention/sdpa/cache.h"
#include "attention/sdpa/desc.h"

#include <dlfcn.h>
#include <stdlib.h>

/* ---------------------------------------------------------------- errors */

static _Thread_local pd_error last_error;

pd_error *pd_sdpa_error(void) { return &last_error; }
const char *pd_sdpa_last_error(void) { return last_error.message; }

pd_sdpa_status pd_sdpa_result(pd_status status) {
    switch (status) {
    case PD_OK: return PD_SDPA_OK;
    case PD_INVALID: return PD_SDPA_INVALID;
    case PD_UNSUPPORTED: return PD_SDPA_UNSUPPORTED;
    case PD_BUSY: return PD_SDPA_PENDING;
    case PD_NO_MEMORY: return PD_SDPA_NO_MEMORY;
    case PD_UNAVAILABLE: return PD_SDPA_NO_DEVICE;
    default: return PD_SDPA_FAILED;
    }
}

pd_status pd_sdpa_check(pd_sdpa_status status, pd_error *err) {
    if (status == PD_SDPA_OK) return PD_OK;
    PD_ASSERT(last_error.status != PD_OK);
    if (err) *err = last_error;
    return last_error.status;
}

pd_status pd_sdpa_check_reserved(const void *reserved, size_t bytes, const char *of, pd_error *err) {
    uint8_t any = 0;
    for (size_t i = 0; i < bytes; i++) any |= ((const uint8_t *)reserved)[i];
    return any ? pd_fail(err, PD_INVALID, "a reserved field of the %s is not zero", of) : PD_OK;
}

/* ---------------------------------------------------------------- life */

pd_status pd_sdpa_context_with(pd_sdpa_platform *platform, const pd_sdpa_config *config, pd_sdpa_context **out,
                               pd_error *err) {
    pd_sdpa_context *context = calloc(1, sizeof *context);
    pd_status status = context ? pd_sdpa_cache_new(platform, config, &context->cache, err) : pd_fail_no_memory(err);
    if (status != PD_OK) {
        free(context);
        platform->ops->close(platform);
        return status;
    }
    context->platform = platform;
    *out = context;
    return PD_OK;
}

pd_status pd_sdpa_context_on(pd_device *device, const pd_sdpa_config *config, pd_sdpa_context **out, pd_error *err) {
    pd_sdpa_open_fn *open = device->kind == PD_DEVICE_CPU
                                ? pd_cpu_sdpa_open
                                : (pd_sdpa_open_fn *)dlsym(device->module, PD_CUDA_SDPA_SYMBOL);
    if (!open) return pd_fail(err, PD_UNAVAILABLE, "the CUDA module lacks %s", PD_CUDA_SDPA_SYMBOL);
    pd_sdpa_platform *platform;
    PD_TRY(open(device, &platform, err));
    return pd_sdpa_context_with(platform, config ? config : &(pd_sdpa_config){0}, out, err);
}

pd_status pd_sdpa_open_device(const pd_sdpa_config *config, pd_dtype dtype, bool deterministic, pd_device **out,
                              pd_error *err) {
    PD_TRY(pd_sdpa_check_reserved(config->reserved, sizeof config->reserved, "config", err));
    if (config->device != PD_SDPA_CPU && config->device != PD_SDPA_CUDA)
        return pd_fail(err, PD_INVALID, "there is no kind of device numbered %d", (int)config->device);
    const pd_device_config wanted = {.kind = config->device == PD_SDPA_CPU ? PD_DEVICE_CPU : PD_DEVICE_CUDA,
                                     .dtype = dtype,
                                     .n_threads = config->threads,
                                     .deterministic = deterministic};
    return pd_device_open(&wanted, out, err);
}

static pd_status new_context(const pd_sdpa_config *config, pd_sdpa_context **out, pd_error *err) {
    pd_device *device;
    PD_TRY(pd_sdpa_open_device(config, PD_BF16, false, &device, err));
    pd_status status = pd_sdpa_context_on(device, config, out, err);
    if (status == PD_OK)
        (*out)->own_device = device;
    else
        pd_device_close(device);
    return status;
}

pd_sdpa_status pd_sdpa_context_new(const pd_sdpa_config *config, pd_sdpa_context **out) {
    PD_SDPA_NEED(out);
    *out = NULL;
    return pd_sdpa_result(new_context(config ? config : &(pd_sdpa_config){0}, out, &last_error));
}

void pd_sdpa_context_free(pd_sdpa_context *context) {
    if (!context) return;
    pd_sdpa_cache_free(context->cache);
    context->platform->ops->close(context->platform);
    pd_device_close(context->own_device);
    free(context);
}

const char *pd_sdpa_context_identity(const pd_sdpa_context *context) { return context->platform->identity; }

/* ---------------------------------------------------------------- the device's own services */

pd_sdpa_status pd_sdpa_alloc(pd_sdpa_context *context, size_t bytes, void **out) {
    PD_SDPA_NEED(context);
    PD_SDPA_NEED(out);
    *out = NULL;
    return pd_sdpa_result(context->platform->ops->alloc(context->platform, bytes, out, &last_error));
}

void pd_sdpa_free(pd_sdpa_context *context, void *memory) {
    if (memory) context->platform->ops->free(context->platform, memory);
}

pd_sdpa_status pd_sdpa_copy(pd_sdpa_context *context, void *to, const void *from, size_t bytes, pd_sdpa_stream stream) {
    PD_SDPA_NEED(context);
    if (bytes == 0) return PD_SDPA_OK;
    PD_SDPA_NEED(to);
    PD_SDPA_NEED(from);
    return pd_sdpa_result(context->platform->ops->copy(context->platform, to, from, bytes, stream, &last_error));
}

pd_sdpa_status pd_sdpa_synchronize(pd_sdpa_context *context, pd_sdpa_stream stream) {
    PD_SDPA_NEED(context);
    return pd_sdpa_result(context->platform->ops->synchronize(context->platform, stream, &last_error));
}

pd_sdpa_status pd_sdpa_split_qkv(pd_sdpa_context *context, const pd_sdpa_qkv_split *split, pd_sdpa_stream stream) {
    PD_SDPA_NEED(context);
    PD_SDPA_NEED(split);
    pd_sdpa_qkv_split complete = *split;
    pd_status status = pd_sdpa_complete_split(&complete, &last_error);
    if (status == PD_OK) status = context->platform->ops->split_qkv(context->platform, &complete, stream, &last_error);
    return pd_sdpa_result(status);
}
