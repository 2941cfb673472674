#include "attention/cuda/native.h"

#include "attention/cuda/kernels.h"
#include "base/math.h"

#include <stdlib.h>

enum { FEW_LINES, MANY_LINES, N_PARTS };
enum { BLOCKS_PER_SM = 2, SHARED_BYTES_OVERHEAD = 1024 };

/* One launch for a layer of a group. */
typedef struct {
    pd_split_shape shape;
    size_t workers; /* where they start, in words */
    uint32_t n_merges;
    uint32_t n_lines; /* of the largest job; 0 if there is nothing to do */
} part;

/* The plans of a batch are one run of words. The workers of a group's first part come first, at addresses that graphs
 * rely on. */
struct pd_native_attn {
    pd_cuda *cuda;
    const pd_attn_config *config;
    uint32_t heads_per_kv_head;
    uint32_t n_workers, n_tall_workers;
    size_t capacity_words;
    uint32_t *staging[PD_MAX_STEPS_IN_FLIGHT], *words;
    float *partial_outputs, *partial_weights;

    uint64_t n_batches;
    part parts[PD_MAX_KV_GROUPS][N_PARTS];
};

static pd_split_shape shape_of(const pd_native_attn *attn, uint32_t group, uint32_t job_lines) {
    return (pd_split_shape){.n_workers = job_lines == PD_TALL_LINES ? attn->n_tall_workers : attn->n_workers,
                            .job_lines = job_lines,
                            .heads_per_kv_head = attn->heads_per_kv_head,
                            .page_tokens = attn->config->kv.page_tokens,
                            .group = group,
                            .window = attn->config->windows[group],
                            .in_spans = attn->cuda->base.deterministic};
}

static size_t first_workers_at(const pd_native_attn *attn, uint32_t group) {
    return (size_t)group * attn->n_workers * PD_WORKER_WORDS;
}

/* ---------------------------------------------------------------- start-up */

static pd_status check_support(const pd_cuda *cuda, const pd_attn_config *config, pd_error *err) {
    const pd_kv_format *kv = &config->kv;
    if (kv->head_dim > PD_MAX_NATIVE_DIM)
        return pd_fail(err, PD_UNSUPPORTED, "the native kernels take head sizes up to %d, not %u", PD_MAX_NATIVE_DIM,
                       kv->head_dim);
    if (kv->page_tokens < PD_WARP_KEYS)
        return pd_fail(err, PD_UNSUPPORTED, "the native kernels need pages of at least %d tokens, not %u", PD_WARP_KEYS,
                       kv->page_tokens);
    if (pd_split_kv_shared_bytes(kv) > cuda->max_shared_bytes)
        return pd_fail(err, PD_UNSUPPORTED,
                       "this GPU has too little shared memory for the native kernels at head size %u", kv->head_dim);
    return config->scale > 0 ? PD_OK : pd_fail(err, PD_UNSUPPORTED, "the native kernels need a positive scale");
}

static pd_status allocate(pd_native_attn *attn, pd_error *err) {
    const pd_attn_config *config = attn->config;
    pd_device *device = &attn->cuda->base;
    /* Each sequence is in one part, and narrow jobs are the most numerous. */
    pd_split_shape shape = shape_of(attn, 0, PD_NARROW_LINES);
    shape.n_workers *= N_PARTS;
    attn->capacity_words =
        config->n_groups * pd_split_plan_max_words(&shape, config->max_seqs, config->max_rows, config->max_keys);
    size_t plan_bytes = attn->capacity_words * sizeof(uint32_t);
    for (int i = 0; i < PD_MAX_STEPS_IN_FLIGHT; i++)
        PD_TRY(pd_cuda_alloc_host(device, plan_bytes, (void **)&attn->staging[i], err));
    PD_TRY(pd_cuda_alloc(device, plan_bytes, (void **)&attn->words, err));
    const pd_split_shape tall = shape_of(attn, 0, PD_TALL_LINES);
    size_t weight_bytes =
        sizeof(float) * PD_MAX(2 * attn->n_workers, pd_max_partials(&tall)) * config->kv.n_heads * PD_TALL_LINES;
    PD_TRY(pd_cuda_alloc(device, weight_bytes, (void **)&attn->partial_weights, err));
    return pd_cuda_alloc(device, weight_bytes * config->kv.head_dim, (void **)&attn->partial_outputs, err);
}

pd_status pd_native_attn_new(pd_cuda *cuda, const pd_attn_config *config, pd_native_attn **out, pd_error *err) {
    PD_TRY(check_support(cuda, config, err));
    pd_native_attn *attn = calloc(1, sizeof *attn);
    if (!attn) return pd_fail_no_memory(err);
    PD_TRY(pd_cuda_own(cuda, attn, free, err));
    bool two_fit =
        BLOCKS_PER_SM * (pd_split_kv_shared_bytes(&config->kv) + SHARED_BYTES_OVERHEAD) <= cuda->max_shared_bytes;
    const uint32_t n_sms = PD_MIN(cuda->n_sms, PD_MAX_WORKERS / BLOCKS_PER_SM);
    *attn = (pd_native_attn){.cuda = cuda,
                             .config = config,
                             .heads_per_kv_head = config->n_q_heads / config->kv.n_heads,
                             .n_workers = PD_MAX(n_sms * (two_fit ? BLOCKS_PER_SM : 1) / config->kv.n_heads, 1),
                             .n_tall_workers = PD_MAX(n_sms / config->kv.n_heads, 1)};
    PD_TRY(allocate(attn, err));
    *out = attn;
    return PD_OK;
}

