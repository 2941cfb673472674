/* The host's half of our own GPU kernels, which CI can check without a GPU. */
#include "attention/split_plan.h"
#include "base/math.h"
#include "tests/support/check.h"

#include <string.h>

enum { MAX_SEQS = 12, MAX_QUERIES = 40, MAX_KEYS = 3000, MAX_WORKERS = 40, FIRST_ROW = 5, PAGE = 16 };

typedef struct {
    pd_split_shape shape;
    pd_attn_seq seqs[MAX_SEQS];
    int32_t pages[MAX_SEQS][PD_DIV_UP(MAX_KEYS, PAGE)];
    uint32_t n_seqs, n_merges;
    pd_worker workers[MAX_WORKERS];
    pd_plan_words plan;
} fixture;

/* Visits the pieces in the order in which they were dealt. */
typedef struct {
    const fixture *f;
    uint32_t worker, index, n_partials, n_merges;
} walk;

static const pd_piece *next_piece(walk *w) {
    for (; w->worker < w->f->shape.n_workers; w->worker++, w->index = 0) {
        const pd_worker *worker = &w->f->workers[w->worker];
        if (w->index < worker->n_pieces) return (const pd_piece *)(w->f->plan.words + worker->pieces) + w->index++;
    }
    return NULL;
}

static void plan(fixture *f) {
    size_t capacity = pd_split_plan_max_words(&f->shape, MAX_SEQS, MAX_SEQS * MAX_QUERIES, MAX_KEYS);
    f->plan = (pd_plan_words){check_alloc(capacity, sizeof(uint32_t)), 0, capacity};
    f->n_merges = (f->shape.in_spans ? pd_unsplit_plan : pd_split_plan)(
        &f->shape, (pd_seq_run){f->seqs, f->n_seqs, FIRST_ROW}, f->workers, &f->plan);
}

static void randomise(fixture *f, pd_rng *rng) {
    uint32_t n_workers = 1 + pd_rng_below(rng, MAX_WORKERS), heads = 1 + pd_rng_below(rng, 8);
    uint32_t window = pd_rng_below(rng, 2) ? 1 + pd_rng_below(rng, 700) : 0;
    f->shape = (pd_split_shape){n_workers, pd_rng_below(rng, 2) ? 16 : 64, heads, PAGE, 1, window, false};
    f->n_seqs = pd_rng_below(rng, MAX_SEQS + 1);
    for (uint32_t i = 0; i < f->n_seqs; i++) {
        uint32_t n_queries = pd_rng_below(rng, 2) ? 1 : 1 + pd_rng_below(rng, MAX_QUERIES);
        f->seqs[i] =
            (pd_attn_seq){n_queries, n_queries + pd_rng_below(rng, MAX_KEYS - MAX_QUERIES), {NULL, f->pages[i]}};
        for (size_t page = 0; page < PD_COUNT(f->pages[i]); page++)
            f->pages[i][page] = (int32_t)pd_rng_below(rng, 1 << 20);
    }
}

static void check_job(walk *w, const pd_attn_seq *seq, pd_line_range lines) {
    const pd_split_shape *shape = &w->f->shape;
    const uint32_t first_position = seq->n_keys - seq->n_queries, first_partial = w->n_partials;
    const uint32_t earliest = first_position + lines.first_line / shape->heads_per_kv_head;
    const uint32_t latest = first_position + (lines.first_line + lines.n_lines - 1) / shape->heads_per_kv_head;
    uint32_t key = shape->window && earliest >= shape->window ? earliest + 1 - shape->window : 0, n_pieces = 0;
    for (key -= key % PD_TILE_KEYS; key <= latest; n_pieces++) {
        const pd_piece *piece = next_piece(w);
        CHECK(piece && memcmp(&piece->lines, &lines, sizeof lines) == 0);
        CHECK(piece->first_key == key && key % PD_TILE_KEYS == 0 && piece->end_key > key &&
              piece->end_key <= latest + 1);
        CHECK_EQ(piece->first_position, first_position);
        CHECK(memcmp(w->f->plan.words + piece->pages, seq->pages[1], sizeof(int32_t) * (latest / PAGE + 1)) == 0);
        key = piece->end_key;
        CHECK_EQ(piece->partial, n_pieces == 0 && key > latest ? -1 : (int32_t)w->n_partials++);
    }
    pd_merge merge = {lines, first_partial, n_pieces};
    if (n_pieces > 1) CHECK(memcmp(&w->f->workers[w->n_merges++].merge, &merge, sizeof merge) == 0);
}

TEST(every_visible_key_is_dealt_once_and_merged) {
    fixture *f = check_alloc(1, sizeof *f);
    for (uint64_t seed = 0; seed < 500; seed++) {
        check_context("seed %d", (int)seed);
        randomise(f, &(pd_rng){.seed = seed});
        plan(f);
        walk w = {.f = f};
        for (uint32_t i = 0, row = FIRST_ROW; i < f->n_seqs; row += f->seqs[i++].n_queries) {
            uint32_t n_lines = f->seqs[i].n_queries * f->shape.heads_per_kv_head;
            for (uint32_t line = 0; line < n_lines; line += f->shape.job_lines)
                check_job(&w, &f->seqs[i], (pd_line_range){row, line, PD_MIN(f->shape.job_lines, n_lines - line)});
        }
        CHECK(next_piece(&w) == NULL);
        CHECK(w.n_merges == f->n_merges && w.n_merges < f->shape.n_workers && w.n_partials < 2 * f->shape.n_workers);
        CHECK_EQ(f->workers[w.n_merges].merge.n_partials, 0);
    }
}

