#include "kvcache/prefix.h"

bool pd_kv_is_promised(const pd_kv_cache *cache, const pd_kv_key *key) {
    return pd_kv_pool_state(cache->pool, pd_kv_pool_find(cache->pool, key)) == PD_PAGE_PROMISED;
}

/* Published also stands for a page in a lower tier. */
static pd_page_state look_up(const pd_kv_cache *cache, const pd_kv_key *key) {
    int32_t page = pd_kv_pool_find(cache->pool, key);
    if (page) return pd_kv_pool_state(cache->pool, page);
    return cache->tiers && pd_kv_tiers_have(cache->tiers, key) ? PD_PAGE_PUBLISHED : PD_PAGE_ANONYMOUS;
}

/* A prefix is usable if each group has every page that the next query reads. A windowed group may lack earlier ones, so
 * a long prefix can be usable where a shorter one is not, and only a gap in a full group ends the search. */
static pd_kv_match longest_prefix(const pd_kv_cache *cache, pd_kv_table *table, uint32_t max_pages) {
    const pd_kv_shape *shape = &cache->shape;
    pd_kv_match match = {0};
    uint32_t run_start[PD_KV_MAX_GROUPS] = {0}; /* each group has every page from here to the current one */
    for (uint32_t i = 0; i < max_pages; i++) {
        uint32_t n_tokens = (i + 1) * shape->page_tokens;
        bool usable = true;
        for (uint32_t g = 0; g < shape->n_groups; g++) {
            pd_kv_key key = pd_kv_table_key(table, shape, g, i);
            pd_page_state state = look_up(cache, &key);
            if (state == PD_PAGE_ANONYMOUS && !shape->windows[g]) return match;
            if (state == PD_PAGE_PROMISED) {
                match.can_improve = true;
                match.awaited = key;
            }
            if (state != PD_PAGE_PUBLISHED) run_start[g] = i + 1;
            usable &= state == PD_PAGE_PUBLISHED && run_start[g] <= pd_kv_first_page(shape, g, n_tokens);
        }
        if (usable) match = (pd_kv_match){.n_tokens = n_tokens};
    }
    return match;
}

static int32_t find_on_device(const pd_kv_cache *cache, pd_kv_table *table, uint32_t group, uint32_t index) {
    pd_kv_key key = pd_kv_table_key(table, &cache->shape, group, index);
    return pd_kv_pool_find(cache->pool, &key);
}

pd_kv_match pd_kv_find_prefix(const pd_kv_cache *cache, pd_kv_table *table, uint32_t max_tokens) {
    const pd_kv_shape *shape = &cache->shape;
    pd_kv_match match = longest_prefix(cache, table, cache->shares_prefixes ? max_tokens / shape->page_tokens : 0);
    match.n_pages = pd_kv_pages_to_start(cache, table, match.n_tokens);
    for (uint32_t g = 0; g < shape->n_groups; g++) {
        for (uint32_t i = pd_kv_first_page(shape, g, match.n_tokens); i < match.n_tokens / shape->page_tokens; i++) {
            int32_t page = find_on_device(cache, table, g, i);
            match.n_pages += !page || pd_kv_pool_is_evictable(cache->pool, page);
        }
    }
    return match;
}

void pd_kv_attach(pd_kv_cache *cache, pd_kv_table *table, const pd_kv_match *match) {
    pd_kv_open(cache, table, match->n_tokens);
    /* Every hit is held before any page is taken, since taking evicts. */
    for (uint32_t g = 0; g < cache->shape.n_groups; g++) {
        for (uint32_t i = table->groups[g].first; i < table->n_published; i++) {
            int32_t page = find_on_device(cache, table, g, i);
            if (page) pd_kv_pool_hold(cache->pool, page);
            pd_kv_set_page(table, g, i, page);
        }
    }
    for (uint32_t g = 0; g < cache->shape.n_groups; g++) {
        for (uint32_t i = table->groups[g].first; i < table->n_published; i++) {
            if (table->groups[g].pages[i]) continue;
            pd_kv_key key = pd_kv_table_key(table, &cache->shape, g, i);
            pd_kv_set_page(table, g, i, pd_kv_tiers_restore(cache->tiers, &key));
        }
    }
    pd_kv_take_start(cache, table, match->n_tokens);
}

pd_kv_readiness pd_kv_check_prefix(const pd_kv_cache *cache, const pd_kv_table *table) {
    pd_kv_readiness readiness = PD_KV_READY;
    for (uint32_t g = 0; g < cache->shape.n_groups; g++) {
        /* From the end, which arrives last. */
        for (uint32_t i = table->n_published; i > table->groups[g].first; i--) {
            pd_page_state state = pd_kv_pool_state(cache->pool, table->groups[g].pages[i - 1]);
            if (state == PD_PAGE_PROMISED) return PD_KV_RESTORING;
            if (state == PD_PAGE_ANONYMOUS) readiness = PD_KV_LOST;
        }
    }
    return readiness;
}
