/* Vectors of floats, as wide as the instruction set that the including file is compiled for. Kernels are written once
 * on these and compiled once for each set. */
#ifndef PD_DEVICE_CPU_VECTOR_H
#define PD_DEVICE_CPU_VECTOR_H

#include "base/dtype.h"

#include <math.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define VEC_LANES 16
#define VEC_REGISTERS 32
#define VEC_INTRINSIC(name) _mm512_##name
#define VEC_LOAD_HALF(from) _mm256_loadu_si256(from)
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define VEC_LANES 8
#define VEC_REGISTERS 16
#define VEC_INTRINSIC(name) _mm256_##name
#define VEC_LOAD_HALF(from) _mm_loadu_si128(from)
#else
#define VEC_LANES 4
#define VEC_REGISTERS 16
#endif

/* Sums stay in registers only where loops over them have constant bounds and are unrolled. */
#define VEC_INLINE static inline __attribute__((always_inline))
#define VEC_UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(VEC_LANES * 4)));
typedef float vec_four __attribute__((vector_size(16)));
typedef int32_t vec_i32 __attribute__((vector_size(VEC_LANES * 4)));
typedef uint32_t vec_u32 __attribute__((vector_size(VEC_LANES * 4)));
typedef uint16_t vec_u16 __attribute__((vector_size(VEC_LANES * 2)));
typedef int8_t vec_i8 __attribute__((vector_size(VEC_LANES)));
typedef vec vec_unaligned __attribute__((aligned(1), may_alias));
typedef vec_u16 vec_u16_unaligned __attribute__((aligned(1), may_alias));
typedef vec_i8 vec_i8_unaligned __attribute__((aligned(1), may_alias));

VEC_INLINE vec vec_splat(float value) { return value - (vec){0}; }
VEC_INLINE vec vec_load(const void *from) { return *(const vec_unaligned *)from; }
VEC_INLINE void vec_store(float *to, vec v) { *(vec_unaligned *)to = v; }

/* For the end of an array with `count` elements left. Lanes beyond them hold `fill`. */
VEC_INLINE vec vec_load_some(const float *from, size_t count, float fill) {
    if (count >= VEC_LANES) return vec_load(from);
    vec v = vec_splat(fill);
    memcpy(&v, from, count * sizeof *from);
    return v;
}

VEC_INLINE void vec_store_some(float *to, size_t count, vec v) {
    if (count >= VEC_LANES) {
        vec_store(to, v);
    } else {
        vec copy = v;
        memcpy(to, &copy, count * sizeof *to);
    }
}

VEC_INLINE vec_i32 vec_lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vec_i32)vec_load(numbers);
}

VEC_INLINE vec vec_select(vec_i32 mask, vec yes, vec no) {
    return (vec)((mask & (vec_i32)yes) | (~mask & (vec_i32)no));
}
VEC_INLINE vec vec_abs(vec v) { return (vec)((vec_i32)v & INT32_MAX); }

/* vec_fma is a * b + c. vec_max and vec_min give `b` if either is NaN. */
#ifdef VEC_INTRINSIC
VEC_INLINE vec vec_fma(vec a, vec b, vec c) { return VEC_INTRINSIC(fmadd_ps)(a, b, c); }
VEC_INLINE vec vec_max(vec a, vec b) { return VEC_INTRINSIC(max_ps)(a, b); }
VEC_INLINE vec vec_min(vec a, vec b) { return VEC_INTRINSIC(min_ps)(a, b); }
VEC_INLINE vec vec_load_f16(const void *from) { return VEC_INTRINSIC(cvtph_ps)(VEC_LOAD_HALF(from)); }
VEC_INLINE vec_u32 vec_load_u16(const void *from) {
    return (vec_u32)VEC_INTRINSIC(cvtepu16_epi32)(VEC_LOAD_HALF(from));
}
#else
VEC_INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
VEC_INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }
VEC_INLINE vec vec_min(vec a, vec b) { return vec_select(a < b, a, b); }

VEC_INLINE vec_u32 vec_load_u16(const void *from) {
    return __builtin_convertvector(*(const vec_u16_unaligned *)from, vec_u32);
}

/* Subnormals take their own path, because arithmetic on subnormal floats is very slow on some processors. */
VEC_INLINE vec vec_load_f16(const void *from) {
    vec_u32 bits = vec_load_u16(from);
    vec_i32 magnitude = (vec_i32)(bits & 0x7fff);
    vec normal = (vec)(((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7c00) & 0x7f800000));
    vec value = vec_select(magnitude < 0x400, __builtin_convertvector(magnitude, vec) * 0x1p-24F, normal);
    return (vec)((vec_u32)value | (bits & 0x8000) << 16);
}
#endif

