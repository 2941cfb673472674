/* The grouped product for short lists, which is bound by reading weights, and for any list on GPUs before Hopper.
 *
 * There is a block for each tile that the worst case has. The weights are the tall operand and the rows the narrow one,
 * so a tile with few rows wastes little. Both pass through a ring in shared memory, and on through registers, where FP8
 * weights are widened and scaled. */
#include "device/cuda/expert_tiles.cuh"
#include "device/cuda/hopper.cuh"
#include "device/cuda/mma.cuh"

namespace {

constexpr uint32_t WARP_HEIGHT = 16, SLICE_STEPS = BOX_COLUMNS / WGMMA_DEPTH;
constexpr uint32_t SHORT_LIST = 8;

/* GROUPS warpgroups multiply up to N rows. BLOCKS share an SM. A slice is BOX_COLUMNS inputs. */
template <typename T, bool IN_FP8, uint32_t GROUPS, uint32_t N, uint32_t BLOCKS> struct Tiling {
    using Type = T;
    static constexpr bool FP8 = IN_FP8;
    static constexpr uint32_t ROWS = N, BLOCKS_PER_SM = BLOCKS;
    static constexpr uint32_t THREADS = GROUPS * WARPGROUP, HEIGHT = THREADS / WARP * WARP_HEIGHT;
    static constexpr uint32_t WEIGHT_BYTES = FP8 ? 1 : sizeof(T), WEIGHT_ROW_BYTES = BOX_COLUMNS * WEIGHT_BYTES;
    /* A stage holds the rows, then the weights. */
    static constexpr uint32_t ROWS_BYTES = N * BOX_ROW_BYTES, STAGE_BYTES = ROWS_BYTES + HEIGHT * WEIGHT_ROW_BYTES;
    static constexpr uint32_t STAGES = PD_MIN(96U << 10, (208U << 10) / BLOCKS) / STAGE_BYTES;
    static constexpr uint32_t RING_BYTES = STAGES * STAGE_BYTES;
};

/* Two E4M3 numbers, moved into the fields of T. They are too small by FP8_GAIN. */
template <typename T> constexpr float FP8_GAIN = std::is_same_v<T, __half> ? 0x1p8F : 0x1p120F;

template <typename T> __device__ uint32_t widen_fp8(uint32_t two_bytes, uint32_t scales) {
    constexpr uint32_t SHIFT = std::is_same_v<T, __half> ? 7 : 4, MASK = (0x8000 | 0x7f << SHIFT) * 0x10001U;
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(pair) : "r"(two_bytes)); /* extends each sign */
    pair = pair << SHIFT & MASK;
    if constexpr (std::is_same_v<T, __half>)
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(scales));
    else
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scales), "r"(0x80008000));
    return pair;
}

/* A copy for each sum would be most of the kernel. */
__device__ __noinline__ float activate_once(pd_activation activation, float x) { return activate(activation, x); }

