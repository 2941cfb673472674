/* Adds up the partial results of the jobs that a plan has split. */
#include "attention/cuda/partials.cuh"

namespace {

constexpr uint32_t THREADS = 128;

/* The grid is merges by lines by KV heads. Teams of threads split the partial results between them. */
template <typename T> __global__ void __launch_bounds__(THREADS) merge(const __grid_constant__ pd_attend_op op) {
    constexpr uint32_t BATCH = 4;
    __shared__ Floats<4> sums[THREADS];
    __shared__ float log_weights[THREADS];
    let_successor_start();
    const pd_merge job = op.workers[blockIdx.x].merge;
    const uint32_t line = blockIdx.y, kv_head = blockIdx.z, lanes = op.kv.head_dim / 4, n_teams = THREADS / lanes;
    const bool idle = job.n_partials == 0 || line >= job.lines.n_lines;
    if (!idle || blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_predecessor();
    if (idle) return;

    const uint32_t team = threadIdx.x / lanes, dim = threadIdx.x % lanes * 4;
    Blend blend;
    for (uint32_t first = team * BATCH; team < n_teams && first < job.n_partials; first += n_teams * BATCH) {
        Floats<4> parts[BATCH];
        float weights[BATCH];
#pragma unroll
        for (uint32_t i = 0; i < BATCH; i++) {
            size_t index = partial_index(op, job.first_partial + min(first + i, job.n_partials - 1), kv_head, line);
            parts[i] = load<4>(op.partial_outputs + index * op.kv.head_dim + dim);
            weights[i] = first + i < job.n_partials ? op.partial_weights[index] : -INFINITY;
        }
#pragma unroll
        for (uint32_t i = 0; i < BATCH; i++) blend.add(parts[i], weights[i]);
    }
    sums[threadIdx.x] = blend.result(), log_weights[threadIdx.x] = blend.log_weight();
    __syncthreads();
    if (team != 0) return;
    for (uint32_t other = 1; other < n_teams; other++)
        blend.add(sums[other * lanes + threadIdx.x], log_weights[other * lanes + threadIdx.x]);
    store((T *)op.out + head_offset(op, job.lines, line, kv_head) + dim, blend.result());
}

} // namespace

void pd_merge_partials(pd_cuda *cuda, const pd_attend_op *op, uint32_t n_merges, uint32_t n_lines) {
    with_type(cuda->base.activation_type, [&](auto type) {
        launch(cuda, merge<decltype(type)>, {dim3(n_merges, n_lines, op->kv.n_heads), THREADS}, *op);
    });
}
