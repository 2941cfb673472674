/* Sampling, one block to a row, without a sort.
 *
 * A token's distance is the largest logit less its own. Distances are not negative, so their bits order as they do, and
 * min-p, top-k and top-p each come down to a largest distance, found digit by digit with a histogram. Its weights are
 * integers, so the order of the additions cannot change a result. */
#include "device/cuda/kernels.h"
#include "device/cuda/vector.cuh"

#include <cuda_pipeline.h>

namespace {

constexpr uint32_t THREADS = 1024, BATCH = 8;
constexpr uint32_t DIGIT_BITS = 12, N_BINS = 1 << DIGIT_BITS, BINS_PER_THREAD = N_BINS / THREADS;
constexpr uint32_t DISTANCE_BITS = 31, ANY_FINITE_DISTANCE = 0x7f7fffff;
constexpr uint32_t MAX_SHARED_MASK_WORDS = 16384; /* with the histogram, this fits on every GPU */

struct Best {
    float score = -INFINITY;
    int32_t token = INT32_MAX;

    __device__ bool beats(Best other) const {
        return score > other.score || (score == other.score && token < other.token);
    }
    __device__ void offer(Best other) {
        if (other.beats(*this)) *this = other;
    }
};

__device__ Best warp_best(Best best) {
    for (int step = WARP / 2; step; step /= 2)
        best.offer({__shfl_xor_sync(ALL_LANES, best.score, step), __shfl_xor_sync(ALL_LANES, best.token, step)});
    return best;
}

__device__ Best block_best(Best best) {
    __shared__ float scores[WARP];
    __shared__ int32_t tokens[WARP];
    best = warp_best(best);
    __syncthreads();
    if (threadIdx.x % WARP == 0) scores[threadIdx.x / WARP] = best.score, tokens[threadIdx.x / WARP] = best.token;
    __syncthreads();
    return warp_best({scores[threadIdx.x % WARP], tokens[threadIdx.x % WARP]});
}

/* The sum of `value` over the threads before this one. */
__device__ uint32_t block_prefix(uint32_t value) {
    __shared__ uint32_t warp_totals[WARP];
    const uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    uint32_t running = value;
    for (uint32_t step = 1; step < WARP; step *= 2)
        if (uint32_t before = __shfl_up_sync(ALL_LANES, running, step); lane >= step) running += before;
    __syncthreads();
    if (lane == WARP - 1) warp_totals[warp] = running;
    __syncthreads();
    return __reduce_add_sync(ALL_LANES, lane < warp ? warp_totals[lane] : 0) + running - value;
}

struct Logits {
    const float *values;
    uint32_t size;
    const uint32_t *mask = nullptr; /* applied as they are read, since a masked copy would push them out of L2 */

    __device__ bool allows(uint32_t token) const { return !mask || pd_mask_has(mask, token); }

    /* Visits this thread's tokens, with BATCH loads in flight. Whole warps call `after_batch`. */
    template <typename Visit, typename After> __device__ void each(Visit visit, After after_batch) const {
        for (uint32_t first = 0; first < size; first += BATCH * THREADS) {
            float batch[BATCH];
#pragma unroll
            for (uint32_t i = 0, token = first + threadIdx.x; i < BATCH; i++, token += THREADS)
                batch[i] = token < size ? values[token] : 0;
            if (mask) {
#pragma unroll
                for (uint32_t i = 0, token = first + threadIdx.x; i < BATCH; i++, token += THREADS)
                    batch[i] = pd_mask_has(mask, min(token, size - 1)) ? batch[i] : -INFINITY;
            }
#pragma unroll
            for (uint32_t i = 0, token = first + threadIdx.x; i < BATCH; i++, token += THREADS)
                if (token < size) visit((int32_t)token, batch[i]);
            after_batch();
        }
    }
    template <typename Visit> __device__ void each(Visit visit) const {
        each(visit, [] {});
    }

