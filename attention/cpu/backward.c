/* Cuts a backward pass into tasks. Every sum belongs to one task and grows in a fixed order, so every pass is
 * deterministic.
 *
 * The sweep over keys gives a task one span of one KV head of one sequence, and passes all queries by it, for dK, dV
 * and dBias. If that span holds all keys, it yields dQ too; otherwise a second sweep, over tiles of queries, does.
 * Where dBias is a sum over sequences, heads or keys, a task takes that whole axis. */
#include "attention/cpu/engine.h"

#include <math.h>
#include <string.h>

enum { MAX_SPAN_KEYS = 1024, TASKS_PER_WORKER = 4 };
enum { SEQUENCES, HEADS, SPANS, N_AXES };

typedef struct {
    const pd_cpu_engine *engine;
    const pd_flash_call *call;
    size_t span_keys;
    size_t sizes[N_AXES], n_parts[N_AXES]; /* of the sweep over keys; an axis has one part, or one for each index */
    size_t worker_floats;                  /* the loop's scratch, then a span's dK and dV */
    size_t n_tiles;                        /* of the longest sequence's queries for one KV head */
    float *workspace, *d_bias;
} pass;

static size_t span_keys_for(const pd_cpu_engine *engine, size_t n_heads) {
    const size_t n_keys = PD_MIN(engine->desc->kv_len, engine->desc->max_total_kv);
    const size_t n_spans = PD_DIV_UP((size_t)engine->n_workers * TASKS_PER_WORKER, n_heads);
    const size_t wanted = engine->two_sweeps ? PD_MIN(PD_DIV_UP(n_keys, n_spans), (size_t)MAX_SPAN_KEYS) : n_keys;
    return PD_ROUND_UP(wanted, PD_FLASH_BLOCK_KEYS);
}

static pass lay_out(const pd_cpu_engine *engine) {
    const pd_sdpa_desc *d = engine->desc;
    const size_t n_keys = PD_MIN(d->kv_len, d->max_total_kv), n_queries = (size_t)d->q_len * (d->q_heads / d->kv_heads);
    pass p = {engine, .sizes = {d->batch, d->kv_heads}, .n_tiles = PD_DIV_UP(n_queries, PD_FLASH_TILE_QUERIES)};
    p.n_parts[SEQUENCES] = d->bias_gradient && d->bias.shape[0] == 1 ? 1 : d->batch;
    p.n_parts[HEADS] = d->bias_gradient && d->bias.shape[1] == 1 ? 1 : d->kv_heads;
    p.span_keys = span_keys_for(engine, p.n_parts[SEQUENCES] * p.n_parts[HEADS]);
    p.sizes[SPANS] = PD_DIV_UP(n_keys, p.span_keys);
    p.n_parts[SPANS] = d->bias_gradient && d->bias.shape[3] == 1 ? 1 : p.sizes[SPANS];
    p.worker_floats = pd_flash_scratch_floats(d) + 2 * p.span_keys * pd_flash_width(d);
    return p;
}

static double key_tasks(const pass *p) {
    return (double)p->n_parts[SEQUENCES] * (double)p->n_parts[HEADS] * (double)p->n_parts[SPANS];
}

static double query_tasks(const pass *p) {
    return (double)(p->sizes[SEQUENCES] * p->sizes[HEADS]) * (double)p->n_tiles;
}

static double bias_elements(const pd_sdpa_desc *d) {
    double count = d->bias_gradient;
    for (int axis = 0; axis < 4; axis++) count *= (double)d->bias.shape[axis];
    return count;
}

double pd_cpu_backward_workspace(const pd_cpu_engine *engine) {
    return ((double)lay_out(engine).worker_floats * engine->n_workers + bias_elements(engine->desc)) * sizeof(float);
}

/* The share of the work that the busiest thread has. */
static double largest_share(const pd_cpu_engine *engine, double n_tasks) {
    return ceil(n_tasks / engine->n_workers) / n_tasks;
}

