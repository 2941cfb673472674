/* A parallel loop for short, frequent jobs. The caller works too, and never waits for a thread that holds no task, so
 * a pool on a crowded machine degrades to the caller's own speed. */
#ifndef PD_BASE_THREAD_POOL_H
#define PD_BASE_THREAD_POOL_H

#include "base/status.h"

#include <stdint.h>

enum { PD_MAX_THREADS = 1024 };

typedef struct pd_thread_pool pd_thread_pool;
/* `thread` is below the pool's size, and no two tasks that run at once share it. */
typedef void pd_task_fn(void *context, uint32_t task, uint32_t thread);

/* `n_threads` counts the caller; 0 means pd_usable_cores(). */
pd_status pd_thread_pool_new(uint32_t n_threads, pd_thread_pool **out, pd_error *err);
void pd_thread_pool_free(pd_thread_pool *pool);
uint32_t pd_thread_pool_size(const pd_thread_pool *pool);

/* Returns when every task has run. A thread mostly gets consecutive tasks, in rising order. One caller at a time. */
void pd_thread_pool_run(pd_thread_pool *pool, uint32_t n_tasks, pd_task_fn *run, void *context);

#endif
