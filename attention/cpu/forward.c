/* Cuts a forward pass into tasks, each a tile of one KV head of one sequence.
 *
 * A sequence with few queries would leave threads idle, so its keys are cut into spans, merged afterwards. Those cuts
 * and the choice of loop depend on that sequence alone: neither the thread count nor the rest of the batch changes a
 * result. An invariant pass takes the loop for few queries throughout and cuts no keys, so that the sequence's other
 * queries do not either. */
#include "attention/cpu/engine.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { MIN_SPAN_KEYS = 512, MAX_SPANS = 16, TASKS_PER_WORKER = 4 };

/* A sequence's place among the tasks. One more follows the last. */
typedef struct {
    size_t first_task, first_partial;
    int32_t span_keys; /* 0 if it is not cut */
    uint32_t n_spans;
} entry;

/* What a span leaves for one query. A sequence's lie by KV head, span and query. */
typedef struct {
    float largest, total, sums[];
} partial;

typedef struct {
    const pd_cpu_engine *engine;
    const pd_flash_call *call;
    size_t tile_queries;
    float *scratch, *partials;
    entry *entries;
} pass;

static size_t panel_queries(const pd_cpu_engine *engine) { return (size_t)2 * engine->platform->kernel->lanes; }
static size_t partial_floats(const pd_sdpa_desc *d) { return sizeof(partial) / sizeof(float) + d->v_dim; }
static size_t queries_of(const pass *p, const pd_flash_sequence *seq) { return (size_t)seq->n_tokens * p->call->group; }

double pd_cpu_forward_workspace(const pd_cpu_engine *engine) {
    const pd_sdpa_desc *d = engine->desc;
    const int32_t max_spans = PD_MIN(d->kv_len / MIN_SPAN_KEYS, MAX_SPANS);
    const double group = (double)d->q_heads / d->kv_heads, panel = (double)panel_queries(engine);
    const bool all_too_long = !d->padded && !d->ragged_q && d->q_len * group > panel;
    double n_partials = 0;
    if (max_spans > 1 && !d->invariant && !all_too_long)
        n_partials = fmin(d->batch * fmin(d->q_len * group, panel), d->max_total_q * group) * d->kv_heads * max_spans;
    return (double)(engine->n_workers * pd_flash_scratch_floats(d) * sizeof(float) + (d->batch + 1) * sizeof(entry)) +
           n_partials * (double)(partial_floats(d) * sizeof(float));
}

/* ---------------------------------------------------------------- cutting */

static int32_t block_start(int32_t key) { return key / PD_FLASH_BLOCK_KEYS * PD_FLASH_BLOCK_KEYS; }

static void cut_keys(entry *e, pd_flash_keys keys) {
    const int32_t n_spans = PD_MIN((keys.end - keys.first) / MIN_SPAN_KEYS, MAX_SPANS);
    if (n_spans < 2) return;
    const int32_t n_keys = keys.end - block_start(keys.first);
    e->span_keys = PD_ROUND_UP(PD_DIV_UP(n_keys, n_spans), PD_FLASH_BLOCK_KEYS);
    e->n_spans = PD_DIV_UP(n_keys, e->span_keys);
}

/* Returns a bound on the number of scores. */
static double cut_batch(pass *p) {
    const pd_sdpa_desc *d = p->call->desc;
    size_t n_tasks = 0, n_partials = 0;
    double n_scores = 0;
    for (int32_t i = 0; i < d->batch; i++) {
        const pd_flash_sequence seq = pd_flash_sequence_at(p->call, i);
        const size_t n_queries = queries_of(p, &seq);
        entry *e = &p->entries[i];
        *e = (entry){n_tasks, n_partials, 0, 1};
        if (!n_queries) continue;
        const pd_flash_keys keys = pd_flash_keys_for(p->call, &seq, 0, seq.n_tokens - 1);
        if (n_queries <= panel_queries(p->engine) && !d->invariant) cut_keys(e, keys);
        n_tasks += PD_DIV_UP(n_queries, p->tile_queries) * e->n_spans * d->kv_heads;
        if (e->span_keys) n_partials += n_queries * e->n_spans * d->kv_heads;
        n_scores += (double)n_queries * (keys.end - keys.first + 1);
    }
    p->entries[d->batch] = (entry){n_tasks, n_partials, 0, 0};
    return n_scores * d->kv_heads;
}

