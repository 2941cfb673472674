/* The engines that cuDNN's heuristics offer for a graph. */
#ifndef PD_ATTENTION_CUDNN_ENGINES_H
#define PD_ATTENTION_CUDNN_ENGINES_H

#include "attention/cudnn/descriptors.h"
#include "attention/sdpa/backend.h"

/* Best first, and each once. `configs` belong to `set`. Returns their number, which is 0 only if `set` has failed. */
uint32_t pd_cudnn_list_engines(pd_desc_set *set, pd_desc graph, uint32_t heuristics, bool deterministic,
                               pd_desc configs[PD_SDPA_MAX_ENGINES], pd_sdpa_engine engines[PD_SDPA_MAX_ENGINES]);

#endif
