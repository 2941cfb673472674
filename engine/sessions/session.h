/* One session, as the files of this folder see it. */
#ifndef PD_ENGINE_SESSIONS_SESSION_H
#define PD_ENGINE_SESSIONS_SESSION_H

#include "engine/sessions/cache.h"
#include "engine/sessions/call.h"

/* What the sessions with equal options share, so that their calls can run together. */
typedef struct {
    pd_link link;
    pd_attend_options options;
    pd_attend_variant *built;
    uint32_t n_sessions;
} pd_session_variant;

struct pd_session {
    /* Fixed once it can be found. */
    pd_session_variant *variant;
    bool rolling;

    /* The owner's. */
    char id[PD_SESSION_ID_SIZE];
    uint32_t tenant;
    bool is_listed; /* from the end of the call that made it until one that closes it is submitted */
    pd_link bucket_link, use_link;
    uint64_t used_ns;
    uint32_t n_calls;        /* that have not come back */
    pd_session_call closing; /* so that expiry needs no memory */

    /* The batcher's. */
    pd_session_cache cache;
    uint64_t held_up_in, runs_in; /* the last rounds in which a call had to wait, and in which one had a piece */
    uint32_t lengths[];
};

#endif
