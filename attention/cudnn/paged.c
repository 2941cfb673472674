/* A batch is up to two calls: its decodes through a dense plan, and its chunks through a ragged one, where decodes
 * would each take a block of 128 queries. */
#include "attention/cudnn/paged.h"

#include "attention/buckets.h"
#include "attention/sdpa/sdpa.h"
#include "base/math.h"

#include <stdlib.h>
#include <string.h>

enum { DECODES, CHUNKS, N_CALLS };
enum { QUERY_COUNTS, KEY_COUNTS, OFFSETS, N_LISTS };
enum { ALIGNED_WORDS = 4, MAX_POOL_TOKENS = 1 << 30 };

/* A call's inputs are int32 words: N_LISTS lists with room for its largest bucket, then a page table per group. */
typedef struct {
    uint32_t max_seqs;
    int32_t *staging[PD_MAX_STEPS_IN_FLIGHT], *inputs;
    uint64_t n_uses;
    pd_sdpa_plan *plans[PD_MAX_KV_GROUPS]; /* for this batch; NULL if it does not need the call */
} call;

struct pd_cudnn_attn {
    pd_cuda *cuda;
    const pd_attn_config *config;
    pd_sdpa_desc common; /* what all plans share */
    pd_sdpa_context *library;
    pd_bucket buckets[PD_MAX_BUCKETS];
    uint32_t n_buckets;
    uint64_t start_up_hits;
    void *workspace;
    call calls[N_CALLS];
};

static uint32_t table_width(const pd_cudnn_attn *attn) { return attn->common.kv_len / attn->common.page_tokens; }
static size_t list_at(const call *c, int list) {
    return (size_t)list * PD_ROUND_UP((size_t)c->max_seqs + 1, ALIGNED_WORDS);
}

static size_t table_at(const pd_cudnn_attn *attn, const call *c, uint32_t group) {
    return list_at(c, N_LISTS) + group * PD_ROUND_UP((size_t)c->max_seqs * table_width(attn), ALIGNED_WORDS);
}

static pd_sdpa_desc desc_for(const pd_cudnn_attn *attn, pd_bucket bucket, uint32_t group) {
    pd_sdpa_desc desc = attn->common;
    desc.batch = (int32_t)bucket.n_seqs;
    desc.q_len = (int32_t)bucket.n_queries;
    desc.ragged_q = bucket.n_queries > 1;
    desc.left_bound = (int32_t)PD_MIN(attn->config->windows[group], INT32_MAX);
    desc.q_strides.batch = desc.o_strides.batch = desc.q_len * desc.q_strides.token;
    return desc;
}

static pd_status get_plan(const pd_cudnn_attn *attn, pd_bucket bucket, uint32_t group, pd_sdpa_plan **out,
                          pd_error *err) {
    const pd_sdpa_desc desc = desc_for(attn, bucket, group);
    pd_status status = pd_sdpa_check(pd_sdpa_get_plan(attn->library, &desc, PD_SDPA_CUDNN, out), err);
    if (status != PD_OK) pd_error_prefix(err, "no plan for %d x %d queries", desc.batch, desc.q_len);
    return status;
}

static void release_plans(pd_cudnn_attn *attn) {
    for (call *c = attn->calls; c < attn->calls + N_CALLS; c++) {
        for (uint32_t group = 0; group < PD_MAX_KV_GROUPS; group++) pd_sdpa_release(c->plans[group]);
        memset(c->plans, 0, sizeof c->plans);
    }
}

/* ---------------------------------------------------------------- start-up */

static uint32_t power_of_two_from(uint64_t least) {
    uint32_t power = 1;
    while (power < least) power *= 2;
    return power;
}

/* The pool is sized after the plans, and a saved plan should outlive a change of its size, so plans are told of the
 * largest pool that the device could hold. */
