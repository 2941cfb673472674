#include "tests/device/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ROWS = 64, MAX_BIASES = 1280, MAX_VOCAB = 262144, UNTOUCHED = -7 };
/* How near to a border of min-p or top-p, or to the best score, rounding may decide. */
#define SLACK 1e-4

/* The host's side of one operation. Row i has slot n_rows - 1 - i. */
typedef struct {
    uint32_t n_rows, vocab;
    float *logits;
    uint16_t *histories;
    uint32_t *masks;
    pd_sample_row rows[MAX_ROWS];
    pd_logit_bias biases[MAX_BIASES * 4];
    uint32_t n_biases;
    pd_sample_result results[MAX_ROWS];
    pd_sample_op op;
} batch;

static void open_for_sampling(uint32_t vocab) {
    rig_open();
    rig_reserve((pd_device_limits){MAX_ROWS, 8, 8, MAX_ROWS, vocab});
}

/* Greedy rows of roughly normal logits. Rounded to `type`, they have many ties. */
static batch *new_batch(uint32_t n_rows, uint32_t vocab, float deviation, pd_dtype type) {
    batch *b = check_alloc(1, sizeof *b);
    size_t count = (size_t)n_rows * vocab;
    b->n_rows = n_rows, b->vocab = vocab;
    b->logits = rig_random(count, 0, deviation / 2, PD_F32);
    for (size_t i = 0; i < count; i++) b->logits[i] += deviation * 2 * (pd_rng_unit(&rig_rng) - pd_rng_unit(&rig_rng));
    rig_round(b->logits, count, type);
    b->histories = check_alloc(count, sizeof *b->histories);
    b->masks = check_alloc((size_t)n_rows * pd_mask_words(vocab), sizeof *b->masks);
    for (uint32_t i = 0; i < n_rows; i++)
        b->rows[i] = (pd_sample_row){.repetition_penalty = 1,
                                     .top_p = 1,
                                     .noise_seed = pd_rng_next(&rig_rng),
                                     .target = -1,
                                     .n_top = -1,
                                     .slot = n_rows - 1 - i};
    return b;
}

static float *logits_of(const batch *b, uint32_t row) { return b->logits + (size_t)row * b->vocab; }
static uint16_t *history_of(const batch *b, uint32_t row) {
    return b->histories + (size_t)b->rows[row].slot * b->vocab;
}

/* A row's biases must be added one after another. */
static void add_bias(batch *b, uint32_t row, uint32_t token, float bias) {
    CHECK(b->n_biases < PD_COUNT(b->biases));
    if (!b->rows[row].n_biases++) b->rows[row].first_bias = b->n_biases;
    b->biases[b->n_biases++] = (pd_logit_bias){(int32_t)token, bias};
}

static void put_batch(batch *b) {
    size_t count = (size_t)b->n_rows * b->vocab;
    int32_t last_tokens[MAX_ROWS];
    for (size_t i = 0; i < MAX_ROWS; i++) last_tokens[i] = UNTOUCHED;
    b->op = (pd_sample_op){.results = rig_alloc(sizeof b->results),
                           .logits = rig_put(b->logits, count * sizeof *b->logits),
                           .rows = rig_put(b->rows, sizeof b->rows),
                           .biases = rig_put(b->biases, sizeof b->biases),
                           .last_tokens = rig_put(last_tokens, sizeof last_tokens),
                           .histories = rig_put(b->histories, count * sizeof *b->histories),
                           .n_rows = b->n_rows,
                           .vocab_size = b->vocab,
                           .masks = rig_put(b->masks, sizeof *b->masks * b->n_rows * pd_mask_words(b->vocab))};
}

static void run(batch *b) {
    rig->ops->write(rig, (void *)b->op.rows, b->rows, sizeof b->rows);
    memset(b->results, 0x7f, sizeof b->results); /* every bit set would read as the token -1 */
    rig->ops->write(rig, b->op.results, b->results, sizeof b->results);
    rig->ops->sample(rig, &b->op);
    memcpy(b->results, rig_get(b->op.results, sizeof b->results), sizeof b->results);
}

