#include "attention/cuda/staging.h"
#include "base/math.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace {

constexpr int WARP = 32, THREADS = 256, MAX_BLOCKS = 4096;
constexpr float HUGE_STATISTIC = 1e30F;

/* Kernels stride over their work, so any number of blocks is enough. */
unsigned blocks_for(int64_t n_items) { return (unsigned)PD_MIN(PD_DIV_UP(n_items, THREADS), MAX_BLOCKS); }
__device__ int64_t first_item() { return (int64_t)blockIdx.x * THREADS + threadIdx.x; }
__device__ int64_t item_step() { return (int64_t)gridDim.x * THREADS; }

template <typename... Parameters>
cudaError_t queue(void (*kernel)(Parameters...), dim3 grid, cudaStream_t stream, Parameters... arguments) {
    const cudaLaunchConfig_t config = {grid, THREADS, 0, stream, nullptr, 0};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

__device__ float read(const void *data, pd_sdpa_type type, int64_t at) {
    if (type == PD_SDPA_F32) return static_cast<const float *>(data)[at];
    return type == PD_SDPA_F16 ? (float)static_cast<const __half *>(data)[at]
                               : (float)static_cast<const __nv_bfloat16 *>(data)[at];
}

__device__ void write(void *data, pd_sdpa_type type, int64_t at, float value) {
    if (type == PD_SDPA_F32)
        static_cast<float *>(data)[at] = value;
    else if (type == PD_SDPA_F16)
        static_cast<__half *>(data)[at] = value;
    else
        static_cast<__nv_bfloat16 *>(data)[at] = value;
}

/* ---------------------------------------------------------------- sequences */

__device__ int32_t length_of(const pd_side &side, int64_t seq) {
    const int32_t length = side.lengths   ? side.lengths[seq]
                           : side.offsets ? side.offsets[seq + 1] - side.offsets[seq]
                                          : side.longest;
    return min(max(length, 0), side.longest);
}

/* As pd_sdpa_alibi_slope. */
__device__ float paper_slope(int32_t head, int32_t n_heads) {
    const int32_t power = 1 << (31 - __clz(n_heads));
    return exp2f(-8 * (head < power ? head + 1.0F : head - power + 0.5F) / power);
}

__global__ void stage_small_inputs(const __grid_constant__ pd_small_inputs in) {
    for (int64_t seq = first_item(); seq <= in.batch; seq += item_step()) {
        if (seq < in.batch && in.q_lengths) in.q_lengths[seq] = length_of(in.queries, seq);
        if (seq < in.batch && in.kv_lengths) in.kv_lengths[seq] = length_of(in.keys, seq);
        if (seq < in.batch && in.shifts) in.shifts[seq] = (float)(length_of(in.keys, seq) - length_of(in.queries, seq));
        for (const auto &list : in.offsets) {
            if (!list.elements) continue;
            const int64_t start = (list.tokens ? list.tokens[seq] : seq) * list.stride;
            if (in.wide_offsets)
                static_cast<int64_t *>(list.elements)[seq] = start;
            else
                static_cast<int32_t *>(list.elements)[seq] = (int32_t)start;
        }
    }
    for (int64_t head = first_item(); in.slopes && head < in.heads; head += item_step())
        in.slopes[head] = paper_slope((int32_t)head, in.heads);
    if (first_item() >= PD_MAX_STAGED_SCALARS) return;
    const auto &scalar = in.scalars[first_item()];
    if (scalar.to) *scalar.to = scalar.value;
}

__global__ void stage_stats(pd_stats_copy c) {
    const int32_t *offsets = c.queries.offsets;
    for (int64_t i = first_item(); i < c.n_tokens * c.heads; i += item_step()) {
        const int64_t token = offsets ? i / c.heads : i % c.queries.longest;
        const int64_t head = (offsets ? i : i / c.queries.longest) % c.heads;
        const int64_t seq = offsets ? 0 : i / c.queries.longest / c.heads;
        const bool exists =
            offsets ? token >= offsets[0] && token < offsets[c.batch] : token < length_of(c.queries, seq);
        const float value =
            exists ? c.from[seq * c.strides.batch + head * c.strides.head + token * c.strides.token] : NAN;
        c.to[i] = isfinite(value) ? value : HUGE_STATISTIC;
    }
}

/* A warp takes one head of one sequence. */
__global__ void shift_stats(pd_stats_shift s) {
    for (int64_t row = first_item() / WARP; row < (int64_t)s.batch * s.heads; row += item_step() / WARP) {
        const int64_t seq = row / s.heads, head = row % s.heads, n_queries = length_of(s.queries, seq);
        const float excess = s.slopes[head] * (float)(length_of(s.keys, seq) - n_queries);
        float *stats = s.stats + head * s.strides.head +
                       (s.queries.offsets ? s.queries.offsets[seq] * s.strides.token : seq * s.strides.batch);
        for (int64_t token = threadIdx.x % WARP; token < n_queries; token += WARP)
            stats[token * s.strides.token] -= excess;
    }
}

struct Span {
    int64_t first, end;
};

/* The queries of a sequence that see some key, or the keys that some query sees. */
__device__ Span busy_rows(const pd_band &band, int64_t seq, bool of_keys) {
    const int64_t n_queries = length_of(band.queries, seq), n_keys = length_of(band.keys, seq);
    if (!n_queries || !n_keys) return {0, 0};
    constexpr int64_t FAR = 1LL << 40;
    const int64_t shift = band.from_end ? n_keys - n_queries : 0;
    /* A query sees the keys from query + nearest to query + farthest. */
    const int64_t nearest = band.left_bound ? shift - band.left_bound + 1 : -FAR;
    const int64_t farthest = band.causal ? shift + band.right_bound : FAR;
    const Span span = of_keys ? Span{PD_MAX(nearest, 0), PD_MIN(n_queries + farthest, n_keys)}
                              : Span{PD_MAX(-farthest, 0), PD_MIN(n_keys - nearest, n_queries)};
    return span.first < span.end ? span : Span{0, 0};
}

/* Blocks along y share the sequences, and along z the tensors. A warp takes a row. */
__global__ void clear_idle_rows(const __grid_constant__ pd_row_clearing c) {
    const auto &t = c.tensors[blockIdx.z];
    const pd_side &side = t.of_keys ? c.band.keys : c.band.queries;
    for (int64_t seq = blockIdx.y; seq < c.band.batch; seq += gridDim.y) {
        const Span busy = busy_rows(c.band, seq, t.of_keys);
        const int64_t n_idle = (side.offsets ? length_of(side, seq) : side.longest) - (busy.end - busy.first);
        uint32_t *words = static_cast<uint32_t *>(t.data) +
                          (side.offsets ? side.offsets[seq] * t.word_strides.token : seq * t.word_strides.batch);
        for (int64_t row = first_item() / WARP; row < n_idle * t.heads; row += item_step() / WARP) {
            const int64_t idle = row / t.heads, token = idle < busy.first ? idle : idle - busy.first + busy.end;
            uint32_t *to = words + token * t.word_strides.token + row % t.heads * t.word_strides.head;
            for (int i = threadIdx.x % WARP; i < t.row_words; i += WARP) to[i] = t.word;
        }
    }
}

/* ---------------------------------------------------------------- grids */

struct Place {
    int64_t of[4];
};

__host__ __device__ int64_t count_of(const int64_t shape[4]) { return shape[0] * shape[1] * shape[2] * shape[3]; }

__device__ Place place_of(int64_t index, const int64_t shape[4]) {
    Place place;
    for (int axis = 3; axis >= 0; index /= shape[axis--]) place.of[axis] = index % shape[axis];
    return place;
}

__device__ int64_t offset_of(const pd_sdpa_grid &grid, Place p) {
    return p.of[0] * grid.strides[0] + p.of[1] * grid.strides[1] + p.of[2] * grid.strides[2] +
           p.of[3] * grid.strides[3];
}

/* A warp takes a row, which spares each element the divisions. */
__global__ void stage_grid(pd_grid_merge m) {
    const int64_t *shape = m.to.grid.shape, n_rows = shape[0] * shape[1] * shape[2];
    const float shown = m.shown ? *m.shown : 0;
    for (int64_t row = first_item() / WARP; row < n_rows; row += item_step() / WARP) {
        Place p = place_of(row * shape[3], shape);
        for (p.of[3] = threadIdx.x % WARP; p.of[3] < m.to.grid.strides[2]; p.of[3] += WARP) {
            float value = m.hidden;
            if (p.of[3] < shape[3] && (!m.mask.data || static_cast<uint8_t *>(m.mask.data)[offset_of(m.mask.grid, p)]))
                value = m.values.data ? read(m.values.data, m.values.type, offset_of(m.values.grid, p)) : shown;
            write(m.to.data, m.to.type, offset_of(m.to.grid, p), value);
        }
    }
}

__global__ void sum_grid(pd_grid_view to, pd_grid_view from, Place summed) {
    for (int64_t i = first_item(); i < count_of(to.grid.shape); i += item_step()) {
        const Place p = place_of(i, to.grid.shape);
        float sum = 0;
        const int64_t first = offset_of(from.grid, p);
        for (int64_t seq = 0; seq < summed.of[0]; seq++)
            for (int64_t head = 0; head < summed.of[1]; head++)
                for (int64_t query = 0; query < summed.of[2]; query++)
                    for (int64_t key = 0; key < summed.of[3]; key++)
                        sum += read(from.data, from.type, first + offset_of(from.grid, {{seq, head, query, key}}));
        write(to.data, to.type, offset_of(to.grid, p), sum);
    }
}

/* ---------------------------------------------------------------- projections */

/* A warp takes one head of one token. */
__global__ void split_projection(pd_sdpa_qkv_split s) {
    const int64_t all_heads = s.q_heads + 2 * s.kv_heads, n_rows = (int64_t)s.batch * s.tokens * all_heads;
    for (int64_t row = first_item() / WARP; row < n_rows; row += item_step() / WARP) {
        const int64_t column = row % all_heads, token = row / all_heads % s.tokens, seq = row / all_heads / s.tokens;
        const bool is_q = column < s.q_heads, is_k = !is_q && column < s.q_heads + s.kv_heads;
        const int64_t heads = is_q ? s.q_heads : s.kv_heads, head = is_q ? column : (column - s.q_heads) % heads;
        const int64_t to_row = s.layout == PD_SDPA_BHSD ? (seq * heads + head) * s.tokens + token
                                                        : (seq * s.tokens + token) * heads + head;
        for (int i = threadIdx.x % WARP; i < s.dim; i += WARP) {
            const float value =
                read(s.qkv, s.type, row * s.dim + i) + (s.bias ? read(s.bias, s.type, column * s.dim + i) : 0);
            write(is_q ? s.q : is_k ? s.k : s.v, s.type, to_row * s.dim + i, is_q ? value * s.q_scale : value);
        }
    }
}

} // namespace

