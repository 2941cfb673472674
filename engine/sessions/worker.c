#include "engine/sessions/worker.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

#include <stdlib.h>

static const pd_error shutting_down = {PD_UNAVAILABLE, "the server is shutting down"};

typedef struct {
    pthread_t thread;
    bool is_started;
    pthread_cond_t changed;
    pd_list posted;
    uint32_t n_calls; /* posted, and not done */
    uint64_t progress_ns;
} lane;

struct pd_session_worker {
    pd_attender *attender;
    pd_kv_lender *lender;
    pd_batcher batcher; /* the rounds' thread's own */

    pthread_mutex_t mutex; /* guards what follows */
    lane rounds, builds;
    bool has_pages, is_stopping;
    const pd_error *refusal; /* once set, every call ends with it */
    pd_error failure;
    pd_list done;
    pd_session_stats stats;
    void (*wake)(void *context);
    void *wake_context;
};

/* These two are called under the lock. */

static void hand_back(pd_session_worker *worker, pd_link *link) {
    if (!worker->done.first && worker->wake) worker->wake(worker->wake_context);
    pd_list_append(&worker->done, link);
}

static void publish(pd_session_worker *worker, bool has_moved) {
    worker->stats = worker->batcher.stats;
    if (has_moved) worker->rounds.progress_ns = pd_now_ns();
    for (pd_link *link; (link = pd_list_pop(&worker->batcher.done)); worker->rounds.n_calls--) hand_back(worker, link);
}

void pd_session_worker_fail(pd_session_worker *worker, const pd_error *err) {
    pd_log_error("attention sessions have stopped: %s", err->message);
    pthread_mutex_lock(&worker->mutex);
    if (worker->failure.status == PD_OK) worker->failure = *err;
    worker->refusal = &worker->failure;
    pthread_cond_signal(&worker->rounds.changed);
    pthread_mutex_unlock(&worker->mutex);
}

/* Returns whether another turn may get further without news. */
static bool take_turn(pd_session_worker *worker) {
    pd_batcher *batcher = &worker->batcher;
    pd_attend_round round = pd_batcher_plan(batcher);
    pd_error err;
    if (round.n_pieces && worker->attender->ops->run(worker->attender, &round, &err) != PD_OK) {
        pd_session_worker_fail(worker, &err);
        return true;
    }
    if (round.n_pieces) pd_batcher_commit(batcher);
    uint32_t n_spare = batcher->pages.spare.count;
    pd_kv_lender_trade(worker->lender, &batcher->pages.spare, batcher->n_wanted);
    return round.n_pieces || batcher->done.first || batcher->pages.spare.count > n_spare;
}

static void *run_rounds(void *context) {
    pd_session_worker *worker = context;
    lane *own = &worker->rounds;
    pthread_mutex_lock(&worker->mutex);
    for (bool has_moved = false;;) {
        for (pd_link *link; (link = pd_list_pop(&own->posted));) pd_list_append(&worker->batcher.queue, link);
        if (worker->refusal) {
            pd_batcher_fail_all(&worker->batcher, worker->refusal);
            has_moved = false;
        } else {
            worker->has_pages = false;
            pthread_mutex_unlock(&worker->mutex);
            has_moved = take_turn(worker);
            pthread_mutex_lock(&worker->mutex);
        }
        publish(worker, has_moved);
        if (has_moved || own->posted.first || (worker->batcher.queue.first && (worker->has_pages || worker->refusal)))
            continue;
        if (worker->is_stopping) break;
        pthread_cond_wait(&own->changed, &worker->mutex);
    }
    pthread_mutex_unlock(&worker->mutex);
    return NULL;
}

static void *run_builds(void *context) {
    pd_session_worker *worker = context;
    lane *own = &worker->builds;
    pthread_mutex_lock(&worker->mutex);
    while (own->posted.first || !worker->is_stopping) {
        pd_link *link = pd_list_pop(&own->posted);
        if (!link) {
            pthread_cond_wait(&own->changed, &worker->mutex);
            continue;
        }
        pd_session_call *call = PD_OWNER(link, pd_session_call, link);
        if (worker->refusal) {
            call->error = *worker->refusal;
        } else {
            pthread_mutex_unlock(&worker->mutex);
            call->error.status =
                worker->attender->ops->new_variant(worker->attender, &call->options, &call->variant, &call->error);
            pthread_mutex_lock(&worker->mutex);
        }
        own->n_calls--;
        own->progress_ns = pd_now_ns();
        hand_back(worker, link);
    }
    pthread_mutex_unlock(&worker->mutex);
    return NULL;
}

