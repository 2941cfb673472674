/* The daemon's front: one port for gRPC and HTTP, from before the model loads until the last reply has drained.
 *
 *   pd_server_new(&config, &server, &err);         binds, so that a port in use fails at once
 *   pd_server_run(server, load, context, &err);    serves until SIGTERM or SIGINT
 *   pd_server_free(server);                        then the caller frees what `load` made
 */
#ifndef PD_SERVER_SERVER_H
#define PD_SERVER_SERVER_H

#include "server/generation/generation.h"
#include "server/limits.h"

typedef struct pd_server pd_server;

/* What it points to is borrowed until pd_server_free. */
typedef struct {
    const char *host;                          /* a name, or an IPv4 or IPv6 address */
    uint16_t port;                             /* 0 picks one */
    const char *uds_path;                      /* if not NULL, listen there instead */
    const char *tls_chain_file, *tls_key_file; /* PEM; both NULL for no TLS */

    const char *const *api_keys; /* none: no key is asked for */
    size_t n_api_keys;
    const char *const *allowed_origins; /* for CORS, such as "https://example.com" or "*"; none: CORS is off */
    size_t n_allowed_origins;
    bool log_requests; /* gives each but the probes a line at the level of information; else that of debugging */

    pd_server_limits limits;
} pd_server_config;

/* 127.0.0.1, port 8000, and the limits of docs/operations.md. */
pd_server_config pd_server_default_config(void);

/* Logs "listening on HOST:PORT", or "listening on unix:PATH". Also raises the process's limit on open files, and makes
 * it ignore SIGPIPE. */
pd_status pd_server_new(const pd_server_config *config, pd_server **out, pd_error *err);

/* Loads the model and starts its engine, on a thread of its own. It fills the zeroed `out`, but for tenant_scopes and
 * n_tenants, which the server sets. The engine needs a tenant for each API key, and at least one. */
typedef pd_status (*pd_server_loader)(void *context, pd_generator_config *out, pd_error *err);

/* Until `load` has returned, /livez answers 200 and all else 503. Then it logs "ready", and serves. It returns
 *   - PD_OK after a signal, once the running requests have finished or the drain timeout has passed;
 *   - PD_CANCELLED after a signal while `load` or a long Sdpa pass was at work. That thread still runs, so the caller
 *     must free nothing and leave with _Exit(0);
 *   - PD_TIMEOUT after a signal, if the watchdog has found the engine stuck, or if the engine failed during such a
 *     pass. Freeing could wait for ever, so the caller must report `err` and leave with _Exit(1);
 *   - the error of `load`, or that of the engine, after every client has been answered.
 * The server lets go of the engine before it returns. Call it once. */
pd_status pd_server_run(pd_server *server, pd_server_loader load, void *context, pd_error *err);

/* Takes NULL. */
void pd_server_free(pd_server *server);

#endif
