/* The sessions' two threads, and the mailbox through which the owner reaches them. One runs rounds. The other builds
 * what OPEN needs for options that no session has yet, which takes a GPU a second that no round may wait for. Neither
 * exists before the first call. */
#ifndef PD_ENGINE_SESSIONS_WORKER_H
#define PD_ENGINE_SESSIONS_WORKER_H

#include "engine/sessions/batcher.h"

typedef struct pd_session_worker pd_session_worker;

typedef struct {
    pd_session_stats stats;
    bool has_work;
    uint64_t progress_ns;
    const pd_error *failure; /* NULL, or final */
} pd_session_worker_state;

/* Borrows the attender and the lender. NULL without memory. */
pd_session_worker *pd_session_worker_new(pd_attender *attender, pd_kv_lender *lender, uint32_t n_pool_pages,
                                         uint32_t max_pages);
/* Does nothing once it has succeeded. */
pd_status pd_session_worker_start(pd_session_worker *worker, pd_error *err);
/* From now on every call fails. Never waits. */
void pd_session_worker_refuse_all(pd_session_worker *worker);
/* The same, for a device that has stopped for good. */
void pd_session_worker_fail(pd_session_worker *worker, const pd_error *err);
/* Waits for the threads, after which every call that was posted is done. */
void pd_session_worker_stop(pd_session_worker *worker);
/* After pd_session_worker_stop. */
void pd_session_worker_free(pd_session_worker *worker);

void pd_session_worker_set_wake(pd_session_worker *worker, void (*wake)(void *context), void *context);
/* An OPEN whose session has its variant comes straight back. */
void pd_session_worker_post(pd_session_worker *worker, pd_session_call *call);
pd_session_call *pd_session_worker_next_done(pd_session_worker *worker);
pd_session_worker_state pd_session_worker_get_state(pd_session_worker *worker);

#endif
