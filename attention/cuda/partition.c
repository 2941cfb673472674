#include "attention/cuda/partition.h"

#include "attention/cuda/platform.h"
#include "base/math.h"

#include <pthread.h>
#include <stdlib.h>

enum { MAX_GROUPS = 64 };

struct pd_partition {
    CUgreenCtx context; /* NULL until it is needed */
    PFN_cuGreenCtxStreamCreate_v12050 new_stream;
    PFN_cuGreenCtxDestroy_v12040 destroy;
};

struct pd_partitions {
    pthread_mutex_t lock;
    pd_partition by_groups[MAX_GROUPS + 1];
};

pd_status pd_partitions_new(pd_partitions **out, pd_error *err) {
    if (!(*out = malloc(sizeof **out))) return pd_fail_no_memory(err);
    **out = (pd_partitions){.lock = PTHREAD_MUTEX_INITIALIZER};
    return PD_OK;
}

void pd_partitions_free(pd_partitions *partitions) {
    for (int i = 0; partitions && i <= MAX_GROUPS; i++)
        if (partitions->by_groups[i].context) partitions->by_groups[i].destroy(partitions->by_groups[i].context);
    free(partitions);
}

static pd_status create(pd_partition *partition, uint32_t n_sms, pd_error *err) {
    PFN_cuCtxGetDevice_v2000 current_gpu;
    PFN_cuDeviceGetDevResource_v12040 resources_of;
    PFN_cuDevSmResourceSplitByCount_v12040 split;
    PFN_cuDevResourceGenerateDesc_v12040 describe;
    PFN_cuGreenCtxCreate_v12040 new_context;
    PD_TRY(pd_cuda_find_in_driver("cuCtxGetDevice", &current_gpu, err));
    PD_TRY(pd_cuda_find_in_driver("cuDeviceGetDevResource", &resources_of, err));
    PD_TRY(pd_cuda_find_in_driver("cuDevSmResourceSplitByCount", &split, err));
    PD_TRY(pd_cuda_find_in_driver("cuDevResourceGenerateDesc", &describe, err));
    PD_TRY(pd_cuda_find_in_driver("cuGreenCtxCreate", &new_context, err));
    PD_TRY(pd_cuda_find_in_driver("cuGreenCtxStreamCreate", &partition->new_stream, err));
    PD_TRY(pd_cuda_find_in_driver("cuGreenCtxDestroy", &partition->destroy, err));
    CUdevice gpu;
    CUdevResource all = {0}, some = {0};
    CUdevResourceDesc wanted;
    CUgreenCtx context;
    unsigned n_parts = 1;
    if (current_gpu(&gpu) || resources_of(gpu, &all, CU_DEV_RESOURCE_TYPE_SM) ||
        split(&some, &n_parts, &all, NULL, 0, n_sms) || n_parts == 0 || some.sm.smCount > n_sms ||
        describe(&wanted, &some, 1) || new_context(&context, wanted, gpu, CU_GREEN_CTX_DEFAULT_STREAM))
        return pd_fail(err, PD_UNSUPPORTED, "the driver cannot set %u SMs apart", n_sms);
    partition->context = context;
    return PD_OK;
}

pd_status pd_partition_within(pd_partitions *partitions, uint32_t sm_limit, const pd_partition **out, pd_error *err) {
    const uint32_t n_groups = PD_MIN(sm_limit / PD_SMS_PER_GROUP, MAX_GROUPS);
    if (n_groups == 0) return pd_fail(err, PD_UNSUPPORTED, "sm_limit must be at least %d", PD_SMS_PER_GROUP);
    pd_partition *partition = &partitions->by_groups[n_groups];
    pthread_mutex_lock(&partitions->lock);
    pd_status status = partition->context ? PD_OK : create(partition, n_groups * PD_SMS_PER_GROUP, err);
    pthread_mutex_unlock(&partitions->lock);
    *out = partition;
    return status;
}

static pd_status follow(cudaStream_t later, cudaStream_t earlier, pd_error *err) {
    cudaEvent_t event;
    PD_TRY(pd_cuda_result(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "ordering streams", err));
    cudaError_t result = cudaEventRecord(event, earlier);
    if (!result) result = cudaStreamWaitEvent(later, event, 0);
    cudaEventDestroy(event);
    return pd_cuda_result(result, "ordering streams", err);
}

/* Each call has a stream of its own, since one that joins a capture stays in it until that ends. */
pd_status pd_partition_queue(const pd_partition *partition, pd_sdpa_work work, pd_sdpa_stream stream, pd_error *err) {
    cudaStream_t own;
    if (partition->new_stream(&own, partition->context, CU_STREAM_NON_BLOCKING, 0) != CUDA_SUCCESS)
        return pd_fail(err, PD_DEVICE, "the GPU failed while making a stream");
    pd_status status = follow(own, stream, err);
    if (status == PD_OK) {
        status = work.queue(work.context, own, err);
        const pd_status joining = follow(stream, own, status ? NULL : err);
        if (status == PD_OK) status = joining;
    }
    cudaStreamDestroy(own);
    return status;
}
