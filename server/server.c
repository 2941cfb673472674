#include "server/server.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/math.h"
#include "server/grpc/services.h"
#include "server/http/carrier.h"
#include "server/net/loop.h"
#include "server/openai/routes.h"

#include <signal.h>
#include <stdlib.h>

enum {
    WATCHDOG_PERIOD_MS = 100,
    FAILURE_DRAIN_MS = 2000, /* for the engine's errors to reach the requests that it had */
    LAST_WRITES_MS = 2000,
};

typedef struct {
    pd_server_loader load;
    void *context;
    uv_thread_t thread;
    uv_async_t done;
    bool finished; /* once this is set, the rest belongs to the loop's thread */
    pd_status status;
    pd_error error;
    pd_generator_config config;
} loader;

struct pd_server {
    pd_server_config config;
    uv_loop_t loop;
    uv_signal_t signals[2];
    unsigned n_signals; /* received */
    pd_net net;
    pd_front front;
    pd_grpc_services grpc;
    loader loader;
    pd_engine *engine; /* NULL until it is served */
    uint64_t next_watchdog_ms;
};

pd_server_config pd_server_default_config(void) {
    return (pd_server_config){
        .host = "127.0.0.1",
        .port = 8000,
        .limits = {.max_connections = 16384,
                   .max_streams = 16384,
                   .max_header_bytes = 64 << 10,
                   .max_body_bytes = 32 << 20,
                   .max_bytes_in_flight = 512 << 20,
                   .header_timeout_s = 30,
                   .stall_timeout_s = 60,
                   /* Load balancers reuse a connection for up to ten minutes, and it must not close under them. */
                   .idle_timeout_s = 620,
                   .queue_timeout_s = 1800,
                   .watchdog_s = 120,
                   .drain_timeout_s = 30},
    };
}

static void on_signal(uv_signal_t *handle, int number) {
    (void)number;
    ((pd_server *)handle->data)->n_signals++;
}

static pd_status catch_signals(pd_server *server, pd_error *err) {
    static const int numbers[] = {SIGTERM, SIGINT};
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < PD_COUNT(numbers); i++) {
        int result = uv_signal_init(&server->loop, &server->signals[i]);
        server->signals[i].data = server;
        if (result == 0) result = uv_signal_start(&server->signals[i], on_signal, numbers[i]);
        if (result != 0) return pd_fail(err, PD_IO, "cannot catch signals: %s", uv_strerror(result));
    }
    return PD_OK;
}

static pd_status open_doors(pd_server *server, pd_error *err) {
    const pd_server_config *config = &server->config;
    PD_TRY(pd_auth_init(&server->front.auth, config->api_keys, config->n_api_keys, err));
    if (config->tls_chain_file)
        PD_TRY(pd_tls_server_context(config->tls_chain_file, config->tls_key_file, &server->net.tls, err));
    PD_TRY(catch_signals(server, err));
    if (config->uds_path) return pd_net_listen_unix(&server->net, config->uds_path, err);
    PD_TRY(pd_net_listen_tcp(&server->net, config->host, config->port, err));
    if (server->net.beyond_loopback && !config->n_api_keys)
        pd_log_warning("no --api-key is set, so anyone who can reach this machine can use the model");
    return PD_OK;
}

pd_status pd_server_new(const pd_server_config *config, pd_server **out, pd_error *err) {
    pd_server *server = calloc(1, sizeof *server);
    if (!server) return pd_fail_no_memory(err);
    if (pd_loop_init(&server->loop, err) != PD_OK) {
        free(server);
        return PD_IO;
    }
    server->config = *config;
    server->grpc = (pd_grpc_services){.loop = &server->loop, .front = &server->front};
    server->front = (pd_front){.limits = config->limits,
                               .allowed_origins = config->allowed_origins,
                               .n_allowed_origins = config->n_allowed_origins,
                               .logs_requests = config->log_requests,
                               .routes = {.refuse = pd_openai_refuse},
                               .grpc = pd_grpc_routes(&server->grpc)};
    pd_net_init(&server->net, &server->loop, &server->front.limits, pd_http_open, &server->front);
    pd_status status = open_doors(server, err);
    if (status == PD_OK)
        *out = server;
    else
        pd_server_free(server);
    return status;
}

static void close_handle(uv_handle_t *handle, void *context) {
    (void)context;
    if (!uv_is_closing(handle)) uv_close(handle, NULL);
}

void pd_server_free(pd_server *server) {
    if (!server) return;
    pd_net_close(&server->net);
    uv_walk(&server->loop, close_handle, NULL);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->loop);
    pd_tls_context_free(server->net.tls);
    pd_auth_free(&server->front.auth);
    free(server);
}

static void watch_engine(pd_server *server) {
    pd_engine_stats stats = pd_engine_get_stats(server->engine);
    bool stuck = pd_engine_is_stuck(&stats, server->config.limits.watchdog_s);
    if (stuck == server->front.stuck) return;
    if (stuck)
        pd_log_error("the engine has work, but no step has ended for %g s: /livez now fails",
                     server->config.limits.watchdog_s);
    else
        pd_log_info("the engine moves again");
    server->front.stuck = stuck;
    pd_grpc_health_changed(&server->grpc);
}

/* The network's timer ends every turn within a fraction of a second, so a caller's condition is never left waiting. */
static void turn(pd_server *server) {
    uv_run(&server->loop, UV_RUN_ONCE);
    if (!server->engine || uv_now(&server->loop) < server->next_watchdog_ms) return;
    server->next_watchdog_ms = uv_now(&server->loop) + WATCHDOG_PERIOD_MS;
    watch_engine(server);
    pd_generator_expire_queued(server->grpc.generator);
}

