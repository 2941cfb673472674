#include "engine/sessions/cache.h"

#include "base/math.h"

#include <stdlib.h>
#include <string.h>

static uint32_t pages_for(const pd_session_pages *all, uint64_t n_tokens) {
    return (uint32_t)PD_DIV_UP(n_tokens, all->geometry->kv.page_tokens);
}

static int32_t take(pd_session_pages *all) {
    PD_ASSERT(all->spare.count > 0);
    int32_t page = all->spare.pages[--all->spare.count];
    all->references[page] = 1;
    all->n_held++;
    return page;
}

static void release(pd_session_pages *all, int32_t page) {
    PD_ASSERT(all->references[page] > 0);
    if (--all->references[page]) return;
    all->spare.pages[all->spare.count++] = page;
    all->n_held--;
}

static bool make_room(pd_session_table *table, uint32_t count) {
    if (count <= table->capacity) return true;
    uint32_t capacity = PD_MAX(count, 2 * table->capacity);
    int32_t *pages = realloc(table->pages, capacity * sizeof *pages);
    if (!pages) return false;
    table->pages = pages;
    table->capacity = capacity;
    return true;
}

/* Indices into a table. */
typedef struct {
    uint32_t start, end;
} page_range;

static page_range written_pages(const pd_session_pages *all, const pd_session_cache *cache, uint32_t layer,
                                uint32_t n_tokens) {
    if (!n_tokens) return (page_range){0};
    uint32_t first = pd_session_table_of(all, cache, layer)->first, length = cache->lengths[layer];
    return (page_range){length / all->geometry->kv.page_tokens - first,
                        pages_for(all, (uint64_t)length + n_tokens) - first};
}

static uint32_t count_shared(const pd_session_pages *all, const pd_session_table *table, page_range range) {
    uint32_t count = 0;
    for (uint32_t i = range.start; i < PD_MIN(range.end, table->count); i++)
        count += all->references[table->pages[i]] > 1;
    return count;
}

uint32_t pd_session_cache_pages_to_append(const pd_session_pages *all, const pd_session_cache *cache, uint32_t layer,
                                          uint32_t n_tokens) {
    const pd_session_table *table = pd_session_table_of(all, cache, layer);
    page_range range = written_pages(all, cache, layer, n_tokens);
    return count_shared(all, table, range) + range.end - PD_MIN(range.end, table->count);
}

bool pd_session_cache_append(pd_session_pages *all, pd_session_cache *cache, uint32_t layer, uint32_t n_tokens) {
    pd_session_table *table = &cache->tables[all->geometry->groups[layer]];
    page_range range = written_pages(all, cache, layer, n_tokens);
    size_t copy_bytes = count_shared(all, table, range) * sizeof(pd_page_copy);
    if (!make_room(table, range.end)) return false;
    pd_page_copy *copy = copy_bytes ? pd_buf_extend(&all->copies, copy_bytes) : NULL;
    all->copies.failed = false; /* the copies of earlier calls are intact, and the next call may have more luck */
    if (copy_bytes && !copy) return false;

    for (uint32_t i = range.start; copy && i < PD_MIN(range.end, table->count); i++) {
        if (all->references[table->pages[i]] == 1) continue;
        *copy = (pd_page_copy){.from = table->pages[i], .to = take(all)};
        release(all, copy->from);
        table->pages[i] = copy++->to;
    }
    while (table->count < range.end) table->pages[table->count++] = take(all);
    cache->lengths[layer] += n_tokens;
    return true;
}

bool pd_session_cache_fork(pd_session_pages *all, pd_session_cache *child, const pd_session_cache *parent) {
    for (uint32_t g = 0; g < all->geometry->n_groups; g++)
        if (!make_room(&child->tables[g], parent->tables[g].count)) return false;
    for (uint32_t g = 0; g < all->geometry->n_groups; g++) {
        const pd_session_table *from = &parent->tables[g];
        pd_session_table *to = &child->tables[g];
        for (to->first = from->first; to->count < from->count; to->count++) {
            to->pages[to->count] = from->pages[to->count];
            all->references[from->pages[to->count]]++;
        }
    }
    memcpy(child->lengths, parent->lengths, all->geometry->n_layers * sizeof *child->lengths);
    return true;
}

void pd_session_cache_truncate(pd_session_pages *all, pd_session_cache *cache, uint32_t length) {
    for (uint32_t layer = 0; layer < all->geometry->n_layers; layer++)
        cache->lengths[layer] = PD_MIN(cache->lengths[layer], length);
    for (pd_session_table *table = cache->tables; table < cache->tables + all->geometry->n_groups; table++) {
        while (table->count && table->first + table->count > pages_for(all, length))
            release(all, table->pages[--table->count]);
        if (!length) table->first = 0;
    }
}

void pd_session_cache_roll(pd_session_pages *all, pd_session_cache *cache, uint64_t n_kept) {
    for (uint32_t g = 0; g < all->geometry->n_groups; g++) {
        uint32_t shortest = UINT32_MAX;
        for (uint32_t layer = 0; layer < all->geometry->n_layers; layer++)
            if (all->geometry->groups[layer] == g) shortest = PD_MIN(shortest, cache->lengths[layer]);
        pd_session_table *table = &cache->tables[g];
        uint32_t first = (uint32_t)(shortest - PD_MIN(shortest, n_kept)) / all->geometry->kv.page_tokens;
        if (first <= table->first) continue;
        uint32_t n_dropped = first - table->first;
        for (uint32_t i = 0; i < n_dropped; i++) release(all, table->pages[i]);
        table->first = first;
        table->count -= n_dropped;
        memmove(table->pages, table->pages + n_dropped, table->count * sizeof *table->pages);
    }
}

void pd_session_cache_free(pd_session_cache *cache) {
    for (size_t g = 0; g < PD_COUNT(cache->tables); g++) free(cache->tables[g].pages);
}
