#include "attention/plan_cache.h"

#include "attention/plan_file.h"
#include "base/clock.h"
#include "base/thread.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    pd_plan_key key; /* first, so that an entry compares as its key */
    void *plan;
    bool loaded;
    uint64_t build_ns;
} entry;

typedef struct {
    pd_plan_cache *cache;
    pthread_t thread;
    bool running;
    pd_error failure;
} builder;

struct pd_plan_cache {
    pd_plan_maker maker;
    char *dir;
    builder builders[PD_PLAN_BUILDERS];
    atomic_size_t next; /* entry to fill */
    pd_attn_stats stats;
    size_t n_entries;
    entry entries[]; /* sorted by key */
};

static int compare_keys(const void *a, const void *b) { return memcmp(a, b, sizeof(pd_plan_key)); }

static bool load(const pd_plan_cache *cache, uint32_t index, entry *e) {
    pd_buf saved = {0};
    e->loaded = cache->dir && pd_plan_file_read(cache->dir, &e->key, &saved) &&
                cache->maker.load(cache->maker.context, index, pd_buf_str(&saved), &e->plan, NULL) == PD_OK;
    pd_buf_free(&saved);
    return e->loaded;
}

static void save(const pd_plan_cache *cache, const entry *e) {
    pd_buf saved = {0};
    if (cache->dir && cache->maker.save(e->plan, &saved, NULL) == PD_OK)
        pd_plan_file_write(cache->dir, &e->key, pd_buf_str(&saved), NULL);
    pd_buf_free(&saved);
}

static void *fill_entries(void *argument) {
    builder *self = argument;
    pd_plan_cache *cache = self->cache;
    const uint32_t index = (uint32_t)(self - cache->builders);
    for (size_t i; (i = atomic_fetch_add(&cache->next, 1)) < cache->n_entries;) {
        entry *e = &cache->entries[i];
        uint64_t start_ns = pd_now_ns();
        if (!load(cache, index, e)) {
            if (cache->maker.build(cache->maker.context, index, &e->key, &e->plan, &self->failure) == PD_OK)
                save(cache, e);
            else
                atomic_store(&cache->next, cache->n_entries);
        }
        e->build_ns = pd_now_ns() - start_ns;
    }
    return NULL;
}

static void add_distinct(pd_plan_cache *cache, const pd_plan_key *keys, size_t n_keys) {
    for (size_t i = 0; i < n_keys; i++) cache->entries[i].key = keys[i];
    qsort(cache->entries, n_keys, sizeof(entry), compare_keys);
    for (size_t i = 0; i < n_keys; i++)
        if (i == 0 || compare_keys(&cache->entries[i], &cache->entries[cache->n_entries - 1]) != 0)
            cache->entries[cache->n_entries++] = cache->entries[i];
}

pd_status pd_plan_cache_new(const pd_plan_maker *maker, const pd_plan_key *keys, size_t n_keys, const char *dir,
                            pd_plan_cache **out, pd_error *err) {
    pd_plan_cache *cache = calloc(1, sizeof *cache + n_keys * sizeof(entry));
    if (!cache) return pd_fail_no_memory(err);
    cache->maker = *maker;
    add_distinct(cache, keys, n_keys);
    pd_status status = PD_OK;
    if (cache->n_entries > PD_PLAN_CACHE_CAPACITY)
        status = pd_fail(err, PD_UNSUPPORTED, "these limits need %zu attention plans, and the cache holds %d",
                         cache->n_entries, PD_PLAN_CACHE_CAPACITY);
    else if (dir && !(cache->dir = strdup(dir)))
        status = pd_fail_no_memory(err);
    if (status != PD_OK) {
        free(cache);
        return status;
    }
    for (size_t i = 0; i < PD_PLAN_BUILDERS; i++) {
        builder *b = &cache->builders[i];
        b->cache = cache;
        b->running = i < cache->n_entries && pd_thread_start(&b->thread, "pd-plans", fill_entries, b, NULL) == PD_OK;
    }
    *out = cache;
    return PD_OK;
}

static void join_builders(pd_plan_cache *cache) {
    for (builder *b = cache->builders; b < cache->builders + PD_PLAN_BUILDERS; b++) {
        if (b->running) pthread_join(b->thread, NULL);
        b->running = false;
    }
}

pd_status pd_plan_cache_wait(pd_plan_cache *cache, pd_error *err) {
    join_builders(cache);
    fill_entries(&cache->builders[0]); /* something is left only if no thread could start */
    for (const builder *b = cache->builders; b < cache->builders + PD_PLAN_BUILDERS; b++)
        if (b->failure.status != PD_OK) return pd_fail(err, b->failure.status, "%s", b->failure.message);
    cache->stats = (pd_attn_stats){.misses = cache->n_entries, .n_plans = (uint32_t)cache->n_entries};
    for (const entry *e = cache->entries; e < cache->entries + cache->n_entries; e++) {
        cache->stats.loads += e->loaded;
        cache->stats.build_ns += e->build_ns;
    }
    return PD_OK;
}

void *pd_plan_cache_find(pd_plan_cache *cache, const pd_plan_key *key) {
    const entry *found = bsearch(key, cache->entries, cache->n_entries, sizeof(entry), compare_keys);
    ++*(found ? &cache->stats.hits : &cache->stats.misses);
    return found ? found->plan : NULL;
}

void *pd_plan_cache_at(const pd_plan_cache *cache, size_t index) {
    return index < cache->n_entries ? cache->entries[index].plan : NULL;
}

pd_attn_stats pd_plan_cache_stats(const pd_plan_cache *cache) { return cache->stats; }

void pd_plan_cache_free(pd_plan_cache *cache) {
    if (!cache) return;
    atomic_store(&cache->next, cache->n_entries);
    join_builders(cache);
    for (size_t i = 0; i < cache->n_entries; i++)
        if (cache->entries[i].plan) cache->maker.free(cache->entries[i].plan);
    free(cache->dir);
    free(cache);
}
