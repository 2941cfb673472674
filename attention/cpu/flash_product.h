/* A product in vector registers. */
#ifndef PD_ATTENTION_CPU_FLASH_PRODUCT_H
#define PD_ATTENTION_CPU_FLASH_PRODUCT_H

#include "attention/cpu/flash_words.h"

enum { PRODUCT_ROWS = VEC_REGISTERS / 4 };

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
    for (; column + VEC_LANES < n_columns; column += (size_t)2 * VEC_LANES)
        for (size_t row = from_row; row < to_row; row += PRODUCT_ROWS) multiply_in_registers(p, row, column, 2);
    if (column < n_columns)
        for (size_t row = from_row; row < to_row; row += PRODUCT_ROWS) multiply_in_registers(p, row, column, 1);
}

#endif