TEST(one_long_context_among_short_ones_is_shared_out) {
    fixture *f = check_alloc(1, sizeof *f);
    f->shape = (pd_split_shape){10, 16, 4, PAGE, 0, 0, false};
    for (f->n_seqs = 0; f->n_seqs < 4; f->n_seqs++)
        f->seqs[f->n_seqs] = (pd_attn_seq){1, f->n_seqs ? 64 : 2944, {f->pages[0]}};
    plan(f);
    walk w = {.f = f};
    uint32_t keys[10] = {0};
    for (const pd_piece *piece; (piece = next_piece(&w));) keys[w.worker] += piece->end_key - piece->first_key;
    for (int i = 0; i < 10; i++) CHECK(keys[i] <= 6 * PD_TILE_KEYS);
}

TEST(unsplit_jobs_go_to_the_idlest_worker) {
    fixture *f = check_alloc(1, sizeof *f);
    uint32_t words[256];
    f->seqs[0] = (pd_attn_seq){5, 5, {f->pages[0]}};
    f->seqs[1] = (pd_attn_seq){40, 1030, {f->pages[1]}};
    f->plan = (pd_plan_words){words, 0, PD_COUNT(words)};
    f->shape = (pd_split_shape){2, 128, 4, PAGE, 0, 0, false};
    CHECK_EQ(pd_count_jobs(&f->shape, (pd_seq_run){f->seqs, 2, 0}), 3);
    pd_unsplit_plan(&f->shape, (pd_seq_run){f->seqs, 2, FIRST_ROW}, f->workers, &f->plan);
    const pd_piece wanted[] = {{{FIRST_ROW + 5, 128, 32}, 990, 0, 1030, 1, -1, 0},
                               {{FIRST_ROW + 5, 0, 128}, 990, 0, 1022, 1, -1, 1},
                               {{FIRST_ROW, 0, 20}, 0, 0, 5, 0, -1, 1}};
    CHECK(f->workers[0].n_pieces == 1 && memcmp(words + f->workers[0].pieces, wanted, sizeof *wanted) == 0);
    CHECK(f->workers[1].n_pieces == 2 && memcmp(words + f->workers[1].pieces, wanted + 1, 2 * sizeof *wanted) == 0);
}

/* Returns where the piece of these lines that starts at `key` ends, having checked where its result goes. */
static uint32_t check_span(const fixture *f, pd_line_range lines, uint32_t key, uint32_t end_key, uint32_t n_before) {
    walk w = {.f = f};
    const pd_piece *piece;
    do CHECK((piece = next_piece(&w)));
    while (piece->first_key != key || memcmp(&piece->lines, &lines, sizeof lines) != 0);
    CHECK_EQ(piece->worker, w.worker);
    CHECK_EQ(piece->end_key, piece->partial < 0 ? end_key : PD_MIN(end_key, pd_span_end(key)));
    if (piece->partial < 0) {
        CHECK_EQ(n_before, 0);
        return end_key;
    }
    const pd_worker *owner = f->workers;
    while (memcmp(&owner->merge.lines, &lines, sizeof lines) != 0) CHECK(++owner < f->workers + f->n_merges);
    CHECK_EQ(piece->partial, owner->merge.first_partial + n_before);
    CHECK((uint32_t)piece->partial >= f->shape.n_workers && (uint32_t)piece->partial < pd_max_partials(&f->shape));
    CHECK_EQ(piece->end_key == end_key, n_before + 1 == owner->merge.n_partials);
    return piece->end_key;
}

TEST(a_deterministic_plan_cuts_only_between_spans) {
    fixture *f = check_alloc(1, sizeof *f);
    uint32_t n_merges = 0;
    for (uint64_t seed = 0; seed < 200; seed++) {
        check_context("seed %d", (int)seed);
        randomise(f, &(pd_rng){.seed = seed});
        const pd_split_shape *shape = &f->shape;
        f->shape.in_spans = true, f->shape.job_lines = 128, f->shape.window *= 3;
        plan(f);
        CHECK(f->n_merges < shape->n_workers);
        n_merges += f->n_merges;
        for (uint32_t i = 0, row = FIRST_ROW; i < f->n_seqs; row += f->seqs[i++].n_queries) {
            const uint32_t heads = shape->heads_per_kv_head, n_lines = f->seqs[i].n_queries * heads;
            const uint32_t first_end = f->seqs[i].n_keys - f->seqs[i].n_queries + 1;
            for (uint32_t line = 0; line < n_lines; line += shape->job_lines) {
                const pd_line_range lines = {row, line, PD_MIN(shape->job_lines, n_lines - line)};
                const uint32_t end = first_end + (line + lines.n_lines - 1) / heads,
                               earliest_end = first_end + line / heads;
                uint32_t key = shape->window && earliest_end > shape->window ? earliest_end - shape->window : 0, n = 0;
                for (key -= key % PD_SPAN_ALIGNMENT; key < end;) key = check_span(f, lines, key, end, n++);
            }
        }
    }
    CHECK(n_merges > 100);
}
