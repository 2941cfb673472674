#include "base/clock.h"
#include "base/machine.h"
#include "base/random.h"
#include "base/thread_pool.h"
#include "tests/support/check.h"

#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

enum { MAX_TASKS = 100, MAX_THREADS = 7 };

typedef struct {
    uint32_t runs[MAX_TASKS]; /* not atomic, so that ThreadSanitizer checks the hand-overs */
    atomic_uint busy[MAX_THREADS], n_clashes;
} tally;

static void count_task(void *context, uint32_t task, uint32_t thread) {
    tally *t = context;
    if (atomic_exchange(&t->busy[thread], 1)) t->n_clashes++;
    t->runs[task]++;
    if (task % 37 == 36) sched_yield();
    atomic_store(&t->busy[thread], 0);
}

TEST(every_task_runs_once_whether_workers_spin_or_sleep) {
    pd_rng rng = {1, 0};
    for (uint32_t n_threads = 1; n_threads <= MAX_THREADS; n_threads += 2) {
        pd_thread_pool *pool;
        CHECK_OK(pd_thread_pool_new(n_threads, &pool, &check_error));
        CHECK_EQ(pd_thread_pool_size(pool), n_threads);
        for (int job = 0; job < 200; job++) {
            tally t = {0};
            uint32_t n_tasks = pd_rng_below(&rng, job % 4 ? 9 : MAX_TASKS);
            check_context("%u threads, job %d", n_threads, job);
            pd_thread_pool_run(pool, n_tasks, count_task, &t);
            for (uint32_t task = 0; task < MAX_TASKS; task++) CHECK_EQ(t.runs[task], task < n_tasks);
            CHECK_EQ(t.n_clashes, 0);
            if (job % 50 == 0) usleep(2000);
        }
        pd_thread_pool_free(pool);
    }
}

/* Ends only once all the tasks are running. */
static void meet(void *context, uint32_t task, uint32_t thread) {
    (void)task, (void)thread;
    atomic_uint *n_arrived = context;
    atomic_fetch_add(n_arrived, 1);
    for (uint64_t start_ns = pd_now_ns(); *n_arrived < MAX_THREADS; usleep(500))
        PD_ASSERT(pd_seconds_since(start_ns) < 60);
}

TEST(sleeping_workers_wake_for_a_job) {
    pd_thread_pool *pool;
    CHECK_OK(pd_thread_pool_new(MAX_THREADS, &pool, &check_error));
    for (int job = 0; job < 3; job++) {
        atomic_uint n_arrived = 0;
        usleep(5000);
        pd_thread_pool_run(pool, MAX_THREADS, meet, &n_arrived);
        CHECK_EQ(n_arrived, MAX_THREADS);
    }
    pd_thread_pool_free(pool);
}

TEST(the_default_size_follows_the_affinity_mask) {
    cpu_set_t allowed, one;
    CHECK_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    CHECK(pd_usable_cores() <= (uint32_t)CPU_COUNT(&allowed));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    pd_thread_pool *pool;
    pd_status status = pd_thread_pool_new(0, &pool, &check_error);
    CHECK_EQ(sched_setaffinity(0, sizeof allowed, &allowed), 0);
    CHECK_OK(status);
    CHECK_EQ(pd_thread_pool_size(pool), 1);
    pd_thread_pool_free(pool);
}

TEST(too_many_threads_are_refused) {
    pd_thread_pool *pool;
    CHECK_EQ(pd_thread_pool_new(PD_MAX_THREADS + 1, &pool, &check_error), PD_INVALID);
}
