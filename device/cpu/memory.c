#include "device/cpu/memory.h"

#include "base/math.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define ALIGNMENT ((size_t)256)
#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define DENSE_RUN_BYTES ((size_t)64 << 20)
#define MIN_MAPPED_BYTES ((size_t)256 << 10)

typedef struct pd_cpu_block {
    struct pd_cpu_block *next;
    void *data;
    size_t bytes;
} block;

static bool is_mapped(size_t bytes) { return bytes >= MIN_MAPPED_BYTES; }

static void *obtain(size_t bytes) {
    void *data;
    if (!is_mapped(bytes)) return posix_memalign(&data, ALIGNMENT, PD_MAX(bytes, 1)) ? NULL : memset(data, 0, bytes);
    data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return data == MAP_FAILED ? NULL : data;
}

pd_status pd_cpu_alloc_lazy(pd_cpu_memory *memory, size_t bytes, void **out, pd_error *err) {
    block *fresh = malloc(sizeof *fresh);
    void *data = fresh ? obtain(bytes) : NULL;
    if (!data) {
        free(fresh);
        return pd_fail(err, PD_NO_MEMORY, "cannot allocate %zu MiB of memory", (bytes >> 20) + 1);
    }
    *fresh = (block){memory->blocks, data, bytes};
    memory->blocks = fresh;
    *out = data;
    return PD_OK;
}

pd_status pd_cpu_alloc_dense(pd_cpu_memory *memory, size_t bytes, void **out, pd_error *err) {
    bytes = PD_ROUND_UP(bytes, ALIGNMENT);
    if (bytes > memory->dense_bytes) {
        size_t run_bytes = PD_ROUND_UP(PD_MAX(bytes, DENSE_RUN_BYTES), HUGE_PAGE_BYTES);
        void *run;
        PD_TRY(pd_cpu_alloc_lazy(memory, run_bytes + HUGE_PAGE_BYTES, &run, err));
        memory->dense_next = (char *)run + -(uintptr_t)run % HUGE_PAGE_BYTES;
        memory->dense_bytes = run_bytes;
        madvise(memory->dense_next, run_bytes, MADV_HUGEPAGE); /* small pages serve if this fails */
    }
    *out = memory->dense_next;
    memory->dense_next += bytes;
    memory->dense_bytes -= bytes;
    return PD_OK;
}

void pd_cpu_free_all(pd_cpu_memory *memory) {
    for (block *b = memory->blocks, *next; b; b = next) {
        next = b->next;
        if (is_mapped(b->bytes))
            munmap(b->data, b->bytes);
        else
            free(b->data);
        free(b);
    }
    *memory = (pd_cpu_memory){0};
}
