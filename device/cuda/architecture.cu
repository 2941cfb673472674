/* Which of the module's builds the GPU runs. */
#include "device/cuda/kernels.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
static __device__ bool is_hopper_code = true;
#else
static __device__ bool is_hopper_code = false;
#endif

cudaError_t pd_cuda_runs_hopper_code(bool *answer) {
    return cudaMemcpyFromSymbol(answer, is_hopper_code, sizeof *answer);
}
