#include "device/device.h"

#include "device/cpu/cpu.h"

#include <stdio.h>

pd_status pd_device_open(const pd_device_config *config, pd_device **out, pd_error *err) {
    if (config->kind == PD_DEVICE_CUDA) return pd_fail(err, PD_UNSUPPORTED, "this build has no CUDA module");
    PD_TRY(pd_cpu_open(config, out, err));
    snprintf((*out)->reason, sizeof(*out)->reason, "%s",
             config->kind == PD_DEVICE_CPU ? "it was asked for" : "this build has no CUDA module");
    return PD_OK;
}

void pd_device_close(pd_device *device) {
    if (device) device->ops->close(device);
}
