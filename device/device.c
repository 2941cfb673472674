#include "device/device.h"

#include "device/cpu/cpu.h"
#include "device/module.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static pd_status find_module(char path[PATH_MAX], pd_error *err) {
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - sizeof PD_CUDA_MODULE_FILE);
    char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;
    if (!slash) return pd_fail(err, PD_UNAVAILABLE, "the program's own folder is unknown, so its CUDA module is too");
    memcpy(slash + 1, PD_CUDA_MODULE_FILE, sizeof PD_CUDA_MODULE_FILE);
    if (access(path, F_OK) != 0) return pd_fail(err, PD_UNAVAILABLE, "this build has no CUDA module (%s)", path);
    return PD_OK;
}

/* Neither library is ever closed: CUDA leaves threads and exit handlers behind. */
static pd_status open_gpu(const pd_device_config *config, pd_device **out, pd_error *err) {
    char path[PATH_MAX];
    if (config->dtype == PD_F32) return pd_fail(err, PD_UNSUPPORTED, "float32 runs on the CPU only");
    /* The driver first: without it, the module would bring in 200 MB of libraries for nothing. */
    if (!dlopen("libcuda.so.1", RTLD_LAZY)) return pd_fail(err, PD_UNAVAILABLE, "no NVIDIA driver is installed");
    PD_TRY(find_module(path, err));
    void *module = dlopen(path, RTLD_NOW);
    pd_cuda_open_fn *open_cuda = module ? (pd_cuda_open_fn *)dlsym(module, PD_CUDA_OPEN_SYMBOL) : NULL;
    if (!open_cuda) return pd_fail(err, PD_UNAVAILABLE, "cannot load the CUDA module: %s", dlerror());
    PD_TRY(open_cuda(PD_VERSION, config, out, err));
    (*out)->module = module;
    return PD_OK;
}

pd_status pd_device_open(const pd_device_config *config, pd_device **out, pd_error *err) {
    pd_error no_gpu;
    const char *reason = "it was asked for";
    switch (config->kind) {
    case PD_DEVICE_CPU: PD_TRY(pd_cpu_open(config, out, err)); break;
    case PD_DEVICE_CUDA: PD_TRY(open_gpu(config, out, err)); break;
    case PD_DEVICE_AUTO:
        reason = open_gpu(config, out, &no_gpu) == PD_OK ? "a GPU is present" : no_gpu.message;
        if (reason == no_gpu.message) PD_TRY(pd_cpu_open(config, out, err));
        break;
    }
    (*out)->deterministic = config->deterministic;
    snprintf((*out)->reason, sizeof(*out)->reason, "%.*s", (int)sizeof(*out)->reason - 1, reason);
    return PD_OK;
}

void pd_device_close(pd_device *device) {
    if (device) device->ops->close(device);
}
