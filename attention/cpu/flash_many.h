/* The flash loop for many queries. They lie across the lanes, which makes both products and the softmax lane-wise, for
 * any head size. A block is widened to float once and serves them all. */
#ifndef PD_ATTENTION_CPU_FLASH_MANY_H
#define PD_ATTENTION_CPU_FLASH_MANY_H

#include "attention/cpu/flash_block.h"

enum { PRODUCT_ROWS = VEC_REGISTERS / 4 };

VEC_INLINE void widen_rows(float *to, const char *pool, const key_block *block, uint32_t head_dim, pd_dtype type) {
    size_t size = pd_dtype_size(type), dim = pd_flash_padded_dim(head_dim), n_keys = block->n_keys;
    for (size_t key = 0; key < n_keys; key++, to += dim) {
        const char *from = pool + block->offsets[key];
        size_t i = 0;
        for (; i + VEC_LANES <= head_dim; i += VEC_LANES) vec_store(to + i, vec_load_as(from + i * size, type));
        if (i < head_dim) pd_to_f32(to + i, from + i * size, type, head_dim - i);
    }
}

static void widen_block(float *to, const char *pool, const key_block *block, const pd_kv_format *format) {
    switch (format->type) {
    case PD_F32: widen_rows(to, pool, block, format->head_dim, PD_F32); break;
    case PD_F16: widen_rows(to, pool, block, format->head_dim, PD_F16); break;
    case PD_BF16: widen_rows(to, pool, block, format->head_dim, PD_BF16); break;
    case PD_FP8_E4M3: widen_rows(to, pool, block, format->head_dim, PD_FP8_E4M3); break;
    }
}

/* out[i] = out[i] * keep + the sum over j of a[i * i_stride + j * j_stride] * b[j], for PRODUCT_ROWS values of i. The
 * rows of `out` and `b` are TILE_QUERIES wide. Without `keep`, `out` is not read. */
VEC_INLINE void multiply_across(float *out, const vec *keep, const float *a, size_t i_stride, size_t j_stride,
                                const float *b, size_t depth) {
    vec sums[PRODUCT_ROWS][2];
    VEC_UNROLL for (size_t i = 0; i < PRODUCT_ROWS; i++) {
        sums[i][0] = keep ? vec_load(out + i * TILE_QUERIES) * keep[0] : vec_splat(0);
        sums[i][1] = keep ? vec_load(out + i * TILE_QUERIES + VEC_LANES) * keep[1] : vec_splat(0);
    }
    for (size_t j = 0; j < depth; j++, a += j_stride, b += TILE_QUERIES) {
        vec first = vec_load(b), second = vec_load(b + VEC_LANES);
        VEC_UNROLL for (size_t i = 0; i < PRODUCT_ROWS; i++) {
            vec x = vec_splat(a[i * i_stride]);
            sums[i][0] = vec_fma(first, x, sums[i][0]);
            sums[i][1] = vec_fma(second, x, sums[i][1]);
        }
    }
    VEC_UNROLL for (size_t i = 0; i < PRODUCT_ROWS; i++) {
        vec_store(out + i * TILE_QUERIES, sums[i][0]);
        vec_store(out + i * TILE_QUERIES + VEC_LANES, sums[i][1]);
    }
}

typedef struct {
    vec_i32 first_key, end_key;
    vec largest, total;
} lane_queries;

/* Turns scores into weights, and returns the factor by which earlier weights have shrunk. */
static vec soften_across(const key_block *block, lane_queries *queries, float *scores) {
    lane_queries q = *queries;
    int32_t first = (int32_t)block->first_key;
    size_t n_keys = block->n_keys;
    vec largest = q.largest, total = vec_splat(0);
    for (size_t i = 0; i < n_keys; i++) {
        int32_t key = first + (int32_t)i;
        vec_i32 visible = (q.first_key <= key) & (q.end_key > key);
        vec score = vec_select(visible, vec_load(scores + i * TILE_QUERIES), vec_splat(-INFINITY));
        vec_store(scores + i * TILE_QUERIES, score);
        largest = vec_max(score, largest);
    }
    for (size_t i = 0; i < n_keys; i++) {
        vec weight = vec_exp(vec_load(scores + i * TILE_QUERIES) - largest);
        vec_store(scores + i * TILE_QUERIES, weight);
        total += weight;
    }
    vec keep = vec_exp(q.largest - largest);
    queries->largest = largest;
    queries->total = vec_fma(q.total, keep, total);
    return keep;
}

/* Products run on to a multiple of PRODUCT_ROWS, over stale scratch, into results that nothing reads. */
static void attend_many(pd_flash_tile *tile, float *scratch) {
    size_t head_dim = tile->format.head_dim, dim = pd_flash_padded_dim(tile->format.head_dim);
    float *q = scratch, *sums = q + dim * TILE_QUERIES; /* [element][query] */
    float *wide = sums + dim * TILE_QUERIES;            /* [key][element] */
    float *scores = wide + dim * BLOCK_KEYS;            /* [key][query] */
    lane_queries halves[2] = {{.largest = vec_splat(-FLT_MAX)}, {.largest = vec_splat(-FLT_MAX)}};
    memset(scratch, 0, 2 * dim * TILE_QUERIES * sizeof *scratch);
    for (size_t n = 0; n < tile->n_queries; n++) {
        const pd_flash_query *query = &tile->queries[n];
        halves[n / VEC_LANES].first_key[n % VEC_LANES] = query->first_key;
        halves[n / VEC_LANES].end_key[n % VEC_LANES] = query->end_key;
        for (size_t i = 0; i < head_dim; i++) q[i * TILE_QUERIES + n] = query->q[i] * tile->score_scale;
    }
    key_block block;
    for (uint32_t first = tile->first_key; locate_block(tile, first, &block); first += block.n_keys) {
        widen_block(wide, tile->layer->keys, &block, &tile->format);
        for (size_t key = 0; key < block.n_keys; key += PRODUCT_ROWS)
            multiply_across(scores + key * TILE_QUERIES, NULL, wide + key * dim, dim, 1, q, head_dim);
        vec keep[2] = {soften_across(&block, &halves[0], scores),
                       soften_across(&block, &halves[1], scores + VEC_LANES)};
        widen_block(wide, tile->layer->values, &block, &tile->format);
        for (size_t i = 0; i < head_dim; i += PRODUCT_ROWS)
            multiply_across(sums + i * TILE_QUERIES, keep, wide + i, 1, dim, scores, block.n_keys);
    }
    for (size_t n = 0; n < tile->n_queries; n++) {
        tile->queries[n].largest = halves[n / VEC_LANES].largest[n % VEC_LANES];
        tile->queries[n].total = halves[n / VEC_LANES].total[n % VEC_LANES];
        write_output(tile, &tile->queries[n], sums + n, TILE_QUERIES);
    }
}

#endif
