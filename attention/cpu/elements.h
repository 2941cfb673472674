/* Conversions for any of the library's types at any stride, in bytes. The kernels leave them what vectors cannot do. */
#ifndef PD_ATTENTION_CPU_ELEMENTS_H
#define PD_ATTENTION_CPU_ELEMENTS_H

#include "attention/sdpa/sdpa.h"

static inline float pd_flash_fp8_max(pd_sdpa_type type) { return type == PD_SDPA_FP8_E4M3 ? PD_FP8_MAX : 57344.0F; }

/* E5M2 is the upper byte of a float16. */
static inline pd_dtype pd_flash_dtype(pd_sdpa_type type) {
    return type == PD_SDPA_F32        ? PD_F32
           : type == PD_SDPA_BF16     ? PD_BF16
           : type == PD_SDPA_FP8_E4M3 ? PD_FP8_E4M3
                                      : PD_F16;
}

void pd_flash_read_elements(float *to, const char *from, pd_sdpa_type type, int64_t stride, size_t count);
/* Multiplies by `gain` and rounds to nearest even. FP8 saturates. */
void pd_flash_write_elements(char *to, pd_sdpa_type type, int64_t stride, const float *from, size_t count, float gain);

#endif
