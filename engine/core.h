/* The scheduler, the cache and its tiers, joined to a stepper. It has no thread and no clock: the engine's thread turns
 * it, and so does the simulator. */
#ifndef PD_ENGINE_CORE_H
#define PD_ENGINE_CORE_H

#include "engine/engine.h"
#include "engine/scheduler.h"

typedef struct {
    pd_stepper *stepper;
    pd_kv_store *store;
    pd_kv_cache cache;
    pd_record_ring records;
    pd_scheduler *scheduler;
    pd_step step;      /* the latest */
    bool is_unsampled; /* it has been forwarded, and its masks wait for the step before it */
    uint64_t n_moves;  /* between tiers, that have ended */
} pd_core;

/* Borrows the stepper and the store, which may be NULL. Call pd_core_free even if this fails. */
pd_status pd_core_init(pd_core *core, pd_stepper *stepper, const pd_engine_config *config, pd_kv_store *store,
                       uint32_t staging_pages, pd_error *err);
void pd_core_free(pd_core *core);

/* Whether another step's records fit, when the first `n_read` have been consumed. */
bool pd_core_can_report(const pd_core *core, uint64_t n_read);
/* Notes the moves between tiers that have ended, and starts more. Never waits. */
pd_status pd_core_move_pages(pd_core *core, pd_error *err);
/* Queues what is left of the latest step, and one more if it may and there is one. Moves pages between tiers. Never
 * waits. */
pd_status pd_core_launch(pd_core *core, bool may_step, bool *launched, pd_error *err);
/* Waits for the oldest step and commits it. */
pd_status pd_core_collect(pd_core *core, pd_error *err);

bool pd_core_is_moving_pages(const pd_core *core);
/* All but progress_ns. */
pd_engine_stats pd_core_stats(const pd_core *core);

#endif
