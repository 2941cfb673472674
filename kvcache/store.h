/* The lowest tier as the others see it: pages by key, read and written in the background. The disk implements it, and
 * so does the simulator. One thread makes all calls, and none of them waits. */
#ifndef PD_KVCACHE_STORE_H
#define PD_KVCACHE_STORE_H

#include "kvcache/key.h"

/* The most reads, and the most writes, that may be started and not yet polled. */
enum { PD_KV_STORE_DEPTH = 1024 };

typedef struct {
    bool enabled; /* false too once a full or failing disk has turned the tier off */
    uint64_t capacity_bytes, used_bytes;
    uint64_t saved_pages, restored_pages;
    uint64_t skipped_pages; /* evicted from the tier above before their turn to be saved */
    uint64_t failed_pages;  /* entries that were torn, foreign, damaged or gone when read */
} pd_tier_stats;

typedef struct {
    int32_t tag;
    bool is_read, succeeded;
} pd_kv_store_result;

typedef struct pd_kv_store pd_kv_store;

typedef struct {
    bool (*has)(const pd_kv_store *store, const pd_kv_key *key);
    /* Counts as a use. Returns false if the store would like to be given this page. */
    bool (*touch)(pd_kv_store *store, const pd_kv_key *key);
    /* The memory is the store's until the tag comes back. After a failed read the store no longer has the key. */
    void (*read)(pd_kv_store *store, const pd_kv_key *key, void *to, int32_t tag);
    /* Only right after touch has asked for the page. */
    void (*write)(pd_kv_store *store, const pd_kv_key *key, const void *from, int32_t tag);
    bool (*poll)(pd_kv_store *store, pd_kv_store_result *result);
} pd_kv_store_ops;

struct pd_kv_store {
    const pd_kv_store_ops *ops;
    pd_tier_stats stats;
};

#endif