static pd_sdpa_desc common_desc(pd_cuda *cuda, const pd_attn_config *config) {
    const pd_kv_format *kv = &config->kv;
    uint64_t free_bytes, total_bytes, token_bytes = pd_dtype_size(kv->type) * 2 * kv->n_heads * kv->head_dim;
    cuda->base.ops->memory(&cuda->base, &free_bytes, &total_bytes);
    const uint32_t max_queries = pd_chunk_bucket(1, PD_MIN(config->max_rows, config->max_keys)).n_queries;
    const pd_sdpa_strides rows = {.head = kv->head_dim, .token = (int64_t)config->n_q_heads * kv->head_dim, .dim = 1};
    return (pd_sdpa_desc){
        .layout = PD_SDPA_BHSD,
        .type = pd_sdpa_type_of(kv->type),
        .q_heads = (int32_t)config->n_q_heads,
        .kv_heads = (int32_t)kv->n_heads,
        .kv_len = (int32_t)power_of_two_from(PD_MAX(PD_MAX(config->max_keys, max_queries), kv->page_tokens)),
        .qk_dim = (int32_t)kv->head_dim,
        .scale = config->scale,
        .alignment = PD_SDPA_BOTTOM_RIGHT,
        .page_tokens = (int32_t)kv->page_tokens,
        .n_pages = (int32_t)power_of_two_from(PD_MIN(total_bytes / token_bytes, MAX_POOL_TOKENS) / kv->page_tokens),
        .causal = true,
        .loose_rows = true,
        .q_strides = rows,
        .o_strides = rows};
}

/* The library builds them in the background. Its cache has room for all, so no step will wait for one. */
static pd_status start_plans(pd_cudnn_attn *attn, uint32_t min_queries, pd_error *err) {
    const pd_attn_config *config = attn->config;
    attn->n_buckets = pd_list_buckets(config, min_queries, attn->buckets);
    if (attn->n_buckets > PD_MAX_BUCKETS)
        return pd_fail(err, PD_UNSUPPORTED, "%u sequences a step need too many cuDNN plans", config->max_seqs);
    const pd_sdpa_config room = {.cache_capacity = attn->n_buckets * config->n_groups, .plan_dir = config->plan_dir};
    PD_TRY(pd_sdpa_context_on(&attn->cuda->base, &room, &attn->library, err));
    for (const pd_bucket *bucket = attn->buckets; bucket < attn->buckets + attn->n_buckets; bucket++) {
        call *c = &attn->calls[bucket->n_queries == 1 ? DECODES : CHUNKS];
        c->max_seqs = PD_MAX(c->max_seqs, bucket->n_seqs);
        for (uint32_t group = 0; group < config->n_groups; group++) {
            const pd_sdpa_desc desc = desc_for(attn, *bucket, group);
            const pd_sdpa_status status = pd_sdpa_request_plan(attn->library, &desc, PD_SDPA_CUDNN, NULL);
            if (status != PD_SDPA_PENDING) PD_TRY(pd_sdpa_check(status, err));
        }
    }
    return PD_OK;
}

pd_status pd_cudnn_attn_new(pd_cuda *cuda, const pd_attn_config *config, uint32_t min_queries, pd_cudnn_attn **out,
                            pd_error *err) {
    if (config->kv.type == PD_FP8_E4M3) return pd_fail(err, PD_UNSUPPORTED, "cuDNN cannot read an FP8 pool");
    pd_cudnn_attn *attn = calloc(1, sizeof *attn);
    if (!attn) return pd_fail_no_memory(err);
    *attn = (pd_cudnn_attn){.cuda = cuda, .config = config, .common = common_desc(cuda, config)};
    pd_status status = start_plans(attn, min_queries, err);
    if (status == PD_OK)
        *out = attn;
    else
        pd_cudnn_attn_free(attn);
    return status;
}

