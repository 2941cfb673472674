#include "kvcache/disk.h"

#include "base/list.h"
#include "base/log.h"
#include "base/math.h"
#include "base/thread.h"
#include "kvcache/disk_entry.h"
#include "kvcache/pool.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    N_THREADS = 6,
    MAX_WRITERS = 2, /* writes can block for long, and must leave threads for the reads that requests wait for */
    MAX_ENTRIES = 1 << 22,
    MAX_EVICTIONS_PER_WRITE = 8,
};

typedef struct {
    pd_link link;
    bool is_read;
    int32_t tag;
    pd_kv_key key;
    void *page;
    int32_t entry; /* what a write fills; 0 if its evictions did not yet make room, and it only removes them */
    pd_kv_key evicted[MAX_EVICTIONS_PER_WRITE];
    uint32_t n_evicted;
    int cause; /* 0 or an errno */
} task;

typedef struct {
    pd_kv_store store;
    int folder;
    size_t page_bytes;
    pd_kv_pool *index;
    uint64_t *entry_bytes;
    task tasks[2 * PD_KV_STORE_DEPTH];
    pd_list spare;

    pthread_t threads[N_THREADS];
    uint32_t n_threads;
    pthread_mutex_t mutex; /* guards what follows */
    pthread_cond_t has_work;
    pd_list reads, writes, ended;
    uint32_t n_writers;
    bool closing;
} disk;

/* ---------------------------------------------------------------- the threads */

static task *pop_task(pd_list *list) {
    pd_link *link = pd_list_pop(list);
    return link ? PD_OWNER(link, task, link) : NULL;
}

static void perform(const disk *d, task *t) {
    for (uint32_t i = 0; i < t->n_evicted; i++) pd_kv_entry_remove(d->folder, &t->evicted[i]);
    if (t->is_read) t->cause = pd_kv_entry_read(d->folder, &t->key, t->page, d->page_bytes);
    if (t->entry) t->cause = pd_kv_entry_write(d->folder, &t->key, t->page, d->page_bytes);
}

static void *work(void *context) {
    disk *d = context;
    pthread_mutex_lock(&d->mutex);
    for (;;) {
        task *t = pop_task(&d->reads);
        if (!t && d->n_writers < MAX_WRITERS) t = pop_task(&d->writes);
        if (!t && d->closing) break;
        if (!t) {
            pthread_cond_wait(&d->has_work, &d->mutex);
            continue;
        }
        d->n_writers += !t->is_read;
        pthread_mutex_unlock(&d->mutex);
        perform(d, t);
        pthread_mutex_lock(&d->mutex);
        d->n_writers -= !t->is_read;
        pd_list_append(&d->ended, &t->link);
    }
    pthread_mutex_unlock(&d->mutex);
    return NULL;
}

static task *new_task(disk *d, bool is_read, const pd_kv_key *key, void *page, int32_t tag) {
    task *t = pop_task(&d->spare);
    PD_ASSERT(t);
    *t = (task){.is_read = is_read, .tag = tag, .key = *key, .page = page};
    return t;
}

static void hand_over(disk *d, task *t) {
    pthread_mutex_lock(&d->mutex);
    pd_list_append(t->is_read ? &d->reads : &d->writes, &t->link);
    pthread_mutex_unlock(&d->mutex);
    pthread_cond_signal(&d->has_work);
}

/* ---------------------------------------------------------------- the index */

static bool has_room(const disk *d, uint64_t bytes) {
    const pd_tier_stats *stats = &d->store.stats;
    return bytes <= stats->capacity_bytes - stats->used_bytes && pd_kv_pool_usage(d->index).n_free > 0;
}

/* Held, and not yet published. */
static int32_t add_entry(disk *d, const pd_kv_key *key, uint64_t bytes) {
    int32_t entry = pd_kv_pool_take(d->index);
    pd_kv_pool_promise(d->index, entry, key);
    d->entry_bytes[entry] = bytes;
    d->store.stats.used_bytes += bytes;
    return entry;
}

static void drop_entry(disk *d, int32_t entry) {
    d->store.stats.used_bytes -= d->entry_bytes[entry];
    pd_kv_pool_forget(d->index, entry);
}

static bool disk_has(const pd_kv_store *store, const pd_kv_key *key) {
    return store->stats.enabled && pd_kv_pool_find_published(((const disk *)store)->index, key);
}

static bool disk_touch(pd_kv_store *store, const pd_kv_key *key) {
    disk *d = (disk *)store;
    int32_t entry = pd_kv_pool_find(d->index, key);
    if (entry) pd_kv_pool_touch(d->index, entry);
    return entry || !store->stats.enabled;
}

static void disk_read(pd_kv_store *store, const pd_kv_key *key, void *to, int32_t tag) {
    disk *d = (disk *)store;
    disk_touch(store, key);
    hand_over(d, new_task(d, true, key, to, tag));
}

static void disk_write(pd_kv_store *store, const pd_kv_key *key, const void *from, int32_t tag) {
    disk *d = (disk *)store;
    task *t = new_task(d, false, key, (void *)from, tag);
    uint64_t bytes = PD_KV_ENTRY_HEADER_BYTES + d->page_bytes;
    while (!has_room(d, bytes) && t->n_evicted < MAX_EVICTIONS_PER_WRITE) {
        int32_t oldest = pd_kv_pool_oldest(d->index);
        if (!oldest) break;
        t->evicted[t->n_evicted++] = *pd_kv_pool_key(d->index, oldest);
        drop_entry(d, oldest);
    }
    if (has_room(d, bytes)) t->entry = add_entry(d, key, bytes);
    hand_over(d, t);
}

