/* The grouped product for long lists, on Hopper. As in tiled_gemm.cu, a block stays on its SM and works through tiles,
 * with a warpgroup that copies and two that multiply, and FP8 weights take FP8 rows. But the rows are gathered by
 * ordinary copies, and a warpgroup whose half of a tile is empty leaves the tensor cores to the other.
 *
 * A tile has two boxes of matrix rows: gates and their ups, or neighbours. */
#include "device/cuda/expert_tiles.cuh"
#include "device/cuda/kernels.h"
#include "device/cuda/matrix_map.cuh"
#include "device/cuda/mma.cuh"

namespace {

constexpr uint32_t MULTIPLIERS = 2, THREADS = (MULTIPLIERS + 1) * WARPGROUP, STAGES = 4;
constexpr uint32_t WARP_ROWS = 16, GROUP_ROWS = 4 * WARP_ROWS, ROWS = MULTIPLIERS * GROUP_ROWS;
constexpr uint32_t ROWS_BYTES = ROWS * BOX_ROW_BYTES, STAGE_BYTES = ROWS_BYTES + 2 * MATRIX_BOX_BYTES;
constexpr uint32_t SHARED_BYTES = STAGES * STAGE_BYTES + ROWS_BYTES;

enum Scaling { UNSCALED, BY_OUTPUT, BY_BLOCK };

struct Product : GroupedProduct {
    CUtensorMap weights;
    const float *row_scales;
    uint32_t n_slices;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr uint32_t COLUMNS = 2 * MATRIX_BOX_ROWS, ROW_CHUNKS = BOX_ROW_BYTES / CHUNK_BYTES;
constexpr uint32_t NO_PAIR = ~0U;

struct Shared {
    Barrier filled[STAGES], emptied[STAGES];
    uint32_t counts[PD_MAX_EXPERTS];
};

/* Slices are numbered on through all of a block's tiles. */
template <typename T, Scaling SCALING> struct Block {
    using Operand = std::conditional_t<SCALING == UNSCALED, T, __nv_fp8_e4m3>;
    using Sums = float[COLUMNS / 2];

    Shared &shared;
    const Product &product;
    uint32_t ring; /* a stage holds the rows, then the weights; a box for results follows the last */

    __device__ uint32_t stage(uint32_t slice) const { return ring + slice % STAGES * STAGE_BYTES; }
    __device__ static uint32_t warp_row() { return (threadIdx.x - WARPGROUP) / WARP * WARP_ROWS; }
    __device__ static uint32_t pair_at(Tile tile, uint32_t row) {
        return row < tile.n_pairs ? tile.pairs[row] : NO_PAIR;
    }
    __device__ Tile tile_at(uint32_t index) const { return product.find_tile<ROWS, COLUMNS>(shared.counts, index); }

    /* Counted through the whole stack. Past the end of the outputs, it is some row whose sums are dropped. */
    __device__ uint32_t matrix_row(Tile tile, uint32_t column) const {
        const uint32_t second_box = product.stack.gated ? product.n_outputs : MATRIX_BOX_ROWS;
        const uint32_t row = tile.first_output + column / MATRIX_BOX_ROWS * second_box + column % MATRIX_BOX_ROWS;
        return tile.expert * product.stack.n_stacked + min(row, product.stack.n_stacked - 2);
    }

    /* A thread copies the same chunk of every so many rows. Chunks past the end of a row arrive as zeros. */
    __device__ void copy(Tile tile, uint32_t slice) const {
        constexpr uint32_t AT_ONCE = WARPGROUP / ROW_CHUNKS;
        const uint32_t own_row = threadIdx.x / ROW_CHUNKS;
        const uint32_t n_chunks = pd_matrix_row_bytes(&product.stack) / CHUNK_BYTES;
        uint32_t rows[ROWS / AT_ONCE];
#pragma unroll
        for (uint32_t i = 0; i < ROWS / AT_ONCE; i++) rows[i] = pair_at(tile, own_row + i * AT_ONCE);
#pragma unroll
        for (uint32_t &row : rows) row = row == NO_PAIR ? row : product.row_of(row);
        for (uint32_t turn = 0; turn < product.n_slices; turn++, slice++) {
            Barrier &filled = shared.filled[slice % STAGES];
            shared.emptied[slice % STAGES].wait(slice / STAGES - 1);
            if (threadIdx.x == 0) {
                filled.expect(2 * MATRIX_BOX_BYTES);
                for (uint32_t box = 0; box < 2; box++)
                    copy_box(stage(slice) + ROWS_BYTES + box * MATRIX_BOX_BYTES, product.weights, turn * BOX_COLUMNS,
                             matrix_row(tile, box * MATRIX_BOX_ROWS), filled);
            }
            const uint32_t chunk = turn * ROW_CHUNKS + threadIdx.x % ROW_CHUNKS,
                           to = own_chunk<ROW_CHUNKS>(stage(slice));
            const uint4 *column = (const uint4 *)product.in + min(chunk, n_chunks - 1);
#pragma unroll
            for (uint32_t i = 0; i < ROWS / AT_ONCE; i++)
                if (rows[i] != NO_PAIR)
                    copy_async(to + i * AT_ONCE * BOX_ROW_BYTES, column + (size_t)rows[i] * n_chunks, chunk < n_chunks,
                               evict_normal_policy());
            asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(filled.address()) : "memory");
        }
    }

