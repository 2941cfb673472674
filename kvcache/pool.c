#include "kvcache/pool.h"

#include <stdlib.h>

typedef struct {
    uint32_t references, pins;
    int32_t older, newer; /* the LRU ring, whose head is entry 0; `newer` also links the free stack */
    int32_t next_in_bucket;
    pd_page_state state;
    pd_kv_key key;
} entry;

struct pd_kv_pool {
    entry *entries;
    int32_t *buckets;
    uint32_t bucket_mask;
    uint32_t n_pages;
    int32_t n_touched; /* pages above this have never been used, and are free without being on the stack */
    int32_t free_top;  /* a stack, so that a lazily mapped pool reuses what it has already faulted in */
    pd_kv_usage usage;
};

pd_kv_pool *pd_kv_pool_new(uint32_t n_pages) {
    PD_ASSERT(n_pages < INT32_MAX);
    pd_kv_pool *pool = calloc(1, sizeof *pool);
    if (!pool) return NULL;
    uint32_t n_buckets = 1;
    while (n_buckets < n_pages) n_buckets *= 2;
    pool->entries = calloc((size_t)n_pages + 1, sizeof *pool->entries);
    pool->buckets = calloc(n_buckets, sizeof *pool->buckets);
    pool->bucket_mask = n_buckets - 1;
    pool->n_pages = pool->usage.n_free = n_pages;
    if (pool->entries && pool->buckets) return pool;
    pd_kv_pool_free(pool);
    return NULL;
}

void pd_kv_pool_free(pd_kv_pool *pool) {
    if (!pool) return;
    free(pool->entries);
    free(pool->buckets);
    free(pool);
}

pd_kv_usage pd_kv_pool_usage(const pd_kv_pool *pool) { return pool->usage; }

uint32_t pd_kv_pool_available(const pd_kv_pool *pool) {
    return pool->usage.n_free + pool->usage.n_cached - pool->usage.n_lingering;
}

/* ---------------------------------------------------------------- the index */

static int32_t *bucket_of(const pd_kv_pool *pool, const pd_kv_key *key) {
    uint32_t bits;
    memcpy(&bits, key->bytes, sizeof bits);
    return &pool->buckets[bits & pool->bucket_mask];
}

int32_t pd_kv_pool_find(const pd_kv_pool *pool, const pd_kv_key *key) {
    int32_t page = *bucket_of(pool, key);
    while (page && !pd_kv_key_equal(&pool->entries[page].key, key)) page = pool->entries[page].next_in_bucket;
    return page;
}

int32_t pd_kv_pool_find_published(const pd_kv_pool *pool, const pd_kv_key *key) {
    int32_t page = pd_kv_pool_find(pool, key);
    return pool->entries[page].state == PD_PAGE_PUBLISHED ? page : 0;
}

static void unindex(pd_kv_pool *pool, int32_t page) {
    entry *e = &pool->entries[page];
    if (e->state == PD_PAGE_ANONYMOUS) return;
    int32_t *link = bucket_of(pool, &e->key);
    while (*link != page) link = &pool->entries[*link].next_in_bucket;
    *link = e->next_in_bucket;
    e->state = PD_PAGE_ANONYMOUS;
}

bool pd_kv_pool_promise(pd_kv_pool *pool, int32_t page, const pd_kv_key *key) {
    entry *e = &pool->entries[page];
    PD_ASSERT(e->state == PD_PAGE_ANONYMOUS && (e->references || e->pins));
    if (pd_kv_pool_find(pool, key)) return false;
    int32_t *bucket = bucket_of(pool, key);
    e->key = *key;
    e->next_in_bucket = *bucket;
    e->state = PD_PAGE_PROMISED;
    *bucket = page;
    return true;
}

bool pd_kv_pool_publish(pd_kv_pool *pool, int32_t page, const pd_kv_key *key) {
    entry *e = &pool->entries[page];
    if (e->state == PD_PAGE_ANONYMOUS && !pd_kv_pool_promise(pool, page, key)) return false;
    PD_ASSERT(pd_kv_key_equal(&e->key, key));
    e->state = PD_PAGE_PUBLISHED;
    return true;
}

/* ---------------------------------------------------------------- the LRU ring */

static void enter_ring(pd_kv_pool *pool, int32_t page) {
    entry *e = &pool->entries[page];
    e->older = pool->entries[0].older;
    e->newer = 0;
    pool->entries[e->older].newer = page;
    pool->entries[0].older = page;
    pool->usage.n_cached++;
    pool->usage.n_lingering += e->pins > 0;
}

static void leave_ring(pd_kv_pool *pool, int32_t page) {
    const entry *e = &pool->entries[page];
    pool->entries[e->older].newer = e->newer;
    pool->entries[e->newer].older = e->older;
    pool->usage.n_cached--;
    pool->usage.n_lingering -= e->pins > 0;
}

