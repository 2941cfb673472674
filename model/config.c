#include "model/config.h"

#include "base/json_reader.h"
#include "base/math.h"
#include "model/family.h"
#include "model/quantization_config.h"
#include "model/rope_config.h"

#include <math.h>
#include <string.h>

/* Far above any real model, and low enough that no width overflows 32 bits. */
enum { MAX_VOCAB_SIZE = 1 << 22, MAX_HIDDEN_SIZE = 1 << 16, MAX_MLP_SIZE = 1 << 20, MAX_HEADS = 1024 };
enum { MAX_HEAD_DIM = 1024 };

static const struct {
    const char *key, *feature;
} refused_settings[] = {
    {"quantization", "checkpoints quantized this way"},
    {"compression_config", "checkpoints quantized this way"},
    {"attn_logit_softcapping", "capped attention scores"},
    {"final_logit_softcapping", "capped logits"},
    {"use_bidirectional_attention", "bidirectional models"},
    {"add_cross_attention", "models with cross-attention"},
    {"scale_attn_by_inverse_layer_idx", "attention scales that vary by layer"},
    {"per_layer_config", "settings that vary by layer"},
    {"dual_chunk_attention_config", "models with dual chunk attention"},
};

static void refuse_unsupported(pd_settings settings) {
    for (size_t i = 0; i < PD_COUNT(refused_settings); i++) {
        const json_t *value = pd_setting(settings, refused_settings[i].key);
        if (value && !json_is_false(value) && !(json_is_object(value) && json_object_size(value) == 0))
            pd_settings_fail(settings, PD_UNSUPPORTED, "%s is set, and %s are not supported", refused_settings[i].key,
                             refused_settings[i].feature);
    }
}

/* A classifier or a reward model shares its model_type with the language model that it was made from. */
static void refuse_other_tasks(pd_settings root) {
    const char *architecture = json_string_value(json_array_get(pd_setting(root, "architectures"), 0));
    const char *task = architecture ? strstr(architecture, "For") : NULL;
    if (task && !strstr(task, "ForCausalLM") && !strstr(task, "ForConditionalGeneration"))
        pd_settings_fail(root, PD_UNSUPPORTED, "the architecture %.64s is not supported: it does not generate text",
                         architecture);
}

static pd_dtype read_dtype(pd_settings settings, pd_dtype fallback) {
    const char *name = pd_setting_text(settings, "dtype", pd_setting_text(settings, "torch_dtype", NULL));
    if (!name) return fallback;
    for (pd_dtype type = PD_F32; type <= PD_BF16; type++)
        if (strcmp(name, pd_dtype_name(type)) == 0) return type;
    pd_settings_fail(settings, PD_UNSUPPORTED, "the dtype \"%.64s\" is not supported", name);
    return fallback;
}

static pd_activation read_activation(pd_settings model, const char *key) {
    static const struct {
        const char *name;
        pd_activation activation;
    } known[] = {
        {"silu", PD_ACT_SILU},
        {"swish", PD_ACT_SILU},
        {"gelu", PD_ACT_GELU_ERF},
        {"gelu_python", PD_ACT_GELU_ERF},
        {"gelu_new", PD_ACT_GELU_TANH},
        {"gelu_fast", PD_ACT_GELU_TANH},
        {"gelu_pytorch_tanh", PD_ACT_GELU_TANH},
        {"relu", PD_ACT_RELU},
    };
    const char *name = pd_setting_text(model, key, "silu");
    for (size_t i = 0; i < PD_COUNT(known); i++)
        if (strcmp(name, known[i].name) == 0) return known[i].activation;
    pd_settings_fail(model, PD_UNSUPPORTED, "%s \"%.64s\" is not supported", key, name);
    return PD_ACT_NONE;
}

static bool read_bias(pd_settings model, pd_bias_rule rule, const char *key) {
    return rule == PD_BIAS_IF_CONFIGURED ? pd_setting_flag(model, key, false) : rule == PD_BIAS_ALWAYS;
}

