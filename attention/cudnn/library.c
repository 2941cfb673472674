#include "attention/cudnn/library.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_IDLE_HANDLES = 16 };

struct pd_cudnn {
    pthread_mutex_t lock;
    cudnnHandle_t idle[MAX_IDLE_HANDLES];
    uint32_t n_idle;

    /* One handle runs all plans. A call holds it only while it queues its kernels. */
    pthread_mutex_t running_lock;
    cudnnHandle_t running;
};

const char *pd_cudnn_name(void) {
    static _Thread_local char name[48];
    size_t version = cudnnGetVersion();
    snprintf(name, sizeof name, "cuDNN %zu.%zu.%zu", version / 10000, version / 100 % 100, version % 100);
    return name;
}

pd_status pd_cudnn_new(pd_cudnn **out, pd_error *err) {
    if (!(*out = malloc(sizeof **out))) return pd_fail_no_memory(err);
    **out = (pd_cudnn){.lock = PTHREAD_MUTEX_INITIALIZER, .running_lock = PTHREAD_MUTEX_INITIALIZER};
    return PD_OK;
}

void pd_cudnn_free(pd_cudnn *cudnn) {
    if (!cudnn) return;
    while (cudnn->n_idle) cudnnDestroy(cudnn->idle[--cudnn->n_idle]);
    if (cudnn->running) cudnnDestroy(cudnn->running);
    free(cudnn);
}

cudnnHandle_t pd_cudnn_take_handle(pd_cudnn *cudnn, pd_desc_set *set) {
    pthread_mutex_lock(&cudnn->lock);
    cudnnHandle_t handle = cudnn->n_idle ? cudnn->idle[--cudnn->n_idle] : NULL;
    pthread_mutex_unlock(&cudnn->lock);
    if (handle || pd_desc_status(set, NULL) != PD_OK) return handle;
    return pd_desc_check(set, cudnnCreate(&handle)) ? handle : NULL;
}

void pd_cudnn_return_handle(pd_cudnn *cudnn, cudnnHandle_t handle) {
    if (!handle) return;
    pthread_mutex_lock(&cudnn->lock);
    const bool has_room = cudnn->n_idle < MAX_IDLE_HANDLES;
    if (has_room) cudnn->idle[cudnn->n_idle++] = handle;
    pthread_mutex_unlock(&cudnn->lock);
    if (!has_room) cudnnDestroy(handle);
}

void pd_cudnn_prepare_to_execute(pd_cudnn *cudnn, pd_desc_set *set) {
    pthread_mutex_lock(&cudnn->running_lock);
    if (!cudnn->running) cudnn->running = pd_cudnn_take_handle(cudnn, set);
    pthread_mutex_unlock(&cudnn->running_lock);
}

void pd_cudnn_execute(pd_cudnn *cudnn, pd_desc_set *set, pd_desc execution, pd_desc pointers, cudaStream_t stream) {
    pthread_mutex_lock(&cudnn->running_lock);
    if (pd_desc_check(set, cudnnSetStream(cudnn->running, stream)))
        pd_desc_check(set, cudnnBackendExecute(cudnn->running, execution, pointers));
    pthread_mutex_unlock(&cudnn->running_lock);
}
