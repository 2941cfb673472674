/* Thin wrappers of Hopper's instructions: transaction barriers, tensor copies (TMA), clusters and warpgroup products
 * (wgmma). Call the device functions only under __CUDA_ARCH_FEAT_SM90_ALL. Shared memory is named by 32-bit addresses.
 *
 * Tensors have 16-bit elements, or pairs of FP8 ones, and arrive in boxes whose rows are 128 swizzled bytes. */
#pragma once

#include "device/cuda/vector.cuh"

#include <cuda.h>

constexpr uint32_t WARPGROUP = 4 * WARP, WGMMA_DEPTH = 16, WGMMA_BYTES = 2 * WGMMA_DEPTH;
constexpr uint32_t BOX_COLUMNS = 64, BOX_ROW_BYTES = 128, SWIZZLE_ALIGNMENT = 8 * BOX_ROW_BYTES;

/* Innermost dimension first. `strides` are in bytes, for the other dimensions. */
template <int RANK>
CUtensorMap tensor_map(pd_cuda *cuda, const void *data, const cuuint64_t (&sizes)[RANK],
                       const cuuint64_t (&strides)[RANK - 1], const cuuint32_t (&box)[RANK]) {
    const cuuint32_t steps[] = {1, 1, 1, 1, 1};
    CUtensorMap map = {};
    /* The type matters only to add_box. */
    const auto type =
        cuda->base.activation_type == PD_F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    CUresult result = ((decltype(&cuTensorMapEncodeTiled))cuda->encode_tensor_map)(
        &map, type, RANK, (void *)data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS) pd_cuda_fail(cuda, "describing a tensor", "the driver refused its map");
    return map;
}

inline CUtensorMap rows_map(pd_cuda *cuda, const void *data, uint32_t n_rows, uint32_t width, uint32_t box_rows) {
    return tensor_map<2>(cuda, data, {width, n_rows}, {width * 2ULL}, {BOX_COLUMNS, box_rows});
}

/* Where an element lies among boxes that are side by side in the tensor and `box_stride` apart in memory. */
__device__ inline void *swizzled_element(uint32_t boxes, uint32_t box_stride, uint32_t row, uint32_t column) {
    return __cvta_shared_to_generic(boxes + column / BOX_COLUMNS * box_stride + row * BOX_ROW_BYTES +
                                    (column % BOX_COLUMNS * 2 ^ row % 8 * 16));
}

/* The block's dynamic shared memory, of which SWIZZLE_ALIGNMENT bytes are there to be lost to this. */
__device__ inline uint32_t aligned_shared_memory() {
    extern __shared__ char dynamic_memory[];
    return PD_ROUND_UP((uint32_t)__cvta_generic_to_shared(dynamic_memory), SWIZZLE_ALIGNMENT);
}

/* ---------------------------------------------------------------- barriers */

struct Barrier {
    uint64_t state;

    __device__ uint32_t address() { return (uint32_t)__cvta_generic_to_shared(&state); }
    __device__ void init(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    }
    __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
    /* At the same barrier of a block of the cluster. */
    __device__ void arrive_at(uint32_t rank) {
        asm volatile(
            "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(
                address()),
            "r"(rank)
            : "memory");
    }
    /* Arrives, and keeps the phase open until copies have delivered `bytes`. */
    __device__ void expect(uint32_t bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    }
    /* Waits for the end of phase number `phase`, counted from 0. Phase -1 has ended from the start. */
    __device__ void wait(uint32_t phase) {
        for (uint32_t ended = 0; !ended;)
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(ended)
                         : "r"(address()), "r"(phase & 1)
                         : "memory");
    }
};

/* Between ordinary stores to shared memory and the barrier after which a copy or a wgmma uses them. */
__device__ inline void fence_shared_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_shared_stores();
}

/* A barrier for the cluster that does not wait for stores. */
__device__ inline void meet_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/* ---------------------------------------------------------------- copies */

#define COPY_BOX(rank) "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"

/* What lies outside the tensor arrives as zeros, and counts as delivered. */
__device__ inline void copy_box(uint32_t to, const CUtensorMap &map, uint32_t x, uint32_t y, Barrier &done) {
    asm volatile(COPY_BOX("2d") " [%0], [%1, {%3, %4}], [%2];" ::"r"(to), "l"(&map), "r"(done.address()), "r"(x), "r"(y)
                 : "memory");
}

/* The reverse, which leaves out what lies outside the tensor. */
__device__ inline void send_box(const CUtensorMap &map, uint32_t x, uint32_t y, uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;" ::"l"(
            &map),
        "r"(x), "r"(y), "r"(from)
        : "memory");
}

