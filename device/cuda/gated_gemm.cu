/* The gated product for many rows, on Hopper. cuBLASLt would write gates and ups to memory for another kernel to read
 * back; here they meet in registers.
 *
 * A cluster is two blocks that work through tiles of the same weights, each on its own rows, and each fetches half of
 * the weights for both. A block is a warpgroup that copies and two that multiply. */
#include "device/cuda/kernels.h"
#include "device/cuda/matrix_map.cuh"

namespace {

constexpr uint32_t CLUSTER = 2, MULTIPLIERS = 2, THREADS = (MULTIPLIERS + 1) * WARPGROUP, STAGES = 4;
constexpr uint32_t WARP_ROWS = 16, BLOCK_ROWS = MULTIPLIERS * 4 * WARP_ROWS, TILE_ROWS = CLUSTER * BLOCK_ROWS;
constexpr uint32_t TILE_OUTPUTS = CLUSTER * MATRIX_BOX_ROWS / 2;
constexpr uint32_t ROWS_BYTES = BLOCK_ROWS * BOX_ROW_BYTES, STAGE_BYTES = ROWS_BYTES + CLUSTER * MATRIX_BOX_BYTES;
constexpr uint32_t OUT_BOXES = TILE_OUTPUTS / BOX_COLUMNS, SHARED_BYTES = STAGES * STAGE_BYTES + OUT_BOXES * ROWS_BYTES;

struct Product {
    CUtensorMap weights, in, out;
    uint32_t n_row_tiles, n_output_tiles, n_slices;
    pd_activation activation;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* Slices, of BOX_COLUMNS inputs, are numbered on through all of a block's tiles. */
template <typename T> struct Block {
    using Sums = float[TILE_OUTPUTS];

    struct Barriers {
        Barrier filled[STAGES], emptied[STAGES];
    } & barriers;
    const Product &product;
    uint32_t ring; /* a stage holds the rows, then the weights; the results follow the last */

    /* Calls body(first row, first output). The weights pass once over each band of rows, which stays in L2. */
    template <typename Body> __device__ void each_tile(Body body) const {
        constexpr uint32_t BAND = 8;
        const uint32_t band_tiles = BAND * product.n_output_tiles;
        for (uint32_t tile = blockIdx.y; tile < product.n_row_tiles * product.n_output_tiles; tile += gridDim.y) {
            const uint32_t first = tile / band_tiles * BAND, height = min(BAND, product.n_row_tiles - first),
                           at = tile % band_tiles;
            body((first + at % height) * TILE_ROWS + blockIdx.x * BLOCK_ROWS, at / height * TILE_OUTPUTS);
        }
    }

    __device__ void copy() const {
        const uint64_t policy = product.n_row_tiles == 1 ? evict_first_policy() : evict_normal_policy();
        uint32_t slice = 0;
        wait_for_predecessor();
        each_tile([&](uint32_t row, uint32_t output) {
            for (uint32_t input = 0; input < product.n_slices * BOX_COLUMNS; input += BOX_COLUMNS, slice++) {
                const uint32_t stage = ring + slice % STAGES * STAGE_BYTES;
                Barrier &filled = barriers.filled[slice % STAGES];
                barriers.emptied[slice % STAGES].wait(slice / STAGES - 1);
                filled.expect(STAGE_BYTES);
                copy_matrix_box<CLUSTER>(stage + ROWS_BYTES + blockIdx.x * MATRIX_BOX_BYTES, product.weights, input,
                                         2 * output + blockIdx.x * MATRIX_BOX_ROWS, filled, policy);
                copy_box(stage, product.in, input, row, filled);
            }
        });
    }

    __device__ void release(uint32_t slice) const {
        if (threadIdx.x % WARP < CLUSTER) barriers.emptied[slice % STAGES].arrive_at(threadIdx.x % WARP);
    }

    __device__ void multiply(uint32_t group, uint32_t first_slice, Sums &sums) const {
        const uint32_t end_slice = first_slice + product.n_slices;
        for (uint32_t slice = first_slice; slice < end_slice; slice++) {
            const uint32_t stage = ring + slice % STAGES * STAGE_BYTES;
            const uint64_t rows = swizzled_operand(stage + group * ROWS_BYTES / MULTIPLIERS),
                           weights = swizzled_operand(stage + ROWS_BYTES);
            barriers.filled[slice % STAGES].wait(slice / STAGES);
            wgmma_begin();
#pragma unroll
            for (uint32_t byte = 0; byte < BOX_ROW_BYTES; byte += WGMMA_DEPTH * sizeof(T))
                wgmma<T>(sums, advanced(rows, byte), advanced(weights, byte));
            wgmma_commit();
            wgmma_wait<1>(sums);
            if (slice != first_slice) release(slice - 1);
        }
        wgmma_wait<0>(sums);
        release(end_slice - 1);
    }

    /* Each warp sends its own rows out, through boxes in shared memory. Sum i + 4 is the up of gate i. */
    template <pd_activation ACTIVATION> __device__ void finish(const Sums &sums, uint32_t row, uint32_t output) const {
        const uint32_t lane = threadIdx.x % WARP, first_row = (threadIdx.x - WARPGROUP) / WARP * WARP_ROWS;
        const uint32_t boxes = ring + STAGES * STAGE_BYTES + first_row * BOX_ROW_BYTES;
        if (lane == 0) wait_for_boxes_sent();
        __syncwarp();
#pragma unroll
        for (uint32_t at = 0; at < TILE_OUTPUTS; at += OCTET)
#pragma unroll
            for (uint32_t h = 0, i = at; h < 2; h++, i += 2)
                *(uint32_t *)swizzled_element(boxes, ROWS_BYTES, lane / 4 + 8 * h, at + lane % 4 * 2) = pack<T>(
                    activate(ACTIVATION, sums[i]) * sums[i + 4], activate(ACTIVATION, sums[i + 1]) * sums[i + 5]);
        fence_shared_stores();
        __syncwarp();
        for (uint32_t box = 0; lane == 0 && box < OUT_BOXES; box++)
            send_box(product.out, output + box * BOX_COLUMNS, row + first_row, boxes + box * ROWS_BYTES);
    }

    __device__ void compute(uint32_t group) const {
        uint32_t slice = 0;
        each_tile([&](uint32_t row, uint32_t output) {
            Sums sums = {};
            multiply(group, slice, sums);
            slice += product.n_slices;
            if (product.activation == PD_ACT_SILU)
                finish<PD_ACT_SILU>(sums, row, output);
            else
                finish<PD_ACT_GELU_TANH>(sums, row, output);
        });
        if (threadIdx.x % WARP == 0) wait_for_boxes_sent();
    }
};

#endif

template <typename T>
__global__ void __launch_bounds__(THREADS, 1) gated_gemm(const __grid_constant__ Product product) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ typename Block<T>::Barriers barriers;
    let_successor_start();
    if (threadIdx.x < STAGES) {
        barriers.filled[threadIdx.x].init(1);
        barriers.emptied[threadIdx.x].init(CLUSTER * MULTIPLIERS * WARPGROUP / WARP);
        fence_barrier_init();
    }
    __syncthreads();
    meet_cluster();

