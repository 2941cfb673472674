/* config.json, generation_config.json, the index of shards, a safetensors header, and the data that follows it. */
#include "base/checksum.h"
#include "base/math.h"
#include "model/checkpoint.h"
#include "model/config.h"
#include "model/generation_defaults.h"
#include "model/weights.h"
#include "tests/fuzz/fuzz.h"

#include <endian.h>
#include <math.h>

enum { VOCAB_SIZE = 100, MAX_LOADED_SIZE = 256 };

static bool read_config(pd_model_config *out) {
    pd_model_config config;
    pd_error err = {0};
    if (!fuzz_accepted(pd_model_config_read(fuzz_folder(), &config, &err), &err)) return false;
    PD_ASSERT(config.n_layers > 0 && config.n_layers <= PD_MAX_LAYERS && config.max_positions <= PD_MAX_POSITIONS);
    PD_ASSERT(config.n_kv_heads > 0 && config.n_q_heads % config.n_kv_heads == 0 && config.head_dim > 0);
    PD_ASSERT(pd_qkv_width(&config) == ((uint64_t)config.n_q_heads + 2ULL * config.n_kv_heads) * config.head_dim);
    PD_ASSERT(isfinite(config.attention_scale) && isfinite(config.embedding_scale) && isfinite(config.norm_epsilon));
    for (uint32_t i = 0; i < config.n_layers; i++) PD_ASSERT(config.layer_kinds[i] == PD_LAYER_FULL || config.window);
    PD_ASSERT(config.experts.n_chosen <= PD_MIN(config.experts.n_experts, PD_MAX_CHOSEN_EXPERTS));
    for (uint32_t i = 0; i < config.n_layers; i++)
        PD_ASSERT(config.experts.sparse[i] ? config.experts.n_chosen && config.experts.expert_size : config.mlp_size);
    *out = config;
    return true;
}

static void read_defaults(void) {
    pd_generation_defaults defaults;
    pd_error err = {0};
    if (!fuzz_accepted(pd_generation_defaults_read(fuzz_folder(), VOCAB_SIZE, false, &defaults, &err), &err)) return;
    PD_ASSERT(defaults.temperature >= 0 && isfinite(defaults.temperature) && defaults.repetition_penalty > 0);
    for (uint32_t i = 0; i < defaults.n_eos_tokens; i++) PD_ASSERT((uint32_t)defaults.eos_tokens[i] < VOCAB_SIZE);
}

static void read_tensor(const pd_checkpoint *checkpoint, const char *name, pd_shape shape, size_t file_size) {
    pd_tensor tensor;
    pd_error err = {0};
    if (!fuzz_accepted(pd_checkpoint_get(checkpoint, name, shape, &tensor, &err), &err)) return;
    size_t size = pd_shape_size(shape) * pd_dtype_size(tensor.type);
    PD_ASSERT(pd_checkpoint_has(checkpoint, name) && tensor.offset <= file_size && size <= file_size - tensor.offset);
    pd_checksum(tensor.data, size);
}

static void load_model(const pd_checkpoint *checkpoint, const pd_model_config *config) {
    static pd_weights weights;
    pd_device *device;
    pd_error err = {0};
    if (config->n_layers > MAX_LOADED_SIZE || PD_MAX(config->hidden_size, config->mlp_size) > MAX_LOADED_SIZE ||
        pd_qkv_width(config) > MAX_LOADED_SIZE)
        return;
    PD_ASSERT(pd_device_open(&(pd_device_config){.kind = PD_DEVICE_CPU, .n_threads = 1}, &device, &err) == PD_OK);
    fuzz_accepted(pd_weights_load(device, config, checkpoint, 0, &weights, &err), &err);
    pd_device_close(device);
}

/* `config` may be NULL. */
static void read_weights(size_t file_size, const pd_model_config *config) {
    pd_checkpoint *checkpoint = NULL;
    pd_error err = {0};
    if (!fuzz_accepted(pd_checkpoint_open(fuzz_folder(), &checkpoint, &err), &err)) return;
    read_tensor(checkpoint, "matrix", (pd_shape){2, 3, 0}, file_size);
    read_tensor(checkpoint, "vector", (pd_shape){1, 2, 0}, file_size);
    read_tensor(checkpoint, "stack", (pd_shape){2, 3, 2}, file_size);
    if (config) load_model(checkpoint, config);
    pd_checkpoint_close(checkpoint);
}

void fuzz_one(pd_str input) {
    fuzz_put_file("config.json", fuzz_next_part(&input));
    fuzz_put_file("generation_config.json", fuzz_next_part(&input));
    pd_str index = fuzz_next_part(&input), header = fuzz_next_part(&input), data = fuzz_next_bytes(&input);

    /* Without a header, the data is the whole file. */
    pd_buf file = {0};
    if (header.size) pd_buf_append(&file, &(uint64_t){htole64(header.size)}, sizeof(uint64_t));
    pd_buf_append(&file, header.data, header.size);
    pd_buf_append(&file, data.data, data.size);
    fuzz_put_file("model.safetensors.index.json", index);
    fuzz_put_file(index.size ? "shard" : "model.safetensors", pd_buf_str(&file));
    fuzz_put_file(index.size ? "model.safetensors" : "shard", (pd_str){0});

    pd_model_config config;
    bool configured = read_config(&config);
    read_defaults();
    read_weights(file.size, configured ? &config : NULL);
    pd_buf_free(&file);
}
