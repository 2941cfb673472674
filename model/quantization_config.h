/* The quantization_config of config.json. */
#ifndef PD_MODEL_QUANTIZATION_CONFIG_H
#define PD_MODEL_QUANTIZATION_CONFIG_H

#include "device/ops.h"
#include "model/settings.h"

/* How the checkpoint's FP8 weights are scaled. Fails for any other kind of quantization. */
pd_fp8_scaling pd_quantization_config_read(pd_settings root);

#endif
