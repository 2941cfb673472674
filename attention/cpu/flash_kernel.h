/* pd_flash_kernel.attend, for the instruction set of the including file.
 *
 * Keys pass in blocks, under a running softmax. A block is widened to float once and serves every query of the tile.
 * Many queries lie across the lanes, which makes both products and the softmax lane-wise. Too few to fill the lanes are
 * taken one at a time, with the head's elements across the lanes. */
#ifndef PD_ATTENTION_CPU_FLASH_KERNEL_H
#define PD_ATTENTION_CPU_FLASH_KERNEL_H

#include "attention/cpu/flash.h"
#include "base/math.h"
#include "device/cpu/vector.h"

#include <float.h>

enum { TILE_QUERIES = 2 * VEC_LANES, BLOCK_KEYS = PD_FLASH_BLOCK_KEYS, PRODUCT_ROWS = VEC_REGISTERS / 4 };

typedef struct {
    size_t dim;          /* padded */
    float *q, *sums;     /* many queries: [element][query]; few: [query][element] */
    float *scores;       /* many queries: [key][query]; few: [query][key] */
    float *block;        /* keys or values, [key][element] */
    uint32_t first, end; /* the block's keys */
} flash_state;

/* ---------------------------------------------------------------- reading the pool */

static const char *pool_row(const pd_flash_tile *tile, const void *pool, uint32_t key) {
    const pd_kv_format *f = &tile->format;
    size_t page = (size_t)tile->pages[key >> __builtin_ctz(f->page_tokens)];
    size_t row = (page * f->n_heads + tile->kv_head) * f->page_tokens + (key & (f->page_tokens - 1));
    return (const char *)pool + row * f->head_dim * pd_dtype_size(f->type);
}

VEC_INLINE void widen_rows(float *to, const char *from, const char *upcoming, size_t n_rows, size_t head_dim,
                           pd_dtype type) {
    size_t size = pd_dtype_size(type), dim = pd_flash_padded_dim((uint32_t)head_dim);
    if (dim == head_dim) {
        for (size_t i = 0; i < n_rows * dim; i += PD_FLASH_DIM_MULTIPLE) {
            __builtin_prefetch(upcoming + i * size, 0, 2);
            VEC_UNROLL for (size_t j = 0; j < PD_FLASH_DIM_MULTIPLE; j += VEC_LANES) {
                vec_store(to + i + j, vec_load_as(from + (i + j) * size, type));
            }
        }
        return;
    }
    for (size_t row = 0; row < n_rows; row++, to += dim, from += head_dim * size) {
        size_t i = 0;
        for (; i + VEC_LANES <= head_dim; i += VEC_LANES) vec_store(to + i, vec_load_as(from + i * size, type));
        pd_to_f32(to + i, from + i * size, type, head_dim - i);
        memset(to + head_dim, 0, (dim - head_dim) * sizeof *to);
    }
}

/* Pages lie anywhere, so the processor cannot foresee the next block; it is asked for on the way. */
static void widen_block(const pd_flash_tile *tile, const flash_state *s, const void *pool) {
    uint32_t page_tokens = tile->format.page_tokens, head_dim = tile->format.head_dim;
    for (uint32_t key = s->first, n; key < s->end; key += n) {
        n = PD_MIN(s->end - key, page_tokens - (key & (page_tokens - 1)));
        float *to = s->block + (key - s->first) * s->dim;
        const char *from = pool_row(tile, pool, key);
        const char *upcoming = key + BLOCK_KEYS < tile->end_key ? pool_row(tile, pool, key + BLOCK_KEYS) : from;
        switch (tile->format.type) {
        case PD_F32: widen_rows(to, from, upcoming, n, head_dim, PD_F32); break;
        case PD_F16: widen_rows(to, from, upcoming, n, head_dim, PD_F16); break;
        case PD_BF16: widen_rows(to, from, upcoming, n, head_dim, PD_BF16); break;
        case PD_FP8_E4M3: widen_rows(to, from, upcoming, n, head_dim, PD_FP8_E4M3); break;
        }
    }
}

