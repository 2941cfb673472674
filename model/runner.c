/* A GPU gets a step's work at once, and runs it while the host goes on. The CPU would run it at once too, and so hold
 * back the tokens of the step before; there the work waits for collect(). Page transfers need not wait with it, since
 * no step in flight touches their pages. */
#include "model/runner.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/math.h"
#include "model/histories.h"
#include "model/rehearsal.h"
#include "model/staging.h"

#include <stdlib.h>

enum {
    N_FLIGHTS = PD_MAX_STEPS_IN_FLIGHT + 1, /* one more, so that results outlast the next submission */
    MID_SIZE_PROMPT = 512,
};

/* One step, from forward() until the collect() after its own. */
typedef struct {
    pd_staging staging;
    uint64_t number;
    pd_buf copies; /* of pd_page_copy */
    pd_event *begun, *done;
    bool consecutive; /* submitted before the step before it was collected */
} flight;

/* One event serves a direction: it marks all the transfers that had started when it was recorded. */
typedef struct {
    pd_stream stream;
    pd_event *event;
    uint64_t n_started, n_marked, n_ended;
} transfer_queue;

struct pd_runner {
    pd_stepper stepper; /* first, so that the table's functions can cast */
    pd_network *network;
    pd_device *device;
    bool deferred;
    char *origin; /* of the device's block */
    pd_histories histories;
    uint32_t *masks[PD_MAX_STEPS_IN_FLIGHT]; /* on the host, where the sampler reads them */
    pd_graph **graphs;                       /* by bucket */
    flight flights[N_FLIGHTS];
    uint64_t n_submitted, n_collected;
    uint64_t busy_ns, idle_ns;
    transfer_queue transfers[2]; /* by direction */
};

/* ---------------------------------------------------------------- steps */

static uint32_t *masks_of(const pd_runner *runner, uint64_t number) {
    return runner->masks[number % PD_MAX_STEPS_IN_FLIGHT];
}

static pd_block host_block(const flight *step) {
    return pd_block_at(step->staging.origin, step->staging.shape, step->staging.n_groups);
}

static pd_block device_block(const pd_runner *runner, const flight *step) {
    return pd_block_at(runner->origin, step->staging.shape, step->staging.n_groups);
}

static void run_forward(const pd_runner *runner, const flight *step) {
    pd_device *device = runner->device;
    device->ops->record(device, PD_STREAM_COMPUTE, step->begun);
    const pd_page_copy *copies = (const pd_page_copy *)step->copies.data;
    for (size_t i = 0; i < step->copies.size / sizeof *copies; i++) {
        pd_strided_copy copy = pd_kv_memory_page_copy(&runner->network->kv, copies[i]);
        device->ops->copy(device, PD_STREAM_COMPUTE, &copy);
    }
    if (step->staging.batch.n_seqs == 0) return;
    pd_block block = device_block(runner, step);
    device->ops->upload(device, runner->origin, step->staging.origin, block.upload_bytes);
    pd_attn_prepare(runner->network->attention, &step->staging.batch);
    pd_graph *graph = step->staging.only_decodes ? runner->graphs[block.rows.n_rows] : NULL;
    if (graph)
        device->ops->replay(device, graph);
    else
        pd_network_forward(runner->network, &block.rows);
}

static void run_sample(const pd_runner *runner, const flight *step) {
    pd_device *device = runner->device;
    pd_block block = device_block(runner, step);
    pd_sample_op op = {.results = block.results,
                       .logits = runner->network->logits,
                       .rows = block.sample_rows,
                       .biases = block.biases,
                       .last_tokens = runner->network->last_tokens,
                       .n_rows = step->staging.shape.n_results,
                       .vocab_size = runner->stepper.limits.vocab_size,
                       .masks = step->staging.n_masks ? masks_of(runner, step->number) : NULL,
                       .has_guesses = step->staging.has_drafts};
    pd_histories_upload(&runner->histories, step->number, &op);
    if (op.n_rows) device->ops->sample(device, &op);
    if (block.download_bytes)
        device->ops->download(device, host_block(step).results, block.results, block.download_bytes);
    device->ops->record(device, PD_STREAM_COMPUTE, step->done);
}

static pd_status forward(pd_stepper *stepper, const pd_step *step, pd_error *err) {
    pd_runner *runner = (pd_runner *)stepper;
    PD_ASSERT(runner->n_submitted - runner->n_collected < PD_MAX_STEPS_IN_FLIGHT);
    flight *next = &runner->flights[runner->n_submitted % N_FLIGHTS];
    pd_buf_truncate(&next->copies, 0);
    if (step->n_copies) pd_buf_append(&next->copies, step->copies, step->n_copies * sizeof *step->copies);
    if (next->copies.failed) return pd_fail_no_memory(err);
    pd_staging_fill(&next->staging, step, !runner->deferred);
    next->consecutive = runner->n_submitted > runner->n_collected;
    next->number = runner->n_submitted;
    pd_histories_stage(&runner->histories, next->number, step);
    if (!runner->deferred) run_forward(runner, next);
    return PD_OK;
}

