/* Threads for work that would stall the loop. Jobs are sorted by size into lanes, and a thread never takes a job from a
 * larger lane than its own, so huge prompts wait for each other and small ones pass them. Compiling, whose time
 * does not follow from its size, has a lane apart. */
#ifndef PD_SERVER_GENERATION_WORKERS_H
#define PD_SERVER_GENERATION_WORKERS_H

#include "base/list.h"
#include "base/status.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <uv.h>

enum {
    PD_JOB_INLINE_BYTES = 4 << 10, /* up to here, the trip to a thread costs about as much as the work */
    PD_JOB_SMALL_BYTES = 32 << 10,
    PD_JOB_MEDIUM_BYTES = 1 << 20,
};

typedef struct pd_workers pd_workers;

/* The caller's memory, in use from pd_workers_submit until `done`. */
typedef struct {
    void (*run)(void *context);  /* on a worker */
    void (*done)(void *context); /* later, on the loop; always called */
    void *context;
    size_t size_bytes; /* of the input, roughly */
    bool compiles;

    atomic_bool cancelled; /* set it at any time: `run` is skipped unless it has begun */
    pd_link link;
} pd_job;

pd_status pd_workers_new(uv_loop_t *loop, pd_workers **out, pd_error *err);
/* Waits for the jobs that are not cancelled and calls each `done`, which may submit no more. The loop frees the memory.
 */
void pd_workers_close(pd_workers *workers);

/* PD_BUSY if too much already waits in the lane of a job of this size. For new requests; admitted ones go on. */
pd_status pd_workers_admit(const pd_workers *workers, size_t size_bytes, pd_error *err);
pd_status pd_workers_admit_compiling(const pd_workers *workers, pd_error *err);
void pd_workers_submit(pd_workers *workers, pd_job *job);

#endif
