/* What sets one family of models apart. All of them run the same forward pass. */
#ifndef PD_MODEL_FAMILY_H
#define PD_MODEL_FAMILY_H

#include "model/config.h"

/* The keys of config.json that are not spelled alike everywhere. */
typedef struct {
    const char *hidden_size, *mlp_size, *n_layers, *n_heads, *max_positions, *norm_epsilon, *activation;
    const char *expert_size;  /* NULL in a family without experts */
    const char *renormalised; /* NULL if the chosen experts' shares always add up to 1 */
} pd_config_keys;

/* Module names, without ".weight" or ".bias". NULL for a module that the family lacks. */
typedef struct {
    const char *tokens, *positions, *final_norm, *layers;
    /* Within a layer: */
    const char *attention_norm, *mlp_norm;
    const char *q_norm, *k_norm;
    const char *attention_output_norm, *mlp_output_norm; /* on a branch, before it joins the residual */
    const char *qkv[PD_MAX_MATRIX_PARTS];                /* one fused matrix, or three */
    const char *attention_output;
    const char *mlp_input[PD_MAX_MATRIX_PARTS]; /* one matrix, or gate and up */
    const char *mlp_output;
    const char *sparse_block; /* holds the router and the experts */
    /* Within an expert: */
    const char *expert_input[2], *expert_output;
} pd_tensor_names;

typedef enum { PD_BIAS_NEVER, PD_BIAS_ALWAYS, PD_BIAS_IF_CONFIGURED } pd_bias_rule;

/* Which layers are windowed when config.json has no layer_types. */
typedef enum {
    PD_WINDOW_NEVER,
    PD_WINDOW_ALL_LAYERS,
    PD_WINDOW_IF_ENABLED,  /* all of them, with use_sliding_window */
    PD_WINDOW_LATE_LAYERS, /* with use_sliding_window, from max_window_layers on */
    PD_WINDOW_PATTERN,     /* all but every sliding_window_pattern-th, with a RoPE of their own */
} pd_window_rule;

struct pd_family {
    const char *model_type;
    const char *multimodal_type; /* the model_type of checkpoints that hold this one as their text_config */
    const char *defaults;        /* JSON: transformers' values for the keys that a file may leave out */
    const pd_config_keys *keys;
    const pd_tensor_names *names;
    pd_norm_kind norm;
    pd_bias_rule qkv_bias, output_bias, mlp_bias;
    pd_window_rule windows;
    uint32_t default_n_experts; /* 0 in a dense family; not among `defaults`, because its key has two spellings */
    bool norms_stored_less_one;
    bool scales_embedding;  /* by the square root of the hidden size */
    bool scales_by_setting; /* attention, by query_pre_attn_scalar in place of the head size */
    bool transposed;        /* a layer's matrices are stored [input][output] */
};

/* PD_UNSUPPORTED lists the known types. */
pd_status pd_family_find(const char *model_type, const pd_family **out, pd_error *err);

#endif
