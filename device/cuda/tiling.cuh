/* How tiled_gemm.cu cuts a product up, and whether it should. */
#pragma once

#include "device/cuda/kernels.h"
#include "device/cuda/matrix_map.cuh"

constexpr uint32_t CLUSTER = 2, MULTIPLIERS = 2, WARP_ROWS = 16, BLOCK_WARPS = MULTIPLIERS * WARPGROUP / WARP;
constexpr uint32_t BLOCK_ROWS = BLOCK_WARPS * WARP_ROWS, TILE_ROWS = CLUSTER * BLOCK_ROWS;
constexpr uint32_t NARROW = MATRIX_BOX_ROWS, WIDE = 2 * NARROW; /* columns */

/* Only narrow tiles have segments: two sets of wide sums do not fit in the registers. When tiles are too few to fill
 * the GPU, several clusters share each, by segments. */
struct Tiling {
    uint32_t columns; /* 0 if another kernel is faster */
    uint32_t n_segments, n_sharers;
};

inline uint32_t count_tiles(const pd_linear_op *op, uint32_t columns) {
    return PD_DIV_UP(op->n_rows, TILE_ROWS) * PD_DIV_UP(op->matrix->n_stacked, columns);
}

/* cuBLASLt has tiles of many heights, and is ahead where ours would be part empty or too few to share out evenly. One
 * tile of rows is bound by reading weights either way. */
inline bool beats_library(const pd_linear_op *op) {
    const uint32_t n_rows = op->n_rows;
    if (!op->matrix->gated) return false;
    if (n_rows <= TILE_ROWS) return n_rows > BLOCK_ROWS;
    return n_rows > 3 * TILE_ROWS && PD_ROUND_UP(n_rows, TILE_ROWS) - n_rows <= n_rows / 20;
}

/* Fitted to bench_linear on an H100. A slice takes as long in FP8 as in 16 bits. */
inline uint64_t estimate_ns(const pd_cuda *cuda, const pd_linear_op *op, Tiling tiling) {
    const uint64_t n_slices = count_slices(op->matrix);
    const uint64_t rounds = PD_DIV_UP(count_tiles(op, tiling.columns), cuda->n_sms / CLUSTER);
    const uint64_t own_slices = n_slices * PD_DIV_UP(tiling.n_segments, tiling.n_sharers) / tiling.n_segments;
    const uint64_t sharing = tiling.n_sharers > 1 ? 4500 + 1400 * tiling.n_segments : 0;
    return rounds * (2000 + own_slices * (tiling.columns == WIDE ? 780 : 420)) + sharing;
}

/* skinny_gemm.cu wins on small matrices, while all its blocks run at once. */
inline uint64_t estimate_skinny_ns(const pd_cuda *cuda, const pd_linear_op *op) {
    const uint32_t n_segments = count_segments(cuda, op->matrix),
                   n_boxes = PD_DIV_UP(op->matrix->n_stacked, MATRIX_BOX_ROWS);
    const uint32_t per_sm = PD_DIV_UP(PD_DIV_UP(op->n_rows, PD_CUDA_SKINNY_ROWS) * n_boxes * n_segments, cuda->n_sms);
    return per_sm > 2 ? UINT64_MAX : 7000 + per_sm * PD_DIV_UP(count_slices(op->matrix), n_segments) * 430;
}

inline Tiling choose_tiling(const pd_cuda *cuda, const pd_linear_op *op) {
    const bool deterministic = cuda->base.deterministic;
    if (!op->matrix->scales && !deterministic) return {beats_library(op) ? WIDE : 0, 1, 1};

    const uint32_t n_segments = count_segments(cuda, op->matrix);
    const uint32_t max_sharers = PD_MIN(cuda->n_sms / CLUSTER / count_tiles(op, NARROW), n_segments);
    Tiling best = {};
    uint64_t best_ns = estimate_skinny_ns(cuda, op);
    auto consider = [&](Tiling tiling) {
        if (const uint64_t ns = estimate_ns(cuda, op, tiling); ns < best_ns) best = tiling, best_ns = ns;
    };
    if (!deterministic || n_segments == 1) consider({WIDE, 1, 1});
    for (uint32_t n_sharers = 1; n_sharers <= PD_MAX(max_sharers, 1); n_sharers++)
        consider({NARROW, deterministic ? n_segments : n_sharers, n_sharers});
    return best;
}
