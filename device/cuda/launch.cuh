/* Launching kernels so that each may start while the one before it ends (programmatic dependent launch).
 *
 * A kernel first lets its successor start. Until wait_for_predecessor() it may read only what no kernel of this step
 * writes (weights, uploads, older keys), and write nothing. At least one block must wait, or the successor's own wait
 * would not cover the kernels before this one. For the same reason, pointers to activations are never __restrict__:
 * the compiler may move such loads above the wait. */
#pragma once

#include "device/cuda/state.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

__device__ inline void let_successor_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct LaunchShape {
    dim3 grid, block;
    size_t shared_bytes = 0;
    unsigned cluster = 1; /* blocks along x */
};

template <typename... Parameters, typename... Arguments>
void launch(pd_cuda *cuda, void (*kernel)(Parameters...), LaunchShape shape, Arguments... arguments) {
    if (!pd_cuda_healthy(cuda) || shape.grid.x == 0 || shape.grid.y == 0) return;
    if (shape.shared_bytes > 0)
        pd_cuda_check(
            cuda, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shape.shared_bytes),
            "reserving shared memory");
    cudaLaunchAttribute attributes[2] = {};
    unsigned n_attributes = 0;
    if (cuda->may_overlap) {
        attributes[n_attributes].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[n_attributes++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster > 1) {
        attributes[n_attributes].id = cudaLaunchAttributeClusterDimension;
        attributes[n_attributes++].val.clusterDim = {shape.cluster, 1, 1};
    }
    cudaLaunchConfig_t config = {shape.grid,           shape.block, shape.shared_bytes,
                                 pd_cuda_stream(cuda), attributes,  n_attributes};
    pd_cuda_check(cuda, cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
    cuda->may_overlap = cuda->hopper;
}

/* Calls `body` with a value of the 16-bit type, for it to take the type from. */
template <typename Body> auto with_type(pd_dtype type, Body body) {
    return type == PD_F16 ? body(__half{}) : body(__nv_bfloat16{});
}

/* Likewise with the types of the activations and of a matrix's weights. */
template <typename Body> void with_types(const pd_cuda *cuda, const pd_matrix *matrix, Body body) {
    with_type(cuda->base.activation_type, [&](auto type) {
        if (matrix->scales)
            body(type, __nv_fp8_e4m3{});
        else
            body(type, type);
    });
}
