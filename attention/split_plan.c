#include "attention/split_plan.h"

#include "base/math.h"

#include <stdlib.h>
#include <string.h>

/* Starting a job costs about as much as this many tiles. */
enum { JOB_OVERHEAD_TILES = 2, PIECE_WORDS = sizeof(pd_piece) / sizeof(uint32_t) };

typedef struct {
    const pd_split_shape *shape;
    pd_worker *workers;
    pd_plan_words *out;
    uint64_t share, dealt; /* in tiles */
    uint32_t n_pieces, n_partials, n_merges;
} dealer;

uint32_t *pd_append_words(pd_plan_words *out, size_t count) {
    PD_ASSERT(count <= out->capacity - out->size);
    out->size += count;
    return out->words + out->size - count;
}

static uint32_t lines_of(const pd_split_shape *shape, const pd_attn_seq *seq) {
    return seq->n_queries * shape->heads_per_kv_head;
}

/* The job that starts at `first_line`, as if it were one piece. */
static pd_piece job_at(const pd_split_shape *shape, const pd_attn_seq *seq, uint32_t first_line) {
    pd_piece job = {.lines = {0, first_line, PD_MIN(shape->job_lines, lines_of(shape, seq) - first_line)},
                    .first_position = seq->n_keys - seq->n_queries,
                    .partial = -1};
    uint32_t earliest = job.first_position + first_line / shape->heads_per_kv_head;
    const uint32_t alignment = shape->in_spans ? PD_SPAN_ALIGNMENT : PD_TILE_KEYS;
    if (shape->window && earliest >= shape->window)
        job.first_key = (earliest + 1 - shape->window) / alignment * alignment;
    job.end_key = job.first_position + (first_line + job.lines.n_lines - 1) / shape->heads_per_kv_head + 1;
    return job;
}

static uint32_t tiles_of(const pd_piece *piece) { return PD_DIV_UP(piece->end_key - piece->first_key, PD_TILE_KEYS); }

static void append_piece(dealer *d, pd_piece piece) {
    memcpy(pd_append_words(d->out, PIECE_WORDS), &piece, sizeof piece);
    d->n_pieces++;
}

static void deal_in_shares(dealer *d, pd_piece job) {
    d->dealt += JOB_OVERHEAD_TILES;
    const uint32_t n_pieces = (uint32_t)((d->dealt + tiles_of(&job) - 1) / d->share - d->dealt / d->share + 1);
    if (n_pieces > 1) d->workers[d->n_merges++].merge = (pd_merge){job.lines, d->n_partials, n_pieces};
    for (pd_piece piece = job; piece.first_key < job.end_key; piece.first_key = piece.end_key) {
        piece.worker = (uint32_t)(d->dealt / d->share);
        pd_worker *worker = &d->workers[piece.worker];
        uint64_t room = d->share - d->dealt % d->share;
        piece.end_key = (uint32_t)PD_MIN(job.end_key, piece.first_key + room * PD_TILE_KEYS);
        if (n_pieces > 1) piece.partial = (int32_t)d->n_partials++;
        if (worker->n_pieces++ == 0) worker->pieces = (uint32_t)d->out->size;
        append_piece(d, piece);
        d->dealt += tiles_of(&piece);
    }
}

static void deal_jobs(dealer *d, pd_seq_run run, void (*deal)(dealer *, pd_piece)) {
    const pd_split_shape *shape = d->shape;
    uint32_t pages = (uint32_t)d->out->size;
    memset(d->workers, 0, shape->n_workers * sizeof *d->workers);
    for (const pd_attn_seq *seq = run.seqs; seq < run.seqs + run.n_seqs; seq++) {
        size_t n_pages = PD_DIV_UP(seq->n_keys, shape->page_tokens);
        memcpy(pd_append_words(d->out, n_pages), seq->pages[shape->group], n_pages * sizeof(int32_t));
    }
    for (const pd_attn_seq *seq = run.seqs; seq < run.seqs + run.n_seqs; seq++) {
        for (uint32_t line = 0; line < lines_of(shape, seq); line += shape->job_lines) {
            pd_piece job = job_at(shape, seq, line);
            job.lines.first_row = run.first_row;
            job.pages = pages;
            deal(d, job);
        }
        run.first_row += seq->n_queries;
        pages += PD_DIV_UP(seq->n_keys, shape->page_tokens);
    }
}

