/* Linked into a copy of the CUDA module, so that a sweep can fail each of its calls and count what it holds. */
#include "tests/faults/inject.h"

#include <cublasLt.h>
#include <cuda_runtime_api.h>

/* CMakeLists.txt reads the names from the lines that begin with these macros. */
/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses) */
#define WRAPPER(name, parameters, arguments, fails, failure, held)  \
    __typeof__(name) __real_##name, __wrap_##name;                  \
    __typeof__(failure) __wrap_##name parameters {                  \
        if (fails) return failure;                                  \
        const __typeof__(failure) result = __real_##name arguments; \
        if (!result) fault_gpu_holds(held);                         \
        return result;                                              \
    }
#define TAKES(name, ...) WRAPPER(name, __VA_ARGS__, fault_gpu_fails(), (cudaError_t)cudaErrorMemoryAllocation, 1)
#define WORKS(name, ...) WRAPPER(name, __VA_ARGS__, fault_gpu_fails(), (cudaError_t)cudaErrorLaunchFailure, 0)
#define FREES(name, type) WRAPPER(name, (type held), (held), false, (cudaError_t)cudaSuccess, -(held != NULL))
#define BLAS(name, ...) WRAPPER(name, __VA_ARGS__, fault_gpu_fails(), (cublasStatus_t)CUBLAS_STATUS_ALLOC_FAILED, 0)

/* clang-format off */
TAKES(cudaMalloc, (void **out, size_t size), (out, size))
TAKES(cudaHostAlloc, (void **out, size_t size, unsigned flags), (out, size, flags))
TAKES(cudaEventCreateWithFlags, (cudaEvent_t *out, unsigned flags), (out, flags))
TAKES(cudaStreamCreateWithFlags, (cudaStream_t *out, unsigned flags), (out, flags))
TAKES(cudaGraphInstantiate, (cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags), (out, graph, flags))
FREES(cudaFree, void *)
FREES(cudaFreeHost, void *)
FREES(cudaEventDestroy, cudaEvent_t)
FREES(cudaStreamDestroy, cudaStream_t)
FREES(cudaGraphExecDestroy, cudaGraphExec_t)
WORKS(cudaLaunchKernelExC, (const cudaLaunchConfig_t *how, const void *kernel, void **args), (how, kernel, args))
WORKS(cudaMemcpyAsync, (void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream),
      (to, from, size, kind, stream))
WORKS(cudaMemsetAsync, (void *to, int value, size_t size, cudaStream_t stream), (to, value, size, stream))
WORKS(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), (event, stream))
WORKS(cudaEventSynchronize, (cudaEvent_t event), (event))
WORKS(cudaStreamSynchronize, (cudaStream_t stream), (stream))
WORKS(cudaStreamBeginCapture, (cudaStream_t stream, enum cudaStreamCaptureMode mode), (stream, mode))
WORKS(cudaGraphLaunch, (cudaGraphExec_t graph, cudaStream_t stream), (graph, stream))
BLAS(cublasLtCreate, (cublasLtHandle_t *out), (out))
BLAS(cublasLtMatmulDescSetAttribute,
     (cublasLtMatmulDesc_t desc, cublasLtMatmulDescAttributes_t name, const void *value, size_t size),
     (desc, name, value, size))
/* clang-format on */
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses) */
