#include "attention/sdpa/cache.h"

#include "attention/sdpa/desc.h"
#include "attention/sdpa/saved.h"
#include "base/checksum.h"
#include "base/clock.h"
#include "base/list.h"
#include "base/thread.h"

#include <stdlib.h>
#include <string.h>

enum { DEFAULT_CAPACITY = 1024, N_BUCKETS = 1024, MAX_BUILDERS = 8 };

typedef enum { QUEUED, BUILDING, DONE } entry_state;

typedef struct entry {
    pd_sdpa_desc desc;
    pd_sdpa_backend backend;
    uint64_t hash;
    struct entry *next_in_bucket;
    entry_state state;
    pd_link link; /* in `queued` or `done`, as the state says */
    pd_sdpa_plan *plan;
    pd_error failure; /* if it is done and has no plan */
} entry;

struct pd_sdpa_cache {
    pd_sdpa_platform *platform;
    char *dir;
    uint32_t capacity;
    atomic_ullong n_to_save; /* the plans that have been built for `dir` */

    pthread_mutex_t lock;
    pthread_cond_t queued_one, finished_one;
    entry *buckets[N_BUCKETS];
    pd_list queued, done; /* the oldest first */
    uint32_t n_entries, n_unfinished;
    pd_sdpa_cache_stats stats;

    pthread_t builders[MAX_BUILDERS];
    uint32_t n_builders;
    bool closing;
};

/* ---------------------------------------------------------------- the table, under the lock */

static entry **slot_of(pd_sdpa_cache *cache, const pd_sdpa_desc *desc, pd_sdpa_backend backend, uint64_t hash) {
    entry **slot = &cache->buckets[hash % N_BUCKETS];
    while (*slot && ((*slot)->hash != hash || (*slot)->backend != backend || !pd_sdpa_same(&(*slot)->desc, desc)))
        slot = &(*slot)->next_in_bucket;
    return slot;
}

static void drop(pd_sdpa_cache *cache, entry *e) {
    *slot_of(cache, &e->desc, e->backend, e->hash) = e->next_in_bucket;
    pd_list_remove(e->state == DONE ? &cache->done : &cache->queued, &e->link);
    cache->n_entries--;
    cache->stats.n_plans -= e->plan != NULL;
    pd_sdpa_release(e->plan);
    free(e);
}

static entry *add(pd_sdpa_cache *cache, const pd_sdpa_desc *desc, pd_sdpa_backend backend, uint64_t hash) {
    entry *e = malloc(sizeof *e);
    if (!e) return NULL;
    while (cache->n_entries >= cache->capacity && cache->done.first)
        drop(cache, PD_OWNER(cache->done.first, entry, link));
    *e = (entry){.desc = *desc, .backend = backend, .hash = hash, .state = QUEUED};
    *slot_of(cache, desc, backend, hash) = e;
    pd_list_append(&cache->queued, &e->link);
    cache->n_entries++;
    cache->n_unfinished++;
    cache->stats.misses++;
    return e;
}

/* ---------------------------------------------------------------- building */

static bool compiles(const pd_sdpa_platform *platform) {
    for (size_t i = 0; i < PD_SDPA_MAX_BACKENDS && platform->backends[i]; i++)
        if (platform->backends[i]->compiles) return true;
    return false;
}

/* Returns whether a saved plan served. Nothing removes files, so whoever chooses the descriptions could fill the disk
 * if all were saved. */
static bool load_or_build(pd_sdpa_cache *cache, entry *e) {
    const bool uses_dir = cache->dir && compiles(cache->platform);
    if (uses_dir && (e->plan = pd_sdpa_read_from(cache->dir, cache->platform, &e->desc, e->backend))) return true;
    if (pd_sdpa_plan_build(cache->platform, &e->desc, e->backend, &e->plan, &e->failure) == PD_OK && uses_dir &&
        atomic_fetch_add(&cache->n_to_save, 1) < cache->capacity)
        pd_sdpa_write_to(cache->dir, e->plan);
    return false;
}

/* Lets go of the lock meanwhile. Nothing drops an entry that is building. */
static void finish(pd_sdpa_cache *cache, entry *e) {
    pd_list_remove(&cache->queued, &e->link);
    e->state = BUILDING;
    pthread_mutex_unlock(&cache->lock);
    const uint64_t start_ns = pd_now_ns();
    const bool loaded = load_or_build(cache, e);
    if (e->plan) e->plan->shared = true;
    pthread_mutex_lock(&cache->lock);
    cache->stats.build_ns += pd_now_ns() - start_ns;
    cache->stats.loads += loaded;
    cache->stats.n_plans += e->plan != NULL;
    cache->n_unfinished--;
    e->state = DONE;
    pd_list_append(&cache->done, &e->link);
    pthread_cond_broadcast(&cache->finished_one);
}

static void *run_builder(void *context) {
    pd_sdpa_cache *cache = context;
    pthread_mutex_lock(&cache->lock);
    while (!cache->closing) {
        if (cache->queued.first)
            finish(cache, PD_OWNER(cache->queued.first, entry, link));
        else
            pthread_cond_wait(&cache->queued_one, &cache->lock);
    }
    pthread_mutex_unlock(&cache->lock);
    return NULL;
}

