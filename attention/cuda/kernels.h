/* Launchers of our own attention kernels, which follow a plan from attention/split_plan.h. */
#ifndef PD_ATTENTION_CUDA_KERNELS_H
#define PD_ATTENTION_CUDA_KERNELS_H

#include "device/cuda/state.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "attention/split_plan.h"

/* The lines of a job. The split-KV kernel's four warps share a narrow job's lines and split each tile's keys, and do
 * the reverse on a wide job. Tall jobs are for the chunk kernel. */
enum { PD_NARROW_LINES = 16, PD_WIDE_LINES = 64, PD_TALL_LINES = 128 };
enum { PD_WARP_KEYS = PD_TILE_KEYS / 4, PD_MAX_NATIVE_DIM = 256 };

typedef struct {
    const void *q;
    void *out;
    pd_kv_layer layer;
    pd_kv_format kv;
    pd_split_shape shape;
    float scale;
    const pd_worker *workers;
    const uint32_t *words;
    float *partial_outputs; /* [partial][KV head][line][dim], each normalised by its own keys */
    float *partial_weights; /* [partial][KV head][line]: the base-2 log of that normaliser */
} pd_attend_op;

/* Kernels are compiled for three head sizes, and fill smaller ones up with zeros. */
static inline uint32_t pd_padded_dim(uint32_t dim) { return dim <= 64 ? 64 : dim <= 128 ? 128 : PD_MAX_NATIVE_DIM; }

size_t pd_split_kv_shared_bytes(const pd_kv_format *kv);
void pd_split_kv_attend(pd_cuda *cuda, const pd_attend_op *op);
/* On Hopper only. A block takes a whole SM. */
void pd_chunk_attend(pd_cuda *cuda, const pd_attend_op *op);
/* Does the plan's first n_merges merges, if it has them, on jobs of at most n_lines. */
void pd_merge_partials(pd_cuda *cuda, const pd_attend_op *op, uint32_t n_merges, uint32_t n_lines);

#ifdef __cplusplus
}
#endif

#endif
