/* Kernels that treat each row of activations alone: embedding, norms, rounding to FP8, gathering and activations. */
#include "device/cuda/kernels.h"
#include "device/cuda/vector.cuh"

namespace {

constexpr uint32_t MAX_THREADS = 512;

/* One block to a row. */
LaunchShape row_blocks(uint32_t n_rows, uint32_t width) {
    return {n_rows, PD_MIN(PD_ROUND_UP(width / VECTOR, WARP), MAX_THREADS)};
}

template <typename Body> __device__ void for_each_vector(uint32_t width, Body body) {
    for (uint32_t at = threadIdx.x * VECTOR; at < width; at += blockDim.x * VECTOR) body(at);
}

template <typename T> __global__ void embed(pd_embed_op op, const T *table, const T *position_table, uint32_t width) {
    let_successor_start();
    wait_for_predecessor();
    int32_t token = op.tokens[blockIdx.x];
    if (token < 0) token = op.last_tokens[-1 - token];
    for_each_vector(width, [&](uint32_t at) {
        Floats<VECTOR> x = load(table + (size_t)token * width + at), position = {};
        if (position_table) position = load(position_table + (size_t)op.positions[blockIdx.x] * width + at);
        for (int i = 0; i < VECTOR; i++) x[i] = x[i] * op.scale + position[i];
        store((T *)op.out + (size_t)blockIdx.x * width + at, x);
    });
}

template <typename T> __device__ float mean_of(const T *row, uint32_t width) {
    float sum = 0;
    for_each_vector(width, [&](uint32_t at) {
        for (float x : load(row + at).at) sum += x;
    });
    return block_sum(sum) / width;
}

/* The block's row of op.in, under op's norm if it has one. Waits for the predecessor. */
template <typename T> struct NormedRow {
    const pd_norm &norm;
    const T *in;
    float mean = 0, scale = 1;

    __device__ explicit NormedRow(const pd_add_norm_op &op)
        : norm(op.norm), in((const T *)op.in + (size_t)blockIdx.x * op.width) {
        /* The weights come from device memory: fetch them while there is nothing else to do. */
        if (norm.kind != PD_NORM_NONE) for_each_vector(op.width, [&](uint32_t at) { prefetch(norm.weight + at); });
        wait_for_predecessor();
        if (norm.kind == PD_NORM_NONE) return;
        if (norm.kind == PD_NORM_LAYER) mean = mean_of(in, op.width);
        float squares = 0;
        for_each_vector(op.width, [&](uint32_t at) {
            for (float x : load(in + at).at) squares += (x - mean) * (x - mean);
        });
        scale = rsqrtf(block_sum(squares) / op.width + norm.epsilon);
    }

    __device__ Floats<VECTOR> vector(uint32_t at, Floats<VECTOR> addend = {}) const {
        Floats<VECTOR> x = load(in + at);
        if (norm.kind == PD_NORM_NONE) return x;
        Floats<VECTOR> weight = load(norm.weight + at), bias = {};
        if (norm.bias) bias = load(norm.bias + at);
        for (int i = 0; i < VECTOR; i++) x[i] = addend[i] + (x[i] - mean) * scale * weight[i] + bias[i];
        return x;
    }
};

template <typename T, bool ADD> __global__ void norm(const __grid_constant__ pd_add_norm_op op) {
    __builtin_assume(op.norm.kind != PD_NORM_NONE);
    let_successor_start();
    const NormedRow<T> row(op);
    T *out = (T *)op.out + (size_t)blockIdx.x * op.width;
    for_each_vector(op.width,
                    [&](uint32_t at) { store(out + at, ADD ? row.vector(at, load(out + at)) : row.vector(at)); });
}

template <typename T> __global__ void round_rows(const __grid_constant__ pd_add_norm_op op, float *scales) {
    let_successor_start();
    const NormedRow<T> row(op);
    float largest = 0;
#pragma unroll 4
    for (uint32_t at = threadIdx.x * VECTOR; at < op.width; at += blockDim.x * VECTOR)
        for (float x : row.vector(at).at) largest = fmaxf(largest, fabsf(x));
    const float scale = pd_fp8_scale(block_max(largest)), gain = 1 / scale;
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
    for_each_vector(op.width, [&](uint32_t at) {
        Floats<VECTOR> x = row.vector(at);
        for (float &value : x.at) value *= gain;
        *(uint2 *)((char *)op.out + (size_t)blockIdx.x * op.width + at) = pack_fp8(x);
    });
}

__global__ void gather(pd_gather_op op) {
    let_successor_start();
    wait_for_predecessor();
    const uint4 *in = (const uint4 *)op.in + (size_t)op.rows[blockIdx.x] * op.width / VECTOR;
    uint4 *out = (uint4 *)op.out + (size_t)blockIdx.x * op.width / VECTOR;
    for_each_vector(op.width, [&](uint32_t at) { out[at / VECTOR] = in[at / VECTOR]; });
}

/* blockIdx.y picks a stretch of the row, N elements to a thread. */
template <typename T, int N>
__global__ void activate_rows(T *out, const T *product, uint32_t width, bool gated, pd_activation activation) {
    let_successor_start();
    wait_for_predecessor();
    uint32_t at = (blockIdx.y * blockDim.x + threadIdx.x) * N;
    if (at >= width) return;
    const T *in = product + (size_t)blockIdx.x * (width << gated) + at;
    Floats<N> x = load<N>(in), up = {};
    if (gated) up = load<N>(in + width);
#pragma unroll
    for (int i = 0; i < N; i++) x[i] = activate(activation, x[i]) * (gated ? up[i] : 1);
    store(out + (size_t)blockIdx.x * width + at, x);
}

/* With many rows, smaller blocks keep more of them in flight. A block's size sets the order of its sums. */
LaunchShape norm_blocks(const pd_cuda *cuda, const pd_add_norm_op *op) {
    LaunchShape shape = row_blocks(op->n_rows, op->width);
    if (op->n_rows > 4 * cuda->n_sms || cuda->base.deterministic)
        shape.block.x = PD_MIN(shape.block.x, MAX_THREADS / 2);
    return shape;
}

template <bool ADD> void launch_norm(pd_cuda *cuda, const pd_add_norm_op *op) {
    with_type(cuda->base.activation_type,
              [&](auto type) { launch(cuda, norm<decltype(type), ADD>, norm_blocks(cuda, op), *op); });
}

} // namespace