    /* Its score is not finite if a logit is NaN or +infinity, or all are -infinity. */
    __device__ Best largest() const {
        Best best;
        each([&](int32_t token, float logit) {
            if (!(logit <= best.score)) best = {fminf(logit, INFINITY), token}; /* which turns NaN into infinity */
        });
        return block_best(best);
    }
};

/* Fills in the alternatives, and returns the log of the sum of exponentials. */
__device__ float report_alternatives(Logits logits, float largest, int32_t n_top, pd_sample_result &result) {
    float sum = 0;
    Best mine;
    logits.each([&](int32_t token, float logit) { sum += __expf(logit - largest), mine.offer({logit, token}); });
    const float log_total = largest + logf(block_sum(sum));
    for (int32_t rank = 0; rank < n_top; rank++) {
        const Best taken = block_best(mine);
        if (threadIdx.x == 0)
            result.top_tokens[rank] = taken.token, result.top_logprobs[rank] = taken.score - log_total;
        if (mine.token != taken.token) continue;
        mine = {};
        logits.each([&](int32_t token, float logit) {
            if (taken.beats({logit, token})) mine.offer({logit, token});
        });
    }
    return log_total;
}

__device__ float penalise(float logit, uint32_t seen, const pd_sample_row &row) {
    if (seen) logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
    uint32_t count = seen & PD_HISTORY_COUNT;
    return count ? logit - row.frequency_penalty * count - row.presence_penalty : logit;
}

/* A thread takes each of the guesses before the row, whose tokens have a history of their own. */
__device__ void apply_penalties(const pd_sample_op &op, const pd_sample_row &row, float *adjusted) {
    const int32_t guess = threadIdx.x < row.n_guesses_before ? op.rows[blockIdx.x - 1 - threadIdx.x].guess : -1;
    const float guessed =
        guess < 0 ? 0 : penalise(adjusted[guess], pd_history_with_guesses(&op, blockIdx.x, guess), row);
    __syncthreads();
    const uint16_t *history = pd_row_history(&op, &row);
#pragma unroll 8
    for (uint32_t token = threadIdx.x; token < op.vocab_size; token += THREADS)
        if (uint32_t seen = __ldcg(history + token)) adjusted[token] = penalise(adjusted[token], seen, row);
    __syncthreads();
    if (guess >= 0) adjusted[guess] = guessed;
    __syncthreads();
}

__device__ Logits adjust(Logits logits, const pd_sample_op &op, const pd_sample_row &row, float *adjusted) {
    logits.each([&](int32_t token, float logit) { adjusted[token] = logit; });
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < row.n_biases; i += THREADS) {
        pd_logit_bias entry = op.biases[row.first_bias + i];
        adjusted[entry.token] += entry.bias;
    }
    __syncthreads();
    if (row.penalised) apply_penalties(op, row, adjusted);
    return {adjusted, logits.size};
}

/* The tokens that may still be drawn: those no further than `limit`. */
struct Candidates {
    Logits logits;
    float largest, coldness; /* 1 / temperature */
    uint32_t limit;

    template <typename Visit, typename After> __device__ void each(Visit visit, After after_batch) const {
        logits.each(
            [&](int32_t token, float logit) {
                if (float distance = fabsf(largest - logit); __float_as_uint(distance) <= limit) visit(token, distance);
            },
            after_batch);
    }

    /* Keeps the nearest tokens whose weights add up to `wanted`, or all if they fall short. */
    template <typename Weigh> __device__ void keep_nearest(uint32_t wanted, Weigh weigh) {
        __shared__ uint32_t bins[N_BINS], found_bin, found_rest;
        uint32_t prefix = 0;
        for (uint32_t known = DISTANCE_BITS; known > 0;) {
            const uint32_t shift = known - min(known, DIGIT_BITS), first = threadIdx.x * BINS_PER_THREAD;
            __syncthreads();
            for (uint32_t i = 0; i < BINS_PER_THREAD; i++) bins[first + i] = 0;
            if (threadIdx.x == 0) found_bin = N_BINS;
            __syncthreads();
            each(
                [&](int32_t, float distance) {
                    uint32_t bits = __float_as_uint(distance);
                    if (bits >> known != prefix >> known) return;
                    if (uint32_t weight = weigh(distance)) atomicAdd(&bins[(bits - prefix) >> shift], weight);
                },
                [] {});
            __syncthreads();
            uint32_t mine = 0;
            for (uint32_t i = 0; i < BINS_PER_THREAD; i++) mine += bins[first + i];
            for (uint32_t i = first, before = block_prefix(mine); i < first + BINS_PER_THREAD; before += bins[i++])
                if (before < wanted && wanted <= before + bins[i]) found_bin = i, found_rest = wanted - before;
            __syncthreads();
            if (found_bin == N_BINS) return;
            prefix += found_bin << shift, wanted = found_rest, known = shift;
            limit = min(limit, prefix + ((1U << shift) - 1));
            if (wanted == bins[found_bin]) return;
        }
    }

    __device__ void keep_share(float share) {
        constexpr float WHOLE = 0x1p31F;
        float sum = 0;
        each([&](int32_t, float distance) { sum += __expf(-distance * coldness); }, [] {});
        const float unit = WHOLE / block_sum(sum);
        keep_nearest(max(__float2uint_ru(share * WHOLE), 1U),
                     [&](float distance) { return __float2uint_rn(__expf(-distance * coldness) * unit); });
    }

