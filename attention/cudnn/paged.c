/* A batch is up to two calls: its decodes through a dense plan, and its chunks through a ragged one, where decodes
 * would each take a block of 128 queries. */
#include "attention/cudnn/paged.h"

#include "attention/buckets.h"
#include "attention/cudnn/plan.h"
#include "base/math.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DECODES, CHUNKS, N_CALLS };
enum { QUERY_COUNTS, KEY_COUNTS, OFFSETS, N_LISTS };
enum { OLDEST_VERSION = 91000, ALIGNED_WORDS = 4, MAX_POOL_TOKENS = 1 << 30 };

/* A call's inputs are int32 words: N_LISTS lists with room for its largest bucket, then a page table per group. */
typedef struct {
    uint32_t max_seqs;
    int32_t *staging[PD_MAX_STEPS_IN_FLIGHT], *inputs;
    uint64_t n_uses;
    const pd_cudnn_plan *plans[PD_MAX_KV_GROUPS]; /* for this batch; NULL if it does not need the call */
} call;

struct pd_cudnn_attn {
    pd_cuda *cuda;
    const pd_attn_config *config;
    pd_plan_key common; /* what all keys share */
    pd_cudnn_handles handles;
    cudnnHandle_t handle;
    pd_plan_cache *cache;
    void *workspace;
    call calls[N_CALLS];
};

static uint32_t table_width(const pd_cudnn_attn *attn) { return attn->common.max_keys / attn->common.page_tokens; }
static size_t list_at(const call *c, int list) {
    return (size_t)list * PD_ROUND_UP((size_t)c->max_seqs + 1, ALIGNED_WORDS);
}

static size_t table_at(const pd_cudnn_attn *attn, const call *c, uint32_t group) {
    return list_at(c, N_LISTS) + group * PD_ROUND_UP((size_t)c->max_seqs * table_width(attn), ALIGNED_WORDS);
}

static pd_plan_key key_for(const pd_cudnn_attn *attn, pd_bucket bucket, uint32_t group) {
    pd_plan_key key = attn->common;
    key.max_seqs = bucket.n_seqs;
    key.max_queries = bucket.n_queries;
    key.window = attn->config->windows[group];
    return key;
}

/* ---------------------------------------------------------------- start-up */

const char *pd_cudnn_name(void) {
    static _Thread_local char name[48];
    size_t version = cudnnGetVersion();
    snprintf(name, sizeof name, "cuDNN %zu.%zu", version / 10000, version / 100 % 100);
    return name;
}

static uint32_t power_of_two_from(uint64_t least) {
    uint32_t power = 1;
    while (power < least) power *= 2;
    return power;
}

static pd_status check_support(const pd_attn_config *config, pd_error *err) {
    if (cudnnGetVersion() < OLDEST_VERSION)
        return pd_fail(err, PD_UNSUPPORTED, "%s is too old: 9.10 is needed", pd_cudnn_name());
    if (config->kv.type == PD_FP8_E4M3) return pd_fail(err, PD_UNSUPPORTED, "cuDNN cannot read an FP8 pool");
    if ((uint64_t)config->max_rows * config->n_q_heads * config->kv.head_dim > INT32_MAX)
        return pd_fail(err, PD_UNSUPPORTED, "%u rows overflow cuDNN's 32-bit offsets", config->max_rows);
    return PD_OK;
}

/* The pool is sized after the plans, and a saved plan should outlive a change of its size, so plans are told of the
 * largest pool that the device could hold. */
static pd_plan_key common_key(pd_cuda *cuda, const pd_attn_config *config) {
    const pd_kv_format *kv = &config->kv;
    uint64_t free_bytes, total_bytes, token_bytes = pd_dtype_size(kv->type) * 2 * kv->n_heads * kv->head_dim;
    cuda->base.ops->memory(&cuda->base, &free_bytes, &total_bytes);
    uint32_t max_queries = pd_chunk_bucket(1, PD_MIN(config->max_rows, config->max_keys)).n_queries;
    return (pd_plan_key){.dtype = kv->type,
                         .n_q_heads = config->n_q_heads,
                         .n_kv_heads = kv->n_heads,
                         .head_dim = kv->head_dim,
                         .page_tokens = kv->page_tokens,
                         .max_keys = power_of_two_from(PD_MAX(PD_MAX(config->max_keys, max_queries), kv->page_tokens)),
                         .max_pages =
                             power_of_two_from(PD_MIN(total_bytes / token_bytes, MAX_POOL_TOKENS) / kv->page_tokens),
                         .capability = (uint32_t)cuda->capability,
                         .n_sms = cuda->n_sms,
                         .library_version = (uint32_t)cudnnGetVersion()};
}

