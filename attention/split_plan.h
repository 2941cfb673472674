/* Deals a ragged batch out evenly to the workers of our own GPU kernels, so that a long context among short ones, or a
 * few queries behind a long prefix, still keeps the whole GPU reading.
 *
 * A line is a query and one of the heads that share a KV head, numbered query * heads + head within its sequence. A job
 * is a few lines against their visible keys, in tiles. The jobs are laid end to end and cut into equal shares:
 *
 *     jobs      | a a a a a a a a a | b b | c c c c |
 *     workers   |    0    |    1    |    2    |  3  |      a and c are split, and their partial results merged
 *
 * Every KV head follows the same plan.
 *
 * A deterministic plan instead cuts keys into spans at fixed positions. A line's result over each span is folded into
 * that over the spans before it, from left to right, so the bits are the same whether one worker does it or a merge. */
#ifndef PD_ATTENTION_SPLIT_PLAN_H
#define PD_ATTENTION_SPLIT_PLAN_H

#include "attention/attention.h"

enum { PD_TILE_KEYS = 64, PD_MAX_WORKERS = 512 };

/* In spans, a piece starts at a multiple of every kernel's tile, so that a key always has the same place in one. */
enum { PD_SPAN_ALIGNMENT = 128, PD_SPAN_PARTIALS_PER_WORKER = 8 };

/* Of the span that holds `key`. Short spans share out a decode better, and each costs a prompt a restart. */
PD_SHARED_INLINE uint32_t pd_span_end(uint32_t key) { return (key | (key < 2048 ? 1023 : 2047)) + 1; }

typedef struct {
    uint32_t first_row; /* of the sequence, in the batch */
    uint32_t first_line, n_lines;
} pd_line_range;

/* One worker's part of a job. */
typedef struct {
    pd_line_range lines;
    uint32_t first_position; /* of the sequence's first query */
    uint32_t first_key;      /* a multiple of PD_TILE_KEYS */
    uint32_t end_key;
    uint32_t pages;  /* where the sequence's page table starts, in the plan's words */
    int32_t partial; /* where the result goes; -1 for the output itself */
    uint32_t worker;
} pd_piece;

typedef struct {
    pd_line_range lines;
    uint32_t first_partial, n_partials;
} pd_merge;

typedef struct {
    uint32_t pieces; /* where they start, in the plan's words */
    uint32_t n_pieces;
    pd_merge merge; /* the plan's i-th merge is kept with worker i; n_partials is 0 past the last */
} pd_worker;

enum { PD_WORKER_WORDS = sizeof(pd_worker) / sizeof(uint32_t) };

/* Page tables and pieces, appended one after another, so that only what is used needs uploading. */
typedef struct {
    uint32_t *words;
    size_t size, capacity;
} pd_plan_words;

uint32_t *pd_append_words(pd_plan_words *out, size_t count);

typedef struct {
    uint32_t n_workers;
    uint32_t job_lines;
    uint32_t heads_per_kv_head, page_tokens;
    uint32_t group, window;
    bool in_spans; /* then worker i keeps the fold of a piece's earlier spans in partial i */
} pd_split_shape;

static inline uint32_t pd_max_partials(const pd_split_shape *shape) {
    return shape->n_workers * (shape->in_spans ? PD_SPAN_PARTIALS_PER_WORKER : 2);
}

/* Sequences that follow each other in a batch. */
typedef struct {
    const pd_attn_seq *seqs;
    uint32_t n_seqs, first_row;
} pd_seq_run;

/* Plans the run into n_workers `workers` and `out`. Returns the number of merges, which is below n_workers. */
uint32_t pd_split_plan(const pd_split_shape *shape, pd_seq_run run, pd_worker *workers, pd_plan_words *out);
uint32_t pd_count_jobs(const pd_split_shape *shape, pd_seq_run run);
/* Deals out whole jobs, the longest first. The jobs of one sequence then pass over its keys together, and find them in
 * the cache. In spans, a job that is more than a worker's share is dealt out span by span while partials last. Returns
 * as pd_split_plan does. */
uint32_t pd_unsplit_plan(const pd_split_shape *shape, pd_seq_run run, pd_worker *workers, pd_plan_words *out);
/* The most words that one plan adds, with room for its workers. */
size_t pd_split_plan_max_words(const pd_split_shape *shape, uint32_t max_seqs, uint32_t max_rows, uint32_t max_keys);

#endif
