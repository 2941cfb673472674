/* The real server on a thread of the test's own process, listening on a Unix socket. One at a time. */
#ifndef PD_TESTS_SERVER_LOCAL_SERVER_H
#define PD_TESTS_SERVER_LOCAL_SERVER_H

#include "server/server.h"

#include <pthread.h>

typedef struct {
    pd_server_config config; /* with a uds_path */
    pd_server_loader load;
    void *context;

    pd_server *server;
    pthread_t thread;
    atomic_bool ended; /* pd_server_run has returned what follows */
    pd_status status;
    pd_error error;
} local_server;

/* Set the first three fields, and zero the rest. Returns the status of pd_server_new. */
pd_status local_server_start(local_server *local);
/* False if the server has ended instead. */
bool local_server_await_ready(local_server *local);
/* Sends SIGTERM, frees the server, and returns the status of pd_server_run. */
pd_status local_server_stop(local_server *local);

#endif
