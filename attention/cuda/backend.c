/* Attention on a GPU: which sequences of a batch go to our own kernels, and which to cuDNN.
 *
 * cuDNN gives a block to each head and each 128 queries, whatever the number of keys, so it leaves most of the GPU idle
 * on short chunks and waits for the longest of a batch of decodes. On long chunks only our Hopper kernel is ahead. */
#include "attention/backend.h"

#include "attention/cuda/native.h"
#include "attention/cudnn/library.h"
#include "attention/cudnn/paged.h"
#include "base/math.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_NATIVE_HEAD_QUERIES = 8192 }; /* a chunk's queries times heads, up to which cuDNN cannot fill a GPU */

typedef struct {
    pd_attn base;
    pd_cuda *cuda;
    pd_attn_config config;
    pd_native_attn *native;
    pd_cudnn_attn *cudnn;
    uint32_t max_native_queries; /* longer chunks go to cuDNN */
} gpu_attn;

PD_CUDA_EXPORT pd_attn_new_fn pd_cuda_attn_new;

static void use_native_only(gpu_attn *attn, const char *reason) {
    pd_cudnn_attn_free(attn->cudnn);
    attn->cudnn = NULL;
    attn->max_native_queries = UINT32_MAX;
    snprintf(attn->base.description, sizeof attn->base.description, "native kernels (%.130s)", reason);
}

static pd_status ready(pd_attn *base, pd_error *err) {
    gpu_attn *attn = (gpu_attn *)base;
    pd_error cause;
    if (!attn->cudnn || pd_cudnn_attn_ready(attn->cudnn, &cause) == PD_OK) return PD_OK;
    if (!attn->native || cause.status != PD_UNSUPPORTED) return pd_fail(err, cause.status, "%s", cause.message);
    use_native_only(attn, cause.message);
    return PD_OK;
}

static void prepare(pd_attn *base, const pd_attn_batch *batch) {
    gpu_attn *attn = (gpu_attn *)base;
    uint32_t n_native = 0;
    while (n_native < batch->n_seqs && batch->seqs[n_native].n_queries <= attn->max_native_queries) n_native++;
    if (attn->native) pd_native_attn_prepare(attn->native, batch, n_native);
    if (attn->cudnn) pd_cudnn_attn_prepare(attn->cudnn, batch, n_native);
}

static void run(pd_attn *base, uint32_t group, const pd_kv_layer *layer, const void *q, void *out) {
    gpu_attn *attn = (gpu_attn *)base;
    if (attn->native) pd_native_attn_run(attn->native, group, layer, q, out);
    if (attn->cudnn) pd_cudnn_attn_run(attn->cudnn, group, layer, q, out);
}

static pd_attn_stats stats(const pd_attn *base) {
    const gpu_attn *attn = (const gpu_attn *)base;
    return attn->cudnn ? pd_cudnn_attn_stats(attn->cudnn) : (pd_attn_stats){0};
}

static void free_attn(pd_attn *base) {
    pd_cudnn_attn_free(((gpu_attn *)base)->cudnn);
    free(base);
}

/* The caller's kernels do not follow launch.cuh's rules, so ours must not start beside them. */
static void use_stream(pd_attn *base, void *stream) {
    pd_cuda *cuda = ((gpu_attn *)base)->cuda;
    cuda->streams[PD_STREAM_COMPUTE] = stream;
    cuda->may_overlap = false;
}

static pd_status use_cudnn_only(gpu_attn *attn, pd_cuda *cuda, const char *reason, pd_error *err) {
    snprintf(attn->base.description, sizeof attn->base.description, "%s (%.100s)", pd_cudnn_name(), reason);
    pd_status status = pd_cudnn_attn_new(cuda, &attn->config, 1, &attn->cudnn, err);
    if (status != PD_OK && attn->config.choice == PD_ATTN_AUTO) pd_error_prefix(err, "%s", reason);
    return status;
}

static void use_both(gpu_attn *attn, pd_cuda *cuda) {
    pd_error cause;
    attn->max_native_queries = PD_MAX(MAX_NATIVE_HEAD_QUERIES / attn->config.n_q_heads, 1);
    snprintf(attn->base.description, sizeof attn->base.description,
             "native kernels up to %u queries a sequence, %s beyond", attn->max_native_queries, pd_cudnn_name());
    if (pd_cudnn_attn_new(cuda, &attn->config, attn->max_native_queries + 1, &attn->cudnn, &cause) != PD_OK)
        use_native_only(attn, cause.message);
}

static pd_status choose_kernels(gpu_attn *attn, pd_cuda *cuda, pd_error *err) {
    const pd_attn_choice choice = attn->config.choice;
    if (choice == PD_ATTN_CUDNN) return use_cudnn_only(attn, cuda, "as asked", err);
    pd_error cause;
    pd_status status = pd_native_attn_new(cuda, &attn->config, &attn->native, &cause);
    if (status == PD_UNSUPPORTED && choice == PD_ATTN_AUTO) return use_cudnn_only(attn, cuda, cause.message, err);
    if (status != PD_OK) return pd_fail(err, status, "%s", cause.message);
    if (choice == PD_ATTN_NATIVE)
        use_native_only(attn, "as asked");
    else if (cuda->hopper)
        use_native_only(attn, "the faster choice on Hopper");
    else
        use_both(attn, cuda);
    return PD_OK;
}

pd_status pd_cuda_attn_new(pd_device *device, const pd_attn_config *config, pd_attn **out, pd_error *err) {
    static const pd_attn_ops ops = {ready, prepare, run, stats, free_attn, use_stream};
    if (config->kv.head_dim % (2 * PD_CUDA_VECTOR))
        return pd_fail(err, PD_UNSUPPORTED, "the GPU needs a head size that is a multiple of %d, not %u",
                       2 * PD_CUDA_VECTOR, config->kv.head_dim);
    if (config->kv.type != device->activation_type && config->kv.type != PD_FP8_E4M3)
        return pd_fail(err, PD_UNSUPPORTED, "the GPU cannot attend from %s queries to %s keys",
                       pd_dtype_name(device->activation_type), pd_dtype_name(config->kv.type));
    gpu_attn *attn = calloc(1, sizeof *attn);
    if (!attn) return pd_fail_no_memory(err);
    *attn = (gpu_attn){.base.ops = &ops, .cuda = pd_cuda_of(device), .config = *config};
    pd_status status = choose_kernels(attn, pd_cuda_of(device), err);
    if (status == PD_OK)
        *out = &attn->base;
    else
        free_attn(&attn->base);
    return status;
}
