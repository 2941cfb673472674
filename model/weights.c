#include "model/weights.h"

#include "base/math.h"
#include "model/family.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { VECTOR_ALIGNMENT = 64, MAX_NAME = 160 };

/* After the first failure every function below does nothing, so the failure is checked once. */
typedef struct {
    pd_device *device;
    const pd_model_config *config;
    const pd_checkpoint *checkpoint;
    pd_rng dummy_seeds;
    char scope[MAX_NAME / 2]; /* goes before module names */
    /* Norms and frequencies gather on the host and reach the device in one copy. */
    float *vectors, *device_vectors;
    size_t n_vector_floats;
    float *biases, *next_bias;
    pd_error err;
} loader;

typedef struct {
    char text[MAX_NAME];
} tensor_name;

static bool failed(const loader *load) { return load->err.status != PD_OK; }

static tensor_name name_of(const loader *load, const char *module, const char *suffix) {
    tensor_name name;
    snprintf(name.text, sizeof name.text, "%s%s%s", load->scope, module, suffix);
    return name;
}

static bool has(const loader *load, tensor_name name) {
    return load->checkpoint && pd_checkpoint_has(load->checkpoint, name.text);
}

/* Without a checkpoint, or after a failure, the tensor has no data. */
static pd_tensor get(loader *load, tensor_name name, pd_shape shape) {
    pd_tensor tensor;
    if (load->checkpoint && !failed(load) &&
        pd_checkpoint_get(load->checkpoint, name.text, shape, &tensor, &load->err) == PD_OK)
        return tensor;
    return (pd_tensor){.fd = -1, .type = load->config->dtype};
}

static void read_floats(loader *load, tensor_name name, uint32_t count, float dummy_value, float *out) {
    pd_tensor tensor = get(load, name, (pd_shape){1, count});
    if (tensor.data) {
        pd_to_f32(out, tensor.data, tensor.type, count);
    } else {
        for (uint32_t i = 0; i < count; i++) out[i] = dummy_value;
    }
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
    read_floats(load, name_of(load, module, ".weight"), width, 1 - offset, weight);
    for (uint32_t i = 0; i < width; i++) weight[i] += offset;
    if (norm.kind == PD_NORM_LAYER)
        read_floats(load, name_of(load, module, ".bias"), width, 0, new_vector(load, width, &norm.bias));
    return norm;
}

static void add_part(loader *load, pd_matrix_source *source, pd_tensor tensor, uint32_t n_outputs) {
    source->parts[source->n_parts++] = (pd_matrix_part){.data = tensor.data,
                                                        .fd = tensor.fd,
                                                        .offset = tensor.offset,
                                                        .seed = pd_rng_next(&load->dummy_seeds),
                                                        .type = tensor.type,
                                                        .n_outputs = n_outputs};
}

static pd_matrix *submit(loader *load, const pd_matrix_source *source) {
    pd_matrix *matrix = NULL;
    if (!failed(load)) load->device->ops->load_matrix(load->device, source, &matrix, &load->err);
    return matrix;
}

/* Stacks the modules, of which there are up to PD_MAX_MATRIX_PARTS before a NULL. A pair is gate and up. */
static pd_matrix *load_linear(loader *load, const char *const *modules, const uint32_t *n_outputs, uint32_t n_inputs,
                              bool biased) {
    pd_matrix_source source = {.n_inputs = n_inputs,
                               .transposed = load->checkpoint && load->config->family->transposed,
                               .bias = biased ? load->next_bias : NULL,
                               .fp8 = load->config->fp8};
    for (uint32_t i = 0; i < PD_MAX_MATRIX_PARTS && modules[i]; i++) {
        pd_shape shape = source.transposed ? (pd_shape){n_inputs, n_outputs[i]} : (pd_shape){n_outputs[i], n_inputs};
        add_part(load, &source, get(load, name_of(load, modules[i], ".weight"), shape), n_outputs[i]);
        if (!biased) continue;
        read_floats(load, name_of(load, modules[i], ".bias"), n_outputs[i], 0, load->next_bias);
        load->next_bias += n_outputs[i];
    }
    source.gated = source.n_parts == 2;
    return submit(load, &source);
}

static pd_matrix *load_output(loader *load, const char *module, uint32_t n_inputs, bool biased) {
    const char *modules[PD_MAX_MATRIX_PARTS] = {module};
    const uint32_t n_outputs[PD_MAX_MATRIX_PARTS] = {load->config->hidden_size};
    return load_linear(load, modules, n_outputs, n_inputs, biased);
}

/* Tools that calibrate an FP8 cache put the scale on the attention module or on the projection. */
static float load_kv_scale(loader *load, const char *on_attention, const char *on_projection) {
    tensor_name name = name_of(load, "self_attn.", on_attention);
    if (!has(load, name)) name = name_of(load, "self_attn.", on_projection);
    float scale = 1;
    if (has(load, name)) read_floats(load, name, 1, 1, &scale);
    if (!failed(load) && !(isnormal(scale) && scale > 0))
        pd_error_set(&load->err, PD_INVALID, "the checkpoint's %s is not a positive number", name.text);
    return scale;
}

