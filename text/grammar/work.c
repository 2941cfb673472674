#include "text/grammar/work.h"

#include "base/checksum.h"
#include "base/math.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    BASE_STEPS = 100 << 20,
    STEPS_PER_INPUT_BYTE = 200,
    MAX_STEPS = 400 << 20,
    MAX_BYTES = 192 << 20,
    SMALL_BLOCK_BYTES = 32 << 10,
};

typedef struct {
    pd_link link;
    size_t size;
    _Alignas(max_align_t) char data[];
} block;

static void attempt(pd_work *work, void (*task)(pd_work *, void *), void *context) {
    if (setjmp(work->escape) == 0) task(work, context);
}

pd_status pd_work_run(void (*task)(pd_work *work, void *context), void *context, size_t input_bytes, pd_error *err) {
    pd_work work = {.steps_left = (int64_t)PD_MIN(BASE_STEPS + input_bytes * STEPS_PER_INPUT_BYTE, MAX_STEPS)};
    attempt(&work, task, context);
    for (pd_link *link; (link = pd_list_pop(&work.blocks));) free(link);
    json_decref(work.kept);
    if (work.error.status != PD_OK && err) *err = work.error;
    return work.error.status;
}

/* Appends the way from `from` to `place`, or nothing if there is none. */
static bool find_path(const json_t *from, const json_t *place, pd_buf *path) {
    size_t start = path->size;
    if (from == place) return true;
    for (size_t i = 0; i < json_array_size(from); i++) {
        if (!json_is_object(json_array_get(from, i))) continue;
        pd_buf_printf(path, "/%zu", i);
        if (find_path(json_array_get(from, i), place, path)) return true;
        pd_buf_truncate(path, start);
    }
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)from, key, value) {
        pd_buf_putc(path, '/');
        pd_buf_puts(path, key);
        if (find_path(value, place, path)) return true;
        pd_buf_truncate(path, start);
    }
    return false;
}

