/* A folder's weights: model.safetensors, or the shards that model.safetensors.index.json names. */
#ifndef PD_MODEL_CHECKPOINT_H
#define PD_MODEL_CHECKPOINT_H

#include "model/safetensors.h"

typedef struct pd_checkpoint pd_checkpoint;

/* Borrows `folder`. */
pd_status pd_checkpoint_open(const char *folder, pd_checkpoint **out, pd_error *err);
void pd_checkpoint_close(pd_checkpoint *checkpoint);

/* These mirror the functions of one file. */
bool pd_checkpoint_has(const pd_checkpoint *checkpoint, const char *name);
pd_status pd_checkpoint_get(const pd_checkpoint *checkpoint, const char *name, pd_shape shape, pd_tensor *out,
                            pd_error *err);
pd_status pd_checkpoint_identify(const pd_checkpoint *checkpoint, pd_buf *identity, pd_error *err);

#endif