/* ---------------------------------------------------------------- the reference */

static int descending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x < y) - (x > y);
}

static double *sorted_copy(const double *values, uint32_t count) {
    double *sorted = memcpy(check_alloc(count, sizeof *sorted), values, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, descending);
    return sorted;
}

/* In float, where the test's biases and penalties keep equal logits equal. */
static double *adjusted_logits(const batch *b, uint32_t index) {
    const pd_sample_row *row = &b->rows[index];
    float *x = memcpy(check_alloc(b->vocab, sizeof *x), logits_of(b, index), b->vocab * sizeof *x);
    for (uint32_t i = row->first_bias; i < row->first_bias + row->n_biases; i++)
        x[b->biases[i].token] += b->biases[i].bias;
    for (uint32_t token = 0; token < b->vocab && row->penalised; token++) {
        uint16_t seen = history_of(b, index)[token], count = seen & PD_HISTORY_COUNT;
        if (seen) x[token] = x[token] > 0 ? x[token] / row->repetition_penalty : x[token] * row->repetition_penalty;
        x[token] -= row->frequency_penalty * (float)count + (count ? row->presence_penalty : 0);
    }
    return ref_widen(x, b->vocab);
}

/* The least logit that the rules keep. A positive slack keeps the doubtful ones, a negative one drops them. */
static double lowest_kept(const pd_sample_row *row, const double *sorted, uint32_t vocab, double slack) {
    double temperature = row->temperature, total = 0, above = 0;
    uint32_t n = 1;
    while (n < vocab && exp((sorted[n] - sorted[0]) / temperature) >= row->min_p * (1 - slack) &&
           (!row->top_k || n < row->top_k || sorted[n] == sorted[n - 1]))
        n++;
    if (row->top_p >= 1) return sorted[n - 1];
    for (uint32_t i = 0; i < n; i++) total += exp((sorted[i] - sorted[0]) / temperature);
    for (uint32_t i = 0; i < n; i++) {
        above += exp((sorted[i] - sorted[0]) / temperature);
        if (above >= (row->top_p + slack) * total) return sorted[i];
    }
    return sorted[n - 1];
}

static double score_of(const pd_sample_row *row, const double *logits, uint32_t token) {
    return logits[token] / row->temperature + pd_gumbel_noise(row->noise_seed, token);
}

static void expect_token(const batch *b, uint32_t index, const double *logits, const double *sorted) {
    const pd_sample_row *row = &b->rows[index];
    uint32_t got = (uint32_t)b->results[index].token, best = 0;
    while (logits[best] != sorted[0]) best++;
    if (got >= b->vocab || row->temperature == 0) {
        if (got != best) rig_report("the token is %d; the largest logit is at %u", (int32_t)got, best);
        return;
    }
    double surely = lowest_kept(row, sorted, b->vocab, -SLACK), maybe = lowest_kept(row, sorted, b->vocab, SLACK);
    double best_score = score_of(row, logits, best);
    for (uint32_t token = 0; token < b->vocab; token++)
        if (logits[token] >= surely && score_of(row, logits, token) > best_score)
            best = token, best_score = score_of(row, logits, token);
    if (logits[got] < maybe || !(score_of(row, logits, got) >= best_score - SLACK * (1 + fabs(best_score) / 100)))
        rig_report("the token is %u (logit %.7g, score %.7g), not %u (%.7g, %.7g); logits from %.7g up are kept", got,
                   logits[got], score_of(row, logits, got), best, logits[best], best_score, maybe);
}

