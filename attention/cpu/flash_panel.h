/* Products of matrices for the loops that put queries across the lanes, which makes the softmax lane-wise.
 *
 * A panel is two vectors of queries. Factors are 32-bit words, kept in arrays of floats: a word is one float, or, if
 * the including file defines FLASH_BF16_PAIRS, two bfloat16 that are neighbours in the sum. Rows are packed `along` for
 * a sum over their elements, and `across` for a sum over the rows. */
#ifndef PD_ATTENTION_CPU_FLASH_PANEL_H
#define PD_ATTENTION_CPU_FLASH_PANEL_H

#include "attention/cpu/flash_scores.h"

enum { PANEL = 2 * VEC_LANES, MAX_PANELS = TILE_QUERIES / PANEL, PRODUCT_ROWS = VEC_REGISTERS / 4 };

/* ---------------------------------------------------------------- words */

#ifdef FLASH_BF16_PAIRS
enum { PER_WORD = 2 };

/* Spelt in assembly, so that this file needs no flags beyond those of AVX-512. */
VEC_INLINE vec multiply_add(vec sum, const float *word, vec words) {
    int32_t bits;
    memcpy(&bits, word, sizeof bits);
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(words), "v"(_mm512_set1_epi32(bits)));
    return sum;
}

VEC_INLINE vec words_across(const vec v[PER_WORD]) {
    static const uint16_t order[] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                     8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    __m512i halves;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(v[0]), "v"(v[1]));
    return (vec)_mm512_permutexvar_epi16(_mm512_loadu_si512(order), halves);
}

VEC_INLINE void store_along(float *to, vec v) {
    __m256i halves;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(v));
    _mm256_storeu_si256((__m256i *)to, halves);
}
#else
enum { PER_WORD = 1 };

VEC_INLINE vec multiply_add(vec sum, const float *word, vec words) { return vec_fma(words, vec_splat(*word), sum); }
VEC_INLINE vec words_across(const vec v[PER_WORD]) { return v[0]; }
VEC_INLINE void store_along(float *to, vec v) { vec_store(to, v); }
#endif

static inline size_t words_for(size_t count) { return PD_DIV_UP(count, PER_WORD); }

VEC_INLINE void pack_row_along(float *to, const char *row, size_t dim, pd_dtype type) {
    for (size_t i = 0; i < dim; i += VEC_LANES) {
        if (PER_WORD == 2 && type == PD_BF16)
            memcpy(to + i / 2, row + 2 * i, sizeof(vec) / 2);
        else
            store_along(to + i / PER_WORD, load_elements(row + i * pd_dtype_size(type), type));
    }
}

static void pack_along(float *out, size_t width, rows r, size_t from, size_t to) {
    FOR_TYPE(r.type, type,
             for (size_t i = from; i < to; i++) pack_row_along(out + i * width, r.base + r.offsets[i], r.dim, type))
}

VEC_INLINE void pack_rows_across(float *to, const char *first, const char *last, size_t dim, pd_dtype type) {
    for (size_t i = 0, size = pd_dtype_size(type); i < dim; i += VEC_LANES) {
        if (PER_WORD == 2 && type == PD_BF16)
            vec_store(to + i, (vec)(vec_load_u16(first + i * size) | vec_load_u16(last + i * size) << 16));
        else
            vec_store(to + i, words_across((vec[]){load_elements(first + i * size, type),
                                                   load_elements(last + i * size, type)}));
    }
}

static void pack_across(float *out, size_t width, rows r, size_t from, size_t to) {
    FOR_TYPE(r.type, type,
             for (size_t i = from; i < to; i += PER_WORD) pack_rows_across(
                 out + i / PER_WORD * width, r.base + r.offsets[i], r.base + r.offsets[i + PER_WORD - 1], r.dim, type))
}

/* ---------------------------------------------------------------- matrices */

#define ZIP_4(i) (i), (i) + VEC_LANES, (i) + 1, (i) + 1 + VEC_LANES
#if VEC_LANES == 16
#define ZIP(i) ZIP_4(i), ZIP_4((i) + 2), ZIP_4((i) + 4), ZIP_4((i) + 6)
#elif VEC_LANES == 8
#define ZIP(i) ZIP_4(i), ZIP_4((i) + 2)
#else
#define ZIP(i) ZIP_4(i)
#endif

/* Interleaving the two halves of a square, once for each bit of a row's number, exchanges rows and columns. */
static void transpose_square(float *to, size_t to_stride, const float *from, size_t from_stride) {
    vec v[VEC_LANES], zipped[VEC_LANES];
    VEC_UNROLL for (size_t i = 0; i < VEC_LANES; i++) v[i] = vec_load(from + i * from_stride);
    VEC_UNROLL for (size_t bit = 1; bit < VEC_LANES; bit *= 2) {
        VEC_UNROLL for (size_t i = 0; i < VEC_LANES / 2; i++) {
            zipped[2 * i] = __builtin_shufflevector(v[i], v[i + VEC_LANES / 2], ZIP(0));
            zipped[2 * i + 1] = __builtin_shufflevector(v[i], v[i + VEC_LANES / 2], ZIP(VEC_LANES / 2));
        }
        VEC_UNROLL for (size_t i = 0; i < VEC_LANES; i++) v[i] = zipped[i];
    }
    VEC_UNROLL for (size_t i = 0; i < VEC_LANES; i++) vec_store(to + i * to_stride, v[i]);
}

