#include "tests/engine/fake_store.h"

#include "base/random.h"
#include "kvcache/pool.h"

#include <stdlib.h>

typedef struct {
    pd_kv_key key;
    void *memory;
    int32_t tag;
    bool is_read;
} task;

typedef struct {
    pd_kv_store store;
    pd_kv_pool *index;
    char *pages;
    size_t page_bytes;
    pd_rng rng;
    task tasks[2 * PD_KV_STORE_DEPTH];
    uint32_t n_tasks;
} fake_store;

static bool has(const pd_kv_store *store, const pd_kv_key *key) {
    return pd_kv_pool_find(((const fake_store *)store)->index, key);
}

static bool touch(pd_kv_store *store, const pd_kv_key *key) {
    fake_store *f = (fake_store *)store;
    if (has(store, key)) pd_kv_pool_touch(f->index, pd_kv_pool_find(f->index, key));
    return has(store, key);
}

static void queue(pd_kv_store *store, task t) {
    fake_store *f = (fake_store *)store;
    PD_ASSERT(f->n_tasks < 2 * PD_KV_STORE_DEPTH);
    f->tasks[f->n_tasks++] = t;
}

static void start_read(pd_kv_store *store, const pd_kv_key *key, void *to, int32_t tag) {
    memset(to, 0xdd, ((fake_store *)store)->page_bytes);
    queue(store, (task){*key, to, tag, true});
}

static void start_write(pd_kv_store *store, const pd_kv_key *key, const void *from, int32_t tag) {
    queue(store, (task){*key, (void *)from, tag, false});
}

static bool finish_read(fake_store *f, const task *t) {
    int32_t entry = pd_kv_pool_find(f->index, &t->key);
    if (entry && pd_rng_below(&f->rng, 12)) {
        memcpy(t->memory, f->pages + (size_t)entry * f->page_bytes, f->page_bytes);
        f->store.stats.restored_pages++;
        return true;
    }
    if (entry) pd_kv_pool_forget(f->index, entry);
    f->store.stats.failed_pages++;
    return false;
}

static bool finish_write(fake_store *f, const task *t) {
    int32_t entry = pd_kv_pool_take(f->index);
    memcpy(f->pages + (size_t)entry * f->page_bytes, t->memory, f->page_bytes);
    f->store.stats.saved_pages += pd_kv_pool_publish(f->index, entry, &t->key);
    pd_kv_pool_release(f->index, entry);
    return true;
}

static bool poll_ended(pd_kv_store *store, pd_kv_store_result *result) {
    fake_store *f = (fake_store *)store;
    if (!f->n_tasks || !pd_rng_below(&f->rng, 3)) return false;
    task *chosen = &f->tasks[pd_rng_below(&f->rng, f->n_tasks)], t = *chosen;
    *chosen = f->tasks[--f->n_tasks];
    *result = (pd_kv_store_result){t.tag, t.is_read, t.is_read ? finish_read(f, &t) : finish_write(f, &t)};
    return true;
}

pd_kv_store *fake_store_new(uint32_t n_pages, size_t page_bytes, uint64_t seed) {
    static const pd_kv_store_ops ops = {has, touch, start_read, start_write, poll_ended};
    fake_store *f = calloc(1, sizeof *f);
    PD_ASSERT(f);
    f->store = (pd_kv_store){&ops, {.enabled = true}};
    f->index = pd_kv_pool_new(n_pages);
    f->pages = calloc((size_t)n_pages + 1, page_bytes);
    f->page_bytes = page_bytes;
    f->rng.seed = seed;
    PD_ASSERT(f->index && f->pages);
    return &f->store;
}

void fake_store_free(pd_kv_store *store) {
    fake_store *f = (fake_store *)store;
    if (!f) return;
    pd_kv_pool_free(f->index);
    free(f->pages);
    free(f);
}
