/* Thin wrappers of Hopper's instructions: transaction barriers, tensor copies (TMA) and warpgroup products (wgmma).
 * Use them only under __CUDA_ARCH_FEAT_SM90_ALL. Shared memory is named by 32-bit addresses. */
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
#include <type_traits>

struct Barrier {
    uint64_t state;

    __device__ uint32_t address() { return (uint32_t)__cvta_generic_to_shared(&state); }
    __device__ void init(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    }
    __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
    /* Arrives, and keeps the phase open until copies have delivered `bytes`. */
    __device__ void expect(uint32_t bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    }
    /* Waits for the end of phase number `phase`, counted from 0. */
    __device__ void wait(uint32_t phase) {
        for (uint32_t ended = 0; !ended;)
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(ended)
                         : "r"(address()), "r"(phase & 1)
                         : "memory");
    }
};

/* Between initialising barriers and the block barrier that publishes them to the copy engine. */
__device__ inline void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

/* A barrier for the cluster that does not wait for stores. */
__device__ inline void meet_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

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

/* Copies the map's box at (column, row). What lies outside the tensor arrives as zeros, and counts as delivered. */
__device__ inline void copy_box(uint32_t to, const CUtensorMap &map, uint32_t column, uint32_t row, Barrier &done,
                                uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(done.address()), "l"(policy)
                 : "memory");
}

__device__ inline void prefetch_box(const CUtensorMap &map, uint32_t column, uint32_t row) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row));
}

__device__ inline void prefetch_map(const CUtensorMap &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

/* An operand whose rows are 128 swizzled bytes, so that eight of them take 1024. */
__device__ inline uint64_t swizzled_operand(uint32_t address) {
    constexpr uint64_t STRIDES = 1ULL << 16 | (1024ULL >> 4) << 32, SWIZZLE_128 = 1ULL << 62;
    return (address & 0x3ffff) >> 4 | STRIDES | SWIZZLE_128;
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int COUNT> __device__ void wgmma_end(float (&sums)[COUNT]) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    /* The compiler must not read the sums before the wait. */
#pragma unroll
    for (float &sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// clang-format off
#define SUMS_8(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                     "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_TYPED(n, type, names, operands, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" names "}, " operands \
                 ", 1, 1, 1, 0, 0;" : __VA_ARGS__ : "l"(a), "l"(b))
#define WGMMA(n, ...) \
    { if constexpr (std::is_same_v<T, __half>) WGMMA_TYPED(n, "f16", __VA_ARGS__); else WGMMA_TYPED(n, "bf16", __VA_ARGS__); }

/* d[64 x N] += a[64 x 16] * b[N x 16]^T. In warp w, lane 4g + t holds d[4j + i] = row 16w + g + 8 (i / 2), column
 * 8j + 2t + i % 2. */
template <typename T, int N> __device__ void wgmma(float *d, uint64_t a, uint64_t b) {
    if constexpr (N == 16) WGMMA(16, NAMES_8, "%8, %9", SUMS_8(d, 0))
    if constexpr (N == 32) WGMMA(32, NAMES_16, "%16, %17", SUMS_8(d, 0), SUMS_8(d, 8))
    if constexpr (N == 64) WGMMA(64, NAMES_32, "%32, %33", SUMS_8(d, 0), SUMS_8(d, 8), SUMS_8(d, 16), SUMS_8(d, 24))
}
// clang-format on
