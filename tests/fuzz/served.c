#include "tests/fuzz/fuzz.h"
#include "tests/server/counting_model.h"
#include "tests/server/local_server.h"

#include <stdlib.h>

static counting_model model;
static local_server local;
static char socket_path[64];

static void stop(void) {
    PD_ASSERT(local_server_stop(&local) == PD_OK);
    PD_ASSERT(pd_engine_get_stats(model.engine).n_held_pages == 0);
    counting_model_free(&model);
}

const char *fuzz_server(void) {
    static const char *const origins[] = {"http://a"};
    if (!*socket_path) {
        snprintf(socket_path, sizeof socket_path, "%s/socket", fuzz_folder());
        local = (local_server){.config = pd_server_default_config(), .load = counting_model_load, .context = &model};
        local.config.uds_path = socket_path;
        local.config.allowed_origins = origins;
        local.config.n_allowed_origins = 1;
        /* Within the reach of a small input. */
        local.config.limits.max_streams = 4;
        local.config.limits.max_header_bytes = 1 << 10;
        local.config.limits.max_body_bytes = 6 << 10;
        PD_ASSERT(local_server_start(&local) == PD_OK && local_server_await_ready(&local));
        atexit(stop);
    }
    PD_ASSERT(!local.ended);
    return socket_path;
}
