#include "device/cuda/state.h"

#include "base/math.h"

#include <string.h>

typedef struct {
    void *resource;
    void (*release)(void *);
} owned;

void pd_cuda_fail(pd_cuda *cuda, const char *doing, const char *cause) {
    if (pd_cuda_healthy(cuda)) pd_error_set(&cuda->failure, PD_DEVICE, "the GPU failed while %s: %s", doing, cause);
}

bool pd_cuda_check(pd_cuda *cuda, cudaError_t result, const char *doing) {
    if (result != cudaSuccess) pd_cuda_fail(cuda, doing, cudaGetErrorString(result));
    return pd_cuda_healthy(cuda);
}

pd_status pd_cuda_status(const pd_cuda *cuda, pd_error *err) {
    if (err && !pd_cuda_healthy(cuda)) *err = cuda->failure;
    return cuda->failure.status;
}

pd_status pd_cuda_own(pd_cuda *cuda, void *resource, void (*release)(void *), pd_error *err) {
    owned entry = {resource, release};
    pd_buf_append(&cuda->resources, &entry, sizeof entry);
    if (!cuda->resources.failed) return PD_OK;
    release(resource);
    return pd_fail_no_memory(err);
}

void pd_cuda_release_all(pd_cuda *cuda) {
    const owned *entries = (const owned *)cuda->resources.data;
    for (size_t i = cuda->resources.size / sizeof *entries; i--;) entries[i].release(entries[i].resource);
    pd_buf_free(&cuda->resources);
}

static void free_device(void *memory) { cudaFree(memory); }
static void free_host(void *memory) { cudaFreeHost(memory); }

static pd_status fail_allocation(cudaError_t result, size_t bytes, const char *where, pd_error *err) {
    cudaGetLastError(); /* the device can go on */
    return pd_fail(err, PD_NO_MEMORY, "cannot allocate %.1f MiB of %s memory: %s", (double)bytes / (1 << 20), where,
                   cudaGetErrorString(result));
}

pd_status pd_cuda_alloc(pd_device *device, size_t bytes, void **out, pd_error *err) {
    pd_cuda *cuda = pd_cuda_of(device);
    cudaError_t result = cudaMalloc(out, PD_MAX(bytes, 1));
    if (result != cudaSuccess) return fail_allocation(result, bytes, "GPU", err);
    PD_TRY(pd_cuda_own(cuda, *out, free_device, err));
    pd_cuda_check(cuda, cudaMemsetAsync(*out, 0, bytes, pd_cuda_stream(cuda)), "clearing memory");
    pd_cuda_check(cuda, cudaStreamSynchronize(pd_cuda_stream(cuda)), "clearing memory");
    return pd_cuda_status(cuda, err);
}

pd_status pd_cuda_alloc_host(pd_device *device, size_t bytes, void **out, pd_error *err) {
    cudaError_t result = cudaHostAlloc(out, PD_MAX(bytes, 1), cudaHostAllocMapped);
    if (result != cudaSuccess) return fail_allocation(result, bytes, "pinned host", err);
    memset(*out, 0, bytes);
    return pd_cuda_own(pd_cuda_of(device), *out, free_host, err);
}
