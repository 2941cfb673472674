/* RoPE's part of config.json: rope_scaling and rope_theta in transformers 4, rope_parameters in 5. */
#ifndef PD_MODEL_ROPE_CONFIG_H
#define PD_MODEL_ROPE_CONFIG_H

#include "model/config.h"
#include "model/settings.h"

/* Fills the config's ropes, and stretches its max_positions by their scaling. */
void pd_rope_config_read(pd_settings model, pd_model_config *config);

#endif
