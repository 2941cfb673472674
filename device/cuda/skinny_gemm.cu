/* The product for the few rows of a decode step, on Hopper. It is bound by reading weights, so it keeps memory busy
 * across kernels: a block takes half an SM, and fills its ring with weights while the kernel before it still runs.
 *
 * The weights are wgmma's tall operand and the rows its narrow one. A block is one warp that copies and two warpgroups
 * that multiply. The blocks of a cluster split the inputs between them, and send each part of their sums to the block
 * that will finish it. */
#include "device/cuda/epilogue.cuh"
#include "device/cuda/kernels.h"
#include "device/cuda/matrix_map.cuh"

namespace {

constexpr uint32_t MULTIPLIERS = 2 * WARPGROUP, THREADS = MULTIPLIERS + WARP, MAX_CLUSTER = 8, MAX_ROWS = 64;
constexpr uint32_t RING_BYTES = 108 << 10;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* One block's share of the product. N is the rows, padded. A slice is BOX_COLUMNS inputs. */
template <typename T, int N> struct Block {
    static constexpr uint32_t STAGE_BYTES = MATRIX_BOX_BYTES + N * BOX_ROW_BYTES, STAGES = RING_BYTES / STAGE_BYTES;
    /* A part is a warp's sums for an octet of rows: four to a lane. */
    static constexpr uint32_t WARP_PARTS = N / OCTET, PARTS = WARP_PARTS * MULTIPLIERS / WARP,
                              PART_BYTES = WARP * sizeof(float4);
    using Sums = float[N / 2];

    struct Barriers {
        Barrier filled[STAGES], emptied[STAGES], received;
    } & barriers;
    uint32_t ring; /* a stage holds the weights, then the rows; at the end, the ring receives the parts */
    uint32_t first_slice, n_slices;

    __device__ uint32_t column(uint32_t slice) const { return (first_slice + slice) * BOX_COLUMNS; }

    __device__ void copy(const CUtensorMap &weights, const CUtensorMap &rows) const {
        auto copy_weights = [&](uint32_t slice) {
            Barrier &filled = barriers.filled[slice % STAGES];
            filled.expect(STAGE_BYTES);
            copy_matrix_box(ring + slice % STAGES * STAGE_BYTES, weights, column(slice), blockIdx.y * MATRIX_BOX_ROWS,
                            filled, evict_first_policy());
        };
        auto copy_rows = [&](uint32_t slice) {
            copy_box(ring + slice % STAGES * STAGE_BYTES + MATRIX_BOX_BYTES, rows, column(slice), 0,
                     barriers.filled[slice % STAGES]);
        };
        const uint32_t n_early = min(STAGES, n_slices);
        prefetch_map(rows);
        for (uint32_t slice = 0; slice < n_early; slice++) copy_weights(slice);
        wait_for_predecessor();
        for (uint32_t slice = 0; slice < n_early; slice++) copy_rows(slice);
        for (uint32_t slice = n_early; slice < n_slices; slice++) {
            barriers.emptied[slice % STAGES].wait(slice / STAGES - 1);
            copy_weights(slice);
            copy_rows(slice);
        }
    }

    __device__ void multiply(uint32_t warpgroup, Sums &sums) const {
        for (uint32_t slice = 0; slice < n_slices; slice++) {
            const uint32_t stage = ring + slice % STAGES * STAGE_BYTES;
            barriers.filled[slice % STAGES].wait(slice / STAGES);
            wgmma_begin();
#pragma unroll
            for (uint32_t byte = 0; byte < BOX_ROW_BYTES; byte += WGMMA_DEPTH * sizeof(T))
                wgmma<T>(sums, swizzled_operand(stage + warpgroup * MATRIX_BOX_BYTES / 2 + byte),
                         swizzled_operand(stage + MATRIX_BOX_BYTES + byte));
            wgmma_commit();
            wgmma_wait<0>(sums);
            if (threadIdx.x % WARP == 0) barriers.emptied[slice % STAGES].arrive();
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
    template <typename Visit>
    __device__ void each_sum(const Epilogue<T> &epilogue, uint32_t n_rows, uint32_t part, Visit visit) const {
        const uint32_t lane = threadIdx.x % WARP, first = blockIdx.y * MATRIX_BOX_ROWS + part / WARP_PARTS * 2 * OCTET;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            const uint32_t row = part % WARP_PARTS * OCTET + lane % 4 * 2 + i % 2;
            const uint32_t output = (first >> epilogue.gated) + i / 2 * OCTET + lane / 4;
            if (part < PARTS && row < n_rows && output < epilogue.n_outputs && !(epilogue.gated && i >= 2))
                visit(i, row, output);
        }
    }

    __device__ void finish(const Epilogue<T> &epilogue, uint32_t n_rows, uint32_t part, float4 total,
                           const float (&addends)[4]) const {
        const float sums[] = {total.x, total.y, total.z, total.w};
        each_sum(epilogue, n_rows, part, [&](uint32_t i, uint32_t row, uint32_t output) {
            epilogue.finish(row, output, sums[i], sums[(i + 2) % 4], addends[i]);
        });
    }

    __device__ void load_addends(const Epilogue<T> &epilogue, uint32_t n_rows, uint32_t part,
                                 float (&addends)[4]) const {
        each_sum(epilogue, n_rows, part,
                 [&](uint32_t i, uint32_t row, uint32_t output) { addends[i] = epilogue.addend(row, output); });
    }

    /* Each warp finishes up to TURNS of the block's parts. What they add to is loaded before it is needed: behind the
     * weights, a load takes microseconds. */
    template <uint32_t TURNS>
    __device__ void run(const Epilogue<T> &epilogue, uint32_t n_rows, uint32_t warpgroup) const {
        constexpr bool ALONE = TURNS == WARP_PARTS;
        auto part_at = [&](uint32_t turn) {
            const uint32_t warp = threadIdx.x / WARP;
            return ALONE ? warp * WARP_PARTS + turn : (turn * MULTIPLIERS / WARP + warp) * gridDim.x + blockIdx.x;
        };
        Sums sums = {};
        float addends[TURNS][4] = {};
        wait_for_predecessor();
#pragma unroll
        for (uint32_t turn = 0; turn < TURNS; turn++) load_addends(epilogue, n_rows, part_at(turn), addends[turn]);
        multiply(warpgroup, sums);
        if constexpr (!ALONE) {
            meet_cluster(); /* after which no ring is in use */
            send(sums);
            barriers.received.wait(0);
        }
#pragma unroll
        for (uint32_t turn = 0; turn < TURNS && part_at(turn) < PARTS; turn++) {
            const float *own = sums + 4 * turn;
            finish(epilogue, n_rows, part_at(turn),
                   ALONE ? float4{own[0], own[1], own[2], own[3]} : receive(part_at(turn)), addends[turn]);
        }
    }
};

#endif

template <typename T, int N, bool CLUSTERED>
__global__ void __launch_bounds__(THREADS, 2)
    skinny_gemm(const __grid_constant__ CUtensorMap weights, const __grid_constant__ CUtensorMap rows, uint32_t n_rows,
                uint32_t n_slices, const __grid_constant__ Epilogue<T> epilogue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using Work = Block<T, N>;
    __shared__ typename Work::Barriers barriers;
    let_successor_start();
    const uint32_t first_slice = n_slices * blockIdx.x / gridDim.x, end_slice = n_slices * (blockIdx.x + 1) / gridDim.x;
    const Work block = {barriers, aligned_shared_memory(), first_slice, end_slice - first_slice};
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
        return block.template run<(Work::WARP_PARTS >> CLUSTERED)>(epilogue, n_rows, warpgroup);
    if (threadIdx.x == MULTIPLIERS) block.copy(weights, rows);
    __syncwarp();
    if (CLUSTERED) meet_cluster();
#endif
}

template <typename T, int N> void launch_for_rows(pd_cuda *cuda, const pd_linear_op *op) {
    const pd_matrix *matrix = op->matrix;
    const uint32_t n_tiles = PD_DIV_UP(matrix->n_stacked, MATRIX_BOX_ROWS),
                   n_slices = PD_DIV_UP(matrix->n_inputs, BOX_COLUMNS);
    /* Enough to keep every SM reading, with room left for the next kernel to start. */
    const uint32_t n_blocks = cuda->n_sms * 3 / 2;
    const uint32_t cluster = PD_MAX(PD_MIN(PD_MIN(n_blocks / n_tiles, n_slices / 2), MAX_CLUSTER), 1);
    launch(cuda, cluster > 1 ? skinny_gemm<T, N, true> : skinny_gemm<T, N, false>,
           {dim3(cluster, n_tiles), THREADS, RING_BYTES + SWIZZLE_ALIGNMENT, cluster}, matrix_map(cuda, matrix),
           rows_map(cuda, op->in, op->n_rows, matrix->n_inputs, N), op->n_rows, n_slices, Epilogue<T>(*op));
}

} // namespace

bool pd_cuda_skinny_gemm_fits(const pd_cuda *cuda, const pd_linear_op *op) {
    return cuda->hopper && op->n_rows <= MAX_ROWS && has_matrix_map(op->matrix);
}

void pd_cuda_skinny_gemm(pd_cuda *cuda, const pd_linear_op *op) {
    with_type(cuda->base.activation_type, [&](auto type) {
        using T = decltype(type);
        if (op->n_rows <= 16)
            launch_for_rows<T, 16>(cuda, op);
        else if (op->n_rows <= 32)
            launch_for_rows<T, 32>(cuda, op);
        else
            launch_for_rows<T, MAX_ROWS>(cuda, op);
    });
}
