/* What a multiplying warp of tiled_gemm.cu does with its sums. A tile's columns are matrix rows in their order of
 * arrival, so in a gated product sum i + 4 is the up of gate i. */
#pragma once

#include "device/cuda/tiling.cuh"

constexpr uint32_t ROWS_BYTES = BLOCK_ROWS * BOX_ROW_BYTES, OUT_BOXES = 2;

/* Where the sharers of a tile leave their sums. There is one for each block of such a tile. */
struct Mailbox {
    float4 sums[MAX_SEGMENTS][NARROW / OCTET][BLOCK_WARPS * WARP];
    uint32_t arrivals[BLOCK_WARPS]; /* zero between products */
};

struct TiledProduct {
    CUtensorMap weights, in;
    CUtensorMap last_in; /* with a box for just the last rows: TMA is slow to fill one up with zeros */
    CUtensorMap out;
    pd_matrix matrix;
    const float *row_scales;
    float *logits;
    Mailbox *mailboxes;
    uint32_t n_rows, n_row_tiles, n_column_tiles, n_slices, n_segments, n_sharers;
    pd_activation activation;
    pd_output_mode mode;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ inline uint32_t multiplier_index() { return threadIdx.x - WARPGROUP; }

__device__ inline void post_sums(Mailbox &mailbox, uint32_t segment, const float (&sums)[NARROW / 2]) {
#pragma unroll
    for (uint32_t i = 0; i < NARROW / 2; i += 4)
        __stcg(&mailbox.sums[segment][i / 4][multiplier_index()], {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
}

/* Nobody waits: the last sharer's warp to get here adds up every segment, in order, and alone returns true. */
__device__ inline bool collect_sums(const TiledProduct &product, Mailbox &mailbox, float (&sums)[NARROW / 2]) {
    uint32_t n_before = 0;
    __threadfence();
    __syncwarp();
    if (threadIdx.x % WARP == 0)
        n_before = atomicInc(&mailbox.arrivals[multiplier_index() / WARP], product.n_sharers - 1);
    if (__shfl_sync(ALL_LANES, n_before, 0) + 1 < product.n_sharers) return false;
    __threadfence();
#pragma unroll
    for (float &sum : sums) sum = 0;
#pragma unroll 2
    for (uint32_t segment = 0; segment < product.n_segments; segment++)
#pragma unroll
        for (uint32_t i = 0; i < NARROW / 2; i += 4) {
            const float4 more = __ldcg(&mailbox.sums[segment][i / 4][multiplier_index()]);
            sums[i] += more.x, sums[i + 1] += more.y, sums[i + 2] += more.z, sums[i + 3] += more.w;
        }
    return true;
}

/* The scales of FP8 rows and, unless they are of BLOCKS, of the weights. They are loaded before the sums are there. A
 * lane holds every WARP-th column's, and those of its own two rows. */
template <uint32_t COLUMNS, bool BLOCKS> struct OuterScales {
    float columns[COLUMNS / WARP], rows[2];

    __device__ void load(const TiledProduct &product, uint32_t row, uint32_t column) {
        const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
        for (uint32_t i = 0; !BLOCKS && i < COLUMNS / WARP; i++)
            columns[i] = __ldg(scales_of(product.matrix, column + i * WARP + lane));
#pragma unroll
        for (uint32_t h = 0; h < 2; h++) rows[h] = product.row_scales[min(row + lane / 4 + 8 * h, product.n_rows - 1)];
    }

    __device__ void apply(float (&sums)[COLUMNS / 2]) const {
#pragma unroll
        for (uint32_t i = 0; i < COLUMNS / 4; i++) {
            const uint32_t octet = i / 2 * OCTET, lane = octet + threadIdx.x % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
            const float scale = BLOCKS ? 1 : __shfl_sync(ALL_LANES, columns[octet / WARP], lane);
            sums[at] *= scale * rows[0], sums[at + 2] *= scale * rows[1];
        }
    }
};

/* A warp's rows of a tile, and the boxes in shared memory through which they leave. */
template <typename T, uint32_t COLUMNS> struct TileResults {
    const TiledProduct &product;
    float (&sums)[COLUMNS / 2];
    uint32_t row, column, boxes;

    __device__ void add_bias() {
#pragma unroll
        for (uint32_t at = 0; at < COLUMNS; at += OCTET) {
            const uint32_t output = min(column + at, product.matrix.n_stacked - OCTET) + threadIdx.x % 4 * 2;
            const Floats<2> bias = load<2>((const T *)product.matrix.bias + output);
#pragma unroll
            for (uint32_t i = 0; i < 4; i++) sums[at / 2 + i] += bias[i % 2];
        }
    }

    __device__ void store_logits() const {
#pragma unroll
        for (uint32_t h = 0; h < 2; h++) {
            const uint32_t own_row = row + threadIdx.x % WARP / 4 + 8 * h;
            float *out = product.logits + (size_t)own_row * product.matrix.n_stacked + column + threadIdx.x % 4 * 2;
#pragma unroll
            for (uint32_t at = 0, i = 2 * h; at < COLUMNS; at += OCTET, i += 4)
                if (own_row < product.n_rows && column + at < product.matrix.n_stacked)
                    store(out + at, Floats<2>{sums[i], sums[i + 1]});
        }
    }

    template <pd_activation GATE> __device__ void send() const {
        constexpr bool GATED = GATE != PD_ACT_NONE;
        constexpr uint32_t OUTPUTS = COLUMNS >> GATED, AT_ONCE = PD_MIN(OUTPUTS, OUT_BOXES * BOX_COLUMNS);
        const uint32_t lane = threadIdx.x % WARP;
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
                if (!GATED && product.mode == PD_OUT_ADD)
                    add_box(product.out, output, row, boxes + box * ROWS_BYTES);
                else
                    send_box(product.out, output, row, boxes + box * ROWS_BYTES);
            }
        }
    }

    __device__ void finish() {
        if (product.activation == PD_ACT_SILU) return send<PD_ACT_SILU>();
        if (product.activation == PD_ACT_GELU_TANH) return send<PD_ACT_GELU_TANH>();
        if (product.mode == PD_OUT_LOGITS) return store_logits();
        if (product.matrix.bias) add_bias();
        send<PD_ACT_NONE>();
    }
};

#endif

inline bool can_finish_tiles(const pd_linear_op *op) {
    if (pd_matrix_outputs(op->matrix) % OCTET) return false;
    if (!op->matrix->gated) return op->activation == PD_ACT_NONE;
    return !op->matrix->bias && (op->activation == PD_ACT_SILU || op->activation == PD_ACT_GELU_TANH);
}
