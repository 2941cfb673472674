/* A session's keys and values: a length for each layer, and a page table for each group of layers.
 *
 * A page holds the same positions of every layer in its group, so it is there as soon as the longest needs it, and is
 * copied as a whole when any of them writes to one that another session shares. */
#ifndef PD_ENGINE_SESSIONS_CACHE_H
#define PD_ENGINE_SESSIONS_CACHE_H

#include "base/buffer.h"
#include "kvcache/lender.h"
#include "model/attender.h"

/* What all sessions have in common. The pool sees one reference to each page, however many of them share it. */
typedef struct {
    const pd_attend_geometry *geometry;
    uint32_t *references; /* by page */
    uint32_t n_held;
    pd_page_stack spare;
    pd_buf copies; /* of pd_page_copy, to be made before the next write */
} pd_session_pages;

typedef struct {
    int32_t *pages; /* pages[0] holds the positions of page number `first` */
    uint32_t first, count, capacity;
} pd_session_table;

/* Start with zeros, and `lengths` pointing to more. */
typedef struct {
    uint32_t *lengths; /* by layer */
    pd_session_table tables[PD_MAX_KV_GROUPS];
} pd_session_cache;

static inline const pd_session_table *pd_session_table_of(const pd_session_pages *all, const pd_session_cache *cache,
                                                          uint32_t layer) {
    return &cache->tables[all->geometry->groups[layer]];
}

/* The spare pages that pd_session_cache_append takes. */
uint32_t pd_session_cache_pages_to_append(const pd_session_pages *all, const pd_session_cache *cache, uint32_t layer,
                                          uint32_t n_tokens);
/* Lengthens a layer, and makes the pages of the new positions this session's alone. False without memory, and then
 * nothing has changed. */
bool pd_session_cache_append(pd_session_pages *all, pd_session_cache *cache, uint32_t layer, uint32_t n_tokens);
/* Makes the empty `child` share all that `parent` holds. False without memory, and then it stays empty. */
bool pd_session_cache_fork(pd_session_pages *all, pd_session_cache *child, const pd_session_cache *parent);
/* Shortens the layers that are longer. */
void pd_session_cache_truncate(pd_session_pages *all, pd_session_cache *cache, uint32_t length);
/* Gives back the pages that lie more than `n_kept` tokens behind the end of every layer in their group. */
void pd_session_cache_roll(pd_session_pages *all, pd_session_cache *cache, uint64_t n_kept);
/* Frees the tables, and leaves the pages' references as they are. */
void pd_session_cache_free(pd_session_cache *cache);

#endif