static void expect_logprobs(const batch *b, uint32_t index) {
    const pd_sample_result *got = &b->results[index];
    if (b->rows[index].n_top < 0 || (uint32_t)got->token >= b->vocab) return;
    const double *logits = ref_widen(logits_of(b, index), b->vocab), *sorted = sorted_copy(logits, b->vocab);
    double total = 0;
    for (uint32_t token = 0; token < b->vocab; token++) total += exp(logits[token] - sorted[0]);
    double log_total = sorted[0] + log(total);
    rig_tally tally = {.name = "(logprob, top_logprobs, the logits of top_tokens)"};
    rig_compare(&tally, 0, 0, got->logprob, logits[got->token] - log_total, 1e-4);
    for (size_t i = 0; i < PD_MIN((uint32_t)b->rows[index].n_top, b->vocab); i++) {
        uint32_t token = (uint32_t)got->top_tokens[i];
        rig_compare(&tally, 1, i, got->top_logprobs[i], sorted[i] - log_total, 1e-4);
        rig_compare(&tally, 2, i, token < b->vocab ? logits[token] : NAN, sorted[i], 0);
        for (size_t j = 0; j < i; j++)
            if (got->top_tokens[j] == got->top_tokens[i]) rig_report("top_tokens holds %u twice", token);
    }
    rig_conclude(&tally);
}

/* Also brings the host's history up to date. */
static void expect_records(const batch *b, uint32_t index) {
    const pd_sample_row *row = &b->rows[index];
    int32_t token = b->results[index].token, want = row->target >= 0 ? UNTOUCHED : PD_MAX(token, 0);
    int32_t got = *(const int32_t *)rig_get(b->op.last_tokens + row->slot, sizeof got);
    if (got != want) rig_report("last_tokens holds %d, not %d", got, want);
    uint16_t *history = history_of(b, index);
    if (row->penalised && row->target < 0 && (uint32_t)token < b->vocab)
        history[token] += (history[token] & PD_HISTORY_COUNT) < PD_HISTORY_COUNT;
    size_t bytes = b->vocab * sizeof *history;
    if (memcmp(rig_get(b->op.histories + (size_t)row->slot * b->vocab, bytes), history, bytes) != 0)
        rig_report("the history is wrong after token %d", token);
}

static void name_row(const batch *b, uint32_t index) {
    const pd_sample_row *r = &b->rows[index];
    rig_case(
        "vocab=%u row %u of %u: biases=%u penalised=%d temperature=%g min_p=%g top_k=%u top_p=%g target=%d n_top=%d",
        b->vocab, index, b->n_rows, r->n_biases, r->penalised, r->temperature, r->min_p, r->top_k, r->top_p, r->target,
        r->n_top);
}

/* `failing_rows` has a bit for each row that must give -1. */
static void run_and_check(batch *b, uint64_t failing_rows) {
    run(b);
    for (uint32_t i = 0; i < b->n_rows; i++) {
        name_row(b, i);
        bool fails = failing_rows >> i & 1;
        if (fails || b->rows[i].target >= 0) {
            int32_t want = fails ? -1 : b->rows[i].target;
            if (b->results[i].token != want) rig_report("the token is %d, not %d", b->results[i].token, want);
        } else {
            const double *logits = adjusted_logits(b, i);
            expect_token(b, i, logits, sorted_copy(logits, b->vocab));
        }
        if (!fails) expect_logprobs(b, i);
        expect_records(b, i);
    }
}

/* ---------------------------------------------------------------- tests */

#define PICK(...) ((const float[]){__VA_ARGS__})[pd_rng_below(&rig_rng, PD_COUNT(((const float[]){__VA_ARGS__})))]

