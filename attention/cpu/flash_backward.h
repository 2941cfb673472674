/* The backward loop. With W the weights, recomputed from the statistics, and delta a query's sum of dO * O:
 *
 *     dS = W * (dO V' - delta)      dQ += scale dS K      dK += scale dS' Q      dV += W' dO
 *
 * Each panel finds its W and dS and adds to its own dQ. The sums over queries wait for the whole tile. */
#ifndef PD_ATTENTION_CPU_FLASH_BACKWARD_H
#define PD_ATTENTION_CPU_FLASH_BACKWARD_H

#include "attention/cpu/flash_panel.h"

enum { SHEET_STRIDE = PD_FLASH_SHEET_STRIDE };

/* A vector of queries. One that sees no key, or is past the tile's end, has an infinite log_total and so no weights. */
typedef struct {
    lane_keys keys;
    vec log_total, delta;
} lane_statistics;

typedef struct {
    const pd_flash_tile *tile;
    const pd_flash_gradients *gradients;
    size_t width;
    float *q, *d_o, *d_q;                      /* panels */
    float *q_across, *d_o_across;              /* of the tile */
    float *keys, *values, *keys_across;        /* of the block */
    float *scores, *d_scores, *addends, *kept; /* [key][query], of one panel */
    float *tile_weights, *tile_d_scores;       /* [key][query], of the tile, packed along */
    vec amax;
    key_block block;
    lane_statistics statistics[TILE_QUERIES / VEC_LANES];
} backward_loop;

/* `spare` holds two rows. */
static lane_statistics statistics_across(const pd_flash_tile *tile, size_t first, float *spare, size_t width) {
    const pd_flash_call *call = tile->call;
    lane_statistics lanes = {keys_across(tile, first), vec_splat(INFINITY), vec_splat(0)};
    for (size_t i = 0; i < VEC_LANES && first + i < tile->n_queries; i++) {
        const float log_total = *(const float *)(call->stats.data + query_offset(tile, &call->stats, first + i));
        if (log_total == -INFINITY) continue;
        read_padded(spare, &call->o, query_offset(tile, &call->o, first + i));
        read_padded(spare + width, &call->d_o, query_offset(tile, &call->d_o, first + i));
        vec sum = vec_splat(0);
        for (size_t j = 0; j < call->o.dim; j += VEC_LANES)
            sum = vec_fma(vec_load(spare + j), vec_load(spare + width + j), sum);
        lanes.log_total[i] = log_total;
        lanes.delta[i] = vec_sum(sum) * call->o.factor * call->d_o.factor;
    }
    return lanes;
}

/* Turns a column of both products into W and dS. Leaves dS packed across in d_scores, and unscaled in `scores`. */
VEC_INLINE void differentiate_softmax(backward_loop *b, const panel *p, size_t column, bool plain) {
    const pd_flash_call *call = b->tile->call;
    const lane_statistics lanes = b->statistics[(p->first + column) / VEC_LANES];
    const float score_scale = call->score_scale, scale = call->scale;
    const float d_weight_scale = call->d_o.factor * call->v.factor * call->dropout_scale;
    const bool sees_all = p->sees_all;
    float *scores = b->scores + column, *d_scores = b->d_scores + column;
    float *tile_weights = b->tile_weights + (p->first + column) / PER_WORD;
    float *tile_d_scores = b->tile_d_scores + (p->first + column) / PER_WORD;
    for (size_t i = p->from, to = p->to, base = b->block.base; i < to; i += PER_WORD) {
        vec results[PER_WORD];
        VEC_UNROLL for (size_t j = 0; j < PER_WORD; j++) {
            const size_t at = (i + j) * PANEL;
            const float *kept = !plain && call->desc->dropout ? b->kept + at + column : NULL;
            vec score = vec_load(scores + at) * score_scale, d_weight = vec_load(d_scores + at);
            if (!plain && call->has_addends) score = add_to_score(score, vec_load(b->addends + at + column));
            if (!sees_all) score = hide_outside(score, lanes.keys, (int32_t)(base + i + j));
            if (kept) d_weight *= vec_load(kept);
            vec weight = exp_of(score - lanes.log_total);
            const vec d_score = weight * vec_fma(d_weight, vec_splat(d_weight_scale), -lanes.delta);
            results[j] = d_score * scale;
            if (!plain) {
                vec_store(scores + at, d_score);
                b->amax = vec_max(vec_abs(results[j]), b->amax);
                weight = drop_and_round(call, weight, kept);
                if (call->rounds) results[j] = round_to_fp8(results[j] * call->d_scores.scale, call->desc->type);
            }
            store_along(tile_weights + (i + j) * SHEET_STRIDE, weight);
            store_along(tile_d_scores + (i + j) * SHEET_STRIDE, results[j]);
        }
        vec_store(d_scores + i / PER_WORD * PANEL, words_across(results));
    }
}

