/* Bringing weights to the device. */
#ifndef PD_DEVICE_CUDA_WEIGHT_QUEUE_H
#define PD_DEVICE_CUDA_WEIGHT_QUEUE_H

#include "device/cuda/state.h"

/* `to` describes the part's own rows. Their weights are there after pd_cuda_finish_loading, and so are the scales of
 * those that it rounds to FP8. A failure sticks, to the device or to its pending_loads. */
void pd_cuda_queue_part(pd_cuda *cuda, const pd_matrix_source *source, const pd_matrix_part *part, const pd_matrix *to);
pd_status pd_cuda_finish_loading(pd_device *device, pd_error *err);

#endif
