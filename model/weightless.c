#include "model/weightless.h"

#include "base/math.h"
#include "model/settings.h"

#include <string.h>

enum { MAX_HEADS = 1024, MAX_HEAD_DIM = 1024, MAX_HIDDEN_SIZE = 1 << 20 };

/* Architectures spell these in several ways. Gives the first of `keys` that is set, or else the first. */
static const char *spelling(pd_settings model, const char *const *keys) {
    for (const char *const *key = keys; *key; key++)
        if (pd_setting(model, *key)) return *key;
    return keys[0];
}

#define SPELLING(model, ...) spelling(model, (const char *const[]){__VA_ARGS__, NULL})

static pd_dtype read_dtype(pd_settings settings, pd_dtype fallback) {
    const char *name = pd_setting_text(settings, SPELLING(settings, "dtype", "torch_dtype"), "");
    for (pd_dtype type = PD_F32; type <= PD_BF16; type++)
        if (strcmp(name, pd_dtype_name(type)) == 0) return type;
    return fallback;
}

static uint32_t read_kv_heads(pd_settings model, uint32_t n_q_heads) {
    if (pd_setting_flag(model, "multi_query", false) && !pd_setting_flag(model, "new_decoder_architecture", false))
        return 1;
    return pd_setting_count(model, SPELLING(model, "num_key_value_heads", "num_kv_heads"), n_q_heads, 1, MAX_HEADS);
}

static void read_geometry(pd_settings root, pd_model_config *config) {
    pd_settings model = pd_setting(root, "text_config") ? pd_setting_object(root, "text_config") : root;
    config->dtype = read_dtype(root, read_dtype(model, PD_F32));
    config->vocab_size = pd_setting_count(model, "vocab_size", 1, 1, INT32_MAX);
    config->max_positions = pd_setting_count(model, SPELLING(model, "max_position_embeddings", "n_positions"),
                                             PD_MAX_POSITIONS, 1, INT32_MAX);
    config->max_positions = PD_MIN(config->max_positions, PD_MAX_POSITIONS);
    config->n_layers =
        pd_setting_count(model, SPELLING(model, "num_hidden_layers", "n_layer", "n_layers"), 0, 1, PD_MAX_LAYERS);
    config->n_q_heads =
        pd_setting_count(model, SPELLING(model, "num_attention_heads", "n_head", "n_heads"), 0, 1, MAX_HEADS);
    config->n_kv_heads = read_kv_heads(model, config->n_q_heads);
    uint32_t width =
        pd_setting_count(model, SPELLING(model, "hidden_size", "n_embd", "d_model"), 0, 0, MAX_HIDDEN_SIZE);
    config->head_dim = pd_setting_count(model, "head_dim", width / config->n_q_heads, 1, MAX_HEAD_DIM);
    if (config->n_q_heads % config->n_kv_heads)
        pd_settings_fail(model, PD_INVALID, "%u query heads are not a multiple of %u KV heads", config->n_q_heads,
                         config->n_kv_heads);
    if (pd_setting(model, "kv_lora_rank"))
        pd_settings_fail(model, PD_UNSUPPORTED, "kv_lora_rank is set, and latent attention is not supported");
}

pd_status pd_weightless_config_read(const char *folder, pd_model_config *out, pd_error *err) {
    /* A family that we know has defaults for what its file leaves out. */
    pd_status status = pd_model_config_read(folder, out, err);
    if (status == PD_OK) {
        memset(out->layer_kinds, PD_LAYER_FULL, sizeof out->layer_kinds);
        return PD_OK;
    }
    if (status == PD_NO_MEMORY) return status;
    json_t *root = NULL;
    PD_TRY(pd_settings_load(folder, "config.json", &root, err));
    pd_error cause = {0};
    *out = (pd_model_config){0};
    read_geometry((pd_settings){root, &cause}, out);
    json_decref(root);
    return cause.status == PD_OK ? PD_OK : pd_fail(err, cause.status, "%s/config.json: %s", folder, cause.message);
}

static pd_stepper_stats no_stats(const pd_stepper *stepper) {
    (void)stepper;
    return (pd_stepper_stats){0};
}

pd_stepper pd_weightless_stepper(const pd_kv_layout *layout, const pd_step_limits *limits) {
    static const pd_stepper_ops ops = {.stats = no_stats};
    return (pd_stepper){.ops = &ops, .layout = *layout, .limits = *limits};
}
