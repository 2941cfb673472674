/* The GPU's native back end: our own kernels. The functions mirror those of attention.h, on a run of a batch's
 * sequences. Its memory lasts as long as the device. */
#ifndef PD_ATTENTION_CUDA_NATIVE_H
#define PD_ATTENTION_CUDA_NATIVE_H

#include "attention/attention.h"
#include "device/cuda/state.h"

typedef struct pd_native_attn pd_native_attn;

/* Borrows `config`. */
pd_status pd_native_attn_new(pd_cuda *cuda, const pd_attn_config *config, pd_native_attn **out, pd_error *err);
/* Takes the batch's first n_seqs sequences, which may be none. */
void pd_native_attn_prepare(pd_native_attn *attn, const pd_attn_batch *batch, uint32_t n_seqs);
void pd_native_attn_run(pd_native_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out);

#endif
