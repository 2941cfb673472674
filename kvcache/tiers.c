#include "kvcache/tiers.h"

#include "base/math.h"

#include <stdlib.h>

/* Room for the saves of a few steps of long prompts. */
enum { MAX_SAVES = 1024 };
/* A GPU's driver makes the caller wait once a stream's queue is full, and with the caller every step. */
enum { MAX_RESTORES = 256 };

typedef struct {
    int32_t page, slot; /* on the device, and in host memory */
} move;

typedef struct {
    move *moves;
    uint32_t capacity;
    uint64_t head, tail; /* count from start-up, as the bus does */
} fifo;

/* Pages to look at when there is room, each at most once, whatever they hold by then. */
typedef struct {
    fifo order;
    uint32_t *marks; /* by page: of the key that it was listed for, or 0 */
    uint64_t n_lost; /* pages that lost that key while they waited */
} backlog;

struct pd_kv_tiers {
    pd_kv_pool *device, *host;
    pd_kv_store *store;
    pd_kv_bus bus;
    char *host_memory;
    size_t page_bytes;
    bool keeps_host_copies; /* false if the slots are only staging */
    /* How many writes, reads and saves may be under way: at most half the slots, so that none starves the others. */
    uint32_t depth, save_depth;

    backlog unsaved; /* device pages */
    fifo saves;
    backlog unwritten; /* host slots */
    uint32_t n_writes;

    fifo unread;
    int32_t *reading_for; /* by slot: the device page */
    uint32_t n_reads;
    fifo restores;
    uint64_t n_restores_started;

    pd_tier_stats host_stats;
};

static bool fifo_init(fifo *queue, uint32_t capacity) {
    *queue = (fifo){.moves = calloc(capacity, sizeof(move)), .capacity = capacity};
    return queue->moves;
}

static uint32_t fifo_size(const fifo *queue) { return (uint32_t)(queue->tail - queue->head); }

static void fifo_push(fifo *queue, move item) {
    PD_ASSERT(fifo_size(queue) < queue->capacity);
    queue->moves[queue->tail++ % queue->capacity] = item;
}

static move fifo_pop(fifo *queue) {
    PD_ASSERT(fifo_size(queue) > 0);
    return queue->moves[queue->head++ % queue->capacity];
}

static bool backlog_init(backlog *list, uint32_t n_pages) {
    list->marks = calloc((size_t)n_pages + 1, sizeof *list->marks);
    return list->marks && fifo_init(&list->order, n_pages);
}

static uint32_t mark_of(const pd_kv_pool *pool, int32_t page) {
    uint32_t bits;
    memcpy(&bits, pd_kv_pool_key(pool, page)->bytes, sizeof bits);
    return pd_kv_pool_state(pool, page) == PD_PAGE_ANONYMOUS ? 0 : PD_MAX(bits, 1);
}

static void backlog_add(backlog *list, const pd_kv_pool *pool, int32_t page) {
    if (list->marks[page])
        list->n_lost += list->marks[page] != mark_of(pool, page);
    else
        fifo_push(&list->order, (move){.page = page});
    list->marks[page] = mark_of(pool, page);
}

/* The next page that is still published, or 0. */
static int32_t backlog_next(backlog *list, const pd_kv_pool *pool) {
    while (fifo_size(&list->order)) {
        int32_t page = fifo_pop(&list->order).page;
        list->n_lost += list->marks[page] != mark_of(pool, page);
        list->marks[page] = 0;
        if (pd_kv_pool_state(pool, page) == PD_PAGE_PUBLISHED) return page;
    }
    return 0;
}

