#include "device/device.h"

#include "device/cpu/cpu.h"
#include "device/module.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* In a build folder it lies beside the program. Once installed it is on the run path of whatever holds this code: the
 * program, the shared library, or a user's program that links the static one. */
static const char *module_path(char path[PATH_MAX]) {
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - sizeof PD_CUDA_MODULE_FILE);
    char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;
    if (slash) memcpy(slash + 1, PD_CUDA_MODULE_FILE, sizeof PD_CUDA_MODULE_FILE);
    return slash && access(path, F_OK) == 0 ? path : PD_CUDA_MODULE_FILE;
}

/* Neither library is ever closed: CUDA leaves threads and exit handlers behind. */
static pd_status open_gpu(const pd_device_config *config, pd_device **out, pd_error *err) {
    char path[PATH_MAX];
    if (config->dtype == PD_F32) return pd_fail(err, PD_UNSUPPORTED, "float32 runs on the CPU only");
    /* The driver first: without it, the module would bring in 200 MB of libraries for nothing. */
    if (!dlopen("libcuda.so.1", RTLD_LAZY)) return pd_fail(err, PD_UNAVAILABLE, "no NVIDIA driver is installed");
    void *module = dlopen(module_path(path), RTLD_NOW);
    pd_cuda_open_fn *open_cuda = module ? (pd_cuda_open_fn *)dlsym(module, PD_CUDA_OPEN_SYMBOL) : NULL;
    if (!open_cuda) return pd_fail(err, PD_UNAVAILABLE, "cannot load the CUDA module: %s", dlerror());
    PD_TRY(open_cuda(PD_VERSION, config, out, err));
    (*out)->module = module;
    return PD_OK;
}

/* Nobody expects a flag to take a working GPU away, unless it asks for the CPU's own type. */
static pd_status fall_back_to_cpu(const pd_device_config *config, const pd_error *no_gpu, pd_device **out,
                                  pd_error *err) {
    if (no_gpu->status == PD_UNSUPPORTED && config->dtype != PD_F32)
        return pd_fail(err, PD_UNSUPPORTED, "%s; --device cpu would work", no_gpu->message);
    return pd_cpu_open(config, out, err);
}

pd_status pd_device_open(const pd_device_config *config, pd_device **out, pd_error *err) {
    pd_error no_gpu;
    const char *reason = "it was asked for";
    switch (config->kind) {
    case PD_DEVICE_CPU: PD_TRY(pd_cpu_open(config, out, err)); break;
    case PD_DEVICE_CUDA: PD_TRY(open_gpu(config, out, err)); break;
    case PD_DEVICE_AUTO:
        reason = open_gpu(config, out, &no_gpu) == PD_OK ? "a GPU is present" : no_gpu.message;
        if (reason == no_gpu.message) PD_TRY(fall_back_to_cpu(config, &no_gpu, out, err));
        break;
    }
    (*out)->deterministic = config->deterministic;
    snprintf((*out)->reason, sizeof(*out)->reason, "%.*s", (int)sizeof(*out)->reason - 1, reason);
    return PD_OK;
}

void pd_device_close(pd_device *device) {
    if (device) device->ops->close(device);
}
