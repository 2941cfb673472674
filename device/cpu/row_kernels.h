/* The pd_cpu_kernels that work along one row, for the instruction set of the including file. */
#ifndef PD_DEVICE_CPU_ROW_KERNELS_H
#define PD_DEVICE_CPU_ROW_KERNELS_H

#include "device/cpu/kernels.h"
#include "device/cpu/vector.h"

static float mean_of(const float *in, size_t width) {
    vec sum = vec_splat(0);
    for (size_t i = 0; i < width; i += VEC_LANES) sum += vec_load_some(in + i, width - i, 0);
    return vec_sum(sum) / (float)width;
}

static float variance_of(const float *in, size_t width, float mean) {
    vec sum = vec_splat(0);
    for (size_t i = 0; i < width; i += VEC_LANES) {
        vec deviation = vec_load_some(in + i, width - i, mean) - mean;
        sum = vec_fma(deviation, deviation, sum);
    }
    return vec_sum(sum) / (float)width;
}

static void normalize(float *out, size_t run_stride, const float *in, uint32_t width, const pd_norm *norm) {
    const pd_norm n = *norm;
    float mean = n.kind == PD_NORM_LAYER ? mean_of(in, width) : 0;
    float gain = n.kind == PD_NORM_NONE ? 1 : 1 / sqrtf(variance_of(in, width, mean) + n.epsilon);
    for (size_t i = 0; i < width; i += VEC_LANES) {
        vec x = vec_load_some(in + i, width - i, 0);
        if (n.kind != PD_NORM_NONE) {
            x = (x - mean) * gain * vec_load_some(n.weight + i, width - i, 0);
            if (n.bias) x += vec_load_some(n.bias + i, width - i, 0);
        }
        vec_store_some(out + i / PD_RUN_INPUTS * run_stride + i % PD_RUN_INPUTS, width - i, x);
    }
}

static void add(float *to, const float *from, float gain, uint32_t count) {
    for (size_t i = 0; i < count; i += VEC_LANES)
        vec_store_some(
            to + i, count - i,
            vec_fma(vec_splat(gain), vec_load_some(from + i, count - i, 0), vec_load_some(to + i, count - i, 0)));
}

static void rotate(float *head, const float *cosines, const float *sines, uint32_t n_pairs) {
    for (size_t i = 0; i < n_pairs; i += VEC_LANES) {
        size_t left = n_pairs - i;
        vec x = vec_load_some(head + i, left, 0), y = vec_load_some(head + n_pairs + i, left, 0);
        vec cosine = vec_load_some(cosines + i, left, 0), sine = vec_load_some(sines + i, left, 0);
        vec_store_some(head + i, left, x * cosine - y * sine);
        vec_store_some(head + n_pairs + i, left, y * cosine + x * sine);
    }
}

static bool zero_beyond(float *values, uint32_t count, float limit) {
    vec found = vec_splat(0);
    for (size_t i = 0; i < count; i += VEC_LANES) {
        vec x = vec_load_some(values + i, count - i, 0);
        vec_i32 within = vec_abs(x) < limit;
        found = vec_select(within, found, vec_splat(1));
        vec_store_some(values + i, count - i, vec_select(within, x, vec_splat(0)));
    }
    return vec_sum(found) > 0;
}

static float largest(const float *values, uint32_t count) {
    vec most = vec_splat(-INFINITY);
    vec_i32 sound = ~(vec_i32){0};
    for (size_t i = 0; i < count; i += VEC_LANES) {
        vec x = vec_load_some(values + i, count - i, -INFINITY);
        most = vec_max(x, most);
        sound &= x < INFINITY;
    }
    return vec_sum(vec_select(sound, vec_splat(0), vec_splat(1))) > 0 ? NAN : vec_largest(most);
}

/* Adds in float only over short stretches: a long tail of small terms would vanish beside a large one. */
static double exponentiate(float *out, const float *in, uint32_t count, float shift, float gain, float floor) {
    double total = 0;
    for (size_t i = 0; i < count;) {
        vec sum = vec_splat(0);
        for (int n = 0; n < 16 && i < count; n++, i += VEC_LANES) {
            vec x = vec_load_some(in + i, count - i, -INFINITY);
            vec y = vec_select((x >= floor) & (x > -INFINITY), vec_exp((x - shift) * gain), vec_splat(0));
            vec_store_some(out + i, count - i, y);
            sum += y;
        }
        total += vec_sum(sum);
    }
    return total;
}

#endif
