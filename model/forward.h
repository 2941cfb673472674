/* The forward pass of every family, from tokens to logits, as operations queued on a device. */
#ifndef PD_MODEL_FORWARD_H
#define PD_MODEL_FORWARD_H

#include "model/kv_memory.h"
#include "model/weights.h"

/* A model's parts. Its owner fills the first five, and pd_network_allocate the rest. */
typedef struct {
    pd_model_config config;
    pd_device *device;
    pd_attn *attention;
    pd_weights weights;
    pd_kv_memory kv;

    void *residual, *qkv, *q, *attended, *mlp;
    void *branch;         /* a branch's output before its norm */
    void *logit_residual; /* the rows of the residual that get logits */
    pd_experts_scratch *experts;
    float *logits;
    int32_t *last_tokens; /* by slot */
} pd_network;

/* Fields mean what those of the device's operations do. */
typedef struct {
    uint32_t n_rows, n_logit_rows;
    int32_t *tokens, *positions, *owners, *faults;
    int32_t *pages[PD_MAX_KV_GROUPS];
    int32_t *logit_rows; /* ascending; not read if every row gets logits */
} pd_rows;

/* Allocates the activations, and reserves the device's scratch space. */
pd_status pd_network_allocate(pd_network *network, uint32_t max_rows, uint32_t max_logit_rows, uint32_t n_slots,
                              pd_error *err);
/* `rows` point to device memory, and attention has been prepared for them. Leaves [n_logit_rows][vocabulary] logits. */
void pd_network_forward(const pd_network *network, const pd_rows *rows);

#endif
