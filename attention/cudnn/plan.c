/* No kernel cache is attached to a plan: one shared between paged plans of different shapes gives wrong results. */
#include "attention/cudnn/plan.h"

#include "base/math.h"

#include <stdlib.h>

enum { MAX_CANDIDATES = 4 };

struct pd_cudnn_plan {
    pd_desc_set set;
    pd_desc execution;
    int64_t workspace_bytes;
};

static void free_plan(void *plan) {
    pd_desc_set_free(&((pd_cudnn_plan *)plan)->set);
    free(plan);
}

static cudnnHandle_t handle_of(pd_desc_set *set, pd_cudnn_handles *handles, uint32_t builder) {
    cudnnHandle_t fresh = NULL;
    if (!handles->of[builder] && pd_desc_check(set, cudnnCreate(&fresh))) handles->of[builder] = fresh;
    return handles->of[builder];
}

static pd_desc new_execution(pd_desc_set *set, cudnnHandle_t handle) {
    pd_desc execution = pd_desc_new(set, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    pd_desc_put(set, execution, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &handle);
    return execution;
}

/* The first of the heuristic's engines that compiles. */
static pd_desc compile(pd_desc_set *set, cudnnHandle_t handle, pd_desc graph) {
    const cudnnBackendHeurMode_t mode = CUDNN_HEUR_MODE_A;
    pd_desc heuristic = pd_desc_new(set, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR), candidates[MAX_CANDIDATES];
    pd_desc_link(set, heuristic, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
    pd_desc_put(set, heuristic, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode);
    for (int i = 0; i < MAX_CANDIDATES; i++) candidates[i] = pd_desc_new(set, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    int64_t found = pd_desc_get(set, pd_desc_finish(set, heuristic), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                CUDNN_TYPE_BACKEND_DESCRIPTOR, MAX_CANDIDATES, candidates);
    if (found == 0) pd_desc_check(set, CUDNN_STATUS_NOT_SUPPORTED_GRAPH_PATTERN);
    for (int64_t i = 0; i < PD_MIN(found, MAX_CANDIDATES); i++) {
        set->failure.status = PD_OK;
        pd_desc execution = new_execution(set, handle);
        pd_desc_link(set, execution, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, candidates[i]);
        if (pd_desc_finish(set, execution)) return execution;
    }
    return NULL;
}

/* Hands the plan over, or frees it. */
static pd_status deliver(pd_cudnn_plan *plan, void **out, pd_error *err) {
    pd_desc_get(&plan->set, plan->execution, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
                &plan->workspace_bytes);
    pd_status status = pd_desc_status(&plan->set, err);
    if (status == PD_OK)
        *out = plan;
    else
        free_plan(plan);
    return status;
}

static pd_status build(void *handles, uint32_t builder, const pd_plan_key *key, void **out, pd_error *err) {
    pd_cudnn_plan *plan = calloc(1, sizeof *plan);
    if (!plan) return pd_fail_no_memory(err);
    cudnnHandle_t handle = handle_of(&plan->set, handles, builder);
    plan->execution = compile(&plan->set, handle, pd_cudnn_describe(&plan->set, handle, key));
    pd_status status = deliver(plan, out, err);
    if (status != PD_OK)
        pd_error_prefix(err, "cuDNN has no plan for %u x %u queries of head size %u", key->max_seqs, key->max_queries,
                        key->head_dim);
    return status;
}

static pd_status load(void *handles, uint32_t builder, pd_str saved, void **out, pd_error *err) {
    pd_cudnn_plan *plan = calloc(1, sizeof *plan);
    if (!plan) return pd_fail_no_memory(err);
    pd_desc execution = new_execution(&plan->set, handle_of(&plan->set, handles, builder));
    pd_desc_put(&plan->set, execution, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                (int64_t)saved.size, saved.data);
    plan->execution = pd_desc_finish(&plan->set, execution);
    return deliver(plan, out, err);
}

static pd_status save(void *plan, pd_buf *out, pd_error *err) {
    pd_desc execution = ((pd_cudnn_plan *)plan)->execution;
    pd_desc_set set = {0};
    int64_t size =
        pd_desc_get(&set, execution, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, 0, NULL);
    char *json = pd_buf_extend(out, (size_t)size);
    if (!json) return pd_fail_no_memory(err);
    pd_desc_get(&set, execution, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, size, json);
    return pd_desc_status(&set, err);
}

pd_plan_maker pd_cudnn_plan_maker(pd_cudnn_handles *handles) {
    return (pd_plan_maker){handles, build, load, save, free_plan};
}

pd_status pd_cudnn_running_handle(pd_cudnn_handles *handles, cudaStream_t stream, cudnnHandle_t *out, pd_error *err) {
    pd_desc_set set = {0};
    *out = handle_of(&set, handles, 0);
    if (*out) pd_desc_check(&set, cudnnSetStream(*out, stream));
    return pd_desc_status(&set, err);
}

void pd_cudnn_handles_free(pd_cudnn_handles *handles) {
    for (int i = 0; i < PD_PLAN_BUILDERS; i++)
        if (handles->of[i]) cudnnDestroy(handles->of[i]);
}

size_t pd_cudnn_plan_workspace_bytes(const pd_cudnn_plan *plan) { return (size_t)plan->workspace_bytes; }

pd_status pd_cudnn_plan_run(const pd_cudnn_plan *plan, cudnnHandle_t handle,
                            const void *const tensors[PD_FIRST_VIRTUAL_TENSOR], void *workspace, pd_error *err) {
    int64_t ids[PD_FIRST_VIRTUAL_TENSOR], count = 0;
    const void *pointers[PD_FIRST_VIRTUAL_TENSOR];
    for (int64_t id = PD_TENSOR_Q; id < PD_FIRST_VIRTUAL_TENSOR; id++)
        if (tensors[id]) ids[count] = id, pointers[count++] = tensors[id];
    pd_desc_set set = {0};
    pd_desc pack = pd_desc_new(&set, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pd_desc_put(&set, pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, ids);
    pd_desc_put(&set, pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count, pointers);
    pd_desc_put(&set, pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace);
    if (pd_desc_finish(&set, pack)) pd_desc_check(&set, cudnnBackendExecute(handle, plan->execution, pack));
    pd_desc_set_free(&set);
    return pd_desc_status(&set, err);
}
