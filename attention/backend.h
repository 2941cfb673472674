/* What a back end implements. The functions mirror those of attention.h. */
#ifndef PD_ATTENTION_BACKEND_H
#define PD_ATTENTION_BACKEND_H

#include "attention/attention.h"

typedef struct {
    pd_status (*ready)(pd_attn *attn, pd_error *err);
    void (*prepare)(pd_attn *attn, const pd_attn_batch *batch);
    void (*run)(pd_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out);
    pd_attn_stats (*stats)(const pd_attn *attn); /* NULL for a back end without plans */
    void (*free)(pd_attn *attn);
    /* Makes a caller's stream the device's compute stream. NULL on the CPU. */
    void (*use_stream)(pd_attn *attn, void *stream);
} pd_attn_ops;

/* The first member of each back end's own state. */
struct pd_attn {
    const pd_attn_ops *ops;
    char description[160];
};

typedef pd_status pd_attn_new_fn(pd_device *device, const pd_attn_config *config, pd_attn **out, pd_error *err);

pd_attn_new_fn pd_cpu_attn_new;
/* The CUDA module exports a pd_attn_new_fn under this name. */
#define PD_CUDA_ATTN_SYMBOL "pd_cuda_attn_new"

#endif