/* Both sizes are those of `from`, and run on to whole vectors. */
static void transpose(float *to, size_t to_stride, const float *from, size_t from_stride, size_t n_rows,
                      size_t n_columns) {
    for (size_t i = 0; i < n_rows; i += VEC_LANES)
        for (size_t j = 0; j < n_columns; j += VEC_LANES)
            transpose_square(to + j * to_stride + i, to_stride, from + i * from_stride + j, from_stride);
}

/* out[i] becomes, or grows by, the sum over j below `depth` of a[i * a_row + j * a_step] times the row b[j]. */
typedef struct {
    float *out;
    const float *a, *b;
    size_t out_stride, a_row, a_step, b_stride, depth;
    bool adds;
    const vec *keep; /* if not NULL, multiplies the columns of `out` first */
} product;

VEC_INLINE void multiply_in_registers(product p, size_t row, size_t column, size_t n_vectors) {
    float *out = p.out + row * p.out_stride + column;
    const float *a = p.a + row * p.a_row, *b = p.b + column;
    vec sums[PRODUCT_ROWS][2];
    VEC_UNROLL for (size_t k = 0; k < PRODUCT_ROWS * n_vectors; k++) {
        const size_t i = k / n_vectors, v = k % n_vectors;
        sums[i][v] = p.adds ? vec_load(out + i * p.out_stride + v * VEC_LANES) : vec_splat(0);
        if (p.keep) sums[i][v] *= p.keep[v];
    }
    for (size_t j = 0; j < p.depth; j++, a += p.a_step, b += p.b_stride) {
        VEC_UNROLL for (size_t k = 0; k < PRODUCT_ROWS * n_vectors; k++) {
            const size_t i = k / n_vectors, v = k % n_vectors;
            sums[i][v] = multiply_add(sums[i][v], a + i * p.a_row, vec_load(b + v * VEC_LANES));
        }
    }
    VEC_UNROLL for (size_t k = 0; k < PRODUCT_ROWS * n_vectors; k++) {
        const size_t i = k / n_vectors, v = k % n_vectors;
        vec_store(out + i * p.out_stride + v * VEC_LANES, sums[i][v]);
    }
}

/* Rows run on to a multiple of PRODUCT_ROWS, and columns to whole vectors. */
VEC_INLINE void multiply(product p, size_t from_row, size_t to_row, size_t n_columns) {
    size_t column = 0;
    for (; column + VEC_LANES < n_columns; column += PANEL)
        for (size_t row = from_row; row < to_row; row += PRODUCT_ROWS) multiply_in_registers(p, row, column, 2);
    if (column < n_columns)
        for (size_t row = from_row; row < to_row; row += PRODUCT_ROWS) multiply_in_registers(p, row, column, 1);
}

/* ---------------------------------------------------------------- panels */

/* A panel's queries, and the places of a block that they may see, widened to multiples of PRODUCT_ROWS. */
typedef struct {
    size_t first, n_queries;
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
    *p = (panel){first, PD_MIN(tile->n_queries - first, (size_t)PANEL), round_down_to_rows(from), round_up_to_rows(to),
                 false};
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

/* The tile's rows of a tensor, up to a whole vector of queries. */
static rows query_rows(const pd_flash_tile *tile, const pd_flash_tensor *tensor, int64_t *offsets, stage *room) {
    const size_t count = whole_vectors(tile->n_queries);
    for (size_t i = 0; i < count; i++) offsets[i] = query_offset(tile, tensor, i);
    return rows_of(tensor, offsets, 0, count, room);
}

/* Gives [panel][word][query], where a panel has room for `width` words. `spare` holds a panel's rows. */
static void pack_panels(float *out, size_t width, rows r, size_t n_queries, float *spare) {
    for (size_t first = 0; first < n_queries; first += PANEL, r.offsets += PANEL) {
        const size_t count = whole_vectors(PD_MIN(n_queries - first, (size_t)PANEL));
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
             p->n_queries);
}

/* sums[element][query] grows by the sum over keys of rows[key][element] and weights[key][query], both packed across. */
VEC_INLINE void add_weighted(float *sums, const vec *keep, const float *packed, size_t width, const float *weights,
                             size_t dim, const panel *p) {
    const size_t first = p->from / PER_WORD, depth = (p->to - p->from) / PER_WORD;
    multiply(
        (product){sums, packed + first * width, weights + first * PANEL, PANEL, 1, width, PANEL, depth, true, keep}, 0,
        dim, p->n_queries);
}

/* Gives [key][query]. */
static void make_across(float *out, row_maker *make, const pd_flash_tile *tile, const key_block *block,
                        const panel *p) {
    _Alignas(vec) float made[VEC_LANES * BLOCK_KEYS];
    for (size_t column = 0; column < p->n_queries; column += VEC_LANES) {
        for (size_t i = 0; i < VEC_LANES; i++)
            make(tile, query_at(tile, p->first + column + i), block, made + i * BLOCK_KEYS);
        transpose(out + column, PANEL, made, BLOCK_KEYS, VEC_LANES, BLOCK_KEYS);
    }
}

#endif
