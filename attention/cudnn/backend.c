/* cuDNN as a back end of the attention library: describing, building, saving and loading.
 *
 * No plan gets cuDNN's kernel cache, even for dynamic_shapes. In 9.19 an attention kernel from that cache computes with
 * the sizes of the plan that put it there, and 9.14 has no attention engine for such graphs. */
#include "attention/cuda/platform.h"
#include "attention/cudnn/engines.h"
#include "attention/cudnn/execute.h"
#include "attention/cudnn/graph.h"

#include <stdlib.h>

typedef struct {
    const pd_cuda_platform *platform;
    const pd_partition *partition; /* NULL for the whole GPU */
    pd_recipe recipe;
    pd_desc_set set;
    pd_desc configs[PD_SDPA_MAX_ENGINES];
} graph;

typedef struct {
    const pd_cuda_platform *platform;
    const pd_partition *partition;
    pd_recipe recipe;
    pd_desc_set set;
    pd_desc execution;
    int64_t own_workspace_bytes; /* cuDNN's */
} kernel;

static cudnnHandle_t enter(const pd_cuda_platform *platform, pd_desc_set *set) {
    pd_cuda_enter(platform);
    return pd_cudnn_take_handle(platform->cudnn, set);
}

static pd_status admit(const pd_cuda_platform *platform, const pd_sdpa_desc *desc, const pd_partition **partition,
                       pd_error *err) {
    PD_TRY(pd_cudnn_check(desc, platform->cuda->capability, err));
    if (!desc->sm_limit || (uint32_t)desc->sm_limit >= platform->cuda->n_sms) return PD_OK;
    pd_cuda_enter(platform);
    pd_status status = pd_partition_within(platform->partitions, (uint32_t)desc->sm_limit, partition, err);
    pd_cuda_leave(platform);
    return status;
}

/* ---------------------------------------------------------------- graphs */

static void free_graph(void *described) {
    pd_desc_set_free(&((graph *)described)->set);
    free(described);
}

static pd_status describe(pd_sdpa_platform *base, const pd_sdpa_desc *desc, uint32_t heuristics, void **out,
                          pd_sdpa_engine engines[PD_SDPA_MAX_ENGINES], uint32_t *n_engines, pd_error *err) {
    const pd_cuda_platform *platform = (const pd_cuda_platform *)base;
    const pd_partition *partition = NULL;
    PD_TRY(admit(platform, desc, &partition, err));
    graph *g = calloc(1, sizeof *g);
    if (!g) return pd_fail_no_memory(err);
    g->platform = platform;
    g->partition = partition;
    pd_recipe_make(&g->recipe, desc, platform->cuda->capability);
    cudnnHandle_t handle = enter(platform, &g->set);
    pd_desc operations = pd_cudnn_graph(&g->set, handle, &g->recipe);
    *n_engines = pd_cudnn_list_engines(&g->set, operations, heuristics, desc->deterministic, g->configs, engines);
    pd_cudnn_return_handle(platform->cudnn, handle);
    pd_cuda_leave(platform);
    for (pd_sdpa_engine *engine = engines; engine < engines + *n_engines; engine++) {
        engine->workspace_bytes += g->recipe.staged_bytes;
        if (g->recipe.sums_atomically) engine->notes |= PD_SDPA_NOTE_NONDETERMINISTIC;
    }
    pd_status status = pd_desc_status(&g->set, err);
    if (status == PD_OK)
        *out = g;
    else
        free_graph(g);
    return status;
}

/* ---------------------------------------------------------------- kernels */

static void free_kernel(void *built) {
    kernel *k = built;
    pd_cuda_enter(k->platform);
    pd_desc_set_free(&k->set);
    pd_cuda_leave(k->platform);
    free(k);
}

