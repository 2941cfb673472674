/* Turns what was asked for, and what was left to us, into limits and a pool size. Messages name the flags. */
#ifndef PD_MODEL_SIZING_H
#define PD_MODEL_SIZING_H

#include "model/model.h"

typedef struct {
    uint64_t total_bytes, free_bytes;
    uint64_t used_bytes; /* by us */
} pd_memory_use;

pd_status pd_size_steps(const pd_model_config *config, const pd_model_options *options, pd_device_kind device,
                        pd_step_limits *out, pd_error *err);
/* Once all else is allocated. Gives the pool's pages, the dummy page included. */
pd_status pd_size_pool(const pd_kv_layout *layout, const pd_model_options *options, pd_device_kind device,
                       pd_memory_use memory, uint64_t *n_pages, pd_error *err);

#endif