    __device__ int32_t draw(uint64_t seed) const {
        Best best;
        float to_beat = -INFINITY; /* the warp's best so far */
        each(
            [&](int32_t token, float distance) {
                /* Winning takes -log(u) < exp(score - to_beat), and 1 - u <= -log(u): most tokens skip the logs. */
                float score = -distance * coldness;
                if (1 - pd_random_unit(pd_random_at(seed, token)) > 1.01F * __expf(score - to_beat)) return;
                best.offer({score + pd_gumbel_noise(seed, token), token});
            },
            [&] { to_beat = warp_max(best.score); });
        return block_best(best).token;
    }
};

__device__ int32_t choose(Logits logits, Best best, const pd_sample_row &row) {
    if (!isfinite(best.score)) return -1;
    if (row.temperature == 0) return best.token;
    Candidates candidates = {logits, best.score, 1 / row.temperature, ANY_FINITE_DISTANCE};
    if (row.min_p > 0)
        candidates.limit = min(candidates.limit, __float_as_uint(fabsf(row.temperature * logf(row.min_p))));
    if (row.top_k > 0 && row.top_k < logits.size) candidates.keep_nearest(row.top_k, [](float) { return 1U; });
    if (row.top_p < 1) candidates.keep_share(row.top_p);
    return candidates.draw(row.noise_seed);
}

/* Masks may lie on the host. This starts to fetch one, so that it crosses the bus during the first pass. */
__device__ const uint32_t *fetch_mask(const pd_sample_op &op, const pd_sample_row &row) {
    extern __shared__ uint32_t words[];
    const uint32_t *mask = pd_row_mask(&op, &row), n_words = pd_mask_words(op.vocab_size);
    if (n_words > MAX_SHARED_MASK_WORDS) return mask;
    for (uint32_t i = threadIdx.x; i < n_words; i += THREADS)
        __pipeline_memcpy_async(words + i, mask + i, sizeof *mask);
    __pipeline_commit();
    return words;
}

__global__ void __launch_bounds__(THREADS) sample(const __grid_constant__ pd_sample_op op, float *adjusted_logits) {
    let_successor_start();
    wait_for_predecessor();
    const pd_sample_row row = op.rows[blockIdx.x];
    pd_sample_result &result = op.results[blockIdx.x];
    const Logits raw = {op.logits + (size_t)blockIdx.x * op.vocab_size, op.vocab_size};
    const uint32_t *mask = row.masked ? fetch_mask(op, row) : nullptr;
    const Best best = raw.largest();
    __pipeline_wait_prior(0);
    __syncthreads();
    const bool sound = isfinite(best.score), scores = sound && row.n_top >= 0;
    const float log_total = scores ? report_alternatives(raw, best.score, row.n_top, result) : 0;

    int32_t token = sound ? row.target : -1;
    if (sound && row.target < 0) {
        Logits logits = {raw.values, raw.size, mask};
        const bool adjusts = row.n_biases || row.penalised;
        if (adjusts) logits = adjust(logits, op, row, adjusted_logits + (size_t)blockIdx.x * raw.size);
        token = choose(logits, adjusts || !logits.allows(best.token) ? logits.largest() : best, row);
    }
    if (threadIdx.x != 0) return;
    result.token = token;
    result.logprob = scores && token >= 0 ? raw.values[token] - log_total : 0;
    if (row.target < 0 && !pd_row_verifies(&row)) pd_record_token(&op, &row, token);
}

__global__ void __launch_bounds__(THREADS) replace_histories(const __grid_constant__ pd_sample_op op) {
    let_successor_start();
    wait_for_predecessor();
    const pd_new_history fresh = op.new_histories[blockIdx.x];
    uint16_t *history = op.histories + (size_t)fresh.slot * op.vocab_size;
    for (uint32_t token = threadIdx.x; token < op.vocab_size; token += THREADS) history[token] = 0;
    __syncthreads();
    for (uint32_t i = fresh.first_seen + threadIdx.x; i < fresh.first_seen + fresh.n_seen; i += THREADS)
        history[op.seen[i].token] = op.seen[i].entry;
}

__global__ void record_drafts(const __grid_constant__ pd_sample_op op) {
    let_successor_start();
    wait_for_predecessor();
    for (uint32_t row = threadIdx.x; row < op.n_rows; row += blockDim.x) pd_record_draft(&op, row);
}

} // namespace

void pd_cuda_sample(pd_device *device, const pd_sample_op *op) {
    pd_cuda *cuda = pd_cuda_of(device);
    launch(cuda, replace_histories, {op->n_new_histories, THREADS}, *op);
    const uint32_t n_mask_words = op->masks ? PD_MIN(pd_mask_words(op->vocab_size), MAX_SHARED_MASK_WORDS) : 0;
    launch(cuda, sample, {op->n_rows, THREADS, n_mask_words * sizeof(uint32_t)}, *op, cuda->adjusted_logits);
    if (op->has_guesses) launch(cuda, record_drafts, {1, 4 * WARP}, *op);
}
