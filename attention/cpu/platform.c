#include "attention/sdpa/backend.h"

pd_status pd_cpu_sdpa_open(pd_device *device, pd_sdpa_platform **out, pd_error *err) {
    (void)device, (void)out;
    return pd_fail(err, PD_UNSUPPORTED, "the attention library has no CPU back end yet");
}