static int32_t sequence_with_task(const pass *p, size_t task) {
    int32_t low = 0, high = p->call->desc->batch;
    while (high - low > 1) {
        const int32_t middle = low + (high - low) / 2;
        *(p->entries[middle].first_task <= task ? &low : &high) = middle;
    }
    return low;
}

/* ---------------------------------------------------------------- computing */

static partial *partial_of(const pass *p, const pd_flash_tile *tile, size_t span, size_t query) {
    const entry *e = &p->entries[tile->seq.index];
    const size_t index = e->first_partial + ((size_t)tile->kv_head * e->n_spans + span) * tile->n_queries + query;
    return (partial *)(p->partials + index * partial_floats(p->call->desc));
}

static void finish_query(const pass *p, const pd_flash_sequence *seq, const pd_flash_query *query, float *sums) {
    const pd_flash_call *call = p->call;
    const int64_t token = (int64_t)seq->q_start + query->token;
    const bool blind = query->total == 0;
    const float share = blind ? 0 : 1 / query->total; /* the probability of the largest score */
    if (blind) memset(sums, 0, call->o.dim * sizeof *sums);
    pd_cpu_store_row(p->engine, &call->o, pd_flash_offset(&call->o, seq->index, query->head, token), sums,
                     share * (call->v.factor * call->weights.descale * call->dropout_scale));
    pd_flash_raise_amax(call->args->fp8.amax_s, share);
    if (call->stats.data)
        *(float *)(call->stats.data + pd_flash_offset(&call->stats, seq->index, query->head, token)) =
            blind ? -INFINITY : query->largest + logf(query->total);
}

static void attend_tile(const void *context, size_t task, uint32_t worker) {
    const pass *p = context;
    const pd_sdpa_desc *d = p->call->desc;
    pd_flash_tile tile;
    tile.call = p->call;
    tile.seq = pd_flash_sequence_at(p->call, sequence_with_task(p, task));
    const entry *e = &p->entries[tile.seq.index];
    const size_t n_queries = queries_of(p, &tile.seq), n_pieces = (e[1].first_task - e->first_task) / d->kv_heads;
    const size_t piece = (task - e->first_task) % n_pieces, first = e->span_keys ? 0 : piece * p->tile_queries;
    /* Tasks run from the last, and the processor fetches ahead best when a page's heads are read in order. */
    tile.kv_head = d->kv_heads - 1 - (int32_t)((task - e->first_task) / n_pieces);
    pd_flash_keys keys = {0, tile.seq.n_keys};
    if (e->span_keys) {
        keys.first = block_start(pd_flash_keys_for(p->call, &tile.seq, 0, 0).first) + (int32_t)piece * e->span_keys;
        keys.end = keys.first + e->span_keys;
    }
    pd_cpu_fill_tile(&tile, first, PD_MIN(n_queries - first, p->tile_queries), keys);

    const pd_flash_kernel *kernel = p->engine->platform->kernel;
    const bool few = n_queries <= kernel->lanes + kernel->lanes / 4; /* they would leave much of a panel empty */
    pd_flash_forward_fn *attend =
        few || d->invariant ? kernel->attend_few : p->engine->multiplier->products->attend_many;
    float *sums = attend(&tile, p->scratch + worker * pd_flash_scratch_floats(d));
    for (size_t i = 0, width = pd_flash_width(d); i < tile.n_queries; i++, sums += width) {
        if (!e->span_keys) {
            finish_query(p, &tile.seq, &tile.queries[i], sums);
            continue;
        }
        partial *result = partial_of(p, &tile, piece, i);
        *result = (partial){tile.queries[i].largest, tile.queries[i].total};
        memcpy(result->sums, sums, d->v_dim * sizeof *sums);
    }
}

