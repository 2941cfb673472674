/* A sequence's page tables, one for each group of layers, and what it shares with others through the pool.
 *
 *   pages:  0 ........ first ....... first_visible ....... end
 *           given back | only steps   | what the next step   | not yet reserved
 *                      | in flight    | reads and writes     |
 *                      | read these   |                      |
 *
 * `first` and `first_visible` stay 0 in a group without a window. A table is attached by pd_kv_attach (prefix.h) or
 * pd_kv_fork, and can be attached again after pd_kv_detach. */
#ifndef PD_KVCACHE_TABLE_H
#define PD_KVCACHE_TABLE_H

#include "kvcache/tiers.h"

enum { PD_KV_MAX_GROUPS = 8 };

typedef struct {
    uint32_t page_tokens, n_groups;
    uint32_t windows[PD_KV_MAX_GROUPS]; /* keys visible to a query, its own included; 0 for all */
} pd_kv_shape;

/* What all tables have in common. */
typedef struct {
    pd_kv_shape shape;
    bool shares_prefixes;
    pd_kv_pool *pool;
    pd_kv_tiers *tiers; /* may be NULL */
} pd_kv_cache;

typedef struct {
    int32_t *pages;
    int32_t *visible; /* for steps: the same, with the dummy page below first_visible */
    uint32_t first, first_visible, end;
    int32_t fork_source; /* pinned until the copy from it has been made */
} pd_kv_group;

typedef struct {
    int32_t *tokens; /* the owner fills these in, and only ever appends */
    uint32_t n_tokens;
    uint32_t room_tokens; /* how many every group has pages for */
    uint32_t n_published; /* pages; or were there when it was attached */
    uint32_t n_keys;
    pd_kv_key *keys; /* the root, then one for each full page, computed on demand */
    pd_kv_group groups[PD_KV_MAX_GROUPS];
} pd_kv_table;

/* The fewest pages with which a sequence can reach this length. */
uint64_t pd_kv_pages_to_reach(const pd_kv_shape *shape, uint32_t n_tokens);
/* The first page that the query at `position` reads. */
uint32_t pd_kv_first_page(const pd_kv_shape *shape, uint32_t group, uint32_t position);

/* Allocates all that the table will ever need. Returns false without memory. For any thread. */
bool pd_kv_table_init(pd_kv_table *table, const pd_kv_shape *shape, uint32_t max_tokens, const pd_kv_key *root);
void pd_kv_table_free(pd_kv_table *table);
/* Of a page whose tokens are all known. */
pd_kv_key pd_kv_table_key(pd_kv_table *table, const pd_kv_shape *shape, uint32_t group, uint32_t index);
uint32_t pd_kv_table_pages(const pd_kv_table *table, const pd_kv_shape *shape);

/* The new pages that a table takes when it is attached with `n_computed` tokens in place: enough for all its known
 * tokens, or for a whole window. */
uint32_t pd_kv_pages_to_start(const pd_kv_cache *cache, const pd_kv_table *table, uint32_t n_computed);
/* For attaching. Makes the table start at the window of `n_computed`; the caller fills in the whole pages up to there,
 * then calls pd_kv_take_start for the rest. */
void pd_kv_open(const pd_kv_cache *cache, pd_kv_table *table, uint32_t n_computed);
void pd_kv_set_page(pd_kv_table *table, uint32_t group, uint32_t index, int32_t page);
void pd_kv_take_start(pd_kv_cache *cache, pd_kv_table *table, uint32_t n_computed);

/* Whether `parent`, which has computed more than `n_shared` tokens, still holds what a fork there would read. */
bool pd_kv_can_fork(const pd_kv_cache *cache, const pd_kv_table *parent, uint32_t n_shared);
/* Shares the parent's whole pages, and takes pd_kv_pages_to_start new ones. If `n_shared` ends inside a page, each
 * group's fork_source must be copied to the page at that index before the table is used. */
void pd_kv_fork(pd_kv_cache *cache, pd_kv_table *table, const pd_kv_table *parent, uint32_t n_shared);

/* The pages that it takes to have room for `n_tokens`. */
uint32_t pd_kv_pages_to_grow(const pd_kv_cache *cache, const pd_kv_table *table, uint32_t n_tokens);
/* All or nothing. */
bool pd_kv_grow(pd_kv_cache *cache, pd_kv_table *table, uint32_t n_tokens);
/* Before a step whose first query is at `position`: hides the pages that have left the window. */
void pd_kv_slide(const pd_kv_cache *cache, pd_kv_table *table, uint32_t position);
/* After a step, when the first `n_tokens` are final: lets others find the pages that they fill. */
void pd_kv_publish(pd_kv_cache *cache, pd_kv_table *table, uint32_t n_tokens);
/* After a step, when no query before `position` is in flight: gives back what only those needed. */
void pd_kv_settle(pd_kv_cache *cache, pd_kv_table *table, uint32_t position);
/* Gives back every page. No step in flight may name them. */
void pd_kv_detach(pd_kv_cache *cache, pd_kv_table *table);

/* How many pages pd_kv_settle and pd_kv_detach would make available. */
uint32_t pd_kv_freed_by_settling(const pd_kv_cache *cache, const pd_kv_table *table, uint32_t position);
uint32_t pd_kv_freed_by_detaching(const pd_kv_cache *cache, const pd_kv_table *table);

#endif
