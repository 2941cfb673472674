/* The product for many rows, on Hopper, where cuBLASLt will not do: gates and ups meet in registers instead of memory,
 * FP8 is scaled on the way, and a deterministic sum keeps the order that it has in skinny_gemm.cu.
 *
 * A cluster is two blocks that work through tiles of the same weights, each on its own rows, and each fetches half of
 * the weights for both. A block is a warpgroup that copies and two that multiply. A tile's columns are matrix rows, in
 * their order of arrival. */
#include "device/cuda/kernels.h"
#include "device/cuda/matrix_map.cuh"

namespace {

constexpr uint32_t CLUSTER = 2, MULTIPLIERS = 2, THREADS = (MULTIPLIERS + 1) * WARPGROUP;
constexpr uint32_t WARP_ROWS = 16, BLOCK_ROWS = MULTIPLIERS * 4 * WARP_ROWS, TILE_ROWS = CLUSTER * BLOCK_ROWS;
constexpr uint32_t NARROW = MATRIX_BOX_ROWS, WIDE = 2 * NARROW; /* columns */
constexpr uint32_t ROWS_BYTES = BLOCK_ROWS * BOX_ROW_BYTES, RING_BYTES = 192 << 10;
constexpr uint32_t OUT_BOXES = 2, SHARED_BYTES = RING_BYTES + OUT_BOXES * ROWS_BYTES;

/* Where the tensor cores' sums start again from zero, to be added up in a second set of registers. */
enum Restart { NEVER, EACH_SEGMENT, EACH_SLICE };

struct Product {
    CUtensorMap weights, in, out;
    pd_matrix matrix;
    const float *row_scales;
    uint32_t n_rows, n_row_tiles, n_column_tiles, n_slices, n_segments;
    pd_activation activation;
    bool adds;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* Slices are numbered on through all of a block's tiles. */
template <typename T, typename Operand, uint32_t COLUMNS, Restart RESTART> struct Block {
    static constexpr bool FP8 = sizeof(Operand) == 1;
    static constexpr uint32_t STAGE_BYTES = ROWS_BYTES + COLUMNS * BOX_ROW_BYTES, STAGES = RING_BYTES / STAGE_BYTES;
    using Sums = float[COLUMNS / 2];

    struct Barriers {
        Barrier filled[STAGES], emptied[STAGES];
    } & barriers;
    const Product &product;
    uint32_t ring; /* a stage holds the rows, then the weights; the results follow the last */

    __device__ uint32_t stage(uint32_t slice) const { return ring + slice % STAGES * STAGE_BYTES; }
    __device__ static uint32_t warp_row() { return (threadIdx.x - WARPGROUP) / WARP * WARP_ROWS; }

    /* Calls body(first row, first column). The weights pass once over each band of rows, which stays in L2. */
    template <typename Body> __device__ void each_tile(Body body) const {
        constexpr uint32_t BAND = 8;
        const uint32_t band_tiles = BAND * product.n_column_tiles;
        for (uint32_t tile = blockIdx.y; tile < product.n_row_tiles * product.n_column_tiles; tile += gridDim.y) {
            const uint32_t first = tile / band_tiles * BAND, height = min(BAND, product.n_row_tiles - first),
                           at = tile % band_tiles;
            body((first + at % height) * TILE_ROWS + blockIdx.x * BLOCK_ROWS, at / height * COLUMNS);
        }
    }

    __device__ void copy() const {
        const uint64_t policy = product.n_row_tiles == 1 ? evict_first_policy() : evict_normal_policy();
        const uint32_t own_columns = blockIdx.x * COLUMNS / CLUSTER;
        uint32_t slice = 0;
        wait_for_predecessor();
        each_tile([&](uint32_t row, uint32_t column) {
            for (uint32_t input = 0; input < product.n_slices * BOX_COLUMNS; input += BOX_COLUMNS, slice++) {
                Barrier &filled = barriers.filled[slice % STAGES];
                barriers.emptied[slice % STAGES].wait(slice / STAGES - 1);
                filled.expect(STAGE_BYTES);
                copy_matrix_box<CLUSTER>(stage(slice) + ROWS_BYTES + own_columns * BOX_ROW_BYTES, product.weights,
                                         input, column + own_columns, filled, policy);
                copy_box(stage(slice), product.in, input, row, filled);
            }
        });
    }

    __device__ void await(uint32_t slice) const { barriers.filled[slice % STAGES].wait(slice / STAGES); }
    __device__ void release(uint32_t slice) const {
        if (threadIdx.x % WARP < CLUSTER) barriers.emptied[slice % STAGES].arrive_at(threadIdx.x % WARP);
    }

    __device__ void multiply(uint32_t group, uint32_t first_slice, uint32_t end_slice, Sums &sums) const {
        for (uint32_t slice = first_slice; slice < end_slice; slice++) {
            await(slice);
            multiply_boxes<Operand>(sums, stage(slice) + group * ROWS_BYTES / MULTIPLIERS, stage(slice) + ROWS_BYTES);
            wgmma_wait<1>(sums);
            if (slice != first_slice) release(slice - 1);
        }
        wgmma_wait<0>(sums);
        release(end_slice - 1);
    }

    __device__ void multiply_segments(uint32_t group, uint32_t first_slice, Sums &sums) const {
        for (uint32_t segment = 1, start = 0; segment <= product.n_segments; segment++) {
            const uint32_t end = segment_start(segment, product.n_segments, product.n_slices);
            Sums part = {};
            multiply(group, first_slice + start, first_slice + end, part);
#pragma unroll
            for (uint32_t i = 0; i < COLUMNS / 2; i++) sums[i] += part[i];
            start = end;
        }
    }

    /* A tile lies in two blocks of weights: its gates and its ups, or its halves. While one warpgroup scales a half,
     * the other has the tensor cores. */
    __device__ void multiply_blocks(uint32_t group, uint32_t first_slice, uint32_t column, Sums &sums) const {
        const bool gated = product.matrix.gated;
        SliceScales scales;
        scales.start(product.matrix, column, column + (gated ? OCTET : NARROW), 0);
        float part[NARROW / 2] = {};
        for (uint32_t turn = 0, slice = first_slice; turn < product.n_slices; turn++, slice++) {
            const float2 scale = scales.next(turn, turn);
            await(slice);
#pragma unroll
            for (uint32_t first = 0; first < COLUMNS; first += NARROW) {
                multiply_boxes<Operand, false>(part, stage(slice) + group * ROWS_BYTES / MULTIPLIERS,
                                               stage(slice) + ROWS_BYTES + first * BOX_ROW_BYTES);
                const float even = gated || !first ? scale.x : scale.y, odd = gated || first ? scale.y : scale.x;
                wgmma_wait<0>(part);
                if (first + NARROW == COLUMNS) release(slice);
#pragma unroll
                for (uint32_t i = 0; i < NARROW / 2; i++) sums[first / 2 + i] += part[i] * (i / 4 % 2 ? odd : even);
                pin(sums);
            }
        }
    }

    /* Loaded before the sums are there. A lane holds every WARP-th column's, and those of its own two rows. */
    struct OuterScales {
        float columns[COLUMNS / WARP], rows[2];

        __device__ void load(const Product &product, uint32_t row, uint32_t column) {
            const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
            for (uint32_t i = 0; RESTART == NEVER && i < COLUMNS / WARP; i++)
                columns[i] = __ldg(scales_of(product.matrix, column + i * WARP + lane));
#pragma unroll
            for (uint32_t h = 0; h < 2; h++)
                rows[h] = product.row_scales[min(row + warp_row() + lane / 4 + 8 * h, product.n_rows - 1)];
        }

        __device__ void apply(Sums &sums) const {
#pragma unroll
            for (uint32_t i = 0; i < COLUMNS / 4; i++) {
                const uint32_t octet = i / 2 * OCTET, lane = octet + threadIdx.x % 4 * 2 + i % 2,
                               at = i / 2 * 4 + i % 2;
                const float scale = RESTART == NEVER ? __shfl_sync(ALL_LANES, columns[octet / WARP], lane) : 1;
                sums[at] *= scale * rows[0], sums[at + 2] *= scale * rows[1];
            }
        }
    };

    __device__ void add_bias(Sums &sums, uint32_t column) const {
#pragma unroll
        for (uint32_t at = 0; at < COLUMNS; at += OCTET) {
            const uint32_t output = min(column + at, product.matrix.n_stacked - OCTET) + threadIdx.x % 4 * 2;
            const Floats<2> bias = load<2>((const T *)product.matrix.bias + output);
#pragma unroll
            for (uint32_t i = 0; i < 4; i++) sums[at / 2 + i] += bias[i % 2];
        }
    }

    /* Each warp sends its own rows out, through boxes in shared memory. Sum i + 4 is the up of gate i. */
    template <pd_activation GATE> __device__ void finish(const Sums &sums, uint32_t row, uint32_t column) const {
        constexpr bool GATED = GATE != PD_ACT_NONE;
        constexpr uint32_t OUTPUTS = COLUMNS >> GATED, AT_ONCE = PD_MIN(OUTPUTS, OUT_BOXES * BOX_COLUMNS);
        const uint32_t lane = threadIdx.x % WARP, boxes = ring + RING_BYTES + warp_row() * BOX_ROW_BYTES;
        auto result = [&](uint32_t i) {
            return GATED ? activate(GATE, sums[i]) * sums[(i + 4) % (COLUMNS / 2)] : sums[i];
        };
#pragma unroll
        for (uint32_t first = 0; first < OUTPUTS; first += AT_ONCE) {
            if (lane == 0) wait_for_boxes_read();
            __syncwarp();
#pragma unroll
            for (uint32_t at = 0; at < AT_ONCE; at += OCTET)
#pragma unroll
                for (uint32_t h = 0, i = ((first + at) << GATED) / 2; h < 2; h++, i += 2)
                    *(uint32_t *)swizzled_element(boxes, ROWS_BYTES, lane / 4 + 8 * h, at + lane % 4 * 2) =
                        pack<T>(result(i), result(i + 1));
            fence_shared_stores();
            __syncwarp();
            for (uint32_t box = 0; lane == 0 && box < AT_ONCE / BOX_COLUMNS; box++) {
                const uint32_t output = (column >> GATED) + first + box * BOX_COLUMNS;
                if (!GATED && product.adds)
                    add_box(product.out, output, row + warp_row(), boxes + box * ROWS_BYTES);
                else
                    send_box(product.out, output, row + warp_row(), boxes + box * ROWS_BYTES);
            }
        }
    }

    __device__ void compute(uint32_t group) const {
        uint32_t slice = 0;
        if (FP8) wait_for_predecessor();
        each_tile([&](uint32_t row, uint32_t column) {
            Sums sums = {};
            OuterScales scales;
            if constexpr (FP8) scales.load(product, row, column);
            if constexpr (RESTART == NEVER) multiply(group, slice, slice + product.n_slices, sums);
            if constexpr (RESTART == EACH_SEGMENT) multiply_segments(group, slice, sums);
            if constexpr (RESTART == EACH_SLICE) multiply_blocks(group, slice, column, sums);
            slice += product.n_slices;
            if constexpr (FP8) scales.apply(sums);
            if (product.activation == PD_ACT_SILU) return finish<PD_ACT_SILU>(sums, row, column);
            if (product.activation == PD_ACT_GELU_TANH) return finish<PD_ACT_GELU_TANH>(sums, row, column);
            if (product.matrix.bias) add_bias(sums, column);
            finish<PD_ACT_NONE>(sums, row, column);
        });
        if (threadIdx.x % WARP == 0) wait_for_boxes_sent();
    }
};

#endif

template <typename T, typename Operand, uint32_t COLUMNS, Restart RESTART>
__global__ void __launch_bounds__(THREADS, 1) tiled_gemm(const __grid_constant__ Product product) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using Work = Block<T, Operand, COLUMNS, RESTART>;
    __shared__ typename Work::Barriers barriers;
    let_successor_start();
    if (threadIdx.x < Work::STAGES) {
        barriers.filled[threadIdx.x].init(1);
        barriers.emptied[threadIdx.x].init(CLUSTER * MULTIPLIERS * WARPGROUP / WARP);
        fence_barrier_init();
    }
    __syncthreads();
    meet_cluster();

