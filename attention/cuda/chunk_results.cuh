/* Where a warp of the chunk kernel puts what it has gathered for its lines. */
#pragma once

#include "attention/cuda/partials.cuh"

/* Lane t of each four gets what the four held in pairs[t], in their order. */
__device__ inline uint4 transpose_fours(uint32_t (&pairs)[4]) {
#pragma unroll
    for (uint32_t step = 1; step < 4; step *= 2)
#pragma unroll
        for (uint32_t low = 0; low < 4; low++) {
            if (low & step) continue;
            const bool upper = threadIdx.x & step;
            const uint32_t got = __shfl_xor_sync(ALL_LANES, upper ? pairs[low] : pairs[low + step], step);
            pairs[low] = upper ? got : pairs[low], pairs[low + step] = upper ? pairs[low + step] : got;
        }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

/* A lane's share of one line, normalised: two values of each octet. The whole warp calls every function. */
template <int DIM> struct LineResult {
    const pd_attend_op &op;
    uint32_t line;
    bool exists;
    float log_weight;
    Floats<2> pairs[DIM / VECTOR];

    template <typename Visit> __device__ void each_pair_in(size_t index, Visit visit) {
        float *partial = op.partial_outputs + index * op.kv.head_dim + threadIdx.x % 4 * 2;
#pragma unroll
        for (uint32_t dim = 0; dim < DIM; dim += VECTOR)
            visit(pairs[dim / VECTOR], partial + dim, exists && dim < op.kv.head_dim);
    }

    /* This lane wrote the partial itself. Past the head size it reads the next line, for results that nothing uses. */
    __device__ void fold_into(uint32_t partial) {
        const size_t index = partial_index(op, partial, blockIdx.x, line);
        const Fold fold(op.partial_weights[index], log_weight);
        each_pair_in(index, [&](Floats<2> &pair, const float *from, bool) {
            const Floats<2> earlier = load<2>(from);
            pair = {fold(earlier[0], pair[0]), fold(earlier[1], pair[1])};
        });
        log_weight = fold.log_weight;
        __syncwarp();
    }

    __device__ void write_partial(uint32_t partial) {
        const size_t index = partial_index(op, partial, blockIdx.x, line);
        each_pair_in(index, [](Floats<2> pair, float *to, bool wanted) {
            if (wanted) store(to, pair);
        });
        if (exists) op.partial_weights[index] = log_weight;
    }

    /* The tensor cores wait meanwhile, so it pays to store 16 bytes at a time. */
    template <typename T> __device__ void write_output(pd_line_range lines) const {
        T *out = (T *)op.out + head_offset(op, lines, line, blockIdx.x);
#pragma unroll
        for (uint32_t first = 0; first < DIM / VECTOR; first += 4) {
            uint32_t packed[4];
#pragma unroll
            for (uint32_t i = 0; i < 4; i++) packed[i] = pack<T>(pairs[first + i][0], pairs[first + i][1]);
            const uint4 octet = transpose_fours(packed);
            if (const uint32_t dim = (first + threadIdx.x % 4) * VECTOR; exists && dim < op.kv.head_dim)
                *(uint4 *)(out + dim) = octet;
        }
    }
};
