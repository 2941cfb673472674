#include "server/generation/workers.h"

#include "base/math.h"
#include "base/thread.h"

#include <stdlib.h>

enum { SMALL, MEDIUM, LARGE, COMPILING, N_LANES };

/* One large job at a time also bounds the memory that parsed JSON takes. */
static const int thread_lanes[] = {SMALL, SMALL, MEDIUM, MEDIUM, LARGE, COMPILING, COMPILING};
static const size_t max_lane_bytes = (size_t)256 << 20;

typedef struct {
    pd_workers *workers;
    pd_list queue;
    pthread_cond_t has_job;
    size_t pending_bytes; /* submitted and not done; the loop's own */
} work_lane;

struct pd_workers {
    uv_async_t has_finished;
    pthread_mutex_t lock; /* over the lists and `closing` */
    work_lane lanes[N_LANES];
    pd_list finished;
    bool closing;
    pthread_t threads[PD_COUNT(thread_lanes)];
    size_t n_threads;
};

static int lane_of(size_t size_bytes) {
    return size_bytes <= PD_JOB_SMALL_BYTES ? SMALL : size_bytes <= PD_JOB_MEDIUM_BYTES ? MEDIUM : LARGE;
}

static int lane_of_job(const pd_job *job) { return job->compiles ? COMPILING : lane_of(job->size_bytes); }

static pd_job *pop(pd_list *list) {
    pd_link *link = pd_list_pop(list);
    return link ? PD_OWNER(link, pd_job, link) : NULL;
}

/* A thread with nothing in its own lane helps the smaller ones. */
static pd_job *take_job(work_lane *own) {
    if (own == &own->workers->lanes[COMPILING]) return pop(&own->queue);
    for (ptrdiff_t lane = own - own->workers->lanes; lane >= 0; lane--) {
        pd_job *job = pop(&own->workers->lanes[lane].queue);
        if (job) return job;
    }
    return NULL;
}

static void *work(void *argument) {
    work_lane *lane = argument;
    pd_workers *workers = lane->workers;
    pthread_mutex_lock(&workers->lock);
    for (;;) {
        pd_job *job = take_job(lane);
        if (!job && workers->closing) break;
        if (!job) {
            pthread_cond_wait(&lane->has_job, &workers->lock);
            continue;
        }
        pthread_mutex_unlock(&workers->lock);
        if (!atomic_load(&job->cancelled)) job->run(job->context);
        pthread_mutex_lock(&workers->lock);
        pd_list_append(&workers->finished, &job->link);
        pthread_mutex_unlock(&workers->lock);
        uv_async_send(&workers->has_finished);
        pthread_mutex_lock(&workers->lock);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static void report_finished(uv_async_t *handle) {
    pd_workers *workers = handle->data;
    pthread_mutex_lock(&workers->lock);
    pd_list finished = workers->finished;
    workers->finished = (pd_list){0};
    pthread_mutex_unlock(&workers->lock);
    for (pd_job *job; (job = pop(&finished));) {
        workers->lanes[lane_of_job(job)].pending_bytes -= job->size_bytes;
        job->done(job->context);
    }
}

pd_status pd_workers_new(uv_loop_t *loop, pd_workers **out, pd_error *err) {
    pd_workers *workers = calloc(1, sizeof *workers);
    if (!workers) return pd_fail_no_memory(err);
    int error = uv_async_init(loop, &workers->has_finished, report_finished);
    if (error) {
        free(workers);
        return pd_fail(err, PD_IO, "cannot start the worker threads: %s", uv_strerror(error));
    }
    workers->has_finished.data = workers;
    pthread_mutex_init(&workers->lock, NULL);
    for (int i = 0; i < N_LANES; i++) {
        workers->lanes[i].workers = workers;
        pthread_cond_init(&workers->lanes[i].has_job, NULL);
    }
    for (size_t i = 0; i < PD_COUNT(thread_lanes); i++, workers->n_threads++) {
        work_lane *lane = &workers->lanes[thread_lanes[i]];
        pd_status status = pd_thread_start(&workers->threads[i], "paged-text", work, lane, err);
        if (status != PD_OK) {
            pd_workers_close(workers);
            return status;
        }
    }
    *out = workers;
    return PD_OK;
}

static void free_workers(uv_handle_t *handle) {
    pd_workers *workers = handle->data;
    for (int i = 0; i < N_LANES; i++) pthread_cond_destroy(&workers->lanes[i].has_job);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}

void pd_workers_close(pd_workers *workers) {
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    for (int i = 0; i < N_LANES; i++) pthread_cond_broadcast(&workers->lanes[i].has_job);
    pthread_mutex_unlock(&workers->lock);
    for (size_t i = 0; i < workers->n_threads; i++) pthread_join(workers->threads[i], NULL);
    report_finished(&workers->has_finished);
    uv_close((uv_handle_t *)&workers->has_finished, free_workers);
}

pd_status pd_workers_admit(const pd_workers *workers, size_t size_bytes, pd_error *err) {
    if (workers->lanes[lane_of(size_bytes)].pending_bytes < max_lane_bytes) return PD_OK;
    return pd_fail(err, PD_BUSY, "too many requests of this size are waiting to be tokenized");
}

pd_status pd_workers_admit_compiling(const pd_workers *workers, pd_error *err) {
    if (workers->lanes[COMPILING].pending_bytes < max_lane_bytes) return PD_OK;
    return pd_fail(err, PD_BUSY, "too many requests are waiting for a new schema or pattern to be compiled");
}

void pd_workers_submit(pd_workers *workers, pd_job *job) {
    work_lane *lane = &workers->lanes[lane_of_job(job)];
    lane->pending_bytes += job->size_bytes;
    atomic_store(&job->cancelled, false);
    pthread_mutex_lock(&workers->lock);
    PD_ASSERT(!workers->closing);
    pd_list_append(&lane->queue, &job->link);
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&lane->has_job);
}