static bool allocate_lists(pd_kv_tiers *tiers, uint32_t n_slots) {
    pd_kv_usage usage = pd_kv_pool_usage(tiers->device);
    uint32_t n_pages = usage.n_free + usage.n_held + usage.n_cached;
    tiers->host = pd_kv_pool_new(n_slots);
    tiers->reading_for = calloc((size_t)n_slots + 1, sizeof(int32_t));
    return tiers->host && tiers->reading_for && backlog_init(&tiers->unsaved, n_pages) &&
           backlog_init(&tiers->unwritten, n_slots) && fifo_init(&tiers->saves, tiers->save_depth) &&
           fifo_init(&tiers->unread, n_pages) && fifo_init(&tiers->restores, n_pages);
}

pd_status pd_kv_tiers_new(const pd_kv_tiers_config *config, pd_kv_tiers **out, pd_error *err) {
    uint64_t n_slots = config->host_bytes / config->page_bytes;
    if (config->host_bytes && !n_slots)
        return pd_fail(err, PD_INVALID, "the host tier is smaller than one page of %zu bytes", config->page_bytes);
    if (n_slots >= INT32_MAX) return pd_fail(err, PD_INVALID, "the host tier has too many pages");
    if (config->store) n_slots = PD_MAX(n_slots, config->staging_pages);
    PD_ASSERT(n_slots > 0);

    void *memory;
    PD_TRY(config->bus.alloc_host(config->bus.context, n_slots * config->page_bytes, &memory, err));
    pd_kv_tiers *tiers = malloc(sizeof *tiers);
    if (!tiers) return pd_fail_no_memory(err);
    *tiers = (pd_kv_tiers){
        .device = config->pool,
        .store = config->store,
        .bus = config->bus,
        .host_memory = memory,
        .page_bytes = config->page_bytes,
        .keeps_host_copies = config->host_bytes > 0,
        .depth = (uint32_t)PD_MAX(1, PD_MIN(n_slots / 2, PD_KV_STORE_DEPTH)),
        .save_depth = (uint32_t)PD_MAX(1, PD_MIN(n_slots / 2, MAX_SAVES)),
        .host_stats = {.enabled = config->host_bytes > 0, .capacity_bytes = n_slots * config->page_bytes},
    };
    if (!allocate_lists(tiers, (uint32_t)n_slots)) {
        pd_kv_tiers_free(tiers);
        return pd_fail_no_memory(err);
    }
    *out = tiers;
    return PD_OK;
}

void pd_kv_tiers_free(pd_kv_tiers *tiers) {
    if (!tiers) return;
    pd_kv_pool_free(tiers->host);
    free(tiers->unsaved.order.moves);
    free(tiers->unsaved.marks);
    free(tiers->saves.moves);
    free(tiers->unwritten.order.moves);
    free(tiers->unwritten.marks);
    free(tiers->unread.moves);
    free(tiers->reading_for);
    free(tiers->restores.moves);
    free(tiers);
}

static void *slot_memory(const pd_kv_tiers *tiers, int32_t slot) {
    return tiers->host_memory + (size_t)(slot - 1) * tiers->page_bytes;
}

/* ---------------------------------------------------------------- down */

static bool store_wants(pd_kv_tiers *tiers, const pd_kv_key *key) {
    return tiers->store && !tiers->store->ops->touch(tiers->store, key);
}

/* Refreshes the copies that exist, and returns whether the page has to cross the bus. */
static bool needs_saving(pd_kv_tiers *tiers, int32_t page) {
    const pd_kv_key *key = pd_kv_pool_key(tiers->device, page);
    bool for_store = store_wants(tiers, key);
    int32_t slot = pd_kv_pool_find(tiers->host, key);
    if (!slot) return for_store || tiers->keeps_host_copies;
    pd_kv_pool_touch(tiers->host, slot);
    if (for_store) backlog_add(&tiers->unwritten, tiers->host, slot);
    return false;
}

void pd_kv_tiers_offer(pd_kv_tiers *tiers, int32_t page) {
    if (needs_saving(tiers, page)) backlog_add(&tiers->unsaved, tiers->device, page);
}