static pd_status start_plans(pd_cudnn_attn *attn, uint32_t min_queries, pd_error *err) {
    const pd_attn_config *config = attn->config;
    pd_bucket buckets[PD_MAX_BUCKETS];
    uint32_t n_buckets = pd_list_buckets(config, min_queries, buckets);
    if (n_buckets > PD_MAX_BUCKETS)
        return pd_fail(err, PD_UNSUPPORTED, "%u sequences a step need too many cuDNN plans", config->max_seqs);
    pd_buf keys = {0};
    for (const pd_bucket *bucket = buckets; bucket < buckets + n_buckets; bucket++) {
        call *c = &attn->calls[bucket->n_queries == 1 ? DECODES : CHUNKS];
        c->max_seqs = PD_MAX(c->max_seqs, bucket->n_seqs);
        for (uint32_t group = 0; group < config->n_groups; group++) {
            pd_plan_key key = key_for(attn, *bucket, group);
            pd_buf_append(&keys, &key, sizeof key);
        }
    }
    pd_plan_maker maker = pd_cudnn_plan_maker(&attn->handles);
    pd_status status = keys.failed
                           ? pd_fail_no_memory(err)
                           : pd_plan_cache_new(&maker, (const pd_plan_key *)keys.data, keys.size / sizeof(pd_plan_key),
                                               config->plan_dir, &attn->cache, err);
    pd_buf_free(&keys);
    return status;
}

pd_status pd_cudnn_attn_new(pd_cuda *cuda, const pd_attn_config *config, uint32_t min_queries, pd_cudnn_attn **out,
                            pd_error *err) {
    PD_TRY(check_support(config, err));
    pd_cudnn_attn *attn = calloc(1, sizeof *attn);
    if (!attn) return pd_fail_no_memory(err);
    *attn = (pd_cudnn_attn){.cuda = cuda, .config = config, .common = common_key(cuda, config)};
    pd_status status = start_plans(attn, min_queries, err);
    if (status == PD_OK)
        *out = attn;
    else
        pd_cudnn_attn_free(attn);
    return status;
}

pd_status pd_cudnn_attn_ready(pd_cudnn_attn *attn, pd_error *err) {
    pd_device *device = &attn->cuda->base;
    PD_TRY(pd_plan_cache_wait(attn->cache, err));
    PD_TRY(pd_cudnn_running_handle(&attn->handles, pd_cuda_stream(attn->cuda), &attn->handle, err));
    for (call *c = attn->calls; c < attn->calls + N_CALLS; c++) {
        size_t bytes = table_at(attn, c, attn->config->n_groups) * sizeof(int32_t);
        for (int i = 0; i < PD_MAX_STEPS_IN_FLIGHT; i++)
            PD_TRY(pd_cuda_alloc_host(device, bytes, (void **)&c->staging[i], err));
        PD_TRY(pd_cuda_alloc(device, bytes, (void **)&c->inputs, err));
    }
    size_t workspace_bytes = 0;
    const pd_cudnn_plan *plan;
    for (size_t i = 0; (plan = pd_plan_cache_at(attn->cache, i)); i++)
        workspace_bytes = PD_MAX(workspace_bytes, pd_cudnn_plan_workspace_bytes(plan));
    return pd_cuda_alloc(device, workspace_bytes, &attn->workspace, err);
}

void pd_cudnn_attn_free(pd_cudnn_attn *attn) {
    if (!attn) return;
    cudaStreamSynchronize(pd_cuda_stream(attn->cuda));
    pd_plan_cache_free(attn->cache);
    pd_cudnn_handles_free(&attn->handles);
    free(attn);
}

pd_attn_stats pd_cudnn_attn_stats(const pd_cudnn_attn *attn) { return pd_plan_cache_stats(attn->cache); }

/* ---------------------------------------------------------------- steps */

/* Only the entries in use. The others keep whatever page they last named, which is as good as any. */
static void upload_table(pd_cudnn_attn *attn, const call *c, int32_t *staging, uint32_t group,
                         const pd_attn_batch *part) {
    const size_t at = table_at(attn, c, group), row_bytes = table_width(attn) * sizeof(int32_t);
    pd_strided_copy copy = {c->inputs + at, staging + at, 0, part->n_seqs, row_bytes, row_bytes};
    for (uint32_t i = 0; i < part->n_seqs; i++) {
        size_t bytes = PD_DIV_UP(part->seqs[i].n_keys, attn->common.page_tokens) * sizeof(int32_t);
        memcpy((char *)(staging + at) + i * row_bytes, part->seqs[i].pages[group], bytes);
        copy.run_bytes = PD_MAX(copy.run_bytes, bytes);
    }
    attn->cuda->base.ops->copy(&attn->cuda->base, PD_STREAM_COMPUTE, &copy);
}

