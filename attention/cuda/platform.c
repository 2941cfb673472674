#include "attention/cuda/platform.h"

#include "attention/cuda/staging.h"
#include "attention/cudnn/library.h"
#include "attention/cudnn/recipe.h"
#include "base/math.h"

#include <stdio.h>
#include <stdlib.h>

enum { DRIVER_API_VERSION = 12080 };
enum { KEPT_POOL_BYTES = 256 << 20 }; /* of workspaces. More goes back to the driver when a stream is waited for */

typedef struct {
    const pd_cuda_platform *platform;
    cudaGraphExec_t graph;
} recording;

pd_status pd_cuda_result(cudaError_t result, const char *doing, pd_error *err) {
    if (result == cudaSuccess) return PD_OK;
    cudaGetLastError();
    const pd_status status = result == cudaErrorMemoryAllocation ? PD_NO_MEMORY : PD_DEVICE;
    return pd_fail(err, status, "the GPU failed while %s: %s", doing, cudaGetErrorString(result));
}

pd_status pd_cuda_find_in_driver(const char *name, void *function, pd_error *err) {
    enum cudaDriverEntryPointQueryResult found;
    const cudaError_t result =
        cudaGetDriverEntryPointByVersion(name, function, DRIVER_API_VERSION, cudaEnableDefault, &found);
    if (result == cudaSuccess && found == cudaDriverEntryPointSuccess) return PD_OK;
    cudaGetLastError();
    return pd_fail(err, PD_UNSUPPORTED, "the driver lacks %s of CUDA 12.8", name);
}

static const pd_cuda_platform *enter(const pd_sdpa_platform *base) {
    pd_cuda_enter((const pd_cuda_platform *)base);
    return (const pd_cuda_platform *)base;
}

static pd_status leave(const pd_cuda_platform *platform, cudaError_t result, const char *doing, pd_error *err) {
    pd_cuda_leave(platform);
    return pd_cuda_result(result, doing, err);
}

/* ---------------------------------------------------------------- memory and streams */

static pd_status allocate(pd_sdpa_platform *base, size_t bytes, void **out, pd_error *err) {
    const pd_cuda_platform *platform = enter(base);
    return leave(platform, cudaMalloc(out, PD_MAX(bytes, 1)), "allocating", err);
}

static void release(pd_sdpa_platform *base, void *memory) {
    const pd_cuda_platform *platform = enter(base);
    leave(platform, cudaFree(memory), "freeing", NULL);
}

static pd_status borrow(pd_sdpa_platform *base, size_t bytes, pd_sdpa_stream stream, void **out, pd_error *err) {
    const pd_cuda_platform *platform = enter(base);
    return leave(platform, cudaMallocFromPoolAsync(out, bytes, platform->pool, stream), "taking a workspace", err);
}

static void give_back(pd_sdpa_platform *base, void *memory, pd_sdpa_stream stream) {
    const pd_cuda_platform *platform = enter(base);
    leave(platform, cudaFreeAsync(memory, stream), "freeing", NULL);
}

static pd_status copy(pd_sdpa_platform *base, void *to, const void *from, size_t bytes, pd_sdpa_stream stream,
                      pd_error *err) {
    const pd_cuda_platform *platform = enter(base);
    cudaError_t result = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
    return leave(platform, result ? result : cudaStreamSynchronize(stream), "copying", err);
}

static pd_status synchronize(pd_sdpa_platform *base, pd_sdpa_stream stream, pd_error *err) {
    const pd_cuda_platform *platform = enter(base);
    return leave(platform, cudaStreamSynchronize(stream), "running", err);
}

static pd_status split_qkv(pd_sdpa_platform *base, const pd_sdpa_qkv_split *split, pd_sdpa_stream stream,
                           pd_error *err) {
    const pd_cuda_platform *platform = enter(base);
    return leave(platform, pd_split_projection(split, stream), "splitting a projection", err);
}

/* ---------------------------------------------------------------- graphs */