    /* A thread starts with 168 registers. Until the last meeting, the other block may still arrive at our barriers. */
    const Work block = {barriers, product, aligned_shared_memory()};
    const uint32_t warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (warpgroup == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 0) block.copy();
        __syncwarp();
        meet_cluster();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        block.compute(warpgroup - 1);
        __syncwarp();
        meet_cluster();
    }
#endif
}

/* Two sets of wide sums do not fit in the registers, unless the second is for half a slice. */
template <typename T, typename Operand> auto kernel_for(const Product &product, uint32_t columns) {
    if constexpr (sizeof(Operand) == 2)
        return columns == WIDE ? tiled_gemm<T, T, WIDE, NEVER> : tiled_gemm<T, T, NARROW, EACH_SEGMENT>;
    else if (product.matrix.scale_shift)
        return columns == WIDE ? tiled_gemm<T, Operand, WIDE, EACH_SLICE> : tiled_gemm<T, Operand, NARROW, EACH_SLICE>;
    else
        return columns == WIDE ? tiled_gemm<T, Operand, WIDE, NEVER> : tiled_gemm<T, Operand, NARROW, NEVER>;
}

bool has_epilogue(const pd_linear_op *op) {
    if (op->mode == PD_OUT_LOGITS || pd_matrix_outputs(op->matrix) % OCTET) return false;
    if (!op->matrix->gated) return op->activation == PD_ACT_NONE;
    return !op->matrix->bias && (op->activation == PD_ACT_SILU || op->activation == PD_ACT_GELU_TANH);
}

