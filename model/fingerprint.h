/* A hash of all that a KV page depends on apart from its tokens, so that a stored page never serves another model. */
#ifndef PD_MODEL_FINGERPRINT_H
#define PD_MODEL_FINGERPRINT_H

#include "model/forward.h"

/* Fills the fingerprint of the network's KV layout, for which it reads the whole checkpoint. Without one, the weights
 * are those of `dummy_seed`. */
pd_status pd_fingerprint_network(pd_network *network, const pd_checkpoint *checkpoint, uint64_t dummy_seed,
                                 pd_error *err);

#endif
