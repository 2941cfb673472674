/* The forward loop for many queries. A block of keys is packed once and serves all of a tile's panels, each under a
 * running softmax. */
#ifndef PD_ATTENTION_CPU_FLASH_MANY_H
#define PD_ATTENTION_CPU_FLASH_MANY_H

#include "attention/cpu/flash_panel.h"

#define SLACK 6.0F /* how far a score may lie above `largest`, where that may lag */

/* A vector of queries. */
typedef struct {
    lane_keys keys;
    vec largest, total;
} running_softmax;

typedef struct {
    const pd_flash_tile *tile;
    size_t width;
    float *q, *sums;                /* panels */
    float *keys, *values;           /* of the block: along and across */
    float *scores, *addends, *kept; /* [key][query], of one panel */
    key_block block;
    running_softmax softmax[TILE_QUERIES / VEC_LANES];
} forward_loop;

/* Turns a column of products into weights, packed across, and returns the factor by which earlier ones have shrunk. */
VEC_INLINE vec soften_across(forward_loop *f, const panel *p, size_t column, bool plain) {
    const pd_flash_call *call = f->tile->call;
    running_softmax *running = &f->softmax[(p->first + column) / VEC_LANES];
    const lane_keys keys = running->keys;
    const size_t from = p->from, to = p->to;
    const bool sees_all = p->sees_all;
    const float scale = call->score_scale;
    float *scores = f->scores + column;
    vec largest = running->largest, total = vec_splat(0);
    for (size_t i = from, base = f->block.base; i < to; i++) {
        vec score = vec_load(scores + i * PANEL) * scale;
        if (!plain && call->has_addends) score = add_to_score(score, vec_load(f->addends + i * PANEL + column));
        if (!sees_all) score = hide_outside(score, keys, (int32_t)(base + i));
        vec_store(scores + i * PANEL, score);
        largest = vec_max(score, largest);
    }
    /* Shrinking the sums costs AMX a pass of its own, and weights a little above 1 harm nothing but FP8. */
    if (USES_AMX && plain) largest = vec_select(largest > running->largest + SLACK, largest, running->largest);
    for (size_t i = from; i < to; i += PER_WORD) {
        vec weights[PER_WORD];
        VEC_UNROLL for (size_t j = 0; j < PER_WORD; j++) {
            const size_t at = (i + j) * PANEL;
            total += weights[j] = exp_of(vec_load(scores + at) - largest);
            if (!plain)
                weights[j] = drop_and_round(call, weights[j], call->desc->dropout ? f->kept + at + column : NULL);
        }
        vec_store(scores + i / PER_WORD * PANEL, words_across(weights));
    }
    const vec keep = exp_of(running->largest - largest);
    running->largest = largest;
    running->total = vec_fma(running->total, keep, total);
    return keep;
}

static void attend_panel(forward_loop *f, const panel *p) {
    const pd_flash_call *call = f->tile->call;
    const bool plain = !call->has_addends && !call->desc->dropout && !call->rounds && !call->args->fp8.amax_s;
    multiply_keys(f->scores, f->keys, f->width, f->q + p->first * f->width, call->k.dim, p);
    if (call->has_addends) make_across(f->addends, make_addends, f->tile, &f->block, p);
    if (call->desc->dropout) make_across(f->kept, make_kept, f->tile, &f->block, p);
    vec keep[2] = {0};
    for (size_t column = 0; column < p->n_columns; column += VEC_LANES)
        keep[column / VEC_LANES] = plain ? soften_across(f, p, column, true) : soften_across(f, p, column, false);
    add_weighted(f->sums + p->first * f->width, keep, f->values, f->width, f->scores, call->v.dim, p);
}

static float *attend_many(pd_flash_tile *tile, float *scratch) {
    const pd_flash_call *call = tile->call;
    const size_t width = pd_flash_width(call->desc), n_queries = tile->n_queries;
    forward_loop f = {.tile = tile, .width = width};
    stage room;
    room.width = width;
    f.scores = take_floats(&scratch, (size_t)BLOCK_KEYS * PANEL);
    f.addends = take_floats(&scratch, (size_t)BLOCK_KEYS * PANEL);
    f.kept = take_floats(&scratch, (size_t)BLOCK_KEYS * PANEL);
    f.keys = take_floats(&scratch, BLOCK_KEYS * width);
    f.values = take_floats(&scratch, BLOCK_KEYS * width);
    f.q = take_floats(&scratch, TILE_QUERIES * width);
    f.sums = take_floats(&scratch, TILE_QUERIES * width);
    room.floats = take_floats(&scratch, TILE_QUERIES * width);

    int64_t offsets[TILE_QUERIES] = {0};
    pack_panels(f.q, width, query_rows(tile, &call->q, offsets, &room), n_queries, f.keys);
    clear_panels(f.sums, width, n_queries, call->v.dim);
    for (size_t i = 0; i < columns_for(n_queries); i += VEC_LANES)
        f.softmax[i / VEC_LANES] = (running_softmax){keys_across(tile, i), vec_splat(-FLT_MAX), vec_splat(0)};

    for (int32_t key = tile->keys.first; locate_block(tile, key, &f.block); key = f.block.base + BLOCK_KEYS) {
        const size_t from = round_down_to_rows(f.block.from), to = round_up_to_rows(f.block.to);
        pack_along(f.keys, width, rows_of(&call->k, f.block.k_offsets, from, to, &room), from, to);
        pack_block_across(f.values, width, rows_of(&call->v, f.block.v_offsets, from, to, &room), from, to);
        panel p;
        for (size_t first = 0; first < n_queries; first += PANEL)
            if (meet(tile, first, &f.block, &p)) attend_panel(&f, &p);
    }

    for (size_t i = 0; i < n_queries; i++) {
        tile->queries[i].largest = f.softmax[i / VEC_LANES].largest[i % VEC_LANES];
        tile->queries[i].total = f.softmax[i / VEC_LANES].total[i % VEC_LANES];
    }
    panels_to_rows(f.q, width, f.sums, n_queries, call->v.dim);
    return f.q;
}

#endif
