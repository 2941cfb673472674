/* The product for the few rows of a decode step, on Hopper. It is bound by reading weights, so it keeps memory busy
 * across kernels: a block takes half an SM, and fills its ring with weights while the kernel before it still runs.
 *
 * The weights are wgmma's tall operand and the rows its narrow one. A block is one warp that copies and two warpgroups
 * that multiply. The blocks of a cluster split the inputs between them, and send each part of their sums to the block
 * that will finish it. The grid is those by tiles of rows by boxes of weights.
 *
 * FP8 weights take FP8 rows. The tensor cores add such products with few bits, so each slice's sums start from zero,
 * and are scaled and added up outside them. */
#include "device/cuda/epilogue.cuh"
#include "device/cuda/kernels.h"
#include "device/cuda/matrix_map.cuh"

namespace {

constexpr uint32_t MULTIPLIERS = 2 * WARPGROUP, THREADS = MULTIPLIERS + WARP, MAX_ROWS = PD_CUDA_SKINNY_ROWS;
constexpr uint32_t RING_BYTES = 108 << 10;

struct Product {
    CUtensorMap weights, rows;
    pd_matrix matrix;
    const float *row_scales;
    uint32_t n_rows, n_slices;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* One block's share of the product. N is its rows, padded. */
template <typename T, typename Operand, int N> struct Block {
    static constexpr bool FP8 = sizeof(Operand) == 1;
    static constexpr uint32_t STAGE_BYTES = MATRIX_BOX_BYTES + N * BOX_ROW_BYTES, STAGES = RING_BYTES / STAGE_BYTES;
    /* A part is a warp's sums for an octet of rows: four to a lane. */
    static constexpr uint32_t WARP_PARTS = N / OCTET, PARTS = WARP_PARTS * MULTIPLIERS / WARP,
                              PART_BYTES = WARP * sizeof(float4);
    using Sums = float[N / 2];

    struct Barriers {
        Barrier filled[STAGES], emptied[STAGES], received;
    } & barriers;
    const Product &product;
    uint32_t ring; /* a stage holds the weights, then the rows; at the end, the ring receives the parts */
    uint32_t first_slice, n_slices;

    __device__ uint32_t column(uint32_t slice) const { return (first_slice + slice) * BOX_COLUMNS; }

    __device__ void copy() const {
        const uint64_t policy = gridDim.y == 1 ? evict_first_policy() : evict_normal_policy();
        auto copy_weights = [&](uint32_t slice) {
            Barrier &filled = barriers.filled[slice % STAGES];
            filled.expect(MATRIX_BOX_BYTES + min(N, product.n_rows) * BOX_ROW_BYTES);
            copy_matrix_box(ring + slice % STAGES * STAGE_BYTES, product.weights, column(slice),
                            blockIdx.z * MATRIX_BOX_ROWS, filled, policy);
        };
        auto copy_rows = [&](uint32_t slice) {
            copy_box(ring + slice % STAGES * STAGE_BYTES + MATRIX_BOX_BYTES, product.rows, column(slice),
                     blockIdx.y * N, barriers.filled[slice % STAGES]);
        };
        const uint32_t n_early = min(STAGES, n_slices);
        prefetch_map(product.rows);
        for (uint32_t slice = 0; slice < n_early; slice++) copy_weights(slice);
        wait_for_predecessor();
        for (uint32_t slice = 0; slice < n_early; slice++) copy_rows(slice);
        for (uint32_t slice = n_early; slice < n_slices; slice++) {
            barriers.emptied[slice % STAGES].wait(slice / STAGES - 1);
            copy_weights(slice);
            copy_rows(slice);
        }
    }

    template <bool ADD> __device__ void multiply_slice(uint32_t warpgroup, uint32_t slice, Sums &sums) const {
        const uint32_t stage = ring + slice % STAGES * STAGE_BYTES;
        barriers.filled[slice % STAGES].wait(slice / STAGES);
        multiply_boxes<Operand, ADD>(sums, stage + warpgroup * MATRIX_BOX_BYTES / 2, stage + MATRIX_BOX_BYTES);
        wgmma_wait<0>(sums);
        if (threadIdx.x % WARP == 0) barriers.emptied[slice % STAGES].arrive();
    }

    __device__ void multiply_fp8(uint32_t warpgroup, SliceScales &scales, Sums &sums) const {
        const uint32_t lane = threadIdx.x % WARP;
        float row_scales[PD_DIV_UP(N, WARP)]; /* one to a lane */
#pragma unroll
        for (uint32_t row = 0; row < N; row += WARP)
            row_scales[row / WARP] = product.row_scales[min(blockIdx.y * N + row + lane, product.n_rows - 1)];
        Sums unscaled = {};
        for (uint32_t slice = 0; slice < n_slices; slice++) {
            const float2 scale = scales.next(slice, first_slice + slice);
            multiply_slice<false>(warpgroup, slice, unscaled);
#pragma unroll
            for (uint32_t i = 0; i < N / 2; i++) sums[i] += unscaled[i] * (i % 4 < 2 ? scale.x : scale.y);
        }
#pragma unroll
        for (uint32_t i = 0; i < N / 4; i++) {
            const float scale =
                __shfl_sync(ALL_LANES, row_scales[i / 2 * OCTET / WARP], i / 2 * OCTET + lane % 4 * 2 + i % 2);
            sums[i / 2 * 4 + i % 2] *= scale, sums[i / 2 * 4 + i % 2 + 2] *= scale;
        }
    }

    /* Part p belongs to block p % cluster size, which keeps it by p / cluster size and by sender. */
    __device__ uint32_t inbox(uint32_t part, uint32_t sender) const {
        return ring + (part - part % gridDim.x + sender) * PART_BYTES + threadIdx.x % WARP * sizeof(float4);
    }

    __device__ void expect_parts() const {
        barriers.received.expect((PARTS + gridDim.x - 1 - blockIdx.x) / gridDim.x * gridDim.x * PART_BYTES);
    }

    __device__ void send(const Sums &sums) const {
#pragma unroll
        for (uint32_t i = 0, part = threadIdx.x / WARP * WARP_PARTS; i < WARP_PARTS; i++, part++)
            send_to_block(part % gridDim.x, inbox(part, blockIdx.x), sums + 4 * i, barriers.received);
    }

    __device__ float4 receive(uint32_t part) const {
        float4 total = {};
        for (uint32_t sender = 0; sender < gridDim.x; sender++) {
            const float4 more = *(const float4 *)__cvta_shared_to_generic(inbox(part, sender));
            total.x += more.x, total.y += more.y, total.z += more.z, total.w += more.w;
        }
        return total;
    }

    /* Calls visit(i, row, output) for the lane's sums of a part. Sum i + 2 is the up of a gated sum i. */
    template <typename Visit> __device__ void each_sum(const Epilogue<T> &epilogue, uint32_t part, Visit visit) const {
        const uint32_t lane = threadIdx.x % WARP, first = blockIdx.z * MATRIX_BOX_ROWS + part / WARP_PARTS * 2 * OCTET;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            const uint32_t row = blockIdx.y * N + part % WARP_PARTS * OCTET + lane % 4 * 2 + i % 2;
            const uint32_t output = (first >> epilogue.gated) + i / 2 * OCTET + lane / 4;
            if (part < PARTS && row < product.n_rows && output < epilogue.n_outputs && !(epilogue.gated && i >= 2))
                visit(i, row, output);
        }
    }

