/* Cuts a batch into tiles for the flash kernel. A sequence's queries are numbered token by token through the heads that
 * share one KV head, and a task is a run of them for one such head.
 *
 * A sequence with a single tile would leave threads idle, so its keys are cut into spans, merged afterwards. The cuts
 * depend on that sequence alone: neither the thread count nor the rest of the batch changes a result. */
#include "attention/backend.h"
#include "attention/cpu/flash.h"
#include "base/math.h"
#include "device/cpu/cpu.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_SPAN_KEYS = 512, MAX_SPANS = 16 };

static const pd_flash_kernel *const kernels[PD_N_ISAS] = {PD_FOR_EACH_ISA(pd_flash_kernel)};

typedef struct {
    uint32_t first_row, n_tokens, n_keys;
    size_t first_page; /* in each group's tables */
} sequence;

typedef struct {
    const sequence *seq;
    uint32_t first_query, n_queries, first_key, end_key;
    uint32_t n_spans;     /* of its sequence; they follow each other in the list */
    size_t first_partial; /* where a span leaves its results, by KV head and then query */
} piece;

typedef struct {
    float largest, total, out[];
} partial;

typedef struct {
    pd_attn base;
    pd_device *device;
    pd_attn_config config;
    const pd_flash_kernel *kernel;
    uint32_t group_heads; /* query heads for each KV head */
    size_t table_pages;   /* room in each group's tables */
    float *scratch, *partials;

    sequence *seqs;
    int32_t *tables;
    uint32_t n_seqs, n_tokens, n_rows;

    piece *pieces;
    uint32_t *merges; /* the first piece of each sequence that was cut */
    uint32_t n_pieces, n_merges;
} cpu_attn;

typedef struct {
    const cpu_attn *attn;
    uint32_t group;
    const pd_kv_layer *layer;
    const float *q;
    float *out;
} layer_job;

static size_t partial_floats(const cpu_attn *a) { return sizeof(partial) / sizeof(float) + a->config.kv.head_dim; }

static partial *partial_of(const cpu_attn *a, const piece *p, uint32_t kv_head, uint32_t query) {
    return (partial *)(a->partials + (p->first_partial + (size_t)kv_head * p->n_queries + query) * partial_floats(a));
}

/* Into `q` or `out`. */
static size_t offset_of(const cpu_attn *a, const sequence *seq, uint32_t kv_head, uint32_t query) {
    size_t row = seq->first_row + query / a->group_heads, head = kv_head * a->group_heads + query % a->group_heads;
    return (row * a->config.n_q_heads + head) * a->config.kv.head_dim;
}

static uint32_t end_key_of(const cpu_attn *a, const sequence *seq, uint32_t query) {
    return seq->n_keys - seq->n_tokens + query / a->group_heads + 1;
}

static uint32_t window_start(uint32_t end_key, uint32_t window) {
    return window && end_key > window ? end_key - window : 0;
}

static void add_spans(cpu_attn *a, piece whole, size_t *n_partials) {
    uint32_t start = whole.first_key / PD_FLASH_BLOCK_KEYS * PD_FLASH_BLOCK_KEYS, n_keys = whole.end_key - start;
    uint32_t span_keys = PD_ROUND_UP(PD_DIV_UP(n_keys, PD_MIN(n_keys / MIN_SPAN_KEYS, MAX_SPANS)), PD_FLASH_BLOCK_KEYS);
    a->merges[a->n_merges++] = a->n_pieces;
    for (uint32_t key = start; key < whole.end_key; key += span_keys) {
        piece *span = &a->pieces[a->n_pieces++];
        *span = whole;
        span->first_key = PD_MAX(key, whole.first_key);
        span->end_key = PD_MIN(key + span_keys, whole.end_key);
        span->n_spans = PD_DIV_UP(n_keys, span_keys);
        span->first_partial = *n_partials;
        *n_partials += (size_t)whole.n_queries * a->config.kv.n_heads;
    }
}

