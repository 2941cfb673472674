/* The engine as the I/O thread sees it. It runs steps on a thread of its own.
 *
 * One thread at a time, the owner, makes all calls but pd_engine_get_stats and pd_engine_failure, which are for any
 * thread. Only pd_engine_free waits for a step. */
#ifndef PD_ENGINE_ENGINE_H
#define PD_ENGINE_ENGINE_H

#include "engine/request.h"
#include "engine/sessions/sessions.h"
#include "engine/speculation_config.h"
#include "engine/stats.h"

typedef struct pd_engine pd_engine;

typedef struct {
    bool prefix_caching;         /* the tiers need it */
    uint32_t decode_step_tokens; /* a step's budget while streams decode; otherwise it is the stepper's max_tokens */
    uint32_t n_tenants;          /* API keys; at least 1 */

    /* Of requests that have not started, beyond those that free slots are about to take. A tenant that has less than
     * an even share of these is not refused for what the others have queued. */
    uint32_t max_queued_requests;
    uint64_t max_queued_tokens;

    uint64_t host_tier_bytes; /* 0 for no host tier */
    const char *disk_dir;     /* NULL for no disk tier */
    uint64_t disk_tier_bytes; /* the folder's size cap */

    pd_speculation_config speculation;

    pd_sessions_config sessions;
} pd_engine_config;

pd_engine_config pd_engine_default_config(void);

/* Borrows the stepper, and is its only caller until pd_engine_free. */
pd_status pd_engine_new(pd_stepper *stepper, const pd_engine_config *config, pd_engine **out, pd_error *err);
/* Drops every request without an event, waits for the steps in flight, and flushes the disk tier. Takes NULL. */
void pd_engine_free(pd_engine *engine);

/* `wake` is called on the engine's thread, about once a step, when there are events to take or the engine has failed.
 * It must not block or call the engine: uv_async_send is the idea. Once this returns, the former callback is not called
 * again, so set NULL before closing what it uses. */
void pd_engine_set_wake(pd_engine *engine, void (*wake)(void *context), void *context);

/* NULL if it has none. They live as long as the engine, whose stats and failure include theirs. */
pd_sessions *pd_engine_sessions(pd_engine *engine);

/* The most that n_prompt + max_tokens may be: the context limit, or less if the pool cannot hold that much. */
uint32_t pd_engine_max_request_tokens(const pd_engine *engine);
/* Before there is a stepper: the same for a pool of this layout and these limits. */
uint32_t pd_engine_fitting_tokens(const pd_kv_layout *layout, const pd_step_limits *limits);

/* PD_INVALID for what is malformed or can never fit, PD_BUSY for a full queue, PD_UNAVAILABLE once the engine has
 * failed. A refused request gives no event. */
pd_status pd_engine_submit(pd_engine *engine, const pd_request *request, pd_request_id *id, pd_error *err);

/* These take effect at once for the owner, also between two calls of pd_engine_next_event, and ignore a void id. */

/* No event of the request follows, so its `user` may be freed. */
void pd_engine_cancel(pd_engine *engine, pd_request_id id);
/* For a stop string. No event of that choice follows, not even FINISH. If no other choice is open, the request is over
 * as after pd_engine_cancel. */
void pd_engine_cancel_choice(pd_engine *engine, pd_request_id id, uint32_t choice);
/* For a reader that has stalled. A paused request gets no further than its steps in flight and a prompt that it has
 * begun, whose events still come, and is the first to lose its pages. */
void pd_engine_set_paused(pd_engine *engine, pd_request_id id, bool paused);

/* After a wake-up, call this until it returns false. What the event points to lasts until the next call. It returns
 * false after a bounded number of events, with another wake-up to come if there are more. */
bool pd_engine_next_event(pd_engine *engine, pd_engine_event *event);

/* As of the last step or command. */
pd_engine_stats pd_engine_get_stats(pd_engine *engine);
/* NULL, or why the engine has stopped for good. Every open request then gets an ERROR event. */
const pd_error *pd_engine_failure(pd_engine *engine);

#endif