/* ---------------------------------------------------------------- steps */

static uint32_t longest_job(const pd_split_shape *shape, pd_seq_run run) {
    return PD_MIN(run.seqs[run.n_seqs - 1].n_queries * shape->heads_per_kv_head, shape->job_lines);
}

/* A graph of decodes replays under other plans, so it launches for as many merges as any can have. */
static uint32_t most_merges(const pd_split_shape *shape, uint32_t n_rows) {
    return PD_MIN(shape->n_workers - 1, n_rows * PD_DIV_UP(shape->heads_per_kv_head, shape->job_lines));
}

/* Decodes are here. */
static part plan_few_lines(const pd_native_attn *attn, uint32_t group, pd_seq_run run, uint32_t n_rows,
                           pd_plan_words *plans) {
    part p = {shape_of(attn, group, attn->heads_per_kv_head <= PD_NARROW_LINES ? PD_NARROW_LINES : PD_WIDE_LINES),
              first_workers_at(attn, group), 0, 0};
    if (run.n_seqs == 0) return p;
    pd_split_plan(&p.shape, run, (pd_worker *)(plans->words + p.workers), plans);
    p.n_merges = most_merges(&p.shape, n_rows);
    p.n_lines = longest_job(&p.shape, run);
    return p;
}

/* Equal shares start at different keys, which the cache cannot follow. So jobs that share keys are split only when they
 * are too few to fill the GPU. */
static part plan_many_lines(const pd_native_attn *attn, uint32_t group, pd_seq_run run, pd_plan_words *plans) {
    part p = {shape_of(attn, group, attn->cuda->hopper ? PD_TALL_LINES : PD_WIDE_LINES), plans->size, 0, 0};
    if (run.n_seqs == 0) return p;
    const uint32_t n_jobs = pd_count_jobs(&p.shape, run);
    pd_worker *workers = (pd_worker *)pd_append_words(plans, (size_t)p.shape.n_workers * PD_WORKER_WORDS);
    if (n_jobs < p.shape.n_workers || n_jobs == run.n_seqs)
        p.n_merges = pd_split_plan(&p.shape, run, workers, plans);
    else
        pd_unsplit_plan(&p.shape, run, workers, plans);
    p.n_lines = longest_job(&p.shape, run);
    return p;
}

/* Kernels differ in their rounding, so the chunk kernel takes the decodes too. */
static part plan_deterministically(const pd_native_attn *attn, uint32_t group, pd_seq_run run, uint32_t n_rows,
                                   pd_plan_words *plans) {
    part p = {shape_of(attn, group, PD_TALL_LINES), first_workers_at(attn, group), 0, 0};
    if (run.n_seqs == 0) return p;
    p.n_merges = pd_unsplit_plan(&p.shape, run, (pd_worker *)(plans->words + p.workers), plans);
    if (run.seqs[run.n_seqs - 1].n_queries == 1) p.n_merges = most_merges(&p.shape, n_rows);
    p.n_lines = longest_job(&p.shape, run);
    return p;
}

void pd_native_attn_prepare(pd_native_attn *attn, const pd_attn_batch *batch, uint32_t n_seqs) {
    const uint32_t n_groups = attn->config->n_groups, max_few = PD_MAX(PD_NARROW_LINES / attn->heads_per_kv_head, 1);
    const pd_seq_run all = {batch->seqs, n_seqs, 0};
    pd_seq_run many = all;
    for (; many.n_seqs && many.seqs->n_queries <= max_few; many.seqs++, many.n_seqs--)
        many.first_row += many.seqs->n_queries;
    const pd_seq_run few = {batch->seqs, n_seqs - many.n_seqs, 0};

    pd_plan_words plans = {attn->staging[attn->n_batches++ % PD_MAX_STEPS_IN_FLIGHT], first_workers_at(attn, n_groups),
                           attn->capacity_words};
    for (uint32_t group = 0; group < n_groups; group++) {
        part *parts = attn->parts[group];
        if (attn->cuda->base.deterministic) {
            parts[MANY_LINES] = plan_deterministically(attn, group, all, batch->n_rows, &plans);
        } else {
            parts[FEW_LINES] = plan_few_lines(attn, group, few, batch->n_rows, &plans);
            parts[MANY_LINES] = plan_many_lines(attn, group, many, &plans);
        }
    }
    attn->cuda->base.ops->upload(&attn->cuda->base, attn->words, plans.words, plans.size * sizeof(uint32_t));
}

void pd_native_attn_run(pd_native_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out) {
    for (const part *p = attn->parts[group]; p < attn->parts[group] + N_PARTS; p++) {
        if (p->n_lines == 0) continue;
        const pd_attend_op op = {.q = q,
                                 .out = out,
                                 .layer = *layer,
                                 .kv = attn->config->kv,
                                 .shape = p->shape,
                                 .scale = attn->config->scale,
                                 .workers = (const pd_worker *)(attn->words + p->workers),
                                 .words = attn->words,
                                 .partial_outputs = attn->partial_outputs,
                                 .partial_weights = attn->partial_weights};
        (p->shape.job_lines == PD_TALL_LINES ? pd_chunk_attend : pd_split_kv_attend)(attn->cuda, &op);
        pd_merge_partials(attn->cuda, &op, p->n_merges, p->n_lines);
    }
}