static void free_if_useless(pd_kv_pool *pool, int32_t page) {
    entry *e = &pool->entries[page];
    if (e->references || e->pins || e->state == PD_PAGE_PUBLISHED) return;
    leave_ring(pool, page);
    unindex(pool, page);
    e->newer = pool->free_top;
    pool->free_top = page;
    pool->usage.n_free++;
}

int32_t pd_kv_pool_oldest(const pd_kv_pool *pool) {
    int32_t page = pool->entries[0].newer;
    while (pool->entries[page].pins) page = pool->entries[page].newer;
    return page;
}

void pd_kv_pool_touch(pd_kv_pool *pool, int32_t page) {
    if (pool->entries[page].references) return;
    leave_ring(pool, page);
    enter_ring(pool, page);
}

void pd_kv_pool_forget(pd_kv_pool *pool, int32_t page) {
    PD_ASSERT(pool->entries[page].state != PD_PAGE_ANONYMOUS);
    unindex(pool, page);
    free_if_useless(pool, page);
}

/* ---------------------------------------------------------------- references and pins */

int32_t pd_kv_pool_take(pd_kv_pool *pool) {
    PD_ASSERT(pd_kv_pool_available(pool) > 0);
    if (pool->usage.n_free == 0) pd_kv_pool_forget(pool, pd_kv_pool_oldest(pool));
    int32_t page = pool->free_top ? pool->free_top : ++pool->n_touched;
    pool->free_top = pool->entries[page].newer;
    pool->entries[page].references = 1;
    pool->usage.n_free--;
    pool->usage.n_held++;
    return page;
}

void pd_kv_pool_hold(pd_kv_pool *pool, int32_t page) {
    entry *e = &pool->entries[page];
    PD_ASSERT(e->references || e->state == PD_PAGE_PUBLISHED);
    if (e->references++) return;
    leave_ring(pool, page);
    pool->usage.n_held++;
}

void pd_kv_pool_release(pd_kv_pool *pool, int32_t page) {
    entry *e = &pool->entries[page];
    PD_ASSERT(e->references > 0);
    if (--e->references) return;
    pool->usage.n_held--;
    enter_ring(pool, page);
    free_if_useless(pool, page);
}

void pd_kv_pool_pin(pd_kv_pool *pool, int32_t page) {
    entry *e = &pool->entries[page];
    PD_ASSERT(e->references || e->state == PD_PAGE_PUBLISHED);
    if (e->pins++ == 0 && !e->references) pool->usage.n_lingering++;
}

void pd_kv_pool_unpin(pd_kv_pool *pool, int32_t page) {
    entry *e = &pool->entries[page];
    PD_ASSERT(e->pins > 0);
    if (--e->pins || e->references) return;
    pool->usage.n_lingering--;
    free_if_useless(pool, page);
}

pd_page_state pd_kv_pool_state(const pd_kv_pool *pool, int32_t page) { return pool->entries[page].state; }

const pd_kv_key *pd_kv_pool_key(const pd_kv_pool *pool, int32_t page) { return &pool->entries[page].key; }

uint32_t pd_kv_pool_references(const pd_kv_pool *pool, int32_t page) { return pool->entries[page].references; }

bool pd_kv_pool_is_evictable(const pd_kv_pool *pool, int32_t page) {
    return !pool->entries[page].references && !pool->entries[page].pins;
}

void pd_kv_pool_check(const pd_kv_pool *pool) {
    pd_kv_usage seen = {.n_free = pool->n_pages - (uint32_t)pool->n_touched};
    for (int32_t page = pool->free_top; page; page = pool->entries[page].newer, seen.n_free++)
        PD_ASSERT(pd_kv_pool_is_evictable(pool, page) && pool->entries[page].state == PD_PAGE_ANONYMOUS);
    for (int32_t page = pool->entries[0].newer; page; page = pool->entries[page].newer, seen.n_cached++) {
        const entry *e = &pool->entries[page];
        PD_ASSERT(!e->references && (e->pins || e->state == PD_PAGE_PUBLISHED));
        PD_ASSERT(pool->entries[e->older].newer == page);
        seen.n_lingering += e->pins > 0;
    }
    for (int32_t page = 1; page <= pool->n_touched; page++) {
        const entry *e = &pool->entries[page];
        PD_ASSERT(e->state == PD_PAGE_ANONYMOUS || pd_kv_pool_find(pool, &e->key) == page);
        seen.n_held += e->references > 0;
    }
    PD_ASSERT(memcmp(&seen, &pool->usage, sizeof seen) == 0);
    PD_ASSERT(seen.n_free + seen.n_held + seen.n_cached == pool->n_pages);
}
