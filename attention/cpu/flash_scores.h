/* What happens to scores between the products: biases, masks, the exponential, dropout and FP8's rounding. */
#ifndef PD_ATTENTION_CPU_FLASH_SCORES_H
#define PD_ATTENTION_CPU_FLASH_SCORES_H

#include "attention/cpu/flash_rows.h"

#include <float.h>

/* Fills a value for each place of a block. Those of places that hold no key are finite and mean nothing. */
typedef void row_maker(const pd_flash_tile *tile, const pd_flash_query *query, const key_block *block, float *row);

/* As vec_exp, for arguments that cannot overflow. */
#if VEC_LANES == 16
VEC_INLINE vec exp_of(vec x) {
    const vec power = x * (float)M_LOG2E, whole = _mm512_roundscale_ps(power, _MM_FROUND_NO_EXC), rest = power - whole;
    vec series = vec_fma(rest, vec_splat(1.32647272e-3F), vec_splat(9.67151265e-3F));
    series = vec_fma(series, rest, vec_splat(5.55073374e-2F));
    series = vec_fma(series, rest, vec_splat(2.40222421e-1F));
    series = vec_fma(series, rest, vec_splat(6.93146978e-1F));
    series = vec_fma(series, rest, vec_splat(1));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, vec_splat(-80), _CMP_NLT_UQ), series, whole);
}
#else
VEC_INLINE vec exp_of(vec x) { return vec_exp(x); }
#endif

/* To the nearest value that the type holds, saturating. Adding `lift` pushes the spare bits out of a float. */
VEC_INLINE vec round_to_fp8(vec x, pd_sdpa_type type) {
    const bool e4m3 = type == PD_SDPA_FP8_E4M3;
    x = vec_min(vec_splat(pd_flash_fp8_max(type)), vec_max(vec_splat(-pd_flash_fp8_max(type)), x));
    const vec binade = (vec)((vec_i32)vec_max(vec_abs(x), vec_splat(e4m3 ? 0x1p-6F : 0x1p-14F)) & 0x7f800000);
    const vec lift = binade * (e4m3 ? 0x1.8p20F : 0x1.8p21F);
    return x + lift - lift;
}

/* A weight as the product with the values takes it. `kept` is NULL without dropout, whose scale comes later. */
VEC_INLINE vec drop_and_round(const pd_flash_call *call, vec weight, const float *kept) {
    if (kept) weight *= vec_load(kept);
    return call->rounds ? round_to_fp8(weight * call->weights.scale, call->desc->type) : weight;
}

/* An addend of -infinity hides its key whatever the score. */
VEC_INLINE vec add_to_score(vec score, vec addend) { return vec_select(addend == -INFINITY, addend, score + addend); }

/* In elements, of the query's score for `key`. */
static inline int64_t grid_offset(const int64_t strides[4], const pd_flash_tile *tile, const pd_flash_query *query,
                                  size_t key) {
    return tile->seq.index * strides[0] + query->head * strides[1] + query->token * strides[2] +
           (int64_t)key * strides[3];
}

/* Sets the row to `value` where the grid holds 0. */
static void overwrite_zeros(float *restrict row, float value, const uint8_t *restrict bytes, const pd_sdpa_grid *grid,
                            const pd_flash_tile *tile, const pd_flash_query *query, const key_block *block) {
    const size_t stride = grid->strides[3];
    bytes += grid_offset(grid->strides, tile, query, block->base);
    if (stride == 1 && block->to - block->from == BLOCK_KEYS) /* the compiler makes vectors of this one */
        for (size_t i = 0; i < BLOCK_KEYS; i++) row[i] = bytes[i] ? row[i] : value;
    else
        for (size_t i = block->from; i < block->to; i++) row[i] = bytes[i * stride] ? row[i] : value;
}

