/* Flash attention over pages for chunks of a prompt, on Hopper, where arithmetic is the limit.
 *
 * A block is three warpgroups. One brings queries and tiles of K and V into shared memory, the tiles by TMA, or
 * widening FP8 to f16 on the way. The other two have 64 lines each and take turns at the tensor cores, so that one's
 * softmax hides behind the other's products. Each also starts on a tile's scores before it has gathered the last tile's
 * values. */
#include "attention/cuda/chunk_results.cuh"
#include "device/cuda/hopper.cuh"

namespace {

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
constexpr uint32_t FIRST_TURN = 1; /* of the named barriers, a consumer each */

struct Barriers {
    Barrier filled[2][STAGES], emptied[2][STAGES];
    Barrier queries_filled[CONSUMERS], queries_emptied[CONSUMERS]; /* a phase is a task */
};

/* A piece or one span of it, and its place among the block's. Tiles are numbered on through all of them. */
struct Task {
    pd_piece piece;
    uint32_t index, first_tile, n_tiles;
    bool continues; /* from an earlier span */
};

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

__device__ void store_swizzled(uint32_t boxes, uint32_t box_stride, uint32_t row, uint32_t dim, uint4 bits) {
    *(uint4 *)swizzled_element(boxes, box_stride, row, dim) = bits;
}

/* The pool's row for a key. Past the piece's end it is one of the dummy page. */
__device__ uint32_t pool_row(const pd_attend_op &op, const pd_piece &piece, uint32_t key) {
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

/* For the whole warpgroup. The loads wait in registers while the consumer ends its last piece. */
template <typename T, typename Operand, int DIM>
__device__ void bring_queries(const pd_attend_op &op, const Task &task, Stages<DIM> stages, uint32_t group) {
    constexpr uint32_t LANES = DIM / VECTOR, ROWS_AT_ONCE = WARPGROUP / LANES, LOADS = DIM > 64 ? 8 : 4;
    const uint32_t dim = threadIdx.x % LANES * VECTOR;
    auto convert = [&](uint32_t pair) {
        if (dim >= op.kv.head_dim) return 0U;
        return std::is_same_v<T, Operand> ? pair : pack<Operand>(unpack<T>(pair).x, unpack<T>(pair).y);
    };
    const bool has_lines = group * GROUP_LINES < task.piece.lines.n_lines;
    if (!has_lines) stages.barriers.queries_emptied[group].wait(task.index - 1);
    for (uint32_t first = threadIdx.x / LANES; has_lines && first < GROUP_LINES; first += LOADS * ROWS_AT_ONCE) {
        /* Spare lines repeat the last. A load behind a branch would be waited for before the next one starts. */
        const T *q = (const T *)op.q + min(dim, op.kv.head_dim - VECTOR);
        uint4 bits[LOADS];
#pragma unroll
        for (uint32_t i = 0, line = group * GROUP_LINES + first; i < LOADS; i++, line += ROWS_AT_ONCE)
            bits[i] = *(const uint4 *)(q + head_offset(op, task.piece.lines, min(line, task.piece.lines.n_lines - 1),
                                                       blockIdx.x));
        stages.barriers.queries_emptied[group].wait(task.index - 1);
#pragma unroll
        for (uint32_t i = 0; i < LOADS; i++)
            store_swizzled(stages.queries(group), stages.QUERY_BOX, first + i * ROWS_AT_ONCE, dim,
                           {convert(bits[i].x), convert(bits[i].y), convert(bits[i].z), convert(bits[i].w)});
    }
    fence_shared_stores();
    stages.barriers.queries_filled[group].arrive();
}

/* For the warps that copy no tiles, which get here a whole piece early. */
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
        else if (threadIdx.x < WARP)
            copy_tile(op, task.piece, first_key, kind == KEY_TILES ? keys : values, stages, kind, tile);
    };
    if (!FP8 && threadIdx.x >= WARP) prefetch_queries<T>(op, task.piece);
#pragma unroll 1
    for (uint32_t i = 0; i <= task.n_tiles; i++) {
        if (i < task.n_tiles) fetch(KEY_TILES, i);
        if (i > 0) fetch(VALUE_TILES, i - 1);
#pragma unroll 1
        for (uint32_t group = 0; i == 0 && group < CONSUMERS; group++)
            bring_queries<T, std::conditional_t<FP8, __half, T>>(op, task, stages, group);
    }
}

