/* The generator's inside, for this folder only. */
#ifndef PD_SERVER_GENERATION_GENERATOR_H
#define PD_SERVER_GENERATION_GENERATOR_H

#include "server/generation/reply.h"
#include "server/metrics/metrics.h"

struct pd_generator {
    pd_generator_config config;
    uint32_t max_model_len;
    pd_workers *workers;
    pd_grammar_cache *grammars;
    bool closing;
    uv_async_t wake;
    pd_list unannounced; /* generations queued in pd_gen_start, which may not call `accepted` */
    pd_list queued;      /* generations that the engine has and has not started, oldest first */
    pd_rng rng;
    pd_gen_scratch scratch;
    pd_metrics metrics;
};

/* Calls `accepted` for every generation that awaits it. */
void pd_gen_announce(pd_generator *generator);
void pd_gen_handle_event(const pd_engine_event *event, uint64_t now_ns);

#endif
