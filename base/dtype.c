#include "base/dtype.h"

#include "base/math.h"

#include <math.h>
#include <string.h>

/* A binary format narrower than float, with subnormals. */
typedef struct {
    int mantissa_bits, exponent_bits;
} format;

static const format F16 = {10, 5}, E4M3 = {3, 4};
enum { F16_INFINITY = 0x7c00, F16_NAN = 0x7e00, E4M3_NAN = 0x7f };

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float power_of_two(int exponent) { return float_of((uint32_t)(127 + exponent) << 23); }
static int bias_of(format f) { return (1 << (f.exponent_bits - 1)) - 1; }

/* Placed under float's exponent field, a finite magnitude is off by a constant power of two, subnormal or not. */
static float widen_magnitude(uint32_t magnitude, format f) {
    return float_of(magnitude << (23 - f.mantissa_bits)) * power_of_two(127 - bias_of(f));
}

static uint32_t narrow_magnitude(float magnitude, format f) {
    int bias = bias_of(f), dropped = 23 - f.mantissa_bits;
    if (magnitude < power_of_two(1 - bias))
        return (uint32_t)lrintf(magnitude * power_of_two(bias - 1 + f.mantissa_bits));
    uint32_t bits = bits_of(magnitude) - ((uint32_t)(127 - bias) << 23);
    return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static float from_f16(uint16_t half) {
    uint32_t magnitude = half & 0x7fffU;
    float value = magnitude < F16_INFINITY    ? widen_magnitude(magnitude, F16)
                  : magnitude == F16_INFINITY ? INFINITY
                                              : NAN;
    return half & 0x8000 ? -value : value;
}

static float from_e4m3(uint8_t byte) {
    float value = (byte & 0x7f) == E4M3_NAN ? NAN : widen_magnitude(byte & 0x7fU, E4M3);
    return byte & 0x80 ? -value : value;
}

static uint16_t to_f16(float value) {
    if (isnan(value)) return F16_NAN;
    uint32_t magnitude = narrow_magnitude(fabsf(value), F16);
    return (uint16_t)((bits_of(value) >> 16 & 0x8000) | PD_MIN(magnitude, (uint32_t)F16_INFINITY));
}

static uint8_t to_e4m3(float value) {
    if (isnan(value)) return E4M3_NAN;
    return (uint8_t)((bits_of(value) >> 24 & 0x80) | narrow_magnitude(PD_MIN(fabsf(value), PD_FP8_MAX), E4M3));
}

static uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value);
    return (uint16_t)(isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Tensors in a checkpoint need not be aligned. */
static uint16_t load_u16(const void *array, size_t index) {
    uint16_t value;
    memcpy(&value, (const char *)array + index * sizeof value, sizeof value);
    return value;
}

const char *pd_dtype_name(pd_dtype type) {
    static const char *const names[] = {"float32", "float16", "bfloat16", "fp8"};
    return names[type];
}

void pd_to_f32(float *to, const void *from, pd_dtype from_type, size_t count) {
    switch (from_type) {
    case PD_F32: memcpy(to, from, count * sizeof *to); break;
    case PD_F16:
        for (size_t i = 0; i < count; i++) to[i] = from_f16(load_u16(from, i));
        break;
    case PD_BF16:
        for (size_t i = 0; i < count; i++) to[i] = float_of((uint32_t)load_u16(from, i) << 16);
        break;
    case PD_FP8_E4M3:
        for (size_t i = 0; i < count; i++) to[i] = from_e4m3(((const uint8_t *)from)[i]);
        break;
    }
}

void pd_from_f32(void *to, pd_dtype to_type, const float *from, size_t count) {
    switch (to_type) {
    case PD_F32: memcpy(to, from, count * sizeof *from); break;
    case PD_F16:
        for (size_t i = 0; i < count; i++) ((uint16_t *)to)[i] = to_f16(from[i]);
        break;
    case PD_BF16:
        for (size_t i = 0; i < count; i++) ((uint16_t *)to)[i] = to_bf16(from[i]);
        break;
    case PD_FP8_E4M3:
        for (size_t i = 0; i < count; i++) ((uint8_t *)to)[i] = to_e4m3(from[i]);
        break;
    }
}

void pd_convert(void *to, pd_dtype to_type, const void *from, pd_dtype from_type, size_t count) {
    if (to_type == from_type) {
        memcpy(to, from, count * pd_dtype_size(to_type));
        return;
    }
    float wide[1024];
    for (size_t done = 0; done < count; done += PD_COUNT(wide)) {
        size_t n = PD_MIN(count - done, PD_COUNT(wide));
        pd_to_f32(wide, (const char *)from + done * pd_dtype_size(from_type), from_type, n);
        pd_from_f32((char *)to + done * pd_dtype_size(to_type), to_type, wide, n);
    }
}
