/* The accounting of numbered pages: reference counts, an index by key, and LRU eviction. It never sees their bytes, so
 * the device, the host tier and the disk tier each use one.
 *
 * A page is free, held (it has references) or cached (it has none, but can be found by its key). Apart from that it
 * may be pinned by a copy in progress, which keeps it from being reused without making it look recently used.
 * Pages count from 1; 0 stands for none. */
#ifndef PD_KVCACHE_POOL_H
#define PD_KVCACHE_POOL_H

#include "kvcache/key.h"

typedef struct pd_kv_pool pd_kv_pool;

typedef enum {
    PD_PAGE_ANONYMOUS,
    PD_PAGE_PROMISED,  /* in the index, but still being computed or copied: wait for it rather than do the same */
    PD_PAGE_PUBLISHED, /* in the index, and never written again */
} pd_page_state;

typedef struct {
    uint32_t n_free, n_held, n_cached;
    uint32_t n_lingering; /* those of the cached that only a pin keeps from being taken */
} pd_kv_usage;

/* NULL without memory. Memory is touched only as pages come into use. */
pd_kv_pool *pd_kv_pool_new(uint32_t n_pages);
void pd_kv_pool_free(pd_kv_pool *pool);

pd_kv_usage pd_kv_pool_usage(const pd_kv_pool *pool);
/* How many times pd_kv_pool_take can be called. */
uint32_t pd_kv_pool_available(const pd_kv_pool *pool);

/* An anonymous page with one reference: a free one, or else the least recently used. */
int32_t pd_kv_pool_take(pd_kv_pool *pool);
void pd_kv_pool_hold(pd_kv_pool *pool, int32_t page);
/* A promise lapses once nothing holds or pins the page. */
void pd_kv_pool_release(pd_kv_pool *pool, int32_t page);
void pd_kv_pool_pin(pd_kv_pool *pool, int32_t page);
void pd_kv_pool_unpin(pd_kv_pool *pool, int32_t page);
/* Makes a cached page the last to be evicted. */
void pd_kv_pool_touch(pd_kv_pool *pool, int32_t page);
/* The cached page that would be evicted next, or 0. */
int32_t pd_kv_pool_oldest(const pd_kv_pool *pool);

/* Both return false, and leave the page anonymous, if another page has the key. */
bool pd_kv_pool_promise(pd_kv_pool *pool, int32_t page, const pd_kv_key *key);
bool pd_kv_pool_publish(pd_kv_pool *pool, int32_t page, const pd_kv_key *key);
/* Makes the page anonymous. */
void pd_kv_pool_forget(pd_kv_pool *pool, int32_t page);

/* A promised or published page, or 0. */
int32_t pd_kv_pool_find(const pd_kv_pool *pool, const pd_kv_key *key);
int32_t pd_kv_pool_find_published(const pd_kv_pool *pool, const pd_kv_key *key);

/* Page 0 is anonymous. */
pd_page_state pd_kv_pool_state(const pd_kv_pool *pool, int32_t page);
const pd_kv_key *pd_kv_pool_key(const pd_kv_pool *pool, int32_t page);
uint32_t pd_kv_pool_references(const pd_kv_pool *pool, int32_t page);
/* Whether holding the page would leave one fewer available. */
bool pd_kv_pool_is_evictable(const pd_kv_pool *pool, int32_t page);

/* Asserts every invariant, in time linear in the pool. */
void pd_kv_pool_check(const pd_kv_pool *pool);

#endif
