#include "model/checkpoint.h"

#include "model/settings.h"

#include <stdlib.h>
#include <string.h>

#define SINGLE_NAME "model.safetensors"
#define INDEX_NAME "model.safetensors.index.json"

enum { MAX_SHARDS = 1024 };

struct pd_checkpoint {
    const char *folder;
    json_t *index;
    json_t *weight_map; /* within the index: tensor name to shard name; NULL for a single file */
    uint32_t n_shards;
    struct {
        const char *name;
        pd_safetensors *file;
    } shards[MAX_SHARDS];
};

static pd_status add_shard(pd_checkpoint *checkpoint, const char *name, pd_error *err) {
    pd_buf path = {0};
    pd_buf_printf(&path, "%s/%s", checkpoint->folder, name);
    pd_safetensors **file = &checkpoint->shards[checkpoint->n_shards].file;
    pd_status status = path.failed ? pd_fail_no_memory(err) : pd_safetensors_open(path.data, file, err);
    if (status == PD_OK) checkpoint->shards[checkpoint->n_shards++].name = name;
    pd_buf_free(&path);
    return status;
}

static const pd_safetensors *shard_named(const pd_checkpoint *checkpoint, const char *name) {
    for (uint32_t i = 0; name && i < checkpoint->n_shards; i++)
        if (strcmp(name, checkpoint->shards[i].name) == 0) return checkpoint->shards[i].file;
    return NULL;
}

static pd_status open_shards(pd_checkpoint *checkpoint, pd_error *err) {
    const char *folder = checkpoint->folder;
    pd_status status = pd_settings_load(folder, INDEX_NAME, &checkpoint->index, err);
    if (status == PD_NOT_FOUND)
        return pd_fail(err, PD_NOT_FOUND,
                       "%s has neither " SINGLE_NAME " nor " INDEX_NAME
                       "; other formats, such as pytorch_model.bin and GGUF, are not supported",
                       folder);
    PD_TRY(status);
    checkpoint->weight_map = json_object_get(checkpoint->index, "weight_map");
    if (!json_is_object(checkpoint->weight_map))
        return pd_fail(err, PD_INVALID, "%s/" INDEX_NAME ": weight_map is missing", folder);
    const char *tensor;
    json_t *value;
    json_object_foreach(checkpoint->weight_map, tensor, value) {
        const char *name = json_string_value(value);
        if (!name || strchr(name, '/') || strspn(name, ".") == strlen(name))
            return pd_fail(err, PD_INVALID,
                           "%s/" INDEX_NAME ": the shard \"%.100s\" of %.100s is not the name of a file in that folder",
                           folder, name ? name : "", tensor);
        if (shard_named(checkpoint, name)) continue;
        if (checkpoint->n_shards == MAX_SHARDS)
            return pd_fail(err, PD_UNSUPPORTED, "%s/" INDEX_NAME ": more than %d shards", folder, MAX_SHARDS);
        PD_TRY(add_shard(checkpoint, name, err));
    }
    return PD_OK;
}

pd_status pd_checkpoint_open(const char *folder, pd_checkpoint **out, pd_error *err) {
    pd_checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (!checkpoint) return pd_fail_no_memory(err);
    checkpoint->folder = folder;
    pd_status status = add_shard(checkpoint, SINGLE_NAME, err);
    if (status == PD_NOT_FOUND) status = open_shards(checkpoint, err);
    if (status != PD_OK) {
        pd_checkpoint_close(checkpoint);
        return status;
    }
    *out = checkpoint;
    return PD_OK;
}

void pd_checkpoint_close(pd_checkpoint *checkpoint) {
    if (!checkpoint) return;
    for (uint32_t i = 0; i < checkpoint->n_shards; i++) pd_safetensors_close(checkpoint->shards[i].file);
    json_decref(checkpoint->index);
    free(checkpoint);
}

static const pd_safetensors *shard_with(const pd_checkpoint *checkpoint, const char *tensor) {
    if (!checkpoint->weight_map) return checkpoint->shards[0].file;
    return shard_named(checkpoint, json_string_value(json_object_get(checkpoint->weight_map, tensor)));
}

bool pd_checkpoint_has(const pd_checkpoint *checkpoint, const char *name) {
    if (checkpoint->weight_map) return json_object_get(checkpoint->weight_map, name) != NULL;
    return pd_safetensors_has(checkpoint->shards[0].file, name);
}

pd_status pd_checkpoint_get(const pd_checkpoint *checkpoint, const char *name, pd_shape shape, pd_tensor *out,
                            pd_error *err) {
    const pd_safetensors *file = shard_with(checkpoint, name);
    if (!file) return pd_fail(err, PD_INVALID, "%s/" INDEX_NAME ": the tensor %s is missing", checkpoint->folder, name);
    return pd_safetensors_get(file, name, shape, out, err);
}

pd_status pd_checkpoint_identify(const pd_checkpoint *checkpoint, pd_buf *identity, pd_error *err) {
    for (uint32_t i = 0; i < checkpoint->n_shards; i++)
        PD_TRY(pd_safetensors_identify(checkpoint->shards[i].file, identity, err));
    const char *tensor;
    json_t *shard;
    json_object_foreach(checkpoint->weight_map, tensor, shard) {
        pd_buf_printf(identity, "%s=%s\n", tensor, json_string_value(shard));
    }
    return PD_OK;
}
