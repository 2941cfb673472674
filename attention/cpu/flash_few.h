/* The forward loop for too few queries to fill the lanes, as in decoding. A head's elements lie across the lanes
 * instead. Keys and values go from their tensors straight to registers, where a band of queries shares them.
 * For speed, that takes E4M3 to be finite: its NaN reads as 480. */
#ifndef PD_ATTENTION_CPU_FLASH_FEW_H
#define PD_ATTENTION_CPU_FLASH_FEW_H

#include "attention/cpu/flash_scores.h"

/* Each query of a band has four sums in registers. */
enum { MAX_BAND = VEC_REGISTERS > 16 ? 4 : 3 };

/* Pages lie anywhere, so the processor cannot foresee them: while the keys are read the values are fetched, and while
 * the values are read, the next block's keys. */
typedef struct {
    const pd_flash_tile *tile;
    const key_block *block;
    rows keys, values, next_keys;
    size_t width;
    pd_flash_query *queries;
    float *q, *sums; /* rows */
    float *weights;  /* [query][key] */
} band;

VEC_INLINE void score_four_keys(const band *b, size_t first, size_t n_queries, pd_dtype type) {
    const size_t size = pd_dtype_size(type);
    vec sums[MAX_BAND][4];
    VEC_UNROLL for (size_t i = 0; i < n_queries * 4; i++) sums[i / 4][i % 4] = vec_splat(0);
    const int64_t *value_offset = b->values.offsets + first;
    for (size_t i = 0, fetched = 0; i < b->keys.dim; i += VEC_LANES) {
        /* A little at each step, row after row: fetches that come in bursts stall. */
        fetch_soon(b->values.base + *value_offset + fetched * size, 4 * size * VEC_LANES);
        for (fetched += (size_t)4 * VEC_LANES; fetched >= b->keys.dim; fetched -= b->keys.dim) value_offset++;
        VEC_UNROLL for (size_t key = 0; key < 4; key++) {
            vec k = vec_load_as(b->keys.base + b->keys.offsets[first + key] + i * size, type);
            VEC_UNROLL for (size_t n = 0; n < n_queries; n++) {
                sums[n][key] = vec_fma(k, vec_load(b->q + n * b->width + i), sums[n][key]);
            }
        }
    }
    VEC_UNROLL for (size_t n = 0; n < n_queries; n++) vec_store_four_sums(b->weights + n * BLOCK_KEYS + first, sums[n]);
}

/* Turns products into weights, and returns the factor by which earlier weights have shrunk. */
static float soften(const pd_flash_tile *tile, const key_block *block, pd_flash_query *query, float *scores) {
    const pd_flash_call *call = tile->call;
    const size_t from = block->from / VEC_LANES * VEC_LANES, to = block->to;
    const int32_t first = query->keys.first - block->base, end = query->keys.end - block->base;
    const float scale = call->score_scale;
    const bool has_addends = call->has_addends, drops = call->desc->dropout;
    float made[BLOCK_KEYS];
    vec most = vec_splat(query->largest), total = vec_splat(0);
    if (has_addends) make_addends(tile, query, block, made);
    for (size_t i = from; i < to; i += VEC_LANES) {
        const vec_i32 places = vec_lane_numbers() + (int32_t)i;
        vec score = vec_load(scores + i) * scale;
        if (has_addends) score = add_to_score(score, vec_load(made + i));
        score = vec_select((places >= first) & (places < end), score, vec_splat(-INFINITY));
        vec_store(scores + i, score);
        most = vec_max(score, most);
    }
    const float largest = vec_largest(most), keep = exp_of(vec_splat(query->largest - largest))[0];
    if (drops) make_kept(tile, query, block, made);
    for (size_t i = from; i < to; i += VEC_LANES) {
        const vec weight = exp_of(vec_load(scores + i) - largest);
        vec_store(scores + i, drop_and_round(call, weight, drops ? made + i : NULL));
        total += weight;
    }
    query->largest = largest;
    query->total = query->total * keep + vec_sum(total);
    return keep;
}

