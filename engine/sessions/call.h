/* A call on an attention session, as its caller fills it in and gets it back. */
#ifndef PD_ENGINE_SESSIONS_CALL_H
#define PD_ENGINE_SESSIONS_CALL_H

#include "base/buffer.h"
#include "base/list.h"
#include "model/attender.h"

#include <stdatomic.h>

enum { PD_SESSION_ID_SIZE = 32 }; /* hexadecimal digits */

typedef struct pd_session pd_session;

typedef enum {
    PD_SESSION_OPEN,
    PD_SESSION_ATTEND,
    PD_SESSION_FORK,
    PD_SESSION_TRUNCATE,
    PD_SESSION_DESCRIBE,
    PD_SESSION_CLOSE,
} pd_session_verb;

/* Calls that take effect in the order of their submission, whatever their sessions, and only until one fails. Start it
 * zeroed, and keep it until they have all come back. */
typedef struct {
    atomic_bool is_broken; /* set it at any time: calls that have not begun come back as PD_CANCELLED */
    uint64_t held_up_in;   /* the batcher's */
} pd_session_chain;

typedef struct {
    pd_host_rows rows;
    uint32_t n_tokens, n_heads, head_dim;
} pd_session_tensor;

/* Zero it first. It and all that it points to stay in place until it comes back. */
typedef struct {
    pd_session_verb verb;
    uint32_t tenant;
    pd_str session_id;       /* for all but OPEN; read only while it is submitted */
    pd_session_chain *chain; /* may be NULL */

    /* OPEN. A scale of 0 stands for 1 / sqrt(head_dim). */
    pd_attend_options options;
    bool rolling; /* gives back the pages that have left the window */

    /* ATTEND */
    uint32_t layer;
    pd_session_tensor q, k, v;
    void *o;      /* as large as q */
    float *stats; /* [query][head]; may be NULL */

    uint32_t length;   /* TRUNCATE's argument, and the layer's length after ATTEND */
    uint32_t *lengths; /* DESCRIBE fills in one for each layer */

    /* When it has come back. A failure has changed nothing. */
    pd_error error;
    char new_id[PD_SESSION_ID_SIZE + 1]; /* after OPEN and FORK */

    /* The rest is not the caller's. */
    pd_link link;
    pd_session *session, *child;
    pd_attend_variant *variant; /* that OPEN has built */
    bool has_begun;
    uint32_t n_stored, n_attended;
} pd_session_call;

#endif
