/* What the attention kernels share: where a line lies, and a softmax that goes on over tiles of keys. In both, a warp
 * has 16 lines, and lane 4g + t holds in value 4j + i line g + 8 (i / 2), column 8j + 2t + i % 2. */
#pragma once

#include "attention/cuda/kernels.h"
#include "device/cuda/vector.cuh"

constexpr uint32_t WARP_LINES = 16;
constexpr float LOG2_E = 1.4426950409F;

__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Where a line's head starts in `q` and `out`. */
__device__ inline size_t head_offset(const pd_attend_op &op, pd_line_range lines, uint32_t line, uint32_t kv_head) {
    const uint32_t heads = op.shape.heads_per_kv_head, at = lines.first_line + line;
    return (((size_t)(lines.first_row + at / heads) * op.kv.n_heads + kv_head) * heads + at % heads) * op.kv.head_dim;
}

/* In base 2. Index h picks one of the lane's two lines. */
struct RunningSoftmax {
    float scale;                                             /* positive */
    uint32_t first_keys[2], end_keys[2];                     /* that a line sees in this piece */
    float peaks[2] = {-INFINITY, -INFINITY}, totals[2] = {}; /* the totals are over the lane's own columns */
    float kept[2];                                           /* of what was gathered before the last tile */

    /* Lines past the piece's last stand at its position. */
    __device__ RunningSoftmax(const pd_attend_op &op, const pd_piece &piece, uint32_t first_line, float key_scale)
        : scale(op.scale * key_scale * LOG2_E) {
        for (int h = 0; h < 2; h++) {
            const uint32_t line = min(first_line + threadIdx.x % WARP / 4 + 8 * h, piece.lines.n_lines - 1);
            const uint32_t end =
                piece.first_position + (piece.lines.first_line + line) / op.shape.heads_per_kv_head + 1;
            end_keys[h] = min(end, piece.end_key);
            first_keys[h] = min(op.shape.window && end > op.shape.window ? end - op.shape.window : 0, end_keys[h]);
        }
    }

    template <int COUNT> __device__ void mask(float (&scores)[COUNT], uint32_t first_key) const {
        if (__all_sync(ALL_LANES, first_keys[1] <= first_key && first_key + 2 * COUNT <= end_keys[0])) return;
        first_key += threadIdx.x % 4 * 2;
        /* The difference wraps around for a key that is too early. */
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (int h = i % 4 / 2; first_key - first_keys[h] + (i / 4 * 8 + i % 2) >= end_keys[h] - first_keys[h])
                scores[i] = -INFINITY;
    }

    /* Turns the scores of the keys from first_key on into weights. */
    template <int COUNT> __device__ void weigh(float (&scores)[COUNT], uint32_t first_key) {
        mask(scores, first_key);
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float highest[2] = {scores[2 * h], scores[2 * h + 1]}, sums[2] = {};
#pragma unroll
            for (int i = 2; i < COUNT / 2; i++)
                highest[i % 2] = fmaxf(highest[i % 2], scores[i / 2 * 4 + 2 * h + i % 2]);
            const float peak = fmaxf(peaks[h], warp_max(fmaxf(highest[0], highest[1]), 4) * scale);
            const float reference = peak == -INFINITY ? 0 : peak;
            kept[h] = fast_exp2(peaks[h] - reference);
#pragma unroll
            for (int i = 0; i < COUNT / 2; i++) {
                float &score = scores[i / 2 * 4 + 2 * h + i % 2];
                sums[i % 2] += score = fast_exp2(score * scale - reference);
            }
            peaks[h] = peak, totals[h] = totals[h] * kept[h] + sums[0] + sums[1];
        }
    }

    /* Brings what was gathered before the last tile to that tile's peaks. */
    template <int COUNT> __device__ void rescale(float (&outputs)[COUNT]) const {
        if (__all_sync(ALL_LANES, kept[0] == 1 && kept[1] == 1)) return;
#pragma unroll
        for (int i = 0; i < COUNT; i++) outputs[i] *= kept[i % 4 / 2];
    }

    /* The whole warp calls it. */
    __device__ float total(int h) const { return warp_sum(totals[h], 4); }
};

/* Weights as the left operand of the product with V. */
template <typename T, int COUNT>
__device__ void pack_weights(uint32_t (&pairs)[COUNT / 2], const float (&weights)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) pairs[i] = pack<T>(weights[2 * i], weights[2 * i + 1]);
}
