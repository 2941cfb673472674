/* The attention library, for the daemon's own code: its contexts share a device, and its errors are a pd_error. */
#ifndef PD_ATTENTION_SDPA_SDPA_H
#define PD_ATTENTION_SDPA_SDPA_H

#include "attention/paged_attention.h"
#include "device/device.h"

/* Borrows the device, whose kind and threads count instead of the config's. Plans may be asked for from any thread, but
 * on the CPU they execute on the device's threads, so never beside its other work. `config` may be NULL. */
pd_status pd_sdpa_context_on(pd_device *device, const pd_sdpa_config *config, pd_sdpa_context **out, pd_error *err);

/* The result of a public call that has just returned. PD_SDPA_PENDING becomes PD_BUSY. */
pd_status pd_sdpa_check(pd_sdpa_status status, pd_error *err);

static inline pd_sdpa_type pd_sdpa_type_of(pd_dtype type) {
    return type == PD_F32    ? PD_SDPA_F32
           : type == PD_F16  ? PD_SDPA_F16
           : type == PD_BF16 ? PD_SDPA_BF16
                             : PD_SDPA_FP8_E4M3;
}

static inline bool pd_sdpa_is_fp8(pd_sdpa_type type) { return type == PD_SDPA_FP8_E4M3 || type == PD_SDPA_FP8_E5M2; }
static inline size_t pd_sdpa_type_size(pd_sdpa_type type) {
    return type == PD_SDPA_F32 ? 4 : pd_sdpa_is_fp8(type) ? 1 : 2;
}
static inline bool pd_sdpa_has(const pd_sdpa_grid *grid) { return grid->shape[0] != 0; }

#endif
