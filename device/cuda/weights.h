/* Matrices on their way to the GPU. These are the device table's entries of the same names. */
#ifndef PD_DEVICE_CUDA_WEIGHTS_H
#define PD_DEVICE_CUDA_WEIGHTS_H

#include "device/cuda/state.h"

pd_status pd_cuda_load_matrix(pd_device *device, const pd_matrix_source *source, pd_matrix **out, pd_error *err);
pd_status pd_cuda_finish_loading(pd_device *device, pd_error *err);

#endif
