/* A model that is served for its attention alone: its geometry, and a step table that runs no steps. */
#ifndef PD_MODEL_WEIGHTLESS_H
#define PD_MODEL_WEIGHTLESS_H

#include "model/config.h"
#include "model/step.h"

/* Reads folder/config.json, whose architecture need not be one that we can run. Only the type, the context, the layers
 * and the heads are certain to be set; no layer has a window, since each session chooses its own. */
pd_status pd_weightless_config_read(const char *folder, pd_model_config *out, pd_error *err);
/* For an engine that only keeps the pool's accounts. */
pd_stepper pd_weightless_stepper(const pd_kv_layout *layout, const pd_step_limits *limits);

#endif
