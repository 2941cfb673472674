#include "base/thread.h"

#include "base/math.h"

#include <signal.h>
#include <string.h>

pd_status pd_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context, pd_error *err) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
    sigset_t blocked, former;
    sigfillset(&blocked);
    for (size_t i = 0; i < PD_COUNT(faults); i++) sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &former);
    int cause = pthread_create(thread, NULL, run, context);
    pthread_sigmask(SIG_SETMASK, &former, NULL);
    if (cause) return pd_fail(err, PD_NO_MEMORY, "cannot start the thread %s: %s", name, strerror(cause));
    pthread_setname_np(*thread, name);
    return PD_OK;
}
