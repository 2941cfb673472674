/* The flash loop for too few queries to fill the lanes, as in decoding. A head's elements lie across the lanes instead,
 * and must fill them. Keys and values go from the pool straight to registers, where a band of queries shares them. */
#ifndef PD_ATTENTION_CPU_FLASH_FEW_H
#define PD_ATTENTION_CPU_FLASH_FEW_H

#include "attention/cpu/flash_block.h"

/* Each query of a band has four sums in registers. */
enum { MAX_BAND = VEC_REGISTERS > 16 ? 4 : 3 };

/* Pages lie anywhere, so the processor cannot foresee them: while the keys are read the values are fetched, and while
 * the values are read, the next block's keys. */
typedef struct {
    const char *keys, *values;
    const key_block *block, *next_block;
    size_t dim;
    pd_flash_query *queries;
    float *q, *sums; /* [query][element] */
    float *weights;  /* [query][key] */
} band;

VEC_INLINE void fetch_soon(const char *from, size_t bytes) {
    VEC_UNROLL for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(from + at, 0, 2);
}

VEC_INLINE void score_four_keys(const band *b, size_t first, size_t n_queries, pd_dtype type) {
    const size_t *offsets = b->block->offsets + first, size = pd_dtype_size(type);
    vec sums[MAX_BAND][4];
    VEC_UNROLL for (size_t i = 0; i < n_queries * 4; i++) sums[i / 4][i % 4] = vec_splat(0);
    for (size_t i = 0; i < b->dim; i += VEC_LANES) {
        fetch_soon(b->values + offsets[0] + 4 * i * size, 4 * size * VEC_LANES);
        VEC_UNROLL for (size_t key = 0; key < 4; key++) {
            vec k = vec_load_as(b->keys + offsets[key] + i * size, type);
            VEC_UNROLL for (size_t n = 0; n < n_queries; n++) {
                sums[n][key] = vec_fma(k, vec_load(b->q + n * b->dim + i), sums[n][key]);
            }
        }
    }
    VEC_UNROLL for (size_t n = 0; n < n_queries; n++) vec_store_four_sums(b->weights + n * BLOCK_KEYS + first, sums[n]);
}

/* Turns scores into weights, and returns the factor by which earlier weights have shrunk. */
static float soften(const key_block *block, pd_flash_query *query, float *scores) {
    size_t n_keys = block->n_keys;
    int32_t from = query->first_key - (int32_t)block->first_key;
    int32_t to = PD_MIN(query->end_key - (int32_t)block->first_key, (int32_t)n_keys);
    vec most = vec_splat(query->largest), total = vec_splat(0);
    for (size_t i = 0; i < n_keys; i += VEC_LANES) {
        vec_i32 keys = vec_lane_numbers() + (int32_t)i;
        vec visible = vec_select((keys >= from) & (keys < to), vec_load(scores + i), vec_splat(-INFINITY));
        vec_store(scores + i, visible);
        most = vec_max(visible, most);
    }
    float largest = vec_largest(most), keep = vec_exp(vec_splat(query->largest - largest))[0];
    for (size_t i = 0; i < n_keys; i += VEC_LANES) {
        vec weight = vec_exp(vec_load(scores + i) - largest);
        vec_store(scores + i, weight);
        total += weight;
    }
    query->largest = largest;
    query->total = query->total * keep + vec_sum(total);
    return keep;
}

