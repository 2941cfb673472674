#include "proto/openssl.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>

pd_openssl_functions pd_openssl;
static bool is_loaded;

/* The library stays loaded, for it registers exit handlers. Its handle also finds libcrypto's functions. */
static void load(void) {
    void *library = dlopen("libssl.so.3", RTLD_NOW | RTLD_LOCAL);
    if (!library) return;
    is_loaded = true;
#define FIND(name) is_loaded &= (pd_openssl.name = dlsym(library, #name)) != NULL;
    PD_OPENSSL_FUNCTIONS(FIND)
#undef FIND
}

pd_status pd_openssl_load(pd_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return is_loaded ? PD_OK : pd_fail(err, PD_UNSUPPORTED, "TLS needs libssl.so.3: install the package libssl3");
}

const char *pd_openssl_reason(void) {
    unsigned long code = pd_openssl.ERR_get_error();
    pd_openssl.ERR_clear_error();
    if (ERR_SYSTEM_ERROR(code)) return strerror(ERR_GET_REASON(code));
    const char *reason = pd_openssl.ERR_reason_error_string(code);
    return reason ? reason : "OpenSSL names no cause";
}
