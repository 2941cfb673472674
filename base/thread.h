#ifndef PD_BASE_THREAD_H
#define PD_BASE_THREAD_H

#include "base/status.h"

#include <pthread.h>

/* Starts a background thread that takes no signal but its own faults. `name` has at most 15 characters. */
pd_status pd_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context, pd_error *err);

#endif
