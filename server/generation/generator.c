#include "server/generation/generator.h"

#include "base/clock.h"

#include <stdlib.h>

enum { EVENTS_PER_TURN = 1024 }; /* about a millisecond's work; sockets are served in between */

static void wake_loop(void *context) { uv_async_send(context); }

static void take_events(uv_async_t *handle) {
    pd_generator *generator = handle->data;
    uint64_t now_ns = pd_now_ns();
    pd_engine_event event;
    for (int i = 0; i < EVENTS_PER_TURN; i++) {
        pd_gen_announce(generator); /* each time, since a callback may start a generation */
        if (!pd_engine_next_event(generator->config.engine, &event)) return;
        pd_gen_handle_event(&event, now_ns);
    }
    uv_async_send(handle);
}

static void free_generator(uv_handle_t *handle) {
    pd_generator *generator = handle->data;
    pd_gen_scratch_free(&generator->scratch);
    pd_grammar_cache_free(generator->grammars);
    pd_metrics_free(&generator->metrics);
    free(generator);
}

pd_status pd_generator_new(uv_loop_t *loop, const pd_generator_config *config, pd_generator **out, pd_error *err) {
    PD_ASSERT(config->n_names > 0 && config->vocab_size > 0);
    pd_generator *generator = calloc(1, sizeof *generator);
    if (!generator) return pd_fail_no_memory(err);
    int error = uv_random(NULL, NULL, &generator->rng.seed, sizeof generator->rng.seed, 0, NULL);
    if (!error) error = uv_async_init(loop, &generator->wake, take_events);
    if (error) {
        free(generator);
        return pd_fail(err, PD_IO, "cannot start the generator: %s", uv_strerror(error));
    }
    generator->wake.data = generator;
    generator->config = *config;
    generator->max_model_len = pd_engine_max_request_tokens(config->engine);
    generator->scratch.rng = &generator->rng;

    pd_metrics_config metrics = {.model_name = config->names[0],
                                 .max_model_len = generator->max_model_len,
                                 .prefix_caching = config->prefix_caching,
                                 .kv_type_name = config->kv_type_name};
    pd_status status = pd_metrics_init(&generator->metrics, &metrics, err);
    if (status == PD_OK && !(generator->grammars = pd_grammar_cache_new(config->tokenizer, config->vocab_size,
                                                                        PD_GRAMMAR_USUAL_MAX_BYTES)))
        status = pd_fail_no_memory(err);
    if (status == PD_OK) status = pd_workers_new(loop, &generator->workers, err);
    if (status != PD_OK) {
        uv_close((uv_handle_t *)&generator->wake, free_generator);
        return status;
    }
    pd_engine_set_wake(config->engine, wake_loop, &generator->wake);
    *out = generator;
    return PD_OK;
}

void pd_generator_close(pd_generator *generator) {
    if (!generator) return;
    generator->closing = true;
    pd_workers_close(generator->workers);
    pd_engine_set_wake(generator->config.engine, NULL, NULL);
    uv_close((uv_handle_t *)&generator->wake, free_generator);
}

const pd_generator_config *pd_generator_get_config(const pd_generator *generator) { return &generator->config; }

uint32_t pd_generator_max_model_len(const pd_generator *generator) { return generator->max_model_len; }

pd_status pd_generator_check_model(const pd_generator *generator, pd_str name, pd_error *err) {
    if (!name.size) return PD_OK;
    for (size_t i = 0; i < generator->config.n_names; i++)
        if (pd_str_is(name, generator->config.names[i])) return PD_OK;
    return pd_fail(err, PD_NOT_FOUND, "model \"%.*s\" does not exist: this server has \"%s\"", PD_QUOTED(name),
                   generator->config.names[0]);
}

pd_workers *pd_generator_workers(pd_generator *generator) { return generator->workers; }

typedef struct {
    pd_job job;
    pd_gen_request request;
} discarded_request;

static void free_discarded(void *context) { pd_gen_request_free(&((discarded_request *)context)->request); }

void pd_generator_discard(pd_generator *generator, pd_gen_request *request) {
    size_t size_bytes = generator->closing ? 0 : pd_gen_input_bytes(request);
    discarded_request *moved = size_bytes > PD_JOB_SMALL_BYTES ? malloc(sizeof *moved) : NULL;
    if (!moved) {
        pd_gen_request_free(request);
        return;
    }
    *moved = (discarded_request){
        .job = {.run = free_discarded, .done = free, .context = moved, .size_bytes = size_bytes}, .request = *request};
    *request = (pd_gen_request){0};
    pd_workers_submit(generator->workers, &moved->job);
}

uint64_t pd_generator_random(pd_generator *generator) { return pd_rng_next(&generator->rng); }

pd_metrics *pd_generator_metrics(pd_generator *generator) { return &generator->metrics; }

void pd_generator_write_metrics(const pd_generator *generator, pd_buf *out) {
    pd_engine_stats stats = pd_engine_get_stats(generator->config.engine);
    pd_metrics_write(&generator->metrics, &stats, out);
}
