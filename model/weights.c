#include "model/weights.h"

#include "base/log.h"
#include "base/math.h"
#include "model/expert_weights.h"
#include "model/family.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { VECTOR_ALIGNMENT = 64 };

typedef struct {
    pd_loader tensors;
    const pd_model_config *config;
    /* Norms and frequencies gather on the host and reach the device in one copy. */
    float *vectors, *device_vectors;
    size_t n_vector_floats;
    float *biases, *next_bias;
} loader;

static pd_tensor_name name_of(const loader *load, const char *module, const char *suffix) {
    return pd_loader_name(&load->tensors, "%s%s", module, suffix);
}

/* Gives the host's side of a new vector, to be filled. */
static float *new_vector(loader *load, uint32_t count, const float **on_device) {
    size_t start = load->n_vector_floats;
    load->n_vector_floats += PD_ROUND_UP((size_t)count, VECTOR_ALIGNMENT);
    *on_device = load->device_vectors + start;
    return load->vectors + start;
}

static pd_norm load_norm(loader *load, const char *module, uint32_t width) {
    if (!module) return (pd_norm){.kind = PD_NORM_NONE};
    const pd_family *family = load->config->family;
    pd_norm norm = {.kind = family->norm, .epsilon = load->config->norm_epsilon};
    float offset = family->norms_stored_less_one ? 1 : 0;
    float *weight = new_vector(load, width, &norm.weight);
    pd_loader_read_floats(&load->tensors, name_of(load, module, ".weight"), width, 1 - offset, weight);
    for (uint32_t i = 0; i < width; i++) weight[i] += offset;
    if (norm.kind == PD_NORM_LAYER)
        pd_loader_read_floats(&load->tensors, name_of(load, module, ".bias"), width, 0,
                              new_vector(load, width, &norm.bias));
    return norm;
}

/* Stacks the modules, of which there are up to PD_MAX_MATRIX_PARTS before a NULL. A pair is gate and up. */
static pd_matrix *load_linear(loader *load, const char *const *modules, const uint32_t *n_outputs, uint32_t n_inputs,
                              bool biased) {
    pd_matrix_source source = {.n_inputs = n_inputs, .bias = biased ? load->next_bias : NULL};
    for (uint32_t i = 0; i < PD_MAX_MATRIX_PARTS && modules[i]; i++) {
        pd_tensor_name name = name_of(load, modules[i], ".weight");
        pd_matrix_part part = pd_loader_get_part(&load->tensors, name, (pd_shape){n_outputs[i], n_inputs, 0});
        pd_loader_add_part(&load->tensors, &source, part, name);
        if (!biased) continue;
        pd_loader_read_floats(&load->tensors, name_of(load, modules[i], ".bias"), n_outputs[i], 0, load->next_bias);
        load->next_bias += n_outputs[i];
    }
    source.gated = source.n_parts == 2;
    return pd_loader_submit(&load->tensors, &source, 1, false);
}

static pd_matrix *load_output(loader *load, const char *module, uint32_t n_inputs, bool biased) {
    const char *modules[PD_MAX_MATRIX_PARTS] = {module};
    const uint32_t n_outputs[PD_MAX_MATRIX_PARTS] = {load->config->hidden_size};
    return load_linear(load, modules, n_outputs, n_inputs, biased);
}

/* Tools that calibrate an FP8 cache put the scale on the attention module or on the projection. */
static float load_kv_scale(loader *load, const char *on_attention, const char *on_projection) {
    pd_tensor_name name = name_of(load, "self_attn.", on_attention);
    if (!pd_loader_has(&load->tensors, name)) name = name_of(load, "self_attn.", on_projection);
    float scale = 1;
    if (pd_loader_has(&load->tensors, name)) pd_loader_read_floats(&load->tensors, name, 1, 1, &scale);
    if (!(isnormal(scale) && scale > 0))
        pd_loader_fail(&load->tensors, PD_INVALID, "the checkpoint's %s is not a positive number", name.text);
    return scale;
}

static void load_layer(loader *load, bool sparse, pd_layer_weights *layer) {
    const pd_model_config *config = load->config;
    const pd_tensor_names *names = config->family->names;
    uint32_t hidden = config->hidden_size, q = pd_q_width(config), kv = config->n_kv_heads * config->head_dim;
    const uint32_t qkv_outputs[PD_MAX_MATRIX_PARTS] = {names->qkv[1] ? q : pd_qkv_width(config), kv, kv};
    const uint32_t mlp_outputs[PD_MAX_MATRIX_PARTS] = {config->mlp_size, config->mlp_size};

    layer->attention.norm = load_norm(load, names->attention_norm, hidden);
    layer->attention.input = load_linear(load, names->qkv, qkv_outputs, hidden, config->qkv_bias);
    layer->q_norm = load_norm(load, names->q_norm, config->head_dim);
    layer->k_norm = load_norm(load, names->k_norm, config->head_dim);
    layer->key_scale = load_kv_scale(load, "k_scale", "k_proj.k_scale");
    layer->value_scale = load_kv_scale(load, "v_scale", "v_proj.v_scale");
    layer->attention.output = load_output(load, names->attention_output, q, config->output_bias);
    layer->attention.output_norm = load_norm(load, names->attention_output_norm, hidden);

    layer->mlp.norm = load_norm(load, names->mlp_norm, hidden);
    if (sparse) {
        pd_expert_weights_load(&load->tensors, layer);
    } else {
        layer->mlp.input = load_linear(load, names->mlp_input, mlp_outputs, hidden, config->mlp_bias);
        layer->mlp.output = load_output(load, names->mlp_output, config->mlp_size, config->mlp_bias);
    }
    layer->mlp.output_norm = load_norm(load, names->mlp_output_norm, hidden);
}

