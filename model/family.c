#include "model/family.h"

#include "base/buffer.h"
#include "base/math.h"

#include <string.h>

#define JSON(...) #__VA_ARGS__

#define LLAMA_KEYS                                                                                  \
    .hidden_size = "hidden_size", .mlp_size = "intermediate_size", .n_layers = "num_hidden_layers", \
    .n_heads = "num_attention_heads", .max_positions = "max_position_embeddings", .norm_epsilon = "rms_norm_eps"

static const pd_config_keys llama_keys = {LLAMA_KEYS, .activation = "hidden_act"};
static const pd_config_keys mixtral_keys = {LLAMA_KEYS, .activation = "hidden_act", .expert_size = "intermediate_size"};
static const pd_config_keys qwen3_moe_keys = {LLAMA_KEYS, .activation = "hidden_act",
                                              .expert_size = "moe_intermediate_size", .renormalised = "norm_topk_prob"};
static const pd_config_keys gemma_keys = {LLAMA_KEYS, .activation = "hidden_activation"};
static const pd_config_keys gpt2_keys = {
    .hidden_size = "n_embd",
    .mlp_size = "n_inner",
    .n_layers = "n_layer",
    .n_heads = "n_head",
    .max_positions = "n_positions",
    .norm_epsilon = "layer_norm_epsilon",
    .activation = "activation_function",
};

#define LLAMA_NAMES                                                                                              \
    .tokens = "embed_tokens", .final_norm = "norm", .layers = "layers", .attention_norm = "input_layernorm",     \
    .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}, .attention_output = "self_attn.o_proj", \
    .mlp_input = {"mlp.gate_proj", "mlp.up_proj"}, .mlp_output = "mlp.down_proj"
#define HEAD_NORM_NAMES .q_norm = "self_attn.q_norm", .k_norm = "self_attn.k_norm"

static const pd_tensor_names llama_names = {LLAMA_NAMES, .mlp_norm = "post_attention_layernorm"};
static const pd_tensor_names qwen3_names = {LLAMA_NAMES, HEAD_NORM_NAMES, .mlp_norm = "post_attention_layernorm"};
static const pd_tensor_names mixtral_names = {
    LLAMA_NAMES,
    .mlp_norm = "post_attention_layernorm",
    .sparse_block = "block_sparse_moe",
    .expert_input = {"w1", "w3"},
    .expert_output = "w2",
};
static const pd_tensor_names qwen3_moe_names = {
    LLAMA_NAMES,
    HEAD_NORM_NAMES,
    .mlp_norm = "post_attention_layernorm",
    .sparse_block = "mlp",
    .expert_input = {"gate_proj", "up_proj"},
    .expert_output = "down_proj",
};
static const pd_tensor_names gemma_names = {
    LLAMA_NAMES,
    HEAD_NORM_NAMES,
    .attention_output_norm = "post_attention_layernorm",
    .mlp_norm = "pre_feedforward_layernorm",
    .mlp_output_norm = "post_feedforward_layernorm",
};
static const pd_tensor_names gpt2_names = {
    .tokens = "wte",
    .positions = "wpe",
    .final_norm = "ln_f",
    .layers = "h",
    .attention_norm = "ln_1",
    .qkv = {"attn.c_attn"},
    .attention_output = "attn.c_proj",
    .mlp_norm = "ln_2",
    .mlp_input = {"mlp.c_fc"},
    .mlp_output = "mlp.c_proj",
};

// clang-format off
static const pd_family families[] = {
    {
        .model_type = "llama",
        .defaults = JSON({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
            "num_attention_heads": 32, "max_position_embeddings": 2048}),
        .keys = &llama_keys, .names = &llama_names, .norm = PD_NORM_RMS,
        .qkv_bias = PD_BIAS_IF_CONFIGURED, .output_bias = PD_BIAS_IF_CONFIGURED, .mlp_bias = PD_BIAS_IF_CONFIGURED,
    },
    {
        .model_type = "mistral",
        .defaults = JSON({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
            "sliding_window": 4096}),
        .keys = &llama_keys, .names = &llama_names, .norm = PD_NORM_RMS,
        .windows = PD_WINDOW_ALL_LAYERS,
    },
    {
        .model_type = "mixtral",
        .defaults = JSON({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2}),
        .keys = &mixtral_keys, .names = &mixtral_names, .norm = PD_NORM_RMS,
        .windows = PD_WINDOW_ALL_LAYERS, .default_n_experts = 8,
    },
    {
        .model_type = "qwen2",
        .defaults = JSON({
            "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
            "sliding_window": 4096, "max_window_layers": 28}),
        .keys = &llama_keys, .names = &llama_names, .norm = PD_NORM_RMS,
        .qkv_bias = PD_BIAS_ALWAYS, .windows = PD_WINDOW_LATE_LAYERS,
    },
    {
        .model_type = "qwen3",
        .defaults = JSON({
            "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
            "sliding_window": 4096, "max_window_layers": 28}),
        .keys = &llama_keys, .names = &qwen3_names, .norm = PD_NORM_RMS,
        .qkv_bias = PD_BIAS_IF_CONFIGURED, .output_bias = PD_BIAS_IF_CONFIGURED, .windows = PD_WINDOW_LATE_LAYERS,
    },
    {
        .model_type = "qwen3_moe",
        .defaults = JSON({
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
            "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
            "sliding_window": 4096, "moe_intermediate_size": 768, "num_experts_per_tok": 8}),
        .keys = &qwen3_moe_keys, .names = &qwen3_moe_names, .norm = PD_NORM_RMS,
        .qkv_bias = PD_BIAS_IF_CONFIGURED, .output_bias = PD_BIAS_IF_CONFIGURED, .windows = PD_WINDOW_IF_ENABLED,
        .default_n_experts = 128,
    },
    {
        .model_type = "gemma3_text", .multimodal_type = "gemma3",
        .defaults = JSON({
            "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
            "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6}),
        .keys = &gemma_keys, .names = &gemma_names, .norm = PD_NORM_RMS,
        .qkv_bias = PD_BIAS_IF_CONFIGURED, .output_bias = PD_BIAS_IF_CONFIGURED, .windows = PD_WINDOW_PATTERN,
        .norms_stored_less_one = true, .scales_embedding = true, .scales_by_setting = true,
    },
    {
        .model_type = "gpt2",
        .defaults = JSON({
            "vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024,
            "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true}),
        .keys = &gpt2_keys, .names = &gpt2_names, .norm = PD_NORM_LAYER,
        .qkv_bias = PD_BIAS_ALWAYS, .output_bias = PD_BIAS_ALWAYS, .mlp_bias = PD_BIAS_ALWAYS,
        .transposed = true,
    },
};
// clang-format on

pd_status pd_family_find(const char *model_type, const pd_family **out, pd_error *err) {
    for (const pd_family *family = families; family < families + PD_COUNT(families); family++) {
        if (strcmp(model_type, family->model_type) == 0 ||
            (family->multimodal_type && strcmp(model_type, family->multimodal_type) == 0)) {
            *out = family;
            return PD_OK;
        }
    }
    pd_buf known = {0};
    for (const pd_family *family = families; family < families + PD_COUNT(families); family++) {
        pd_buf_printf(&known, "%s%s", known.size ? ", " : "", family->model_type);
        if (family->multimodal_type) pd_buf_printf(&known, ", %s", family->multimodal_type);
    }
    pd_error_set(err, PD_UNSUPPORTED, "model_type \"%.64s\" is not supported (these are: %s)", model_type,
                 pd_buf_str(&known).data);
    pd_buf_free(&known);
    return PD_UNSUPPORTED;
}
