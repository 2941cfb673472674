/* Kernels that move data: a step's small transfers, and weights that cannot be copied as they are stored. */
#include "device/cuda/kernels.h"
#include "device/cuda/vector.cuh"

namespace {

constexpr uint32_t THREADS = 256, MAX_BLOCKS = 1024;

uint32_t blocks_for(uint64_t count) { return (uint32_t)PD_MIN(PD_DIV_UP(count, THREADS), MAX_BLOCKS); }

template <typename Body> __device__ void for_each_index(uint64_t count, Body body) {
    for (uint64_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) body(i);
}

template <typename Word> __global__ void copy_runs(pd_strided_copy copy) {
    const size_t words = copy.run_bytes / sizeof(Word);
    for_each_index(words * copy.n_runs, [&](uint64_t i) {
        size_t run = i / words, word = i % words;
        ((Word *)((char *)copy.to + run * copy.to_stride))[word] =
            ((const Word *)((const char *)copy.from + run * copy.from_stride))[word];
    });
}

__device__ float stored_value(const void *stored, pd_dtype type, uint64_t i) {
    if (type == PD_F32) return ((const float *)stored)[i];
    return type == PD_F16 ? (float)((const __half *)stored)[i] : (float)((const __nv_bfloat16 *)stored)[i];
}

template <typename T> __global__ void convert_weights(pd_weight_range range, const void *stored) {
    for_each_index(range.count, [&](uint64_t i) {
        uint64_t at = range.first + i;
        if (range.transposed) at = at % range.n_outputs * range.n_inputs + at / range.n_outputs;
        ((T *)range.part)[at] = T(stored_value(stored, range.stored_type, i));
    });
}

/* Through the stored type, so that a seed gives the weights that it gives on the CPU. */
__device__ float dummy_value(uint64_t seed, pd_dtype type, uint64_t i, uint32_t n_inputs) {
    const float weight = pd_dummy_weight(seed, i, n_inputs);
    return type == PD_F32 ? weight : type == PD_F16 ? (float)__half(weight) : (float)__nv_bfloat16(weight);
}

template <typename T> __global__ void make_dummy_weights(pd_weight_range range, uint64_t seed) {
    for_each_index(range.count, [&](uint64_t i) {
        ((T *)range.part)[range.first + i] = T(dummy_value(seed, range.stored_type, range.first + i, range.n_inputs));
    });
}

/* A block takes the weights of one scale, which are a row, or `height` rows of a width that divides THREADS. */
__global__ void round_weights(const __grid_constant__ pd_weight_patch patch, const void *stored, uint64_t seed,
                              uint32_t height, uint32_t width) {
    const uint32_t top = blockIdx.x * height, bottom = min(top + height, patch.n_rows);
    const uint32_t left = blockIdx.y * width, right = min(left + width, patch.n_inputs);
    const uint32_t across = height == 1 ? THREADS : width;
    auto each_weight = [&](auto visit) {
        for (uint32_t row = top + threadIdx.x / across; row < bottom; row += THREADS / across)
            for (uint32_t input = left + threadIdx.x % across; input < right; input += across) {
                const size_t at = (size_t)(patch.first_row + row) * patch.part.n_inputs + patch.first_input + input;
                visit(at, stored ? stored_value(stored, patch.stored_type, (size_t)row * patch.n_inputs + input)
                                 : dummy_value(seed, patch.stored_type, at, patch.part.n_inputs));
            }
    };
    float largest = 0;
    each_weight([&](size_t, float weight) { largest = fmaxf(largest, fabsf(weight)); });
    const float scale = pd_fp8_scale(block_max(largest));
    each_weight(
        [&](size_t at, float weight) { ((__nv_fp8_e4m3 *)patch.part.weights)[at] = __nv_fp8_e4m3(weight / scale); });
    if (const uint32_t row = top + (threadIdx.x << patch.part.scale_shift); row < bottom)
        *pd_matrix_scale(&patch.part, patch.first_row + row, patch.first_input + left) = scale;
}

/* A block takes a row. */
template <typename T> __global__ void widen_weights(T *to, const __grid_constant__ pd_matrix matrix) {
    const size_t first = (size_t)blockIdx.x * matrix.n_inputs;
    for (uint32_t at = threadIdx.x * VECTOR; at < matrix.n_inputs; at += THREADS * VECTOR) {
        const uint2 bits = *(const uint2 *)((const char *)matrix.weights + first + at);
        const float scale = *pd_matrix_scale(&matrix, blockIdx.x, at);
        Floats<VECTOR> weights = widen_fp8(bits);
        for (float &weight : weights.at) weight *= scale;
        store(to + first + at, weights);
    }
}

/* For a kernel that writes what others read before they wait for their predecessor. */
template <typename... Arguments> void launch_alone(pd_cuda *cuda, Arguments... arguments) {
    cuda->may_overlap = false;
    launch(cuda, arguments...);
    cuda->may_overlap = false;
}

} // namespace

void pd_cuda_copy_small(pd_cuda *cuda, const pd_strided_copy *copy) {
    size_t all = (size_t)copy->to | (size_t)copy->from | copy->run_bytes | copy->to_stride | copy->from_stride;
    size_t word = all % sizeof(uint32_t) ? 1 : sizeof(uint32_t);
    launch_alone(cuda, word == 1 ? copy_runs<char> : copy_runs<uint32_t>,
                 LaunchShape{blocks_for(copy->run_bytes / word * copy->n_runs), THREADS}, *copy);
}

cudaError_t pd_cuda_convert_weights(cudaStream_t stream, const pd_weight_range *range, const void *stored) {
    with_type(range->type, [&](auto type) {
        convert_weights<decltype(type)><<<blocks_for(range->count), THREADS, 0, stream>>>(*range, stored);
    });
    return cudaGetLastError();
}

cudaError_t pd_cuda_make_dummy_weights(cudaStream_t stream, const pd_weight_range *range, uint64_t seed) {
    with_type(range->type, [&](auto type) {
        make_dummy_weights<decltype(type)><<<blocks_for(range->count), THREADS, 0, stream>>>(*range, seed);
    });
    return cudaGetLastError();
}

cudaError_t pd_cuda_round_weights(cudaStream_t stream, const pd_weight_patch *patch, const void *stored,
                                  uint64_t seed) {
    const bool blocks = patch->scaling == PD_FP8_PER_BLOCK;
    const uint32_t height = blocks ? PD_FP8_BLOCK : 1, width = blocks ? (uint32_t)PD_FP8_BLOCK : patch->n_inputs;
    const dim3 grid(PD_DIV_UP(patch->n_rows, height), PD_DIV_UP(patch->n_inputs, width));
    round_weights<<<grid, THREADS, 0, stream>>>(*patch, stored, seed, height, width);
    return cudaGetLastError();
}

void pd_cuda_widen_weights(pd_cuda *cuda, const pd_matrix *matrix) {
    with_type(cuda->base.activation_type, [&](auto type) {
        using T = decltype(type);
        launch_alone(cuda, widen_weights<T>, LaunchShape{matrix->n_stacked, THREADS}, (T *)cuda->widened, *matrix);
    });
}