/* Finite values only. Moved into a float16's fields, an E4M3 number is this many times too small. */
#define VEC_FP8_GAIN 256.0F

VEC_INLINE vec vec_load_small_fp8(const void *from) {
#if VEC_LANES == 16
    vec_u16 extended = (vec_u16)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#elif VEC_LANES == 8
    vec_u16 extended = (vec_u16)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
#else
    vec_u16 extended = __builtin_convertvector(*(const vec_i8_unaligned *)from, vec_u16);
#endif
    vec_u16 halves = extended << 7 & 0xbfff;
    return vec_load_f16(&halves);
}

VEC_INLINE vec vec_load_fp8(const void *from) { return vec_load_small_fp8(from) * VEC_FP8_GAIN; }

VEC_INLINE vec vec_load_as(const void *from, pd_dtype type) {
    switch (type) {
    case PD_F16: return vec_load_f16(from);
    case PD_BF16: return (vec)(vec_load_u16(from) << 16);
    case PD_FP8_E4M3: return vec_load_fp8(from);
    default: return vec_load(from);
    }
}

/* Lanes i and i + 2 of each four, from `a` and then from `b`. Processors do this faster than any move between fours. */
#define VEC_PAIRS_OF_FOUR(i) (i), (i) + 2, (i) + VEC_LANES, (i) + VEC_LANES + 2
#if VEC_LANES == 16
#define VEC_PAIRS(i) \
    VEC_PAIRS_OF_FOUR(i), VEC_PAIRS_OF_FOUR((i) + 4), VEC_PAIRS_OF_FOUR((i) + 8), VEC_PAIRS_OF_FOUR((i) + 12)
#elif VEC_LANES == 8
#define VEC_PAIRS(i) VEC_PAIRS_OF_FOUR(i), VEC_PAIRS_OF_FOUR((i) + 4)
#else
#define VEC_PAIRS(i) VEC_PAIRS_OF_FOUR(i)
#endif

VEC_INLINE vec vec_evens(vec a, vec b) { return __builtin_shufflevector(a, b, VEC_PAIRS(0)); }
VEC_INLINE vec vec_odds(vec a, vec b) { return __builtin_shufflevector(a, b, VEC_PAIRS(1)); }
VEC_INLINE vec vec_add_neighbours(vec a, vec b) { return vec_evens(a, b) + vec_odds(a, b); }

VEC_INLINE vec_four vec_add_fours(vec v) {
#if VEC_LANES == 16
    __m256 half = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif VEC_LANES == 8
    return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
#else
    return v;
#endif
}

VEC_INLINE float vec_sum(vec v) {
    vec_four four = vec_add_fours(v);
    return (four[0] + four[1]) + (four[2] + four[3]);
}

/* to[i] = vec_sum(v[i]) */
VEC_INLINE void vec_store_four_sums(float *to, const vec v[4]) {
    vec_four sums = vec_add_fours(vec_add_neighbours(vec_add_neighbours(v[0], v[1]), vec_add_neighbours(v[2], v[3])));
    memcpy(to, &sums, sizeof sums);
}

VEC_INLINE float vec_largest(vec v) {
    v = vec_max(vec_evens(v, v), vec_odds(v, v));
    v = vec_max(vec_evens(v, v), vec_odds(v, v));
    float largest = v[0];
    VEC_UNROLL for (int i = 4; i < VEC_LANES; i += 4) largest = v[i] > largest ? v[i] : largest;
    return largest;
}

/* Within 3e-7 of the truth, relatively. 0 below -80, so that no subnormal follows; stays at e^88 above 88; keeps NaN.
 */
VEC_INLINE vec vec_exp(vec x) {
    const vec rounder = vec_splat(0x1.8p23F); /* adding it leaves the nearest integer in the lowest bits */
    vec bounded = vec_min(vec_splat(88), vec_max(vec_splat(-80), x));
    vec shifted = vec_fma(bounded, vec_splat((float)M_LOG2E), rounder), power = shifted - rounder;
    /* ln 2 comes in two pieces, the first short enough for an exact product. */
    vec rest = vec_fma(power, vec_splat(-1.42860677e-6F), vec_fma(power, vec_splat(-0.693145752F), bounded));
    vec series = vec_fma(rest, vec_splat(1.0F / 720), vec_splat(1.0F / 120));
    series = vec_fma(series, rest, vec_splat(1.0F / 24));
    series = vec_fma(series, rest, vec_splat(1.0F / 6));
    series = vec_fma(series, rest, vec_splat(0.5F));
    series = vec_fma(series, rest, vec_splat(1));
    series = vec_fma(series, rest, vec_splat(1));
    return vec_select(x < -80.0F, vec_splat(0), series * (vec)(((vec_u32)shifted + 127) << 23));
}

#endif
