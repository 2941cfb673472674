#include "engine/loop.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

#include <stdlib.h>

/* Transfers are polled. The shorter interval is for when a request may be waiting on one. */
enum { URGENT_POLL_NS = 100000, BACKGROUND_POLL_NS = 1000000 };

struct pd_loop {
    pd_core *core;
    pthread_t thread;
    uint64_t progress; /* steps and moves, when stats were last published */

    pthread_mutex_t mutex; /* guards what follows */
    pthread_cond_t changed;
    pd_list posted;
    bool stopping, is_nudged;
    uint64_t n_readable, n_read; /* records */
    bool waits_for_reader;
    void (*wake)(void *context);
    void *wake_context;
    pd_engine_stats stats;
    bool failed;
    pd_error failure;
};

typedef struct {
    bool stopping;
    uint64_t n_read;
} mail;

static mail take_mail(pd_loop *loop) {
    pd_list taken = {0};
    pthread_mutex_lock(&loop->mutex);
    for (pd_link *link; (link = pd_list_pop(&loop->posted));) {
        pd_job *job = PD_OWNER(link, pd_job, posted_link);
        job->is_posted = false;
        job->taken = job->posted;
        pd_list_append(&taken, &job->taken_link);
    }
    loop->is_nudged = false;
    mail result = {loop->stopping, loop->n_read};
    pthread_mutex_unlock(&loop->mutex);

    for (pd_link *link; (link = pd_list_pop(&taken));) {
        pd_job *job = PD_OWNER(link, pd_job, taken_link);
        pd_scheduler_apply(loop->core->scheduler, job, &job->taken);
    }
    return result;
}

/* Makes new records and stats visible. It comes before anything that waits. */
static void publish(pd_loop *loop) {
    pd_engine_stats stats = pd_core_stats(loop->core);
    uint64_t progress = stats.steps + loop->core->n_moves, now_ns = pd_now_ns();
    pthread_mutex_lock(&loop->mutex);
    stats.progress_ns = progress != loop->progress || !loop->stats.has_work ? now_ns : loop->stats.progress_ns;
    loop->progress = progress;
    loop->stats = stats;
    bool has_news = loop->n_readable != loop->core->records.n_written;
    loop->n_readable = loop->core->records.n_written;
    if (has_news && loop->wake) loop->wake(loop->wake_context);
    pthread_mutex_unlock(&loop->mutex);
}

static struct timespec timespec_of(uint64_t ns) {
    return (struct timespec){(time_t)(ns / 1000000000), (long)(ns % 1000000000)};
}

/* With no step in flight and none to plan. */
static void rest(pd_loop *loop, bool for_reader, uint64_t n_read) {
    bool polls = pd_core_is_moving_pages(loop->core);
    pthread_mutex_lock(&loop->mutex);
    loop->waits_for_reader = for_reader;
    if (!loop->posted.first && !loop->stopping && !loop->is_nudged && !(for_reader && loop->n_read != n_read)) {
        struct timespec until = timespec_of(pd_now_ns() + (loop->stats.has_work ? URGENT_POLL_NS : BACKGROUND_POLL_NS));
        if (polls)
            pthread_cond_timedwait(&loop->changed, &loop->mutex, &until);
        else
            pthread_cond_wait(&loop->changed, &loop->mutex);
    }
    loop->waits_for_reader = false;
    pthread_mutex_unlock(&loop->mutex);
}

static pd_status nap_and_move_pages(pd_core *core, pd_error *err) {
    struct timespec interval = timespec_of(URGENT_POLL_NS);
    nanosleep(&interval, NULL);
    return pd_core_move_pages(core, err);
}

/* A long step publishes far more pages than the staging slots hold. Looked at once a step, a disk would mostly idle. */
static pd_status await_step(pd_core *core, pd_error *err) {
    while (pd_core_is_moving_pages(core)) {
        bool ready;
        PD_TRY(core->stepper->ops->poll(core->stepper, &ready, err));
        if (ready) break;
        PD_TRY(nap_and_move_pages(core, err));
    }
    return pd_core_collect(core, err);
}

static pd_status serve(pd_loop *loop, pd_error *err) {
    pd_core *core = loop->core;
    for (mail news; !(news = take_mail(loop)).stopping;) {
        bool can_report = pd_core_can_report(core, news.n_read), launched;
        uint64_t n_written = core->records.n_written;
        PD_TRY(pd_core_launch(core, can_report, &launched, err));
        uint32_t n_in_flight = pd_scheduler_steps_in_flight(core->scheduler);
        if (launched && n_in_flight < PD_MAX_STEPS_IN_FLIGHT) continue;
        publish(loop);
        if (n_in_flight) {
            PD_TRY(await_step(core, err));
            publish(loop);
        } else if (core->records.n_written == n_written) {
            rest(loop, !can_report, news.n_read);
        }
    }
    return PD_OK;
}

