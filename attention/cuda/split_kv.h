/* Launchers of the split-KV kernel, which follows a plan from attention/split_plan.h. */
#ifndef PD_ATTENTION_CUDA_SPLIT_KV_H
#define PD_ATTENTION_CUDA_SPLIT_KV_H

#include "device/cuda/state.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "attention/split_plan.h"

/* A block is four warps. On a narrow job they share its lines and split each tile's keys; on a wide job, the reverse.
 */
enum { PD_NARROW_LINES = 16, PD_WIDE_LINES = 64, PD_WARP_KEYS = PD_TILE_KEYS / 4, PD_SPLIT_KV_MAX_DIM = 256 };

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
} pd_split_kv_op;

size_t pd_split_kv_shared_bytes(const pd_kv_format *kv);
void pd_split_kv_attend(pd_cuda *cuda, const pd_split_kv_op *op);
/* Does the plan's first n_merges merges, if it has them, on jobs of at most n_lines. */
void pd_split_kv_merge(pd_cuda *cuda, const pd_split_kv_op *op, uint32_t n_merges, uint32_t n_lines);

#ifdef __cplusplus
}
#endif

#endif