/* One warpgroup's lines of a piece. */
template <typename T, int DIM, bool FP8> struct Consumer {
    using Operand = std::conditional_t<FP8, __half, T>;
    using L = Layout<DIM>;
    static constexpr int REACH = DIM < 128 ? DIM : 128; /* the dimensions of one product with V */

    const pd_attend_op &op;
    const pd_piece &piece;
    const Stages<DIM> stages;
    const uint32_t group;
    const uint32_t first_line = group * GROUP_LINES + threadIdx.x % WARPGROUP / WARP * WARP_LINES;
    const bool takes_turns = piece.lines.n_lines > GROUP_LINES;
    RunningSoftmax softmax = {op, piece, first_line, FP8 ? op.layer.key_scale : 1};
    float outputs[DIM / REACH][REACH / 2] = {}, scores[L::KEYS / 2] = {};
    uint32_t weights[L::KEYS / 4];

    __device__ void await_turn() const {
        asm volatile("bar.sync %0, %1;" ::"r"(FIRST_TURN + group), "n"(2 * WARPGROUP));
    }
    __device__ static void pass_turn(uint32_t to) {
        asm volatile("bar.arrive %0, %1;" ::"r"(FIRST_TURN + to), "n"(2 * WARPGROUP));
    }

    __device__ void start_scores(uint32_t tile) {
        const uint64_t q = swizzled_operand(stages.queries(group)),
                       k = swizzled_operand(stages.address(KEY_TILES, tile));
        wgmma_begin();
        wgmma<Operand, false>(scores, q, k);
#pragma unroll
        for (uint32_t dim = WGMMA_DEPTH; dim < DIM; dim += WGMMA_DEPTH) {
            const uint32_t box = dim / BOX_COLUMNS, byte = dim % BOX_COLUMNS * sizeof(T);
            wgmma<Operand>(scores, advanced(q, box * L::QUERY_BOX + byte), advanced(k, box * L::KEY_BOX + byte));
        }
        wgmma_commit();
    }

    __device__ void start_gathering(uint32_t tile) {
        const uint64_t v = swizzled_operand(stages.address(VALUE_TILES, tile), L::KEY_BOX);
        for (auto &span : outputs) pin(span);
        wgmma_begin();
#pragma unroll
        for (uint32_t key = 0; key < L::KEYS; key += WGMMA_DEPTH)
#pragma unroll
            for (uint32_t dim = 0; dim < DIM; dim += REACH)
                wgmma<Operand>(outputs[dim / REACH], weights + key / 4,
                               advanced(v, dim / BOX_COLUMNS * L::KEY_BOX + key * BOX_ROW_BYTES));
        wgmma_commit();
    }

    template <int PENDING> __device__ void finish_scores(uint32_t tile, uint32_t first_key) {
        wgmma_wait<PENDING>(scores);
        stages.release(KEY_TILES, tile);
        softmax.weigh(scores, first_key);
        /* Here, this wait's loop also keeps the assembler from moving the wait for the last gathering above the
         * softmax. */
        pin(scores);
        stages.wait_until_filled(VALUE_TILES, tile);
    }

    __device__ void finish_gathering(uint32_t tile) {
        for (auto &span : outputs) wgmma_wait<0>(span);
        stages.release(VALUE_TILES, tile);
    }

    __device__ void attend(uint32_t index, uint32_t first_tile, uint32_t n_tiles) {
        stages.barriers.queries_filled[group].wait(index);
        stages.wait_until_filled(KEY_TILES, first_tile);
        start_scores(first_tile);
        finish_scores<0>(first_tile, piece.first_key);
        pack_weights<Operand>(weights, scores);
#pragma unroll 1
        for (uint32_t tile = first_tile + 1; tile < first_tile + n_tiles; tile++) {
            stages.wait_until_filled(KEY_TILES, tile);
            if (takes_turns) await_turn();
            start_scores(tile);
            start_gathering(tile - 1);
            if (takes_turns) pass_turn(1 - group);
            finish_scores<1>(tile, piece.first_key + (tile - first_tile) * L::KEYS);
            finish_gathering(tile - 1);
            for (auto &span : outputs) softmax.rescale(span);
            pack_weights<Operand>(weights, scores);
        }
        if (threadIdx.x % WARP == 0) stages.barriers.queries_emptied[group].arrive();
        start_gathering(first_tile + n_tiles - 1);
        finish_gathering(first_tile + n_tiles - 1);
    }

    /* For a consumer without lines. */
    __device__ void sit_out(const Task &task) const {
        stages.barriers.queries_filled[group].wait(task.index);
        if (threadIdx.x % WARP == 0) stages.barriers.queries_emptied[group].arrive();
        for (uint32_t tile = task.first_tile; tile < task.first_tile + task.n_tiles; tile++) {
            stages.wait_until_filled(KEY_TILES, tile), stages.release(KEY_TILES, tile);
            stages.wait_until_filled(VALUE_TILES, tile), stages.release(VALUE_TILES, tile);
        }
    }

    __device__ void write_results(bool continues) const {
#pragma unroll
        for (uint32_t h = 0; h < 2; h++) {
            if (first_line + 8 * h >= piece.lines.n_lines) return;
            const uint32_t line = first_line + 8 * h + threadIdx.x % WARP / 4;
            const float total = softmax.total(h),
                        gain = total == 0 ? 0 : __fdividef(FP8 ? op.layer.value_scale : 1, total);
            LineResult<DIM> result = {op, line, line < piece.lines.n_lines, softmax.peaks[h] + __log2f(total)};
#pragma unroll
            for (uint32_t dim = 0; dim < DIM; dim += VECTOR) {
                const float *pair = outputs[dim / REACH] + dim % REACH / 2 + 2 * h;
                result.pairs[dim / VECTOR] = {pair[0] * gain, pair[1] * gain};
            }
            if (continues) result.fold_into(blockIdx.y);
            if (piece.partial < 0)
                result.template write_output<T>(piece.lines);
            else
                result.write_partial(piece.partial);
        }
    }
};

