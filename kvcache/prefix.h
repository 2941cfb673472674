/* Finding a sequence's longest cached prefix, in any tier, and starting it from there. */
#ifndef PD_KVCACHE_PREFIX_H
#define PD_KVCACHE_PREFIX_H

#include "kvcache/table.h"

typedef struct {
    uint32_t n_tokens; /* whole pages */
    uint32_t n_pages;  /* how many fewer would be available after pd_kv_attach */
    bool can_improve;  /* a later page is on its way: match again once `awaited` is no longer promised */
    pd_kv_key awaited;
} pd_kv_match;

typedef enum { PD_KV_READY, PD_KV_RESTORING, PD_KV_LOST } pd_kv_readiness;

/* Matches at most `max_tokens`, which is less than the table's known tokens. Changes nothing in the cache. */
pd_kv_match pd_kv_find_prefix(const pd_kv_cache *cache, pd_kv_table *table, uint32_t max_tokens);
bool pd_kv_is_promised(const pd_kv_cache *cache, const pd_kv_key *key);

/* Holds the hits, asks the tiers for those that are not on the device, and reserves the rest. The match is fresh and
 * its pages are available. */
void pd_kv_attach(pd_kv_cache *cache, pd_kv_table *table, const pd_kv_match *match);
/* Whether the matched pages have arrived. If one is lost, detach and match again. */
pd_kv_readiness pd_kv_check_prefix(const pd_kv_cache *cache, const pd_kv_table *table);

#endif
