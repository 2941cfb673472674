/* The single-threaded loops under the CPU's attention: one set for each instruction set.
 *
 * A sequence's queries are numbered token by token through the heads that share one KV head, and a tile is a run of
 * them. Keys pass in blocks that start at multiples of PD_FLASH_BLOCK_KEYS, and a hidden key adds an exact zero, so
 * within one loop a query's result does not depend on the tile around it. */
#ifndef PD_ATTENTION_CPU_FLASH_H
#define PD_ATTENTION_CPU_FLASH_H

#include "attention/cpu/call.h"
#include "base/math.h"

enum { PD_FLASH_TILE_QUERIES = 128, PD_FLASH_BLOCK_KEYS = 64, PD_FLASH_MAX_LANES = 16 };

/* One head of one token. */
typedef struct {
    int32_t head, token;
    pd_flash_keys keys;   /* those of the tile's that lie within its bounds */
    float slope;          /* of ALiBi */
    float largest, total; /* results of a forward loop: about its largest score, and the sum of exp(score - largest) */
} pd_flash_query;

typedef struct {
    const pd_flash_call *call;
    pd_flash_sequence seq;
    int32_t kv_head;
    pd_flash_keys keys; /* no others are read */
    size_t n_queries;
    pd_flash_query queries[PD_FLASH_TILE_QUERIES];
} pd_flash_tile;

/* The sums that a backward loop adds a tile's share to, in stored units. */
typedef struct {
    bool wants_d_q;
    float *d_k, *d_v;  /* rows; NULL if not wanted */
    int32_t first_key; /* of the first row, and of a block */
    float *d_bias;     /* dense, in the bias's shape; NULL if not wanted */
} pd_flash_gradients;

/* Loops return a row for each query, in `scratch`, which is aligned to 64 bytes. Forward, it is the sum of the weighted
 * values, not yet divided by `total`; backward, it is dQ. */
typedef float *pd_flash_forward_fn(pd_flash_tile *tile, float *scratch);
typedef float *pd_flash_backward_fn(const pd_flash_tile *tile, const pd_flash_gradients *gradients, float *scratch);

typedef struct {
    const char *name;
    uint32_t lanes;
    pd_flash_forward_fn *attend_few;
    /* As pd_flash_read_elements and pd_flash_write_elements. */
    void (*read)(float *to, const char *from, pd_sdpa_type type, int64_t stride, size_t count);
    void (*write)(char *to, pd_sdpa_type type, int64_t stride, const float *from, size_t count, float gain);
} pd_flash_kernel;

/* The loops that are products of matrices. */
typedef struct {
    pd_flash_forward_fn *attend_many;
    pd_flash_backward_fn *differentiate;
} pd_flash_products;

/* The floats from one row to the next: an odd number of cache lines, so that a column spreads over the cache's sets. */
static inline size_t pd_flash_width(const pd_sdpa_desc *desc) {
    return (PD_DIV_UP((size_t)PD_MAX(desc->qk_dim, desc->v_dim), PD_FLASH_MAX_LANES) | 1) * PD_FLASH_MAX_LANES;
}

/* A loop divides its scratch into areas with a row for each query of a tile, and sheets with a value for each score of
 * a tile and a block. */
enum { PD_FLASH_SHEET_STRIDE = PD_FLASH_TILE_QUERIES + PD_FLASH_MAX_LANES, PD_FLASH_SHEETS = 3 };
enum { PD_FLASH_FORWARD_AREAS = 4, PD_FLASH_BACKWARD_AREAS = 8 };

static inline size_t pd_flash_scratch_floats(const pd_sdpa_desc *desc) {
    const size_t n_areas = desc->pass == PD_SDPA_FORWARD ? PD_FLASH_FORWARD_AREAS : PD_FLASH_BACKWARD_AREAS;
    return (n_areas * PD_FLASH_TILE_QUERIES * pd_flash_width(desc)) +
           (size_t)PD_FLASH_SHEETS * PD_FLASH_BLOCK_KEYS * PD_FLASH_SHEET_STRIDE;
}

extern const pd_flash_kernel pd_flash_kernel_portable, pd_flash_kernel_avx2, pd_flash_kernel_avx512;
extern const pd_flash_products pd_flash_products_portable, pd_flash_products_avx2, pd_flash_products_avx512;
/* These round all factors to bfloat16. The first needs AVX512_BF16, and the second AMX_BF16 too. */
extern const pd_flash_products pd_flash_products_bf16, pd_flash_products_amx;

#endif
