#include "kvcache/table.h"

#include "base/math.h"

#include <stdlib.h>

/* The most pages that one query's window can touch. */
static uint32_t window_pages(const pd_kv_shape *shape, uint32_t group) {
    uint64_t window = shape->windows[group];
    return window ? (uint32_t)PD_MIN(PD_DIV_UP(window - 1, shape->page_tokens) + 1, INT32_MAX) : INT32_MAX;
}

uint64_t pd_kv_pages_to_reach(const pd_kv_shape *shape, uint32_t n_tokens) {
    uint64_t total = 0, n_pages = PD_DIV_UP((uint64_t)n_tokens, shape->page_tokens);
    for (uint32_t g = 0; g < shape->n_groups; g++) total += PD_MIN(n_pages, window_pages(shape, g));
    return total;
}

uint32_t pd_kv_first_page(const pd_kv_shape *shape, uint32_t group, uint32_t position) {
    uint32_t window = shape->windows[group];
    return window && position >= window ? (position - window + 1) / shape->page_tokens : 0;
}

bool pd_kv_table_init(pd_kv_table *table, const pd_kv_shape *shape, uint32_t max_tokens, const pd_kv_key *root) {
    size_t max_pages = PD_DIV_UP((size_t)max_tokens, shape->page_tokens), n_arrays = 0;
    for (uint32_t g = 0; g < shape->n_groups; g++) n_arrays += shape->windows[g] ? 2 : 1;
    /* Not zeroed: most sequences end long before their limit, and what they do not touch costs no memory. */
    pd_kv_key *keys = malloc((max_pages + 1) * sizeof *keys + (n_arrays * max_pages + max_tokens) * sizeof(int32_t));
    *table = (pd_kv_table){.keys = keys, .n_keys = 1};
    if (!keys) return false;
    keys[0] = *root;
    int32_t *next = (int32_t *)(keys + max_pages + 1);
    for (uint32_t g = 0; g < shape->n_groups; g++) {
        table->groups[g].pages = next;
        if (shape->windows[g]) next += max_pages;
        table->groups[g].visible = next;
        next += max_pages;
    }
    table->tokens = next;
    return true;
}

void pd_kv_table_free(pd_kv_table *table) { free(table->keys); }

pd_kv_key pd_kv_table_key(pd_kv_table *table, const pd_kv_shape *shape, uint32_t group, uint32_t index) {
    PD_ASSERT(index < table->n_tokens / shape->page_tokens);
    for (; table->n_keys <= index + 1; table->n_keys++) {
        const int32_t *tokens = table->tokens + (size_t)(table->n_keys - 1) * shape->page_tokens;
        table->keys[table->n_keys] = pd_kv_key_next(&table->keys[table->n_keys - 1], tokens, shape->page_tokens);
    }
    return pd_kv_key_in_group(table->keys[index + 1], group);
}

uint32_t pd_kv_table_pages(const pd_kv_table *table, const pd_kv_shape *shape) {
    uint32_t total = 0;
    for (uint32_t g = 0; g < shape->n_groups; g++) total += table->groups[g].end - table->groups[g].first;
    return total;
}

/* ---------------------------------------------------------------- taking pages */

void pd_kv_set_page(pd_kv_table *table, uint32_t group, uint32_t index, int32_t page) {
    table->groups[group].pages[index] = table->groups[group].visible[index] = page;
}

/* A page whose tokens are known is promised at once, so that a request with the same prefix waits for it. */
static void extend_group(pd_kv_cache *cache, pd_kv_table *table, uint32_t group, uint32_t end) {
    uint32_t n_known = cache->shares_prefixes ? table->n_tokens / cache->shape.page_tokens : 0;
    for (uint32_t *index = &table->groups[group].end; *index < end; ++*index) {
        int32_t page = pd_kv_pool_take(cache->pool);
        pd_kv_set_page(table, group, *index, page);
        if (*index >= n_known) continue;
        pd_kv_key key = pd_kv_table_key(table, &cache->shape, group, *index);
        pd_kv_pool_promise(cache->pool, page, &key);
    }
}

