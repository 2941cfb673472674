/* Each thread starts on its own share of a job's tasks and then takes what is left of the others'. A job cannot end
 * while a task of it is claimed, so whoever claims one may read the job without a lock, however late it woke. */
#include "base/thread_pool.h"

#include "base/clock.h"
#include "base/machine.h"
#include "base/math.h"
#include "base/thread.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Waking a sleeper costs more than most gaps between two jobs. A waiter spins through the short gaps, offers its core
 * to others through the longer ones, and then sleeps. */
enum { SPIN_NS = 30000, YIELD_NS = 300000, CACHE_LINE = 64 };

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint32_t value;
    _Atomic uint32_t n_sleepers;
} counter;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t share; /* its end in the high half, the next task in the low */
    pd_thread_pool *pool;
    pthread_t thread;
} worker;

struct pd_thread_pool {
    counter started, finished; /* jobs */
    _Atomic uint32_t n_unfinished_tasks;
    _Alignas(CACHE_LINE) pd_task_fn *run;
    void *context;
    uint32_t n_threads, n_running;
    atomic_bool stopping;
    worker workers[]; /* the first is the caller */
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void advance(counter *c) {
    atomic_fetch_add(&c->value, 1);
    if (atomic_load(&c->n_sleepers)) syscall(SYS_futex, &c->value, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void await_change(counter *c, uint32_t seen) {
    uint64_t start_ns = pd_now_ns();
    while (atomic_load(&c->value) == seen) {
        uint64_t waited_ns = pd_now_ns() - start_ns;
        if (waited_ns < SPIN_NS) {
            relax();
        } else if (waited_ns < YIELD_NS) {
            sched_yield();
        } else {
            atomic_fetch_add(&c->n_sleepers, 1);
            syscall(SYS_futex, &c->value, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
            atomic_fetch_sub(&c->n_sleepers, 1);
        }
    }
}

static bool has_task(uint64_t share) { return (uint32_t)share < share >> 32; }

static bool claim(worker *owner, uint32_t *task) {
    if (!has_task(atomic_load_explicit(&owner->share, memory_order_relaxed))) return false;
    uint64_t share = atomic_fetch_add(&owner->share, 1);
    *task = (uint32_t)share;
    return has_task(share);
}

static void work(pd_thread_pool *pool, uint32_t thread) {
    uint32_t n_done = 0, task;
    for (uint32_t i = 0; i < pool->n_threads; i++)
        for (worker *owner = &pool->workers[(thread + i) % pool->n_threads]; claim(owner, &task); n_done++)
            pool->run(pool->context, task, thread);
    if (n_done && atomic_fetch_sub(&pool->n_unfinished_tasks, n_done) == n_done) advance(&pool->finished);
}

static void *worker_main(void *argument) {
    worker *self = argument;
    pd_thread_pool *pool = self->pool;
    for (;;) {
        uint32_t seen = atomic_load(&pool->started.value);
        if (atomic_load(&pool->stopping)) return NULL;
        work(pool, (uint32_t)(self - pool->workers));
        await_change(&pool->started, seen);
    }
}

pd_status pd_thread_pool_new(uint32_t n_threads, pd_thread_pool **out, pd_error *err) {
    if (n_threads > PD_MAX_THREADS)
        return pd_fail(err, PD_INVALID, "%u threads are more than the limit of %d", n_threads, PD_MAX_THREADS);
    if (!n_threads) n_threads = pd_usable_cores();
    n_threads = PD_MIN(n_threads, (uint32_t)PD_MAX_THREADS);
    size_t bytes = sizeof(pd_thread_pool) + n_threads * sizeof(worker);
    pd_thread_pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return pd_fail_no_memory(err);
    memset(pool, 0, bytes);
    pool->n_threads = n_threads;
    for (pool->n_running = 1; pool->n_running < n_threads; pool->n_running++) {
        worker *next = &pool->workers[pool->n_running];
        next->pool = pool;
        pd_status status = pd_thread_start(&next->thread, "paged-compute", worker_main, next, err);
        if (status != PD_OK) {
            pd_thread_pool_free(pool);
            return status;
        }
    }
    *out = pool;
    return PD_OK;
}

void pd_thread_pool_free(pd_thread_pool *pool) {
    if (!pool) return;
    atomic_store(&pool->stopping, true);
    advance(&pool->started);
    for (uint32_t i = 1; i < pool->n_running; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}

uint32_t pd_thread_pool_size(const pd_thread_pool *pool) { return pool->n_threads; }

void pd_thread_pool_run(pd_thread_pool *pool, uint32_t n_tasks, pd_task_fn *run, void *context) {
    if (n_tasks <= 1 || pool->n_threads == 1) {
        for (uint32_t task = 0; task < n_tasks; task++) run(context, task, 0);
        return;
    }
    uint32_t finished = atomic_load(&pool->finished.value);
    pool->run = run;
    pool->context = context;
    atomic_store_explicit(&pool->n_unfinished_tasks, n_tasks, memory_order_relaxed);
    for (uint64_t i = 0, first = 0; i < pool->n_threads; i++) {
        uint64_t end = PD_DIV_UP((i + 1) * n_tasks, pool->n_threads);
        atomic_store_explicit(&pool->workers[i].share, end << 32 | first, memory_order_release);
        first = end;
    }
    advance(&pool->started);
    work(pool, 0);
    await_change(&pool->finished, finished);
}
