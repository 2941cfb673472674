/* A model's weights on its device, which owns their memory. */
#ifndef PD_MODEL_WEIGHTS_H
#define PD_MODEL_WEIGHTS_H

#include "device/device.h"
#include "model/checkpoint.h"
#include "model/config.h"

/* Attention and the MLP have one form: residual += output_norm(output * f(input * norm(residual))). */
typedef struct {
    pd_norm norm, output_norm;
    pd_matrix *input, *output;
} pd_branch_weights;

typedef struct {
    pd_branch_weights attention, mlp;
    pd_matrix *router; /* only in a sparse layer, whose MLP's matrices are stacks */
    pd_norm q_norm, k_norm;
    float key_scale, value_scale; /* for an FP8 pool */
} pd_layer_weights;

typedef struct {
    pd_matrix *tokens, *positions, *head;
    pd_norm final_norm;
    const float *frequencies[PD_N_LAYER_KINDS]; /* NULL without RoPE */
    pd_layer_weights layers[PD_MAX_LAYERS];
} pd_weights;

/* Without a checkpoint, makes random weights from `dummy_seed`. The device is done with the checkpoint on return. */
pd_status pd_weights_load(pd_device *device, const pd_model_config *config, const pd_checkpoint *checkpoint,
                          uint64_t dummy_seed, pd_weights *out, pd_error *err);

#endif