void pd_cuda_embed(pd_device *device, const pd_embed_op *op) {
    with_type(device->activation_type, [&](auto type) {
        using T = decltype(type);
        const void *positions = op->position_table ? op->position_table->weights : nullptr;
        launch(pd_cuda_of(device), embed<T>, row_blocks(op->n_rows, op->table->n_inputs), *op,
               (const T *)op->table->weights, (const T *)positions, op->table->n_inputs);
    });
}

void pd_cuda_norm(pd_cuda *cuda, const pd_add_norm_op *op) { launch_norm<false>(cuda, op); }
void pd_cuda_add_norm(pd_device *device, const pd_add_norm_op *op) { launch_norm<true>(pd_cuda_of(device), op); }

void pd_cuda_round_rows(pd_cuda *cuda, const pd_add_norm_op *op) {
    with_type(cuda->base.activation_type, [&](auto type) {
        launch(cuda, round_rows<decltype(type)>, norm_blocks(cuda, op), *op, cuda->row_scales);
    });
}

void pd_cuda_gather(pd_device *device, const pd_gather_op *op) {
    launch(pd_cuda_of(device), gather, row_blocks(op->n_rows, op->width), *op);
}

void pd_cuda_activate(pd_cuda *cuda, const pd_linear_op *op, const void *product) {
    constexpr uint32_t THREADS = 256;
    uint32_t width = pd_matrix_outputs(op->matrix), per_thread = width % VECTOR ? 1 : VECTOR;
    LaunchShape shape = {dim3(op->n_rows, PD_DIV_UP(width / per_thread, THREADS)), THREADS};
    with_type(cuda->base.activation_type, [&](auto type) {
        using T = decltype(type);
        launch(cuda, per_thread == 1 ? activate_rows<T, 1> : activate_rows<T, VECTOR>, shape, (T *)op->out,
               (const T *)product, width, op->matrix->gated, op->activation);
    });
}
