/* A checkpoint's config.json, as transformers 4 or 5 wrote it, reduced to what the forward pass needs. */
#ifndef PD_MODEL_CONFIG_H
#define PD_MODEL_CONFIG_H

#include "base/status.h"
#include "device/ops.h"
#include "model/rope.h"

enum { PD_MAX_LAYERS = 256, PD_MAX_POSITIONS = 1 << 24 }; /* a float holds every position exactly */

typedef struct pd_family pd_family;

typedef enum { PD_LAYER_FULL, PD_LAYER_WINDOWED, PD_N_LAYER_KINDS } pd_layer_kind;

/* The MLP of a sparse layer. Zeros in a model that has none. */
typedef struct {
    uint32_t n_experts, n_chosen; /* in a layer, and for a token */
    uint32_t expert_size;
    bool renormalised; /* the chosen experts' shares add up to 1 */
    bool sparse[PD_MAX_LAYERS];
} pd_experts_config;

typedef struct {
    const pd_family *family;
    pd_dtype dtype; /* float32 if the file names none */
    uint32_t vocab_size;
    uint32_t max_positions; /* the longest context that the model was made for */
    uint32_t n_layers, hidden_size;
    uint32_t mlp_size; /* 0 if every layer is sparse */
    uint32_t n_q_heads, n_kv_heads, head_dim;
    uint32_t window; /* of the windowed layers: keys visible to a query, its own included */
    float norm_epsilon, attention_scale, embedding_scale;
    pd_activation activation;
    bool qkv_bias, output_bias, mlp_bias;
    bool tied_head;
    pd_fp8_scaling fp8; /* of the layers' matrices */
    bool stored_in_fp8; /* otherwise they are rounded at load */
    pd_experts_config experts;
    pd_rope ropes[PD_N_LAYER_KINDS];
    uint8_t layer_kinds[PD_MAX_LAYERS]; /* each a pd_layer_kind */
} pd_model_config;

static inline uint32_t pd_q_width(const pd_model_config *config) { return config->n_q_heads * config->head_dim; }
static inline uint32_t pd_qkv_width(const pd_model_config *config) {
    return (config->n_q_heads + 2 * config->n_kv_heads) * config->head_dim;
}

/* PD_UNSUPPORTED names the setting that we cannot honour. Every message names the file. */
pd_status pd_model_config_read(const char *folder, pd_model_config *out, pd_error *err);

#endif
