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
    uint32_t n_partials, n_merges;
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
    if (shape->window && earliest >= shape->window)
        job.first_key = (earliest + 1 - shape->window) / PD_TILE_KEYS * PD_TILE_KEYS;
    job.end_key = job.first_position + (first_line + job.lines.n_lines - 1) / shape->heads_per_kv_head + 1;
    return job;
}

static uint32_t tiles_of(const pd_piece *piece) { return PD_DIV_UP(piece->end_key - piece->first_key, PD_TILE_KEYS); }

static void append_piece(dealer *d, pd_piece piece) {
    memcpy(pd_append_words(d->out, PIECE_WORDS), &piece, sizeof piece);
}

static void deal_in_shares(dealer *d, pd_piece job) {
    d->dealt += JOB_OVERHEAD_TILES;
    const uint32_t n_pieces = (uint32_t)((d->dealt + tiles_of(&job) - 1) / d->share - d->dealt / d->share + 1);
    if (n_pieces > 1) d->workers[d->n_merges++].merge = (pd_merge){job.lines, d->n_partials, n_pieces};
    for (pd_piece piece = job; piece.first_key < job.end_key; piece.first_key = piece.end_key) {
        pd_worker *worker = &d->workers[d->dealt / d->share];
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

uint32_t pd_split_plan(const pd_split_shape *shape, pd_seq_run run, pd_worker *workers, pd_plan_words *out) {
    uint64_t total = 0;
    for (const pd_attn_seq *seq = run.seqs; seq < run.seqs + run.n_seqs; seq++)
        for (uint32_t line = 0; line < lines_of(shape, seq); line += shape->job_lines) {
            pd_piece job = job_at(shape, seq, line);
            total += JOB_OVERHEAD_TILES + tiles_of(&job);
        }
    dealer d = {.shape = shape, .workers = workers, .out = out, .share = PD_MAX(PD_DIV_UP(total, shape->n_workers), 1)};
    deal_jobs(&d, run, deal_in_shares);
    return d.n_merges;
}

uint32_t pd_count_jobs(const pd_split_shape *shape, pd_seq_run run) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < run.n_seqs; i++) count += PD_DIV_UP(lines_of(shape, &run.seqs[i]), shape->job_lines);
    return count;
}

/* While jobs are being dealt, `partial` is their worker. */
static int by_worker_then_longest(const void *left, const void *right) {
    const pd_piece *a = left, *b = right;
    return a->partial != b->partial ? a->partial - b->partial : (int)tiles_of(b) - (int)tiles_of(a);
}

void pd_unsplit_plan(const pd_split_shape *shape, pd_seq_run run, pd_worker *workers, pd_plan_words *out) {
    deal_jobs(&(dealer){.shape = shape, .workers = workers, .out = out}, run, append_piece);
    const uint32_t n_jobs = pd_count_jobs(shape, run), first_word = (uint32_t)out->size - n_jobs * PIECE_WORDS;
    pd_piece *jobs = (pd_piece *)(out->words + first_word);
    qsort(jobs, n_jobs, sizeof *jobs, by_worker_then_longest);
    /* Meanwhile, a worker's `pieces` is the tiles that it has been given. */
    for (pd_piece *job = jobs; job < jobs + n_jobs; job++) {
        pd_worker *idlest = workers;
        for (pd_worker *worker = workers; worker < workers + shape->n_workers; worker++)
            if (worker->pieces < idlest->pieces) idlest = worker;
        idlest->pieces += JOB_OVERHEAD_TILES + tiles_of(job);
        job->partial = (int32_t)(idlest - workers);
    }
    qsort(jobs, n_jobs, sizeof *jobs, by_worker_then_longest);
    for (uint32_t i = 0; i < n_jobs; i++) {
        pd_worker *worker = &workers[jobs[i].partial];
        if (worker->n_pieces++ == 0) worker->pieces = first_word + i * PIECE_WORDS;
        jobs[i].partial = -1;
    }
}

size_t pd_split_plan_max_words(const pd_split_shape *shape, uint32_t max_seqs, uint32_t max_rows, uint32_t max_keys) {
    size_t max_jobs = max_seqs + (size_t)max_rows * shape->heads_per_kv_head / shape->job_lines;
    return (size_t)max_seqs * PD_DIV_UP(max_keys, shape->page_tokens) + max_jobs * PIECE_WORDS +
           (size_t)shape->n_workers * (PIECE_WORDS + PD_WORKER_WORDS);
}