static void prepare_call(pd_cudnn_attn *attn, call *c, pd_bucket bucket, const pd_attn_batch *part,
                         uint32_t first_row) {
    PD_ASSERT(bucket.n_seqs <= c->max_seqs);
    int32_t *staging = c->staging[c->n_uses++ % PD_MAX_STEPS_IN_FLIGHT];
    for (uint32_t i = 0, row = first_row; i <= bucket.n_seqs; i++) {
        const pd_attn_seq *seq = i < part->n_seqs ? &part->seqs[i] : &(pd_attn_seq){0};
        staging[list_at(c, QUERY_COUNTS) + i] = (int32_t)seq->n_queries;
        staging[list_at(c, KEY_COUNTS) + i] = (int32_t)seq->n_keys;
        staging[list_at(c, OFFSETS) + i] = (int32_t)(row * attn->common.n_q_heads * attn->common.head_dim);
        row += seq->n_queries;
    }
    attn->cuda->base.ops->upload(&attn->cuda->base, c->inputs, staging, list_at(c, N_LISTS) * sizeof(int32_t));
    for (uint32_t group = 0; group < attn->config->n_groups; group++) {
        upload_table(attn, c, staging, group, part);
        pd_plan_key key = key_for(attn, bucket, group);
        c->plans[group] = pd_plan_cache_find(attn->cache, &key);
        PD_ASSERT(c->plans[group]);
    }
}

void pd_cudnn_attn_prepare(pd_cudnn_attn *attn, const pd_attn_batch *batch, uint32_t first_seq) {
    uint32_t first_chunk = first_seq, first_row = 0;
    for (call *c = attn->calls; c < attn->calls + N_CALLS; c++) memset(c->plans, 0, sizeof c->plans);
    while (first_chunk < batch->n_seqs && batch->seqs[first_chunk].n_queries == 1) first_chunk++;
    if (first_chunk > first_seq) {
        /* A dense plan touches all the rows of its bucket, so they must exist. The chunks then overwrite the spare
         * ones. */
        uint32_t n_rows = pd_attn_decode_bucket(first_chunk == batch->n_seqs ? batch->n_rows : first_chunk);
        pd_attn_batch decodes = {.seqs = batch->seqs, .n_seqs = first_chunk};
        if (n_rows <= batch->n_rows)
            prepare_call(attn, &attn->calls[DECODES], (pd_bucket){n_rows, 1}, &decodes, 0);
        else
            first_chunk = first_seq;
    }
    if (first_chunk == batch->n_seqs) return;
    for (uint32_t i = 0; i < first_chunk; i++) first_row += batch->seqs[i].n_queries;
    pd_attn_batch chunks = {.seqs = batch->seqs + first_chunk, .n_seqs = batch->n_seqs - first_chunk};
    prepare_call(attn, &attn->calls[CHUNKS], pd_chunk_bucket(chunks.n_seqs, chunks.seqs[chunks.n_seqs - 1].n_queries),
                 &chunks, first_row);
}

void pd_cudnn_attn_run(pd_cudnn_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out) {
    const float minus_infinity = -INFINITY;
    const int32_t window = (int32_t)attn->config->windows[group];
    for (const call *c = attn->calls; c < attn->calls + N_CALLS; c++) {
        if (!c->plans[group] || !pd_cuda_healthy(attn->cuda)) continue;
        const void *tensors[PD_FIRST_VIRTUAL_TENSOR] = {
            [PD_TENSOR_Q] = q,
            [PD_TENSOR_OUT] = out,
            [PD_TENSOR_KEYS] = layer->keys,
            [PD_TENSOR_VALUES] = layer->values,
            [PD_TENSOR_PAGES] = c->inputs + table_at(attn, c, group),
            [PD_TENSOR_QUERY_COUNTS] = c->inputs + list_at(c, QUERY_COUNTS),
            [PD_TENSOR_KEY_COUNTS] = c->inputs + list_at(c, KEY_COUNTS),
            [PD_TENSOR_OFFSETS] = c == &attn->calls[CHUNKS] ? c->inputs + list_at(c, OFFSETS) : NULL,
            [PD_TENSOR_SCALE] = &attn->config->scale,
            [PD_TENSOR_MINUS_INFINITY] = &minus_infinity,
            [PD_TENSOR_WINDOW] = window ? &window : NULL,
        };
        pd_error cause;
        if (pd_cudnn_plan_run(c->plans[group], attn->handle, tensors, attn->workspace, &cause) != PD_OK)
            pd_cuda_fail(attn->cuda, "running cuDNN's attention", cause.message);
        attn->cuda->may_overlap = attn->cuda->hopper;
    }
}
