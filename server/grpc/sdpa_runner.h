/* Runs the passes of Attention.Sdpa on a device of its own, one task at a time. */
#ifndef PD_SERVER_GRPC_SDPA_RUNNER_H
#define PD_SERVER_GRPC_SDPA_RUNNER_H

#include "model/attender.h"
#include "server/grpc/sdpa_request.h"

#include <pthread.h>
#include <stdatomic.h>

/* Set the first three, and zero the rest. */
typedef struct {
    const pd_attend_setup *setup;
    size_t max_result_bytes; /* of a task */
    pthread_mutex_t mutex;   /* guards what follows */

    pd_device *device;
    pd_sdpa_context *context;
    void *memory; /* kept between tasks, since freeing it makes a GPU wait for all its streams */
    size_t memory_bytes;
} pd_sdpa_runner;

typedef struct {
    char *memory;      /* from malloc */
    pd_sdpa_args args; /* the results, within it */
} pd_sdpa_results;

/* For any thread. Gives up if `cancelled` is set before its turn comes. PD_DEVICE means that the device has stopped
 * for good. Free out->memory in either case. */
pd_status pd_sdpa_runner_run(pd_sdpa_runner *runner, const pd_sdpa_task *task, const atomic_bool *cancelled,
                             pd_sdpa_results *out, pd_error *err);
void pd_sdpa_runner_free(pd_sdpa_runner *runner);

#endif
