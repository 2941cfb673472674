/* Flash attention over pages, for few queries. A block works through its pieces for one KV head, so each key is read
 * once for all the heads and queries that share it.
 *
 * FP8 is widened to f16 in registers. A lane then holds four neighbouring dimensions where the product expects two
 * pairs, which only renumbers the dimensions: see query_dim and output_dim. */
#include "attention/cuda/partials.cuh"
#include "device/cuda/mma.cuh"

namespace {

constexpr uint32_t WARPS = 4, THREADS = WARPS * WARP, CHUNK = 16 /* bytes */, RESULT_PADDING = 4;

__host__ __device__ constexpr uint32_t stages_for(uint32_t row_bytes) {
    return row_bytes > 256 ? 2 : row_bytes == 256 ? 3 : 4;
}

/* The tiles in flight. A stage is PD_TILE_KEYS rows of K, then as many of V, and each warp fetches its quarter. */
template <typename KV, int DIM> struct Ring {
    static constexpr uint32_t ROW_BYTES = DIM * sizeof(KV), CHUNKS = ROW_BYTES / CHUNK, STAGES = stages_for(ROW_BYTES);
    static constexpr uint32_t VALUES = PD_TILE_KEYS * ROW_BYTES;
    uint32_t base;
    uint64_t policy; /* for L2 */

    /* Swizzled, so that one chunk of 8 neighbouring rows lies in 8 different groups of banks. */
    __device__ uint32_t key_chunk(uint32_t stage, uint32_t row, uint32_t chunk) const {
        return base + stage * 2 * VALUES + row * ROW_BYTES + (chunk ^ (CHUNKS < 8 ? row / 2 % 4 : row % 8)) * CHUNK;
    }

    /* Fetches those keys of the piece's tile that are in [from, to). Past its end or the head size, it writes zeros. */
    __device__ void fetch(const pd_attend_op &op, const pd_piece &piece, uint32_t tile, uint32_t from,
                          uint32_t to) const {
        const uint32_t first_row = threadIdx.x / WARP * PD_WARP_KEYS, tile_key = piece.first_key + tile * PD_TILE_KEYS;
        if (tile_key >= piece.end_key) return;
        const uint32_t first_key = tile_key + first_row, tokens = op.kv.page_tokens,
                       row_bytes = op.kv.head_dim * sizeof(KV);
        const size_t page = first_key < piece.end_key ? op.words[piece.pages + (first_key >> (__ffs(tokens) - 1))] : 0;
        const size_t start = ((page * op.kv.n_heads + blockIdx.x) * tokens + (first_key & (tokens - 1))) * row_bytes;
#pragma unroll
        for (uint32_t i = 0; i < PD_WARP_KEYS * CHUNKS; i += WARP) {
            const uint32_t row = (i + threadIdx.x % WARP) / CHUNKS, chunk = threadIdx.x % CHUNKS, key = first_key + row;
            if (key < from || key >= to) continue;
            const bool wanted = key < piece.end_key && chunk * CHUNK < row_bytes;
            const size_t at = start + (wanted ? row * row_bytes + chunk * CHUNK : 0);
            const uint32_t target = key_chunk(tile % STAGES, first_row + row, chunk);
            copy_async(target, (const char *)op.layer.keys + at, wanted, policy);
            copy_async(target + VALUES, (const char *)op.layer.values + at, wanted, policy);
        }
    }
};

/* One warp's lines against its keys of every tile of a piece. Index h picks a lane's line: g, or g + 8. */
template <typename T, typename KV, int DIM, bool WIDE> struct WarpWork {
    static constexpr bool FP8 = sizeof(KV) == 1;
    static constexpr int KEYS = PD_WARP_KEYS * (WIDE ? WARPS : 1);
    using Operand = std::conditional_t<FP8, __half, T>;
    using Scores = float[KEYS / 2];
    using Tiles = Ring<KV, DIM>;

    const uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, g = lane / 4, t = lane % 4;
    const uint32_t first_line = WIDE ? warp * WARP_LINES : 0, first_row = WIDE ? 0 : warp * PD_WARP_KEYS;
    uint32_t queries[DIM / 16][4];
    float outputs[DIM / 2] = {};
    RunningSoftmax softmax;

    __device__ WarpWork(const pd_attend_op &op, const pd_piece &piece)
        : softmax(op, piece, first_line, FP8 ? op.layer.key_scale : 1) {
        load_queries(op, piece);
    }

    __device__ uint32_t query_dim(int step, int half) const {
        return step * 16 + (FP8 ? 4 * t + 2 * half : 8 * half + 2 * t);
    }
    __device__ uint32_t output_dim(int block, int i) const {
        return FP8 ? block / 2 * 16 + 2 * (2 * t + i) + block % 2 : block * 8 + 2 * t + i;
    }

    __device__ void load_queries(const pd_attend_op &op, const pd_piece &piece) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const uint32_t line = first_line + g + 8 * h, real_line = min(line, piece.lines.n_lines - 1);
            const T *q = (const T *)op.q + head_offset(op, piece.lines, real_line, blockIdx.x);
#pragma unroll
            for (int i = 0; i < DIM / 8; i++) {
                Floats<2> pair = {};
                if (uint32_t dim = query_dim(i / 2, i % 2); line == real_line && dim < op.kv.head_dim)
                    pair = load<2>(q + dim);
                queries[i / 2][i % 2 * 2 + h] = pack<Operand>(pair[0], pair[1]);
            }
        }
    }

    __device__ void score(Scores &scores, Tiles ring, uint32_t stage) const {
#pragma unroll
        for (int chunk = 0; chunk < Tiles::CHUNKS; chunk += 4)
#pragma unroll
            for (int block = 0; block < KEYS / 8; block++) {
                uint32_t k[4];
                load_matrices<false>(k, ring.key_chunk(stage, first_row + block * 8 + lane % 8, chunk + lane / 8));
#pragma unroll
                for (int i = 0; i < 4; i++)
                    if constexpr (FP8)
                        mma<Operand>(scores + 4 * block, queries[chunk + i], widen_fp8(k[i]), widen_fp8(k[i] >> 16));
                    else if (i % 2)
                        mma<Operand>(scores + 4 * block, queries[(chunk + i) / 2], k[i - 1], k[i]);
            }
    }

    __device__ void gather_values(const Scores &weights, Tiles ring, uint32_t stage) {
        uint32_t pairs[KEYS / 4], v[4];
        pack_weights<Operand>(pairs, weights);
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++) {
#pragma unroll
            for (int chunk = 0; chunk < Tiles::CHUNKS; chunk += 2) {
                load_matrices<true>(v, ring.key_chunk(stage, first_row + step * 16 + lane % 16, chunk + lane / 16) +
                                           Tiles::VALUES);
                add_chunk(pairs + 4 * step, chunk, v[0], v[1]);
                add_chunk(pairs + 4 * step, chunk + 1, v[2], v[3]);
            }
        }
    }

    __device__ void add_chunk(const uint32_t *p, int chunk, uint32_t early_keys, uint32_t late_keys) {
        if constexpr (FP8) {
            constexpr uint32_t EVEN_THEN_ODD = 0x3120;
            const uint32_t early = __byte_perm(early_keys, 0, EVEN_THEN_ODD),
                           late = __byte_perm(late_keys, 0, EVEN_THEN_ODD);
            mma<Operand>(outputs + 8 * chunk, p, widen_fp8(early), widen_fp8(late));
            mma<Operand>(outputs + 8 * chunk + 4, p, widen_fp8(early >> 16), widen_fp8(late >> 16));
        } else {
            mma<Operand>(outputs + 4 * chunk, p, early_keys, late_keys);
        }
    }

    __device__ void attend(const pd_piece &piece, Tiles ring, uint32_t tile) {
        Scores scores = {};
        score(scores, ring, tile % Tiles::STAGES);
        softmax.weigh(scores, piece.first_key + tile * PD_TILE_KEYS + first_row);
        softmax.rescale(outputs);
        gather_values(scores, ring, tile % Tiles::STAGES);
    }

    /* A row of `results` is DIM normalised outputs, then the log of their weight. */
    __device__ void share(const pd_attend_op &op, uint32_t n_lines, float *results) const {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const float total = softmax.total(h), gain = total == 0 ? 0 : (FP8 ? op.layer.value_scale : 1) / total;
            if (first_line + g + 8 * h >= n_lines) continue;
            float *row = results + (warp * WARP_LINES + g + 8 * h) * (DIM + RESULT_PADDING);
#pragma unroll
            for (int i = 0; i < DIM / 4; i++) row[output_dim(i / 2, i % 2)] = outputs[i / 2 * 4 + 2 * h + i % 2] * gain;
            if (t == 0) row[DIM] = softmax.peaks[h] + __log2f(total);
        }
    }
};

