/* cuDNN as one platform holds it: its handles, each of which serves one thread at a time. */
#ifndef PD_ATTENTION_CUDNN_LIBRARY_H
#define PD_ATTENTION_CUDNN_LIBRARY_H

#include "attention/cudnn/descriptors.h"
#include "attention/sdpa/backend.h"

typedef struct pd_cudnn pd_cudnn;

extern const pd_sdpa_backend_ops pd_cudnn_backend;

/* With the version that was loaded, which need not be the one that we were built against. */
const char *pd_cudnn_name(void);

/* Starts nothing: handles are made when they are first needed. */
pd_status pd_cudnn_new(pd_cudnn **out, pd_error *err);
void pd_cudnn_free(pd_cudnn *cudnn);

/* For describing, building and loading. NULL after a failure, which goes to `set`. */
cudnnHandle_t pd_cudnn_take_handle(pd_cudnn *cudnn, pd_desc_set *set);
void pd_cudnn_return_handle(pd_cudnn *cudnn, cudnnHandle_t handle);

/* Comes before the first execution, which then has nothing to allocate. */
void pd_cudnn_prepare_to_execute(pd_cudnn *cudnn, pd_desc_set *set);
void pd_cudnn_execute(pd_cudnn *cudnn, pd_desc_set *set, pd_desc execution, pd_desc pointers, cudaStream_t stream);

#endif
