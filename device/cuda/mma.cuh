/* Thin wrappers of the warp-level instructions that every GPU since compute capability 8.0 has. In the comments, a lane
 * is 4g + t. Shared memory is named by 32-bit addresses. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
#include <type_traits>

/* 16 bytes, or zeros if not `wanted`. */
__device__ inline void copy_async(uint32_t to, const void *from, bool wanted, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(wanted ? 16 : 0), "l"(policy)
                 : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> __device__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Four matrices of 8 rows of 16 bytes; lane 8m + r names row r of matrix m. Each lane gets 16-bit elements 2t and
 * 2t + 1 of row g, or if transposed, element g of rows 2t and 2t + 1. */
template <bool TRANSPOSED> __device__ void load_matrices(uint32_t (&m)[4], uint32_t row) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(row));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(row));
}

#define MMA(type)                                                                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
        "{%0, %1, %2, %3};"                                                                                          \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/* d[16 x 8] += a[16 x 16] * b[16 x 8]. d[i] is row g + 8 (i / 2), column 2t + i % 2. a[i] is row g + 8 (i % 2), columns
 * 8 (i / 2) + 2t and the next. b0 is column g, rows 2t and 2t + 1, and b1 the same 8 rows further. */
template <typename T> __device__ void mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    if constexpr (std::is_same_v<T, __half>)
        MMA("f16");
    else
        MMA("bf16");
}