/* For n_vectors of elements, from `first` on. */
VEC_INLINE void add_values(const band *b, const float *keep, size_t first, size_t n_vectors, size_t n_queries,
                           pd_dtype type) {
    size_t size = pd_dtype_size(type), n_keys = b->block->n_keys;
    vec sums[MAX_BAND][4];
    VEC_UNROLL for (size_t i = 0; i < n_queries * n_vectors; i++) {
        size_t n = i / n_vectors, v = i % n_vectors;
        sums[n][v] = vec_load(b->sums + n * b->dim + first + v * VEC_LANES) * keep[n];
    }
    for (size_t key = 0; key < n_keys; key++) {
        const char *values = b->values + b->block->offsets[key] + first * size;
        fetch_soon(b->keys + b->next_block->offsets[key] + first * size, n_vectors * VEC_LANES * size);
        VEC_UNROLL for (size_t v = 0; v < n_vectors; v++) {
            vec value = vec_load_as(values + v * VEC_LANES * size, type);
            VEC_UNROLL for (size_t n = 0; n < n_queries; n++) {
                sums[n][v] = vec_fma(value, vec_splat(b->weights[n * BLOCK_KEYS + key]), sums[n][v]);
            }
        }
    }
    VEC_UNROLL for (size_t i = 0; i < n_queries * n_vectors; i++) {
        size_t n = i / n_vectors, v = i % n_vectors;
        vec_store(b->sums + n * b->dim + first + v * VEC_LANES, sums[n][v]);
    }
}

VEC_INLINE void attend_band(const band *b, size_t n_queries, pd_dtype type) {
    float keep[MAX_BAND];
    for (size_t key = 0; key < b->block->n_keys; key += 4) score_four_keys(b, key, n_queries, type);
    for (size_t n = 0; n < n_queries; n++) keep[n] = soften(b->block, &b->queries[n], b->weights + n * BLOCK_KEYS);
    size_t i = 0, run = (size_t)4 * VEC_LANES;
    for (; i + run <= b->dim; i += run) add_values(b, keep, i, 4, n_queries, type);
    for (; i < b->dim; i += VEC_LANES) add_values(b, keep, i, 1, n_queries, type);
}

/* These two make a copy of the loops for each type and size of band. */
VEC_INLINE void attend_band_of_type(const band *b, size_t n_queries, pd_dtype type) {
    if (n_queries == 1) attend_band(b, 1, type);
    if (n_queries == 2) attend_band(b, 2, type);
    if (n_queries == 3) attend_band(b, 3, type);
    if (n_queries == 4 && MAX_BAND == 4) attend_band(b, MAX_BAND, type);
}

static void attend_any_band(band b, size_t n_queries, pd_dtype type) {
    switch (type) {
    case PD_F32: attend_band_of_type(&b, n_queries, PD_F32); break;
    case PD_F16: attend_band_of_type(&b, n_queries, PD_F16); break;
    case PD_BF16: attend_band_of_type(&b, n_queries, PD_BF16); break;
    case PD_FP8_E4M3: attend_band_of_type(&b, n_queries, PD_FP8_E4M3); break;
    }
}

static void attend_few(pd_flash_tile *tile, float *scratch) {
    size_t dim = tile->format.head_dim, n_queries = tile->n_queries;
    size_t band_queries = PD_DIV_UP(n_queries, PD_DIV_UP(n_queries, MAX_BAND));
    float *q = scratch, *sums = q + n_queries * dim, *weights = sums + n_queries * dim;
    memset(sums, 0, n_queries * dim * sizeof *sums);
    for (size_t n = 0; n < n_queries; n++) {
        pd_flash_query *query = &tile->queries[n];
        query->largest = -FLT_MAX;
        query->total = 0;
        for (size_t i = 0; i < dim; i += VEC_LANES)
            vec_store(q + n * dim + i, vec_load(query->q + i) * tile->score_scale);
    }
    key_block blocks[2];
    bool more = locate_block(tile, tile->first_key, &blocks[0]);
    for (size_t turn = 0; more; turn ^= 1) {
        key_block *block = &blocks[turn], *next = &blocks[turn ^ 1];
        more = locate_block(tile, block->first_key + block->n_keys, next);
        for (size_t n = 0; n < n_queries; n += band_queries) {
            band b = {tile->layer->keys, tile->layer->values, block,  more ? next : block, dim, tile->queries + n,
                      q + n * dim,       sums + n * dim,      weights};
            attend_any_band(b, PD_MIN(band_queries, n_queries - n), tile->format.type);
        }
    }
    for (size_t n = 0; n < n_queries; n++) write_output(tile, &tile->queries[n], sums + n * dim, 1);
}

#endif