    __device__ void await(uint32_t slice) const {
        shared.filled[slice % STAGES].wait(slice / STAGES);
        fence_shared_stores();
    }

    __device__ void release(uint32_t slice) const {
        if (threadIdx.x % WARP == 0) shared.emptied[slice % STAGES].arrive();
    }

    __device__ void multiply(uint32_t group, uint32_t slice, Sums &sums) const {
        for (uint32_t turn = 0; turn < product.n_slices; turn++, slice++) {
            await(slice);
            multiply_boxes<Operand>(sums, stage(slice) + group * GROUP_ROWS * BOX_ROW_BYTES, stage(slice) + ROWS_BYTES);
            wgmma_wait<1>(sums);
            if (turn) release(slice - 1);
        }
        wgmma_wait<0>(sums);
        release(slice - 1);
    }

    /* Each box is one block of weights. While one warpgroup scales its sums, the other has the tensor cores. */
    __device__ void multiply_blocks(uint32_t group, uint32_t slice, Tile tile, Sums &sums) const {
        SliceScales scales = {pd_matrix_scale(&product.stack, matrix_row(tile, 0), 0),
                              pd_matrix_scale(&product.stack, matrix_row(tile, MATRIX_BOX_ROWS), 0),
                              product.stack.n_scale_columns - 1};
        scales.fetch(0);
        float part[COLUMNS / 4] = {};
        for (uint32_t turn = 0; turn < product.n_slices; turn++, slice++) {
            const float2 scale = scales.next(turn, turn);
            await(slice);
#pragma unroll
            for (uint32_t box = 0; box < 2; box++) {
                multiply_boxes<Operand, false>(part, stage(slice) + group * GROUP_ROWS * BOX_ROW_BYTES,
                                               stage(slice) + ROWS_BYTES + box * MATRIX_BOX_BYTES);
                wgmma_wait<0>(part);
                if (box == 1) release(slice);
#pragma unroll
                for (uint32_t i = 0; i < COLUMNS / 4; i++)
                    sums[box * COLUMNS / 4 + i] += part[i] * (box ? scale.y : scale.x);
                pin(sums);
            }
        }
    }

    /* Loaded before the sums are there. A lane holds two neighbours of every 64 columns, and its own two rows. */
    struct OuterScales {
        float2 columns[COLUMNS / (2 * WARP)];
        float rows[2];

        __device__ void load(const Block &block, Tile tile, uint32_t pair) {
            const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
            for (uint32_t i = 0; SCALING == BY_OUTPUT && i < COLUMNS / (2 * WARP); i++)
                columns[i] =
                    __ldg((const float2 *)(block.product.stack.scales + block.matrix_row(tile, (i * WARP + lane) * 2)));
#pragma unroll
            for (uint32_t h = 0; h < 2; h++) {
                const uint32_t own = __shfl_sync(ALL_LANES, pair, lane / 4 + 8 * h);
                rows[h] = own == NO_PAIR ? 0 : block.product.row_scales[block.product.row_of(own)];
            }
        }

        __device__ void apply(Sums &sums) const {
#pragma unroll
            for (uint32_t i = 0; i < COLUMNS / 4; i++) {
                const uint32_t octet = i / 2, at = octet * 4 + i % 2;
                const float held = i % 2 ? columns[octet / 8].y : columns[octet / 8].x;
                const float scale =
                    SCALING == BY_OUTPUT ? __shfl_sync(ALL_LANES, held, octet * 4 + threadIdx.x % 4) : 1;
                sums[at] *= scale * rows[0], sums[at + 2] *= scale * rows[1];
            }
        }
    };

    /* Each warp turns its results around in shared memory, a box at a time, so that they leave in whole lines. Lane l
     * has the `pair` of the warp's row l. */
    template <bool GATED> __device__ void finish(const Sums &sums, Tile tile, uint32_t pair) const {
        const uint32_t lane = threadIdx.x % WARP, box = ring + STAGES * STAGE_BYTES + warp_row() * BOX_ROW_BYTES;
        auto result = [&](uint32_t i) {
            return GATED ? activate(PD_ACT_SILU, sums[i]) * sums[(i + COLUMNS / 4) % (COLUMNS / 2)] : sums[i];
        };
#pragma unroll
        for (uint32_t first = 0; first < COLUMNS >> GATED; first += BOX_COLUMNS) {
            __syncwarp();
#pragma unroll
            for (uint32_t at = 0; at < BOX_COLUMNS; at += OCTET)
#pragma unroll
                for (uint32_t h = 0, i = (first + at) / 2; h < 2; h++, i += 2)
                    *(uint32_t *)swizzled_element(box, 0, lane / 4 + 8 * h, at + lane % 4 * 2) =
                        pack<T>(result(i), result(i + 1));
            __syncwarp();
            const uint32_t at = lane % ROW_CHUNKS * VECTOR, output = tile.first_output + first + at;
#pragma unroll
            for (uint32_t i = 0; i < WARP_ROWS; i += WARP / ROW_CHUNKS) {
                const uint32_t row = i + lane / ROW_CHUNKS, to = __shfl_sync(ALL_LANES, pair, row);
                const uint4 results = *(const uint4 *)swizzled_element(box, 0, row, at);
                if (to != NO_PAIR && output < product.n_outputs)
                    *(uint4 *)((T *)product.out + (size_t)to * product.n_outputs + output) = results;
            }
        }
    }

