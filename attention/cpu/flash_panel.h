/* What the loops share that put queries across the lanes, which makes the softmax lane-wise. A panel is two vectors of
 * queries. */
#ifndef PD_ATTENTION_CPU_FLASH_PANEL_H
#define PD_ATTENTION_CPU_FLASH_PANEL_H

#include "attention/cpu/flash_scores.h"

#ifdef FLASH_AMX
#include "attention/cpu/flash_product_amx.h"
#else
#include "attention/cpu/flash_product.h"
#endif

enum { PANEL = 2 * VEC_LANES };

/* The lanes that these queries take. A sum over them may need a whole panel. */
static inline size_t columns_for(size_t n_queries) {
    return USES_AMX ? PD_ROUND_UP(n_queries, PANEL) : whole_vectors(n_queries);
}

/* A panel's queries, and the places of a block that they may see, widened to multiples of PRODUCT_ROWS. */
typedef struct {
    size_t first, n_queries, n_columns;
    size_t from, to;
    bool sees_all;
} panel;

static inline size_t round_down_to_rows(size_t place) { return place / PRODUCT_ROWS * PRODUCT_ROWS; }
static inline size_t round_up_to_rows(size_t place) { return PD_ROUND_UP(place, PRODUCT_ROWS); }

/* False if they see none. */
static bool meet(const pd_flash_tile *tile, size_t first, const key_block *block, panel *p) {
    const pd_flash_keys early = tile->queries[first].keys, late = query_at(tile, first + PANEL - 1)->keys;
    const int32_t from = PD_MAX(early.first - block->base, 0), to = PD_MIN(late.end - block->base, BLOCK_KEYS);
    if (from >= to) return false;
    const size_t n_queries = PD_MIN(tile->n_queries - first, (size_t)PANEL);
    *p = (panel){first, n_queries, columns_for(n_queries), round_down_to_rows(from), round_up_to_rows(to), false};
    p->sees_all = late.first <= block->base + (int32_t)p->from && early.end >= block->base + (int32_t)p->to;
    return true;
}

typedef struct {
    vec_i32 first, end;
} lane_keys;

static lane_keys keys_across(const pd_flash_tile *tile, size_t first) {
    lane_keys keys;
    for (size_t i = 0; i < VEC_LANES; i++) {
        keys.first[i] = query_at(tile, first + i)->keys.first;
        keys.end[i] = query_at(tile, first + i)->keys.end;
    }
    return keys;
}

VEC_INLINE vec hide_outside(vec score, lane_keys keys, int32_t key) {
    return vec_select((keys.first <= key) & (keys.end > key), score, vec_splat(-INFINITY));
}

/* The tile's rows of a tensor, for all its columns. */
static rows query_rows(const pd_flash_tile *tile, const pd_flash_tensor *tensor, int64_t *offsets, stage *room) {
    const size_t count = columns_for(tile->n_queries);
    for (size_t i = 0; i < count; i++) offsets[i] = query_offset(tile, tensor, i);
    return rows_of(tensor, offsets, 0, count, room);
}

/* Gives [panel][word][query], where a panel has room for `width` words. `spare` holds a panel's rows. */
static void pack_panels(float *out, size_t width, rows r, size_t n_queries, float *spare) {
    for (size_t first = 0; first < n_queries; first += PANEL, r.offsets += PANEL) {
        const size_t count = columns_for(PD_MIN(n_queries - first, (size_t)PANEL));
        pack_along(spare, width, r, 0, count);
        transpose(out + first * width, PANEL, spare, width, count, words_for(r.dim));
    }
}

static void clear_panels(float *panels, size_t width, size_t n_queries, size_t dim) {
    for (size_t first = 0; first < n_queries; first += PANEL)
        memset(panels + first * width, 0, whole_vectors(dim) * PANEL * sizeof *panels);
}

static void panels_to_rows(float *out, size_t width, const float *panels, size_t n_queries, size_t dim) {
    for (size_t first = 0; first < n_queries; first += PANEL)
        transpose(out + first * width, width, panels + first * width, PANEL, dim,
                  PD_MIN(n_queries - first, (size_t)PANEL));
}

/* out[key][query] = the sum over elements of keys[key], packed along, and the panel's queries. */
static void multiply_keys(float *out, const float *keys, size_t width, const float *queries, size_t dim,
                          const panel *p) {
    multiply((product){out, keys, queries, PANEL, width, 1, PANEL, words_for(dim), .adds = false}, p->from, p->to,
             p->n_columns);
}

/* A block's rows for add_weighted. AMX needs them as [element][word], which goes in the second half of `out`. */
enum { BLOCK_WORDS = BLOCK_KEYS / PER_WORD };

static void pack_block_across(float *out, size_t width, rows r, size_t from, size_t to) {
    pack_across(out, width, r, from, to);
    if (!USES_AMX) return;
    const size_t first = from / PER_WORD, count = (to - from) / PER_WORD;
    transpose(out + BLOCK_WORDS * width + first, BLOCK_WORDS, out + first * width, width, count, r.dim);
}

/* sums[element][query] grows by the sum over keys of rows[key][element] and weights[key][query], both packed across. */
VEC_INLINE void add_weighted(float *sums, const vec *keep, const float *packed, size_t width, const float *weights,
                             size_t dim, const panel *p) {
    const size_t first = p->from / PER_WORD, depth = (p->to - p->from) / PER_WORD;
    const size_t a_row = USES_AMX ? BLOCK_WORDS : 1, a_step = USES_AMX ? 1 : width;
    const float *a = packed + (USES_AMX ? BLOCK_WORDS * width : 0) + first * a_step;
    multiply((product){sums, a, weights + first * PANEL, PANEL, a_row, a_step, PANEL, depth, true, keep}, 0, dim,
             p->n_columns);
}

/* Gives [key][query]. */
static void make_across(float *out, row_maker *make, const pd_flash_tile *tile, const key_block *block,
                        const panel *p) {
    _Alignas(vec) float made[VEC_LANES * BLOCK_KEYS];
    for (size_t column = 0; column < p->n_columns; column += VEC_LANES) {
        for (size_t i = 0; i < VEC_LANES; i++)
            make(tile, query_at(tile, p->first + column + i), block, made + i * BLOCK_KEYS);
        transpose(out + column, PANEL, made, BLOCK_KEYS, VEC_LANES, BLOCK_KEYS);
    }
}

#endif
