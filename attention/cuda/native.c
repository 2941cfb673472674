#include "attention/cuda/native.h"

#include "attention/cuda/split_kv.h"
#include "base/math.h"

#include <stdlib.h>

enum { NARROW, WIDE, N_WIDTHS };
enum { MAX_BLOCKS_PER_SM = 2, SHARED_BYTES_OVERHEAD = 1024, WORKER_WORDS = sizeof(pd_worker) / sizeof(uint32_t) };

/* The plans of a batch are one run of words: workers[group][width], at addresses that graphs rely on, then the rest. */
struct pd_native_attn {
    pd_cuda *cuda;
    const pd_attn_config *config;
    uint32_t n_workers;
    size_t capacity_words;
    uint32_t *staging[PD_MAX_STEPS_IN_FLIGHT], *words;
    float *partial_outputs, *partial_weights;

    uint64_t n_batches;
    uint32_t n_lines[N_WIDTHS]; /* of the largest job; 0 if there is none */
    uint32_t n_merges[PD_MAX_KV_GROUPS][N_WIDTHS];
};

static pd_split_shape shape_of(const pd_native_attn *attn, uint32_t group, int width) {
    const pd_attn_config *config = attn->config;
    return (pd_split_shape){attn->n_workers,
                            width == WIDE ? PD_WIDE_LINES : PD_NARROW_LINES,
                            config->n_q_heads / config->kv.n_heads,
                            config->kv.page_tokens,
                            group,
                            config->windows[group]};
}

static size_t workers_at(const pd_native_attn *attn, uint32_t group, int width) {
    return ((size_t)group * N_WIDTHS + (size_t)width) * attn->n_workers * WORKER_WORDS;
}

static pd_status check_support(const pd_cuda *cuda, const pd_kv_format *kv, pd_error *err) {
    if (kv->head_dim > PD_SPLIT_KV_MAX_DIM)
        return pd_fail(err, PD_UNSUPPORTED, "the native kernel takes head sizes up to %d, not %u", PD_SPLIT_KV_MAX_DIM,
                       kv->head_dim);
    if (kv->page_tokens < PD_WARP_KEYS)
        return pd_fail(err, PD_UNSUPPORTED, "the native kernel needs pages of at least %d tokens, not %u", PD_WARP_KEYS,
                       kv->page_tokens);
    if (pd_split_kv_shared_bytes(kv) > cuda->max_shared_bytes)
        return pd_fail(err, PD_UNSUPPORTED,
                       "this GPU has too little shared memory for the native kernel at head size %u", kv->head_dim);
    return PD_OK;
}

static pd_status allocate(pd_native_attn *attn, pd_error *err) {
    const pd_attn_config *config = attn->config;
    pd_device *device = &attn->cuda->base;
    /* Each sequence is in one plan of a group, and narrow jobs are the most numerous. */
    pd_split_shape shape = shape_of(attn, 0, NARROW);
    shape.n_workers *= N_WIDTHS;
    attn->capacity_words =
        workers_at(attn, config->n_groups, 0) +
        config->n_groups * pd_split_plan_max_words(&shape, config->max_seqs, config->max_rows, config->max_keys);
    size_t plan_bytes = attn->capacity_words * sizeof(uint32_t);
    for (int i = 0; i < PD_MAX_STEPS_IN_FLIGHT; i++)
        PD_TRY(pd_cuda_alloc_host(device, plan_bytes, (void **)&attn->staging[i], err));
    PD_TRY(pd_cuda_alloc(device, plan_bytes, (void **)&attn->words, err));
    size_t weight_bytes = sizeof(float) * 2 * attn->n_workers * config->kv.n_heads * PD_WIDE_LINES;
    PD_TRY(pd_cuda_alloc(device, weight_bytes, (void **)&attn->partial_weights, err));
    return pd_cuda_alloc(device, weight_bytes * config->kv.head_dim, (void **)&attn->partial_outputs, err);
}

