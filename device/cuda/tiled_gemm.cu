/* The product for many rows, on Hopper, where cuBLASLt will not do: gates and ups meet in registers instead of memory,
 * FP8 is scaled on the way, and a deterministic sum keeps the order that it has in skinny_gemm.cu.
 *
 * A cluster is two blocks that work through tiles of the same weights, each on its own rows, and each fetches half of
 * the weights for both. A block is a warpgroup that copies and two that multiply. */
#include "device/cuda/tile_results.cuh"

namespace {

constexpr uint32_t THREADS = (MULTIPLIERS + 1) * WARPGROUP;
constexpr uint32_t RING_BYTES = 192 << 10, SHARED_BYTES = RING_BYTES + OUT_BOXES * ROWS_BYTES;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* The tensor cores add FP8 products with few bits, and lose about 1% of a sum over 200 slices. Up to this many, the
 * loss is far below the error of FP8 itself, and leaving the whole sum to them saves a tenth of the time. */
constexpr uint32_t MAX_FP8_SLICES = 40;

/* A block's part of a tile. */
struct Share {
    uint32_t tile, row, column, first_segment, end_segment;
};

template <typename T, typename Operand, uint32_t COLUMNS, bool BLOCKS> struct Block {
    static constexpr bool FP8 = sizeof(Operand) == 1;
    static constexpr uint32_t STAGE_BYTES = ROWS_BYTES + COLUMNS * BOX_ROW_BYTES, STAGES = RING_BYTES / STAGE_BYTES;
    using Sums = float[COLUMNS / 2];

    struct Barriers {
        Barrier filled[STAGES], emptied[STAGES];
    } & barriers;
    const TiledProduct &product;
    uint32_t ring;     /* a stage holds the rows, then the weights; the results follow the last */
    uint32_t group;    /* of a multiplier */
    uint32_t turn = 0; /* counts slices on through all of the block's tiles */

    __device__ uint32_t stage() const { return ring + turn % STAGES * STAGE_BYTES; }
    __device__ uint32_t slice_at(uint32_t segment) const {
        return segment_start(segment, product.n_segments, product.n_slices);
    }

    /* The weights pass once over each band of rows, which stays in L2. */
    template <typename Body> __device__ void each_share(Body body) const {
        constexpr uint32_t BAND = 8;
        const uint32_t band_tiles = BAND * product.n_column_tiles, n_sharers = COLUMNS == WIDE ? 1 : product.n_sharers;
        for (uint32_t i = blockIdx.y; i < product.n_row_tiles * product.n_column_tiles * n_sharers; i += gridDim.y) {
            const uint32_t tile = i / n_sharers, sharer = i % n_sharers, at = tile % band_tiles;
            const uint32_t first = tile / band_tiles * BAND, height = min(BAND, product.n_row_tiles - first);
            body(Share{tile, (first + at % height) * TILE_ROWS + blockIdx.x * BLOCK_ROWS, at / height * COLUMNS,
                       product.n_segments * sharer / n_sharers, product.n_segments * (sharer + 1) / n_sharers});
        }
    }

    __device__ void copy() {
        const uint64_t policy = product.n_row_tiles == 1 ? evict_first_policy() : evict_normal_policy();
        const uint32_t own_columns = blockIdx.x * COLUMNS / CLUSTER;
        wait_for_predecessor();
        each_share([&](const Share &share) {
            const uint32_t n_rows = min(BLOCK_ROWS, product.n_rows - min(share.row, product.n_rows));
            const CUtensorMap &rows = n_rows == BLOCK_ROWS ? product.in : product.last_in;
            for (uint32_t slice = slice_at(share.first_segment), end = slice_at(share.end_segment); slice < end;
                 slice++, turn++) {
                Barrier &filled = barriers.filled[turn % STAGES];
                barriers.emptied[turn % STAGES].wait(turn / STAGES - 1);
                filled.expect((COLUMNS + n_rows) * BOX_ROW_BYTES);
                copy_matrix_box<CLUSTER>(stage() + ROWS_BYTES + own_columns * BOX_ROW_BYTES, product.weights,
                                         slice * BOX_COLUMNS, share.column + own_columns, filled, policy);
                if (n_rows) copy_box(stage(), rows, slice * BOX_COLUMNS, share.row, filled);
            }
        });
    }

    __device__ uint32_t own_rows() const { return stage() + group * ROWS_BYTES / MULTIPLIERS; }
    __device__ void await() const { barriers.filled[turn % STAGES].wait(turn / STAGES); }
    __device__ void release(uint32_t done) const {
        if (threadIdx.x % WARP < CLUSTER) barriers.emptied[done % STAGES].arrive_at(threadIdx.x % WARP);
    }

    __device__ void multiply(uint32_t n_slices, Sums &sums) {
        for (uint32_t i = 0; i < n_slices; i++, turn++) {
            await();
            multiply_boxes<Operand>(sums, own_rows(), stage() + ROWS_BYTES);
            wgmma_wait<1>(sums);
            if (i > 0) release(turn - 1);
        }
        wgmma_wait<0>(sums);
        release(turn - 1);
    }

    /* In a long sum or with BLOCKS, each slice starts from zero, a narrow tile at a time, and while one warpgroup adds
     * its sums up, the other has the tensor cores. A tile lies in two blocks of weights: its gates and its ups, or its
     * halves. */
    __device__ void multiply_fp8(const Share &share, Sums &sums) {
        const bool gated = product.matrix.gated;
        const uint32_t first_slice = slice_at(share.first_segment),
                       n_slices = slice_at(share.end_segment) - first_slice;
        if (!BLOCKS && n_slices <= MAX_FP8_SLICES) return multiply(n_slices, sums);
        SliceScales scales;
        if (BLOCKS) scales.start(product.matrix, share.column, share.column + (gated ? OCTET : NARROW), first_slice);
        float part[NARROW / 2] = {};
        for (uint32_t slice = 0; slice < n_slices; slice++, turn++) {
            const float2 scale = BLOCKS ? scales.next(slice, first_slice + slice) : float2{1, 1};
            await();
#pragma unroll
            for (uint32_t first = 0; first < COLUMNS; first += NARROW) {
                multiply_boxes<Operand, false>(part, own_rows(), stage() + ROWS_BYTES + first * BOX_ROW_BYTES);
                const float even = gated || !first ? scale.x : scale.y, odd = gated || first ? scale.y : scale.x;
                wgmma_wait<0>(part);
                if (first + NARROW == COLUMNS) release(turn);
#pragma unroll
                for (uint32_t i = 0; i < NARROW / 2; i++) sums[first / 2 + i] += part[i] * (i / 4 % 2 ? odd : even);
                pin(sums);
            }
        }
    }

    /* Returns whether this warp has the tile's sums, and rows to use them for. */
    __device__ bool multiply_narrow(const Share &share, bool has_rows, Sums &sums) {
        const bool posts = product.n_sharers > 1 && has_rows;
        Mailbox &mailbox = product.mailboxes[posts ? share.tile * CLUSTER + blockIdx.x : 0];
        if constexpr (FP8) {
            multiply_fp8(share, sums);
            if (posts) post_sums(mailbox, share.first_segment, sums);
        } else {
            for (uint32_t segment = share.first_segment; segment < share.end_segment; segment++) {
                Sums part = {};
                multiply(slice_at(segment + 1) - slice_at(segment), part);
                if (posts) post_sums(mailbox, segment, part);
#pragma unroll
                for (uint32_t i = 0; i < COLUMNS / 2; i++) sums[i] += part[i];
            }
        }
        return posts ? collect_sums(product, mailbox, sums) : has_rows;
    }

    __device__ void compute() {
        /* Shuffled, it is known to be uniform, which keeps the operands of wgmma in the registers that it reads. */
        const uint32_t warp_row = __shfl_sync(ALL_LANES, multiplier_index() / WARP * WARP_ROWS, 0);
        if (FP8) wait_for_predecessor();
        each_share([&](const Share &share) {
            const uint32_t row = share.row + warp_row;
            Sums sums = {};
            OuterScales<COLUMNS, BLOCKS> scales;
            if constexpr (FP8) scales.load(product, row, share.column);
            if constexpr (COLUMNS == NARROW) {
                if (!multiply_narrow(share, row < product.n_rows, sums)) return;
            } else if constexpr (FP8) {
                multiply_fp8(share, sums);
            } else {
                multiply(product.n_slices, sums);
            }
            if constexpr (FP8) scales.apply(sums);
            TileResults<T, COLUMNS>{product, sums, row, share.column, ring + RING_BYTES + warp_row * BOX_ROW_BYTES}
                .finish();
        });
        if (threadIdx.x % WARP == 0) wait_for_boxes_sent();
    }
};

#endif

template <typename T, typename Operand, uint32_t COLUMNS, bool BLOCKS>
__global__ void __launch_bounds__(THREADS, 1) tiled_gemm(const __grid_constant__ TiledProduct product) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using Work = Block<T, Operand, COLUMNS, BLOCKS>;
    __shared__ typename Work::Barriers barriers;
    let_successor_start();
    if (threadIdx.x < Work::STAGES) {
        barriers.filled[threadIdx.x].init(1);
        barriers.emptied[threadIdx.x].init(CLUSTER * BLOCK_WARPS);
        fence_barrier_init();
    }
    __syncthreads();
    meet_cluster();