static void start_writes(pd_kv_tiers *tiers) {
    for (int32_t slot; tiers->n_writes < tiers->depth && (slot = backlog_next(&tiers->unwritten, tiers->host));) {
        const pd_kv_key *key = pd_kv_pool_key(tiers->host, slot);
        if (!store_wants(tiers, key)) continue;
        pd_kv_pool_pin(tiers->host, slot);
        tiers->store->ops->write(tiers->store, key, slot_memory(tiers, slot), slot);
        tiers->n_writes++;
    }
}

/* A host tier fills at the bus's speed, however slow the store is. Staging has to keep to the store's pace. */
static bool has_room_to_save(const pd_kv_tiers *tiers) {
    uint32_t n_under_way = fifo_size(&tiers->saves);
    if (!pd_kv_pool_available(tiers->host)) return false;
    if (tiers->keeps_host_copies) return n_under_way < tiers->save_depth;
    return n_under_way + tiers->n_writes + fifo_size(&tiers->unwritten.order) < tiers->depth;
}

static pd_status start_saves(pd_kv_tiers *tiers, pd_error *err) {
    for (int32_t page; has_room_to_save(tiers) && (page = backlog_next(&tiers->unsaved, tiers->device));) {
        if (!needs_saving(tiers, page)) continue;
        int32_t slot = pd_kv_pool_take(tiers->host);
        pd_kv_pool_promise(tiers->host, slot, pd_kv_pool_key(tiers->device, page));
        pd_kv_pool_pin(tiers->device, page);
        fifo_push(&tiers->saves, (move){page, slot});
        PD_TRY(tiers->bus.start(tiers->bus.context, true, page, slot_memory(tiers, slot), err));
    }
    return PD_OK;
}

static void finish_save(pd_kv_tiers *tiers, move save) {
    pd_kv_pool_publish(tiers->host, save.slot, pd_kv_pool_key(tiers->device, save.page));
    pd_kv_pool_unpin(tiers->device, save.page);
    pd_kv_pool_release(tiers->host, save.slot);
    if (tiers->store) backlog_add(&tiers->unwritten, tiers->host, save.slot);
    tiers->host_stats.saved_pages++;
}

void pd_kv_tiers_begin_flush(pd_kv_tiers *tiers) { tiers->keeps_host_copies = false; }

/* ---------------------------------------------------------------- up */

bool pd_kv_tiers_have(const pd_kv_tiers *tiers, const pd_kv_key *key) {
    return pd_kv_pool_find_published(tiers->host, key) || (tiers->store && tiers->store->ops->has(tiers->store, key));
}

int32_t pd_kv_tiers_restore(pd_kv_tiers *tiers, const pd_kv_key *key) {
    int32_t page = pd_kv_pool_take(tiers->device), slot = pd_kv_pool_find_published(tiers->host, key);
    bool promised = pd_kv_pool_promise(tiers->device, page, key);
    PD_ASSERT(promised);
    pd_kv_pool_pin(tiers->device, page); /* the caller may be gone before the page arrives */
    if (slot) {
        pd_kv_pool_hold(tiers->host, slot);
        tiers->host_stats.restored_pages++;
    }
    if (tiers->store) tiers->store->ops->touch(tiers->store, key); /* or a write could evict it before it is read */
    fifo_push(slot ? &tiers->restores : &tiers->unread, (move){page, slot});
    return page;
}

static void give_up_restore(pd_kv_tiers *tiers, int32_t page) {
    pd_kv_pool_forget(tiers->device, page);
    pd_kv_pool_unpin(tiers->device, page);
}

static void start_reads(pd_kv_tiers *tiers) {
    while (fifo_size(&tiers->unread) && tiers->n_reads < tiers->depth && pd_kv_pool_available(tiers->host)) {
        int32_t page = fifo_pop(&tiers->unread).page, slot = pd_kv_pool_take(tiers->host);
        tiers->reading_for[slot] = page;
        tiers->store->ops->read(tiers->store, pd_kv_pool_key(tiers->device, page), slot_memory(tiers, slot), slot);
        tiers->n_reads++;
    }
}

