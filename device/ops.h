/* The arguments of a device's operations. Plain data, which kernels also include.
 *
 * Pointers are to device memory unless a comment says otherwise. Activations are dense [row][feature] arrays of the
 * device's activation type. Rows that only pad a bucket may hold anything, and no other row depends on them. */
#ifndef PD_DEVICE_OPS_H
#define PD_DEVICE_OPS_H

#include "base/dtype.h"
#include "base/random.h"
#include "device/sampling.h"

#include <stdbool.h>

/* ---------------------------------------------------------------- weights */

typedef struct pd_matrix pd_matrix; /* [output][input], laid out as its device likes, with its bias */

enum { PD_MAX_MATRIX_PARTS = 3, PD_FP8_BLOCK = 128 };

/* An FP8 weight stands for itself times a scale, which it shares with its output or with its block. Blocks are squares
 * of PD_FP8_BLOCK, counted from the corner of each part; the last in either direction may be cut short. */
typedef enum { PD_FP8_OFF, PD_FP8_PER_OUTPUT, PD_FP8_PER_BLOCK } pd_fp8_scaling;

typedef struct {
    const void *data; /* host memory, maybe unaligned; NULL for pd_dummy_weight(seed, row * n_inputs + column, ...) */
    int fd;           /* if not -1, the same bytes are at `offset` in this file: reading is faster than faulting */
    uint64_t offset;
    uint64_t seed;
    pd_dtype type;
    uint32_t n_outputs;
    /* Only with the type FP8: [output] or [block of outputs][block of inputs], finite and not negative. Host memory,
     * which is read before load_matrix returns. */
    const float *scales;
} pd_matrix_part;

/* Parts are stacked by output, as Q, K and V are. All of it stays valid until finish_loading returns. */
typedef struct {
    pd_matrix_part parts[PD_MAX_MATRIX_PARTS];
    uint32_t n_parts, n_inputs;
    bool transposed;   /* one part, stored [input][output] as GPT-2 does */
    bool gated;        /* two equal parts, gate and up: the product has half their outputs, activation(gate) * up */
    const float *bias; /* host memory, one per stacked output, or NULL */
    /* Keeps the matrix in FP8. Either every part is stored so, with `data` and `scales`, and is not transposed; or none
     * is, and the device rounds them with pd_fp8_scale. Tables for `embed` and the output head are never in FP8. */
    pd_fp8_scaling fp8;
} pd_matrix_source;

/* For weights that are at most `largest` in size. Each is kept as the FP8 number nearest to weight / scale. */
PD_SHARED_INLINE float pd_fp8_scale(float largest) { return largest > 1e-30F ? largest / PD_FP8_MAX : 1; }

/* Where a weight's scale is among those of its part. */
PD_SHARED_INLINE size_t pd_fp8_scale_index(pd_fp8_scaling scaling, uint32_t n_inputs, uint32_t output, uint32_t input) {
    if (scaling != PD_FP8_PER_BLOCK) return output;
    return (size_t)(output / PD_FP8_BLOCK) * ((n_inputs + PD_FP8_BLOCK - 1) / PD_FP8_BLOCK) + input / PD_FP8_BLOCK;
}

PD_SHARED_INLINE size_t pd_fp8_n_scales(pd_fp8_scaling scaling, uint32_t n_outputs, uint32_t n_inputs) {
    return pd_fp8_scale_index(scaling, n_inputs, n_outputs - 1, n_inputs - 1) + 1;
}

/* Uniform, with the variance that keeps activations near 1. */
PD_SHARED_INLINE float pd_dummy_weight(uint64_t seed, uint64_t index, uint32_t n_inputs) {
    return (pd_random_unit(pd_random_at(seed, index)) * 2 - 1) * __builtin_sqrtf(3.0F / (float)n_inputs);
}

/* ---------------------------------------------------------------- the forward pass */

typedef enum { PD_NORM_NONE, PD_NORM_RMS, PD_NORM_LAYER } pd_norm_kind;

typedef struct {
    pd_norm_kind kind;
    float epsilon;
    const float *weight;
    const float *bias; /* may be NULL */
} pd_norm;