template <typename T, int DIM, bool WIDE>
__device__ void write_results(const pd_attend_op &op, const pd_piece &piece, const float *results) {
    for (uint32_t i = threadIdx.x; i < piece.lines.n_lines * DIM / 4; i += THREADS) {
        const uint32_t line = i / (DIM / 4), dim = i % (DIM / 4) * 4;
        if (dim >= op.kv.head_dim) continue;
        Blend blend;
#pragma unroll
        for (uint32_t warp = 0; warp < (WIDE ? 1 : WARPS); warp++) {
            const float *row = results + (warp * WARP_LINES + line) * (DIM + RESULT_PADDING);
            blend.add(load<4>(row + dim), row[DIM]);
        }
        if (piece.partial < 0) {
            store((T *)op.out + head_offset(op, piece.lines, line, blockIdx.x) + dim, blend.result());
            continue;
        }
        const size_t index = partial_index(op, piece.partial, blockIdx.x, line);
        store(op.partial_outputs + index * op.kv.head_dim + dim, blend.result());
        if (dim == 0) op.partial_weights[index] = blend.log_weight();
    }
}

/* The grid is KV heads by workers. */
template <typename T, typename KV, int DIM, bool WIDE>
__global__ void __launch_bounds__(THREADS) attend(const __grid_constant__ pd_attend_op op) {
    extern __shared__ __align__(128) char memory[];
    using Tiles = Ring<KV, DIM>;
    const Tiles ring = {(uint32_t)__cvta_generic_to_shared(memory),
                        WIDE ? evict_normal_policy() : evict_first_policy()};
    let_successor_start();
    const pd_worker worker = op.workers[blockIdx.y];
    if (worker.n_pieces == 0 && blockIdx.x + blockIdx.y == 0) wait_for_predecessor();

    for (uint32_t index = 0; index < worker.n_pieces; index++) {
        const pd_piece piece = ((const pd_piece *)(op.words + worker.pieces))[index];
        /* Keys from earlier steps are there before the kernel that stores this step's has ended. */
        const uint32_t n_early = index == 0 ? piece.first_position : 0;
        if (index == 0) {
            for (uint32_t tile = 0; tile < Tiles::STAGES - 1; tile++) ring.fetch(op, piece, tile, 0, n_early);
            wait_for_predecessor();
        }
        for (uint32_t tile = 0; tile < Tiles::STAGES - 1; tile++)
            ring.fetch(op, piece, tile, n_early, UINT32_MAX), commit_copies();
        WarpWork<T, KV, DIM, WIDE> work(op, piece);
        for (uint32_t tile = 0; piece.first_key + tile * PD_TILE_KEYS < piece.end_key; tile++) {
            wait_for_copies<Tiles::STAGES - 2>();
            WIDE ? __syncthreads() : __syncwarp();
            ring.fetch(op, piece, tile + Tiles::STAGES - 1, 0, UINT32_MAX), commit_copies();
            if (work.first_line < piece.lines.n_lines) work.attend(piece, ring, tile);
        }
        __syncthreads();
        work.share(op, piece.lines.n_lines, (float *)memory);
        __syncthreads();
        write_results<T, DIM, WIDE>(op, piece, (const float *)memory);
        __syncthreads();
    }
}

