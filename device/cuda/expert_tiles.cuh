/* What the grouped products share. The host does not know the lists, so blocks find their tiles from the lengths. */
#pragma once

#include "device/cuda/experts.h"
#include "device/cuda/vector.cuh"

constexpr uint32_t CHUNK_BYTES = 16;

/* The place of the chunk that this thread copies, among swizzled rows of CHUNKS. The swizzle comes last: ptxas 13.0
 * makes an illegal instruction of a copy with a cache hint if it can split the address into a uniform part and a
 * lane's. */
template <uint32_t CHUNKS> __device__ uint32_t own_chunk(uint32_t rows) {
    return (rows + threadIdx.x * CHUNK_BYTES) ^ threadIdx.x / 8 % CHUNKS * CHUNK_BYTES;
}

struct Tile {
    uint32_t expert, first_output;
    const uint32_t *pairs;
    uint32_t n_pairs; /* 0 past the last tile */
};

/* Each expert's matrix times the rows on its list. */
struct GroupedProduct {
    pd_experts_scratch routing;
    pd_matrix stack;
    const void *in; /* a gated product reads by row, and the other by pair */
    void *out;      /* by pair */
    uint32_t n_outputs;
    pd_activation activation;

    GroupedProduct(const pd_experts_op &op, const pd_matrix &matrices)
        : routing(*op.scratch), stack(matrices), in(stack.gated ? routing.normed : routing.features),
          out(stack.gated ? routing.features : routing.suggestions), n_outputs(pd_matrix_outputs(&stack)),
          activation(op.activation) {}

    __device__ uint32_t row_of(uint32_t pair) const { return stack.gated ? pair / routing.shape.n_chosen : pair; }

    /* Into shared memory. Like the lists, they are read past L1, since a block may not have waited yet. */
    __device__ void load_counts(uint32_t *counts) const {
        for (uint32_t expert = threadIdx.x; expert < routing.shape.n_experts; expert += blockDim.x)
            counts[expert] = __ldcg(routing.counts + expert * PD_EXPERT_COUNT_STRIDE);
        __syncthreads();
    }

    /* For a whole warp. Tiles that share weights are neighbours, and so run together. */
    template <uint32_t ROWS, uint32_t MATRIX_ROWS>
    __device__ Tile find_tile(const uint32_t *counts, uint32_t index) const {
        const uint32_t n_experts = routing.shape.n_experts, lane = threadIdx.x % WARP;
        const uint32_t n_across = PD_DIV_UP(stack.n_stacked, MATRIX_ROWS);
#pragma unroll 1
        for (uint32_t first = 0; first < n_experts; first += WARP) {
            const uint32_t n_tiles = first + lane < n_experts ? PD_DIV_UP(counts[first + lane], ROWS) * n_across : 0;
            if (const uint32_t total = __reduce_add_sync(ALL_LANES, n_tiles); index >= total) {
                index -= total;
                continue;
            }
            uint32_t end = n_tiles;
            for (uint32_t step = 1; step < WARP; step *= 2)
                if (const uint32_t before = __shfl_up_sync(ALL_LANES, end, step); lane >= step) end += before;
            const uint32_t owner = __ffs(__ballot_sync(ALL_LANES, index < end)) - 1, expert = first + owner;
            index -= __shfl_sync(ALL_LANES, end - n_tiles, owner);
            const uint32_t n_down = PD_DIV_UP(counts[expert], ROWS), first_pair = index % n_down * ROWS;
            return {expert, index / n_down * MATRIX_ROWS >> stack.gated,
                    routing.lists + (size_t)expert * routing.max_rows + first_pair,
                    min(counts[expert] - first_pair, ROWS)};
        }
        return {};
    }
};
