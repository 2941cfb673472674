/* Arithmetic that kernels share: short vectors of activations, reductions and activation functions. */
#pragma once

#include "base/math.h"
#include "device/cuda/launch.cuh"

#include <type_traits>

constexpr int WARP = 32;
constexpr int VECTOR = PD_CUDA_VECTOR;
constexpr unsigned ALL_LANES = ~0U;

/* N elements that move as one aligned access. */
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed { T at[N]; };

template <int N> struct Floats {
    float at[N];
    __device__ float &operator[](int i) { return at[i]; }
    __device__ float operator[](int i) const { return at[i]; }
};

/* 16-bit elements travel in pairs: left to itself, the compiler gives each a register of its own. */
template <typename T> __device__ float2 unpack(uint32_t pair) {
    if constexpr (std::is_same_v<T, __half>)
        return __half22float2(__half2_raw{(uint16_t)pair, (uint16_t)(pair >> 16)});
    else
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

template <typename T> __device__ uint32_t pack(float low, float high) {
    uint32_t pair;
    if constexpr (std::is_same_v<T, __half>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <typename T, int PAIRS> __device__ Floats<2 * PAIRS> widen(Packed<uint32_t, PAIRS> pairs) {
    Floats<2 * PAIRS> wide;
#pragma unroll
    for (int i = 0; i < PAIRS; i++) wide[2 * i] = unpack<T>(pairs.at[i]).x, wide[2 * i + 1] = unpack<T>(pairs.at[i]).y;
    return wide;
}

template <typename T> __device__ Floats<VECTOR> widen(uint4 bits) {
    return widen<T, 4>({bits.x, bits.y, bits.z, bits.w});
}

/* The two FP8 values in the low 16 bits, which are finite, as two halves. */
__device__ inline uint32_t widen_fp8(uint32_t pair) {
#if __CUDA_ARCH__ >= 890
    const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2((__nv_fp8x2_storage_t)pair, __NV_E4M3);
#else
    /* The toolkit's emulation branches on every value. Moved into a half's fields, the bits are 256 times too small. */
    const uint32_t high_bytes = __byte_perm(pair, 0, 0x1404),
                   bits = (high_bytes & 0x80008000) | (high_bytes & 0x7f007f00) >> 1;
    const __half2_raw halves = __hmul2(__half2_raw{(uint16_t)bits, (uint16_t)(bits >> 16)}, __float2half2_rn(256));
#endif
    return halves.x | (uint32_t)halves.y << 16;
}

__device__ inline Floats<VECTOR> widen_fp8(uint2 bits) {
    return widen<__half>(uint4{widen_fp8(bits.x), widen_fp8(bits.x >> 16), widen_fp8(bits.y), widen_fp8(bits.y >> 16)});
}

/* Saturates, and keeps NaN. */
__device__ inline uint2 pack_fp8(Floats<VECTOR> x) {
    auto pair = [&](int i) { return (uint32_t)__nv_cvt_float2_to_fp8x2({x[i], x[i + 1]}, __NV_SATFINITE, __NV_E4M3); };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

template <int N = VECTOR, typename T> __device__ Floats<N> load(const T *from) {
    if constexpr (sizeof(T) == 2 && N > 1) {
        return widen<T>(*reinterpret_cast<const Packed<uint32_t, N / 2> *>(from));
    } else {
        const auto packed = *reinterpret_cast<const Packed<T, N> *>(from);
        Floats<N> wide;
#pragma unroll
        for (int i = 0; i < N; i++) wide[i] = (float)packed.at[i];
        return wide;
    }
}

template <typename T, int N> __device__ void store(T *to, Floats<N> wide) {
    constexpr bool IN_PAIRS = sizeof(T) == 2 && N > 1;
    Packed<std::conditional_t<IN_PAIRS, uint32_t, T>, (N >> IN_PAIRS)> packed;
#pragma unroll
    for (int i = 0; i < N >> IN_PAIRS; i++)
        if constexpr (IN_PAIRS)
            packed.at[i] = pack<T>(wide[2 * i], wide[2 * i + 1]);
        else
            packed.at[i] = T(wide[i]);
    *reinterpret_cast<decltype(packed) *>(to) = packed;
}

template <int N> __device__ float sum_of_squares(Floats<N> x) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; i++) sum += x[i] * x[i];
    return sum;
}

/* Over each aligned group of `lanes` lanes, a power of two. */
__device__ inline float warp_sum(float value, int lanes = WARP) {
    for (int step = lanes / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

__device__ inline float warp_max(float value, int lanes = WARP) {
    for (int step = lanes / 2; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

/* Every thread of the block calls it and gets the result. Zero must not change one. */
template <typename Reduce> __device__ float across_block(float value, Reduce across_warp) {
    __shared__ float results[WARP];
    unsigned lane = threadIdx.x % WARP;
    value = across_warp(value);
    __syncthreads();
    if (lane == 0) results[threadIdx.x / WARP] = value;
    __syncthreads();
    return across_warp(lane < blockDim.x / WARP ? results[lane] : 0);
}

__device__ inline float block_sum(float value) {
    return across_block(value, [](float x) { return warp_sum(x); });
}

/* Of values that are not negative. */
__device__ inline float block_max(float value) {
    return across_block(value, [](float x) { return warp_max(x); });
}

/* For data that is read once. Streamed without it, weights and keys push activations and even code out of L2. */
__device__ inline uint64_t evict_first_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

__device__ inline uint64_t evict_normal_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

__device__ inline void prefetch(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ inline float times_sigmoid(float x, float of) { return __fdividef(x, 1 + __expf(-of)); }

__device__ inline float activate(pd_activation activation, float x) {
    switch (activation) {
    case PD_ACT_SILU: return times_sigmoid(x, x);
    /* (1 + tanh(y)) / 2 is sigmoid(2y), and 1.59... is 2 sqrt(2 / pi). */
    case PD_ACT_GELU_TANH: return times_sigmoid(x, 1.5957691216F * (x + 0.044715F * x * x * x));
    case PD_ACT_GELU_ERF: return x * 0.5F * (1 + erff(x * 0.7071067812F));
    case PD_ACT_RELU: return x < 0 ? 0 : x;
    default: return x;
    }
}
