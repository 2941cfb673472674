/* The CUDA module holds everything that needs NVIDIA's libraries, so that the program starts without them. */
#ifndef PD_DEVICE_MODULE_H
#define PD_DEVICE_MODULE_H

#include "device/device.h"

#define PD_CUDA_MODULE_FILE "paged-cuda.so"
/* The module exports a pd_cuda_open_fn under this name. It refuses a program of another version than its own. */
#define PD_CUDA_OPEN_SYMBOL "pd_cuda_open"

typedef pd_status pd_cuda_open_fn(const char *version, const pd_device_config *config, pd_device **out, pd_error *err);

#endif