pd_status pd_native_attn_new(pd_cuda *cuda, const pd_attn_config *config, pd_native_attn **out, pd_error *err) {
    PD_TRY(check_support(cuda, &config->kv, err));
    pd_native_attn *attn = calloc(1, sizeof *attn);
    if (!attn) return pd_fail_no_memory(err);
    PD_TRY(pd_cuda_own(cuda, attn, free, err));
    size_t fitting = cuda->max_shared_bytes / (pd_split_kv_shared_bytes(&config->kv) + SHARED_BYTES_OVERHEAD);
    uint32_t n_blocks =
        cuda->n_sms *
        (uint32_t)PD_MAX(
            PD_MIN(fitting, (size_t)(getenv("K_ATTN_BLOCKS") ? atoi(getenv("K_ATTN_BLOCKS")) : MAX_BLOCKS_PER_SM)), 1);
    *attn = (pd_native_attn){.cuda = cuda, .config = config, .n_workers = PD_MAX(n_blocks / config->kv.n_heads, 1)};
    PD_TRY(allocate(attn, err));
    *out = attn;
    return PD_OK;
}

void pd_native_attn_prepare(pd_native_attn *attn, const pd_attn_batch *batch, uint32_t n_seqs) {
    const pd_attn_config *config = attn->config;
    const uint32_t heads = config->n_q_heads / config->kv.n_heads;
    uint32_t n_narrow = 0, n_narrow_rows = 0;
    while (n_narrow < n_seqs && batch->seqs[n_narrow].n_queries * heads <= PD_NARROW_LINES)
        n_narrow_rows += batch->seqs[n_narrow++].n_queries;
    attn->n_lines[NARROW] = n_narrow ? batch->seqs[n_narrow - 1].n_queries * heads : 0;
    attn->n_lines[WIDE] = n_narrow < n_seqs ? PD_MIN(batch->seqs[n_seqs - 1].n_queries * heads, PD_WIDE_LINES) : 0;
    if (n_seqs == 0) return;

    /* A graph of decodes replays under other plans, so it launches for as many merges as any can have. */
    const bool only_decodes = batch->seqs[batch->n_seqs - 1].n_queries == 1;
    pd_plan_words plans = {attn->staging[attn->n_batches++ % PD_MAX_STEPS_IN_FLIGHT],
                           workers_at(attn, config->n_groups, 0), attn->capacity_words};
    for (uint32_t group = 0; group < config->n_groups; group++)
        for (int width = NARROW; width < N_WIDTHS; width++) {
            pd_split_shape shape = shape_of(attn, group, width);
            pd_worker *workers = (pd_worker *)(plans.words + workers_at(attn, group, width));
            uint32_t n_merges = width == NARROW ? pd_split_plan(&shape, batch->seqs, n_narrow, 0, workers, &plans)
                                                : pd_split_plan(&shape, batch->seqs + n_narrow, n_seqs - n_narrow,
                                                                n_narrow_rows, workers, &plans);
            attn->n_merges[group][width] =
                only_decodes ? PD_MIN(attn->n_workers - 1, batch->n_rows * PD_DIV_UP(heads, shape.job_lines))
                             : n_merges;
        }
    attn->cuda->base.ops->upload(&attn->cuda->base, attn->words, plans.words, plans.size * sizeof(uint32_t));
}

void pd_native_attn_run(pd_native_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out) {
    for (int width = NARROW; width < N_WIDTHS; width++) {
        if (attn->n_lines[width] == 0) continue;
        const pd_split_kv_op op = {.q = q,
                                   .out = out,
                                   .layer = *layer,
                                   .kv = attn->config->kv,
                                   .shape = shape_of(attn, group, width),
                                   .scale = attn->config->scale,
                                   .workers = (const pd_worker *)(attn->words + workers_at(attn, group, width)),
                                   .words = attn->words,
                                   .partial_outputs = attn->partial_outputs,
                                   .partial_weights = attn->partial_weights};
        pd_split_kv_attend(attn->cuda, &op);
        pd_split_kv_merge(attn->cuda, &op, attn->n_merges[group][width], attn->n_lines[width]);
    }
}