template <typename Shape> struct Block : Shape {
    using T = typename Shape::Type;
    using Shape::FP8, Shape::HEIGHT, Shape::ROWS, Shape::STAGES, Shape::THREADS, Shape::WEIGHT_ROW_BYTES;
    using Sums = float[ROWS / 2];
    using Fragments = uint32_t[SLICE_STEPS][4];

    /* A thread copies the same chunk of every so many rows. */
    static constexpr uint32_t ROW_CHUNKS = BOX_ROW_BYTES / CHUNK_BYTES, WEIGHT_CHUNKS = WEIGHT_ROW_BYTES / CHUNK_BYTES;
    static constexpr uint32_t ROW_COPIES = ROWS * ROW_CHUNKS / THREADS,
                              WEIGHT_COPIES = HEIGHT * WEIGHT_CHUNKS / THREADS;
    static constexpr uint32_t NO_ROW = ~0U;
    static_assert(ROW_COPIES > 0 && STAGES >= 3);

    const GroupedProduct &product;
    const Tile tile;
    const uint32_t ring = aligned_shared_memory(), lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const uint64_t weight_policy = ROWS <= 32 ? evict_first_policy() : evict_normal_policy();
    uint32_t weight_rows[WEIGHT_COPIES], in_rows[ROW_COPIES];

    /* Counted through the whole stack. A lane's sums are for rows 8 apart, so 8 gates alternate with their ups. */
    __device__ uint32_t weight_row(uint32_t row) const {
        const uint32_t output = tile.first_output + (product.stack.gated ? row / 16 * 8 + row % 8 : row);
        const uint32_t matrix = product.stack.gated ? 2 * tile.expert + row / 8 % 2 : tile.expert;
        return matrix * product.n_outputs + min(output, product.n_outputs - 1);
    }

    __device__ uint32_t pair_at(uint32_t row) const { return row < tile.n_pairs ? __ldcg(tile.pairs + row) : NO_ROW; }

    __device__ Block(const GroupedProduct &product, Tile tile) : product(product), tile(tile) {
#pragma unroll
        for (uint32_t i = 0; i < WEIGHT_COPIES; i++)
            weight_rows[i] = weight_row((i * THREADS + threadIdx.x) / WEIGHT_CHUNKS);
#pragma unroll
        for (uint32_t i = 0; i < ROW_COPIES; i++) in_rows[i] = pair_at((i * THREADS + threadIdx.x) / ROW_CHUNKS);
    }

    __device__ uint32_t stage(uint32_t slice) const { return ring + slice % STAGES * Shape::STAGE_BYTES; }

    /* Swizzled, so that the same chunk of eight rows lies in all the banks. */
    template <uint32_t CHUNKS> static __device__ uint32_t place(uint32_t row, uint32_t chunk) {
        return (row * CHUNKS + (chunk ^ row * CHUNKS / 8 % CHUNKS)) * CHUNK_BYTES;
    }

    /* Chunks past the end of a row arrive as zeros. */
    template <uint32_t CHUNKS, uint32_t COPIES>
    __device__ void copy(uint32_t to, const void *from, const uint32_t (&rows)[COPIES], uint32_t slice,
                         uint64_t policy) const {
        const uint32_t row_chunks = product.stack.n_inputs / (BOX_COLUMNS / CHUNKS);
        const uint32_t chunk = slice * CHUNKS + threadIdx.x % CHUNKS;
        const uint4 *column = (const uint4 *)from + min(chunk, row_chunks - 1);
        to = own_chunk<CHUNKS>(to);
#pragma unroll
        for (uint32_t i = 0; i < COPIES; i++)
            if (rows[i] != NO_ROW)
                copy_async(to + i * THREADS * CHUNK_BYTES, column + (size_t)rows[i] * row_chunks, chunk < row_chunks,
                           policy);
    }

    __device__ void copy_weights(uint32_t slice) const {
        copy<WEIGHT_CHUNKS>(stage(slice) + Shape::ROWS_BYTES, product.stack.weights, weight_rows, slice, weight_policy);
    }

    __device__ void copy_rows(uint32_t slice) const {
        copy<ROW_CHUNKS>(stage(slice), product.in, in_rows, slice, evict_normal_policy());
    }

    /* Of the lane's two rows of weights. */
    __device__ float2 load_scales(uint32_t slice) const {
        if (!FP8) return {};
        const uint32_t row = warp * WARP_HEIGHT + lane / 4,
                       input = min(slice * BOX_COLUMNS, product.stack.n_inputs - 1);
        return {__ldg(pd_matrix_scale(&product.stack, weight_row(row), input)),
                __ldg(pd_matrix_scale(&product.stack, weight_row(row + 8), input))};
    }

    __device__ void load_weights(uint32_t slice, float2 scales, Fragments &weights) const {
        const uint32_t from = stage(slice) + Shape::ROWS_BYTES + warp * WARP_HEIGHT * WEIGHT_ROW_BYTES;
        const uint32_t gains[] = {pack<T>(scales.x * FP8_GAIN<T>, scales.x * FP8_GAIN<T>),
                                  pack<T>(scales.y * FP8_GAIN<T>, scales.y * FP8_GAIN<T>)};
#pragma unroll
        for (uint32_t step = 0; step < SLICE_STEPS; step++) {
            if constexpr (!FP8) {
                load_matrices<false>(weights[step], from + place<WEIGHT_CHUNKS>(lane % 16, 2 * step + lane / 16));
            } else {
                const auto *pairs = (const uint16_t *)__cvta_shared_to_generic(
                    from + place<WEIGHT_CHUNKS>(lane / 4, step) + lane % 4 * 2);
#pragma unroll
                for (uint32_t i = 0; i < 4; i++)
                    weights[step][i] = widen_fp8<T>(pairs[i % 2 * 8 * WEIGHT_ROW_BYTES / 2 + i / 2 * 4], gains[i % 2]);
            }
        }
    }

    __device__ void multiply_slice(uint32_t slice, const Fragments &weights, Sums &sums) const {
#pragma unroll
        for (uint32_t step = 0; step < SLICE_STEPS; step++)
#pragma unroll
            for (uint32_t row = 0; row < ROWS; row += 16) {
                uint32_t rows[4];
                load_matrices<false>(
                    rows, stage(slice) + place<ROW_CHUNKS>(row + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
                mma<T>(sums + row / 2, weights[step], rows[0], rows[1]);
                mma<T>(sums + row / 2 + 4, weights[step], rows[2], rows[3]);
            }
    }

    __device__ void multiply(Sums &sums) {
        const uint32_t n_slices = PD_DIV_UP(product.stack.n_inputs, BOX_COLUMNS);
        for (uint32_t slice = 0; slice < min(STAGES - 1, n_slices); slice++) copy_weights(slice);
        float2 scales = load_scales(0);
#pragma unroll
        for (uint32_t &row : in_rows)
            if (row != NO_ROW) row = product.row_of(row);
        wait_for_predecessor();
        for (uint32_t slice = 0; slice < STAGES - 1; slice++) {
            if (slice < n_slices) copy_rows(slice);
            commit_copies();
        }
        for (uint32_t slice = 0; slice < n_slices; slice++) {
            Fragments weights;
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            if (const uint32_t later = slice + STAGES - 1; later < n_slices) copy_weights(later), copy_rows(later);
            commit_copies();
            load_weights(slice, scales, weights);
            scales = load_scales(slice + 1);
            multiply_slice(slice, weights, sums);
        }
    }

    /* Results are turned around in the ring, as [row][output], so that they leave in whole vectors. */
    static constexpr uint32_t RESULT_STRIDE = HEIGHT + VECTOR;
    static_assert(ROWS * RESULT_STRIDE * sizeof(T) <= Shape::RING_BYTES);

    __device__ T *result(uint32_t row, uint32_t output) const {
        return (T *)__cvta_shared_to_generic(ring + (row * RESULT_STRIDE + output) * (uint32_t)sizeof(T));
    }

    __device__ void keep(const Sums &sums) const {
#pragma unroll
        for (uint32_t i = 0; i < ROWS / 4; i++) {
            const float first = sums[i / 2 * 4 + i % 2], second = sums[i / 2 * 4 + i % 2 + 2];
            const uint32_t row = i / 2 * 8 + lane % 4 * 2 + i % 2;
            if (product.stack.gated) {
                *result(row, warp * 8 + lane / 4) = T(activate_once(product.activation, first) * second);
            } else {
                *result(row, warp * WARP_HEIGHT + lane / 4) = T(first);
                *result(row, warp * WARP_HEIGHT + lane / 4 + 8) = T(second);
            }
        }
    }

    __device__ void finish(const Sums &sums) const {
        constexpr uint32_t VECTORS = HEIGHT / VECTOR, AT_ONCE = THREADS / VECTORS;
        const uint32_t at = threadIdx.x % VECTORS * VECTOR, first_row = threadIdx.x / VECTORS;
        uint32_t pairs[ROWS / AT_ONCE];
#pragma unroll
        for (uint32_t i = 0; i < ROWS / AT_ONCE; i++) pairs[i] = pair_at(first_row + i * AT_ONCE);
        __syncthreads();
        keep(sums);
        __syncthreads();
        if ((product.stack.gated && at >= HEIGHT / 2) || tile.first_output + at >= product.n_outputs) return;
        T *out = (T *)product.out + tile.first_output + at;
#pragma unroll
        for (uint32_t i = 0; i < ROWS / AT_ONCE; i++)
            if (pairs[i] != NO_ROW)
                *(uint4 *)(out + (size_t)pairs[i] * product.n_outputs) = *(uint4 *)result(first_row + i * AT_ONCE, at);
    }
};

/* The gated product holds its successor back until the lists are complete. The output product may therefore read them,
 * and fetch its weights, while the gated one still runs. */
template <typename Shape>
__global__ void __launch_bounds__(Shape::THREADS, Shape::BLOCKS_PER_SM)
    expert_gemm(const __grid_constant__ GroupedProduct product) {
    if (product.stack.gated) wait_for_predecessor();
    let_successor_start();
    auto *counts = (uint32_t *)__cvta_shared_to_generic(aligned_shared_memory()); /* before it is the ring */
    product.load_counts(counts);
    const Tile tile = product.find_tile<Shape::ROWS, Shape::HEIGHT>(counts, blockIdx.x);
    if (tile.n_pairs == 0 && blockIdx.x == 0) wait_for_predecessor();
    if (tile.n_pairs == 0) return;
    Block<Shape> block(product, tile);
    __syncthreads();
    typename Block<Shape>::Sums sums = {};
    block.multiply(sums);
    block.finish(sums);
}

template <typename Shape> void launch_tiles(pd_cuda *cuda, const GroupedProduct &product, uint32_t n_pairs) {
    /* Every list but an empty one may end in a tile with a single row. */
    const uint32_t n_lists = PD_MIN(n_pairs, product.routing.shape.n_experts);
    const uint32_t n_down = n_lists + (n_pairs - n_lists) / Shape::ROWS;
    const uint32_t n_across = PD_DIV_UP(product.stack.n_stacked, Shape::HEIGHT);
    launch(cuda, expert_gemm<Shape>, {n_down * n_across, Shape::THREADS, Shape::RING_BYTES + SWIZZLE_ALIGNMENT},
           product);
}

/* A tile should hold a list that is somewhat longer than most, so that weights are read once. */
void multiply(pd_cuda *cuda, const pd_experts_op *op, const pd_matrix *stack) {
    const uint32_t n_pairs = op->n_rows * op->scratch->shape.n_chosen, mean = n_pairs / op->scratch->shape.n_experts;
    if (mean > SHORT_LIST && pd_cuda_expert_tiled_gemm_fits(cuda, op, stack))
        return pd_cuda_expert_tiled_gemm(cuda, op, stack);
    with_types(cuda, stack, [&](auto type, auto weight) {
        using T = decltype(type);
        constexpr bool FP8 = sizeof weight == 1;
        if (mean <= SHORT_LIST)
            launch_tiles<Tiling<T, FP8, 1, 16, 4>>(cuda, GroupedProduct(*op, *stack), n_pairs);
        else
            launch_tiles<Tiling<T, FP8, 2, 64, 2>>(cuda, GroupedProduct(*op, *stack), n_pairs);
    });
}

} // namespace

void pd_cuda_expert_gemm(pd_cuda *cuda, const pd_experts_op *op) {
    multiply(cuda, op, op->input);
    multiply(cuda, op, op->output);
}
