#include "attention/cudnn/library.h"

#include "attention/cudnn/graph.h"
#include "attention/sdpa/desc.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_IDLE_HANDLES = 16, MAX_KERNEL_CACHES = 64 };

struct pd_cudnn {
    pthread_mutex_t lock;
    cudnnHandle_t idle[MAX_IDLE_HANDLES];
    uint32_t n_idle, n_caches;
    pd_kernel_cache *caches;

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

static void free_cache(pd_kernel_cache *cache) {
    pd_desc_set_free(&cache->set);
    free(cache);
}

void pd_cudnn_free(pd_cudnn *cudnn) {
    if (!cudnn) return;
    for (pd_kernel_cache *cache = cudnn->caches, *next; cache; cache = next) {
        next = cache->next;
        free_cache(cache);
    }
    while (cudnn->n_idle) cudnnDestroy(cudnn->idle[--cudnn->n_idle]);
    if (cudnn->running) cudnnDestroy(cudnn->running);
    free(cudnn);
}

/* ---------------------------------------------------------------- handles */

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

/* ---------------------------------------------------------------- kernel caches */

static pd_sdpa_desc family_of(pd_sdpa_desc d) {
    d.batch = d.q_len = d.kv_len = d.max_total_q = d.max_total_kv = 0;
    d.q_strides = d.k_strides = d.v_strides = d.o_strides = d.stats_strides = (pd_sdpa_strides){0};
    d.dq_strides = d.dk_strides = d.dv_strides = d.do_strides = (pd_sdpa_strides){0};
    return d;
}

static pd_kernel_cache *add_cache(pd_cudnn *cudnn, cudnnHandle_t handle, const pd_recipe *recipe) {
    pd_kernel_cache *cache = cudnn->n_caches < MAX_KERNEL_CACHES ? malloc(sizeof *cache) : NULL;
    if (!cache) return NULL;
    *cache = (pd_kernel_cache){family_of(recipe->desc), .lock = PTHREAD_MUTEX_INITIALIZER, .next = cudnn->caches};
    pd_desc graph = pd_cudnn_graph(&cache->set, handle, recipe, true);
    cache->desc = pd_desc_new(&cache->set, CUDNN_BACKEND_KERNEL_CACHE_DESCRIPTOR);
    pd_desc_link(&cache->set, cache->desc, CUDNN_ATTR_KERNEL_CACHE_OPERATION_GRAPH, graph);
    if (!pd_desc_finish(&cache->set, cache->desc)) {
        free_cache(cache);
        return NULL;
    }
    cudnn->n_caches++;
    return cudnn->caches = cache;
}

pd_kernel_cache *pd_cudnn_kernel_cache(pd_cudnn *cudnn, cudnnHandle_t handle, const pd_recipe *recipe) {
    if (!recipe->shares_kernels) return NULL;
    const pd_sdpa_desc family = family_of(recipe->desc);
    pthread_mutex_lock(&cudnn->lock);
    pd_kernel_cache *cache = cudnn->caches;
    while (cache && !pd_sdpa_same(&cache->family, &family)) cache = cache->next;
    if (!cache) cache = add_cache(cudnn, handle, recipe);
    pthread_mutex_unlock(&cudnn->lock);
    return cache;
}
