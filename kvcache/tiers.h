/* Moves published pages between the device's pool, host memory and a store.
 *
 *   device pool  -- save -->  host slots  -- write -->  store
 *               <- restore -             <-- read ---
 *
 * Pages go down as they are published, so eviction only ever drops them. Without a host tier, a few host slots stage
 * the store's traffic. A page that waits its turn to go down is not pinned: under pressure it is lost, and no request
 * is delayed. Only pd_kv_tiers_start and pd_kv_tiers_finish do I/O, and neither waits. */
#ifndef PD_KVCACHE_TIERS_H
#define PD_KVCACHE_TIERS_H

#include "kvcache/pool.h"
#include "kvcache/store.h"

typedef struct pd_kv_tiers pd_kv_tiers;

/* Copies between device pages and host memory. Those of one direction end in order. Any failure is fatal. */
typedef struct {
    void *context;
    pd_status (*alloc_host)(void *context, size_t bytes, void **out, pd_error *err); /* never freed by the tiers */
    pd_status (*start)(void *context, bool to_host, int32_t page, void *host, pd_error *err);
    pd_status (*count_ended)(void *context, bool to_host, uint64_t *count, pd_error *err);
} pd_kv_bus;

typedef struct {
    pd_kv_pool *pool; /* the device's; borrowed */
    size_t page_bytes;
    pd_kv_bus bus;
    uint64_t host_bytes;    /* 0 for no host tier */
    uint32_t staging_pages; /* the fewest host slots when there is a store; at least 2 */
    pd_kv_store *store;     /* borrowed; may be NULL */
} pd_kv_tiers_config;

pd_status pd_kv_tiers_new(const pd_kv_tiers_config *config, pd_kv_tiers **out, pd_error *err);
void pd_kv_tiers_free(pd_kv_tiers *tiers);

/* A published page has been used. The tiers that lack it will get a copy. */
void pd_kv_tiers_offer(pd_kv_tiers *tiers, int32_t page);
bool pd_kv_tiers_have(const pd_kv_tiers *tiers, const pd_kv_key *key);
/* For a key that the tiers have and the device lacks. Takes a device page for the caller and promises it. The page is
 * published when it has arrived, or made anonymous if it cannot be read. */
int32_t pd_kv_tiers_restore(pd_kv_tiers *tiers, const pd_kv_key *key);

/* Takes note of the moves that have ended, and counts them in `n_ended`. */
pd_status pd_kv_tiers_finish(pd_kv_tiers *tiers, uint32_t *n_ended, pd_error *err);
/* Starts the moves that there is room for. */
pd_status pd_kv_tiers_start(pd_kv_tiers *tiers, pd_error *err);
/* While this is true, keep calling those two. */
bool pd_kv_tiers_busy(const pd_kv_tiers *tiers);
/* Before stopping: from now on only the store matters, and no page that it lacks is dropped on the way there. */
void pd_kv_tiers_begin_flush(pd_kv_tiers *tiers);

/* A tier that is not there is all zeros. A page that is found in a staging slot counts as restored from the store. */
void pd_kv_tiers_get_stats(const pd_kv_tiers *tiers, pd_tier_stats *host, pd_tier_stats *store);

#endif
