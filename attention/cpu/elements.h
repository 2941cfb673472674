/* Conversions for any of the library's types at any stride, in bytes. The kernels leave them what vectors cannot do. */
#ifndef PD_ATTENTION_CPU_ELEMENTS_H
#define PD_ATTENTION_CPU_ELEMENTS_H

#include "attention/sdpa/sdpa.h"
#include "device/cpu/vector.h"

static inline float pd_flash_fp8_max(pd_sdpa_type type) { return type == PD_SDPA_FP8_E4M3 ? PD_FP8_MAX : 57344.0F; }

/* E5M2 is the upper byte of a float16. */
static inline pd_dtype pd_flash_dtype(pd_sdpa_type type) {
    return type == PD_SDPA_F32        ? PD_F32
           : type == PD_SDPA_BF16     ? PD_BF16
           : type == PD_SDPA_FP8_E4M3 ? PD_FP8_E4M3
                                      : PD_F16;
}

/* Unlike pd_to_f32, it needs no subnormal floats on the way, which tasks take for zero. */
VEC_INLINE vec load_elements(const char *from, pd_dtype type) {
    const vec v = vec_load_as(from, type);
    return type == PD_FP8_E4M3 ? vec_select(vec_abs(v) > PD_FP8_MAX, vec_splat(NAN), v) : v;
}

void pd_flash_read_elements(float *to, const char *from, pd_sdpa_type type, int64_t stride, size_t count);
/* Multiplies by `gain` and rounds to nearest even. FP8 saturates. */
void pd_flash_write_elements(char *to, pd_sdpa_type type, int64_t stride, const float *from, size_t count, float gain);

#endif
