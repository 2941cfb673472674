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

template <typename T> __global__ void make_dummy_weights(pd_weight_range range, uint64_t seed) {
    for_each_index(range.count, [&](uint64_t i) {
        float weight = pd_dummy_weight(seed, range.first + i, range.n_inputs);
        /* Through the stored type, so that a seed gives the weights that it gives on the CPU. */
        if (range.stored_type != PD_F32)
            weight = range.stored_type == PD_F16 ? (float)__half(weight) : (float)__nv_bfloat16(weight);
        ((T *)range.part)[range.first + i] = T(weight);
    });
}

} // namespace

void pd_cuda_copy_small(pd_cuda *cuda, const pd_strided_copy *copy) {
    size_t all = (size_t)copy->to | (size_t)copy->from | copy->run_bytes | copy->to_stride | copy->from_stride;
    size_t word = all % sizeof(uint32_t) ? 1 : sizeof(uint32_t);
    cuda->may_overlap = false;
    launch(cuda, word == 1 ? copy_runs<char> : copy_runs<uint32_t>,
           {blocks_for(copy->run_bytes / word * copy->n_runs), THREADS}, *copy);
    cuda->may_overlap = false;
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