static uint64_t share_of(const pd_split_shape *shape, pd_seq_run run) {
    uint64_t total = 0;
    for (const pd_attn_seq *seq = run.seqs; seq < run.seqs + run.n_seqs; seq++)
        for (uint32_t line = 0; line < lines_of(shape, seq); line += shape->job_lines) {
            pd_piece job = job_at(shape, seq, line);
            total += JOB_OVERHEAD_TILES + tiles_of(&job);
        }
    return PD_MAX(PD_DIV_UP(total, shape->n_workers), 1);
}

uint32_t pd_split_plan(const pd_split_shape *shape, pd_seq_run run, pd_worker *workers, pd_plan_words *out) {
    dealer d = {shape, workers, out, .share = share_of(shape, run)};
    deal_jobs(&d, run, deal_in_shares);
    return d.n_merges;
}

uint32_t pd_count_jobs(const pd_split_shape *shape, pd_seq_run run) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < run.n_seqs; i++) count += PD_DIV_UP(lines_of(shape, &run.seqs[i]), shape->job_lines);
    return count;
}

static int by_worker_then_longest(const void *left, const void *right) {
    const pd_piece *a = left, *b = right;
    return a->worker != b->worker ? (int)a->worker - (int)b->worker : (int)tiles_of(b) - (int)tiles_of(a);
}

static void deal_whole_or_in_spans(dealer *d, pd_piece job) {
    uint32_t n_spans = 0;
    if (d->shape->in_spans && tiles_of(&job) > d->share)
        for (uint32_t key = job.first_key; key < job.end_key; key = pd_span_end(key)) n_spans++;
    if (n_spans < 2 || d->n_partials + n_spans > pd_max_partials(d->shape)) {
        append_piece(d, job);
        return;
    }
    d->workers[d->n_merges++].merge = (pd_merge){job.lines, d->n_partials, n_spans};
    for (pd_piece piece = job; piece.first_key < job.end_key; piece.first_key = piece.end_key) {
        piece.end_key = PD_MIN(job.end_key, pd_span_end(piece.first_key));
        piece.partial = (int32_t)d->n_partials++;
        append_piece(d, piece);
    }
}

static void give_each_to_the_idlest(pd_piece *pieces, uint32_t n_pieces, uint32_t n_workers) {
    uint32_t tiles[PD_MAX_WORKERS] = {0};
    PD_ASSERT(n_workers <= PD_MAX_WORKERS);
    for (pd_piece *piece = pieces; piece < pieces + n_pieces; piece++) {
        for (uint32_t worker = 1; worker < n_workers; worker++)
            if (tiles[worker] < tiles[piece->worker]) piece->worker = worker;
        tiles[piece->worker] += JOB_OVERHEAD_TILES + tiles_of(piece);
    }
}

uint32_t pd_unsplit_plan(const pd_split_shape *shape, pd_seq_run run, pd_worker *workers, pd_plan_words *out) {
    dealer d = {shape, workers, out, .share = share_of(shape, run), .n_partials = shape->n_workers};
    deal_jobs(&d, run, deal_whole_or_in_spans);
    const uint32_t first_word = (uint32_t)out->size - d.n_pieces * PIECE_WORDS;
    pd_piece *pieces = (pd_piece *)(out->words + first_word);
    qsort(pieces, d.n_pieces, sizeof *pieces, by_worker_then_longest);
    give_each_to_the_idlest(pieces, d.n_pieces, shape->n_workers);
    qsort(pieces, d.n_pieces, sizeof *pieces, by_worker_then_longest);
    for (uint32_t i = 0; i < d.n_pieces; i++) {
        pd_worker *worker = &workers[pieces[i].worker];
        if (worker->n_pieces++ == 0) worker->pieces = first_word + i * PIECE_WORDS;
    }
    return d.n_merges;
}

size_t pd_split_plan_max_words(const pd_split_shape *shape, uint32_t max_seqs, uint32_t max_rows, uint32_t max_keys) {
    size_t max_jobs = max_seqs + (size_t)max_rows * shape->heads_per_kv_head / shape->job_lines;
    return (size_t)max_seqs * PD_DIV_UP(max_keys, shape->page_tokens) +
           (max_jobs + pd_max_partials(shape)) * PIECE_WORDS + (size_t)shape->n_workers * PD_WORKER_WORDS;
}
