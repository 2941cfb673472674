/* The daemon's attention on the CPU, as a client of the library. A batch is one ragged, paged, causal call, by a plan
 * for the next power of two of sequences; the spare ones are empty. */
#include "attention/backend.h"
#include "attention/sdpa/sdpa.h"
#include "base/math.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_SIZES = 32 };

typedef struct {
    pd_attn base;
    pd_device *device;
    pd_attn_config config;
    pd_sdpa_context *context;
    pd_sdpa_plan *plans[MAX_SIZES][PD_MAX_KV_GROUPS];
    void *workspace;
    size_t table_stride;

    /* The prepared batch. */
    uint32_t size, n_tokens, n_rows;
    int32_t *q_offsets, *kv_lengths;
    int32_t *tables[PD_MAX_KV_GROUPS];
} cpu_attn;

static uint32_t size_for(uint32_t n_seqs) { return n_seqs <= 1 ? 0 : 32 - __builtin_clz(n_seqs - 1); }
static uint32_t seqs_of_size(const cpu_attn *a, uint32_t size) { return PD_MIN(1U << size, a->config.max_seqs); }

static uint32_t max_rows_of(const pd_attn_config *config) {
    return PD_MAX(config->max_rows, pd_attn_decode_bucket(config->max_seqs));
}

static void run(pd_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out) {
    const cpu_attn *a = (cpu_attn *)attn;
    PD_ASSERT(group < a->config.n_groups);
    pd_sdpa_args args = {.q = q,
                         .k = layer->keys,
                         .v = layer->values,
                         .o = out,
                         .scale = &a->config.scale,
                         .q_offsets = a->q_offsets,
                         .kv_lengths = a->kv_lengths,
                         .k_pages = a->tables[group]};
    if (a->config.kv.type == PD_FP8_E4M3)
        args.fp8 = (pd_sdpa_fp8_args){.descale_k = &layer->key_scale, .descale_v = &layer->value_scale};
    const pd_sdpa_status status = pd_sdpa_execute(a->plans[a->size][group], &args, a->workspace, NULL);
    PD_ASSERT(status == PD_SDPA_OK);
    const size_t row_floats = (size_t)a->config.n_q_heads * a->config.kv.head_dim;
    memset((float *)out + a->n_tokens * row_floats, 0, (a->n_rows - a->n_tokens) * row_floats * sizeof(float));
}

static void prepare(pd_attn *attn, const pd_attn_batch *batch) {
    cpu_attn *a = (cpu_attn *)attn;
    PD_ASSERT(batch->n_seqs <= a->config.max_seqs && batch->n_rows <= max_rows_of(&a->config));
    a->size = size_for(batch->n_seqs);
    a->n_rows = batch->n_rows;
    a->n_tokens = 0;
    for (uint32_t i = 0; i < batch->n_seqs; i++) {
        const pd_attn_seq *seq = &batch->seqs[i];
        PD_ASSERT(seq->n_queries <= seq->n_keys && seq->n_keys <= a->config.max_keys);
        const size_t n_pages = PD_DIV_UP(seq->n_keys, a->config.kv.page_tokens);
        for (uint32_t group = 0; group < a->config.n_groups; group++)
            memcpy(a->tables[group] + i * a->table_stride, seq->pages[group], n_pages * sizeof(int32_t));
        a->n_tokens += seq->n_queries;
        a->q_offsets[i + 1] = (int32_t)a->n_tokens;
        a->kv_lengths[i] = (int32_t)seq->n_keys;
    }
    for (uint32_t i = batch->n_seqs; i < seqs_of_size(a, a->size); i++) a->q_offsets[i + 1] = (int32_t)a->n_tokens;
    PD_ASSERT(a->n_tokens <= a->n_rows);
}

