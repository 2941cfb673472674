/* What goes into the engine and what comes out of it. */
#ifndef PD_ENGINE_REQUEST_H
#define PD_ENGINE_REQUEST_H

#include "base/buffer.h"
#include "engine/constraint.h"

enum { PD_MAX_CHOICES = 128 };

/* Borrowed for the call that takes it: the engine copies what it keeps. */
typedef struct {
    const int32_t *prompt;
    uint32_t n_prompt;
    uint32_t n_choices;  /* 1 to PD_MAX_CHOICES samples that share the prompt's pages */
    uint32_t max_tokens; /* of each choice; 0 only computes, and maybe scores, the prompt */
    uint32_t min_tokens; /* the tokens that would end a choice are banned until it has this many */

    const int32_t *eos_tokens; /* the model's; those outside the vocabulary are left out */
    uint32_t n_eos_tokens;
    bool ignore_eos;
    const int32_t *stop_tokens; /* the client's, which ignore_eos does not touch */
    uint32_t n_stop_tokens;

    /* Choice i draws with seed + i. n_top is -1 for no logprobs. The caller has checked the numbers' ranges; the engine
     * checks token ids and counts. Biases and ending tokens together number at most PD_MAX_BIASES_PER_ROW. */
    pd_sampling sampling;
    const pd_constraint *constraint; /* on each choice's output; may be NULL */
    bool prompt_logprobs;
    int32_t n_prompt_top; /* 0 to PD_MAX_TOP_LOGPROBS */

    int32_t priority;   /* lower runs first */
    uint32_t tenant;    /* whose fair share it uses; below the engine's n_tenants */
    pd_str cache_scope; /* the API key or a digest of it, equal across restarts; empty without keys */
    pd_str cache_salt;  /* pages are shared only when scope and salt are both equal */

    void *user; /* comes back in each event */
} pd_request;

/* Tagged with a generation, so that the id of a request that is over names nothing. Never 0. */
typedef uint64_t pd_request_id;

/* A request gives STARTED, then its PROMPT_LOGPROBs in order, then for each choice its TOKENs and one FINISH. An ERROR
 * may come at any point and ends every choice. */
typedef enum {
    PD_EVENT_STARTED,        /* it has left the queue */
    PD_EVENT_PROMPT_LOGPROB, /* once for each prompt token but the first, whatever n_choices is */
    PD_EVENT_TOKEN,
    PD_EVENT_FINISH,
    PD_EVENT_ERROR,
} pd_event_kind;

typedef enum {
    PD_FINISH_NONE,
    PD_FINISH_LENGTH,
    PD_FINISH_EOS,        /* the choice's last TOKEN was the EOS token */
    PD_FINISH_STOP_TOKEN, /* the choice's last TOKEN was one of stop_tokens */
    PD_FINISH_CONSTRAINT, /* nothing can follow the choice's last TOKEN, whose text is part of the output */
} pd_finish_reason;

typedef struct {
    pd_event_kind kind;
    pd_request_id id;
    void *user;
    uint32_t choice;
    bool ends_request;        /* the last FINISH, or an ERROR: the id is now void */
    uint32_t n_cached_tokens; /* prompt tokens that came from any tier of the cache; in every event from STARTED on */

    /* PROMPT_LOGPROB and TOKEN */
    int32_t token;
    uint32_t index;                   /* the token's place in the prompt, or in the choice's output */
    const pd_sample_result *logprobs; /* NULL unless asked for */

    /* FINISH. Also set in the TOKEN just before it, so that an ending token's text can be left out. */
    pd_finish_reason reason;

    const pd_error *error; /* ERROR */
} pd_engine_event;

#endif
