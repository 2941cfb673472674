/* The product for the few rows of a decode step, on Hopper. It is bound by reading weights, so it keeps memory busy
 * across kernels: a block takes half an SM, and fills its ring with weights while the kernel before it still runs.
 *
 * The weights are wgmma's tall operand and the rows its narrow one. A block is one warp that copies and a few
 * warpgroups that multiply a box of BOX_ROWS matrix rows each. The blocks of a cluster split the inputs between them,
 * and add their sums up through each other's shared memory. */
#include "device/cuda/epilogue.cuh"
#include "device/cuda/hopper.cuh"
#include "device/cuda/kernels.h"

#include <cooperative_groups.h>

namespace {

constexpr uint32_t WARPGROUP = 128, MAX_WARPGROUPS = 4, MAX_STAGES = 16, MAX_CLUSTER = 8;
constexpr uint32_t BOX_ROWS = 64, BOX_COLUMNS = 64, BOX_ROW_BYTES = 128, BOX_BYTES = BOX_ROWS * BOX_ROW_BYTES;
constexpr uint32_t SWIZZLE_ALIGNMENT = 1024, SUM_PADDING = 4, OUTPUTS_PER_THREAD = 4;

struct Shape {
    uint32_t n_rows, n_slices; /* a slice is BOX_COLUMNS inputs */
    uint32_t n_boxes, n_stages;
    uint32_t n_prefetched; /* slices past the ring that go to L2 before the wait */
    bool evict_first;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* One block's share of the product. N is the rows, padded. */
template <typename T, int N> struct Block {
    const Shape &shape;
    const Epilogue<T> &epilogue;
    Barrier *filled, *emptied;
    uint32_t ring; /* a stage holds the weights' boxes, then the rows' */
    uint32_t first_slice, n_slices;

    __device__ uint32_t stage_bytes() const { return shape.n_boxes * BOX_BYTES + N * BOX_ROW_BYTES; }
    __device__ uint32_t box_address(uint32_t stage, uint32_t box) const {
        return ring + stage * stage_bytes() + box * BOX_BYTES;
    }
    __device__ uint32_t n_outputs() const { return shape.n_boxes * BOX_ROWS >> epilogue.gated; }
    __device__ uint32_t column(uint32_t slice) const { return (first_slice + slice) * BOX_COLUMNS; }
    __device__ uint32_t sums_stride() const { return shape.n_boxes * BOX_ROWS + SUM_PADDING; }

    /* In a gated product, the first half of the boxes are gates and the second half their ups. */
    __device__ uint32_t matrix_row(uint32_t box) const {
        uint32_t row = box * BOX_ROWS;
        return blockIdx.y * n_outputs() + (row < n_outputs() ? row : epilogue.n_outputs + row - n_outputs());
    }

    __device__ void copy(const CUtensorMap &weights, const CUtensorMap &rows) const {
        const uint64_t once = shape.evict_first ? evict_first_policy() : evict_normal_policy(),
                       again = evict_normal_policy();
        auto copy_weights = [&](uint32_t slice, uint32_t stage) {
            filled[stage].expect(stage_bytes());
            for (uint32_t box = 0; box < shape.n_boxes; box++)
                copy_box(box_address(stage, box), weights, column(slice), matrix_row(box), filled[stage], once);
        };
        auto copy_rows = [&](uint32_t slice, uint32_t stage) {
            copy_box(box_address(stage, shape.n_boxes), rows, column(slice), 0, filled[stage], again);
        };
        const uint32_t n_early = min(shape.n_stages, n_slices);
        for (uint32_t slice = 0; slice < n_early; slice++) copy_weights(slice, slice);
        prefetch_map(rows);
        for (uint32_t slice = n_early; slice < min(n_early + shape.n_prefetched, n_slices); slice++)
            for (uint32_t box = 0; box < shape.n_boxes; box++) prefetch_box(weights, column(slice), matrix_row(box));
        wait_for_predecessor();
        for (uint32_t slice = 0; slice < n_early; slice++) copy_rows(slice, slice);
        for (uint32_t slice = n_early, stage = 0, lap = 0; slice < n_slices; slice++) {
            emptied[stage].wait(lap);
            copy_weights(slice, stage);
            copy_rows(slice, stage);
            if (++stage == shape.n_stages) stage = 0, lap++;
        }
    }

    __device__ void multiply(uint32_t box, float (&sums)[N / 2]) const {
        constexpr int WIDTH = N < 64 ? N : 64;
        for (uint32_t slice = 0, stage = 0, lap = 0; slice < n_slices; slice++) {
            filled[stage].wait(lap);
            uint32_t weights = box_address(stage, box), rows = box_address(stage, shape.n_boxes);
            wgmma_begin();
#pragma unroll
            for (uint32_t byte = 0; byte < BOX_ROW_BYTES; byte += 16 * sizeof(T))
#pragma unroll
                for (int row = 0; row < N; row += WIDTH)
                    wgmma<T, WIDTH>(sums + row / 2, swizzled_operand(weights + byte),
                                    swizzled_operand(rows + row * BOX_ROW_BYTES + byte));
            wgmma_end(sums);
            if (threadIdx.x % WARP == 0) emptied[stage].arrive();
            if (++stage == shape.n_stages) stage = 0, lap++;
        }
    }

    /* Lays the sums out as [row][matrix row]. */
    __device__ void share(const float (&sums)[N / 2], float *shared) const {
        uint32_t lane = threadIdx.x % WARP, first_output = threadIdx.x / WARP * 16 + lane / 4, first_row = lane % 4 * 2;
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            shared[(first_row + i / 4 * 8 + i % 2) * sums_stride() + first_output + i % 4 / 2 * 8] = sums[i];
    }

    __device__ Floats<OUTPUTS_PER_THREAD> cluster_sum(float *shared) const {
        Floats<OUTPUTS_PER_THREAD> total = {};
#pragma unroll
        for (uint32_t rank = 0; rank < MAX_CLUSTER; rank++) {
            if (rank >= gridDim.x) continue;
            auto part = load<OUTPUTS_PER_THREAD>(cooperative_groups::cluster_group::map_shared_rank(shared, rank));
            for (int i = 0; i < OUTPUTS_PER_THREAD; i++) total[i] += part[i];
        }
        return total;
    }

    __device__ void finish(float *shared) const {
        const uint32_t per_row = n_outputs() / OUTPUTS_PER_THREAD;
        for (uint32_t i = (threadIdx.x / WARP * gridDim.x + blockIdx.x) * WARP + threadIdx.x % WARP;
             i < shape.n_rows * per_row; i += gridDim.x * blockDim.x) {
            uint32_t row = i / per_row, at = i % per_row * OUTPUTS_PER_THREAD, output = blockIdx.y * n_outputs() + at;
            if (output >= epilogue.n_outputs) continue;
            float *sums = shared + row * sums_stride() + at;
            Floats<OUTPUTS_PER_THREAD> sum = cluster_sum(sums), up = {};
            if (epilogue.gated) up = cluster_sum(sums + n_outputs());
            epilogue.finish(row, output, sum, up);
        }
    }
};

#endif

template <typename T, int N>
__global__ void __launch_bounds__(MAX_WARPGROUPS *WARPGROUP + WARP)
    skinny_gemm(const __grid_constant__ CUtensorMap weights, const __grid_constant__ CUtensorMap rows,
                const __grid_constant__ Shape shape, const __grid_constant__ Epilogue<T> epilogue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ char memory[];
    __shared__ Barrier filled[MAX_STAGES], emptied[MAX_STAGES];
    let_successor_start();
    if (threadIdx.x < shape.n_stages) {
        filled[threadIdx.x].init(1);
        emptied[threadIdx.x].init(shape.n_boxes * WARPGROUP / WARP);
        fence_barrier_init();
    }
    __syncthreads();

    const uint32_t start = (uint32_t)__cvta_generic_to_shared(memory), ring = PD_ROUND_UP(start, SWIZZLE_ALIGNMENT);
    const uint32_t first_slice = shape.n_slices * blockIdx.x / gridDim.x;
    const uint32_t n_slices = shape.n_slices * (blockIdx.x + 1) / gridDim.x - first_slice;
    const Block<T, N> block = {shape, epilogue, filled, emptied, ring, first_slice, n_slices};
    const uint32_t box = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    float sums[N / 2] = {};
    if (box < shape.n_boxes)
        block.multiply(box, sums);
    else if (threadIdx.x % WARP == 0)
        block.copy(weights, rows);
    __syncthreads();

    float *shared = (float *)(memory + (ring - start));
    if (box < shape.n_boxes) block.share(sums, shared);
    wait_for_predecessor();
    gridDim.x > 1 ? cooperative_groups::cluster_group::sync() : __syncthreads();
    block.finish(shared);
    /* The others may still be reading this block's sums. */
    if (gridDim.x > 1) meet_cluster();
#endif
}

CUtensorMap map_of(pd_cuda *cuda, const void *data, uint32_t n_rows, uint32_t n_columns, uint32_t box_rows) {
    const cuuint64_t sizes[] = {n_columns, n_rows}, row_bytes[] = {(cuuint64_t)n_columns * 2};
    const cuuint32_t box[] = {BOX_COLUMNS, box_rows}, steps[] = {1, 1};
    CUtensorMap map = {};
    CUresult result = ((decltype(&cuTensorMapEncodeTiled))cuda->encode_tensor_map)(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, (void *)data, sizes, row_bytes, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        (CUtensorMapL2promotion)knob("K_PROMO", CU_TENSOR_MAP_L2_PROMOTION_L2_256B), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS) pd_cuda_fail(cuda, "describing a matrix", "the driver refused its tensor map");
    return map;
}

template <typename T, int N> void launch_for_rows(pd_cuda *cuda, const pd_linear_op *op) {
    const pd_matrix *matrix = op->matrix;
    Shape shape = {op->n_rows, PD_DIV_UP(matrix->n_inputs, BOX_COLUMNS), (uint32_t)knob("K_BOXES", 2)};
    const uint32_t stage_bytes = shape.n_boxes * BOX_BYTES + N * BOX_ROW_BYTES;
    shape.n_stages = PD_MIN(knob("K_RING", 108) * 1024 / stage_bytes, MAX_STAGES);
    shape.n_prefetched = knob("K_PREFETCH", 0);
    shape.evict_first = knob("K_EVICT", 1);
    const uint32_t n_tiles = PD_DIV_UP(pd_matrix_outputs(matrix), shape.n_boxes * BOX_ROWS >> matrix->gated);
    uint32_t cluster = 1;
    while (cluster < MAX_CLUSTER && n_tiles * cluster * 2 <= (uint32_t)knob("K_BLOCKS", 200) &&
           cluster * 4 <= shape.n_slices)
        cluster *= 2;
    const size_t sums_bytes = N * (shape.n_boxes * BOX_ROWS + SUM_PADDING) * sizeof(float);
    LaunchShape blocks = {dim3(cluster, n_tiles), shape.n_boxes * WARPGROUP + WARP,
                          PD_MAX((size_t)shape.n_stages * stage_bytes, sums_bytes) + SWIZZLE_ALIGNMENT, cluster};
    launch(cuda, skinny_gemm<T, N>, blocks,
           map_of(cuda, matrix->weights, matrix->n_stacked, matrix->n_inputs, BOX_ROWS),
           map_of(cuda, op->in, op->n_rows, matrix->n_inputs, N), shape, Epilogue<T>(*op));
}

} // namespace

bool pd_cuda_skinny_gemm_fits(const pd_cuda *cuda, const pd_linear_op *op) {
    return cuda->hopper && op->n_rows <= (uint32_t)knob("K_SKINNY", 128) &&
           pd_matrix_outputs(op->matrix) % OUTPUTS_PER_THREAD == 0;
}

void pd_cuda_skinny_gemm(pd_cuda *cuda, const pd_linear_op *op) {
    with_type(cuda->base.activation_type, [&](auto type) {
        using T = decltype(type);
        if (op->n_rows <= 16)
            launch_for_rows<T, 16>(cuda, op);
        else if (op->n_rows <= 32)
            launch_for_rows<T, 32>(cuda, op);
        else if (op->n_rows <= 64)
            launch_for_rows<T, 64>(cuda, op);
        else
            launch_for_rows<T, 128>(cuda, op);
    });
}
