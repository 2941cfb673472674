/* Results over a part of a line's keys, and how they add up. */
#pragma once

#include "attention/cuda/lines.cuh"

__device__ inline size_t partial_index(const pd_attend_op &op, uint32_t partial, uint32_t kv_head, uint32_t line) {
    return ((size_t)partial * op.kv.n_heads + kv_head) * op.shape.job_lines + line;
}

/* Adds up normalised results, each weighted by 2 to the power of its log_weight. */
struct Blend {
    Floats<4> sum = {};
    float peak = -INFINITY, total = 0;

    __device__ void add(Floats<4> part, float log_weight) {
        if (log_weight == -INFINITY) return;
        float higher = fmaxf(peak, log_weight), kept = fast_exp2(peak - higher),
              weight = fast_exp2(log_weight - higher);
        for (int i = 0; i < 4; i++) sum[i] = sum[i] * kept + part[i] * weight;
        total = total * kept + weight, peak = higher;
    }
    __device__ Floats<4> result() const {
        float share = total == 0 ? 0 : 1 / total;
        return {sum[0] * share, sum[1] * share, sum[2] * share, sum[3] * share};
    }
    __device__ float log_weight() const { return peak + __log2f(total); }
};

/* Folds a span's normalised result into that of the spans before it. Every rounding is spelled out, since two kernels
 * must agree. A span in which the line sees no key changes nothing. */
struct Fold {
    float kept = 1, added = 0, log_weight;

    __device__ Fold(float earlier_log_weight, float span_log_weight) : log_weight(earlier_log_weight) {
        if (span_log_weight == -INFINITY) return;
        const float peak = fmaxf(earlier_log_weight, span_log_weight);
        const float earlier = fast_exp2(earlier_log_weight - peak), span = fast_exp2(span_log_weight - peak);
        const float total = earlier + span, share = __fdividef(1, total);
        kept = __fmul_rn(earlier, share), added = __fmul_rn(span, share), log_weight = peak + __log2f(total);
    }
    __device__ float operator()(float earlier, float span) const {
        return __fmaf_rn(earlier, kept, __fmul_rn(span, added));
    }
};
