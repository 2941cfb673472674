/* Matrices in device memory. They are filled by pd_cuda_finish_loading. */
#ifndef PD_DEVICE_CUDA_WEIGHTS_H
#define PD_DEVICE_CUDA_WEIGHTS_H

#include "device/cuda/state.h"

pd_status pd_cuda_load_matrix(pd_device *device, const pd_matrix_source *source, pd_matrix **out, pd_error *err);
/* Matrices of one shape and kind, without biases, whose weights lie one after the other, as do their scales. `out`
 * describes the first. */
pd_status pd_cuda_load_stack(pd_device *device, const pd_matrix_source *sources, uint32_t n_sources, pd_matrix **out,
                             pd_error *err);

#endif