static void read_geometry(pd_settings model, pd_model_config *config) {
    const pd_config_keys *keys = config->family->keys;
    config->vocab_size = pd_setting_count(model, "vocab_size", 0, 1, MAX_VOCAB_SIZE);
    config->max_positions = pd_setting_count(model, keys->max_positions, 0, 1, INT32_MAX);
    config->max_positions = PD_MIN(config->max_positions, PD_MAX_POSITIONS);
    config->n_layers = pd_setting_count(model, keys->n_layers, 0, 1, PD_MAX_LAYERS);
    config->hidden_size = pd_setting_count(model, keys->hidden_size, 0, 1, MAX_HIDDEN_SIZE);
    config->mlp_size = pd_setting_count(model, keys->mlp_size, 4 * config->hidden_size, 1, MAX_MLP_SIZE);
    config->n_q_heads = pd_setting_count(model, keys->n_heads, 0, 1, MAX_HEADS);
    config->n_kv_heads = pd_setting_count(model, "num_key_value_heads", config->n_q_heads, 1, MAX_HEADS);
    config->head_dim = pd_setting_count(model, "head_dim", config->hidden_size / config->n_q_heads, 1, MAX_HEAD_DIM);
    if (config->n_q_heads % config->n_kv_heads)
        pd_settings_fail(model, PD_INVALID, "%s (%u) is not a multiple of num_key_value_heads (%u)", keys->n_heads,
                         config->n_q_heads, config->n_kv_heads);
    if (config->head_dim % 2)
        pd_settings_fail(model, PD_UNSUPPORTED, "an odd head_dim (%u) is not supported", config->head_dim);
}

static void read_arithmetic(pd_settings model, pd_model_config *config) {
    const pd_family *family = config->family;
    config->norm_epsilon = (float)pd_setting_number(model, family->keys->norm_epsilon, 1e-6, 0, 1);
    config->activation = read_activation(model, family->keys->activation);
    config->qkv_bias = read_bias(model, family->qkv_bias, "attention_bias");
    config->output_bias = read_bias(model, family->output_bias, "attention_bias");
    config->mlp_bias = read_bias(model, family->mlp_bias, "mlp_bias");
    config->embedding_scale = family->scales_embedding ? sqrtf((float)config->hidden_size) : 1;
    double divisor = config->head_dim;
    if (family->scales_by_setting) divisor = pd_setting_number(model, "query_pre_attn_scalar", NAN, 1e-3, 1e9);
    config->attention_scale = pd_setting_flag(model, "scale_attn_weights", true) ? (float)(1 / sqrt(divisor)) : 1;
}

static void read_layer_types(pd_settings model, const json_t *types, pd_model_config *config) {
    if (json_array_size(types) != config->n_layers)
        pd_settings_fail(model, PD_INVALID, "layer_types must list all %u layers", config->n_layers);
    for (uint32_t layer = 0; layer < config->n_layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        if (!type)
            pd_settings_fail(model, PD_INVALID, "layer_types must hold strings");
        else if (strcmp(type, "full_attention") == 0)
            config->layer_kinds[layer] = PD_LAYER_FULL;
        else if (strcmp(type, "sliding_attention") != 0)
            pd_settings_fail(model, PD_UNSUPPORTED, "the layer type \"%.64s\" is not supported", type);
        else if (!config->window)
            pd_settings_fail(model, PD_INVALID, "layer_types has sliding_attention, but no sliding_window is in use");
        else
            config->layer_kinds[layer] = PD_LAYER_WINDOWED;
    }
}

static void read_windows(pd_settings model, pd_model_config *config) {
    pd_window_rule rule = config->family->windows;
    if (rule == PD_WINDOW_NEVER) return;
    bool optional = rule == PD_WINDOW_IF_ENABLED || rule == PD_WINDOW_LATE_LAYERS;
    if (!optional || pd_setting_flag(model, "use_sliding_window", false))
        config->window = pd_setting_count(model, "sliding_window", 0, 0, INT32_MAX);
    const json_t *types = pd_setting(model, "layer_types");
    if (types) {
        read_layer_types(model, types, config);
        return;
    }
    uint32_t first = rule == PD_WINDOW_LATE_LAYERS ? pd_setting_count(model, "max_window_layers", 0, 0, INT32_MAX) : 0;
    uint32_t period =
        rule == PD_WINDOW_PATTERN ? pd_setting_count(model, "sliding_window_pattern", 0, 1, INT32_MAX) : UINT32_MAX;
    for (uint32_t layer = first; config->window && layer < config->n_layers; layer++)
        if ((layer + 1) % period) config->layer_kinds[layer] = PD_LAYER_WINDOWED;
}

