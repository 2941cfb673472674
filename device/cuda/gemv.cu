/* The product for one row, which is all reading weights. A block holds a few whole matrix rows in registers, and loads
 * them while the kernel before it still runs. An RMS norm costs nothing more: its scale applies to the sums.
 * FP8 weights are widened, and the row stays as it is. */
#include "device/cuda/epilogue.cuh"
#include "device/cuda/kernels.h"

namespace {

constexpr int LOADS_PER_THREAD = 8; /* of 16 bytes: LOADS of each of ROWS rows */
constexpr uint32_t MAX_LOADS = 4, GOOD_THREADS = 256, MAX_THREADS = 1024;

/* Vector number `part` of 16 bytes of weights. */
template <typename Weight> __device__ Floats<VECTOR> widen_part(uint4 bits, int part) {
    if constexpr (sizeof(Weight) == 1)
        return widen_fp8(part ? uint2{bits.z, bits.w} : uint2{bits.x, bits.y});
    else
        return widen<Weight>(bits);
}

/* In a gated product, the first half of a block's rows are gates and the second half their ups. With BLOCKS, each half
 * has one row of scales. */
template <typename T, typename Weight, bool BLOCKS, int LOADS>
__global__ void __launch_bounds__(MAX_THREADS)
    gemv(const __grid_constant__ pd_matrix matrix, const T *in, pd_norm norm, Epilogue<T> epilogue) {
    constexpr int ROWS = LOADS_PER_THREAD / LOADS, WIDTH = sizeof(uint4) / sizeof(Weight);
    constexpr bool ROW_SCALES = sizeof(Weight) == 1 && !BLOCKS;
    __shared__ float partial[ROWS + 1][WARP];
    let_successor_start();
    const uint32_t n_inputs = matrix.n_inputs, outputs = ROWS >> epilogue.gated, first_output = blockIdx.x * outputs;
    auto row_at = [&](uint32_t r) {
        const uint32_t output = min(first_output + (r & (outputs - 1)), epilogue.n_outputs - 1);
        return r < outputs ? output : epilogue.n_outputs + output;
    };
    uint4 held[ROWS][LOADS];
    float block_scales[2][LOADS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        const Weight *row = (const Weight *)matrix.weights + (size_t)row_at(r) * n_inputs;
#pragma unroll
        for (int l = 0; l < LOADS; l++) {
            const uint32_t at = min((l * blockDim.x + threadIdx.x) * WIDTH, n_inputs - WIDTH);
            held[r][l] = __ldcs((const uint4 *)(row + at));
            if (BLOCKS && r % (ROWS / 2) == 0)
                block_scales[r / (ROWS / 2)][l] = __ldg(pd_matrix_scale(&matrix, row_at(r), at));
        }
    }
    const float row_scale = ROW_SCALES && threadIdx.x < ROWS ? __ldg(matrix.scales + row_at(threadIdx.x)) : 1;
    if (norm.kind == PD_NORM_RMS && blockIdx.x == 0)
        for (uint32_t at = threadIdx.x * VECTOR; at < n_inputs; at += blockDim.x * VECTOR) prefetch(norm.weight + at);
    wait_for_predecessor();

    const bool finishes = threadIdx.x < outputs && first_output + threadIdx.x < epilogue.n_outputs;
    const float addend = finishes ? epilogue.addend(0, first_output + threadIdx.x) : 0;
    float sums[ROWS + 1] = {}; /* the last is of the input's squares */
#pragma unroll
    for (int v = 0; v < LOADS * WIDTH / VECTOR; v++) {
        const int l = v / (WIDTH / VECTOR), part = v % (WIDTH / VECTOR);
        const uint32_t at = (l * blockDim.x + threadIdx.x) * WIDTH + part * VECTOR;
        Floats<VECTOR> x = {};
        if (at < n_inputs) x = load(in + at);
        if (at < n_inputs && norm.kind == PD_NORM_RMS) {
            sums[ROWS] += sum_of_squares(x);
            Floats<VECTOR> gain = load(norm.weight + at);
            for (int i = 0; i < VECTOR; i++) x[i] *= gain[i];
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const Floats<VECTOR> row = widen_part<Weight>(held[r][l], part);
            float sum = BLOCKS ? 0 : sums[r];
            for (int i = 0; i < VECTOR; i++) sum += row[i] * x[i];
            sums[r] = BLOCKS ? sums[r] + sum * block_scales[r / (ROWS / 2)][l] : sum;
        }
    }
#pragma unroll
    for (int r = 0; r <= ROWS; r++)
        if (float sum = warp_sum(sums[r]); threadIdx.x % WARP == 0) partial[r][threadIdx.x / WARP] = sum;
    __syncthreads();

    const float up_scale = ROW_SCALES ? __shfl_down_sync(ALL_LANES, row_scale, outputs) : 1;
    if (!finishes) return;
    float sum = 0, up = 0, squares = 0;
    for (uint32_t warp = 0; warp < blockDim.x / WARP; warp++) {
        sum += partial[threadIdx.x][warp];
        up += partial[(threadIdx.x + outputs) % ROWS][warp];
        squares += partial[ROWS][warp];
    }
    float scale = norm.kind == PD_NORM_RMS ? rsqrtf(squares / n_inputs + norm.epsilon) : 1;
    epilogue.finish(0, first_output + threadIdx.x, sum * row_scale * scale, up * up_scale * scale, addend);
}

template <typename T, typename Weight, bool BLOCKS> auto kernel_for(uint32_t loads) {
    return loads == 1   ? gemv<T, Weight, BLOCKS, 1>
           : loads == 2 ? gemv<T, Weight, BLOCKS, 2>
                        : gemv<T, Weight, BLOCKS, 4>;
}

} // namespace

bool pd_cuda_gemv_fits(const pd_linear_op *op) {
    return op->n_rows == 1 && pd_matrix_row_bytes(op->matrix) <= MAX_LOADS * MAX_THREADS * sizeof(uint4) &&
           (!op->matrix->scales || pd_matrix_is_regular_fp8(op->matrix));
}

void pd_cuda_gemv(pd_cuda *cuda, const pd_linear_op *op) {
    const pd_matrix *matrix = op->matrix;
    uint32_t row_loads = pd_matrix_row_bytes(matrix) / sizeof(uint4), loads = 1;
    while (loads < MAX_LOADS && row_loads > loads * GOOD_THREADS) loads *= 2;
    LaunchShape shape = {PD_DIV_UP(pd_matrix_outputs(matrix), LOADS_PER_THREAD / loads >> matrix->gated),
                         PD_ROUND_UP(PD_DIV_UP(row_loads, loads), WARP)};
    with_types(cuda, matrix, [&](auto type, auto weight) {
        using T = decltype(type);
        using Weight = decltype(weight);
        launch(cuda,
               matrix->scale_shift ? kernel_for<T, Weight, sizeof(Weight) == 1>(loads)
                                   : kernel_for<T, Weight, false>(loads),
               shape, *matrix, (const T *)op->in, op->norm, Epilogue<T>(*op));
    });
}
