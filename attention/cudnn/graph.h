/* Causal paged attention as a cuDNN operation graph. */
#ifndef PD_ATTENTION_CUDNN_GRAPH_H
#define PD_ATTENTION_CUDNN_GRAPH_H

#include "attention/cudnn/descriptors.h"
#include "attention/plan_key.h"

/* The tensors that a run binds. Saved plans hold these numbers, so they never change. */
typedef enum {
    PD_TENSOR_Q = 1,
    PD_TENSOR_OUT,
    PD_TENSOR_KEYS,
    PD_TENSOR_VALUES,
    PD_TENSOR_PAGES,        /* int32 [max_seqs][max_keys / page_tokens] */
    PD_TENSOR_QUERY_COUNTS, /* int32 [max_seqs]; 0 for an empty row */
    PD_TENSOR_KEY_COUNTS,   /* likewise */
    PD_TENSOR_OFFSETS,      /* int32 [max_seqs + 1], in elements of Q and the output; ragged plans only */
    PD_TENSOR_SCALE,        /* this and the next two are in host memory */
    PD_TENSOR_MINUS_INFINITY,
    PD_TENSOR_WINDOW, /* int32; windowed plans only */
    PD_FIRST_VIRTUAL_TENSOR,
} pd_tensor_id;

pd_desc pd_cudnn_describe(pd_desc_set *set, cudnnHandle_t handle, const pd_plan_key *key);

#endif