/* cuBLASLt has tiles of many heights, and is ahead where ours would be part empty or too few to share out evenly. One
 * tile of rows is bound by reading weights either way. */
bool beats_library(const pd_linear_op *op) {
    const uint32_t n_rows = op->n_rows;
    if (!op->matrix->gated) return false;
    if (n_rows <= TILE_ROWS) return n_rows > BLOCK_ROWS;
    return n_rows > 3 * TILE_ROWS && PD_ROUND_UP(n_rows, TILE_ROWS) - n_rows <= n_rows / 20;
}

/* The columns of the fastest tile, or 0 if skinny_gemm.cu is faster still. The costs are an SM's cycles for a slice of
 * one tile, as measured on an H100. */
uint32_t choose_columns(const pd_cuda *cuda, const pd_linear_op *op, uint32_t n_segments) {
    constexpr uint32_t WIDE_COST = 1024, NARROW_COST = 600, SKINNY_COST = 450;
    const uint32_t n_stacked = op->matrix->n_stacked;
    auto rounds = [&](uint32_t columns) {
        return PD_DIV_UP(PD_DIV_UP(op->n_rows, TILE_ROWS) * PD_DIV_UP(n_stacked, columns), cuda->n_sms / CLUSTER);
    };
    const uint32_t wide = n_segments == 1 ? rounds(WIDE) * WIDE_COST : UINT32_MAX,
                   narrow = rounds(NARROW) * NARROW_COST;
    const uint32_t skinny =
        PD_DIV_UP(op->n_rows, PD_CUDA_SKINNY_ROWS) * PD_DIV_UP(n_stacked, MATRIX_BOX_ROWS) * SKINNY_COST / cuda->n_sms;
    return skinny < PD_MIN(wide, narrow) ? 0 : wide <= narrow ? WIDE : NARROW;
}

} // namespace