static void on_pages(void *context) {
    pd_session_worker *worker = context;
    pthread_mutex_lock(&worker->mutex);
    worker->has_pages = true;
    pthread_cond_signal(&worker->rounds.changed);
    pthread_mutex_unlock(&worker->mutex);
}

pd_session_worker *pd_session_worker_new(pd_attender *attender, pd_kv_lender *lender, uint32_t n_pool_pages,
                                         uint32_t max_pages) {
    pd_session_worker *worker = malloc(sizeof *worker);
    if (!worker) return NULL;
    *worker = (pd_session_worker){.attender = attender, .lender = lender};
    pthread_mutex_init(&worker->mutex, NULL);
    pthread_cond_init(&worker->rounds.changed, NULL);
    pthread_cond_init(&worker->builds.changed, NULL);
    if (!pd_batcher_init(&worker->batcher, attender, n_pool_pages, max_pages)) {
        pd_session_worker_free(worker);
        return NULL;
    }
    worker->stats = worker->batcher.stats;
    pd_kv_lender_set_wake(lender, PD_LENDER_BORROWER, on_pages, worker);
    return worker;
}

static pd_status start_lane(pd_session_worker *worker, lane *own, const char *name, void *(*run)(void *),
                            pd_error *err) {
    if (!own->is_started) PD_TRY(pd_thread_start(&own->thread, name, run, worker, err));
    own->is_started = true;
    return PD_OK;
}

pd_status pd_session_worker_start(pd_session_worker *worker, pd_error *err) {
    PD_TRY(start_lane(worker, &worker->rounds, "paged-sessions", run_rounds, err));
    return start_lane(worker, &worker->builds, "paged-open", run_builds, err);
}

static void refuse_all(pd_session_worker *worker, bool is_stopping) {
    pthread_mutex_lock(&worker->mutex);
    if (!worker->refusal) worker->refusal = &shutting_down;
    worker->is_stopping = is_stopping;
    pthread_cond_signal(&worker->rounds.changed);
    pthread_cond_signal(&worker->builds.changed);
    pthread_mutex_unlock(&worker->mutex);
}

void pd_session_worker_refuse_all(pd_session_worker *worker) { refuse_all(worker, false); }

void pd_session_worker_stop(pd_session_worker *worker) {
    refuse_all(worker, true);
    if (worker->rounds.is_started) pthread_join(worker->rounds.thread, NULL);
    if (worker->builds.is_started) pthread_join(worker->builds.thread, NULL);
}

void pd_session_worker_free(pd_session_worker *worker) {
    pd_kv_lender_set_wake(worker->lender, PD_LENDER_BORROWER, NULL, NULL);
    pd_batcher_free(&worker->batcher);
    pthread_cond_destroy(&worker->rounds.changed);
    pthread_cond_destroy(&worker->builds.changed);
    pthread_mutex_destroy(&worker->mutex);
    free(worker);
}

void pd_session_worker_set_wake(pd_session_worker *worker, void (*wake)(void *context), void *context) {
    pthread_mutex_lock(&worker->mutex);
    worker->wake = wake;
    worker->wake_context = context;
    if (wake && worker->done.first) wake(context);
    pthread_mutex_unlock(&worker->mutex);
}

void pd_session_worker_post(pd_session_worker *worker, pd_session_call *call) {
    lane *to = call->verb == PD_SESSION_OPEN ? &worker->builds : &worker->rounds;
    pthread_mutex_lock(&worker->mutex);
    if (call->verb == PD_SESSION_OPEN && call->child->variant) {
        hand_back(worker, &call->link);
    } else {
        if (to->n_calls++ == 0) to->progress_ns = pd_now_ns();
        pd_list_append(&to->posted, &call->link);
        pthread_cond_signal(&to->changed);
    }
    pthread_mutex_unlock(&worker->mutex);
}

pd_session_call *pd_session_worker_next_done(pd_session_worker *worker) {
    pthread_mutex_lock(&worker->mutex);
    pd_link *link = pd_list_pop(&worker->done);
    pthread_mutex_unlock(&worker->mutex);
    return link ? PD_OWNER(link, pd_session_call, link) : NULL;
}

pd_session_worker_state pd_session_worker_get_state(pd_session_worker *worker) {
    pthread_mutex_lock(&worker->mutex);
    const lane *rounds = &worker->rounds, *builds = &worker->builds;
    bool builds_lag = builds->n_calls && (!rounds->n_calls || builds->progress_ns < rounds->progress_ns);
    pd_session_worker_state state = {
        .stats = worker->stats,
        .has_work = rounds->n_calls || builds->n_calls,
        .progress_ns = builds_lag ? builds->progress_ns : rounds->progress_ns,
        .failure = worker->failure.status == PD_OK ? NULL : &worker->failure,
    };
    pthread_mutex_unlock(&worker->mutex);
    return state;
}