static void enter_phase(pd_server *server, pd_phase phase) {
    server->front.phase = phase;
    pd_grpc_health_changed(&server->grpc);
}

static void run_loader(void *context) {
    loader *self = context;
    self->status = self->load(self->context, &self->config, &self->error);
    uv_async_send(&self->done);
}

static void on_loaded(uv_async_t *handle) {
    loader *self = handle->data;
    uv_thread_join(&self->thread);
    self->finished = true;
}

static pd_status load_model(pd_server *server, pd_error *err) {
    loader *self = &server->loader;
    int result = uv_async_init(&server->loop, &self->done, on_loaded);
    self->done.data = self;
    if (result == 0) result = uv_thread_create(&self->thread, run_loader, self);
    if (result != 0) return pd_fail(err, PD_IO, "cannot start a thread: %s", uv_strerror(result));
    while (!self->finished && !server->n_signals) turn(server);
    if (!self->finished) return pd_fail(err, PD_CANCELLED, "stopped while the model was loading");
    if (self->status != PD_OK) return pd_fail(err, self->status, "%s", self->error.message);

    self->config.tenant_scopes = server->config.api_keys;
    self->config.n_tenants = server->config.n_api_keys;
    self->config.queue_timeout_s = server->config.limits.queue_timeout_s;
    PD_TRY(pd_generator_new(&server->loop, &self->config, &server->grpc.generator, err));
    server->front.routes = pd_openai_routes(server->grpc.generator);
    server->front.metrics = pd_generator_metrics(server->grpc.generator);
    server->engine = self->config.engine;
    return PD_OK;
}

/* A further signal cuts it short. */
static void drain(pd_server *server, pd_phase phase, uint64_t timeout_ms) {
    enter_phase(server, phase);
    pd_net_drain(&server->net);
    uint64_t end_ms = uv_now(&server->loop) + timeout_ms;
    while (server->front.n_awaited && server->n_signals < 2 && uv_now(&server->loop) < end_ms) turn(server);
    if (server->front.n_awaited) pd_log_warning("breaking off %zu unfinished requests", server->front.n_awaited);
}

static void serve_for(pd_server *server, uint64_t duration_ms) {
    uint64_t end_ms = uv_now(&server->loop) + duration_ms;
    while (server->n_signals < 2 && !pd_engine_failure(server->engine) && uv_now(&server->loop) < end_ms) turn(server);
}

/* HTTP/2 clients are sent away halfway: sooner, they might be routed back here, and later, their last calls would be
 * refused. */
static void take_leave(pd_server *server) {
    double delay_s = server->config.limits.drain_delay_s;
    pd_log_info("no longer ready; new requests are served for another %g s", delay_s);
    enter_phase(server, PD_PHASE_LEAVING);
    serve_for(server, pd_ms_of(delay_s / 2));
    pd_net_drain(&server->net);
    serve_for(server, pd_ms_of(delay_s / 2));
}

static void serve(pd_server *server) {
    enter_phase(server, PD_PHASE_READY);
    pd_log_info("ready");
    while (!server->n_signals && !pd_engine_failure(server->engine)) turn(server);
    if (server->n_signals && server->config.limits.drain_delay_s > 0) take_leave(server);
    if (pd_engine_failure(server->engine)) {
        drain(server, PD_PHASE_FAILED, FAILURE_DRAIN_MS);
    } else {
        pd_log_info("shutting down; %zu running requests have %g s to finish", server->front.n_awaited,
                    server->config.limits.drain_timeout_s);
        drain(server, PD_PHASE_DRAINING, pd_ms_of(server->config.limits.drain_timeout_s));
    }
}

/* With every request gone, the steps in flight are all the work that is left. */
static pd_status wait_for_engine(pd_server *server, pd_error *err) {
    pd_engine *engine = server->engine;
    for (;; uv_sleep(1)) {
        const pd_error *failure = pd_engine_failure(engine);
        if (failure) return pd_fail(err, failure->status, "the engine has failed: %s", failure->message);
        pd_engine_stats stats = pd_engine_get_stats(engine);
        if (!stats.has_work) return PD_OK;
        if (pd_engine_is_stuck(&stats, server->config.limits.watchdog_s))
            return pd_fail(err, PD_TIMEOUT, "the engine is stuck in a step");
    }
}

/* Returns false if an Sdpa pass outlasts them. */
static bool close_doors(pd_server *server) {
    pd_net_stop(&server->net, &(pd_error){PD_UNAVAILABLE, "the server is shutting down"});
    uint64_t end_ms = uv_now(&server->loop) + LAST_WRITES_MS;
    while (server->net.n_conns && uv_now(&server->loop) < end_ms) turn(server);
    pd_net_close(&server->net);
    uv_run(&server->loop, UV_RUN_NOWAIT); /* frees the connections, and with them the last generations */
    bool closed = pd_grpc_close(&server->grpc);
    server->front.metrics = NULL;
    pd_generator_close(server->grpc.generator);
    uv_run(&server->loop, UV_RUN_NOWAIT);
    return closed;
}

pd_status pd_server_run(pd_server *server, pd_server_loader load, void *context, pd_error *err) {
    server->loader = (loader){.load = load, .context = context};
    pd_status status = load_model(server, err);
    if (status == PD_OK) serve(server);
    bool closed = close_doors(server);
    if (status == PD_OK) status = wait_for_engine(server, err);
    if (closed) return status;
    if (status == PD_OK) return pd_fail(err, PD_CANCELLED, "stopped during an Sdpa pass");
    return err->status = PD_TIMEOUT;
}