/* A row_maker for what joins the scaled scores. */
static void make_addends(const pd_flash_tile *tile, const pd_flash_query *query, const key_block *block, float *row) {
    const pd_sdpa_desc *d = tile->call->desc;
    const pd_sdpa_args *args = tile->call->args;
    for (size_t i = 0; i < BLOCK_KEYS; i += VEC_LANES) vec_store(row + i, vec_splat(0));
    if (args->bias) {
        const int64_t size = (int64_t)pd_sdpa_type_size(d->bias_type);
        const int64_t stride = d->bias.strides[3] * size;
        const char *first = (const char *)args->bias + grid_offset(d->bias.strides, tile, query, block->base) * size;
        read_row(row + block->from, first + block->from * stride, d->bias_type, stride, block->to - block->from);
        /* A tile reads more rows side by side than the processor can follow. */
        for (int64_t at = 0; at < BLOCK_KEYS * size && stride == size; at += CACHE_LINE)
            fetch_soon(first + BLOCK_KEYS * size + at, 1);
    }
    if (d->alibi) {
        vec_i32 distance = vec_lane_numbers() + (block->base - (query->token + tile->seq.diagonal));
        for (size_t i = 0; i < BLOCK_KEYS; i += VEC_LANES, distance += VEC_LANES)
            vec_store(row + i, vec_load(row + i) - query->slope * vec_abs(__builtin_convertvector(distance, vec)));
    }
    if (args->mask) overwrite_zeros(row, -INFINITY, args->mask, &d->mask, tile, query, block);
}

/* ---------------------------------------------------------------- dropout */

enum { PHILOX_COUNTERS = BLOCK_KEYS / 4 };

/* Philox4x32-10 (Salmon et al., SC 2011) on neighbouring counters. `first` is a multiple of their number. */
static void draw_philox(uint64_t seed, uint64_t offset, uint64_t first, uint32_t words[4][PHILOX_COUNTERS]) {
    for (uint32_t i = 0; i < PHILOX_COUNTERS; i++) {
        words[0][i] = (uint32_t)offset, words[1][i] = offset >> 32;
        words[2][i] = (uint32_t)first + i, words[3][i] = first >> 32;
    }
    uint32_t key0 = (uint32_t)seed, key1 = seed >> 32;
    for (int round = 0; round < 10; round++, key0 += 0x9e3779b9, key1 += 0xbb67ae85)
        for (size_t i = 0; i < PHILOX_COUNTERS; i++) {
            const uint64_t a = (uint64_t)words[0][i] * 0xd2511f53U, b = (uint64_t)words[2][i] * 0xcd9e8d57U;
            words[0][i] = (uint32_t)(b >> 32) ^ words[1][i] ^ key0, words[1][i] = (uint32_t)b;
            words[2][i] = (uint32_t)(a >> 32) ^ words[3][i] ^ key1, words[3][i] = (uint32_t)a;
        }
}

/* A row_maker: 1 for a weight that is kept, and 0 for one that is dropped. */
static void make_kept(const pd_flash_tile *tile, const pd_flash_query *query, const key_block *block, float *row) {
    const pd_sdpa_desc *d = tile->call->desc;
    const pd_sdpa_args *args = tile->call->args;
    if (d->dropout == PD_SDPA_DROPOUT_GIVEN) {
        for (size_t i = 0; i < BLOCK_KEYS; i += VEC_LANES) vec_store(row + i, vec_splat(1));
        overwrite_zeros(row, 0, args->dropout_mask, &d->dropout_mask, tile, query, block);
        return;
    }
    const uint64_t line = ((uint64_t)tile->seq.index * d->q_heads + query->head) * d->q_len + query->token;
    const uint64_t number = line * PD_DIV_UP(d->kv_len, BLOCK_KEYS) + block->base / BLOCK_KEYS;
    const uint32_t threshold = (uint32_t)(d->dropout_probability * 0x1p32);
    uint32_t words[4][PHILOX_COUNTERS];
    draw_philox(*args->seed, *args->offset, number * PHILOX_COUNTERS, words);
    for (size_t i = 0; i < BLOCK_KEYS; i += VEC_LANES) {
        const vec_u32 drawn = (vec_u32)vec_load(&words[i / PHILOX_COUNTERS][i % PHILOX_COUNTERS]);
        vec_store(row + i, vec_select(drawn >= threshold, vec_splat(1), vec_splat(0)));
    }
    if (args->dropout_dump)
        memcpy(args->dropout_dump + line * d->kv_len + block->base + block->from, row + block->from,
               (block->to - block->from) * sizeof *row);
}

#endif
