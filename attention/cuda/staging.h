/* The library's own small kernels. They put arguments into the form that cuDNN takes, and finish its results. */
#ifndef PD_ATTENTION_CUDA_STAGING_H
#define PD_ATTENTION_CUDA_STAGING_H

#include "attention/paged_attention.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { PD_MAX_OFFSET_LISTS = 9, PD_MAX_STAGED_SCALARS = 20, PD_MAX_CLEARED = 3 };

/* The queries or the keys of a batch. Without lengths they follow from the offsets, and without those are `longest`. */
typedef struct {
    const int32_t *lengths, *offsets;
    int32_t longest;
} pd_side;

typedef struct {
    const int32_t *tokens; /* NULL for 0, 1, 2... */
    void *elements;
    int64_t stride;
} pd_offset_list;

typedef struct {
    float *to;
    float value;
} pd_staged_scalar;

/* Nothing is written where a pointer is NULL. */
typedef struct {
    int32_t batch, heads;
    pd_side queries, keys;
    int32_t *q_lengths, *kv_lengths;
    float *shifts; /* each sequence's keys less its queries */
    pd_offset_list offsets[PD_MAX_OFFSET_LISTS];
    pd_staged_scalar scalars[PD_MAX_STAGED_SCALARS];
    bool wide_offsets; /* int64 rather than int32 */
    float *slopes;     /* those of the ALiBi paper */
} pd_small_inputs;

cudaError_t pd_stage_small_inputs(const pd_small_inputs *inputs, cudaStream_t stream);

/* Copies statistics densely, with a large number for all that is not finite or belongs to no sequence. */
typedef struct {
    const float *from;
    pd_sdpa_strides strides;
    float *to; /* [batch][head][token], or [token][head] if ragged */
    int32_t batch, heads;
    pd_side queries;
    int64_t n_tokens;
} pd_stats_copy;

cudaError_t pd_stage_stats(const pd_stats_copy *copy, cudaStream_t stream);

/* Takes slopes[head] times each sequence's keys less its queries from the statistics. */
typedef struct {
    float *stats;
    pd_sdpa_strides strides;
    const float *slopes;
    int32_t batch, heads;
    pd_side queries, keys;
} pd_stats_shift;

cudaError_t pd_shift_stats(const pd_stats_shift *shift, cudaStream_t stream);

typedef struct {
    void *data; /* NULL if it is absent */
    pd_sdpa_type type;
    pd_sdpa_grid grid;
} pd_grid_view;

/* Fills `to` with `values`, or else `*shown`, where the bytes of `mask` are not 0, and elsewhere with `hidden`. */
typedef struct {
    pd_grid_view to, values, mask;
    const float *shown; /* NULL for 0 */
    float hidden;
} pd_grid_merge;

cudaError_t pd_stage_grid(const pd_grid_merge *merge, cudaStream_t stream);

/* Sums `from` over the axes that `to` broadcasts, in a fixed order. */
cudaError_t pd_sum_grid(const pd_grid_view *to, const pd_grid_view *from, cudaStream_t stream);

typedef struct {
    int32_t batch;
    pd_side queries, keys;
    int32_t left_bound, right_bound;
    bool causal, from_end;
} pd_band;

typedef struct {
    void *data;
    pd_sdpa_strides word_strides;
    int32_t heads, row_words;
    uint32_t word;
    bool of_keys;
} pd_cleared_tensor;

/* Fills the rows of the queries that see no key, or of the keys that no query sees, with a 32-bit pattern. */
typedef struct {
    pd_band band;
    int32_t n_tensors;
    pd_cleared_tensor tensors[PD_MAX_CLEARED];
} pd_row_clearing;

cudaError_t pd_clear_idle_rows(const pd_row_clearing *clearing, cudaStream_t stream);

cudaError_t pd_split_projection(const pd_sdpa_qkv_split *split, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