bool pd_cuda_try_tiled_gemm(pd_cuda *cuda, const pd_linear_op *op) {
    const pd_matrix *matrix = op->matrix;
    const bool library_could = !matrix->scales && !cuda->base.deterministic;
    const uint32_t n_segments = cuda->base.deterministic ? count_segments(cuda, matrix) : 1;
    const uint32_t columns = !library_could ? choose_columns(cuda, op, n_segments) : beats_library(op) ? WIDE : 0;
    if (!columns || !has_epilogue(op)) return false;
    const Product product = {matrix_map(cuda, matrix, columns / CLUSTER),
                             input_map(cuda, op, BLOCK_ROWS),
                             rows_map(cuda, op->out, op->n_rows, pd_matrix_outputs(matrix), WARP_ROWS),
                             *matrix,
                             cuda->row_scales,
                             op->n_rows,
                             PD_DIV_UP(op->n_rows, TILE_ROWS),
                             PD_DIV_UP(matrix->n_stacked, columns),
                             count_slices(matrix),
                             n_segments,
                             op->activation,
                             op->mode == PD_OUT_ADD};
    const uint32_t n_clusters = PD_MIN(product.n_row_tiles * product.n_column_tiles, cuda->n_sms / CLUSTER);
    with_types(cuda, matrix, [&](auto type, auto operand) {
        launch(cuda, kernel_for<decltype(type), decltype(operand)>(product, columns),
               {dim3(CLUSTER, n_clusters), THREADS, SHARED_BYTES + SWIZZLE_ALIGNMENT, CLUSTER}, product);
    });
    return true;
}
