/* The single-threaded loop under the CPU's attention: one for each instruction set. */
#ifndef PD_ATTENTION_CPU_FLASH_H
#define PD_ATTENTION_CPU_FLASH_H

#include "device/ops.h"

enum { PD_FLASH_MAX_QUERIES = 32, PD_FLASH_BLOCK_KEYS = 64, PD_FLASH_DIM_MULTIPLE = 16 };

/* One head of one token. */
typedef struct {
    const float *q;
    float *out;
    int32_t first_key, end_key; /* what it may see */
    float largest, total;       /* results: its largest score, and the sum of exp(score - largest) */
} pd_flash_query;

/* Queries that share a KV head, against a range of its keys. A query that sees none of them gets zeros. */
typedef struct {
    pd_kv_format format;
    const pd_kv_layer *layer;
    const int32_t *pages;
    uint32_t kv_head, first_key, end_key, n_queries;
    float score_scale, value_scale;
    pd_flash_query queries[PD_FLASH_MAX_QUERIES];
} pd_flash_tile;

typedef struct {
    uint32_t tile_queries;
    /* `scratch` is aligned to 64 bytes. */
    void (*attend)(pd_flash_tile *tile, float *scratch);
} pd_flash_kernel;

static inline size_t pd_flash_padded_dim(uint32_t head_dim) {
    return ((size_t)head_dim + PD_FLASH_DIM_MULTIPLE - 1) / PD_FLASH_DIM_MULTIPLE * PD_FLASH_DIM_MULTIPLE;
}

static inline size_t pd_flash_scratch_floats(uint32_t head_dim) {
    return pd_flash_padded_dim(head_dim) * (2 * PD_FLASH_MAX_QUERIES + PD_FLASH_BLOCK_KEYS) +
           (size_t)PD_FLASH_MAX_QUERIES * PD_FLASH_BLOCK_KEYS;
}

extern const pd_flash_kernel pd_flash_kernel_portable, pd_flash_kernel_avx2, pd_flash_kernel_avx512;

#endif