/* In products. */
double pd_cpu_backward_cost(const pd_cpu_engine *engine) {
    const pass p = lay_out(engine);
    const double over_keys = largest_share(engine, key_tasks(&p));
    return engine->two_sweeps ? 4 * over_keys + 3 * largest_share(engine, query_tasks(&p)) : 5 * over_keys;
}

/* ---------------------------------------------------------------- the sweeps */

static float *scratch_of(const pass *p, uint32_t worker) { return p->workspace + worker * p->worker_floats; }

static void differentiate_tile(const pass *p, pd_flash_tile *tile, size_t first_query, pd_flash_keys keys,
                               const pd_flash_gradients *gradients, uint32_t worker) {
    const pd_flash_call *call = p->call;
    const size_t n_left = (size_t)tile->seq.n_tokens * call->group - first_query;
    pd_cpu_fill_tile(tile, first_query, PD_MIN(n_left, (size_t)PD_FLASH_TILE_QUERIES), keys);
    if (tile->keys.first == tile->keys.end && !gradients->wants_d_q) return;
    const float *sums = p->engine->multiplier->products->differentiate(tile, gradients, scratch_of(p, worker));
    for (size_t i = 0; i < tile->n_queries && gradients->wants_d_q; i++, sums += pd_flash_width(call->desc)) {
        const int64_t token = (int64_t)tile->seq.q_start + tile->queries[i].token;
        pd_cpu_store_row(p->engine, &call->d_q,
                         pd_flash_offset(&call->d_q, tile->seq.index, tile->queries[i].head, token), sums,
                         call->d_scores.descale * call->k.factor);
    }
}

static void clear_padding(const pass *p, const pd_flash_sequence *seq, int32_t kv_head) {
    const pd_flash_call *call = p->call;
    const pd_sdpa_desc *d = call->desc;
    if (!d->ragged_q)
        pd_cpu_fill_rows(p->engine, &call->d_q, seq->index, kv_head * (int32_t)call->group, call->group, seq->n_tokens,
                         d->q_len, 0);
    if (d->ragged_kv) return;
    pd_cpu_fill_rows(p->engine, &call->d_k, seq->index, kv_head, 1, seq->n_keys, d->kv_len, 0);
    pd_cpu_fill_rows(p->engine, &call->d_v, seq->index, kv_head, 1, seq->n_keys, d->kv_len, 0);
}

static void sweep_span(const pass *p, const size_t at[N_AXES], uint32_t worker) {
    const pd_flash_call *call = p->call;
    pd_flash_tile tile = {call, pd_flash_sequence_at(call, (int32_t)at[SEQUENCES]), .kv_head = (int32_t)at[HEADS]};
    const pd_flash_sequence *seq = &tile.seq;
    const size_t first_key = at[SPANS] * p->span_keys, width = pd_flash_width(call->desc);
    if (first_key == 0)
        clear_padding(p, seq, tile.kv_head);
    else if (first_key >= (size_t)seq->n_keys)
        return;

    const size_t n_keys = PD_MIN(seq->n_keys - first_key, p->span_keys);
    const size_t n_floats = PD_ROUND_UP(n_keys, PD_FLASH_BLOCK_KEYS) * width;
    const pd_flash_keys keys = {(int32_t)first_key, (int32_t)(first_key + n_keys)};
    float *d_k = scratch_of(p, worker) + pd_flash_scratch_floats(call->desc), *d_v = d_k + n_floats;
    const pd_flash_gradients gradients = {!p->engine->two_sweeps, d_k, d_v, keys.first, p->d_bias};
    memset(d_k, 0, 2 * n_floats * sizeof *d_k);
    for (size_t query = 0; query < (size_t)seq->n_tokens * call->group; query += PD_FLASH_TILE_QUERIES)
        differentiate_tile(p, &tile, query, keys, &gradients, worker);

    for (size_t i = 0; i < n_keys; i++) {
        const int64_t token = seq->kv_start + (int64_t)(first_key + i);
        pd_cpu_store_row(p->engine, &call->d_k, pd_flash_offset(&call->d_k, seq->index, tile.kv_head, token),
                         d_k + i * width, call->d_scores.descale * call->q.factor);
        pd_cpu_store_row(p->engine, &call->d_v, pd_flash_offset(&call->d_v, seq->index, tile.kv_head, token),
                         d_v + i * width, call->weights.descale * call->d_o.factor * call->dropout_scale);
    }
}

