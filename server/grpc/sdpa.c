/* Attention.Sdpa. All its work is done on workers of its own, so that it holds up neither the loop nor tokenizing. */
#include "server/grpc/attention.h"

#include "server/grpc/sdpa_runner.h"

#include <stdlib.h>

enum { RESULTS_PER_BODY = 4 }; /* how much larger than the limit on a request its results may be */
enum { CLOSING_WAIT_MS = 1000 };

struct pd_sdpa_service {
    const pd_front *front;
    pd_sessions *sessions;
    pd_workers *workers;
    pd_sdpa_runner runner;
    atomic_uint n_running;
};

typedef struct {
    pd_job job;
    pd_sdpa_service *service;
    pd_call *call; /* NULL once the client has left */
    pd_buf framed;
    pd_str message;
    pd_buf reply; /* framed */
    pd_error error;
} sdpa_call;

/* ---------------------------------------------------------------- on a worker */

/* Returns whether there is such a result. */
static bool fill(paged_v1_Tensor *tensor, const void *data, paged_v1_DType type, const uint32_t *shape, size_t n_axes) {
    size_t bytes = pd_wire_type_size(type);
    for (size_t axis = 0; axis < n_axes; axis++) bytes *= shape[axis];
    *tensor = (paged_v1_Tensor){type, {shape, n_axes}, {data, bytes}};
    return data != NULL;
}

static bool fill_like(paged_v1_Tensor *tensor, const void *data, paged_v1_DType type, const paged_v1_Tensor *like) {
    return fill(tensor, data, type, like->shape.items, like->shape.count);
}

static void narrow_to_bools(float *values, size_t count) {
    for (size_t i = 0; i < count; i++) ((uint8_t *)values)[i] = values[i] != 0;
}

static void write_reply(const paged_v1_SdpaRequest *request, const pd_sdpa_task *task, const pd_sdpa_args *results,
                        pd_buf *out) {
    const pd_sdpa_desc *d = &task->forward;
    const pd_sdpa_fp8_args *fp8 = &results->fp8;
    const uint32_t scores[] = {(uint32_t)d->batch, (uint32_t)d->q_heads, (uint32_t)d->q_len, (uint32_t)d->kv_len};
    size_t n_axes = request->q.shape.count;
    paged_v1_SdpaResponse r = {.has_amax = fp8->amax_s != NULL};
    r.has_o = fill(&r.o, results->o, task->out_type, task->o_shape, n_axes);
    r.has_stats = fill(&r.stats, results->stats, PD_DTYPE(F32), task->stats_shape, n_axes - 1) && request->return_stats;
    r.has_dropout_mask = fill(&r.dropout_mask, results->dropout_dump, PD_DTYPE(BOOL), scores, 4);
    if (results->dropout_dump) narrow_to_bools(results->dropout_dump, r.dropout_mask.data.size);
    r.has_d_q = fill_like(&r.d_q, results->d_q, task->out_type, &request->q);
    r.has_d_k = fill_like(&r.d_k, results->d_k, task->out_type, &request->k);
    r.has_d_v = fill_like(&r.d_v, results->d_v, task->out_type, &request->v);
    r.has_d_bias = fill_like(&r.d_bias, results->d_bias, request->bias.dtype, &request->bias);
    if (fp8->amax_s)
        r.amax = (paged_v1_Fp8Maxima){*fp8->amax_s,  *fp8->amax_o,  *fp8->amax_dq,
                                      *fp8->amax_dk, *fp8->amax_dv, *fp8->amax_dp};
    pd_grpc_frame(out, paged_v1_SdpaResponse_fields, &r);
}

static void answer(sdpa_call *self) {
    paged_v1_SdpaRequest request = {0};
    if (pd_proto_decode(self->message, paged_v1_SdpaRequest_fields, &request, &self->error) != PD_OK) return;
    pd_sdpa_task task = {0};
    pd_sdpa_results results = {0};
    if (pd_sdpa_task_read(&request, &task, &self->error) == PD_OK &&
        pd_sdpa_runner_run(&self->service->runner, &task, &self->job.cancelled, &results, &self->error) == PD_OK)
        write_reply(&request, &task, &results.args, &self->reply);
    if (self->reply.failed) pd_error_set(&self->error, PD_NO_MEMORY, "out of memory");
    free(results.memory);
    pd_sdpa_task_free(&task);
    pd_proto_release(paged_v1_SdpaRequest_fields, &request);
}

static void work(void *context) {
    sdpa_call *self = context;
    self->service->n_running++;
    answer(self);
    self->service->n_running--;
}

/* ---------------------------------------------------------------- on the loop */

static void on_done(void *context) {
    sdpa_call *self = context;
    /* Kilobytes can ask for a hundred megabytes, so a call's admission says nothing about room for its reply. */
    if (self->error.status == PD_OK && self->reply.size > self->message.size)
        pd_attention_check_room(self->service->front, &self->error);
    bool succeeded = self->error.status == PD_OK;
    if (self->call || !succeeded) pd_sessions_note_stateless(self->service->sessions, &self->error);
    if (self->call && succeeded) pd_call_send_framed(self->call, pd_buf_str(&self->reply));
    if (self->call) pd_call_finish(self->call, succeeded ? NULL : &self->error);
    pd_buf_free(&self->framed);
    pd_buf_free(&self->reply);
    free(self);
}

static void on_gone(void *context) {
    sdpa_call *self = context;
    self->call = NULL;
    self->job.cancelled = true;
}

static pd_status start(pd_attention_service *owner, pd_error *err) {
    pd_sdpa_service *self = calloc(1, sizeof *self);
    if (!self) return pd_fail_no_memory(err);
    self->front = owner->services->front;
    self->sessions = owner->sessions;
    self->runner = (pd_sdpa_runner){
        .setup = &owner->attender->setup,
        .max_result_bytes = RESULTS_PER_BODY * self->front->limits.max_body_bytes,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
    };
    pd_status status = pd_workers_new(owner->services->loop, &self->workers, err);
    if (status == PD_OK)
        owner->sdpa = self;
    else
        free(self);
    return status;
}

bool pd_sdpa_service_close(pd_sdpa_service *self) {
    if (!self) return true;
    for (int ms = 0; self->n_running; ms++, uv_sleep(1))
        if (ms == CLOSING_WAIT_MS) return false;
    pd_workers_close(self->workers);
    pd_sdpa_runner_free(&self->runner);
    free(self);
    return true;
}

static pd_status submit(pd_attention_service *owner, pd_call *call, pd_str message, pd_error *err) {
    static const pd_exchange_events events = {.on_gone = on_gone};
    if (!owner->sdpa) PD_TRY(start(owner, err));
    if (pd_workers_admit(owner->sdpa->workers, message.size, NULL) != PD_OK)
        return pd_fail(err, PD_BUSY, "too many calls of this size are waiting");
    sdpa_call *self = malloc(sizeof *self);
    if (!self) return pd_fail_no_memory(err);
    *self = (sdpa_call){
        .job = {.run = work, .done = on_done, .context = self, .size_bytes = message.size},
        .service = owner->sdpa,
        .call = call,
        .framed = pd_call_take_request(call),
        .message = message,
    };
    pd_call_watch(call, &events, self);
    pd_workers_submit(owner->sdpa->workers, &self->job);
    return PD_OK;
}

void pd_grpc_sdpa(void *context, pd_call *call, pd_str message) {
    pd_attention_service *owner = pd_attention_service_for(context, call);
    pd_error err;
    if (owner && submit(owner, call, message, &err) != PD_OK) pd_call_finish(call, &err);
}