static pd_sdpa_desc describe(const cpu_attn *a, uint32_t size, uint32_t group) {
    const pd_attn_config *c = &a->config;
    /* The pool's size is not known here, so it is as large as a description allows. */
    const uint64_t n_pages = ((uint64_t)1 << 46) / c->kv.page_tokens / c->kv.n_heads / c->kv.head_dim;
    return (pd_sdpa_desc){.type = PD_SDPA_F32,
                          .kv_type = pd_sdpa_type_of(c->kv.type),
                          .batch = (int32_t)seqs_of_size(a, size),
                          .q_heads = (int32_t)c->n_q_heads,
                          .kv_heads = (int32_t)c->kv.n_heads,
                          .q_len = (int32_t)max_rows_of(c),
                          .kv_len = (int32_t)c->max_keys,
                          .qk_dim = (int32_t)c->kv.head_dim,
                          .alignment = PD_SDPA_BOTTOM_RIGHT,
                          .left_bound = (int32_t)PD_MIN(c->windows[group], c->max_keys),
                          .page_tokens = (int32_t)c->kv.page_tokens,
                          .n_pages = (int32_t)PD_MIN(n_pages, (uint64_t)INT32_MAX),
                          .max_total_q = (int32_t)max_rows_of(c),
                          .causal = true,
                          .ragged_q = true,
                          .device_scale = true,
                          .invariant = a->device->deterministic};
}

/* Sized for the worst batch. The device maps it lazily, and batches fill it from the front. */
static pd_status ready(pd_attn *attn, pd_error *err) {
    cpu_attn *a = (cpu_attn *)attn;
    pd_device *device = a->device;
    const size_t max_seqs = a->config.max_seqs;
    size_t workspace_bytes = 0;
    for (uint32_t group = 0; group < a->config.n_groups; group++) {
        for (uint32_t size = 0; size <= size_for(max_seqs); size++) {
            const pd_sdpa_desc desc = describe(a, size, group);
            PD_TRY(pd_sdpa_check(pd_sdpa_get_plan(a->context, &desc, PD_SDPA_NATIVE, &a->plans[size][group]), err));
            workspace_bytes = PD_MAX(workspace_bytes, pd_sdpa_workspace_bytes(a->plans[size][group]));
        }
        PD_TRY(
            device->ops->alloc(device, max_seqs * a->table_stride * sizeof(int32_t), (void **)&a->tables[group], err));
    }
    PD_TRY(device->ops->alloc(device, (max_seqs + 1) * sizeof(int32_t), (void **)&a->q_offsets, err));
    PD_TRY(device->ops->alloc(device, max_seqs * sizeof(int32_t), (void **)&a->kv_lengths, err));
    return device->ops->alloc(device, workspace_bytes, &a->workspace, err);
}

static void free_attn(pd_attn *attn) {
    cpu_attn *a = (cpu_attn *)attn;
    for (size_t size = 0; size < MAX_SIZES; size++)
        for (size_t group = 0; group < PD_MAX_KV_GROUPS; group++) pd_sdpa_release(a->plans[size][group]);
    pd_sdpa_context_free(a->context);
    free(a);
}

pd_status pd_cpu_attn_new(pd_device *device, const pd_attn_config *config, pd_attn **out, pd_error *err) {
    static const pd_attn_ops ops = {.ready = ready, .prepare = prepare, .run = run, .free = free_attn};
    if (config->choice == PD_ATTN_CUDNN) return pd_fail(err, PD_UNSUPPORTED, "cuDNN attention needs a CUDA device");
    cpu_attn *a = malloc(sizeof *a);
    if (!a) return pd_fail_no_memory(err);
    *a = (cpu_attn){.base = {.ops = &ops, .description = "native CPU kernels"},
                    .device = device,
                    .config = *config,
                    .table_stride = PD_DIV_UP(config->max_keys, config->kv.page_tokens)};
    const pd_status status = pd_sdpa_context_on(device, NULL, &a->context, err);
    if (status == PD_OK)
        *out = &a->base;
    else
        free(a);
    return status;
}