static void merge_spans(const pass *p, pd_flash_tile *tile, size_t index, float *sums) {
    const size_t n_spans = p->entries[tile->seq.index].n_spans, dim = p->call->v.dim;
    pd_flash_query *query = &tile->queries[index];
    query->largest = -FLT_MAX;
    for (size_t s = 0; s < n_spans; s++) query->largest = fmaxf(query->largest, partial_of(p, tile, s, index)->largest);
    memset(sums, 0, dim * sizeof *sums);
    for (size_t s = 0; s < n_spans; s++) {
        const partial *part = partial_of(p, tile, s, index);
        const float weight = expf(part->largest - query->largest);
        query->total += weight * part->total;
        for (size_t i = 0; i < dim; i++) sums[i] += weight * part->sums[i];
    }
    finish_query(p, &tile->seq, query, sums);
}

/* Merges the spans of one KV head of one sequence, and clears its padding. */
static void finish_head(const void *context, size_t task, uint32_t worker) {
    const pass *p = context;
    const pd_flash_call *call = p->call;
    const pd_sdpa_desc *d = call->desc;
    pd_flash_tile tile;
    tile.call = call;
    tile.seq = pd_flash_sequence_at(call, (int32_t)(task / d->kv_heads));
    tile.kv_head = (int32_t)(task % d->kv_heads);
    if (p->entries[tile.seq.index].span_keys) {
        pd_cpu_fill_tile(&tile, 0, queries_of(p, &tile.seq), (pd_flash_keys){0});
        for (size_t i = 0; i < tile.n_queries; i++)
            merge_spans(p, &tile, i, p->scratch + worker * pd_flash_scratch_floats(d));
    }
    if (d->ragged_q) return;
    const int32_t head = tile.kv_head * (int32_t)call->group;
    pd_cpu_fill_rows(p->engine, &call->o, tile.seq.index, head, call->group, tile.seq.n_tokens, d->q_len, 0);
    if (call->stats.data)
        pd_cpu_fill_rows(p->engine, &call->stats, tile.seq.index, head, call->group, tile.seq.n_tokens, d->q_len,
                         -INFINITY);
}

void pd_cpu_forward(const pd_cpu_engine *engine, const pd_flash_call *call, void *workspace) {
    const pd_sdpa_desc *d = call->desc;
    pass p = {engine, call, d->invariant ? panel_queries(engine) : PD_FLASH_TILE_QUERIES, .scratch = workspace};
    p.entries = (entry *)(p.scratch + engine->n_workers * pd_flash_scratch_floats(d));
    p.partials = (float *)(p.entries + d->batch + 1);
    const entry *end = &p.entries[d->batch];

    /* A large tile packs its keys less often, and small ones keep more threads busy. */
    const double n_scores = cut_batch(&p);
    const size_t enough = engine->n_workers > 1 ? (size_t)engine->n_workers * TASKS_PER_WORKER : 0;
    while (end->first_task < enough && p.tile_queries > panel_queries(engine)) {
        p.tile_queries /= 2;
        cut_batch(&p);
    }
    pd_cpu_share_out(engine->platform, engine->n_workers, end->first_task, n_scores * 2 * (d->qk_dim + d->v_dim),
                     attend_tile, &p);

    const double padding = d->padded && !d->ragged_q ? (double)d->batch * d->q_heads * d->q_len : 0;
    const double n_rows = (double)end->first_partial + padding;
    if (n_rows > 0)
        pd_cpu_share_out(engine->platform, engine->n_workers, (size_t)d->batch * d->kv_heads, n_rows * 4 * d->v_dim,
                         finish_head, &p);
}