static void draw_rules(batch *b, uint32_t index) {
    pd_sample_row *row = &b->rows[index];
    const float *logits = logits_of(b, index);
    row->temperature = PICK(0, 1e-4F, 0.3F, 0.7F, 1, 1, 2, 50);
    row->min_p = PICK(0, 0, 0, 0.01F, 0.3F, 1);
    row->top_k = (uint32_t)PICK(0, 0, 0, 1, 2, 50, 3000, 1e6F);
    row->top_p = PICK(1, 1, 1e-6F, 0.3F, 0.9F, 0.999F);
    row->n_top = (int32_t)PICK(-1, -1, -1, -1, 0, 1, 5, PD_MAX_TOP_LOGPROBS);
    if (b->vocab < PD_MAX_TOP_LOGPROBS) row->n_top = PD_MIN(row->n_top, (int32_t)b->vocab);
    if (index % 8 == 7) row->target = (int32_t)pd_rng_below(&rig_rng, b->vocab), row->n_top = PD_MAX(row->n_top, 0);
    for (uint32_t token = 1; token < b->vocab && index % 3 == 1 && row->n_biases < 100; token++)
        if (logits[token] > 2 || token == b->vocab - 1) add_bias(b, index, token, PICK(-INFINITY, -2, 0.5F, 4));
    row->penalised = index % 4 == 2;
    if (row->penalised) {
        row->repetition_penalty = PICK(1, 2, 0.5F);
        row->frequency_penalty = PICK(0, 0.25F, -0.125F);
        row->presence_penalty = PICK(0, 1.5F, -1);
    }
    for (uint32_t token = 0; token < b->vocab; token += 1 + pd_rng_below(&rig_rng, 3))
        history_of(b, index)[token] = (uint16_t)PICK(PD_HISTORY_IN_PROMPT, PD_HISTORY_IN_PROMPT + 2, 1, 5);
}

TEST(follows_every_mix_of_rules) {
    static const uint32_t shapes[][3] = {/* vocabulary, rows, rounds */
                                         {2, 8, 2},     {37, MAX_ROWS, 4}, {1000, MAX_ROWS, 4}, {4099, 33, 1},
                                         {50257, 8, 1}, {128256, 1, 1},    {MAX_VOCAB, 3, 1}};
    for (size_t s = 0; s < PD_COUNT(shapes); s++) {
        open_for_sampling(shapes[s][0]);
        for (uint32_t round = 0; round < shapes[s][2] * (rig_is_gpu() ? 6 : 1); round++) {
            batch *b = new_batch(shapes[s][1], shapes[s][0], round % 3 ? 1 : 3, round % 2 ? PD_BF16 : PD_F32);
            for (uint32_t i = 0; i < b->n_rows; i++) draw_rules(b, i);
            put_batch(b);
            run_and_check(b, 0);
        }
        rig_close();
    }
}

TEST(greedy_takes_the_lowest_of_equal_tokens) {
    enum { VOCAB = 50257 };
    static const uint32_t ties[][2] = {{0, VOCAB - 1}, {VOCAB - 2, VOCAB - 1}, {31, 32}, {1025, 40000}, {4095, 4096}};
    open_for_sampling(VOCAB);
    batch *b = new_batch(PD_COUNT(ties), VOCAB, 1, PD_F32);
    for (uint32_t i = 0; i < b->n_rows; i++) logits_of(b, i)[ties[i][0]] = logits_of(b, i)[ties[i][1]] = 30;
    for (uint32_t token = 0; token < VOCAB; token++) logits_of(b, 2)[token] -= 1000;
    put_batch(b);
    run_and_check(b, 0);
    rig_close();
}

TEST(equal_logits_are_kept_or_dropped_together) {
    enum { VOCAB = 5000 };
    open_for_sampling(VOCAB);
    batch *b = new_batch(32, VOCAB, 1, PD_F32);
    for (uint32_t i = 0; i < b->n_rows; i++) {
        for (uint32_t token = 0; token < VOCAB; token++)
            logits_of(b, i)[token] = i & 2 && token % 3 ? -0.5F : token % 2 ? 0.0F : -0.0F;
        b->rows[i].temperature = 1;
        b->rows[i].top_k = i & 1 ? 2 : 0;
        b->rows[i].top_p = i & 1 ? 1 : 0.01F;
        b->rows[i].n_top = i & 4 ? PD_MAX_TOP_LOGPROBS : -1;
    }
    put_batch(b);
    run_and_check(b, 0);
    rig_close();
}