static cudnnHandle_t start_kernel(kernel *k) {
    cudnnHandle_t handle = enter(k->platform, &k->set);
    k->execution = pd_desc_new(&k->set, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    pd_desc_put(&k->set, k->execution, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &handle);
    return handle;
}

/* Hands the kernel over, or frees it. */
static pd_status finish_kernel(kernel *k, cudnnHandle_t handle, void **out, pd_error *err) {
    pd_desc_get(&k->set, pd_desc_finish(&k->set, k->execution), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                CUDNN_TYPE_INT64, 1, &k->own_workspace_bytes);
    pd_cudnn_return_handle(k->platform->cudnn, handle);
    pd_cudnn_prepare_to_execute(k->platform->cudnn, &k->set);
    pd_cuda_leave(k->platform);
    pd_status status = pd_desc_status(&k->set, err);
    if (status == PD_OK)
        *out = k;
    else
        free_kernel(k);
    return status;
}

static pd_status build(void *described, uint32_t engine, void **out, pd_error *err) {
    const graph *g = described;
    kernel *k = malloc(sizeof *k);
    if (!k) return pd_fail_no_memory(err);
    *k = (kernel){.platform = g->platform, .partition = g->partition, .recipe = g->recipe};
    cudnnHandle_t handle = start_kernel(k);
    pd_desc_link(&k->set, k->execution, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, g->configs[engine]);
    return finish_kernel(k, handle, out, err);
}

static pd_status load(pd_sdpa_platform *base, const pd_sdpa_desc *desc, pd_str saved, void **out, pd_error *err) {
    const pd_cuda_platform *platform = (const pd_cuda_platform *)base;
    const pd_partition *partition = NULL;
    PD_TRY(admit(platform, desc, &partition, err));
    kernel *k = calloc(1, sizeof *k);
    if (!k) return pd_fail_no_memory(err);
    k->platform = platform;
    k->partition = partition;
    pd_recipe_make(&k->recipe, desc, platform->cuda->capability);
    cudnnHandle_t handle = start_kernel(k);
    pd_desc_put(&k->set, k->execution, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                (int64_t)saved.size, saved.data);
    return finish_kernel(k, handle, out, err);
}

static pd_status save(const void *built, pd_buf *out, pd_error *err) {
    const kernel *k = built;
    pd_desc_set set = {0};
    int64_t size =
        pd_desc_get(&set, k->execution, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, 0, NULL);
    char *json = pd_buf_extend(out, (size_t)size);
    if (!json) return pd_fail_no_memory(err);
    pd_desc_get(&set, k->execution, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, size, json);
    return pd_desc_status(&set, err);
}

static size_t workspace_bytes(const void *built) {
    const kernel *k = built;
    return k->recipe.staged_bytes + (size_t)k->own_workspace_bytes;
}

typedef struct {
    const kernel *kernel;
    const pd_sdpa_args *args;
    void *workspace;
} call;

static pd_status queue_call(void *context, pd_sdpa_stream stream, pd_error *err) {
    const call *c = context;
    const kernel *k = c->kernel;
    return pd_cudnn_run(k->platform->cudnn, &k->recipe, k->execution, c->args, c->workspace, stream, err);
}

static pd_status execute(const void *built, const pd_sdpa_args *args, void *workspace, pd_sdpa_stream stream,
                         pd_error *err) {
    const kernel *k = built;
    pd_cuda_enter(k->platform);
    call c = {k, args, workspace};
    pd_status status = k->partition ? pd_partition_queue(k->partition, (pd_sdpa_work){queue_call, &c}, stream, err)
                                    : queue_call(&c, stream, err);
    pd_cuda_leave(k->platform);
    return status;
}

const pd_sdpa_backend_ops pd_cudnn_backend = {.id = PD_SDPA_CUDNN,
                                              .compiles = true,
                                              .describe = describe,
                                              .free_graph = free_graph,
                                              .build = build,
                                              .save = save,
                                              .load = load,
                                              .free_kernel = free_kernel,
                                              .workspace_bytes = workspace_bytes,
                                              .execute = execute};
