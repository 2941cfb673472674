/* Seeded, not cryptographic. Kernels share these functions, so that a seed means the same on every device. */
#ifndef PD_BASE_RANDOM_H
#define PD_BASE_RANDOM_H

#include <stdint.h>

#ifdef __CUDACC__
#define PD_SHARED_INLINE static inline __host__ __device__
#else
#define PD_SHARED_INLINE static inline
#endif

/* The index-th number of the SplitMix64 sequence that starts at `seed`. */
PD_SHARED_INLINE uint64_t pd_random_at(uint64_t seed, uint64_t index) {
    uint64_t z = seed + (index + 1) * 0x9e3779b97f4a7c15U;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9U;
    z = (z ^ z >> 27) * 0x94d049bb133111ebU;
    return z ^ z >> 31;
}

/* Maps random bits into (0, 1), ends excluded. */
PD_SHARED_INLINE float pd_random_unit(uint64_t bits) { return ((float)(bits >> 41) + 0.5F) * 0x1p-23F; }

typedef struct {
    uint64_t seed, index;
} pd_rng;

static inline uint64_t pd_rng_next(pd_rng *rng) { return pd_random_at(rng->seed, rng->index++); }
static inline uint32_t pd_rng_below(pd_rng *rng, uint32_t bound) {
    return (uint32_t)((pd_rng_next(rng) >> 32) * bound >> 32);
}
static inline float pd_rng_unit(pd_rng *rng) { return pd_random_unit(pd_rng_next(rng)); }

#endif
