/* The experts of so few rows that they seldom share one, which is all reading weights. As in gemv.cu, a block holds a
 * few whole matrix rows in registers.
 *
 * Every warp makes its row's choices for itself, which is quicker than a kernel that would make them once. The output
 * product treats the chosen matrices as one, side by side, and so needs nothing after it. */
#include "device/cuda/expert_choice.cuh"
#include "device/cuda/experts.h"

namespace {

constexpr int LOADS_PER_THREAD = 8; /* of 16 bytes: LOADS of each of ROWS rows */
constexpr uint32_t MAX_LOADS = 4, GOOD_THREADS = 512, MAX_THREADS = 1024;

struct Product {
    pd_experts_op op;
    pd_experts_scratch scratch;
    pd_matrix stack;
};

/* A thread's weights, and their sums with the inputs. */
template <typename Weight, int LOADS> struct Held {
    static constexpr int ROWS = LOADS_PER_THREAD / LOADS, WIDTH = sizeof(uint4) / sizeof(Weight);
    static constexpr bool FP8 = sizeof(Weight) == 1;
    uint4 bits[ROWS][LOADS];
    float scales[ROWS][LOADS];
    float sums[ROWS + 1] = {}; /* the last is spare */

    static __device__ uint32_t first_input(int load) { return (load * blockDim.x + threadIdx.x) * WIDTH; }

    __device__ void fetch(int r, int load, const pd_matrix &stack, uint32_t row, uint32_t input) {
        bits[r][load] = __ldcs((const uint4 *)((const Weight *)stack.weights + (size_t)row * stack.n_inputs + input));
        if (FP8) scales[r][load] = __ldg(pd_matrix_scale(&stack, row, input));
    }

    /* `x` is vector number `part` of the load's inputs. */
    __device__ void multiply(int load, int part, Floats<VECTOR> x) {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const uint4 b = bits[r][load];
            const Floats<VECTOR> weights = FP8 ? widen_fp8(part ? uint2{b.z, b.w} : uint2{b.x, b.y}) : widen<Weight>(b);
            float sum = FP8 ? 0 : sums[r];
            for (int i = 0; i < VECTOR; i++) sum += weights[i] * x[i];
            sums[r] = FP8 ? sums[r] + sum * scales[r][load] : sum;
        }
    }

    /* In the first warp, lane r gets the block's sum number r. */
    template <int COUNT> __device__ float add_up() const {
        __shared__ float partial[WARP][COUNT];
#pragma unroll
        for (int r = 0; r < COUNT; r++)
            if (float sum = warp_sum(sums[r]); threadIdx.x % WARP == 0) partial[threadIdx.x / WARP][r] = sum;
        __syncthreads();
        float total = 0;
        for (uint32_t warp = 0; threadIdx.x < COUNT && warp < blockDim.x / WARP; warp++)
            total += partial[warp][threadIdx.x];
        return total;
    }
};

/* The grid is outputs by choices by rows. It holds its successor back until the logits are complete. */
template <typename T, typename Weight, int LOADS>
__global__ void __launch_bounds__(MAX_THREADS) gated_product(const __grid_constant__ Product product) {
    using Weights = Held<Weight, LOADS>;
    constexpr int ROWS = Weights::ROWS, OUTPUTS = ROWS / 2;
    const pd_experts_shape shape = product.scratch.shape;
    const uint32_t row = blockIdx.z, first_output = blockIdx.x * OUTPUTS;
    const bool idle = only_pads(product.op.pages, row);
    wait_for_predecessor();
    let_successor_start();
    if (idle) return;

    Candidates<FEW_EXPERTS> candidates(product.scratch.logits + row * shape.n_experts, shape.n_experts, true);
    uint32_t expert;
    float logit;
    for (uint32_t choice = 0; choice <= blockIdx.y; choice++) expert = candidates.take_best(logit);
    Weights held;
#pragma unroll
    for (int i = 0; i < ROWS * LOADS; i++) {
        const int r = i / LOADS;
        held.fetch(r, i % LOADS, product.stack,
                   (2 * expert + r / OUTPUTS) * shape.expert_size + first_output + r % OUTPUTS,
                   min(held.first_input(i % LOADS), shape.width - held.WIDTH));
    }
#pragma unroll
    for (int v = 0, parts = held.WIDTH / VECTOR; v < LOADS * parts; v++) {
        const uint32_t at = held.first_input(v / parts) + v % parts * VECTOR;
        Floats<VECTOR> x = {}, gain = {};
        if (at < shape.width)
            x = load((const T *)product.op.in + row * shape.width + at), gain = load(product.op.norm.weight + at);
        held.sums[ROWS] += sum_of_squares(x);
        for (int i = 0; i < VECTOR; i++) x[i] *= gain[i];
        held.multiply(v / parts, v % parts, x);
    }

    const float sum = held.template add_up<ROWS + 1>();
    if (threadIdx.x >= WARP) return;
    const float scale = rsqrtf(__shfl_sync(ALL_LANES, sum, ROWS) / shape.width + product.op.norm.epsilon);
    const float up = __shfl_down_sync(ALL_LANES, sum, OUTPUTS);
    T *features = (T *)product.scratch.features + (row * shape.n_chosen + blockIdx.y) * shape.expert_size;
    if (threadIdx.x < OUTPUTS)
        features[first_output + threadIdx.x] = T(activate(product.op.activation, sum * scale) * up * scale);
}