static bool next_block(const pd_flash_tile *tile, flash_state *s) {
    s->first = s->end;
    s->end = PD_MIN((s->first / BLOCK_KEYS + 1) * BLOCK_KEYS, tile->end_key);
    return s->first < s->end;
}

static void write_output(const pd_flash_tile *tile, const pd_flash_query *query, const float *sums, size_t stride) {
    float gain = query->total == 0 ? 0 : tile->value_scale / query->total;
    for (size_t i = 0; i < tile->format.head_dim; i++) query->out[i] = sums[i * stride] * gain;
}

/* ---------------------------------------------------------------- many queries */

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
static vec soften_across(const flash_state *s, lane_queries *queries, float *scores) {
    lane_queries q = *queries;
    int32_t first = (int32_t)s->first;
    size_t n_keys = s->end - s->first;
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

static void attend_many(pd_flash_tile *tile, flash_state *s) {
    size_t head_dim = tile->format.head_dim;
    lane_queries halves[2] = {{.largest = vec_splat(-FLT_MAX)}, {.largest = vec_splat(-FLT_MAX)}};
    memset(s->q, 0, s->dim * TILE_QUERIES * sizeof *s->q);
    memset(s->sums, 0, s->dim * TILE_QUERIES * sizeof *s->sums);
    for (size_t n = 0; n < tile->n_queries; n++) {
        const pd_flash_query *query = &tile->queries[n];
        halves[n / VEC_LANES].first_key[n % VEC_LANES] = query->first_key;
        halves[n / VEC_LANES].end_key[n % VEC_LANES] = query->end_key;
        for (size_t i = 0; i < head_dim; i++) s->q[i * TILE_QUERIES + n] = query->q[i] * tile->score_scale;
    }
    while (next_block(tile, s)) {
        size_t n_keys = s->end - s->first;
        widen_block(tile, s, tile->layer->keys);
        for (size_t key = 0; key < n_keys; key += PRODUCT_ROWS)
            multiply_across(s->scores + key * TILE_QUERIES, NULL, s->block + key * s->dim, s->dim, 1, s->q, head_dim);
        vec keep[2] = {soften_across(s, &halves[0], s->scores), soften_across(s, &halves[1], s->scores + VEC_LANES)};
        widen_block(tile, s, tile->layer->values);
        for (size_t i = 0; i < head_dim; i += PRODUCT_ROWS)
            multiply_across(s->sums + i * TILE_QUERIES, keep, s->block + i, 1, s->dim, s->scores, n_keys);
    }
    for (size_t n = 0; n < tile->n_queries; n++) {
        tile->queries[n].largest = halves[n / VEC_LANES].largest[n % VEC_LANES];
        tile->queries[n].total = halves[n / VEC_LANES].total[n % VEC_LANES];
        write_output(tile, &tile->queries[n], s->sums + n, TILE_QUERIES);
    }
}

/* ---------------------------------------------------------------- few queries */

VEC_INLINE vec score_keys(const float *q, const float *keys, size_t dim) {
    vec sums[VEC_LANES];
    VEC_UNROLL for (size_t key = 0; key < VEC_LANES; key++) sums[key] = vec_splat(0);
    for (size_t i = 0; i < dim; i += VEC_LANES) {
        vec x = vec_load(q + i);
        VEC_UNROLL for (size_t key = 0; key < VEC_LANES; key++) {
            sums[key] = vec_fma(x, vec_load(keys + key * dim + i), sums[key]);
        }
    }
    return vec_sum_each(sums);
}

/* Fills `weights`, and returns the factor by which earlier weights have shrunk. */
static float weigh_keys(const flash_state *s, pd_flash_query *query, const float *q, float *weights) {
    size_t n_keys = s->end - s->first;
    int32_t from = query->first_key - (int32_t)s->first;
    int32_t to = PD_MIN(query->end_key, (int32_t)s->end) - (int32_t)s->first;
    vec most = vec_splat(query->largest), total = vec_splat(0);
    for (size_t i = 0; i < n_keys; i += VEC_LANES) {
        vec_i32 keys = vec_lane_numbers() + (int32_t)i;
        vec scores = score_keys(q, s->block + i * s->dim, s->dim);
        scores = vec_select((keys >= from) & (keys < to), scores, vec_splat(-INFINITY));
        vec_store(weights + i, scores);
        most = vec_max(scores, most);
    }
    float largest = vec_largest(most), keep = vec_exp(vec_splat(query->largest - largest))[0];
    for (size_t i = 0; i < n_keys; i += VEC_LANES) {
        vec weight = vec_exp(vec_load(weights + i) - largest);
        vec_store(weights + i, weight);
        total += weight;
    }
    query->largest = largest;
    query->total = query->total * keep + vec_sum(total);
    return keep;
}

/* Adds to as many runs of n_vectors as fit from element `i` on, and returns where they end. */
VEC_INLINE size_t add_value_runs(const flash_state *s, float *out, float keep, const float *weights, size_t i,
                                 size_t n_vectors) {
    for (; i + n_vectors * VEC_LANES <= s->dim; i += n_vectors * VEC_LANES) {
        vec sums[8];
        VEC_UNROLL for (size_t v = 0; v < n_vectors; v++) sums[v] = vec_load(out + i + v * VEC_LANES) * keep;
        const float *values = s->block + i;
        for (size_t key = 0; key < s->end - s->first; key++, values += s->dim) {
            vec weight = vec_splat(weights[key]);
            VEC_UNROLL for (size_t v = 0; v < n_vectors; v++) {
                sums[v] = vec_fma(weight, vec_load(values + v * VEC_LANES), sums[v]);
            }
        }
        VEC_UNROLL for (size_t v = 0; v < n_vectors; v++) vec_store(out + i + v * VEC_LANES, sums[v]);
    }
    return i;
}

static void add_values(const flash_state *s, float *out, float keep, const float *weights) {
    size_t done = add_value_runs(s, out, keep, weights, 0, 8);
    done = add_value_runs(s, out, keep, weights, done, 4);
    add_value_runs(s, out, keep, weights, done, 1);
}

static void attend_few(pd_flash_tile *tile, flash_state *s) {
    size_t head_dim = tile->format.head_dim, n_queries = tile->n_queries;
    memset(s->q, 0, s->dim * n_queries * sizeof *s->q);
    memset(s->sums, 0, s->dim * n_queries * sizeof *s->sums);
    for (size_t n = 0; n < n_queries; n++) {
        pd_flash_query *query = &tile->queries[n];
        query->largest = -FLT_MAX;
        query->total = 0;
        for (size_t i = 0; i < head_dim; i++) s->q[n * s->dim + i] = query->q[i] * tile->score_scale;
    }
    while (next_block(tile, s)) {
        float keep[TILE_QUERIES];
        widen_block(tile, s, tile->layer->keys);
        for (size_t n = 0; n < n_queries; n++)
            keep[n] = weigh_keys(s, &tile->queries[n], s->q + n * s->dim, s->scores + n * BLOCK_KEYS);
        widen_block(tile, s, tile->layer->values);
        for (size_t n = 0; n < n_queries; n++) add_values(s, s->sums + n * s->dim, keep[n], s->scores + n * BLOCK_KEYS);
    }
    for (size_t n = 0; n < n_queries; n++) write_output(tile, &tile->queries[n], s->sums + n * s->dim, 1);
}

static void attend(pd_flash_tile *tile, float *scratch) {
    flash_state s = {.dim = pd_flash_padded_dim(tile->format.head_dim), .q = scratch, .end = tile->first_key};
    s.sums = s.q + s.dim * TILE_QUERIES;
    s.block = s.sums + s.dim * TILE_QUERIES;
    s.scores = s.block + s.dim * BLOCK_KEYS;
    if (tile->n_queries > VEC_LANES)
        attend_many(tile, &s);
    else
        attend_few(tile, &s);
}

#endif