static pd_status wait_for_plans(pd_cudnn_attn *attn, size_t *workspace_bytes, pd_error *err) {
    for (const pd_bucket *bucket = attn->buckets; bucket < attn->buckets + attn->n_buckets; bucket++)
        for (uint32_t group = 0; group < attn->config->n_groups; group++) {
            pd_sdpa_plan *plan;
            PD_TRY(get_plan(attn, *bucket, group, &plan, err));
            *workspace_bytes = PD_MAX(*workspace_bytes, pd_sdpa_workspace_bytes(plan));
            pd_sdpa_release(plan);
        }
    attn->start_up_hits = pd_sdpa_get_cache_stats(attn->library).hits;
    return PD_OK;
}

pd_status pd_cudnn_attn_ready(pd_cudnn_attn *attn, pd_error *err) {
    pd_device *device = &attn->cuda->base;
    size_t workspace_bytes = 0;
    PD_TRY(wait_for_plans(attn, &workspace_bytes, err));
    for (call *c = attn->calls; c < attn->calls + N_CALLS; c++) {
        size_t bytes = table_at(attn, c, attn->config->n_groups) * sizeof(int32_t);
        for (int i = 0; i < PD_MAX_STEPS_IN_FLIGHT; i++)
            PD_TRY(pd_cuda_alloc_host(device, bytes, (void **)&c->staging[i], err));
        PD_TRY(pd_cuda_alloc(device, bytes, (void **)&c->inputs, err));
    }
    return pd_cuda_alloc(device, workspace_bytes, &attn->workspace, err);
}

void pd_cudnn_attn_free(pd_cudnn_attn *attn) {
    if (!attn) return;
    cudaStreamSynchronize(pd_cuda_stream(attn->cuda));
    release_plans(attn);
    pd_sdpa_context_free(attn->library);
    free(attn);
}

pd_attn_stats pd_cudnn_attn_stats(const pd_cudnn_attn *attn) {
    const pd_sdpa_cache_stats cache = pd_sdpa_get_cache_stats(attn->library);
    return (pd_attn_stats){cache.hits - attn->start_up_hits, cache.misses, cache.loads, cache.build_ns, cache.n_plans};
}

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
        staging[list_at(c, OFFSETS) + i] = (int32_t)row;
        row += seq->n_queries;
    }
    attn->cuda->base.ops->upload(&attn->cuda->base, c->inputs, staging, list_at(c, N_LISTS) * sizeof(int32_t));
    for (uint32_t group = 0; group < attn->config->n_groups; group++) {
        upload_table(attn, c, staging, group, part);
        pd_error cause;
        if (get_plan(attn, bucket, group, &c->plans[group], &cause) != PD_OK)
            pd_cuda_fail(attn->cuda, "planning cuDNN's attention", cause.message);
    }
}

void pd_cudnn_attn_prepare(pd_cudnn_attn *attn, const pd_attn_batch *batch, uint32_t first_seq) {
    uint32_t first_chunk = first_seq, first_row = 0;
    release_plans(attn);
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
    for (const call *c = attn->calls; c < attn->calls + N_CALLS; c++) {
        if (!c->plans[group] || !pd_cuda_healthy(attn->cuda)) continue;
        const pd_sdpa_args args = {.q = q,
                                   .k = layer->keys,
                                   .v = layer->values,
                                   .o = out,
                                   .q_lengths = c->inputs + list_at(c, QUERY_COUNTS),
                                   .kv_lengths = c->inputs + list_at(c, KEY_COUNTS),
                                   .q_offsets = c == &attn->calls[CHUNKS] ? c->inputs + list_at(c, OFFSETS) : NULL,
                                   .k_pages = c->inputs + table_at(attn, c, group)};
        if (pd_sdpa_execute(c->plans[group], &args, attn->workspace, pd_cuda_stream(attn->cuda)) != PD_SDPA_OK)
            pd_cuda_fail(attn->cuda, "running cuDNN's attention", pd_sdpa_last_error());
        attn->cuda->may_overlap = attn->cuda->hopper;
    }
}
