/* huggingface_hub's environment variables, read as it reads them. */
#ifndef PD_MODEL_HUB_SETTINGS_H
#define PD_MODEL_HUB_SETTINGS_H

#include "base/buffer.h"

typedef struct {
    pd_buf endpoint; /* without a final slash */
    pd_buf cache_dir;
    pd_buf token; /* may be empty */
    bool offline, hide_progress;
    long lookup_timeout_seconds, download_timeout_seconds; /* of silence */
} pd_hub_settings;

/* `cache_dir` overrides the environment, unless it is NULL. Free the settings whatever the result. */
pd_status pd_hub_settings_read(const char *cache_dir, pd_hub_settings *settings, pd_error *err);
void pd_hub_settings_free(pd_hub_settings *settings);

#endif
