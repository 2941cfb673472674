/* pd_cpu_kernels.multiply, for the instruction set of the including file. */
#ifndef PD_DEVICE_CPU_PRODUCT_KERNEL_H
#define PD_DEVICE_CPU_PRODUCT_KERNEL_H

#include "base/math.h"
#include "device/cpu/kernels.h"
#include "device/cpu/vector.h"

enum {
    /* A panel is one vector of columns from each half of a strip. */
    STRIP_PANELS = PD_HALF_COLUMNS / VEC_LANES,
    /* Three quarters of the registers hold sums, two for each row and panel. */
    MAX_TILE_ROWS = VEC_LANES == 4 ? 4 : VEC_REGISTERS * 3 / 8,
};

typedef vec strip_sums[MAX_TILE_ROWS][2][STRIP_PANELS];

VEC_INLINE vec times_sigmoid(vec x, vec of) { return x / (1.0F + vec_exp(-of)); }

/* By the approximation of erfc in Abramowitz and Stegun, 7.1.26, which is within 1.5e-7. */
VEC_INLINE vec gelu_erf(vec x) {
    vec z = vec_abs(x) * (float)M_SQRT1_2, t = 1.0F / (1.0F + 0.3275911F * z);
    vec series = t * (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
    vec tail = 0.5F * series * vec_exp(-z * z);
    return x * vec_select(x < 0.0F, tail, 1.0F - tail);
}

VEC_INLINE vec activate(vec x, pd_activation activation) {
    switch (activation) {
    case PD_ACT_SILU: return times_sigmoid(x, x);
    case PD_ACT_GELU_TANH: return times_sigmoid(x, (float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715F * x * x * x));
    case PD_ACT_GELU_ERF: return gelu_erf(x);
    case PD_ACT_RELU: return vec_max(vec_splat(0), x);
    default: return x;
    }
}

static void finish_tile(const pd_cpu_tile *tile, const vec *sums) {
    const pd_linear_op op = *tile->op;
    const pd_matrix m = *op.matrix;
    const float *bias = m.bias && op.mode != PD_OUT_LOGITS ? m.bias + (size_t)tile->strip * PD_STRIP_COLUMNS : NULL;
    pd_activation activation = op.mode == PD_OUT_STORE ? op.activation : PD_ACT_NONE;
    size_t n_vectors = PD_STRIP_COLUMNS / VEC_LANES, n_results = m.gated ? STRIP_PANELS : n_vectors;
    size_t output = tile->strip * n_results * VEC_LANES;
    for (size_t v = 0; v < n_results && output < m.n_outputs; v++, output += VEC_LANES) {
        vec first_bias = bias ? vec_load(bias + v * VEC_LANES) : vec_splat(0);
        vec up_bias = bias && m.gated ? vec_load(bias + v * VEC_LANES + PD_HALF_COLUMNS) : vec_splat(0);
        float *out = (float *)op.out + (size_t)tile->first_row * m.n_outputs + output;
        for (size_t row = 0; row < tile->n_rows; row++, out += m.n_outputs) {
            vec y = activate(sums[row * n_vectors + v] + first_bias, activation);
            if (m.gated) y *= sums[row * n_vectors + v + STRIP_PANELS] + up_bias;
            if (op.mode == PD_OUT_ADD) y += vec_load_some(out, m.n_outputs - output, 0);
            vec_store_some(out, m.n_outputs - output, y);
        }
    }
}

VEC_INLINE vec load_weights(const char *from, size_t panel, size_t half, pd_dtype type) {
    size_t column = half * PD_HALF_COLUMNS + panel * VEC_LANES;
    if (type == PD_FP8_E4M3) return vec_load_small_fp8(from + column);
    if (type != PD_BF16) return vec_load_as(from + column * pd_dtype_size(type), type);
    vec_u32 pairs = (vec_u32)vec_load(from + panel * sizeof(vec));
    return (vec)(half ? pairs & 0xffff0000U : pairs << 16);
}

/* One input of each row, times its weights in one panel. */
VEC_INLINE void add_products(vec sums[][2], const char *weights, size_t panel, const float *in, size_t n_rows,
                             pd_dtype type) {
    vec first = load_weights(weights, panel, 0, type), second = load_weights(weights, panel, 1, type);
    VEC_UNROLL for (size_t row = 0; row < n_rows; row++) {
        vec x = vec_splat(in[row * PD_RUN_INPUTS]);
        sums[row][0] = vec_fma(first, x, sums[row][0]);
        sums[row][1] = vec_fma(second, x, sums[row][1]);
    }
}

/* A scale costs one product for a whole span, because it is applied to the span's sum. */
VEC_INLINE void keep_sum(const pd_cpu_tile *tile, vec *total, vec sum, size_t span, size_t column, pd_dtype type) {
    if (type == PD_FP8_E4M3) {
        const pd_matrix *m = tile->op->matrix;
        vec scale = vec_load(m->scales + ((size_t)tile->strip * m->n_spans + span) * PD_STRIP_COLUMNS + column);
        sum = vec_fma(sum, scale * VEC_FP8_GAIN, span ? *total : vec_splat(0));
    }
    *total = sum;
}

VEC_INLINE void multiply_panels(const pd_cpu_tile *tile, strip_sums out, size_t first_panel, size_t n_panels,
                                size_t n_rows, pd_dtype type) {
    const pd_matrix *m = tile->op->matrix;
    size_t step = PD_STRIP_COLUMNS * pd_dtype_size(type);
    const char *weights = m->strips + tile->strip * m->strip_bytes;
    const char *upcoming = tile->upcoming + first_panel * tile->upcoming_bytes / STRIP_PANELS;
    size_t upcoming_step = (tile->upcoming_bytes * n_panels / STRIP_PANELS + m->padded_inputs - 1) / m->padded_inputs;

    for (size_t span = 0; span < (type == PD_FP8_E4M3 ? m->n_spans : 1); span++) {
        vec sums[MAX_TILE_ROWS][2]; /* by panel, then row */
        VEC_UNROLL for (size_t i = 0; i < n_panels * n_rows; i++) sums[i][0] = sums[i][1] = vec_splat(0);
        const float *end = tile->in + PD_MIN((span + 1) * m->span_inputs, m->padded_inputs) * n_rows;
        for (const float *run = tile->in + span * m->span_inputs * n_rows; run < end; run += PD_RUN_INPUTS * n_rows) {
            for (const float *in = run; in < run + PD_RUN_INPUTS; in++, weights += step, upcoming += upcoming_step) {
                __builtin_prefetch(upcoming, 0, 2);
                VEC_UNROLL for (size_t panel = 0; panel < n_panels; panel++)
                    add_products(sums + panel * n_rows, weights, first_panel + panel, in, n_rows, type);
            }
        }
        VEC_UNROLL for (size_t i = 0; i < n_panels * n_rows; i++) {
            size_t panel = first_panel + i / n_rows;
            keep_sum(tile, &out[i % n_rows][0][panel], sums[i][0], span, panel * VEC_LANES, type);
            keep_sum(tile, &out[i % n_rows][1][panel], sums[i][1], span, PD_HALF_COLUMNS + panel * VEC_LANES, type);
        }
    }
}

/* Few rows take the whole strip at once, which gives them enough independent sums to hide the latency of each. */
VEC_INLINE void multiply_rows(const pd_cpu_tile *tile, strip_sums out, size_t n_rows, pd_dtype type) {
    if (n_rows > MAX_TILE_ROWS || n_rows != tile->n_rows) return;
    size_t n_panels = n_rows * STRIP_PANELS < MAX_TILE_ROWS ? STRIP_PANELS : 1;
    for (size_t panel = 0; panel < STRIP_PANELS; panel += n_panels)
        multiply_panels(tile, out, panel, n_panels, n_rows, type);
}

/* Makes a copy of the loop for each count of rows. */
VEC_INLINE void multiply_type(const pd_cpu_tile *tile, strip_sums out, pd_dtype type) {
    multiply_rows(tile, out, 1, type);
    multiply_rows(tile, out, 2, type);
    multiply_rows(tile, out, 3, type);
    multiply_rows(tile, out, 4, type);
    multiply_rows(tile, out, 5, type);
    multiply_rows(tile, out, 6, type);
    multiply_rows(tile, out, 7, type);
    multiply_rows(tile, out, 8, type);
    multiply_rows(tile, out, 9, type);
    multiply_rows(tile, out, 10, type);
    multiply_rows(tile, out, 11, type);
    multiply_rows(tile, out, 12, type);
}

static void multiply(const pd_cpu_tile *tile) {
    strip_sums sums;
    switch (tile->op->matrix->type) {
    case PD_BF16: multiply_type(tile, sums, PD_BF16); break;
    case PD_F16: multiply_type(tile, sums, PD_F16); break;
    case PD_FP8_E4M3: multiply_type(tile, sums, PD_FP8_E4M3); break;
    default: multiply_type(tile, sums, PD_F32); break;
    }
    finish_tile(tile, (const vec *)sums);
}

#endif