/* Returns how many layers are sparse. */
static uint32_t read_sparse_layers(pd_settings model, pd_model_config *config) {
    bool *sparse = config->experts.sparse;
    uint32_t period = pd_setting_count(model, "decoder_sparse_step", 1, 1, INT32_MAX), n_sparse = 0;
    for (uint32_t layer = 0; layer < config->n_layers; layer++) sparse[layer] = (layer + 1) % period == 0;
    const json_t *dense = pd_setting(model, "mlp_only_layers");
    bool listed = !dense || json_is_array(dense);
    for (size_t i = 0; i < json_array_size(dense); i++) {
        double layer = json_number_value(json_array_get(dense, i));
        listed &= json_is_number(json_array_get(dense, i)) && layer >= 0 && layer == floor(layer);
        if (listed && layer < config->n_layers) sparse[(uint32_t)layer] = false;
    }
    if (!listed) pd_settings_fail(model, PD_INVALID, "mlp_only_layers must list the numbers of layers");
    for (uint32_t layer = 0; layer < config->n_layers; layer++) n_sparse += sparse[layer];
    return n_sparse;
}

static void read_experts(pd_settings model, pd_model_config *config) {
    const pd_family *family = config->family;
    const char *key = pd_setting(model, "num_experts") ? "num_experts" : "num_local_experts";
    uint32_t n_experts = pd_setting_count(model, key, family->default_n_experts, 0, PD_MAX_EXPERTS);
    if (n_experts && !family->default_n_experts)
        pd_settings_fail(model, PD_UNSUPPORTED, "%s is set, and %s has no experts", key, family->model_type);
    uint32_t n_sparse = n_experts && family->default_n_experts ? read_sparse_layers(model, config) : 0;
    if (!n_sparse) return;
    if (pd_setting_count(model, "shared_expert_intermediate_size", 0, 0, INT32_MAX))
        pd_settings_fail(model, PD_UNSUPPORTED, "shared_expert_intermediate_size: shared experts are not supported");
    pd_experts_config *experts = &config->experts;
    experts->n_experts = n_experts;
    experts->n_chosen = pd_setting_count(model, "num_experts_per_tok", 0, 1, PD_MIN(n_experts, PD_MAX_CHOSEN_EXPERTS));
    experts->expert_size = pd_setting_count(model, family->keys->expert_size, 0, 1, MAX_MLP_SIZE);
    experts->renormalised = !family->keys->renormalised || pd_setting_flag(model, family->keys->renormalised, false);
    if (n_sparse == config->n_layers) config->mlp_size = 0;
}

/* The language model's settings laid over its family's defaults, or NULL for want of memory. */
static json_t *with_defaults(const pd_family *family, const json_t *given) {
    json_t *merged;
    pd_json_read(pd_str_of(family->defaults), 0, &merged, NULL);
    if (merged && given && json_object_update(merged, (json_t *)given) != 0) {
        json_decref(merged);
        return NULL;
    }
    return merged;
}

static void read_config(pd_settings root, pd_model_config *config) {
    const char *type = pd_setting_text(root, "model_type", NULL);
    if (!type) pd_settings_fail(root, PD_INVALID, "model_type is missing");
    if (!type || pd_family_find(type, &config->family, root.err) != PD_OK) return;
    refuse_unsupported(root);
    refuse_other_tasks(root);

    bool multimodal = strcmp(type, config->family->model_type) != 0;
    json_t *merged = with_defaults(config->family, (multimodal ? pd_setting_object(root, "text_config") : root).object);
    if (!merged) {
        pd_settings_fail(root, PD_NO_MEMORY, "out of memory");
        return;
    }
    pd_settings model = {merged, root.err};
    refuse_unsupported(model);
    read_geometry(model, config);
    read_arithmetic(model, config);
    read_windows(model, config);
    read_experts(model, config);
    config->fp8 = pd_quantization_config_read(pd_setting(root, "quantization_config") ? root : model);
    config->stored_in_fp8 = config->fp8 != PD_FP8_OFF;
    if (!config->family->names->positions) pd_rope_config_read(model, config);
    config->dtype = read_dtype(root, read_dtype(model, PD_F32));
    config->tied_head =
        pd_setting_flag(root, "tie_word_embeddings", pd_setting_flag(model, "tie_word_embeddings", false));
    json_decref(merged);
}

pd_status pd_model_config_read(const char *folder, pd_model_config *out, pd_error *err) {
    json_t *root = NULL;
    PD_TRY(pd_settings_load(folder, "config.json", &root, err));
    pd_error cause = {0};
    *out = (pd_model_config){0};
    read_config((pd_settings){root, &cause}, out);
    json_decref(root);
    return cause.status == PD_OK ? PD_OK : pd_fail(err, cause.status, "%s/config.json: %s", folder, cause.message);
}
