/* The attention library on an NVIDIA GPU. Unlike the daemon's kernels it runs on any thread and stream, and a failure
 * is the call's own. */
#ifndef PD_ATTENTION_CUDA_PLATFORM_H
#define PD_ATTENTION_CUDA_PLATFORM_H

#include "attention/cuda/partition.h"
#include "device/cuda/state.h"

#include <cudaTypedefs.h>

typedef struct pd_cudnn pd_cudnn;

typedef struct {
    pd_sdpa_platform base;
    const pd_cuda *cuda;
    pd_cudnn *cudnn;
    pd_partitions *partitions;
    cudaMemPool_t pool;
    CUcontext context;
    PFN_cuCtxPushCurrent_v4000 push_context;
    PFN_cuCtxPopCurrent_v4000 pop_context;
} pd_cuda_platform;

PD_CUDA_EXPORT pd_sdpa_open_fn pd_cuda_sdpa_open;

/* Between these two, the platform's GPU is the thread's current one. If it has failed, the calls between say so. */
static inline void pd_cuda_enter(const pd_cuda_platform *platform) { platform->push_context(platform->context); }
static inline void pd_cuda_leave(const pd_cuda_platform *platform) { platform->pop_context(&(CUcontext){NULL}); }

pd_status pd_cuda_result(cudaError_t result, const char *doing, pd_error *err);
/* The module does not link the driver, so that it loads without one. `function` points to a function pointer, of the
 * last type up to v12080 that cudaTypedefs.h has for the name. */
pd_status pd_cuda_find_in_driver(const char *name, void *function, pd_error *err);

#endif
