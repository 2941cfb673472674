/* The engine's thread, and the mailbox through which the owner reaches it. The lock is held only to exchange a few
 * words, never across a step, so neither side waits for the other's work. */
#ifndef PD_ENGINE_LOOP_H
#define PD_ENGINE_LOOP_H

#include "engine/core.h"

typedef struct pd_loop pd_loop;

/* Borrows the core, and is its only user until pd_loop_stop. */
pd_status pd_loop_start(pd_core *core, pd_loop **out, pd_error *err);
/* Lets the steps in flight end and flushes the store. Afterwards the scheduler has every job that was posted. */
void pd_loop_stop(pd_loop *loop);

void pd_loop_set_wake(pd_loop *loop, void (*wake)(void *context), void *context);
/* After orders that drop it, the job is no longer the caller's to name. */
void pd_loop_post(pd_loop *loop, pd_job *job, const pd_job_orders *orders);
/* Makes the loop, which `context` is, plan again. For any thread. */
void pd_loop_nudge(void *context);
/* Gives back the ring up to `n_read`, and returns how far it may be read. Once `failure` is set, that is final. */
uint64_t pd_loop_exchange_records(pd_loop *loop, uint64_t n_read, const pd_error **failure);

pd_engine_stats pd_loop_stats(pd_loop *loop);
const pd_error *pd_loop_failure(pd_loop *loop);

#endif
