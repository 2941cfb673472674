/* Decides which calls make up each round. A pure state machine, as the scheduler is: no clock, thread or device.
 *
 * A call takes effect at the moment that it begins: it gets all its pages or is refused, and from then on only the
 * device can fail it. It may take many rounds to end. */
#ifndef PD_ENGINE_SESSIONS_BATCHER_H
#define PD_ENGINE_SESSIONS_BATCHER_H

#include "engine/sessions/session.h"
#include "engine/sessions/stats.h"

/* The caller appends to `queue`, empties `done`, and between rounds brings pages.spare to `n_wanted`. */
typedef struct {
    pd_list queue, done; /* of calls */
    pd_session_pages pages;
    uint32_t n_wanted; /* spare pages, for the calls that wait for some */
    pd_session_stats stats;

    pd_attend_limits limits;
    uint64_t round;
    pd_attend_piece *pieces;
    pd_session_call **callers; /* by piece */
    uint32_t n_pieces, n_rows_left;
} pd_batcher;

/* False without memory. Free it in either case. */
bool pd_batcher_init(pd_batcher *batcher, const pd_attender *attender, uint32_t n_pool_pages, uint32_t max_pages);
void pd_batcher_free(pd_batcher *batcher);

/* Settles the calls that need no device, and returns the work for the others. If it has pieces, run it and commit. */
pd_attend_round pd_batcher_plan(pd_batcher *batcher);
void pd_batcher_commit(pd_batcher *batcher);
/* Ends every call in the queue with this error. */
void pd_batcher_fail_all(pd_batcher *batcher, const pd_error *error);

#endif