    __device__ void compute(uint32_t group, Tile tile, uint32_t slice) const {
        if (group * GROUP_ROWS >= __shfl_sync(ALL_LANES, tile.n_pairs, 0)) {
            for (uint32_t turn = 0; turn < product.n_slices; turn++) await(slice + turn), release(slice + turn);
            return;
        }
        const uint32_t pair = pair_at(tile, warp_row() + threadIdx.x % WARP_ROWS);
        Sums sums = {};
        OuterScales scales = {};
        if constexpr (SCALING != UNSCALED) scales.load(*this, tile, pair);
        if constexpr (SCALING == BY_BLOCK)
            multiply_blocks(group, slice, tile, sums);
        else
            multiply(group, slice, sums);
        if constexpr (SCALING != UNSCALED) scales.apply(sums);
        product.stack.gated ? finish<true>(sums, tile, pair) : finish<false>(sums, tile, pair);
    }

    /* Calls body(tile, its first slice). */
    template <typename Body> __device__ void each_tile(Body body) const {
        for (uint32_t turn = 0;; turn++) {
            const Tile tile = tile_at(turn * gridDim.x + blockIdx.x);
            if (__shfl_sync(ALL_LANES, tile.n_pairs, 0) == 0) return;
            body(tile, turn * product.n_slices);
        }
    }
};

#endif

template <typename T, Scaling SCALING>
__global__ void __launch_bounds__(THREADS, 1) expert_tiled_gemm(const __grid_constant__ Product product) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ Shared shared;
    if (threadIdx.x < STAGES) {
        shared.filled[threadIdx.x].init(WARPGROUP + 1);
        shared.emptied[threadIdx.x].init(MULTIPLIERS * WARPGROUP / WARP);
        fence_barrier_init();
    }
    wait_for_predecessor();
    let_successor_start();
    product.load_counts(shared.counts);

    const Block<T, SCALING> block = {shared, product, aligned_shared_memory()};
    const uint32_t warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (warpgroup == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        block.each_tile([&](Tile tile, uint32_t slice) { block.copy(tile, slice); });
        asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        block.each_tile([&](Tile tile, uint32_t slice) { block.compute(warpgroup - 1, tile, slice); });
    }
#endif
}

/* Makes the product read its rows in FP8. */
void round_rows(pd_cuda *cuda, const pd_experts_op *op, Product &product) {
    const uint32_t n_rows = op->n_rows * (product.stack.gated ? 1 : product.routing.shape.n_chosen);
    const pd_add_norm_op rows = {product.routing.rounded, product.in, {}, n_rows, product.stack.n_inputs};
    pd_cuda_round_rows(cuda, &rows);
    product.in = product.routing.rounded;
}

} // namespace

bool pd_cuda_expert_tiled_gemm_fits(const pd_cuda *cuda, const pd_experts_op *op, const pd_matrix *stack) {
    return cuda->hopper && op->activation == PD_ACT_SILU && (!stack->scales || pd_matrix_is_regular_fp8(stack));
}

void pd_cuda_expert_tiled_gemm(pd_cuda *cuda, const pd_experts_op *op, const pd_matrix *stack) {
    const CUtensorMap weights = rows_map(cuda, stack->weights, op->scratch->shape.n_experts * stack->n_stacked,
                                         pd_matrix_row_bytes(stack) / 2, MATRIX_BOX_ROWS);
    Product product = {GroupedProduct(*op, *stack), weights, cuda->row_scales, count_slices(stack)};
    if (stack->scales) round_rows(cuda, op, product);
    with_type(cuda->base.activation_type, [&](auto type) {
        using T = decltype(type);
        const auto kernel = !stack->scales       ? expert_tiled_gemm<T, UNSCALED>
                            : stack->scale_shift ? expert_tiled_gemm<T, BY_BLOCK>
                                                 : expert_tiled_gemm<T, BY_OUTPUT>;
        launch(cuda, kernel, {cuda->n_sms, THREADS, SHARED_BYTES + SWIZZLE_ALIGNMENT}, product);
    });
}