void pd_work_fail(pd_work *work, pd_status status, const char *format, ...) {
    char cause[sizeof work->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    pd_buf path = {0};
    if (json_is_object(work->place)) find_path(work->root, work->place, &path);
    pd_error_set(&work->error, status, "%s: %s%s%.*s", work->field, cause, path.size ? ", at #" : "",
                 PD_QUOTED(pd_buf_str(&path)));
    pd_buf_free(&path);
    longjmp(work->escape, 1);
}

void pd_work_fail_too_complex(pd_work *work, const char *what) {
    work->place = NULL;
    pd_work_fail(work, PD_UNSUPPORTED,
                 "too complex: compiling it takes too much %s; simplify patterns and unions, or lower the counts",
                 what);
}

void pd_work_fail_no_memory(pd_work *work) {
    (void)pd_fail_no_memory(&work->error);
    longjmp(work->escape, 1);
}

static void *resize(pd_work *work, void *memory, size_t size) {
    block *old = memory ? PD_OWNER(memory, block, data) : NULL;
    size_t old_size = old ? old->size : 0;
    if (size > MAX_BYTES || work->size_bytes - old_size + size > MAX_BYTES) pd_work_fail_too_complex(work, "memory");
    pd_work_spend(work, 16 + size / 32);
    if (old) pd_list_remove(&work->blocks, &old->link);
    block *new = realloc(old, sizeof *new + size);
    if (!new) {
        free(old);
        pd_work_fail_no_memory(work);
    }
    pd_list_append(&work->blocks, &new->link);
    work->size_bytes += size - old_size;
    new->size = size;
    return new->data;
}

void *pd_work_alloc(pd_work *work, size_t count, size_t size) {
    return memset(resize(work, NULL, count * size), 0, count * size);
}

void pd_work_free(pd_work *work, void *memory) {
    if (!memory) return;
    block *old = PD_OWNER(memory, block, data);
    work->size_bytes -= old->size;
    pd_list_remove(&work->blocks, &old->link);
    free(old);
}

void *pd_work_grow(pd_work *work, void *items, uint32_t *capacity, size_t item_size) {
    *capacity += PD_MAX(*capacity / 2, 16);
    return resize(work, items, *capacity * item_size);
}

void *pd_work_copy(pd_work *work, const void *data, size_t size) {
    size_t padded = PD_ROUND_UP(size + 1, sizeof(uint64_t));
    if (padded > work->spare_bytes) {
        work->spare_bytes = PD_MAX(padded, SMALL_BLOCK_BYTES);
        work->spare = resize(work, NULL, work->spare_bytes);
    }
    char *copy = work->spare;
    work->spare += padded;
    work->spare_bytes -= padded;
    copy[size] = 0;
    return size ? memcpy(copy, data, size) : copy;
}

void *pd_work_export(pd_work *work, const void *data, size_t size) {
    void *copy = malloc(size + 1);
    if (!copy) pd_work_fail_no_memory(work);
    work->exported_bytes += size;
    return size ? memcpy(copy, data, size) : copy;
}

json_t *pd_work_keep(pd_work *work, json_t *value) {
    if (!work->kept) work->kept = json_array();
    if (json_array_append_new(work->kept, value) != 0) pd_work_fail_no_memory(work);
    pd_work_spend(work, 1000); /* the steps bound this memory too */
    return value;
}

static int compare_ids(const void *left, const void *right) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

void pd_ids_sort(pd_work *work, pd_ids *ids) {
    if (ids->n < 2) return;
    pd_work_spend(work, (size_t)ids->n * 2 * (size_t)(32 - __builtin_clz(ids->n)));
    qsort(ids->at, ids->n, sizeof *ids->at, compare_ids);
    uint32_t n_kept = 1;
    for (uint32_t i = 1; i < ids->n; i++)
        if (ids->at[i] != ids->at[n_kept - 1]) ids->at[n_kept++] = ids->at[i];
    ids->n = n_kept;
}

/* The key's slot, or the empty one for it. Probes are paid for, so chosen collisions gain nothing. */
static uint32_t *find_slot(pd_work *work, const pd_interner *interner, pd_interned wanted) {
    for (uint32_t at = wanted.hash;; at++) {
        pd_work_spend(work, 8);
        uint32_t *slot = &interner->slots[at & (interner->n_slots - 1)];
        if (!*slot) return slot;
        const pd_interned *entry = &interner->entries.at[*slot - 1];
        if (entry->hash == wanted.hash && entry->size == wanted.size &&
            (!wanted.size || memcmp(entry->key, wanted.key, wanted.size) == 0))
            return slot;
    }
}

static void add_slots(pd_work *work, pd_interner *interner) {
    pd_work_free(work, interner->slots);
    interner->n_slots = PD_MAX(interner->n_slots * 4, 64);
    interner->slots = pd_work_alloc(work, interner->n_slots, sizeof *interner->slots);
    for (uint32_t i = 0; i < interner->entries.n; i++) *find_slot(work, interner, interner->entries.at[i]) = i + 1;
}

uint32_t pd_intern(pd_work *work, pd_interner *interner, const void *key, size_t size) {
    pd_work_spend(work, 8 + size / 16);
    if (interner->entries.n * 2 >= interner->n_slots) add_slots(work, interner);
    pd_interned entry = {key, (uint32_t)size, size ? (uint32_t)pd_checksum(key, size) : 0, 0};
    uint32_t *slot = find_slot(work, interner, entry);
    if (!*slot) {
        entry.key = pd_work_copy(work, key, size);
        PD_PUSH(work, interner->entries, entry);
        *slot = interner->entries.n;
    }
    return *slot - 1;
}

void pd_interner_free(pd_work *work, pd_interner *interner) {
    pd_work_free(work, interner->entries.at);
    pd_work_free(work, interner->slots);
    *interner = (pd_interner){0};
}