static void finish_read(pd_kv_tiers *tiers, int32_t slot, bool succeeded) {
    int32_t page = tiers->reading_for[slot];
    tiers->n_reads--;
    if (succeeded) {
        pd_kv_pool_publish(tiers->host, slot, pd_kv_pool_key(tiers->device, page));
        fifo_push(&tiers->restores, (move){page, slot});
    } else {
        pd_kv_pool_release(tiers->host, slot);
        give_up_restore(tiers, page);
    }
}

static pd_status start_restores(pd_kv_tiers *tiers, pd_error *err) {
    while (tiers->n_restores_started < PD_MIN(tiers->restores.tail, tiers->restores.head + MAX_RESTORES)) {
        move restore = tiers->restores.moves[tiers->n_restores_started++ % tiers->restores.capacity];
        PD_TRY(tiers->bus.start(tiers->bus.context, false, restore.page, slot_memory(tiers, restore.slot), err));
    }
    return PD_OK;
}

static void finish_restore(pd_kv_tiers *tiers, move restore) {
    pd_kv_pool_publish(tiers->device, restore.page, pd_kv_pool_key(tiers->device, restore.page));
    pd_kv_pool_unpin(tiers->device, restore.page);
    pd_kv_pool_release(tiers->host, restore.slot);
}

/* ---------------------------------------------------------------- both ways */

static pd_status finish_transfers(pd_kv_tiers *tiers, bool to_host, uint32_t *n_ended, pd_error *err) {
    fifo *queue = to_host ? &tiers->saves : &tiers->restores;
    if (!fifo_size(queue)) return PD_OK;
    uint64_t count;
    PD_TRY(tiers->bus.count_ended(tiers->bus.context, to_host, &count, err));
    for (; queue->head < count; ++*n_ended) (to_host ? finish_save : finish_restore)(tiers, fifo_pop(queue));
    return PD_OK;
}

pd_status pd_kv_tiers_finish(pd_kv_tiers *tiers, uint32_t *n_ended, pd_error *err) {
    *n_ended = 0;
    pd_kv_store_result result;
    for (; tiers->n_reads + tiers->n_writes && tiers->store->ops->poll(tiers->store, &result); ++*n_ended) {
        if (result.is_read) {
            finish_read(tiers, result.tag, result.succeeded);
        } else {
            pd_kv_pool_unpin(tiers->host, result.tag);
            tiers->n_writes--;
        }
    }
    PD_TRY(finish_transfers(tiers, false, n_ended, err));
    return finish_transfers(tiers, true, n_ended, err);
}

/* Writes pin their slots before anything is evicted. Then come reads, for which requests wait, and last saves. */
pd_status pd_kv_tiers_start(pd_kv_tiers *tiers, pd_error *err) {
    PD_TRY(start_restores(tiers, err));
    start_writes(tiers);
    start_reads(tiers);
    return start_saves(tiers, err);
}

bool pd_kv_tiers_busy(const pd_kv_tiers *tiers) {
    return fifo_size(&tiers->unsaved.order) || fifo_size(&tiers->saves) || fifo_size(&tiers->unwritten.order) ||
           tiers->n_writes || fifo_size(&tiers->unread) || tiers->n_reads || fifo_size(&tiers->restores);
}

void pd_kv_tiers_get_stats(const pd_kv_tiers *tiers, pd_tier_stats *host, pd_tier_stats *store) {
    *host = *store = (pd_tier_stats){0};
    if (tiers->store) {
        *store = tiers->store->stats;
        store->skipped_pages += tiers->unsaved.n_lost + tiers->unwritten.n_lost;
    }
    if (tiers->host_stats.enabled) {
        *host = tiers->host_stats;
        host->used_bytes = host->capacity_bytes - pd_kv_pool_usage(tiers->host).n_free * tiers->page_bytes;
        host->skipped_pages = tiers->unsaved.n_lost;
    } else {
        store->restored_pages += tiers->host_stats.restored_pages;
    }
}