/* Returns how many scores each KV head has to compute. */
static uint64_t cut_batch(cpu_attn *a, uint32_t window) {
    uint32_t tile_queries = a->kernel->tile_queries;
    uint64_t n_scores = 0;
    size_t n_partials = 0;
    a->n_pieces = a->n_merges = 0;
    for (const sequence *seq = a->seqs; seq < a->seqs + a->n_seqs; seq++) {
        uint32_t n_queries = seq->n_tokens * a->group_heads;
        for (uint32_t first = 0; first < n_queries; first += tile_queries) {
            piece p = {seq, first, PD_MIN(n_queries - first, tile_queries), .n_spans = 1};
            p.first_key = window_start(end_key_of(a, seq, first), window);
            p.end_key = end_key_of(a, seq, first + p.n_queries - 1);
            n_scores += (uint64_t)p.n_queries * (p.end_key - p.first_key);
            if (n_queries <= tile_queries && p.end_key - p.first_key >= 2 * MIN_SPAN_KEYS)
                add_spans(a, p, &n_partials);
            else
                a->pieces[a->n_pieces++] = p;
        }
    }
    return n_scores;
}

static void attend_piece(void *context, uint32_t task, uint32_t thread) {
    const layer_job *job = context;
    const cpu_attn *a = job->attn;
    const piece *p = &a->pieces[task % a->n_pieces];
    bool scaled = a->config.kv.type == PD_FP8_E4M3;
    pd_flash_tile tile = {.format = a->config.kv,
                          .layer = job->layer,
                          .pages = a->tables + job->group * a->table_pages + p->seq->first_page,
                          .kv_head = task / a->n_pieces,
                          .first_key = p->first_key,
                          .end_key = p->end_key,
                          .n_queries = p->n_queries,
                          .score_scale = a->config.scale * (scaled ? job->layer->key_scale : 1),
                          .value_scale = scaled ? job->layer->value_scale : 1};
    for (uint32_t i = 0; i < p->n_queries; i++) {
        size_t offset = offset_of(a, p->seq, tile.kv_head, p->first_query + i);
        uint32_t end_key = end_key_of(a, p->seq, p->first_query + i);
        tile.queries[i] = (pd_flash_query){
            .q = job->q + offset,
            .out = p->n_spans > 1 ? partial_of(a, p, tile.kv_head, i)->out : job->out + offset,
            .first_key = (int32_t)window_start(end_key, a->config.windows[job->group]),
            .end_key = (int32_t)end_key,
        };
    }
    a->kernel->attend(&tile, a->scratch + thread * pd_flash_scratch_floats(tile.format.head_dim));
    for (uint32_t i = 0; i < p->n_queries && p->n_spans > 1; i++) {
        partial *result = partial_of(a, p, tile.kv_head, i);
        result->largest = tile.queries[i].largest;
        result->total = tile.queries[i].total;
    }
}

static void merge_query(const cpu_attn *a, const piece *spans, uint32_t kv_head, uint32_t query, float *out) {
    float largest = -FLT_MAX, total = 0, weights[MAX_SPANS];
    uint32_t n_spans = spans->n_spans, dim = a->config.kv.head_dim;
    for (uint32_t s = 0; s < n_spans; s++) largest = fmaxf(largest, partial_of(a, &spans[s], kv_head, query)->largest);
    for (uint32_t s = 0; s < n_spans; s++) {
        const partial *part = partial_of(a, &spans[s], kv_head, query);
        weights[s] = part->total * expf(part->largest - largest);
        total += weights[s];
    }
    memset(out, 0, dim * sizeof *out);
    for (uint32_t s = 0; s < n_spans; s++) {
        const partial *part = partial_of(a, &spans[s], kv_head, query);
        float share = weights[s] / total;
        for (uint32_t i = 0; i < dim; i++) out[i] += share * part->out[i];
    }
}

static void merge_spans(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const layer_job *job = context;
    const cpu_attn *a = job->attn;
    const piece *spans = &a->pieces[a->merges[task % a->n_merges]];
    uint32_t kv_head = task / a->n_merges;
    for (uint32_t query = 0; query < spans->n_queries; query++)
        merge_query(a, spans, kv_head, query, job->out + offset_of(a, spans->seq, kv_head, query));
}

static void run(pd_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out) {
    cpu_attn *a = (cpu_attn *)attn;
    PD_ASSERT(group < a->config.n_groups);
    uint32_t n_kv_heads = a->config.kv.n_heads;
    size_t row_floats = (size_t)a->config.n_q_heads * a->config.kv.head_dim;
    uint64_t n_scores = cut_batch(a, a->config.windows[group]);
    layer_job job = {a, group, layer, q, out};
    pd_cpu_run(a->device, a->n_pieces * n_kv_heads, n_scores * n_kv_heads * a->config.kv.head_dim * 4, attend_piece,
               &job);
    pd_cpu_run(a->device, a->n_merges * n_kv_heads, a->n_merges * row_floats * MAX_SPANS * 4, merge_spans, &job);
    memset(job.out + a->n_tokens * row_floats, 0, (a->n_rows - a->n_tokens) * row_floats * sizeof(float));
}