/* Adds the box to the tensor instead, rounding to nearest. */
__device__ inline void add_box(const CUtensorMap &map, uint32_t x, uint32_t y, uint32_t from) {
    asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(x), "r"(y), "r"(from)
                 : "memory");
}

/* Until the shared memory of those that this thread sent is free again, and until they have arrived. */
__device__ inline void wait_for_boxes_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
__device__ inline void wait_for_boxes_sent() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

__device__ inline void prefetch_map(const CUtensorMap &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

/* Sends four floats to a block of the cluster. `to` and `done` are named as in the sender's own memory. */
__device__ inline void send_to_block(uint32_t rank, uint32_t to, const float *four, Barrier &done) {
    asm volatile(
        "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [done]; }" ::"r"(to),
        "r"(done.address()), "r"(rank), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
        : "memory");
}

/* ---------------------------------------------------------------- products */

/* An operand in boxes. `box_stride` is the distance to its next BOX_COLUMNS columns, if it is used transposed. */
__device__ inline uint64_t swizzled_operand(uint32_t address, uint32_t box_stride = 16) {
    constexpr uint64_t OCTET_STRIDE = (uint64_t)(SWIZZLE_ALIGNMENT >> 4) << 32, SWIZZLE_128 = 1ULL << 62;
    return ((address & 0x3ffff) >> 4 | box_stride >> 4 << 16) | OCTET_STRIDE | SWIZZLE_128;
}

__device__ inline uint64_t advanced(uint64_t operand, uint32_t bytes) { return operand + (bytes >> 4); }

/* Keeps the compiler from moving uses of registers that a wgmma reads or writes across this point. */
template <int COUNT> __device__ void pin(float (&registers)[COUNT]) {
#pragma unroll
    for (float &value : registers) asm volatile("" : "+f"(value)::"memory");
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/* Waits for all but the last PENDING commits, which makes `sums` readable. */
template <int PENDING, int COUNT> __device__ void wgmma_wait(float (&sums)[COUNT]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    pin(sums);
}

// clang-format off
#define SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                          ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_OF(depth, type, n, count, operands, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k" #depth ".f32." type "." type " {" NAMES_##count "}, " \
                 operands ";" : SUMS_##count(0) : __VA_ARGS__)
#define WGMMA(n, count, ...) \
    if constexpr (COUNT == count && std::is_same_v<T, __half>) WGMMA_OF(16, "f16", n, count, __VA_ARGS__); \
    else if constexpr (COUNT == count) WGMMA_OF(16, "bf16", n, count, __VA_ARGS__)
#define WGMMA_SHARED(n, count, operands) \
    if constexpr (COUNT == count && sizeof(T) == 1) \
        WGMMA_OF(32, "e4m3", n, count, operands ", 1, 1", "l"(a), "l"(b), "n"((int)ADD)); \
    else WGMMA(n, count, operands ", 1, 1, 0, 0", "l"(a), "l"(b), "n"((int)ADD))

/* d[64 x N] = a[64 x K] * b[N x K]^T, plus d if ADD, where K elements are WGMMA_BYTES. Each warp holds 16 rows, and its
 * lane 4g + t has in d[4j + i] row g + 8 (i / 2), column 8j + 2t + i % 2. */
template <typename T, bool ADD = true, int COUNT> __device__ void wgmma(float (&d)[COUNT], uint64_t a, uint64_t b) {
    WGMMA_SHARED(16, 8, "%8, %9, %10");
    WGMMA_SHARED(32, 16, "%16, %17, %18");
    WGMMA_SHARED(64, 32, "%32, %33, %34");
    WGMMA_SHARED(128, 64, "%64, %65, %66");
    WGMMA_SHARED(256, 128, "%128, %129, %130");
}

/* d[64 x N] += a[64 x 16] * b[16 x N], with `a` in registers: pairs in the order of 8 of d's sums. */
template <typename T, int COUNT> __device__ void wgmma(float (&d)[COUNT], const uint32_t *a, uint64_t b) {
    WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    WGMMA(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
// clang-format on

/* Starts and commits the product over the whole width of two boxes. */
template <typename T, bool ADD = true, int COUNT>
__device__ void multiply_boxes(float (&d)[COUNT], uint32_t a, uint32_t b) {
    const uint64_t left = swizzled_operand(a), right = swizzled_operand(b);
    wgmma_begin();
    wgmma<T, ADD>(d, left, right);
#pragma unroll
    for (uint32_t byte = WGMMA_BYTES; byte < BOX_ROW_BYTES; byte += WGMMA_BYTES)
        wgmma<T>(d, advanced(left, byte), advanced(right, byte));
    wgmma_commit();
}
