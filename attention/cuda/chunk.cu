/* Flash attention over pages for chunks of a prompt, on Hopper, where arithmetic is the limit.
 *
 * A block is three warpgroups. One brings queries and tiles of K and V into shared memory, the tiles by TMA, or
 * widening FP8 to f16 on the way. The other two have 64 lines each and take turns at the tensor cores, so that one's
 * softmax hides behind the other's products. Each also starts on a tile's scores before it has gathered the last tile's
 * values. */
#include "attention/cuda/chunk_producer.cuh"
#include "attention/cuda/chunk_results.cuh"

namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr uint32_t FIRST_TURN = 1; /* of the named barriers, a consumer each */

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
            await_turn();
            start_scores(tile);
            start_gathering(tile - 1);
            pass_turn(1 - group);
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
            if (tile > task.first_tile) await_turn(), pass_turn(1 - group);
            stages.wait_until_filled(VALUE_TILES, tile), stages.release(VALUE_TILES, tile);
        }
    }

    /* Reads the piece again, since the main loop has no registers to keep it in. */
    __device__ void write_results(const Task &task) const {
        const pd_piece whole = piece_at(op, task.at);
        const int32_t partial = task.resume_at ? blockIdx.y : whole.partial;
#pragma unroll
        for (uint32_t h = 0; h < 2; h++) {
            if (first_line + 8 * h >= whole.lines.n_lines) return;
            const uint32_t line = first_line + 8 * h + threadIdx.x % WARP / 4;
            const float total = softmax.total(h),
                        gain = total == 0 ? 0 : __fdividef(FP8 ? op.layer.value_scale : 1, total);
            LineResult<DIM> result = {op, line, line < whole.lines.n_lines, softmax.peaks[h] + __log2f(total)};
#pragma unroll
            for (uint32_t dim = 0; dim < DIM; dim += VECTOR) {
                const float *pair = outputs[dim / REACH] + dim % REACH / 2 + 2 * h;
                result.pairs[dim / VECTOR] = {pair[0] * gain, pair[1] * gain};
            }
            if (piece.first_key > whole.first_key) result.fold_into(blockIdx.y);
            if (partial < 0)
                result.template write_output<T>(whole.lines);
            else
                result.write_partial(partial);
        }
    }
};

template <int DIM, typename Body> __device__ void each_task(const pd_attend_op &op, Body body) {
    const pd_worker &worker = op.workers[blockIdx.y];
    Task task = {};
    for (task.at = worker.pieces; task.at < worker.pieces + worker.n_pieces * PIECE_WORDS; task.index++) {
        pd_piece &piece = task.piece = piece_at(op, task.at);
        piece.first_key = max(piece.first_key, task.resume_at);
        const uint32_t span_end = op.shape.in_spans ? pd_span_end(piece.first_key) : UINT32_MAX;
        task.resume_at = span_end < piece.end_key ? span_end : 0;
        piece.end_key = min(piece.end_key, span_end);
        task.n_tiles = PD_DIV_UP(piece.end_key - piece.first_key, Layout<DIM>::KEYS);
        wait_for_predecessor();
        body(task);
        task.first_tile += task.n_tiles;
        if (!task.resume_at) task.at += PIECE_WORDS;
    }
}

#endif

/* The grid is KV heads by workers. */
template <typename T, int DIM, bool FP8>
__global__ void __launch_bounds__(THREADS, 1)
    attend_chunks(const __grid_constant__ pd_attend_op op, const __grid_constant__ CUtensorMap keys,
                  const __grid_constant__ CUtensorMap values) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    /* A thread starts with 168 registers. The largest head leaves the producer fewer, unless it widens. */
    constexpr int PRODUCER_REGISTERS = FP8 || DIM <= 128 ? 88 : 72,
                  CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / CONSUMERS;
    __shared__ Barriers barriers;
    let_successor_start();
    if (threadIdx.x < 2 * STAGES) {
        barriers.filled[threadIdx.x / STAGES][threadIdx.x % STAGES].init(FP8 ? WARPGROUP : 1);
        barriers.emptied[threadIdx.x / STAGES][threadIdx.x % STAGES].init(CONSUMERS * WARPGROUP / WARP);
        if (threadIdx.x < CONSUMERS)
            barriers.queries_filled[threadIdx.x].init(BRINGERS<FP8>),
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
            /* Shuffled, they are known to be uniform. Otherwise each wgmma waits for its operands to move. */
            consumer.attend(task.index, __shfl_sync(ALL_LANES, task.first_tile, 0),
                            __shfl_sync(ALL_LANES, task.n_tiles, 0));
            consumer.write_results(task);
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