static void add_to_bias_gradient(const backward_loop *b, const panel *p) {
    int64_t strides[4];
    pd_flash_dense_strides(&b->tile->call->desc->bias, strides);
    const size_t from = PD_MAX(p->from, b->block.from), to = PD_MIN(p->to, b->block.to);
    for (size_t i = 0; i < p->n_queries; i++) {
        float *row =
            b->gradients->d_bias + grid_offset(strides, b->tile, &b->tile->queries[p->first + i], b->block.base);
        for (size_t key = from; key < to; key++) row[key * strides[3]] += b->scores[key * PANEL + i];
    }
}

static void differentiate_panel(backward_loop *b, const panel *p) {
    const pd_flash_call *call = b->tile->call;
    const bool plain = !call->has_addends && !call->desc->dropout && !call->rounds && !call->args->fp8.amax_dp;
    const size_t width = b->width, at = p->first * width;
    multiply_keys(b->scores, b->keys, width, b->q + at, call->k.dim, p);
    multiply_keys(b->d_scores, b->values, width, b->d_o + at, call->v.dim, p);
    if (call->has_addends) make_across(b->addends, make_addends, b->tile, &b->block, p);
    if (call->desc->dropout) make_across(b->kept, make_kept, b->tile, &b->block, p);
    for (size_t column = 0; column < p->n_columns; column += VEC_LANES)
        plain ? differentiate_softmax(b, p, column, true) : differentiate_softmax(b, p, column, false);
    if (b->gradients->d_bias) add_to_bias_gradient(b, p);
    if (b->gradients->wants_d_q) add_weighted(b->d_q + at, NULL, b->keys_across, width, b->d_scores, call->k.dim, p);
}

/* For the places of the block that a panel does not see. */
static void clear_sheets(const backward_loop *b, const panel *p, size_t from, size_t to) {
    for (size_t at = from * SHEET_STRIDE + p->first / PER_WORD; from < to; from++, at += SHEET_STRIDE) {
        memset(b->tile_weights + at, 0, PANEL / PER_WORD * sizeof(float));
        memset(b->tile_d_scores + at, 0, PANEL / PER_WORD * sizeof(float));
    }
}

/* sums[key] grows by the sum over `seen`, its queries, of sheet[key][query] times packed[query]. */
static void add_over_queries(float *sums, const float *sheet, const float *packed, size_t width, size_t dim,
                             const panel *seen) {
    const size_t first = seen->first / PER_WORD, depth = words_for(seen->n_queries);
    multiply((product){sums, sheet + first, packed + first * width, width, SHEET_STRIDE, 1, width, depth, .adds = true},
             seen->from, seen->to, dim);
}