/* False if there is no builder, and none can start. */
static bool wake_builder(pd_sdpa_cache *cache) {
    if (cache->n_builders < MAX_BUILDERS && cache->n_builders < cache->n_unfinished &&
        pd_thread_start(&cache->builders[cache->n_builders], "pd-plans", run_builder, cache, NULL) == PD_OK)
        cache->n_builders++;
    pthread_cond_signal(&cache->queued_one);
    return cache->n_builders > 0;
}

/* ---------------------------------------------------------------- looking up */

static pd_status deliver(pd_sdpa_cache *cache, entry *e, pd_sdpa_plan **out, pd_error *err) {
    pd_list_remove(&cache->done, &e->link);
    pd_list_append(&cache->done, &e->link);
    if (e->plan) {
        if (out) *out = pd_sdpa_retain(e->plan);
        return PD_OK;
    }
    *err = e->failure;
    if (err->status != PD_UNSUPPORTED) drop(cache, e);
    return err->status;
}

static pd_status pending(pd_error *err) { return pd_fail(err, PD_BUSY, "the plan is still being built"); }

static pd_status look_up_locked(pd_sdpa_cache *cache, const pd_sdpa_desc *desc, pd_sdpa_backend backend, uint64_t hash,
                                bool waits, pd_sdpa_plan **out, pd_error *err) {
    entry *e = *slot_of(cache, desc, backend, hash);
    cache->stats.hits += e && e->state == DONE;
    /* While we waited, the entry may have been finished and dropped. */
    for (; e && e->state == BUILDING; e = *slot_of(cache, desc, backend, hash)) {
        if (!waits) return pending(err);
        pthread_cond_wait(&cache->finished_one, &cache->lock);
    }
    if (!e && !waits && cache->n_unfinished >= cache->capacity) return pending(err);
    if (!e && !(e = add(cache, desc, backend, hash))) return pd_fail_no_memory(err);
    if (e->state == QUEUED && !waits && compiles(cache->platform) && wake_builder(cache)) return pending(err);
    if (e->state == QUEUED) finish(cache, e);
    return deliver(cache, e, out, err);
}

static pd_sdpa_status look_up(pd_sdpa_context *context, const pd_sdpa_desc *desc, pd_sdpa_backend backend, bool waits,
                              pd_sdpa_plan **out) {
    if (out) *out = NULL;
    PD_SDPA_NEED(context);
    PD_SDPA_NEED(desc);
    pd_sdpa_cache *cache = context->cache;
    pd_error *err = pd_sdpa_error();
    pd_sdpa_desc complete = *desc;
    pd_status status = pd_sdpa_complete(&complete, err);
    if (status != PD_OK) return pd_sdpa_result(status);
    const uint64_t hash = pd_checksum(&complete, sizeof complete);
    pthread_mutex_lock(&cache->lock);
    status = look_up_locked(cache, &complete, backend, hash, waits, out, err);
    pthread_mutex_unlock(&cache->lock);
    return pd_sdpa_result(status);
}

pd_sdpa_status pd_sdpa_get_plan(pd_sdpa_context *context, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                                pd_sdpa_plan **out) {
    PD_SDPA_NEED(out);
    return look_up(context, desc, backend, true, out);
}

pd_sdpa_status pd_sdpa_request_plan(pd_sdpa_context *context, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                                    pd_sdpa_plan **out) {
    return look_up(context, desc, backend, false, out);
}

pd_sdpa_cache_stats pd_sdpa_get_cache_stats(pd_sdpa_context *context) {
    pthread_mutex_lock(&context->cache->lock);
    const pd_sdpa_cache_stats stats = context->cache->stats;
    pthread_mutex_unlock(&context->cache->lock);
    return stats;
}

/* ---------------------------------------------------------------- life */

pd_status pd_sdpa_cache_new(pd_sdpa_platform *platform, const pd_sdpa_config *config, pd_sdpa_cache **out,
                            pd_error *err) {
    pd_sdpa_cache *cache = malloc(sizeof *cache);
    char *dir = config->plan_dir ? strdup(config->plan_dir) : NULL;
    if (!cache || (config->plan_dir && !dir)) {
        free(cache);
        free(dir);
        return pd_fail_no_memory(err);
    }
    *cache = (pd_sdpa_cache){.platform = platform,
                             .dir = dir,
                             .capacity = config->cache_capacity ? config->cache_capacity : DEFAULT_CAPACITY,
                             .lock = PTHREAD_MUTEX_INITIALIZER,
                             .queued_one = PTHREAD_COND_INITIALIZER,
                             .finished_one = PTHREAD_COND_INITIALIZER};
    *out = cache;
    return PD_OK;
}

void pd_sdpa_cache_free(pd_sdpa_cache *cache) {
    pthread_mutex_lock(&cache->lock);
    cache->closing = true;
    pthread_cond_broadcast(&cache->queued_one);
    pthread_mutex_unlock(&cache->lock);
    for (uint32_t i = 0; i < cache->n_builders; i++) pthread_join(cache->builders[i], NULL);
    for (size_t i = 0; i < N_BUCKETS; i++)
        for (entry *e = cache->buckets[i], *next; e; e = next) {
            next = e->next_in_bucket;
            drop(cache, e);
        }
    free(cache->dir);
    free(cache);
}
