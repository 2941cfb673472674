#include "server/openai/call.h"

#include "server/openai/replies.h"

#include <stdlib.h>

static void destroy(pd_oai_call *call) {
    if (call->release) call->release(call);
    pd_generation_free(call->generation);
    pd_generator_discard(call->generator, &call->request.generation);
    pd_buf_free(&call->body);
    pd_buf_free(&call->out);
    free(call);
}

static void let_go(void *context) {
    pd_oai_call *call = context;
    call->exchange = NULL;
    if (!call->work) {
        destroy(call);
        return;
    }
    /* The work may be reading the generation's prompts, so that has to last a little longer. */
    atomic_store(&call->job.cancelled, true);
    if (call->generation) pd_generation_set_paused(call->generation, true);
}

static void note_tokens(const pd_oai_call *call) {
    if (!call->generation) return;
    pd_gen_usage usage = pd_generation_usage(call->generation);
    pd_exchange_note_tokens(call->exchange, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
}

/* Tokens cost the same whether or not their reply is finished. */
static void note_tokens_so_far(const pd_oai_call *call) {
    if (call->generation && pd_generation_usage(call->generation).completion_tokens) note_tokens(call);
}

static void on_gone(void *context) {
    note_tokens_so_far(context);
    let_go(context);
}

static void relay_pressure(void *context, bool congested) {
    pd_oai_call *call = context;
    if (call->generation) pd_generation_set_paused(call->generation, congested);
}

pd_oai_call *pd_oai_call_new(pd_generator *generator, pd_exchange *exchange, pd_oai_route route, size_t size) {
    static const pd_exchange_events events = {on_gone, relay_pressure};
    pd_error error;
    pd_oai_call *call = NULL;
    if (pd_workers_admit(pd_generator_workers(generator), pd_exchange_body(exchange).size, &error) == PD_OK &&
        !(call = calloc(1, size)))
        pd_error_set(&error, PD_NO_MEMORY, "out of memory");
    if (!call) {
        pd_oai_reply_error(exchange, &error);
        return NULL;
    }
    call->generator = generator;
    call->exchange = exchange;
    call->route = route;
    call->body = pd_exchange_take_body(exchange);
    pd_exchange_watch(exchange, &events, call);
    return call;
}

pd_status pd_oai_call_parse(pd_oai_call *call, pd_error *err) {
    pd_status status = pd_oai_parse_request(call->route, pd_buf_str(&call->body), &call->request, err);
    pd_buf_free(&call->body);
    if (status != PD_OK) pd_gen_request_free(&call->request.generation); /* here, since it may take long */
    return status;
}

static void run_work(void *context) {
    pd_oai_call *call = context;
    call->error.status = call->work->run(call, &call->error);
}

static void finish_work(void *context) {
    pd_oai_call *call = context;
    const pd_oai_work *work = call->work;
    call->work = NULL;
    if (!call->exchange)
        destroy(call);
    else if (call->error.status != PD_OK)
        pd_oai_call_fail(call, &call->error);
    else
        work->then(call);
}

void pd_oai_call_do(pd_oai_call *call, const pd_oai_work *work, size_t size_bytes) {
    PD_ASSERT(!call->work);
    call->work = work;
    if (size_bytes <= PD_JOB_INLINE_BYTES) {
        run_work(call);
        finish_work(call);
        return;
    }
    call->job = (pd_job){.run = run_work, .done = finish_work, .context = call, .size_bytes = size_bytes};
    pd_workers_submit(pd_generator_workers(call->generator), &call->job);
}

void pd_oai_call_reply(pd_oai_call *call) {
    note_tokens(call);
    pd_oai_reply_json(call->exchange, &call->out);
    let_go(call);
}

void pd_oai_call_end_stream(pd_oai_call *call) {
    note_tokens(call);
    pd_exchange_write(call->exchange, pd_str_of("data: [DONE]\n\n"));
    pd_exchange_end(call->exchange);
    let_go(call);
}

void pd_oai_call_fail(pd_oai_call *call, const pd_error *error) {
    if (!call->streaming) {
        note_tokens_so_far(call);
        pd_oai_reply_error(call->exchange, error);
        let_go(call);
        return;
    }
    pd_exchange_note_late_error(call->exchange, pd_oai_http_status(error->status));
    pd_buf event = {0};
    pd_buf_puts(&event, "data: ");
    pd_oai_write_error(&event, error);
    pd_buf_puts(&event, "\n\n");
    if (event.failed) {
        pd_exchange_abort(call->exchange);
        let_go(call);
    } else {
        pd_exchange_write(call->exchange, pd_buf_str(&event));
        pd_oai_call_end_stream(call);
    }
    pd_buf_free(&event);
}
