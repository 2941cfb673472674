#ifndef PD_DEVICE_CUDA_LINEAR_H
#define PD_DEVICE_CUDA_LINEAR_H

#include "device/cuda/state.h"

/* Picks the kernels for a product by its rows: our own where reading weights is the limit or a gate can be fused,
 * for FP8 and on a deterministic device, and cuBLASLt otherwise. */
void pd_cuda_linear(pd_device *device, const pd_linear_op *op);

#endif
