/* The entries of pd_flash_kernel and pd_flash_products, for the instruction set of the including file. */
#ifndef PD_ATTENTION_CPU_FLASH_KERNEL_H
#define PD_ATTENTION_CPU_FLASH_KERNEL_H

#include "attention/cpu/flash_backward.h"
#include "attention/cpu/flash_few.h"
#include "attention/cpu/flash_many.h"

VEC_INLINE void store_bf16(char *to, vec v) {
    const vec_u32 bits = (vec_u32)v, rounded = bits + 0x7fff + (bits >> 16 & 1);
    const vec_i32 is_nan = (vec_i32)vec_abs(v) > 0x7f800000;
    const vec_u32 kept = (vec_u32)vec_select(is_nan, vec_splat(NAN), (vec)rounded);
    *(vec_u16_unaligned *)to = __builtin_convertvector(kept >> 16, vec_u16);
}

/* False for a type that this instruction set cannot make. */
VEC_INLINE bool store_elements(char *to, vec v, pd_sdpa_type type) {
    switch (type) {
    case PD_SDPA_F32: vec_store((float *)to, v); return true;
    case PD_SDPA_BF16: store_bf16(to, v); return true;
#ifdef VEC_INTRINSIC
    case PD_SDPA_F16:
        *(vec_u16_unaligned *)to = (vec_u16)VEC_INTRINSIC(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
        return true;
#endif
    default: return false;
    }
}

/* The last vector overlaps the one before. */
static void write_row(char *to, pd_sdpa_type type, int64_t stride, const float *from, size_t count, float gain) {
    const size_t last = count - VEC_LANES;
    if (count >= VEC_LANES && fits_vectors(type, stride) &&
        store_elements(to + last * stride, vec_load(from + last) * gain, type))
        for (size_t i = 0; i < last; i += VEC_LANES) store_elements(to + i * stride, vec_load(from + i) * gain, type);
    else
        pd_flash_write_elements(to, type, stride, from, count, gain);
}

#endif
