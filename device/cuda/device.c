/* The CUDA device: opening it, its streams, events and graphs, and its table of operations. */
#include "base/math.h"
#include "device/cuda/blas.h"
#include "device/cuda/experts.h"
#include "device/cuda/kernels.h"
#include "device/cuda/linear.h"
#include "device/cuda/weight_queue.h"
#include "device/cuda/weights.h"
#include "device/module.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OLDEST_CAPABILITY = 80, TENSOR_MAP_API_VERSION = 12000 };
/* Beyond this, a copy engine is faster than a kernel's reads across the bus. */
enum { SMALL_COPY_BYTES = 4 << 20 };

PD_CUDA_EXPORT pd_cuda_open_fn pd_cuda_open;

static void close_device(pd_device *device) {
    cudaDeviceSynchronize();
    pd_cuda_release_all(pd_cuda_of(device));
    pd_buf_free(&pd_cuda_of(device)->pending_loads);
    free(device);
}

static void memory(pd_device *device, uint64_t *free_bytes, uint64_t *total_bytes) {
    size_t available = 0, total = 0;
    pd_cuda_check(pd_cuda_of(device), cudaMemGetInfo(&available, &total), "measuring its memory");
    *free_bytes = available;
    *total_bytes = total;
}

static pd_status reserve(pd_device *device, const pd_device_limits *limits, pd_error *err) {
    pd_cuda *cuda = pd_cuda_of(device);
    cuda->limits = *limits;
    const size_t max_rows = PD_MAX(limits->max_rows, limits->max_logit_rows);
    const size_t column_bytes = max_rows * pd_dtype_size(device->activation_type);
    PD_TRY(pd_cuda_alloc(device, max_rows * sizeof(float), (void **)&cuda->row_scales, err));
    PD_TRY(pd_cuda_alloc(device, pd_cuda_segment_sums_bytes(cuda), &cuda->segment_sums, err));
    PD_TRY(pd_cuda_alloc(device, cuda->widened_bytes, &cuda->widened, err));
    PD_TRY(pd_cuda_alloc(device, column_bytes * limits->max_inputs, &cuda->normed, err));
    PD_TRY(pd_cuda_alloc(device, column_bytes * limits->max_outputs, &cuda->product, err));
    size_t logit_bytes = (size_t)limits->max_logit_rows * limits->vocab_size * sizeof(float);
    return pd_cuda_alloc(device, logit_bytes, (void **)&cuda->adjusted_logits, err);
}

/* ---------------------------------------------------------------- copies */

/* For all that is not a kernel's launch. The next kernel does not start early. */
static cudaStream_t in_order(pd_cuda *cuda, pd_stream stream) {
    if (stream == PD_STREAM_COMPUTE) cuda->may_overlap = false;
    return cuda->streams[stream];
}

static void copy_run(pd_cuda *cuda, pd_stream stream, void *to, const void *from, size_t bytes) {
    if (pd_cuda_healthy(cuda))
        pd_cuda_check(cuda, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, in_order(cuda, stream)), "copying");
}

static void copy(pd_device *device, pd_stream stream, const pd_strided_copy *runs) {
    pd_cuda *cuda = pd_cuda_of(device);
    if (stream == PD_STREAM_COMPUTE && runs->run_bytes * runs->n_runs <= SMALL_COPY_BYTES) {
        pd_cuda_copy_small(cuda, runs);
    } else if (runs->n_runs == 1 || PD_MAX(runs->to_stride, runs->from_stride) > INT32_MAX) { /* the largest pitch */
        for (size_t i = 0; i < runs->n_runs; i++)
            copy_run(cuda, stream, (char *)runs->to + i * runs->to_stride,
                     (const char *)runs->from + i * runs->from_stride, runs->run_bytes);
    } else if (pd_cuda_healthy(cuda)) {
        pd_cuda_check(cuda,
                      cudaMemcpy2DAsync(runs->to, runs->to_stride, runs->from, runs->from_stride, runs->run_bytes,
                                        runs->n_runs, cudaMemcpyDefault, in_order(cuda, stream)),
                      "copying");
    }
}

static void copy_pinned(pd_device *device, void *to, const void *from, size_t bytes) {
    copy(device, PD_STREAM_COMPUTE, &(pd_strided_copy){.to = to, .from = from, .run_bytes = bytes, .n_runs = 1});
}

