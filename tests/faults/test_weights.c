/* Memory may run out anywhere among the scales and the experts of a checkpoint. */
#include "base/file.h"
#include "model/weights.h"
#include "tests/faults/inject.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#define SEPARATOR "\n----\n"

static void save(const char *folder, const char *name, const void *data, size_t size) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    CHECK_OK(pd_file_replace(path, data, size, &check_error));
}

/* The fuzzer's seeds are whole models, in five parts. */
static const char *unpack_seed(const char *name) {
    char path[PATH_MAX], *parts[5];
    pd_buf seed = {0}, file = {0};
    snprintf(path, sizeof path, "tests/fuzz/corpus/checkpoint/%s", name);
    CHECK_OK(pd_file_read(path, SIZE_MAX, &seed, &check_error));
    parts[0] = seed.data;
    for (size_t i = 1; i < 5; i++) {
        char *end = strstr(parts[i - 1], SEPARATOR);
        CHECK(end);
        *end = '\0';
        parts[i] = end + strlen(SEPARATOR);
    }
    pd_buf_append(&file, &(uint64_t){strlen(parts[3])}, sizeof(uint64_t));
    pd_buf_printf(&file, "%s%s", parts[3], parts[4]);
    const char *folder = check_scratch_dir();
    save(folder, "config.json", parts[0], strlen(parts[0]));
    save(folder, "model.safetensors", file.data, file.size);
    pd_buf_free(&file);
    pd_buf_free(&seed);
    return folder;
}

static void sweep_loading(const char *seed, bool dummy_weights) {
    static pd_weights weights;
    const char *folder = unpack_seed(seed);
    pd_model_config config;
    pd_checkpoint *checkpoint = NULL;
    CHECK_OK(pd_model_config_read(folder, &config, &check_error));
    if (!dummy_weights) CHECK_OK(pd_checkpoint_open(folder, &checkpoint, &check_error));
    for (fault_sweep sweep = {FAULT_MEMORY, seed, .stride = 1}; fault_next(&sweep);) {
        pd_device *device;
        CHECK_OK(pd_device_open(&(pd_device_config){.kind = PD_DEVICE_CPU, .n_threads = 1}, &device, &check_error));
        fault_expose(true);
        const pd_status status = pd_weights_load(device, &config, checkpoint, 0, &weights, &check_error);
        fault_expose(false);
        pd_device_close(device);
        if (status != PD_OK) CHECK_CONTAINS(check_error.message, "memory");
        if (!fault_fired()) CHECK_OK(status);
    }
    pd_checkpoint_close(checkpoint);
}

TEST(scales_of_outputs) { sweep_loading("compressed-tensors", false); }
TEST(experts_with_scales_of_blocks) { sweep_loading("mixtral-fp8-blocks", false); }
TEST(fused_experts) { sweep_loading("qwen3-moe-fused", false); }
TEST(experts_rounded_at_load) { sweep_loading("qwen3-moe-fused", true); }