static void load_layer(loader *load, pd_layer_weights *layer) {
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
    layer->mlp.input = load_linear(load, names->mlp_input, mlp_outputs, hidden, config->mlp_bias);
    layer->mlp.output = load_output(load, names->mlp_output, config->mlp_size, config->mlp_bias);
    layer->mlp.output_norm = load_norm(load, names->mlp_output_norm, hidden);
}

static pd_matrix *load_table(loader *load, pd_tensor tensor, uint32_t n_rows) {
    pd_matrix_source source = {.n_inputs = load->config->hidden_size};
    add_part(load, &source, tensor, n_rows);
    return submit(load, &source);
}

/* As in transformers, tied tables are stored under either name or both, and two that differ are not tied after all. */
static void load_tokens_and_head(loader *load, pd_weights *weights) {
    const pd_model_config *config = load->config;
    pd_shape shape = {config->vocab_size, config->hidden_size};
    tensor_name tokens_name = name_of(load, config->family->names->tokens, ".weight");
    tensor_name head_name = {"language_model.lm_head.weight"};
    if (!has(load, head_name)) head_name = (tensor_name){"lm_head.weight"};
    if (config->tied_head && !has(load, head_name)) head_name = tokens_name;
    if (config->tied_head && !has(load, tokens_name)) tokens_name = head_name;

    pd_tensor tokens = get(load, tokens_name, shape), head = get(load, head_name, shape);
    weights->head = weights->tokens = load_table(load, tokens, shape.n_rows);
    bool tied = config->tied_head && tokens.type == head.type;
    if (tied && tokens.data && head.data && tokens.data != head.data)
        tied = memcmp(tokens.data, head.data, (size_t)shape.n_rows * shape.n_columns * pd_dtype_size(head.type)) == 0;
    if (!tied) weights->head = load_table(load, head, shape.n_rows);
}

/* What goes before the names depends on the class that saved the model. */
static const char *find_prefix(const loader *load) {
    static const char *const prefixes[] = {
        "model.", "transformer.", "", "language_model.model.", "model.language_model.", "language_model."};
    const pd_tensor_names *names = load->config->family->names;
    for (size_t i = 0; i < PD_COUNT(prefixes); i++) {
        tensor_name name;
        snprintf(name.text, sizeof name.text, "%s%s.0.%s.weight", prefixes[i], names->layers, names->attention_norm);
        if (has(load, name)) return prefixes[i];
    }
    return prefixes[0];
}

static void load_all(loader *load, pd_weights *weights) {
    const pd_model_config *config = load->config;
    const pd_tensor_names *names = config->family->names;
    const char *prefix = find_prefix(load);
    for (uint32_t i = 0; i < config->n_layers; i++) {
        snprintf(load->scope, sizeof load->scope, "%s%s.%u.", prefix, names->layers, i);
        load_layer(load, &weights->layers[i]);
    }
    snprintf(load->scope, sizeof load->scope, "%s", prefix);
    weights->final_norm = load_norm(load, names->final_norm, config->hidden_size);
    if (names->positions) {
        pd_shape shape = {config->max_positions, config->hidden_size};
        pd_tensor positions = get(load, name_of(load, names->positions, ".weight"), shape);
        weights->positions = load_table(load, positions, shape.n_rows);
    }
    for (int kind = 0; kind < PD_N_LAYER_KINDS; kind++) {
        if (config->ropes[kind].kind == PD_ROPE_NONE) continue;
        float *frequencies = new_vector(load, config->head_dim / 2, &weights->frequencies[kind]);
        pd_rope_frequencies(&config->ropes[kind], config->head_dim, frequencies);
    }
    load_tokens_and_head(load, weights);
}

static void allocate(loader *load) {
    const pd_model_config *config = load->config;
    /* A layer has at most six norms, each with a weight and a bias. One layer more covers what lies outside them. */
    size_t widest = PD_ROUND_UP((size_t)PD_MAX(config->hidden_size, config->head_dim), VECTOR_ALIGNMENT);
    size_t n_floats = widest * 12 * (config->n_layers + 1);
    size_t layer_biases = pd_qkv_width(config) + 2 * ((size_t)config->hidden_size + config->mlp_size);
    load->vectors = calloc(n_floats, sizeof(float));
    load->next_bias = load->biases = calloc(layer_biases * config->n_layers, sizeof(float));
    void *on_device = NULL;
    if (load->vectors && load->biases)
        load->device->ops->alloc(load->device, n_floats * sizeof(float), &on_device, &load->err);
    else
        (void)pd_fail_no_memory(&load->err);
    load->device_vectors = on_device;
}

pd_status pd_weights_load(pd_device *device, const pd_model_config *config, const pd_checkpoint *checkpoint,
                          uint64_t dummy_seed, pd_weights *out, pd_error *err) {
    loader load = {.device = device, .config = config, .checkpoint = checkpoint, .dummy_seeds = {.seed = dummy_seed}};
    allocate(&load);
    if (load.device_vectors) load_all(&load, out);
    /* Also after a failure: the device may still be reading the files and the biases. */
    pd_error late_error;
    device->ops->finish_loading(device, failed(&load) ? &late_error : &load.err);
    if (!failed(&load))
        device->ops->write(device, load.device_vectors, load.vectors, load.n_vector_floats * sizeof(float));
    free(load.vectors);
    free(load.biases);
    return failed(&load) ? pd_fail(err, load.err.status, "%s", load.err.message) : PD_OK;
}