/* For n_vectors of elements, from `first` on. */
VEC_INLINE void add_values(const band *b, const float *keep, size_t first, size_t n_vectors, size_t n_queries,
                           pd_dtype type) {
    const size_t size = pd_dtype_size(type), to = b->block->to;
    vec sums[MAX_BAND][4];
    VEC_UNROLL for (size_t i = 0; i < n_queries * n_vectors; i++) {
        size_t n = i / n_vectors, v = i % n_vectors;
        sums[n][v] = vec_load(b->sums + n * b->width + first + v * VEC_LANES) * keep[n];
    }
    for (size_t key = b->block->from; key < to; key++) {
        const char *values = b->values.base + b->values.offsets[key] + first * size;
        fetch_soon(b->next_keys.base + b->next_keys.offsets[key] + first * size, n_vectors * VEC_LANES * size);
        VEC_UNROLL for (size_t v = 0; v < n_vectors; v++) {
            vec value = vec_load_as(values + v * VEC_LANES * size, type);
            VEC_UNROLL for (size_t n = 0; n < n_queries; n++) {
                sums[n][v] = vec_fma(value, vec_splat(b->weights[n * BLOCK_KEYS + key]), sums[n][v]);
            }
        }
    }
    VEC_UNROLL for (size_t i = 0; i < n_queries * n_vectors; i++) {
        size_t n = i / n_vectors, v = i % n_vectors;
        vec_store(b->sums + n * b->width + first + v * VEC_LANES, sums[n][v]);
    }
}

VEC_INLINE void score_keys(const band *b, size_t n_queries, pd_dtype type) {
    for (size_t key = b->block->from / 4 * 4, to = b->block->to; key < to; key += 4)
        score_four_keys(b, key, n_queries, type);
}

VEC_INLINE void add_all_values(const band *b, const float *keep, size_t n_queries, pd_dtype type) {
    size_t i = 0, run = (size_t)4 * VEC_LANES;
    for (; i + run <= b->values.dim; i += run) add_values(b, keep, i, 4, n_queries, type);
    for (; i < b->values.dim; i += VEC_LANES) add_values(b, keep, i, 1, n_queries, type);
}

VEC_INLINE void attend_band(const band *b, size_t n_queries) {
    float keep[MAX_BAND];
    FOR_TYPE(b->keys.type, type, score_keys(b, n_queries, type))
    for (size_t n = 0; n < n_queries; n++)
        keep[n] = soften(b->tile, b->block, &b->queries[n], b->weights + n * BLOCK_KEYS);
    FOR_TYPE(b->values.type, type, add_all_values(b, keep, n_queries, type))
}

/* Makes a copy of the loops for each size of band. */
static void attend_any_band(band b, size_t n_queries) {
    if (n_queries == 1) attend_band(&b, 1);
    if (n_queries == 2) attend_band(&b, 2);
    if (n_queries == 3) attend_band(&b, 3);
    if (n_queries == 4 && MAX_BAND == 4) attend_band(&b, MAX_BAND);
}

static float *attend_few(pd_flash_tile *tile, float *scratch) {
    const pd_flash_call *call = tile->call;
    const size_t width = pd_flash_width(call->desc), n_queries = tile->n_queries;
    const size_t band_queries = PD_DIV_UP(n_queries, PD_DIV_UP(n_queries, MAX_BAND));
    band b = {.tile = tile, .width = width, .weights = take_floats(&scratch, (size_t)MAX_BAND * BLOCK_KEYS)};
    float *q = take_floats(&scratch, n_queries * width), *sums = take_floats(&scratch, n_queries * width);
    stage key_room, value_room;
    key_room.width = value_room.width = width;
    key_room.floats = take_floats(&scratch, BLOCK_KEYS * width);
    value_room.floats = take_floats(&scratch, BLOCK_KEYS * width);

    memset(sums, 0, n_queries * width * sizeof *sums);
    for (size_t n = 0; n < n_queries; n++) {
        tile->queries[n].largest = -FLT_MAX;
        tile->queries[n].total = 0;
        read_padded(q + n * width, &call->q, query_offset(tile, &call->q, n));
    }
    key_block blocks[2];
    bool more = locate_block(tile, tile->keys.first, &blocks[0]);
    for (size_t turn = 0; more; turn ^= 1) {
        const key_block *block = b.block = &blocks[turn];
        const size_t from = block->from / 4 * 4, to = PD_ROUND_UP(block->to, 4);
        more = locate_block(tile, block->base + BLOCK_KEYS, &blocks[turn ^ 1]);
        b.keys = b.next_keys = rows_of(&call->k, block->k_offsets, from, to, &key_room);
        b.values = rows_of(&call->v, block->v_offsets, from, to, &value_room);
        if (more && is_loadable(&call->k)) b.next_keys.offsets = blocks[turn ^ 1].k_offsets;
        for (size_t n = 0; n < n_queries; n += band_queries) {
            b.queries = tile->queries + n, b.q = q + n * width, b.sums = sums + n * width;
            attend_any_band(b, PD_MIN(band_queries, n_queries - n));
        }
    }
    return sums;
}

#endif