    const Block<T> block = {barriers, product, aligned_shared_memory()};
    const uint32_t warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (warpgroup > 0)
        block.compute(warpgroup - 1);
    else if (threadIdx.x == 0)
        block.copy();
    __syncwarp();
    meet_cluster(); /* until then, the other block may still arrive at our barriers */
#endif
}

/* cuBLASLt has tiles of many heights, and is ahead where ours would be part empty or too few to share out evenly. One
 * tile of rows is bound by reading weights either way. */
bool fills_tiles(uint32_t n_rows) {
    if (n_rows <= TILE_ROWS) return n_rows > BLOCK_ROWS;
    return n_rows > 3 * TILE_ROWS && PD_ROUND_UP(n_rows, TILE_ROWS) - n_rows <= n_rows / 20;
}

} // namespace

bool pd_cuda_gated_gemm_fits(const pd_cuda *cuda, const pd_linear_op *op) {
    return cuda->hopper && op->matrix->gated && !op->matrix->bias && has_matrix_map(op->matrix) &&
           (op->activation == PD_ACT_SILU || op->activation == PD_ACT_GELU_TANH) && fills_tiles(op->n_rows);
}

void pd_cuda_gated_gemm(pd_cuda *cuda, const pd_linear_op *op) {
    const uint32_t n_inputs = op->matrix->n_inputs, n_outputs = pd_matrix_outputs(op->matrix);
    const Product product = {matrix_map(cuda, op->matrix),
                             rows_map(cuda, op->in, op->n_rows, n_inputs, BLOCK_ROWS),
                             rows_map(cuda, op->out, op->n_rows, n_outputs, WARP_ROWS),
                             PD_DIV_UP(op->n_rows, TILE_ROWS),
                             PD_DIV_UP(n_outputs, TILE_OUTPUTS),
                             PD_DIV_UP(n_inputs, BOX_COLUMNS),
                             op->activation};
    const uint32_t n_clusters = PD_MIN(product.n_row_tiles * product.n_output_tiles, cuda->n_sms / CLUSTER);
    with_type(cuda->base.activation_type, [&](auto type) {
        launch(cuda, gated_gemm<decltype(type)>,
               {dim3(CLUSTER, n_clusters), THREADS, SHARED_BYTES + SWIZZLE_ALIGNMENT, CLUSTER}, product);
    });
}
