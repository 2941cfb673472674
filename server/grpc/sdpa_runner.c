#include "server/grpc/sdpa_runner.h"

#include "attention/sdpa/sdpa.h"
#include "base/math.h"

#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 256, CACHED_PLANS = 64, MAX_KEPT_BYTES = 128 << 20, MAX_WORKSPACE_BYTES = 1 << 30 };

/* A pass cannot be stopped, so its work is bounded. Kernels work in blocks, which small sizes pay for in full. */
#define MAX_CPU_PRODUCTS 0x1p37
#define MAX_GPU_PRODUCTS 0x1p44
enum { LEAST_BLOCK = 16 };

/* Results come first in memory, then inputs, then the workspace. */
typedef struct {
    size_t offsets[PD_SDPA_MAX_OPERANDS];
    size_t result_bytes, bytes;
} layout;

static void lay_out(const pd_sdpa_task *task, bool results, layout *out) {
    for (size_t i = 0; i < task->n_operands; i++) {
        if ((task->operands[i].data == NULL) != results) continue;
        out->offsets[i] = out->bytes;
        out->bytes += PD_ROUND_UP(task->operands[i].bytes, ALIGNMENT);
    }
    if (results) out->result_bytes = out->bytes;
}

static pd_sdpa_args args_at(const pd_sdpa_task *task, const layout *places, char *memory, bool with_inputs) {
    pd_sdpa_args args = {0};
    for (size_t i = 0; i < task->n_operands; i++) {
        if (task->operands[i].data && !with_inputs) continue;
        void *pointer = memory + places->offsets[i];
        memcpy((char *)&args + task->operands[i].argument, &pointer, sizeof pointer);
    }
    return args;
}

static pd_status check_limits(const pd_sdpa_runner *runner, const pd_sdpa_desc *d, const layout *places,
                              pd_error *err) {
    double products = (double)d->batch * d->q_heads * PD_MAX(d->q_len, LEAST_BLOCK) * PD_MAX(d->kv_len, LEAST_BLOCK) *
                      (PD_MAX(d->qk_dim, LEAST_BLOCK) + (double)PD_MAX(d->v_dim, LEAST_BLOCK));
    double most = runner->setup->device.kind == PD_DEVICE_CPU ? MAX_CPU_PRODUCTS : MAX_GPU_PRODUCTS;
    if (products > most)
        return pd_fail(err, PD_TOO_LARGE, "the call takes %.3g products, and the limit is %.3g", products, most);
    if (places->result_bytes > runner->max_result_bytes)
        return pd_fail(err, PD_TOO_LARGE, "the results take %zu bytes, and the limit is %zu", places->result_bytes,
                       runner->max_result_bytes);
    return PD_OK;
}

/* ---------------------------------------------------------------- under the mutex */

/* Plans are not saved, or clients could fill the disk with them. */
static pd_status open_device(pd_sdpa_runner *runner, pd_error *err) {
    if (!runner->device) PD_TRY(pd_device_open(&runner->setup->device, &runner->device, err));
    if (runner->context) return PD_OK;
    return pd_sdpa_context_on(runner->device, &(pd_sdpa_config){.cache_capacity = CACHED_PLANS}, &runner->context, err);
}

static void drop_memory(pd_sdpa_runner *runner) {
    pd_sdpa_free(runner->context, runner->memory);
    runner->memory = NULL;
    runner->memory_bytes = 0;
}

static pd_status reserve(pd_sdpa_runner *runner, size_t bytes, pd_error *err) {
    if (bytes <= runner->memory_bytes) return PD_OK;
    bytes = PD_MAX(bytes, PD_MIN(2 * runner->memory_bytes, MAX_KEPT_BYTES));
    drop_memory(runner);
    PD_TRY(pd_sdpa_check(pd_sdpa_alloc(runner->context, bytes, &runner->memory), err));
    runner->memory_bytes = bytes;
    return PD_OK;
}

