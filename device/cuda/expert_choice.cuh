/* A warp chooses one row's experts from the router's logits. */
#pragma once

#include "device/cuda/vector.cuh"

static_assert(PD_MAX_CHOSEN_EXPERTS <= WARP, "a lane keeps each choice");

constexpr int FEW_EXPERTS = 4 * WARP;

__device__ inline bool only_pads(const int32_t *pages, uint32_t row) { return pages && pages[row] < 0; }

struct Choice {
    uint32_t expert;
    float share;
};

template <int MAX_EXPERTS> struct Candidates {
    static constexpr int PER_LANE = MAX_EXPERTS / WARP;
    /* Lane l has those of experts l, l + 32 and so on. They are in the order of the logits, and 0 for an expert that is
     * taken or absent. A NaN has one too, so that the choices stay within the experts. */
    uint32_t ranks[PER_LANE];

    static __device__ uint32_t rank_of(float logit) {
        const uint32_t bits = __float_as_uint(logit + 0.0F);
        return max(bits >> 31 ? ~bits : bits | 1U << 31, 1U);
    }
    static __device__ float logit_of(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank ^ 1U << 31 : ~rank); }

    /* L1 may hold the logits of an earlier layer, until the block has waited for its predecessor. */
    __device__ Candidates(const float *logits, uint32_t n_experts, bool has_waited) {
#pragma unroll
        for (uint32_t i = 0, expert = threadIdx.x % WARP; i < PER_LANE; i++, expert += WARP) {
            const float *logit = logits + min(expert, n_experts - 1);
            const uint32_t rank = rank_of(has_waited ? *logit : __ldcg(logit));
            ranks[i] = expert < n_experts ? rank : 0;
        }
    }

    /* Gives every lane the best expert that is left. */
    __device__ uint32_t take_best(float &logit) {
        const uint32_t lane = threadIdx.x % WARP;
        uint32_t own_rank = 0, own = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            if (ranks[i] > own_rank) own_rank = ranks[i], own = i * WARP + lane;
        const uint32_t best_rank = __reduce_max_sync(ALL_LANES, own_rank);
        const uint32_t best = __reduce_min_sync(ALL_LANES, own_rank == best_rank ? own : ~0U);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            if (i * WARP + lane == best) ranks[i] = 0;
        logit = logit_of(best_rank);
        return best;
    }

    /* Lane l gets choice number l, if there is one. */
    __device__ Choice take(uint32_t n_chosen, bool renormalised) {
        Choice choice = {};
        float largest = 0;
        for (uint32_t i = 0; i < n_chosen; i++) {
            float logit;
            const uint32_t best = take_best(logit);
            if (i == 0) largest = logit;
            if (i == threadIdx.x % WARP) choice = {best, __expf(logit - largest)};
        }
        float total = choice.share;
#pragma unroll
        for (uint32_t rank : ranks)
            if (!renormalised && rank) total += __expf(logit_of(rank) - largest);
        return {choice.expert, choice.share / warp_sum(total)};
    }
};
