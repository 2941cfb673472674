/* The CPU as a platform of the attention library. */
#ifndef PD_ATTENTION_CPU_PLATFORM_H
#define PD_ATTENTION_CPU_PLATFORM_H

#include "attention/cpu/multipliers.h"
#include "attention/sdpa/backend.h"

#include <pthread.h>

typedef struct {
    pd_sdpa_platform base;
    pd_device *device;
    const pd_flash_kernel *kernel;
    pd_cpu_multiplier multipliers[PD_CPU_N_MULTIPLIERS];
    pthread_mutex_t threads_lock; /* the device's threads serve one caller at a time */
} pd_cpu_platform;

/* `worker` is below n_workers, and no two tasks that run at once share it. */
typedef void pd_cpu_task_fn(const void *context, size_t task, uint32_t worker);

/* Runs the tasks from the last to the first, which under a causal mask starts with the longest, on at most n_workers
 * threads. `n_operations` is a rough count of their multiply-adds. */
void pd_cpu_share_out(pd_cpu_platform *platform, uint32_t n_workers, size_t n_tasks, double n_operations,
                      pd_cpu_task_fn *run, const void *context);

extern const pd_sdpa_backend_ops pd_cpu_sdpa_backend;

#endif