static uint32_t *masks(pd_stepper *stepper) {
    const pd_runner *runner = (pd_runner *)stepper;
    return masks_of(runner, runner->n_submitted);
}

/* The step's other sampling rules went up with its tokens. */
static pd_status sample(pd_stepper *stepper, const pd_step *step, pd_error *err) {
    (void)step, (void)err;
    pd_runner *runner = (pd_runner *)stepper;
    const flight *next = &runner->flights[runner->n_submitted++ % N_FLIGHTS];
    if (!runner->deferred) run_sample(runner, next);
    return PD_OK;
}

static void count_time(pd_runner *runner, const flight *step) {
    pd_device *device = runner->device;
    const flight *previous = &runner->flights[(step - runner->flights + N_FLIGHTS - 1) % N_FLIGHTS];
    if (!device->ops->elapsed_ns) return;
    runner->busy_ns += device->ops->elapsed_ns(device, step->begun, step->done);
    if (step->consecutive) runner->idle_ns += device->ops->elapsed_ns(device, previous->done, step->begun);
}

static pd_status collect(pd_stepper *stepper, const pd_seq_result **results, pd_error *err) {
    pd_runner *runner = (pd_runner *)stepper;
    PD_ASSERT(runner->n_collected < runner->n_submitted);
    flight *oldest = &runner->flights[runner->n_collected++ % N_FLIGHTS];
    if (runner->deferred) {
        run_forward(runner, oldest);
        run_sample(runner, oldest);
    }
    PD_TRY(runner->device->ops->wait(runner->device, oldest->done, err));
    count_time(runner, oldest);
    *results = pd_staging_results(&oldest->staging);
    return PD_OK;
}

static pd_status poll_oldest(pd_stepper *stepper, bool *ready, pd_error *err) {
    pd_runner *runner = (pd_runner *)stepper;
    *ready = true;
    if (runner->deferred) return PD_OK;
    return runner->device->ops->poll(runner->device, runner->flights[runner->n_collected % N_FLIGHTS].done, ready, err);
}

/* ---------------------------------------------------------------- the rest of the table */

static pd_status alloc_host(pd_stepper *stepper, size_t bytes, void **out, pd_error *err) {
    pd_device *device = ((pd_runner *)stepper)->device;
    return device->ops->alloc_host(device, bytes, out, err);
}

static pd_status transfer(pd_stepper *stepper, pd_transfer_direction direction, int32_t page, void *host,
                          pd_error *err) {
    (void)err;
    pd_runner *runner = (pd_runner *)stepper;
    pd_strided_copy copy = pd_kv_memory_transfer(&runner->network->kv, direction, page, host);
    runner->device->ops->copy(runner->device, runner->transfers[direction].stream, &copy);
    runner->transfers[direction].n_started++;
    return PD_OK;
}

static pd_status count_transferred(pd_stepper *stepper, pd_transfer_direction direction, uint64_t *count,
                                   pd_error *err) {
    pd_device *device = ((pd_runner *)stepper)->device;
    transfer_queue *queue = &((pd_runner *)stepper)->transfers[direction];
    for (bool reached = true; reached && queue->n_ended < queue->n_started;) {
        if (queue->n_marked == queue->n_ended) {
            device->ops->record(device, queue->stream, queue->event);
            queue->n_marked = queue->n_started;
        }
        PD_TRY(device->ops->poll(device, queue->event, &reached, err));
        if (reached) queue->n_ended = queue->n_marked;
    }
    *count = queue->n_ended;
    return PD_OK;
}

static pd_stepper_stats stats(const pd_stepper *stepper) {
    const pd_runner *runner = (const pd_runner *)stepper;
    return (pd_stepper_stats){pd_attn_get_stats(runner->network->attention), runner->busy_ns, runner->idle_ns};
}

/* A step of few rows is bound by reading the weights, and among experts each row reads its own. */
static pd_status price_drafts(pd_stepper *stepper, pd_draft_costs *costs, pd_error *err) {
    enum { ROWS_WITH_EXPERTS = 3, ROWS_ON_A_CPU = 8, ROWS_ON_A_GPU = 64 };
    const pd_runner *runner = (pd_runner *)stepper;
    *costs = (pd_draft_costs){.doubling_rows = runner->deferred ? ROWS_ON_A_CPU : ROWS_ON_A_GPU};
    if (runner->network->config.experts.n_experts) costs->doubling_rows = ROWS_WITH_EXPERTS;
    if (runner->deferred) return PD_OK;
    PD_TRY(pd_measure_draft_overhead(stepper, &costs->overhead, err));
    pd_log_debug("a draft adds %.0f%% to a step", 100 * costs->overhead);
    return PD_OK;
}

static const pd_stepper_ops ops = {.forward = forward,
                                   .sample = sample,
                                   .masks = masks,
                                   .collect = collect,
                                   .poll = poll_oldest,
                                   .alloc_host = alloc_host,
                                   .transfer = transfer,
                                   .count_transferred = count_transferred,
                                   .stats = stats,
                                   .price_drafts = price_drafts};

