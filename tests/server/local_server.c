#include "tests/server/local_server.h"

#include "tests/server/wire.h"

#include <signal.h>
#include <unistd.h>

static void *run(void *context) {
    local_server *local = context;
    local->status = pd_server_run(local->server, local->load, local->context, &local->error);
    local->ended = true;
    return NULL;
}

pd_status local_server_start(local_server *local) {
    PD_TRY(pd_server_new(&local->config, &local->server, &local->error));
    PD_ASSERT(pthread_create(&local->thread, NULL, run, local) == 0);
    return PD_OK;
}

bool local_server_await_ready(local_server *local) {
    for (; !local->ended; usleep(1000)) {
        wire_reply reply = wire_http(local->config.uds_path, "/health", (pd_str){0});
        pd_buf_free(&reply.body);
        if (reply.status == 200) return true;
    }
    return false;
}

pd_status local_server_stop(local_server *local) {
    raise(SIGTERM);
    pthread_join(local->thread, NULL);
    pd_server_free(local->server);
    return local->status;
}
