/* How TMA fetches a matrix. A lane's sums in a product are for matrix rows 8 apart, so a gated matrix arrives as an
 * octet of gates, their ups, and so on. Any other arrives in its own order. */
#pragma once

#include "device/cuda/hopper.cuh"

constexpr uint32_t OCTET = 8, MATRIX_BOX_ROWS = 128, MATRIX_BOX_BYTES = MATRIX_BOX_ROWS * BOX_ROW_BYTES;
constexpr uint32_t MAX_SEGMENTS = 8; /* the blocks of the largest cluster */

static_assert(2 * OCTET == PD_CUDA_ROW_GROUP && BOX_ROW_BYTES == PD_FP8_BLOCK);

/* A slice is the inputs of one box. */
inline uint32_t count_slices(const pd_matrix *matrix) { return PD_DIV_UP(pd_matrix_row_bytes(matrix), BOX_ROW_BYTES); }

/* With few rows, this many blocks share the inputs of a box of matrix rows: enough to keep every SM reading, with room
 * left for the next kernel to start. It does not depend on the rows, so it fixes the order of a deterministic sum. */
inline uint32_t count_segments(const pd_cuda *cuda, const pd_matrix *matrix) {
    const uint32_t n_blocks = cuda->n_sms * 3 / 2, n_boxes = PD_DIV_UP(matrix->n_stacked, MATRIX_BOX_ROWS);
    return PD_MAX(PD_MIN(PD_MIN(n_blocks / n_boxes, count_slices(matrix) / 2), MAX_SEGMENTS), 1);
}

__device__ inline uint32_t segment_start(uint32_t segment, uint32_t n_segments, uint32_t n_slices) {
    return n_slices * segment / n_segments;
}

/* Inputs, by row of an octet, by which of a pair of octets, by pair. */
inline CUtensorMap matrix_map(pd_cuda *cuda, const pd_matrix *matrix, uint32_t box_rows = MATRIX_BOX_ROWS) {
    const uint64_t row_bytes = pd_matrix_row_bytes(matrix), octet_bytes = OCTET * row_bytes;
    const uint64_t to_partner = matrix->gated ? pd_matrix_outputs(matrix) * row_bytes : octet_bytes;
    return tensor_map<4>(cuda, matrix->weights, {row_bytes / 2, OCTET, 2, PD_DIV_UP(matrix->n_stacked, 2 * OCTET)},
                         {row_bytes, to_partner, matrix->gated ? octet_bytes : 2 * octet_bytes},
                         {BOX_COLUMNS, OCTET, 2, box_rows / (2 * OCTET)});
}

/* The rows that it multiplies, which are of its own type. */
inline CUtensorMap input_map(pd_cuda *cuda, const pd_linear_op *op, uint32_t box_rows) {
    return rows_map(cuda, op->in, op->n_rows, pd_matrix_row_bytes(op->matrix) / 2, box_rows);
}

/* The scales of the row that arrives as number `arrival`, or past the end, of some row. */
__device__ inline const float *scales_of(const pd_matrix &matrix, uint32_t arrival) {
    const uint32_t row = matrix.gated ? arrival / (2 * OCTET) * OCTET + arrival % OCTET +
                                            arrival / OCTET % 2 * pd_matrix_outputs(&matrix)
                                      : arrival;
    return pd_matrix_scale(&matrix, min(row, matrix.n_stacked - 1), 0);
}

/* The scales of two rows, slice after slice. Behind the weights a load takes microseconds, so each lane fetches one of
 * the next WARP slices. If the scales are of blocks, a warp's rows must be in the same two. */
struct SliceScales {
    const float *first, *second;
    uint32_t last_column;
    float2 held, coming;

    __device__ void start(const pd_matrix &matrix, uint32_t first_arrival, uint32_t second_arrival, uint32_t slice) {
        first = scales_of(matrix, first_arrival), second = scales_of(matrix, second_arrival);
        last_column = matrix.n_scale_columns - 1;
        fetch(slice);
    }
    __device__ void fetch(uint32_t slice) {
        const uint32_t column = min(slice + threadIdx.x % WARP, last_column);
        coming = {__ldg(first + column), __ldg(second + column)};
    }
    /* For the whole warp, once for each slice. `turn` counts them from the start. */
    __device__ float2 next(uint32_t turn, uint32_t slice) {
        if (turn % WARP == 0) held = coming, fetch(slice + WARP);
        const uint32_t lane = last_column ? turn : threadIdx.x;
        return {__shfl_sync(ALL_LANES, held.x, lane), __shfl_sync(ALL_LANES, held.y, lane)};
    }
};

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
