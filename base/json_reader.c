/* The parser never sees an allocation fail: the allocator jumps out of it, and frees what it had taken. */
#include "base/json_reader.h"

#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct {
    void **blocks; /* each time that one was allocated or freed, so a live one is there an odd number of times */
    size_t count, capacity;
    jmp_buf escape;
} journal;

static _Thread_local journal *open_journal;

static void make_room(journal *j) {
    if (j->count < j->capacity) return;
    size_t capacity = j->capacity ? 2 * j->capacity : 128;
    void **blocks = realloc(j->blocks, capacity * sizeof *blocks);
    if (!blocks) longjmp(j->escape, 1);
    j->blocks = blocks;
    j->capacity = capacity;
}

static void *allocate(size_t size) {
    journal *j = open_journal;
    if (!j) return malloc(size);
    make_room(j);
    void *block = malloc(size);
    if (!block) longjmp(j->escape, 1);
    return j->blocks[j->count++] = block;
}

static void release(void *block) {
    journal *j = open_journal;
    if (j) {
        make_room(j);
        j->blocks[j->count++] = block;
    }
    free(block);
}

/* Before any thread exists. */
__attribute__((constructor)) static void install_allocator(void) { json_set_alloc_funcs(allocate, release); }

static int compare_addresses(const void *left, const void *right) {
    uintptr_t a = (uintptr_t) * (void *const *)left, b = (uintptr_t) * (void *const *)right;
    return (a > b) - (a < b);
}

static void free_live_blocks(journal *j) {
    if (j->count) qsort(j->blocks, j->count, sizeof *j->blocks, compare_addresses);
    for (size_t i = 0; i < j->count; i++) {
        if (i + 1 < j->count && j->blocks[i] == j->blocks[i + 1])
            i++;
        else
            free(j->blocks[i]);
    }
}

static pd_status parse(journal *j, pd_str text, size_t flags, json_t **out, json_error_t *cause) {
    if (setjmp(j->escape)) return PD_NO_MEMORY;
    *out = json_loadb(text.data, text.size, flags, cause);
    return *out ? PD_OK : PD_INVALID;
}

pd_status pd_json_read(pd_str text, size_t flags, json_t **out, json_error_t *cause) {
    journal j = {0};
    *out = NULL;
    open_journal = &j;
    pd_status status = parse(&j, text.size ? text : pd_str_of(""), flags, out, cause);
    open_journal = NULL;
    if (status == PD_NO_MEMORY) {
        free_live_blocks(&j);
        if (cause) *cause = (json_error_t){.text = "out of memory"};
    }
    free(j.blocks);
    return status;
}