template <typename T, typename KV, bool WIDE> auto kernel_for(uint32_t head_dim) {
    uint32_t dim = pd_padded_dim(head_dim);
    return dim == 64 ? attend<T, KV, 64, WIDE> : dim == 128 ? attend<T, KV, 128, WIDE> : attend<T, KV, 256, WIDE>;
}

template <typename T, typename KV> auto kernel_for(const pd_attend_op *op) {
    return op->shape.job_lines == PD_WIDE_LINES ? kernel_for<T, KV, true>(op->kv.head_dim)
                                                : kernel_for<T, KV, false>(op->kv.head_dim);
}

} // namespace

size_t pd_split_kv_shared_bytes(const pd_kv_format *kv) {
    size_t row_bytes = pd_padded_dim(kv->head_dim) * pd_dtype_size(kv->type);
    return stages_for(row_bytes) * 2 * PD_TILE_KEYS * row_bytes;
}

void pd_split_kv_attend(pd_cuda *cuda, const pd_attend_op *op) {
    with_type(cuda->base.activation_type, [&](auto type) {
        using T = decltype(type);
        launch(cuda, op->kv.type == PD_FP8_E4M3 ? kernel_for<T, __nv_fp8_e4m3>(op) : kernel_for<T, T>(op),
               {dim3(op->kv.n_heads, op->shape.n_workers), THREADS, pd_split_kv_shared_bytes(&op->kv)}, *op);
    });
}