/* As in transformers, tied tables are stored under either name or both, and two that differ are not tied after all. */
static void load_tokens_and_head(loader *load, pd_weights *weights) {
    const pd_model_config *config = load->config;
    pd_shape shape = {config->vocab_size, config->hidden_size, 0};
    pd_tensor_name tokens_name = name_of(load, config->family->names->tokens, ".weight");
    pd_tensor_name head_name = {"language_model.lm_head.weight"};
    if (!pd_loader_has(&load->tensors, head_name)) head_name = (pd_tensor_name){"lm_head.weight"};
    if (config->tied_head && !pd_loader_has(&load->tensors, head_name)) head_name = tokens_name;
    if (config->tied_head && !pd_loader_has(&load->tensors, tokens_name)) tokens_name = head_name;

    pd_tensor tokens = pd_loader_get(&load->tensors, tokens_name, shape),
              head = pd_loader_get(&load->tensors, head_name, shape);
    weights->head = weights->tokens = pd_loader_table(&load->tensors, tokens, shape);
    bool tied = config->tied_head && tokens.type == head.type;
    if (tied && tokens.data && head.data && tokens.data != head.data)
        tied = memcmp(tokens.data, head.data, pd_shape_size(shape) * pd_dtype_size(head.type)) == 0;
    if (!tied) weights->head = pd_loader_table(&load->tensors, head, shape);
}

/* What goes before the names depends on the class that saved the model. */
static const char *find_prefix(const loader *load) {
    static const char *const prefixes[] = {
        "model.", "transformer.", "", "language_model.model.", "model.language_model.", "language_model."};
    const pd_tensor_names *names = load->config->family->names;
    for (size_t i = 0; i < PD_COUNT(prefixes); i++) {
        pd_tensor_name name;
        snprintf(name.text, sizeof name.text, "%s%s.0.%s.weight", prefixes[i], names->layers, names->attention_norm);
        if (pd_loader_has(&load->tensors, name)) return prefixes[i];
    }
    return prefixes[0];
}

static void load_all(loader *load, pd_weights *weights) {
    const pd_model_config *config = load->config;
    const pd_tensor_names *names = config->family->names;
    const char *prefix = find_prefix(load);
    for (uint32_t i = 0; i < config->n_layers; i++) {
        snprintf(load->tensors.scope, sizeof load->tensors.scope, "%s%s.%u.", prefix, names->layers, i);
        load_layer(load, config->experts.sparse[i], &weights->layers[i]);
    }
    snprintf(load->tensors.scope, sizeof load->tensors.scope, "%s", prefix);
    weights->final_norm = load_norm(load, names->final_norm, config->hidden_size);
    if (names->positions) {
        pd_shape shape = {config->max_positions, config->hidden_size, 0};
        pd_tensor positions = pd_loader_get(&load->tensors, name_of(load, names->positions, ".weight"), shape);
        weights->positions = pd_loader_table(&load->tensors, positions, shape);
    }
    for (int kind = 0; kind < PD_N_LAYER_KINDS; kind++) {
        if (config->ropes[kind].kind == PD_ROPE_NONE) continue;
        float *frequencies = new_vector(load, config->head_dim / 2, &weights->frequencies[kind]);
        pd_rope_frequencies(&config->ropes[kind], config->head_dim, frequencies);
    }
    load_tokens_and_head(load, weights);
    if (config->stored_in_fp8 && load->tensors.checkpoint && !load->tensors.has_met_fp8 &&
        !pd_loader_failed(&load->tensors))
        pd_log_warning("no weight is in FP8, and none is rounded to it while config.json has a quantization_config");
}

static void allocate(loader *load, pd_device *device) {
    const pd_model_config *config = load->config;
    /* A layer has at most six norms, each with a weight and a bias. One layer more covers what lies outside them. */
    size_t widest = PD_ROUND_UP((size_t)PD_MAX(config->hidden_size, config->head_dim), VECTOR_ALIGNMENT);
    size_t n_floats = widest * 12 * (config->n_layers + 1);
    size_t layer_biases = pd_qkv_width(config) + 2 * ((size_t)config->hidden_size + config->mlp_size);
    load->vectors = calloc(n_floats, sizeof(float));
    load->next_bias = load->biases = calloc(layer_biases * config->n_layers, sizeof(float));
    void *on_device = NULL;
    if (load->vectors && load->biases)
        device->ops->alloc(device, n_floats * sizeof(float), &on_device, &load->tensors.err);
    else
        (void)pd_fail_no_memory(&load->tensors.err);
    load->device_vectors = on_device;
}

pd_status pd_weights_load(pd_device *device, const pd_model_config *config, const pd_checkpoint *checkpoint,
                          uint64_t dummy_seed, pd_weights *out, pd_error *err) {
    loader load = {
        .tensors = {.device = device, .config = config, .checkpoint = checkpoint, .dummy_seeds = {.seed = dummy_seed}},
        .config = config};
    allocate(&load, device);
    if (load.device_vectors) load_all(&load, out);
    /* Also after a failure: the device may still be reading the files and the biases. */
    pd_error late_error;
    device->ops->finish_loading(device, pd_loader_failed(&load.tensors) ? &late_error : &load.tensors.err);
    if (!pd_loader_failed(&load.tensors))
        device->ops->write(device, load.device_vectors, load.vectors, load.n_vector_floats * sizeof(float));
    free(load.vectors);
    free(load.biases);
    return pd_loader_failed(&load.tensors) ? pd_fail(err, load.tensors.err.status, "%s", load.tensors.err.message)
                                           : PD_OK;
}
