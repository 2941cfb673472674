/* The chunk kernel's shared memory, and the warpgroup that fills it. */
#pragma once

#include "attention/cuda/lines.cuh"
#include "device/cuda/hopper.cuh"

constexpr uint32_t CONSUMERS = 2, THREADS = (CONSUMERS + 1) * WARPGROUP, GROUP_LINES = PD_TALL_LINES / CONSUMERS;
constexpr uint32_t STAGES = 2;

/* Shared memory: each consumer's queries, then the stages of K, then those of V. All are boxes of BOX_COLUMNS. */
template <int DIM> struct Layout {
    static constexpr uint32_t KEYS = DIM > 128 ? 64 : 128, BOXES = DIM / BOX_COLUMNS;
    static constexpr uint32_t QUERY_BOX = GROUP_LINES * BOX_ROW_BYTES, KEY_BOX = KEYS * BOX_ROW_BYTES,
                              TILE = BOXES * KEY_BOX;
    static constexpr uint32_t TILES_AT = CONSUMERS * BOXES * QUERY_BOX, BYTES = TILES_AT + 2 * STAGES * TILE;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr uint32_t CHUNK = 16; /* bytes */

enum Kind { KEY_TILES, VALUE_TILES };

struct Barriers {
    Barrier filled[2][STAGES], emptied[2][STAGES];
    Barrier queries_filled[CONSUMERS], queries_emptied[CONSUMERS]; /* a phase is a task */
};

/* A piece or one span of it, and its place among the block's. Tiles are numbered on through all of them. */
struct Task {
    pd_piece piece;
    uint32_t index, first_tile, n_tiles;
    uint32_t at;        /* where the whole piece is, in the plan's words */
    uint32_t resume_at; /* the first key of its next span; 0 if it has none */
};

constexpr uint32_t PIECE_WORDS = sizeof(pd_piece) / sizeof(uint32_t);

__device__ inline pd_piece piece_at(const pd_attend_op &op, uint32_t at) { return *(const pd_piece *)(op.words + at); }

template <int DIM> struct Stages : Layout<DIM> {
    using L = Layout<DIM>;
    Barriers &barriers;
    uint32_t base;

    __device__ uint32_t address(Kind kind, uint32_t tile) const {
        return base + L::TILES_AT + (kind * STAGES + tile % STAGES) * L::TILE;
    }
    __device__ uint32_t queries(uint32_t group) const { return base + group * L::BOXES * L::QUERY_BOX; }
    __device__ Barrier &filled(Kind kind, uint32_t tile) const { return barriers.filled[kind][tile % STAGES]; }
    __device__ void wait_until_free(Kind kind, uint32_t tile) const {
        barriers.emptied[kind][tile % STAGES].wait(tile / STAGES - 1);
    }
    __device__ void wait_until_filled(Kind kind, uint32_t tile) const { filled(kind, tile).wait(tile / STAGES); }
    __device__ void release(Kind kind, uint32_t tile) const {
        if (threadIdx.x % WARP == 0) barriers.emptied[kind][tile % STAGES].arrive();
    }
};

__device__ inline void store_swizzled(uint32_t boxes, uint32_t box_stride, uint32_t row, uint32_t dim, uint4 bits) {
    *(uint4 *)swizzled_element(boxes, box_stride, row, dim) = bits;
}

/* The pool's row for a key. Past the piece's end it is one of the dummy page. */
__device__ inline uint32_t pool_row(const pd_attend_op &op, const pd_piece &piece, uint32_t key) {
    const uint32_t tokens = op.kv.page_tokens;
    const uint32_t page = key < piece.end_key ? op.words[piece.pages + (key >> (__ffs(tokens) - 1))] : 0;
    return (page * op.kv.n_heads + blockIdx.x) * tokens + (key & (tokens - 1));
}

/* For one warp. A lane copies the keys of one page. */
template <int DIM>
__device__ void copy_tile(const pd_attend_op &op, const pd_piece &piece, uint32_t first_key, const CUtensorMap &map,
                          Stages<DIM> stages, Kind kind, uint32_t tile) {
    const uint32_t first = threadIdx.x * min(op.kv.page_tokens, PD_TILE_KEYS);
    const uint32_t row = first < stages.KEYS ? pool_row(op, piece, first_key + first) : 0;
    stages.wait_until_free(kind, tile);
    if (threadIdx.x == 0) stages.filled(kind, tile).expect(stages.TILE);
    __syncwarp();
    for (uint32_t box = 0; box < stages.BOXES && first < stages.KEYS; box++)
        copy_box(stages.address(kind, tile) + box * stages.KEY_BOX + first * BOX_ROW_BYTES, map, box * BOX_COLUMNS, row,
                 stages.filled(kind, tile));
}

/* For the whole warpgroup. A warp widens PD_WARP_KEYS keys at a time, which are on one page. */
template <int DIM>
__device__ void widen_tile(const pd_attend_op &op, const pd_piece &piece, uint32_t first_key, Stages<DIM> stages,
                           Kind kind, uint32_t tile) {
    constexpr uint32_t LANES = DIM / CHUNK, ROWS_AT_ONCE = WARP / LANES, WARP_ROWS = Layout<DIM>::KEYS / 4,
                       LOADS = WARP_ROWS / ROWS_AT_ONCE;
    const uint32_t first = threadIdx.x / WARP * WARP_ROWS + threadIdx.x % WARP / LANES,
                   dim = threadIdx.x % LANES * CHUNK;
    const char *pool =
        (const char *)(kind == KEY_TILES ? op.layer.keys : op.layer.values) + min(dim, op.kv.head_dim - CHUNK);
    uint4 bytes[LOADS];
#pragma unroll
    for (uint32_t i = 0; i < LOADS; i++) {
        const uint32_t ahead = i * ROWS_AT_ONCE,
                       row = pool_row(op, piece, first_key + first + ahead / PD_WARP_KEYS * PD_WARP_KEYS);
        bytes[i] = __ldcg((const uint4 *)(pool + (size_t)(row + ahead % PD_WARP_KEYS) * op.kv.head_dim));
    }
    stages.wait_until_free(kind, tile);
#pragma unroll
    for (uint32_t i = 0; i < LOADS; i++) {
        auto put = [&](uint32_t at, uint32_t low, uint32_t high) {
            store_swizzled(stages.address(kind, tile), stages.KEY_BOX, first + i * ROWS_AT_ONCE, at,
                           {widen_fp8(low), widen_fp8(low >> 16), widen_fp8(high), widen_fp8(high >> 16)});
        };
        put(dim, bytes[i].x, bytes[i].y), put(dim + VECTOR, bytes[i].z, bytes[i].w);
    }
    fence_shared_stores();
    stages.filled(kind, tile).arrive();
}

/* The producer's threads that bring queries: all that have no tiles to copy, so that copies never wait for them. */
template <bool FP8> constexpr uint32_t BRINGERS = FP8 ? WARPGROUP : WARPGROUP - WARP;

/* The loads wait in registers while the consumer ends its last task. Spare lines keep what they held. */
template <typename T, int DIM, bool FP8>
__device__ void bring_queries(const pd_attend_op &op, const Task &task, Stages<DIM> stages, uint32_t group) {
    constexpr uint32_t LANES = DIM / VECTOR, ROWS_AT_ONCE = BRINGERS<FP8> / LANES,
                       LOADS = DIM > 128 ? 8 : PD_DIV_UP(GROUP_LINES, ROWS_AT_ONCE);
    const uint32_t dim = threadIdx.x % LANES * VECTOR, first_line = group * GROUP_LINES,
                   end_line = min(first_line + GROUP_LINES, task.piece.lines.n_lines);
    auto convert = [&](uint32_t pair) {
        if (dim >= op.kv.head_dim) return 0U;
        return FP8 ? pack<__half>(unpack<T>(pair).x, unpack<T>(pair).y) : pair;
    };
    for (uint32_t first = first_line + (WARPGROUP - 1 - threadIdx.x) / LANES; first < end_line;
         first += LOADS * ROWS_AT_ONCE) {
        /* A load behind a branch would be waited for before the next one starts. */
        const T *q = (const T *)op.q + min(dim, op.kv.head_dim - VECTOR);
        uint4 bits[LOADS];
#pragma unroll
        for (uint32_t i = 0, line = first; i < LOADS; i++, line += ROWS_AT_ONCE)
            bits[i] = *(const uint4 *)(q + head_offset(op, task.piece.lines, min(line, end_line - 1), blockIdx.x));
        stages.barriers.queries_emptied[group].wait(task.index - 1);
#pragma unroll
        for (uint32_t i = 0, line = first; i < LOADS; i++, line += ROWS_AT_ONCE)
            if (line < end_line)
                store_swizzled(stages.queries(group), stages.QUERY_BOX, line - first_line, dim,
                               {convert(bits[i].x), convert(bits[i].y), convert(bits[i].z), convert(bits[i].w)});
    }
    stages.barriers.queries_emptied[group].wait(task.index - 1); /* a thread without lines may not run ahead either */
    fence_shared_stores();
    stages.barriers.queries_filled[group].arrive();
}

/* For the warps that copy no tiles, which get here a whole task early. */
template <typename T> __device__ void prefetch_queries(const pd_attend_op &op, const pd_piece &piece) {
    for (uint32_t line = threadIdx.x - WARP; line < piece.lines.n_lines; line += WARPGROUP - WARP)
        for (uint32_t dim = 0; dim < op.kv.head_dim; dim += BOX_COLUMNS)
            prefetch((const T *)op.q + head_offset(op, piece.lines, line, blockIdx.x) + dim);
}

/* In the order of use: the keys stay one tile ahead of the values. */
template <typename T, int DIM, bool FP8>
__device__ void produce(const pd_attend_op &op, const Task &task, const CUtensorMap &keys, const CUtensorMap &values,
                        Stages<DIM> stages) {
    auto fetch = [&](Kind kind, uint32_t i) {
        const uint32_t first_key = task.piece.first_key + i * stages.KEYS, tile = task.first_tile + i;
        if constexpr (FP8)
            widen_tile(op, task.piece, first_key, stages, kind, tile);
        else
            copy_tile(op, task.piece, first_key, kind == KEY_TILES ? keys : values, stages, kind, tile);
    };
    auto bring_all_queries = [&] {
#pragma unroll 1
        for (uint32_t group = 0; group < CONSUMERS; group++) bring_queries<T, DIM, FP8>(op, task, stages, group);
    };
    if (!FP8 && threadIdx.x >= WARP) {
        prefetch_queries<T>(op, task.piece);
        return bring_all_queries();
    }
#pragma unroll 1
    for (uint32_t i = 0; i <= task.n_tiles; i++) {
        if (i < task.n_tiles) fetch(KEY_TILES, i);
        if (i > 0) fetch(VALUE_TILES, i - 1);
        if (FP8 && i == 0) bring_all_queries();
    }
}

#endif
