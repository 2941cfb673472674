#include "server/net/loop.h"

#include "base/log.h"

#include <stdlib.h>
#include <unistd.h>

enum { PATIENCE_MS = 1000 };

/* libuv reallocates to grow its table of descriptors, and aborts without a word if that fails. */
static void *reallocate_or_exit(void *old, size_t size) {
    for (int ms = 0; ms < PATIENCE_MS; ms++, uv_sleep(1)) {
        void *grown = realloc(old, size);
        if (grown) return grown;
    }
    pd_log_error("out of memory for the event loop");
    _exit(EXIT_FAILURE);
}

static void replace_allocator(void) { uv_replace_allocator(malloc, reallocate_or_exit, calloc, free); }

pd_status pd_loop_init(uv_loop_t *loop, pd_error *err) {
    static uv_once_t once = UV_ONCE_INIT;
    uv_once(&once, replace_allocator);
    const int result = uv_loop_init(loop);
    return result == 0 ? PD_OK : pd_fail(err, PD_IO, "cannot start the event loop: %s", uv_strerror(result));
}