static void write_any(pd_device *device, void *to, const void *host, size_t bytes) {
    pd_cuda *cuda = pd_cuda_of(device);
    copy_run(cuda, PD_STREAM_COMPUTE, to, host, bytes);
    /* Pageable memory has been staged by now, but pinned memory is read later. */
    struct cudaPointerAttributes source = {0};
    pd_cuda_check(cuda, cudaPointerGetAttributes(&source, host), "copying");
    if (source.type != cudaMemoryTypeUnregistered)
        pd_cuda_check(cuda, cudaStreamSynchronize(pd_cuda_stream(cuda)), "copying");
}

/* ---------------------------------------------------------------- events */

static void destroy_event(void *event) { cudaEventDestroy(event); }

static pd_status new_event(pd_device *device, pd_event **out, pd_error *err) {
    pd_cuda *cuda = pd_cuda_of(device);
    cudaEvent_t event = NULL;
    /* The next step is queued before we wait for one, so we can afford to sleep. */
    if (!pd_cuda_check(cuda, cudaEventCreateWithFlags(&event, cudaEventBlockingSync), "making an event"))
        return pd_cuda_status(cuda, err);
    *out = (pd_event *)event;
    return pd_cuda_own(cuda, event, destroy_event, err);
}

static void record(pd_device *device, pd_stream stream, pd_event *event) {
    pd_cuda *cuda = pd_cuda_of(device);
    pd_cuda_check(cuda, cudaEventRecord((cudaEvent_t)event, in_order(cuda, stream)), "recording an event");
}

static pd_status poll_event(pd_device *device, pd_event *event, bool *reached, pd_error *err) {
    cudaError_t result = cudaEventQuery((cudaEvent_t)event);
    *reached = result == cudaSuccess;
    if (result != cudaErrorNotReady) pd_cuda_check(pd_cuda_of(device), result, "running");
    return pd_cuda_status(pd_cuda_of(device), err);
}

static pd_status wait_event(pd_device *device, pd_event *event, pd_error *err) {
    pd_cuda_check(pd_cuda_of(device), cudaEventSynchronize((cudaEvent_t)event), "running");
    return pd_cuda_status(pd_cuda_of(device), err);
}

static pd_status sync_streams(pd_device *device, pd_error *err) {
    pd_cuda *cuda = pd_cuda_of(device);
    for (int i = 0; i < PD_N_STREAMS; i++) pd_cuda_check(cuda, cudaStreamSynchronize(in_order(cuda, i)), "running");
    return pd_cuda_status(cuda, err);
}

static uint64_t elapsed_ns(pd_device *device, pd_event *from, pd_event *to) {
    float ms = 0;
    pd_cuda_check(pd_cuda_of(device), cudaEventElapsedTime(&ms, (cudaEvent_t)from, (cudaEvent_t)to), "timing a step");
    return (uint64_t)(ms * 1e6);
}

/* ---------------------------------------------------------------- graphs */

static void destroy_graph(void *graph) { cudaGraphExecDestroy(graph); }

static void begin_graph(pd_device *device) {
    pd_cuda *cuda = pd_cuda_of(device);
    pd_cuda_check(cuda, cudaStreamBeginCapture(in_order(cuda, PD_STREAM_COMPUTE), cudaStreamCaptureModeThreadLocal),
                  "recording a graph");
}

static pd_status end_graph(pd_device *device, pd_graph **out, pd_error *err) {
    pd_cuda *cuda = pd_cuda_of(device);
    cudaGraph_t recorded = NULL;
    cudaGraphExec_t graph = NULL;
    if (pd_cuda_check(cuda, cudaStreamEndCapture(in_order(cuda, PD_STREAM_COMPUTE), &recorded), "recording a graph") &&
        pd_cuda_check(cuda, cudaGraphInstantiate(&graph, recorded, 0), "building a graph"))
        pd_cuda_check(cuda, cudaGraphUpload(graph, pd_cuda_stream(cuda)), "uploading a graph");
    if (recorded) cudaGraphDestroy(recorded);
    if (graph) PD_TRY(pd_cuda_own(cuda, graph, destroy_graph, err));
    *out = (pd_graph *)graph;
    return pd_cuda_status(cuda, err);
}

static void replay(pd_device *device, pd_graph *graph) {
    pd_cuda *cuda = pd_cuda_of(device);
    if (pd_cuda_healthy(cuda))
        pd_cuda_check(cuda, cudaGraphLaunch((cudaGraphExec_t)graph, in_order(cuda, PD_STREAM_COMPUTE)),
                      "replaying a graph");
}

/* ---------------------------------------------------------------- opening */

