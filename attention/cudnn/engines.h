/* The engines that cuDNN's heuristics offer for a graph. */
#ifndef PD_ATTENTION_CUDNN_ENGINES_H
#define PD_ATTENTION_CUDNN_ENGINES_H

#include "attention/cudnn/descriptors.h"
#include "attention/sdpa/backend.h"

typedef struct {
    uint32_t heuristics;
    int32_t sm_limit; /* 0 for none */
    bool deterministic;
} pd_engine_wishes;

/* Best first, and each once. `configs` belong to `set`. Returns their number, which is 0 only if `set` has failed. */
uint32_t pd_cudnn_list_engines(pd_desc_set *set, pd_desc graph, pd_engine_wishes wishes,
                               pd_desc configs[PD_SDPA_MAX_ENGINES], pd_sdpa_engine engines[PD_SDPA_MAX_ENGINES]);

#endif