template <int DIM, typename Body> __device__ void each_task(const pd_attend_op &op, Body body) {
    const pd_worker &worker = op.workers[blockIdx.y];
    const pd_piece *next = (const pd_piece *)(op.words + worker.pieces);
    for (uint32_t n_left = worker.n_pieces, index = 0, first_tile = 0, resume_at = 0; n_left; index++) {
        Task task = {*next, index, first_tile, 0, resume_at > 0};
        pd_piece &piece = task.piece;
        piece.first_key = max(piece.first_key, resume_at);
        resume_at =
            op.shape.in_spans && pd_span_end(piece.first_key) < piece.end_key ? pd_span_end(piece.first_key) : 0;
        if (resume_at)
            piece.end_key = resume_at, piece.partial = blockIdx.y;
        else
            next++, n_left--;
        task.n_tiles = PD_DIV_UP(piece.end_key - piece.first_key, Layout<DIM>::KEYS);
        first_tile += task.n_tiles;
        wait_for_predecessor();
        body(task);
    }
}

#endif

/* The grid is KV heads by workers. */
template <typename T, int DIM, bool FP8>
__global__ void __launch_bounds__(THREADS, 1)
    attend_chunks(const __grid_constant__ pd_attend_op op, const __grid_constant__ CUtensorMap keys,
                  const __grid_constant__ CUtensorMap values) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    /* A thread starts with 168 registers. Widening takes more than copying. */
    constexpr int PRODUCER_REGISTERS = FP8 ? 88 : 72, CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / CONSUMERS;
    __shared__ Barriers barriers;
    let_successor_start();
    if (threadIdx.x < 2 * STAGES) {
        barriers.filled[threadIdx.x / STAGES][threadIdx.x % STAGES].init(FP8 ? WARPGROUP : 1);
        barriers.emptied[threadIdx.x / STAGES][threadIdx.x % STAGES].init(CONSUMERS * WARPGROUP / WARP);
        if (threadIdx.x < CONSUMERS)
            barriers.queries_filled[threadIdx.x].init(WARPGROUP),
                barriers.queries_emptied[threadIdx.x].init(WARPGROUP / WARP);
        fence_barrier_init();
    }
    __syncthreads();

    const Stages<DIM> stages = {{}, barriers, aligned_shared_memory()};
    const uint32_t warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (warpgroup == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        each_task<DIM>(op, [&](const Task &task) { produce<T, DIM, FP8>(op, task, keys, values, stages); });
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        if (warpgroup == CONSUMERS) Consumer<T, DIM, FP8>::pass_turn(0);
        each_task<DIM>(op, [&](const Task &task) {
            Consumer<T, DIM, FP8> consumer = {op, task.piece, stages, warpgroup - 1};
            if (consumer.group * GROUP_LINES >= task.piece.lines.n_lines) return consumer.sit_out(task);
            consumer.attend(task.index, task.first_tile, task.n_tiles);
            consumer.write_results(task.continues);
        });
    }
#endif
}

template <typename T, int DIM> void launch_for_dim(pd_cuda *cuda, const pd_attend_op *op) {
    const bool fp8 = op->kv.type == PD_FP8_E4M3;
    /* The page tables keep every copy inside the pool, so its map need not know its size. */
    auto map_of = [&](const void *pool) {
        const cuuint32_t box_rows = PD_MIN(op->kv.page_tokens, (uint32_t)PD_TILE_KEYS);
        return fp8 ? CUtensorMap{} : rows_map(cuda, pool, INT32_MAX, op->kv.head_dim, box_rows);
    };
    launch(cuda, fp8 ? attend_chunks<T, DIM, true> : attend_chunks<T, DIM, false>,
           {dim3(op->kv.n_heads, op->shape.n_workers), THREADS, Layout<DIM>::BYTES + SWIZZLE_ALIGNMENT}, *op,
           map_of(op->layer.keys), map_of(op->layer.values));
}

} // namespace

void pd_chunk_attend(pd_cuda *cuda, const pd_attend_op *op) {
    with_type(cuda->base.activation_type, [&](auto type) {
        using T = decltype(type);
        const uint32_t dim = pd_padded_dim(op->kv.head_dim);
        (dim == 64 ? launch_for_dim<T, 64> : dim == 128 ? launch_for_dim<T, 128> : launch_for_dim<T, 256>)(cuda, op);
    });
}