/* The grid is outputs by rows. It fetches its weights while the gated product still runs. */
template <typename T, typename Weight, int LOADS>
__global__ void __launch_bounds__(MAX_THREADS) output_product(const __grid_constant__ Product product) {
    using Weights = Held<Weight, LOADS>;
    constexpr int ROWS = Weights::ROWS;
    const pd_experts_shape shape = product.scratch.shape;
    const uint32_t row = blockIdx.y, first_output = blockIdx.x * ROWS, n_features = shape.n_chosen * shape.expert_size;
    let_successor_start();
    if (only_pads(product.op.pages, row)) return wait_for_predecessor();

    const Choice own = Candidates<FEW_EXPERTS>(product.scratch.logits + row * shape.n_experts, shape.n_experts, false)
                           .take(shape.n_chosen, product.op.renormalised);
    Weights held;
#pragma unroll
    for (int l = 0; l < LOADS; l++) {
        const uint32_t at = min(held.first_input(l), n_features - held.WIDTH), choice = at / shape.expert_size;
        const uint32_t first_row = __shfl_sync(ALL_LANES, own.expert, choice) * shape.width + first_output;
#pragma unroll
        for (int r = 0; r < ROWS; r++) held.fetch(r, l, product.stack, first_row + r, at - choice * shape.expert_size);
    }
    wait_for_predecessor();

    T *out = (T *)product.op.out + row * shape.width + first_output + threadIdx.x;
    const float addend = threadIdx.x < ROWS ? (float)*out : 0;
#pragma unroll
    for (int v = 0, parts = held.WIDTH / VECTOR; v < LOADS * parts; v++) {
        const uint32_t first = held.first_input(v / parts), at = first + v % parts * VECTOR;
        const float share = __shfl_sync(ALL_LANES, own.share, first / shape.expert_size);
        Floats<VECTOR> x = {};
        if (at < n_features) x = load((const T *)product.scratch.features + row * n_features + at);
        for (int i = 0; i < VECTOR; i++) x[i] *= share;
        held.multiply(v / parts, v % parts, x);
    }
    const float sum = held.template add_up<ROWS>();
    if (threadIdx.x < ROWS) *out = T(addend + sum);
}

uint32_t count_loads(const pd_experts_op *op, const pd_matrix *stack) {
    return pd_matrix_row_bytes(stack) * (stack->gated ? 1 : op->scratch->shape.n_chosen) / sizeof(uint4);
}

template <typename T, typename Weight, int LOADS>
void launch_product(pd_cuda *cuda, const pd_experts_op *op, const pd_matrix *stack) {
    const uint32_t n_blocks = stack->n_stacked / Held<Weight, LOADS>::ROWS;
    const uint32_t n_threads = PD_ROUND_UP(PD_DIV_UP(count_loads(op, stack), LOADS), WARP);
    const Product product = {*op, *op->scratch, *stack};
    if (stack->gated)
        launch(cuda, gated_product<T, Weight, LOADS>,
               {dim3(n_blocks, op->scratch->shape.n_chosen, op->n_rows), n_threads}, product);
    else
        launch(cuda, output_product<T, Weight, LOADS>, {dim3(n_blocks, op->n_rows), n_threads}, product);
}

void multiply(pd_cuda *cuda, const pd_experts_op *op, const pd_matrix *stack) {
    with_types(cuda, stack, [&](auto type, auto weight) {
        using T = decltype(type);
        using Weight = decltype(weight);
        if (count_loads(op, stack) <= GOOD_THREADS)
            launch_product<T, Weight, 1>(cuda, op, stack);
        else
            launch_product<T, Weight, MAX_LOADS>(cuda, op, stack);
    });
}

} // namespace

bool pd_cuda_expert_gemv_fits(const pd_experts_op *op) {
    const pd_experts_shape shape = op->scratch->shape;
    const bool few_rows = op->n_rows == 1 || op->n_rows * shape.n_chosen <= shape.n_experts / 4;
    return few_rows && shape.n_experts <= FEW_EXPERTS && op->norm.kind == PD_NORM_RMS && !op->norm.bias &&
           PD_MAX(count_loads(op, op->input), count_loads(op, op->output)) <= MAX_LOADS * MAX_THREADS;
}

void pd_cuda_expert_gemv(pd_cuda *cuda, const pd_experts_op *op) {
    multiply(cuda, op, op->input);
    multiply(cuda, op, op->output);
}