static void measure_room(const pd_kv_shape *shape, pd_kv_table *table) {
    uint32_t end = table->groups[0].end;
    for (uint32_t g = 1; g < shape->n_groups; g++) end = PD_MIN(end, table->groups[g].end);
    table->room_tokens = end * shape->page_tokens;
}

static uint32_t end_at_start(const pd_kv_shape *shape, const pd_kv_table *table, uint32_t group, uint32_t n_computed) {
    uint32_t window_end = pd_kv_first_page(shape, group, n_computed) + window_pages(shape, group);
    return PD_MIN(PD_DIV_UP(table->n_tokens, shape->page_tokens), window_end);
}

uint32_t pd_kv_pages_to_start(const pd_kv_cache *cache, const pd_kv_table *table, uint32_t n_computed) {
    uint32_t total = 0;
    for (uint32_t g = 0; g < cache->shape.n_groups; g++)
        total += end_at_start(&cache->shape, table, g, n_computed) - n_computed / cache->shape.page_tokens;
    return total;
}

void pd_kv_open(const pd_kv_cache *cache, pd_kv_table *table, uint32_t n_computed) {
    PD_ASSERT(table->room_tokens == 0 && n_computed < table->n_tokens);
    table->n_published = n_computed / cache->shape.page_tokens;
    for (uint32_t g = 0; g < cache->shape.n_groups; g++) {
        pd_kv_group *group = &table->groups[g];
        group->first = group->first_visible = pd_kv_first_page(&cache->shape, g, n_computed);
        group->end = table->n_published;
        memset(group->visible, 0, group->first * sizeof *group->visible);
    }
}

void pd_kv_take_start(pd_kv_cache *cache, pd_kv_table *table, uint32_t n_computed) {
    for (uint32_t g = 0; g < cache->shape.n_groups; g++)
        extend_group(cache, table, g, end_at_start(&cache->shape, table, g, n_computed));
    measure_room(&cache->shape, table);
}

bool pd_kv_can_fork(const pd_kv_cache *cache, const pd_kv_table *parent, uint32_t n_shared) {
    for (uint32_t g = 0; g < cache->shape.n_groups; g++)
        if (parent->groups[g].first > pd_kv_first_page(&cache->shape, g, n_shared)) return false;
    return true;
}

void pd_kv_fork(pd_kv_cache *cache, pd_kv_table *table, const pd_kv_table *parent, uint32_t n_shared) {
    uint32_t n_whole = n_shared / cache->shape.page_tokens;
    if (table->n_keys <= n_whole && parent->n_keys > n_whole) {
        table->n_keys = n_whole + 1;
        memcpy(table->keys, parent->keys, table->n_keys * sizeof *table->keys);
    }
    pd_kv_open(cache, table, n_shared);
    for (uint32_t g = 0; g < cache->shape.n_groups; g++) {
        const int32_t *shared = parent->groups[g].pages;
        for (uint32_t i = table->groups[g].first; i < n_whole; i++) {
            pd_kv_pool_hold(cache->pool, shared[i]);
            pd_kv_set_page(table, g, i, shared[i]);
        }
        if (n_shared % cache->shape.page_tokens == 0) continue;
        table->groups[g].fork_source = shared[n_whole];
        pd_kv_pool_pin(cache->pool, shared[n_whole]);
    }
    pd_kv_take_start(cache, table, n_shared);
}

uint32_t pd_kv_pages_to_grow(const pd_kv_cache *cache, const pd_kv_table *table, uint32_t n_tokens) {
    uint32_t total = 0, end = PD_DIV_UP(n_tokens, cache->shape.page_tokens);
    for (uint32_t g = 0; g < cache->shape.n_groups; g++) total += end - PD_MIN(end, table->groups[g].end);
    return total;
}

bool pd_kv_grow(pd_kv_cache *cache, pd_kv_table *table, uint32_t n_tokens) {
    if (n_tokens <= table->room_tokens) return true;
    if (pd_kv_pages_to_grow(cache, table, n_tokens) > pd_kv_pool_available(cache->pool)) return false;
    for (uint32_t g = 0; g < cache->shape.n_groups; g++)
        extend_group(cache, table, g, PD_DIV_UP(n_tokens, cache->shape.page_tokens));
    measure_room(&cache->shape, table);
    return true;
}

