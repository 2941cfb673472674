/* One execution: our kernels before cuDNN's, cuDNN's, and ours after them. */
#ifndef PD_ATTENTION_CUDNN_EXECUTE_H
#define PD_ATTENTION_CUDNN_EXECUTE_H

#include "attention/cudnn/library.h"
#include "attention/cudnn/recipe.h"

/* The workspace holds what the recipe stages, then what cuDNN asked for. */
pd_status pd_cudnn_run(pd_cudnn *cudnn, const pd_recipe *recipe, pd_desc execution, const pd_sdpa_args *args,
                       void *workspace, cudaStream_t stream, pd_error *err);

#endif