TEST(a_bad_row_fails_alone) {
    enum { VOCAB = MAX_BIASES, N_KINDS = 6 };
    open_for_sampling(VOCAB);
    batch *b = new_batch(2 * N_KINDS, VOCAB, 1, PD_F32);
    uint64_t failing = 0;
    for (uint32_t first = 0; first < b->n_rows; first += N_KINDS) {
        for (uint32_t i = first; i < first + N_KINDS; i++) {
            b->rows[i].penalised = true;
            b->rows[i].temperature = first ? 1 : 0;
            b->rows[i].top_p = 0.9F;
            b->rows[i].n_top = first ? 3 : -1;
        }
        logits_of(b, first)[VOCAB - 1] = NAN;
        logits_of(b, first + 1)[700] = INFINITY;
        for (uint32_t token = 0; token < VOCAB; token++) add_bias(b, first + 2, token, -INFINITY);
        for (uint32_t token = 0; token < VOCAB; token++) logits_of(b, first + 3)[token] = NAN;
        failing |= (uint64_t)0xf << first;
        for (uint32_t token = 1; token < VOCAB; token++) add_bias(b, first + 4, token, -INFINITY);
        for (uint32_t token = 5; token < VOCAB; token++) logits_of(b, first + 5)[token] = -INFINITY;
    }
    put_batch(b);
    run_and_check(b, failing);
    rig_close();
}

TEST(histories_count_and_saturate) {
    open_for_sampling(101);
    batch *b = new_batch(3, 101, 1, PD_F32);
    for (uint32_t i = 0; i < b->n_rows; i++) b->rows[i].penalised = true;
    b->rows[0].frequency_penalty = 0.5F;
    logits_of(b, 1)[7] = logits_of(b, 2)[100] = 50;
    history_of(b, 1)[7] = PD_HISTORY_COUNT - 2;
    history_of(b, 2)[100] = PD_HISTORY_IN_PROMPT + PD_HISTORY_COUNT - 2;
    put_batch(b);
    for (int step = 0; step < 12; step++) run_and_check(b, 0);
    CHECK_EQ(history_of(b, 1)[7], PD_HISTORY_COUNT);
    rig_close();
}

/* With 11 degrees of freedom, chi-square passes 49 once in a million trials. */
TEST(draws_follow_the_distribution) {
    enum { VOCAB = 300, KEPT = 12, ROUNDS = 300 };
    open_for_sampling(VOCAB);
    batch *b = new_batch(MAX_ROWS, VOCAB, 1, PD_F32);
    for (uint32_t i = 0; i < MAX_ROWS; i++) {
        memmove(logits_of(b, i), b->logits, VOCAB * sizeof *b->logits);
        b->rows[i].temperature = 0.5F;
        b->rows[i].top_k = KEPT;
    }
    put_batch(b);
    double counts[VOCAB] = {0}, total = 0, chi_square = 0;
    for (int round = 0; round < ROUNDS; round++) {
        for (uint32_t i = 0; i < MAX_ROWS; i++) b->rows[i].noise_seed = pd_rng_next(&rig_rng);
        run(b);
        for (uint32_t i = 0; i < MAX_ROWS; i++) {
            CHECK((uint32_t)b->results[i].token < VOCAB);
            counts[b->results[i].token]++;
        }
    }
    const double *logits = ref_widen(b->logits, VOCAB), *sorted = sorted_copy(logits, VOCAB);
    for (int i = 0; i < KEPT; i++) total += exp(sorted[i] / 0.5);
    for (int token = 0; token < VOCAB; token++) {
        double expected = exp(logits[token] / 0.5) / total * ROUNDS * MAX_ROWS;
        if (logits[token] < sorted[KEPT - 1])
            CHECK_EQ(counts[token], 0);
        else
            chi_square += (counts[token] - expected) * (counts[token] - expected) / expected;
    }
    CHECK_NEAR(chi_square, 0, 49);
    rig_close();
}
