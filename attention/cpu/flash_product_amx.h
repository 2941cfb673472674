/* A product in AMX's eight registers of 16 by 16 words: four of sums, two of `a` and two of `b`. */
#ifndef PD_ATTENTION_CPU_FLASH_PRODUCT_AMX_H
#define PD_ATTENTION_CPU_FLASH_PRODUCT_AMX_H

#include "attention/cpu/flash_words.h"

enum { SIDE = 16, PRODUCT_ROWS = 2 * SIDE };

#define AMX_LOAD(tile, from, stride) \
    __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #tile : : "r"(from), "r"((size_t)(stride)) : "memory")
#define AMX_STORE(tile, to, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,4)" : : "r"(to), "r"((size_t)(stride)) : "memory")
#define AMX_CLEAR(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define AMX_MULTIPLY_ADD(sums, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sums : :)

/* The thread may be the caller's, which has its own uses for the registers between two loops. */
static inline void begin_amx(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t n_rows[16];
    } shapes = {1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .n_rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

static inline void end_amx(void) { __asm__ volatile("tilerelease"); }

/* `tall` and `wide` double the rows and the columns. */
VEC_INLINE void multiply_in_registers(product p, size_t row, size_t column, bool tall, bool wide) {
    float *top = p.out + row * p.out_stride + column, *bottom = top + SIDE * p.out_stride;
    const float *a = p.a + row * p.a_row, *b = p.b + column;
    if (p.adds) {
        AMX_LOAD(0, top, p.out_stride);
        if (wide) AMX_LOAD(1, top + SIDE, p.out_stride);
        if (tall) AMX_LOAD(2, bottom, p.out_stride);
        if (tall && wide) AMX_LOAD(3, bottom + SIDE, p.out_stride);
    } else {
        AMX_CLEAR(0);
        AMX_CLEAR(1);
        AMX_CLEAR(2);
        AMX_CLEAR(3);
    }
    for (size_t j = 0; j < p.depth; j += SIDE, a += SIDE, b += SIDE * p.b_stride) {
        AMX_LOAD(4, a, p.a_row);
        AMX_LOAD(6, b, p.b_stride);
        AMX_MULTIPLY_ADD(0, 4, 6);
        if (wide) AMX_LOAD(7, b + SIDE, p.b_stride);
        if (wide) AMX_MULTIPLY_ADD(1, 4, 7);
        if (tall) AMX_LOAD(5, a + SIDE * p.a_row, p.a_row);
        if (tall) AMX_MULTIPLY_ADD(2, 5, 6);
        if (tall && wide) AMX_MULTIPLY_ADD(3, 5, 7);
    }
    AMX_STORE(0, top, p.out_stride);
    if (wide) AMX_STORE(1, top + SIDE, p.out_stride);
    if (tall) AMX_STORE(2, bottom, p.out_stride);
    if (tall && wide) AMX_STORE(3, bottom + SIDE, p.out_stride);
}

static void shrink_sums(product p, size_t from_row, size_t to_row, size_t n_columns) {
    for (size_t v = 0; v * VEC_LANES < n_columns; v++) {
        const vec keep = p.keep[v];
        if (!_mm512_cmpneq_ps_mask(keep, vec_splat(1))) continue;
        for (size_t row = from_row; row < to_row; row++) {
            float *sums = p.out + row * p.out_stride + v * VEC_LANES;
            vec_store(sums, vec_load(sums) * keep);
        }
    }
}

/* Rows and columns run on to whole vectors. a_step is 1. */
static void multiply(product p, size_t from_row, size_t to_row, size_t n_columns) {
    if (p.keep) shrink_sums(p, from_row, to_row, n_columns);
    for (size_t column = 0; column < n_columns; column += PRODUCT_ROWS)
        for (size_t row = from_row; row < to_row; row += PRODUCT_ROWS)
            multiply_in_registers(p, row, column, row + SIDE < to_row, column + SIDE < n_columns);
}

#endif