static void finish_read(disk *d, const task *t) {
    if (!t->cause) {
        d->store.stats.restored_pages++;
        return;
    }
    if (d->store.stats.failed_pages++ == 0)
        pd_log_warning("an entry of the disk tier is unusable (%s); such pages are computed again",
                       t->cause == EBADMSG ? "damaged or foreign" : strerror(t->cause));
    int32_t entry = pd_kv_pool_find_published(d->index, &t->key);
    if (entry) drop_entry(d, entry);
}

/* ENOENT: a daemon that was starting took our unfinished file for a leftover. */
static bool is_passing(int cause) { return cause == ENOENT || cause == EEXIST || cause == EMFILE || cause == ENFILE; }

static void finish_write(disk *d, const task *t) {
    d->store.stats.skipped_pages += !t->entry;
    if (!t->entry) return;
    if (t->cause) {
        drop_entry(d, t->entry);
    } else {
        pd_kv_pool_publish(d->index, t->entry, &t->key);
        d->store.stats.saved_pages++;
    }
    pd_kv_pool_release(d->index, t->entry);
    if (!t->cause || is_passing(t->cause) || !d->store.stats.enabled) return;
    pd_log_warning("the disk tier is now off, because a write failed: %s", strerror(t->cause));
    d->store.stats.enabled = false;
}

static bool disk_poll(pd_kv_store *store, pd_kv_store_result *result) {
    disk *d = (disk *)store;
    pthread_mutex_lock(&d->mutex);
    task *t = pop_task(&d->ended);
    pthread_mutex_unlock(&d->mutex);
    if (!t) return false;
    (t->is_read ? finish_read : finish_write)(d, t);
    *result = (pd_kv_store_result){t->tag, t->is_read, !t->cause && (t->is_read || t->entry)};
    pd_list_append(&d->spare, &t->link);
    return true;
}

static const pd_kv_store_ops disk_ops = {disk_has, disk_touch, disk_read, disk_write, disk_poll};

/* ---------------------------------------------------------------- opening and closing */

static pd_status index_entries(disk *d, const pd_kv_entry_info *found, size_t n_found, pd_error *err) {
    uint64_t capacity_bytes = d->store.stats.capacity_bytes;
    uint32_t n_entries = (uint32_t)PD_MIN(capacity_bytes / d->page_bytes + n_found, MAX_ENTRIES);
    d->index = pd_kv_pool_new(n_entries);
    d->entry_bytes = calloc((size_t)n_entries + 1, sizeof *d->entry_bytes);
    if (!d->index || !d->entry_bytes) return pd_fail_no_memory(err);

    size_t first_kept = n_found;
    for (uint64_t left = capacity_bytes; first_kept && n_found - first_kept < n_entries; first_kept--) {
        if (found[first_kept - 1].bytes > left) break;
        left -= found[first_kept - 1].bytes;
    }
    for (size_t i = 0; i < n_found; i++) {
        if (i < first_kept) {
            pd_kv_entry_remove(d->folder, &found[i].key);
        } else if (!pd_kv_pool_find(d->index, &found[i].key)) { /* a listing can repeat a file that is being replaced */
            int32_t entry = add_entry(d, &found[i].key, found[i].bytes);
            pd_kv_pool_publish(d->index, entry, &found[i].key);
            pd_kv_pool_release(d->index, entry);
        }
    }
    return PD_OK;
}

static pd_status start(disk *d, const char *path, pd_error *err) {
    PD_TRY(pd_kv_keys_init(err));
    PD_TRY(pd_kv_entries_open(path, &d->folder, err));
    pd_buf found = {0};
    pd_status status = pd_kv_entries_list(d->folder, &found, err);
    if (status == PD_OK)
        status = index_entries(d, (const pd_kv_entry_info *)found.data, found.size / sizeof(pd_kv_entry_info), err);
    pd_buf_free(&found);
    PD_TRY(status);
    for (; d->n_threads < N_THREADS; d->n_threads++)
        PD_TRY(pd_thread_start(&d->threads[d->n_threads], "paged-disk", work, d, err));
    return PD_OK;
}

pd_status pd_kv_disk_open(const char *path, uint64_t capacity_bytes, size_t page_bytes, pd_kv_store **out,
                          pd_error *err) {
    if (capacity_bytes < PD_KV_ENTRY_HEADER_BYTES + page_bytes)
        return pd_fail(err, PD_INVALID, "the disk tier is smaller than one page of %zu bytes", page_bytes);
    disk *d = calloc(1, sizeof *d);
    if (!d) return pd_fail_no_memory(err);
    d->store = (pd_kv_store){&disk_ops, {.enabled = true, .capacity_bytes = capacity_bytes}};
    d->folder = -1;
    d->page_bytes = page_bytes;
    pthread_mutex_init(&d->mutex, NULL);
    pthread_cond_init(&d->has_work, NULL);
    for (size_t i = 0; i < PD_COUNT(d->tasks); i++) pd_list_append(&d->spare, &d->tasks[i].link);
    pd_status status = start(d, path, err);
    if (status != PD_OK) {
        pd_error_prefix(err, "the disk tier");
        pd_kv_disk_close(&d->store);
        return status;
    }
    *out = &d->store;
    return PD_OK;
}

void pd_kv_disk_close(pd_kv_store *store) {
    disk *d = (disk *)store;
    if (!d) return;
    pthread_mutex_lock(&d->mutex);
    d->closing = true;
    pthread_mutex_unlock(&d->mutex);
    pthread_cond_broadcast(&d->has_work);
    for (uint32_t i = 0; i < d->n_threads; i++) pthread_join(d->threads[i], NULL);
    pthread_cond_destroy(&d->has_work);
    pthread_mutex_destroy(&d->mutex);
    if (d->folder >= 0) close(d->folder);
    pd_kv_pool_free(d->index);
    free(d->entry_bytes);
    free(d);
}