    /* A thread starts with 168 registers. Until the last meeting, the other block may still arrive at our barriers. */
    const uint32_t warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    Work block = {barriers, product, aligned_shared_memory(), warpgroup - 1};
    if (warpgroup == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 0) block.copy();
        __syncwarp();
        meet_cluster();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        block.compute();
        __syncwarp();
        meet_cluster();
    }
#endif
}

template <typename T, typename Operand, bool BLOCKS> auto kernel_for(uint32_t columns) {
    return columns == WIDE ? tiled_gemm<T, Operand, WIDE, BLOCKS> : tiled_gemm<T, Operand, NARROW, BLOCKS>;
}

} // namespace

/* A shared tile takes at least two clusters. */
size_t pd_cuda_segment_sums_bytes(const pd_cuda *cuda) {
    return cuda->hopper && (cuda->has_fp8 || cuda->base.deterministic) ? cuda->n_sms / 2 * sizeof(Mailbox) : 0;
}

bool pd_cuda_try_tiled_gemm(pd_cuda *cuda, const pd_linear_op *op) {
    const pd_matrix *matrix = op->matrix;
    const Tiling tiling = choose_tiling(cuda, op);
    if (!tiling.columns || !can_finish_tiles(op)) return false;
    const TiledProduct product = {matrix_map(cuda, matrix, tiling.columns / CLUSTER),
                                  input_map(cuda, op, BLOCK_ROWS),
                                  input_map(cuda, op, (op->n_rows - 1) % BLOCK_ROWS + 1),
                                  rows_map(cuda, op->out, op->n_rows, pd_matrix_outputs(matrix), WARP_ROWS),
                                  *matrix,
                                  cuda->row_scales,
                                  (float *)op->out,
                                  (Mailbox *)cuda->segment_sums,
                                  op->n_rows,
                                  PD_DIV_UP(op->n_rows, TILE_ROWS),
                                  PD_DIV_UP(matrix->n_stacked, tiling.columns),
                                  count_slices(matrix),
                                  tiling.n_segments,
                                  tiling.n_sharers,
                                  op->activation,
                                  op->mode};
    const uint32_t n_clusters = PD_MIN(count_tiles(op, tiling.columns) * tiling.n_sharers, cuda->n_sms / CLUSTER);
    with_types(cuda, matrix, [&](auto type, auto operand) {
        using T = decltype(type);
        using Operand = decltype(operand);
        launch(cuda,
               matrix->scale_shift ? kernel_for<T, Operand, sizeof(Operand) == 1>(tiling.columns)
                                   : kernel_for<T, Operand, false>(tiling.columns),
               {dim3(CLUSTER, n_clusters), THREADS, SHARED_BYTES + SWIZZLE_ALIGNMENT, CLUSTER}, product);
    });
    return true;
}
