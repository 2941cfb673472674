/* The product for one row, which is all reading weights. A block holds a few whole matrix rows in registers, and loads
 * them while the kernel before it still runs. An RMS norm costs nothing more: its scale applies to the sums. */
#include "device/cuda/epilogue.cuh"
#include "device/cuda/kernels.h"

namespace {

constexpr int VECTORS_PER_THREAD = 8; /* LOADS of each of ROWS rows */
constexpr uint32_t MAX_LOADS = 4, GOOD_THREADS = 256, MAX_THREADS = 1024;

/* In a gated product, the first half of a block's rows are gates and the second half their ups. */
template <typename T, int LOADS>
__global__ void __launch_bounds__(MAX_THREADS)
    gemv(const T *weights, const T *in, uint32_t n_inputs, pd_norm norm, Epilogue<T> epilogue) {
    constexpr int ROWS = VECTORS_PER_THREAD / LOADS;
    __shared__ float partial[ROWS + 1][WARP];
    let_successor_start();
    const uint32_t outputs = ROWS >> epilogue.gated, first_output = blockIdx.x * outputs;
    uint4 held[ROWS][LOADS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        uint32_t output = min(first_output + (r & (outputs - 1)), epilogue.n_outputs - 1);
        const T *row = weights + (size_t)(r < outputs ? output : epilogue.n_outputs + output) * n_inputs;
#pragma unroll
        for (int l = 0; l < LOADS; l++)
            held[r][l] = __ldcs((const uint4 *)row + min(l * blockDim.x + threadIdx.x, n_inputs / VECTOR - 1));
    }
    if (norm.kind == PD_NORM_RMS && blockIdx.x == 0)
        for (uint32_t at = threadIdx.x * VECTOR; at < n_inputs; at += blockDim.x * VECTOR) prefetch(norm.weight + at);
    wait_for_predecessor();

    const bool finishes = threadIdx.x < outputs && first_output + threadIdx.x < epilogue.n_outputs;
    const float addend = finishes ? epilogue.addend(0, first_output + threadIdx.x) : 0;
    float sums[ROWS + 1] = {}; /* the last is of the input's squares */
#pragma unroll
    for (int l = 0; l < LOADS; l++) {
        uint32_t at = (l * blockDim.x + threadIdx.x) * VECTOR;
        Floats<VECTOR> x = {};
        if (at < n_inputs) x = load(in + at);
        if (at < n_inputs && norm.kind == PD_NORM_RMS) {
            sums[ROWS] += sum_of_squares(x);
            Floats<VECTOR> gain = load(norm.weight + at);
            for (int i = 0; i < VECTOR; i++) x[i] *= gain[i];
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const Floats<VECTOR> row = widen<T>(held[r][l]);
            for (int i = 0; i < VECTOR; i++) sums[r] += row[i] * x[i];
        }
    }
#pragma unroll
    for (int r = 0; r <= ROWS; r++)
        if (float sum = warp_sum(sums[r]); threadIdx.x % WARP == 0) partial[r][threadIdx.x / WARP] = sum;
    __syncthreads();

    if (!finishes) return;
    float sum = 0, up = 0, squares = 0;
    for (uint32_t warp = 0; warp < blockDim.x / WARP; warp++) {
        sum += partial[threadIdx.x][warp];
        up += partial[(threadIdx.x + outputs) % ROWS][warp];
        squares += partial[ROWS][warp];
    }
    float scale = norm.kind == PD_NORM_RMS ? rsqrtf(squares / n_inputs + norm.epsilon) : 1;
    epilogue.finish(0, first_output + threadIdx.x, sum * scale, up * scale, addend);
}

} // namespace

bool pd_cuda_gemv_fits(const pd_linear_op *op) {
    return op->n_rows == 1 && op->matrix->n_inputs <= MAX_LOADS * MAX_THREADS * VECTOR;
}

void pd_cuda_gemv(pd_cuda *cuda, const pd_linear_op *op) {
    const pd_matrix *matrix = op->matrix;
    uint32_t n_vectors = matrix->n_inputs / VECTOR, loads = 1;
    while (loads < MAX_LOADS && n_vectors > loads * GOOD_THREADS) loads *= 2;
    LaunchShape shape = {PD_DIV_UP(pd_matrix_outputs(matrix), VECTORS_PER_THREAD / loads >> matrix->gated),
                         PD_ROUND_UP(PD_DIV_UP(n_vectors, loads), WARP)};
    with_type(cuda->base.activation_type, [&](auto type) {
        using T = decltype(type);
        launch(cuda,
               loads == 1   ? gemv<T, 1>
               : loads == 2 ? gemv<T, 2>
                            : gemv<T, 4>,
               shape, (const T *)matrix->weights, (const T *)op->in, matrix->n_inputs, op->norm, Epilogue<T>(*op));
    });
}