/* ---------------------------------------------------------------- start-up */

/* The eager run lets the libraries load and choose their kernels, which they cannot do while recording. */
static pd_status record_graph(pd_runner *runner, uint32_t bucket, pd_error *err) {
    PD_TRY(pd_rehearse(&runner->stepper, (pd_rehearsal){bucket, 1, 0}, err));
    pd_block block = device_block(runner, &runner->flights[(runner->n_collected - 1) % N_FLIGHTS]);
    PD_ASSERT(block.rows.n_rows == bucket);
    runner->device->ops->begin_graph(runner->device);
    pd_network_forward(runner->network, &block.rows);
    return runner->device->ops->end_graph(runner->device, &runner->graphs[bucket], err);
}

pd_status pd_runner_start(pd_runner *runner, bool eager, pd_error *err) {
    runner->stepper.layout = runner->network->kv.layout;
    if (runner->deferred) return PD_OK;
    const pd_step_limits *limits = &runner->stepper.limits;
    uint64_t start_ns = pd_now_ns();
    uint32_t longest = PD_MIN(limits->max_tokens, limits->max_seq_tokens);
    PD_TRY(pd_rehearse(&runner->stepper, (pd_rehearsal){limits->max_tokens, longest, 0}, err));
    PD_TRY(pd_rehearse(&runner->stepper, (pd_rehearsal){PD_MIN(limits->max_tokens, MID_SIZE_PROMPT), longest, 0}, err));
    pd_log_debug("prompt steps warmed up in %.3f s", pd_seconds_since(start_ns));
    for (uint32_t n_seqs = 1; !eager && n_seqs <= limits->max_seqs; n_seqs = pd_attn_decode_bucket(n_seqs) + 1)
        PD_TRY(record_graph(runner, pd_attn_decode_bucket(n_seqs), err));
    return PD_OK;
}

static pd_status init_flight(pd_runner *runner, flight *step, pd_error *err) {
    pd_device *device = runner->device;
    PD_TRY(pd_staging_init(&step->staging, device, &runner->stepper.limits, &runner->network->kv.layout, err));
    PD_TRY(device->ops->new_event(device, &step->begun, err));
    return device->ops->new_event(device, &step->done, err);
}

static pd_status allocate(pd_runner *runner, pd_error *err) {
    pd_device *device = runner->device;
    const pd_step_limits *limits = &runner->stepper.limits;
    uint32_t max_bucket = pd_attn_decode_bucket(limits->max_seqs);
    runner->graphs = calloc(max_bucket + 1, sizeof *runner->graphs);
    if (!runner->graphs) return pd_fail_no_memory(err);
    PD_TRY(pd_network_allocate(runner->network, pd_max_step_rows(limits), PD_MAX(limits->max_logit_rows, max_bucket),
                               limits->max_seqs, err));
    PD_TRY(pd_block_allocate(device, false, limits, runner->network->kv.layout.n_groups, &runner->origin, err));
    PD_TRY(pd_histories_init(&runner->histories, device, limits, runner->deferred, err));
    size_t mask_bytes = sizeof(uint32_t) * limits->max_logit_rows * pd_mask_words(limits->vocab_size);
    for (size_t i = 0; i < PD_MAX_STEPS_IN_FLIGHT; i++)
        PD_TRY(device->ops->alloc_host(device, mask_bytes, (void **)&runner->masks[i], err));
    for (size_t i = 0; i < N_FLIGHTS; i++) PD_TRY(init_flight(runner, &runner->flights[i], err));
    for (size_t i = 0; i < PD_COUNT(runner->transfers); i++)
        PD_TRY(device->ops->new_event(device, &runner->transfers[i].event, err));
    return PD_OK;
}

pd_status pd_runner_new(pd_network *network, const pd_step_limits *limits, pd_runner **out, pd_error *err) {
    pd_runner *runner = malloc(sizeof *runner);
    if (!runner) return pd_fail_no_memory(err);
    *runner = (pd_runner){
        .stepper = {.ops = &ops, .limits = *limits},
        .network = network,
        .device = network->device,
        .deferred = !network->device->ops->begin_graph,
        .transfers = {[PD_TO_HOST] = {.stream = PD_STREAM_SAVE}, [PD_FROM_HOST] = {.stream = PD_STREAM_RESTORE}},
    };
    pd_status status = allocate(runner, err);
    if (status != PD_OK) {
        pd_runner_free(runner);
        return status;
    }
    *out = runner;
    return PD_OK;
}

void pd_runner_free(pd_runner *runner) {
    if (!runner) return;
    for (size_t i = 0; i < N_FLIGHTS; i++) {
        pd_staging_free(&runner->flights[i].staging);
        pd_buf_free(&runner->flights[i].copies);
    }
    free(runner->graphs);
    free(runner);
}

pd_stepper *pd_runner_stepper(pd_runner *runner) { return &runner->stepper; }
