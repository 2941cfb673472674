/* Adds up the partial results of the jobs that a plan has split. */
#include "attention/cuda/partials.cuh"

namespace {

constexpr uint32_t THREADS = 128, BATCH = 4;

/* The block's line of its merge. The grid is merges by lines by KV heads. */
struct Line {
    const pd_attend_op &op;
    const pd_merge job = op.workers[blockIdx.x].merge;

    /* Returns whether there is such a line. */
    __device__ bool await() const {
        const bool exists = job.n_partials > 0 && blockIdx.y < job.lines.n_lines;
        if (exists || blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_predecessor();
        return exists;
    }

    /* Calls add(four results, their log weight) for BATCH partials. Past the last, the weight is zero. */
    template <typename Add> __device__ void add_batch(uint32_t first, uint32_t dim, Add add) const {
        Floats<4> parts[BATCH];
        float weights[BATCH];
#pragma unroll
        for (uint32_t i = 0; i < BATCH; i++) {
            size_t index =
                partial_index(op, job.first_partial + min(first + i, job.n_partials - 1), blockIdx.z, blockIdx.y);
            parts[i] = load<4>(op.partial_outputs + index * op.kv.head_dim + dim);
            weights[i] = first + i < job.n_partials ? op.partial_weights[index] : -INFINITY;
        }
#pragma unroll
        for (uint32_t i = 0; i < BATCH; i++) add(parts[i], weights[i]);
    }

    template <typename T> __device__ void write(uint32_t dim, Floats<4> results) const {
        store((T *)op.out + head_offset(op, job.lines, blockIdx.y, blockIdx.z) + dim, results);
    }
};

/* Teams of threads split the partial results between them. */
template <typename T> __global__ void __launch_bounds__(THREADS) merge(const __grid_constant__ pd_attend_op op) {
    __shared__ Floats<4> sums[THREADS];
    __shared__ float log_weights[THREADS];
    let_successor_start();
    const Line line = {op};
    if (!line.await()) return;

    const uint32_t lanes = op.kv.head_dim / 4, n_teams = THREADS / lanes, team = threadIdx.x / lanes,
                   dim = threadIdx.x % lanes * 4;
    Blend blend;
    for (uint32_t first = team * BATCH; team < n_teams && first < line.job.n_partials; first += n_teams * BATCH)
        line.add_batch(first, dim, [&](Floats<4> part, float log_weight) { blend.add(part, log_weight); });
    sums[threadIdx.x] = blend.result(), log_weights[threadIdx.x] = blend.log_weight();
    __syncthreads();
    if (team != 0) return;
    for (uint32_t other = 1; other < n_teams; other++)
        blend.add(sums[other * lanes + threadIdx.x], log_weights[other * lanes + threadIdx.x]);
    line.write<T>(dim, blend.result());
}

template <typename T> __global__ void __launch_bounds__(THREADS) fold_spans(const __grid_constant__ pd_attend_op op) {
    let_successor_start();
    const Line line = {op};
    const uint32_t dim = threadIdx.x * 4;
    if (!line.await() || dim >= op.kv.head_dim) return;

    Floats<4> results = {};
    float log_weight = -INFINITY;
    for (uint32_t first = 0; first < line.job.n_partials; first += BATCH)
        line.add_batch(first, dim, [&](Floats<4> span, float span_log_weight) {
            const Fold fold(log_weight, span_log_weight);
            for (int i = 0; i < 4; i++) results[i] = fold(results[i], span[i]);
            log_weight = fold.log_weight;
        });
    line.write<T>(dim, results);
}

} // namespace

void pd_merge_partials(pd_cuda *cuda, const pd_attend_op *op, uint32_t n_merges, uint32_t n_lines) {
    with_type(cuda->base.activation_type, [&](auto type) {
        using T = decltype(type);
        launch(cuda, op->shape.in_spans ? fold_spans<T> : merge<T>, {dim3(n_merges, n_lines, op->kv.n_heads), THREADS},
               *op);
    });
}
