/* The daemon's attention through the library's cuDNN back end. The functions mirror those of attention.h, on a run of a
 * batch's sequences. */
#ifndef PD_ATTENTION_CUDNN_PAGED_H
#define PD_ATTENTION_CUDNN_PAGED_H

#include "attention/attention.h"
#include "device/cuda/state.h"

typedef struct pd_cudnn_attn pd_cudnn_attn;

/* It will be given no sequence of fewer than min_queries. Borrows `config`. */
pd_status pd_cudnn_attn_new(pd_cuda *cuda, const pd_attn_config *config, uint32_t min_queries, pd_cudnn_attn **out,
                            pd_error *err);
pd_status pd_cudnn_attn_ready(pd_cudnn_attn *attn, pd_error *err);
void pd_cudnn_attn_free(pd_cudnn_attn *attn);

/* Takes the batch's sequences from first_seq on, which may be none. */
void pd_cudnn_attn_prepare(pd_cudnn_attn *attn, const pd_attn_batch *batch, uint32_t first_seq);
void pd_cudnn_attn_run(pd_cudnn_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out);
pd_attn_stats pd_cudnn_attn_stats(const pd_cudnn_attn *attn);

#endif