/* ---------------------------------------------------------------- around a step */

void pd_kv_slide(const pd_kv_cache *cache, pd_kv_table *table, uint32_t position) {
    for (uint32_t g = 0; g < cache->shape.n_groups; g++) {
        pd_kv_group *group = &table->groups[g];
        uint32_t first = pd_kv_first_page(&cache->shape, g, position);
        while (group->first_visible < first) group->visible[group->first_visible++] = 0;
    }
}

void pd_kv_publish(pd_kv_cache *cache, pd_kv_table *table, uint32_t n_tokens) {
    if (!cache->shares_prefixes) return;
    for (; (table->n_published + 1) * cache->shape.page_tokens <= n_tokens; table->n_published++) {
        for (uint32_t g = 0; g < cache->shape.n_groups; g++) {
            pd_kv_key key = pd_kv_table_key(table, &cache->shape, g, table->n_published);
            int32_t page = table->groups[g].pages[table->n_published];
            if (!pd_kv_pool_publish(cache->pool, page, &key))
                pd_kv_pool_touch(cache->pool, pd_kv_pool_find(cache->pool, &key));
            else if (cache->tiers)
                pd_kv_tiers_offer(cache->tiers, page);
        }
    }
}

/* ---------------------------------------------------------------- giving pages back */

/* The lower tiers hear of each use, or they would evict the very pages that are always found on the device. */
static void give_back(pd_kv_cache *cache, int32_t page) {
    if (cache->tiers && pd_kv_pool_state(cache->pool, page) == PD_PAGE_PUBLISHED) pd_kv_tiers_offer(cache->tiers, page);
    pd_kv_pool_release(cache->pool, page);
}

static void unpin_fork_source(pd_kv_cache *cache, pd_kv_group *group) {
    if (!group->fork_source) return;
    pd_kv_pool_unpin(cache->pool, group->fork_source);
    group->fork_source = 0;
}

void pd_kv_settle(pd_kv_cache *cache, pd_kv_table *table, uint32_t position) {
    for (uint32_t g = 0; g < cache->shape.n_groups; g++) {
        pd_kv_group *group = &table->groups[g];
        unpin_fork_source(cache, group);
        uint32_t first = pd_kv_first_page(&cache->shape, g, position);
        while (group->first < first) give_back(cache, group->pages[group->first++]);
    }
}

/* Tail first, across the groups: a cached page is useless once one before it has been evicted. */
void pd_kv_detach(pd_kv_cache *cache, pd_kv_table *table) {
    for (uint32_t g = 0; g < cache->shape.n_groups; g++) unpin_fork_source(cache, &table->groups[g]);
    for (uint32_t n_left = pd_kv_table_pages(table, &cache->shape); n_left; n_left--) {
        pd_kv_group *longest = NULL;
        for (pd_kv_group *group = table->groups; group < table->groups + cache->shape.n_groups; group++)
            if (group->end > group->first && (!longest || group->end > longest->end)) longest = group;
        PD_ASSERT(longest);
        give_back(cache, longest->pages[--longest->end]);
    }
    table->room_tokens = 0;
}

static uint32_t count_unshared(const pd_kv_cache *cache, const pd_kv_group *group, uint32_t end) {
    uint32_t count = 0;
    for (uint32_t i = group->first; i < end; i++) count += pd_kv_pool_references(cache->pool, group->pages[i]) == 1;
    return count;
}

uint32_t pd_kv_freed_by_settling(const pd_kv_cache *cache, const pd_kv_table *table, uint32_t position) {
    uint32_t total = 0;
    for (uint32_t g = 0; g < cache->shape.n_groups; g++)
        total += count_unshared(cache, &table->groups[g], pd_kv_first_page(&cache->shape, g, position));
    return total;
}

uint32_t pd_kv_freed_by_detaching(const pd_kv_cache *cache, const pd_kv_table *table) {
    uint32_t total = 0;
    for (uint32_t g = 0; g < cache->shape.n_groups; g++)
        total += count_unshared(cache, &table->groups[g], table->groups[g].end);
    return total;
}
