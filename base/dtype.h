/* Element types, and portable conversions that round to nearest even. */
#ifndef PD_BASE_DTYPE_H
#define PD_BASE_DTYPE_H

#include <stddef.h>
#include <stdint.h>

typedef enum { PD_F32, PD_F16, PD_BF16, PD_FP8_E4M3 } pd_dtype;

#define PD_FP8_MAX 448.0F

static inline size_t pd_dtype_size(pd_dtype type) { return type == PD_F32 ? 4 : type == PD_FP8_E4M3 ? 1 : 2; }
/* As the flags spell it. */
const char *pd_dtype_name(pd_dtype type);

void pd_to_f32(float *to, const void *from, pd_dtype from_type, size_t count);
/* Too large a value becomes infinite, except in FP8, which saturates. */
void pd_from_f32(void *to, pd_dtype to_type, const float *from, size_t count);
/* The two ranges must not overlap. */
void pd_convert(void *to, pd_dtype to_type, const void *from, pd_dtype from_type, size_t count);

#endif
