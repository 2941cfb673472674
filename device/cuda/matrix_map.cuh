/* How TMA fetches a matrix. A lane's sums in a product are for matrix rows 8 apart, so a gated matrix arrives as an
 * octet of gates, their ups, and so on. Any other arrives in its own order. */
#pragma once

#include "device/cuda/hopper.cuh"

constexpr uint32_t OCTET = 8, MATRIX_BOX_ROWS = 128, MATRIX_BOX_BYTES = MATRIX_BOX_ROWS * BOX_ROW_BYTES;

inline bool has_matrix_map(const pd_matrix *matrix) { return matrix->n_stacked % (2 * OCTET) == 0; }

/* Inputs, by row of an octet, by which of a pair of octets, by pair. */
inline CUtensorMap matrix_map(pd_cuda *cuda, const pd_matrix *matrix) {
    const uint64_t row_bytes = matrix->n_inputs * 2ULL, octet_bytes = OCTET * row_bytes;
    const uint64_t to_partner = matrix->gated ? pd_matrix_outputs(matrix) * row_bytes : octet_bytes;
    return tensor_map<4>(cuda, matrix->weights, {matrix->n_inputs, OCTET, 2, matrix->n_stacked / (2 * OCTET)},
                         {row_bytes, to_partner, matrix->gated ? octet_bytes : 2 * octet_bytes},
                         {BOX_COLUMNS, OCTET, 2, MATRIX_BOX_ROWS / (2 * OCTET)});
}

#define COPY_MATRIX_BOX(multicast, ...)                                                                               \
    asm volatile(COPY_BOX("4d") multicast ".L2::cache_hint [%0], [%1, {%2, 0, 0, %3}], [%4], " __VA_ARGS__ ::"r"(to), \
                 "l"(&map), "r"(input), "r"(row / (2 * OCTET)), "r"(done.address()), "l"(policy),                     \
                 "h"((uint16_t)((1 << BLOCKS) - 1))                                                                   \
                 : "memory")

/* To the same place in the first BLOCKS blocks of the cluster, or in this one alone. `row` is in the order of arrival.
 */
template <uint32_t BLOCKS = 1>
__device__ void copy_matrix_box(uint32_t to, const CUtensorMap &map, uint32_t input, uint32_t row, Barrier &done,
                                uint64_t policy) {
    if constexpr (BLOCKS == 1)
        COPY_MATRIX_BOX("", "%5;");
    else
        COPY_MATRIX_BOX(".multicast::cluster", "%6, %5;");
}