static pd_status wind_down(pd_core *core, pd_error *err) {
    while (pd_scheduler_steps_in_flight(core->scheduler)) PD_TRY(pd_core_collect(core, err));
    if (core->cache.tiers) pd_kv_tiers_begin_flush(core->cache.tiers);
    while (pd_core_is_moving_pages(core)) PD_TRY(nap_and_move_pages(core, err));
    return PD_OK;
}

static void *run(void *context) {
    pd_loop *loop = context;
    pd_error err;
    if (serve(loop, &err) == PD_OK && wind_down(loop->core, &err) == PD_OK) return NULL;
    pd_log_error("the engine has stopped: %s", err.message);
    pthread_mutex_lock(&loop->mutex);
    loop->failure = err;
    loop->failed = true;
    if (loop->wake) loop->wake(loop->wake_context);
    pthread_mutex_unlock(&loop->mutex);
    return NULL;
}

static void free_loop(pd_loop *loop) {
    pthread_cond_destroy(&loop->changed);
    pthread_mutex_destroy(&loop->mutex);
    free(loop);
}

pd_status pd_loop_start(pd_core *core, pd_loop **out, pd_error *err) {
    pd_loop *loop = calloc(1, sizeof *loop);
    if (!loop) return pd_fail_no_memory(err);
    loop->core = core;
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&loop->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&loop->mutex, NULL);
    publish(loop);
    pd_status status = pd_thread_start(&loop->thread, "paged-engine", run, loop, err);
    if (status == PD_OK)
        *out = loop;
    else
        free_loop(loop);
    return status;
}

void pd_loop_stop(pd_loop *loop) {
    pthread_mutex_lock(&loop->mutex);
    loop->stopping = true;
    loop->wake = NULL;
    pthread_mutex_unlock(&loop->mutex);
    pthread_cond_signal(&loop->changed);
    pthread_join(loop->thread, NULL);
    take_mail(loop); /* what was posted after a failure */
    free_loop(loop);
}

void pd_loop_set_wake(pd_loop *loop, void (*wake)(void *context), void *context) {
    pthread_mutex_lock(&loop->mutex);
    loop->wake = wake;
    loop->wake_context = context;
    if (wake && (loop->failed || loop->n_readable != loop->n_read)) wake(context);
    pthread_mutex_unlock(&loop->mutex);
}

void pd_loop_post(pd_loop *loop, pd_job *job, const pd_job_orders *orders) {
    pthread_mutex_lock(&loop->mutex);
    job->posted = *orders;
    if (!job->is_posted) pd_list_append(&loop->posted, &job->posted_link);
    job->is_posted = true;
    if (!loop->stats.has_work && !orders->dropped && !orders->paused) {
        loop->stats.has_work = true;
        loop->stats.progress_ns = pd_now_ns();
    }
    pthread_mutex_unlock(&loop->mutex);
    pthread_cond_signal(&loop->changed);
}

void pd_loop_nudge(void *context) {
    pd_loop *loop = context;
    pthread_mutex_lock(&loop->mutex);
    loop->is_nudged = true;
    pthread_mutex_unlock(&loop->mutex);
    pthread_cond_signal(&loop->changed);
}

uint64_t pd_loop_exchange_records(pd_loop *loop, uint64_t n_read, const pd_error **failure) {
    pthread_mutex_lock(&loop->mutex);
    loop->n_read = n_read;
    uint64_t n_readable = loop->n_readable;
    *failure = loop->failed ? &loop->failure : NULL;
    if (loop->waits_for_reader) pthread_cond_signal(&loop->changed);
    pthread_mutex_unlock(&loop->mutex);
    return n_readable;
}

pd_engine_stats pd_loop_stats(pd_loop *loop) {
    pthread_mutex_lock(&loop->mutex);
    pd_engine_stats stats = loop->stats;
    pthread_mutex_unlock(&loop->mutex);
    return stats;
}

const pd_error *pd_loop_failure(pd_loop *loop) {
    pthread_mutex_lock(&loop->mutex);
    bool failed = loop->failed;
    pthread_mutex_unlock(&loop->mutex);
    return failed ? &loop->failure : NULL;
}