    __device__ void finish(const Epilogue<T> &epilogue, uint32_t part, float4 total, const float (&addends)[4]) const {
        const float sums[] = {total.x, total.y, total.z, total.w};
        each_sum(epilogue, part, [&](uint32_t i, uint32_t row, uint32_t output) {
            epilogue.finish(row, output, sums[i], sums[(i + 2) % 4], addends[i]);
        });
    }

    __device__ void load_addends(const Epilogue<T> &epilogue, uint32_t part, float (&addends)[4]) const {
        each_sum(epilogue, part,
                 [&](uint32_t i, uint32_t row, uint32_t output) { addends[i] = epilogue.addend(row, output); });
    }

    /* Each warp finishes up to TURNS of the block's parts. What they add to is loaded before it is needed: behind the
     * weights, a load takes microseconds. */
    template <uint32_t TURNS> __device__ void run(const Epilogue<T> &epilogue, uint32_t warpgroup) const {
        constexpr bool ALONE = TURNS == WARP_PARTS;
        auto part_at = [&](uint32_t turn) {
            const uint32_t warp = threadIdx.x / WARP;
            return ALONE ? warp * WARP_PARTS + turn : (turn * MULTIPLIERS / WARP + warp) * gridDim.x + blockIdx.x;
        };
        Sums sums = {};
        float addends[TURNS][4] = {};
        auto load_all_addends = [&] {
#pragma unroll
            for (uint32_t turn = 0; turn < TURNS; turn++) load_addends(epilogue, part_at(turn), addends[turn]);
        };
        constexpr bool SHORT_OF_REGISTERS = FP8 && ALONE && N == MAX_ROWS;
        SliceScales scales;
        const uint32_t arrival = blockIdx.z * MATRIX_BOX_ROWS + threadIdx.x / WARP * 2 * OCTET + threadIdx.x % WARP / 4;
        if (FP8) scales.start(product.matrix, arrival, arrival + OCTET, first_slice);
        wait_for_predecessor();
        if (!SHORT_OF_REGISTERS) load_all_addends();
        if constexpr (FP8)
            multiply_fp8(warpgroup, scales, sums);
        else
            for (uint32_t slice = 0; slice < n_slices; slice++) multiply_slice<true>(warpgroup, slice, sums);
        if (SHORT_OF_REGISTERS) load_all_addends();
        if constexpr (!ALONE) {
            meet_cluster(); /* after which no ring is in use */
            send(sums);
            barriers.received.wait(0);
        }
#pragma unroll
        for (uint32_t turn = 0; turn < TURNS && part_at(turn) < PARTS; turn++) {
            const float *own = sums + 4 * turn;
            finish(epilogue, part_at(turn), ALONE ? float4{own[0], own[1], own[2], own[3]} : receive(part_at(turn)),
                   addends[turn]);
        }
    }
};

#endif

template <typename T, typename Operand, int N, bool CLUSTERED>
__global__ void __launch_bounds__(THREADS, 2)
    skinny_gemm(const __grid_constant__ Product product, const __grid_constant__ Epilogue<T> epilogue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using Work = Block<T, Operand, N>;
    __shared__ typename Work::Barriers barriers;
    let_successor_start();
    const uint32_t first_slice = segment_start(blockIdx.x, gridDim.x, product.n_slices),
                   end_slice = segment_start(blockIdx.x + 1, gridDim.x, product.n_slices);
    const Work block = {barriers, product, aligned_shared_memory(), first_slice, end_slice - first_slice};
    if (threadIdx.x == 0) {
        for (uint32_t i = 0; i < Work::STAGES; i++)
            barriers.filled[i].init(1), barriers.emptied[i].init(MULTIPLIERS / WARP);
        barriers.received.init(1);
        block.expect_parts();
        fence_barrier_init();
    }
    __syncthreads();

    const uint32_t warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (warpgroup < MULTIPLIERS / WARPGROUP)
        return block.template run<(Work::WARP_PARTS >> CLUSTERED)>(epilogue, warpgroup);
    if (threadIdx.x == MULTIPLIERS) block.copy();
    __syncwarp();
    if (CLUSTERED) meet_cluster();
#endif
}

template <typename T, typename Operand, int N> void launch_for_rows(pd_cuda *cuda, const pd_linear_op *op) {
    const pd_matrix *matrix = op->matrix;
    const uint32_t cluster = count_segments(cuda, matrix);
    const dim3 grid(cluster, PD_DIV_UP(op->n_rows, N), PD_DIV_UP(matrix->n_stacked, MATRIX_BOX_ROWS));
    const Product product = {matrix_map(cuda, matrix),
                             input_map(cuda, op, PD_MIN((uint32_t)N, op->n_rows)),
                             *matrix,
                             cuda->row_scales,
                             op->n_rows,
                             count_slices(matrix)};
    Epilogue<T> epilogue(*op);
    epilogue.rounds_before_adding = cuda->base.deterministic;
    launch(cuda, cluster > 1 ? skinny_gemm<T, Operand, N, true> : skinny_gemm<T, Operand, N, false>,
           {grid, THREADS, RING_BYTES + SWIZZLE_ALIGNMENT, cluster}, product, epilogue);
}

} // namespace

void pd_cuda_skinny_gemm(pd_cuda *cuda, const pd_linear_op *op) {
    with_types(cuda, op->matrix, [&](auto type, auto operand) {
        using T = decltype(type);
        using Operand = decltype(operand);
        if (op->n_rows <= 16)
            launch_for_rows<T, Operand, 16>(cuda, op);
        else if (op->n_rows <= 32)
            launch_for_rows<T, Operand, 32>(cuda, op);
        else
            launch_for_rows<T, Operand, MAX_ROWS>(cuda, op);
    });
}