cudaError_t pd_stage_small_inputs(const pd_small_inputs *inputs, cudaStream_t stream) {
    return queue(stage_small_inputs, blocks_for(inputs->batch + 1), stream, *inputs);
}

cudaError_t pd_stage_stats(const pd_stats_copy *copy, cudaStream_t stream) {
    return queue(stage_stats, blocks_for(copy->n_tokens * copy->heads), stream, *copy);
}

cudaError_t pd_shift_stats(const pd_stats_shift *shift, cudaStream_t stream) {
    return queue(shift_stats, blocks_for((int64_t)shift->batch * shift->heads * WARP), stream, *shift);
}

cudaError_t pd_stage_grid(const pd_grid_merge *merge, cudaStream_t stream) {
    const int64_t *shape = merge->to.grid.shape;
    return queue(stage_grid, blocks_for(shape[0] * shape[1] * shape[2] * WARP), stream, *merge);
}

cudaError_t pd_sum_grid(const pd_grid_view *to, const pd_grid_view *from, cudaStream_t stream) {
    Place summed;
    for (int axis = 0; axis < 4; axis++) summed.of[axis] = from->grid.shape[axis] / to->grid.shape[axis];
    return queue(sum_grid, blocks_for(count_of(to->grid.shape)), stream, *to, *from, summed);
}

/* Often there is nothing to clear, so there are few blocks. */
cudaError_t pd_clear_idle_rows(const pd_row_clearing *clearing, cudaStream_t stream) {
    constexpr int BLOCKS = 512;
    const int across = PD_MIN(clearing->band.batch, BLOCKS);
    return queue(clear_idle_rows, dim3(BLOCKS / across, across, clearing->n_tensors), stream, *clearing);
}

cudaError_t pd_split_projection(const pd_sdpa_qkv_split *split, cudaStream_t stream) {
    const int64_t n_rows = (int64_t)split->batch * split->tokens * (split->q_heads + 2 * split->kv_heads);
    return queue(split_projection, blocks_for(n_rows * WARP), stream, *split);
}
