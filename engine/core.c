#include "engine/core.h"

#include <stdlib.h>

/* How many of the largest steps the owner may fall behind before the engine waits for it. */
enum { RING_STEPS = 2 * PD_MAX_STEPS_IN_FLIGHT, MIN_RING_RECORDS = 1024 };

static pd_status bus_alloc_host(void *context, size_t bytes, void **out, pd_error *err) {
    pd_stepper *stepper = context;
    return stepper->ops->alloc_host(stepper, bytes, out, err);
}

static pd_status bus_start(void *context, bool to_host, int32_t page, void *host, pd_error *err) {
    pd_stepper *stepper = context;
    return stepper->ops->transfer(stepper, to_host ? PD_TO_HOST : PD_FROM_HOST, page, host, err);
}

static pd_status bus_count_ended(void *context, bool to_host, uint64_t *count, pd_error *err) {
    pd_stepper *stepper = context;
    return stepper->ops->count_transferred(stepper, to_host ? PD_TO_HOST : PD_FROM_HOST, count, err);
}

static pd_status make_cache(pd_core *core, const pd_engine_config *config, uint32_t staging_pages, pd_error *err) {
    const pd_kv_layout *layout = &core->stepper->layout;
    PD_TRY(pd_kv_keys_init(err));
    core->cache.shape = pd_kv_shape_of(layout);
    core->cache.shares_prefixes = config->prefix_caching;
    core->cache.pool = pd_kv_pool_new(layout->n_pages - 1);
    if (!core->cache.pool) return pd_fail_no_memory(err);
    if (!config->host_tier_bytes && !core->store) return PD_OK;
    pd_kv_tiers_config tiers = {
        .pool = core->cache.pool,
        .page_bytes = layout->page_bytes,
        .bus = {core->stepper, bus_alloc_host, bus_start, bus_count_ended},
        .host_bytes = config->host_tier_bytes,
        .staging_pages = staging_pages,
        .store = core->store,
    };
    return pd_kv_tiers_new(&tiers, &core->cache.tiers, err);
}

pd_status pd_core_init(pd_core *core, pd_stepper *stepper, const pd_engine_config *config, pd_kv_store *store,
                       uint32_t staging_pages, pd_error *err) {
    *core = (pd_core){.stepper = stepper, .store = store, .records.capacity = MIN_RING_RECORDS};
    pd_draft_costs draft_costs = {0};
    if (config->speculation.n_tokens) PD_TRY(stepper->ops->price_drafts(stepper, &draft_costs, err));
    PD_TRY(make_cache(core, config, staging_pages, err));
    while (core->records.capacity < RING_STEPS * pd_max_records_per_step(&stepper->limits)) core->records.capacity *= 2;
    core->records.records = calloc(core->records.capacity, sizeof(pd_record));
    core->scheduler = pd_scheduler_new(&(pd_scheduler_config){
        .limits = stepper->limits,
        .decode_step_tokens = config->decode_step_tokens,
        .n_tenants = config->n_tenants,
        .cache = core->cache,
        .records = &core->records,
        .speculation = config->speculation,
        .draft_costs = draft_costs,
    });
    return core->records.records && core->scheduler ? PD_OK : pd_fail_no_memory(err);
}

void pd_core_free(pd_core *core) {
    pd_scheduler_free(core->scheduler);
    free(core->records.records);
    pd_kv_tiers_free(core->cache.tiers);
    pd_kv_pool_free(core->cache.pool);
}

bool pd_core_can_report(const pd_core *core, uint64_t n_read) {
    uint64_t n_steps = pd_scheduler_steps_in_flight(core->scheduler) + 1;
    return core->records.n_written - n_read + n_steps * pd_max_records_per_step(&core->stepper->limits) <=
           core->records.capacity;
}

pd_status pd_core_move_pages(pd_core *core, pd_error *err) {
    if (!core->cache.tiers) return PD_OK;
    uint32_t n_ended = 0;
    PD_TRY(pd_kv_tiers_finish(core->cache.tiers, &n_ended, err));
    core->n_moves += n_ended;
    return pd_kv_tiers_start(core->cache.tiers, err);
}

/* Masks are made while the device runs their step's forward pass. */
static pd_status sample_if_due(pd_core *core, pd_error *err) {
    if (!core->is_unsampled) return PD_OK;
    if (pd_scheduler_needs_masks(core->scheduler)) {
        if (pd_scheduler_steps_in_flight(core->scheduler) > 1) return PD_OK;
        pd_scheduler_fill_masks(core->scheduler, core->stepper->ops->masks(core->stepper));
    }
    core->is_unsampled = false;
    return core->stepper->ops->sample(core->stepper, &core->step, err);
}

/* Pages move before the plan, so that it finds the restored ones and cannot evict those that the last step published,
 * and after it, for the restores that it has asked for. */
pd_status pd_core_launch(pd_core *core, bool may_step, bool *launched, pd_error *err) {
    *launched = false;
    PD_TRY(sample_if_due(core, err));
    PD_TRY(pd_core_move_pages(core, err));
    if (may_step && pd_scheduler_steps_in_flight(core->scheduler) < PD_MAX_STEPS_IN_FLIGHT &&
        pd_scheduler_plan(core->scheduler, &core->step)) {
        *launched = core->is_unsampled = true;
        PD_TRY(core->stepper->ops->forward(core->stepper, &core->step, err));
        PD_TRY(sample_if_due(core, err));
    }
    return core->cache.tiers ? pd_kv_tiers_start(core->cache.tiers, err) : PD_OK;
}

pd_status pd_core_collect(pd_core *core, pd_error *err) {
    const pd_seq_result *results;
    PD_TRY(sample_if_due(core, err));
    PD_TRY(core->stepper->ops->collect(core->stepper, &results, err));
    pd_scheduler_commit(core->scheduler, results);
    return PD_OK;
}

bool pd_core_is_moving_pages(const pd_core *core) { return core->cache.tiers && pd_kv_tiers_busy(core->cache.tiers); }

pd_engine_stats pd_core_stats(const pd_core *core) {
    pd_engine_stats stats;
    pd_scheduler_get_stats(core->scheduler, &stats);
    if (core->cache.tiers) pd_kv_tiers_get_stats(core->cache.tiers, &stats.host, &stats.disk);
    stats.device = core->stepper->ops->stats(core->stepper);
    return stats;
}