/* out[row] = scale * table[token] + position_table[position] */
typedef struct {
    void *out;
    const pd_matrix *table;
    const pd_matrix *position_table; /* may be NULL */
    const int32_t *tokens;           /* a negative one stands for last_tokens[-1 - token] */
    const int32_t *last_tokens;
    const int32_t *positions;
    float scale;
    uint32_t n_rows;
} pd_embed_op;

typedef enum { PD_ACT_NONE, PD_ACT_SILU, PD_ACT_GELU_TANH, PD_ACT_GELU_ERF, PD_ACT_RELU } pd_activation;

typedef enum {
    PD_OUT_STORE,
    PD_OUT_ADD,    /* to what `out` holds; no activation */
    PD_OUT_LOGITS, /* stored as float; no activation or bias */
} pd_output_mode;

/* out = activation(matrix * norm(in) + bias). A back end fuses as much of this as pays. */
typedef struct {
    void *out;
    const void *in;
    const pd_matrix *matrix;
    pd_norm norm;
    pd_activation activation;
    pd_output_mode mode;
    uint32_t n_rows;
} pd_linear_op;

enum { PD_MAX_EXPERTS = 512, PD_MAX_CHOSEN_EXPERTS = 32 };

typedef struct pd_experts_scratch pd_experts_scratch;

/* An expert takes rows of `width`, and has `expert_size` features inside. */
typedef struct {
    uint32_t n_experts, n_chosen, width, expert_size;
} pd_experts_shape;

/* With x = norm(in), a row chooses the experts with the largest router * x, the lowest numbers among equals. Then
 *
 *   out += the sum over them of share * output[expert] * activation(input[expert] * x)
 *
 * where the shares are a softmax of router * x. `out` may be `in`. */
typedef struct {
    void *out;
    const void *in;
    pd_experts_scratch *scratch;     /* which also holds the shape */
    pd_norm norm;                    /* not PD_NORM_NONE */
    const pd_matrix *router;         /* an output for each expert; not in FP8 */
    const pd_matrix *input, *output; /* from load_stack, with a matrix for each expert; `input` is gated */
    pd_activation activation;
    bool renormalised;    /* the softmax is over the chosen experts alone */
    const int32_t *pages; /* may be NULL; a row with a negative one only pads, and costs no expert's weights */
    uint32_t n_rows;
} pd_experts_op;

/* out += norm(in), where the norm is not PD_NORM_NONE */
typedef struct {
    void *out;
    const void *in;
    pd_norm norm;
    uint32_t n_rows, width;
} pd_add_norm_op;

/* out[i] = in[rows[i]] */
typedef struct {
    void *out;
    const void *in;
    const int32_t *rows;
    uint32_t n_rows, width;
} pd_gather_op;

typedef struct {
    pd_dtype type;
    uint32_t n_heads, head_dim, page_tokens;
} pd_kv_format;

/* One layer of the pool. Both arrays are [page][head][token][dim]. An FP8 element stands for itself times its scale. */
typedef struct {
    void *keys, *values;
    float key_scale, value_scale;
} pd_kv_layer;

/* Splits each row of `qkv`, normalises every head of Q and K, rotates them (element i pairs with i + head_dim / 2),
 * and stores Q in `q` and K and V in the pool. A value that is not finite in the pool's type is stored as zero, and
 * sets faults[owners[row]] to 1; FP8 saturates finite values instead. */
typedef struct {
    void *q;
    const void *qkv;
    pd_kv_layer layer;
    pd_kv_format format;
    pd_norm q_norm, k_norm;   /* RMS or none */
    const float *frequencies; /* head_dim / 2 angles per position; NULL for no rotation */
    float rotation_gain;      /* multiplies cosine and sine */
    const int32_t *positions;
    const int32_t *pages; /* each row's page, entered at position % page_tokens; -1 stores nothing and cannot fault */
    const int32_t *owners;
    int32_t *faults;
    uint32_t n_rows, n_q_heads;
} pd_store_kv_op;

#endif