static void sweep_keys(const void *context, size_t task, uint32_t worker) {
    const pass *p = context;
    size_t first[N_AXES], end[N_AXES], at[N_AXES];
    for (int axis = N_AXES - 1; axis >= 0; task /= p->n_parts[axis--]) {
        /* Backwards, since under a causal mask the first keys have the most queries. */
        first[axis] = p->n_parts[axis] - 1 - task % p->n_parts[axis];
        end[axis] = p->n_parts[axis] == 1 ? p->sizes[axis] : first[axis] + 1;
    }
    for (at[SEQUENCES] = first[SEQUENCES]; at[SEQUENCES] < end[SEQUENCES]; at[SEQUENCES]++)
        for (at[HEADS] = first[HEADS]; at[HEADS] < end[HEADS]; at[HEADS]++)
            for (at[SPANS] = first[SPANS]; at[SPANS] < end[SPANS]; at[SPANS]++) sweep_span(p, at, worker);
}

static void sweep_queries(const void *context, size_t task, uint32_t worker) {
    const pass *p = context;
    const size_t head = task / p->n_tiles, first_query = task % p->n_tiles * PD_FLASH_TILE_QUERIES;
    const pd_flash_sequence seq = pd_flash_sequence_at(p->call, (int32_t)(head / p->sizes[HEADS]));
    if (first_query >= (size_t)seq.n_tokens * p->call->group) return;
    pd_flash_tile tile = {p->call, seq, .kv_head = (int32_t)(head % p->sizes[HEADS])};
    differentiate_tile(p, &tile, first_query, (pd_flash_keys){0, seq.n_keys}, &(pd_flash_gradients){.wants_d_q = true},
                       worker);
}

static void store_bias_row(const void *context, size_t row, uint32_t worker) {
    (void)worker;
    const pass *p = context;
    const pd_sdpa_desc *d = p->call->desc;
    const int64_t size = (int64_t)pd_sdpa_type_size(d->bias_type);
    int64_t offset = 0;
    for (int64_t axis = 2, rest = (int64_t)row; axis >= 0; rest /= d->bias.shape[axis--])
        offset += rest % d->bias.shape[axis] * d->bias.strides[axis];
    p->engine->platform->kernel->write((char *)p->call->args->d_bias + offset * size, d->bias_type,
                                       d->bias.strides[3] * size, p->d_bias + row * d->bias.shape[3], d->bias.shape[3],
                                       1);
}

void pd_cpu_backward(const pd_cpu_engine *engine, const pd_flash_call *call, void *workspace) {
    const pd_sdpa_desc *d = call->desc;
    const double n_operations = (double)d->batch * d->q_heads * d->q_len * d->kv_len * 4 * (d->qk_dim + d->v_dim);
    const size_t n_biases = (size_t)bias_elements(d);
    pass p = lay_out(engine);
    p.call = call;
    p.workspace = workspace;
    if (n_biases) p.d_bias = memset(scratch_of(&p, engine->n_workers), 0, n_biases * sizeof(float));
    pd_cpu_share_out(engine->platform, engine->n_workers, (size_t)key_tasks(&p), n_operations, sweep_keys, &p);
    if (engine->two_sweeps)
        pd_cpu_share_out(engine->platform, engine->n_workers, (size_t)query_tasks(&p), n_operations, sweep_queries, &p);
    if (n_biases)
        pd_cpu_share_out(engine->platform, engine->n_workers, n_biases / d->bias.shape[3], (double)n_biases,
                         store_bias_row, &p);
}