/* The results go up too, as zeros: what a pass leaves undefined must not show an earlier caller's data. */
static pd_status execute(pd_sdpa_runner *runner, const pd_sdpa_task *task, pd_sdpa_plan *const plans[2],
                         const layout *places, char *host, pd_error *err) {
    size_t workspace_bytes = 0;
    for (int pass = 0; pass < 2; pass++)
        if (plans[pass]) workspace_bytes = PD_MAX(workspace_bytes, pd_sdpa_workspace_bytes(plans[pass]));
    if (workspace_bytes > MAX_WORKSPACE_BYTES)
        return pd_fail(err, PD_TOO_LARGE, "the call needs a workspace of %zu bytes, and the limit is %d",
                       workspace_bytes, MAX_WORKSPACE_BYTES);
    PD_TRY(reserve(runner, places->bytes + workspace_bytes, err));
    char *memory = runner->memory;
    pd_sdpa_stream stream = runner->device->stream;
    pd_sdpa_args args = args_at(task, places, memory, true);
    PD_TRY(pd_sdpa_check(pd_sdpa_copy(runner->context, memory, host, places->bytes, stream), err));
    for (int pass = 0; pass < 2; pass++)
        if (plans[pass])
            PD_TRY(pd_sdpa_check(pd_sdpa_execute(plans[pass], &args, memory + places->bytes, stream), err));
    return pd_sdpa_check(pd_sdpa_copy(runner->context, host, memory, places->result_bytes, stream), err);
}

/* ---------------------------------------------------------------- a task */

/* Not under the mutex: other tasks run while these compile. */
static pd_status get_plans(pd_sdpa_runner *runner, const pd_sdpa_task *task, pd_sdpa_plan *plans[2], pd_error *err) {
    pd_sdpa_backend backend = task->backend ? task->backend : runner->setup->backend;
    if (task->runs_backward) pd_sdpa_request_plan(runner->context, &task->backward, backend, NULL);
    if (task->runs_forward)
        PD_TRY(pd_sdpa_check(pd_sdpa_get_plan(runner->context, &task->forward, backend, &plans[0]), err));
    if (!task->runs_backward) return PD_OK;
    return pd_sdpa_check(pd_sdpa_get_plan(runner->context, &task->backward, backend, &plans[1]), err);
}

static pd_status stage(const pd_sdpa_task *task, const layout *places, pd_sdpa_results *out, pd_error *err) {
    PD_ASSERT(places->bytes > 0);
    out->memory = calloc(1, places->bytes);
    if (!out->memory) return pd_fail_no_memory(err);
    for (size_t i = 0; i < task->n_operands; i++)
        if (task->operands[i].data)
            memcpy(out->memory + places->offsets[i], task->operands[i].data, task->operands[i].bytes);
    out->args = args_at(task, places, out->memory, false);
    return PD_OK;
}

/* A library can fail one call and leave the device working. */
static bool has_stopped(pd_sdpa_runner *runner) {
    pthread_mutex_lock(&runner->mutex);
    bool stopped = runner->context && pd_sdpa_synchronize(runner->context, runner->device->stream) != PD_SDPA_OK;
    pthread_mutex_unlock(&runner->mutex);
    return stopped;
}

pd_status pd_sdpa_runner_run(pd_sdpa_runner *runner, const pd_sdpa_task *task, const atomic_bool *cancelled,
                             pd_sdpa_results *out, pd_error *err) {
    layout places = {0};
    lay_out(task, true, &places);
    lay_out(task, false, &places);
    PD_TRY(check_limits(runner, &task->forward, &places, err));
    pthread_mutex_lock(&runner->mutex);
    pd_status status = open_device(runner, err);
    pthread_mutex_unlock(&runner->mutex);

    pd_sdpa_plan *plans[2] = {0};
    if (status == PD_OK) status = get_plans(runner, task, plans, err);
    if (status == PD_OK) status = stage(task, &places, out, err);
    if (status == PD_OK) {
        pthread_mutex_lock(&runner->mutex);
        status = atomic_load(cancelled) ? pd_fail(err, PD_CANCELLED, "the client has left")
                                        : execute(runner, task, plans, &places, out->memory, err);
        if (runner->memory_bytes > MAX_KEPT_BYTES) drop_memory(runner);
        pthread_mutex_unlock(&runner->mutex);
    }
    for (int pass = 0; pass < 2; pass++) pd_sdpa_release(plans[pass]);
    if (status == PD_DEVICE && !has_stopped(runner)) status = err->status = PD_INTERNAL;
    return status;
}

void pd_sdpa_runner_free(pd_sdpa_runner *runner) {
    drop_memory(runner);
    pd_sdpa_context_free(runner->context);
    pd_device_close(runner->device);
}