static const pd_device_ops ops = {
    .close = close_device,
    .memory = memory,
    .alloc = pd_cuda_alloc,
    .alloc_host = pd_cuda_alloc_host,
    .load_matrix = pd_cuda_load_matrix,
    .load_stack = pd_cuda_load_experts,
    .finish_loading = pd_cuda_finish_loading,
    .reserve = reserve,
    .reserve_experts = pd_cuda_reserve_experts,
    .upload = copy_pinned,
    .download = copy_pinned,
    .write = write_any,
    .copy = copy,
    .embed = pd_cuda_embed,
    .linear = pd_cuda_linear,
    .experts = pd_cuda_experts,
    .add_norm = pd_cuda_add_norm,
    .gather = pd_cuda_gather,
    .store_kv = pd_cuda_store_kv,
    .sample = pd_cuda_sample,
    .new_event = new_event,
    .record = record,
    .poll = poll_event,
    .wait = wait_event,
    .sync = sync_streams,
    .elapsed_ns = elapsed_ns,
    .begin_graph = begin_graph,
    .end_graph = end_graph,
    .replay = replay,
};

static pd_status find_gpu(struct cudaDeviceProp *gpu, pd_error *err) {
    int driver = 0, current = 0;
    /* Without a driver, other calls say that it is too old. */
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return pd_fail(err, PD_UNAVAILABLE, "no NVIDIA driver is installed");
    cudaError_t result = cudaGetDevice(&current);
    if (result == cudaSuccess) result = cudaGetDeviceProperties(gpu, current);
    if (result != cudaSuccess) return pd_fail(err, PD_UNAVAILABLE, "no usable GPU: %s", cudaGetErrorString(result));
    if (gpu->major * 10 + gpu->minor < OLDEST_CAPABILITY)
        return pd_fail(err, PD_UNAVAILABLE, "the %s has compute capability %d.%d, and 8.0 is needed", gpu->name,
                       gpu->major, gpu->minor);
    return PD_OK;
}

static void destroy_stream(void *stream) { cudaStreamDestroy(stream); }

static pd_status start(pd_cuda *cuda, pd_error *err) {
    for (int i = 0; i < PD_N_STREAMS; i++) {
        if (!pd_cuda_check(cuda, cudaStreamCreateWithFlags(&cuda->streams[i], cudaStreamNonBlocking), "starting"))
            return pd_cuda_status(cuda, err);
        PD_TRY(pd_cuda_own(cuda, cuda->streams[i], destroy_stream, err));
    }
    cuda->base.stream = pd_cuda_stream(cuda);
    pd_cuda_check(cuda, pd_cuda_runs_hopper_code(&cuda->hopper), "loading its kernels");
    if (cuda->hopper)
        pd_cuda_check(cuda,
                      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &cuda->encode_tensor_map,
                                                       TENSOR_MAP_API_VERSION, cudaEnableDefault, NULL),
                      "starting");
    return pd_blas_open(cuda, err);
}

pd_status pd_cuda_open(const char *version, const pd_device_config *config, pd_device **out, pd_error *err) {
    if (strcmp(version, PD_VERSION) != 0)
        return pd_fail(err, PD_UNAVAILABLE, PD_CUDA_MODULE_FILE " is of version " PD_VERSION ", not %s", version);
    struct cudaDeviceProp gpu;
    PD_TRY(find_gpu(&gpu, err));
    pd_cuda *cuda = calloc(1, sizeof *cuda);
    if (!cuda) return pd_fail_no_memory(err);
    cuda->base = (pd_device){.ops = &ops, .kind = PD_DEVICE_CUDA, .activation_type = config->dtype};
    cuda->n_sms = (uint32_t)gpu.multiProcessorCount;
    cuda->max_shared_bytes = gpu.sharedMemPerBlockOptin;
    cuda->capability = gpu.major * 10 + gpu.minor;
    snprintf(cuda->base.description, sizeof cuda->base.description, "%.64s (%.0f GiB, %u SMs, CUDA %d.%d)", gpu.name,
             (double)gpu.totalGlobalMem / (1 << 30), cuda->n_sms, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    pd_status status = start(cuda, err);
    if (status == PD_OK && config->deterministic && !cuda->hopper)
        status =
            pd_fail(err, PD_UNSUPPORTED, "--deterministic needs Hopper's kernels, which the %s does not run", gpu.name);
    if (status == PD_OK)
        *out = &cuda->base;
    else
        close_device(&cuda->base);
    return status;
}
