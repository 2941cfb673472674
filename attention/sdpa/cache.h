/* A context's plans by description, the least recently used dropped first. A plan is built outside the lock, by the
 * first thread that waits for it or by a background builder, so a hit never waits for a compiler. A refusal is
 * remembered like a plan; any other failure is told once, and the next call tries again. */
#ifndef PD_ATTENTION_SDPA_CACHE_H
#define PD_ATTENTION_SDPA_CACHE_H

#include "attention/sdpa/context.h"

pd_status pd_sdpa_cache_new(pd_sdpa_platform *platform, const pd_sdpa_config *config, pd_sdpa_cache **out,
                            pd_error *err);
/* Waits for the builds that have begun. */
void pd_sdpa_cache_free(pd_sdpa_cache *cache);

#endif
