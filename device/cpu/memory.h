/* Zeroed memory, aligned to 256 bytes, that is freed all at once. A zeroed pd_cpu_memory holds nothing. */
#ifndef PD_DEVICE_CPU_MEMORY_H
#define PD_DEVICE_CPU_MEMORY_H

#include "base/status.h"

#include <stddef.h>

typedef struct {
    struct pd_cpu_block *blocks;
    char *dense_next; /* what is left of the newest run of huge pages */
    size_t dense_bytes;
} pd_cpu_memory;

/* A large block takes up memory only where it is written. */
pd_status pd_cpu_alloc_lazy(pd_cpu_memory *memory, size_t bytes, void **out, pd_error *err);
/* For what is written whole and streamed often. Blocks share huge pages, which spare page faults and TLB misses. */
pd_status pd_cpu_alloc_dense(pd_cpu_memory *memory, size_t bytes, void **out, pd_error *err);
void pd_cpu_free_all(pd_cpu_memory *memory);

#endif
