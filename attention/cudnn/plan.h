/* cuDNN's execution plans: building, saving, loading and running them. */
#ifndef PD_ATTENTION_CUDNN_PLAN_H
#define PD_ATTENTION_CUDNN_PLAN_H

#include "attention/cudnn/graph.h"
#include "attention/plan_cache.h"

typedef struct pd_cudnn_plan pd_cudnn_plan;

/* A handle serves one thread at a time, so each builder makes its own on first use. Zero-initialise this. */
typedef struct {
    cudnnHandle_t of[PD_PLAN_BUILDERS];
} pd_cudnn_handles;

/* Its plans are pd_cudnn_plan. Borrows the handles, which must outlive them. */
pd_plan_maker pd_cudnn_plan_maker(pd_cudnn_handles *handles);
/* Once the builders are done: the handle that runs plans, on `stream`. */
pd_status pd_cudnn_running_handle(pd_cudnn_handles *handles, cudaStream_t stream, cudnnHandle_t *out, pd_error *err);
void pd_cudnn_handles_free(pd_cudnn_handles *handles);

size_t pd_cudnn_plan_workspace_bytes(const pd_cudnn_plan *plan);
/* `tensors` is indexed by pd_tensor_id, with NULL for those that the plan lacks. */
pd_status pd_cudnn_plan_run(const pd_cudnn_plan *plan, cudnnHandle_t handle,
                            const void *const tensors[PD_FIRST_VIRTUAL_TENSOR], void *workspace, pd_error *err);

#endif