static void differentiate_block(backward_loop *b, stage *room) {
    const pd_flash_call *call = b->tile->call;
    const pd_flash_gradients *g = b->gradients;
    const size_t from = round_down_to_rows(b->block.from), to = round_up_to_rows(b->block.to), width = b->width;
    const rows keys = rows_of(&call->k, b->block.k_offsets, from, to, room);
    pack_along(b->keys, width, keys, from, to);
    if (PER_WORD > 1 && g->wants_d_q) pack_block_across(b->keys_across, width, keys, from, to);
    pack_along(b->values, width, rows_of(&call->v, b->block.v_offsets, from, to, room), from, to);

    panel p, seen = {.from = from, .to = to}; /* the panels that see a block are neighbours */
    for (size_t first = 0; first < b->tile->n_queries; first += PANEL) {
        if (!meet(b->tile, first, &b->block, &p)) continue;
        differentiate_panel(b, &p);
        clear_sheets(b, &p, from, p.from);
        clear_sheets(b, &p, p.to, to);
        if (!seen.n_queries) seen.first = first;
        seen.n_queries += p.n_queries;
    }
    if (!g->d_k) return;
    const size_t at = (b->block.base - g->first_key) * width;
    add_over_queries(g->d_k + at, b->tile_d_scores, b->q_across, width, call->k.dim, &seen);
    add_over_queries(g->d_v + at, b->tile_weights, b->d_o_across, width, call->v.dim, &seen);
}

static void divide_scratch(backward_loop *b, stage *room, float *scratch) {
    float **const of_a_panel[] = {&b->scores, &b->d_scores, &b->addends, &b->kept};
    float **const of_a_block[] = {&b->keys, &b->values, &b->keys_across};
    float **const of_a_tile[] = {&b->q, &b->d_o, &b->d_q, &b->q_across, &b->d_o_across, &room->floats};
    b->tile_weights = take_floats(&scratch, (size_t)BLOCK_KEYS * SHEET_STRIDE);
    b->tile_d_scores = take_floats(&scratch, (size_t)BLOCK_KEYS * SHEET_STRIDE);
    for (size_t i = 0; i < PD_COUNT(of_a_panel); i++)
        *of_a_panel[i] = take_floats(&scratch, (size_t)BLOCK_KEYS * PANEL);
    for (size_t i = 0; i < PD_COUNT(of_a_block); i++) *of_a_block[i] = take_floats(&scratch, BLOCK_KEYS * b->width);
    for (size_t i = 0; i < PD_COUNT(of_a_tile); i++) *of_a_tile[i] = take_floats(&scratch, TILE_QUERIES * b->width);
    if (PER_WORD == 1) b->keys_across = b->keys;
}

static void pack_both_ways(const backward_loop *b, const pd_flash_tensor *tensor, float *panels, float *across,
                           stage *room) {
    int64_t offsets[TILE_QUERIES] = {0};
    const rows r = query_rows(b->tile, tensor, offsets, room);
    pack_panels(panels, b->width, r, b->tile->n_queries, b->keys);
    if (b->gradients->d_k) pack_across(across, b->width, r, 0, columns_for(b->tile->n_queries));
}

static float *differentiate(const pd_flash_tile *tile, const pd_flash_gradients *gradients, float *scratch) {
    const pd_flash_call *call = tile->call;
    backward_loop b = {.tile = tile, .gradients = gradients, .width = pd_flash_width(call->desc)};
    stage room = {.width = b.width};
    divide_scratch(&b, &room, scratch);
    pack_both_ways(&b, &call->q, b.q, b.q_across, &room);
    pack_both_ways(&b, &call->d_o, b.d_o, b.d_o_across, &room);
    for (size_t i = 0; i < columns_for(tile->n_queries); i += VEC_LANES)
        b.statistics[i / VEC_LANES] = statistics_across(tile, i, b.keys, b.width);
    if (gradients->wants_d_q) clear_panels(b.d_q, b.width, tile->n_queries, call->q.dim);
    for (int32_t key = tile->keys.first; locate_block(tile, key, &b.block); key = b.block.base + BLOCK_KEYS)
        differentiate_block(&b, &room);
    pd_flash_raise_amax(call->args->fp8.amax_dp, vec_largest(b.amax));
    if (gradients->wants_d_q) panels_to_rows(b.q, b.width, b.d_q, tile->n_queries, call->q.dim);
    return b.q;
}

#endif