static pd_status capture(pd_sdpa_work work, cudaGraph_t *out, pd_error *err) {
    cudaStream_t stream;
    PD_TRY(pd_cuda_result(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "capturing", err));
    pd_status status = pd_cuda_result(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing", err);
    if (status == PD_OK) {
        status = work.queue(work.context, stream, err);
        const pd_status ending = pd_cuda_result(cudaStreamEndCapture(stream, out), "capturing", status ? NULL : err);
        if (status == PD_OK) status = ending;
    }
    cudaStreamDestroy(stream);
    return status;
}

/* Other optional arguments can mean other kernels, which an update cannot bring in. */
static pd_status instantiate(recording *r, cudaGraph_t captured, pd_error *err) {
    if (r->graph && cudaGraphExecUpdate(r->graph, captured, &(cudaGraphExecUpdateResultInfo){0}) == cudaSuccess)
        return PD_OK;
    cudaGetLastError();
    cudaGraphExec_t fresh;
    PD_TRY(pd_cuda_result(cudaGraphInstantiate(&fresh, captured, 0), "building a graph", err));
    if (r->graph) cudaGraphExecDestroy(r->graph);
    r->graph = fresh;
    return PD_OK;
}

static pd_status record(pd_sdpa_platform *base, pd_sdpa_work work, void **out, pd_error *err) {
    if (!*out && !(*out = calloc(1, sizeof(recording)))) return pd_fail_no_memory(err);
    recording *r = *out;
    r->platform = enter(base);
    cudaGraph_t captured = NULL;
    pd_status status = capture(work, &captured, err);
    if (status == PD_OK) status = instantiate(r, captured, err);
    if (captured) cudaGraphDestroy(captured);
    pd_cuda_leave(r->platform);
    return status;
}

static pd_status replay(void *recorded, pd_sdpa_stream stream, pd_error *err) {
    const recording *r = recorded;
    pd_cuda_enter(r->platform);
    return leave(r->platform, cudaGraphLaunch(r->graph, stream), "launching a graph", err);
}

static void free_recording(void *recorded) {
    recording *r = recorded;
    pd_cuda_enter(r->platform);
    leave(r->platform, r->graph ? cudaGraphExecDestroy(r->graph) : cudaSuccess, "freeing", NULL);
    free(r);
}

/* ---------------------------------------------------------------- life */

static void close_platform(pd_sdpa_platform *base) {
    const pd_cuda_platform *platform = enter(base);
    pd_cudnn_free(platform->cudnn);
    pd_partitions_free(platform->partitions);
    leave(platform, platform->pool ? cudaMemPoolDestroy(platform->pool) : cudaSuccess, "closing", NULL);
    free(base);
}

/* One of the device's own streams leads to its context from any thread. */
static pd_status find_context(pd_cuda_platform *platform, pd_error *err) {
    PFN_cuStreamGetCtx_v12050 context_of;
    CUgreenCtx green;
    PD_TRY(pd_cuda_find_in_driver("cuCtxPushCurrent", &platform->push_context, err));
    PD_TRY(pd_cuda_find_in_driver("cuCtxPopCurrent", &platform->pop_context, err));
    PD_TRY(pd_cuda_find_in_driver("cuStreamGetCtx", &context_of, err));
    if (context_of(platform->cuda->streams[PD_STREAM_SAVE], &platform->context, &green) == CUDA_SUCCESS) return PD_OK;
    return pd_fail(err, PD_DEVICE, "the GPU has no context");
}

static pd_status make_pool(pd_cuda_platform *platform, pd_error *err) {
    struct cudaMemPoolProps kind = {.allocType = cudaMemAllocationTypePinned,
                                    .location.type = cudaMemLocationTypeDevice};
    uint64_t kept_bytes = KEPT_POOL_BYTES;
    pd_cuda_enter(platform);
    cudaError_t result = cudaGetDevice(&kind.location.id);
    if (!result) result = cudaMemPoolCreate(&platform->pool, &kind);
    if (!result) result = cudaMemPoolSetAttribute(platform->pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes);
    return leave(platform, result, "making a memory pool", err);
}

pd_status pd_cuda_sdpa_open(pd_device *device, pd_sdpa_platform **out, pd_error *err) {
    static const pd_sdpa_platform_ops ops = {.close = close_platform,
                                             .alloc = allocate,
                                             .free = release,
                                             .borrow = borrow,
                                             .give_back = give_back,
                                             .copy = copy,
                                             .synchronize = synchronize,
                                             .split_qkv = split_qkv,
                                             .record = record,
                                             .replay = replay,
                                             .free_recording = free_recording};
    pd_cuda_platform found = {.base = {.ops = &ops, .backends = {&pd_cudnn_backend}}, .cuda = pd_cuda_of(device)};
    PD_TRY(find_context(&found, err));
    snprintf(found.base.identity, sizeof found.base.identity, "%.100s, %s, recipe %d", device->description,
             pd_cudnn_name(), PD_CUDNN_RECIPE_VERSION);
    pd_cuda_platform *platform = malloc(sizeof *platform);
    if (!platform) return pd_fail_no_memory(err);
    *platform = found;
    pd_status status = make_pool(platform, err);
    if (status == PD_OK) status = pd_partitions_new(&platform->partitions, err);
    if (status == PD_OK) status = pd_cudnn_new(&platform->cudnn, err);
    if (status == PD_OK)
        *out = &platform->base;
    else
        close_platform(&platform->base);
    return status;
}
