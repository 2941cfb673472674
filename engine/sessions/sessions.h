/* Attention sessions: caches in the KV pool that clients fill and query themselves.
 *
 * They run on a thread of their own, so a call never waits for a model's step unless it needs a new page. Pages are
 * borrowed from the engine's thread, which evicts and preempts for them up to the sessions' share of the pool.
 *
 *   sessions.c  ids, owners and expiry, on the owner's thread
 *   check.c     what a call must satisfy before it is queued
 *   worker.c    the threads and their mailbox
 *   batcher.c   which calls make up the next round
 *   cache.c     a session's page tables, and copy-on-write
 *
 * One thread, the owner, makes all calls that are not marked otherwise. None waits but pd_sessions_free. */
#ifndef PD_ENGINE_SESSIONS_SESSIONS_H
#define PD_ENGINE_SESSIONS_SESSIONS_H

#include "engine/sessions/call.h"
#include "engine/sessions/stats.h"
#include "kvcache/lender.h"

typedef struct pd_sessions pd_sessions;
struct pd_engine_stats;

typedef struct {
    pd_attender *attender; /* borrowed; NULL for an engine without sessions */
    double pool_share;     /* the most that they hold together, up to 1 */
    uint32_t max_sessions;
    double idle_timeout_s;
} pd_sessions_config;

/* `n_pool_pages` leaves out the dummy page. */
pd_status pd_sessions_new(const pd_sessions_config *config, uint32_t n_pool_pages, pd_sessions **out, pd_error *err);
/* Every call has come back, and the lender's owner has stopped. Takes NULL. */
void pd_sessions_free(pd_sessions *sessions);

/* For the engine's thread to settle with. */
pd_kv_lender *pd_sessions_lender(pd_sessions *sessions);
const pd_sessions_config *pd_sessions_get_config(const pd_sessions *sessions);
/* The most tokens that one session can hold. */
uint32_t pd_sessions_max_tokens(const pd_sessions *sessions);

/* As pd_engine_set_wake, for calls that have come back. */
void pd_sessions_set_wake(pd_sessions *sessions, void (*wake)(void *context), void *context);
/* The calls on one session take effect in this order. A call that is refused here does not come back: PD_NOT_FOUND for
 * a session that is not the tenant's, PD_INVALID for bad input, PD_BUSY for too many sessions. */
pd_status pd_sessions_submit(pd_sessions *sessions, pd_session_call *call, pd_error *err);
/* The next call that has come back, or NULL. */
pd_session_call *pd_sessions_next_done(pd_sessions *sessions);
/* Closes a session that OPEN or FORK has made for a caller who has left. */
void pd_sessions_abandon(pd_sessions *sessions, const pd_session_call *call);
/* Closes the sessions that have had no call for the idle timeout. */
void pd_sessions_expire(pd_sessions *sessions, uint64_t now_ns);
/* For the end. From now on, calls come back as PD_UNAVAILABLE unless the round in progress completes them. */
void pd_sessions_refuse_all(pd_sessions *sessions);
/* For attention without a session, which runs on the same GPU. If `result` is PD_DEVICE, that is now our failure too.
 */
void pd_sessions_note_stateless(pd_sessions *sessions, const pd_error *result);

/* These two are for any thread. The first adds the sessions' own figures, pages and work to the engine's. */
void pd_sessions_add_stats(pd_sessions *sessions, struct pd_engine_stats *stats);
/* NULL, or why the device has stopped for good. */
const pd_error *pd_sessions_failure(pd_sessions *sessions);

#endif
