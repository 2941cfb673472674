/* A way to compute one description on the CPU, and what its two passes share. */
#ifndef PD_ATTENTION_CPU_ENGINE_H
#define PD_ATTENTION_CPU_ENGINE_H

#include "attention/cpu/platform.h"

typedef struct {
    pd_cpu_platform *platform;
    const pd_sdpa_desc *desc;
    const pd_cpu_multiplier *multiplier;
    uint32_t n_workers;
    bool two_sweeps; /* backward: dQ apart from dK and dV, which repeats two products but makes many more tasks */
    size_t workspace_bytes;
} pd_cpu_engine;

/* Sizes are doubles until they are known to fit. */
double pd_cpu_forward_workspace(const pd_cpu_engine *engine);
double pd_cpu_backward_workspace(const pd_cpu_engine *engine);
/* An estimate of the time, to rank engines by. */
double pd_cpu_backward_cost(const pd_cpu_engine *engine);

void pd_cpu_forward(const pd_cpu_engine *engine, const pd_flash_call *call, void *workspace);
void pd_cpu_backward(const pd_cpu_engine *engine, const pd_flash_call *call, void *workspace);

/* Lists the queries of `tile`, which has its call, sequence and KV head, and narrows `keys` to what they may see. */
void pd_cpu_fill_tile(pd_flash_tile *tile, size_t first_query, size_t n_queries, pd_flash_keys keys);

/* Writes a row whose true values are `gain` times `sums`. */
void pd_cpu_store_row(const pd_cpu_engine *engine, const pd_flash_tensor *tensor, int64_t offset, const float *sums,
                      float gain);
/* Fills the rows of some heads of a sequence, between two tokens. */
void pd_cpu_fill_rows(const pd_cpu_engine *engine, const pd_flash_tensor *tensor, int32_t batch, int32_t first_head,
                      uint32_t n_heads, int32_t first_token, int32_t end_token, float value);

#endif
