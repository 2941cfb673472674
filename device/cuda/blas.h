/* Products through cuBLASLt. */
#ifndef PD_DEVICE_CUDA_BLAS_H
#define PD_DEVICE_CUDA_BLAS_H

#include "device/cuda/state.h"

/* Sets cuda->blas, which lasts until the device is closed. */
pd_status pd_blas_open(pd_cuda *cuda, pd_error *err);
/* All the matrix's stacked outputs, with its bias. Ignores op's norm and activation. */
void pd_blas_multiply(pd_cuda *cuda, const pd_linear_op *op);

#endif