static uint32_t max_rows_of(const pd_attn_config *config) {
    return PD_MAX(config->max_rows, pd_attn_decode_bucket(config->max_seqs));
}

static void prepare(pd_attn *attn, const pd_attn_batch *batch) {
    cpu_attn *a = (cpu_attn *)attn;
    PD_ASSERT(batch->n_seqs <= a->config.max_seqs && batch->n_rows <= max_rows_of(&a->config));
    a->n_seqs = batch->n_seqs;
    a->n_rows = batch->n_rows;
    a->n_tokens = 0;
    size_t first_page = 0;
    for (uint32_t i = 0; i < batch->n_seqs; i++) {
        const pd_attn_seq *seq = &batch->seqs[i];
        PD_ASSERT(seq->n_queries <= seq->n_keys && seq->n_keys <= a->config.max_keys);
        size_t n_pages = PD_DIV_UP(seq->n_keys, a->config.kv.page_tokens);
        for (uint32_t group = 0; group < a->config.n_groups; group++)
            memcpy(a->tables + group * a->table_pages + first_page, seq->pages[group], n_pages * sizeof *a->tables);
        a->seqs[i] = (sequence){a->n_tokens, seq->n_queries, seq->n_keys, first_page};
        a->n_tokens += seq->n_queries;
        first_page += n_pages;
    }
    PD_ASSERT(a->n_tokens <= a->n_rows);
}

/* Sized for the worst batch. The device maps it lazily, and batches fill it from the front. */
static pd_status ready(pd_attn *attn, pd_error *err) {
    cpu_attn *a = (cpu_attn *)attn;
    const pd_attn_config *c = &a->config;
    size_t max_seqs = c->max_seqs, max_queries = (size_t)max_rows_of(c) * a->group_heads;
    size_t max_spans = PD_MIN(c->max_keys / MIN_SPAN_KEYS + 1, MAX_SPANS);
    size_t max_pieces = max_queries / a->kernel->tile_queries + max_seqs * max_spans;
    size_t max_partials = PD_MIN(max_queries, max_seqs * a->kernel->tile_queries) * c->kv.n_heads * max_spans;
    a->table_pages = max_seqs * PD_DIV_UP(c->max_keys, c->kv.page_tokens);
    const struct {
        void *pointer;
        size_t bytes;
    } arrays[] = {
        {&a->scratch, pd_cpu_n_threads(a->device) * pd_flash_scratch_floats(c->kv.head_dim) * sizeof(float)},
        {&a->partials, max_partials * partial_floats(a) * sizeof(float)},
        {&a->seqs, max_seqs * sizeof *a->seqs},
        {&a->tables, c->n_groups * a->table_pages * sizeof *a->tables},
        {&a->pieces, max_pieces * sizeof *a->pieces},
        {&a->merges, max_seqs * sizeof *a->merges},
    };
    for (size_t i = 0; i < PD_COUNT(arrays); i++)
        PD_TRY(a->device->ops->alloc(a->device, arrays[i].bytes, arrays[i].pointer, err));
    return PD_OK;
}

static void free_attn(pd_attn *attn) { free(attn); }

pd_status pd_cpu_attn_new(pd_device *device, const pd_attn_config *config, pd_attn **out, pd_error *err) {
    static const pd_attn_ops ops = {.ready = ready, .prepare = prepare, .run = run, .free = free_attn};
    if (config->choice == PD_ATTN_CUDNN) return pd_fail(err, PD_UNSUPPORTED, "cuDNN attention needs a CUDA device");
    cpu_attn *a = malloc(sizeof *a);
    if (!a) return pd_fail_no_memory(err);
    *a = (cpu_attn){.base = {.ops = &ops, .description = "native CPU kernels"},
                    .device = device,
                    .config = *config,
                    .kernel = kernels[pd_cpu_get_isa(device)],
                    .group_heads = config->n_q_heads / config->kv.n_heads};
    *out = &a->base;
    return PD_OK;
}
