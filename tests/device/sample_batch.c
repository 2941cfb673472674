#include "tests/device/sample_batch.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { UNTOUCHED = -7 };
/* How near to a border of min-p or top-p, or to the best score, rounding may decide. */
#define SLACK 1e-4

void open_for_sampling(uint32_t vocab) {
    rig_open();
    rig_reserve((pd_device_limits){MAX_ROWS, 8, 8, MAX_ROWS, vocab});
}

batch *new_batch(uint32_t n_rows, uint32_t vocab, float deviation, pd_dtype type) {
    batch *b = check_alloc(1, sizeof *b);
    size_t count = (size_t)n_rows * vocab;
    b->n_rows = n_rows, b->vocab = vocab;
    b->logits = rig_random(count, 0, deviation / 2, PD_F32);
    for (size_t i = 0; i < count; i++) b->logits[i] += deviation * 2 * (pd_rng_unit(&rig_rng) - pd_rng_unit(&rig_rng));
    rig_round(b->logits, count, type);
    b->histories = check_alloc(count, sizeof *b->histories);
    b->masks = check_alloc((size_t)n_rows * pd_mask_words(vocab), sizeof *b->masks);
    for (uint32_t i = 0; i < n_rows; i++)
        b->rows[i] = (pd_sample_row){.mask = i,
                                     .repetition_penalty = 1,
                                     .top_p = 1,
                                     .noise_seed = pd_rng_next(&rig_rng),
                                     .target = -1,
                                     .n_top = -1,
                                     .slot = n_rows - 1 - i};
    return b;
}

void add_bias(batch *b, uint32_t row, uint32_t token, float bias) {
    CHECK(b->n_biases < PD_COUNT(b->biases));
    if (!b->rows[row].n_biases++) b->rows[row].first_bias = b->n_biases;
    b->biases[b->n_biases++] = (pd_logit_bias){(int32_t)token, bias};
}

void add_guess(batch *b, uint32_t row, int32_t guess) {
    pd_sample_row *next = &b->rows[row + 1], own = *next;
    *next = b->rows[row];
    next->mask = own.mask, next->noise_seed = own.noise_seed, next->n_guesses_before++;
    b->rows[row].has_guess = true, b->rows[row].guess = guess;
}

void put_batch(batch *b) {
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

void run_batch(batch *b) {
    rig->ops->write(rig, (void *)b->op.rows, b->rows, sizeof b->rows);
    memset(b->results, 0x7f, sizeof b->results); /* every bit set would read as the token -1 */
    rig->ops->write(rig, b->op.results, b->results, sizeof b->results);
    for (uint32_t i = 0; i < b->n_rows; i++) b->op.has_guesses |= b->rows[i].has_guess;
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

static void count_token(uint16_t *entry) { *entry += (*entry & PD_HISTORY_COUNT) < PD_HISTORY_COUNT; }

/* In float, where the test's biases and penalties keep equal logits equal. */
static double *adjusted_logits(const batch *b, uint32_t index) {
    const pd_sample_row *row = &b->rows[index];
    float *x = memcpy(check_alloc(b->vocab, sizeof *x), logits_of(b, index), b->vocab * sizeof *x);
    for (uint32_t token = 0; token < b->vocab && row->masked; token++)
        if (!(mask_of(b, index)[token / 32] & 1U << token % 32)) x[token] = -INFINITY;
    for (uint32_t i = row->first_bias; i < row->first_bias + row->n_biases; i++)
        x[b->biases[i].token] += b->biases[i].bias;
    size_t history_bytes = b->vocab * sizeof(uint16_t);
    uint16_t *history = memcpy(check_alloc(1, history_bytes), history_of(b, index), history_bytes);
    for (uint32_t i = index - row->n_guesses_before; i < index; i++) count_token(&history[b->rows[i].guess]);
    for (uint32_t token = 0; token < b->vocab && row->penalised; token++) {
        uint16_t seen = history[token], count = seen & PD_HISTORY_COUNT;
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

double *probabilities_of(const batch *b, uint32_t row) {
    double *values = adjusted_logits(b, row), *sorted = sorted_copy(values, b->vocab), total = 0;
    double lowest = lowest_kept(&b->rows[row], sorted, b->vocab, 0);
    for (double *x = values; x < values + b->vocab; total += *x++)
        *x = *x < lowest ? 0 : exp((*x - sorted[0]) / b->rows[row].temperature);
    for (uint32_t token = 0; token < b->vocab; token++) values[token] /= total;
    return values;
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

/* For a row that follows no guess. Also brings the host's history up to date. */
static void expect_records(const batch *b, uint32_t index) {
    const pd_sample_row *row = &b->rows[index];
    uint16_t *history = history_of(b, index);
    int32_t token, want;
    for (uint32_t i = index;; i++) {
        token = b->results[i].token, want = row->target >= 0 ? UNTOUCHED : PD_MAX(token, 0);
        if (row->penalised && row->target < 0 && (uint32_t)token < b->vocab) count_token(&history[token]);
        if (!b->rows[i].has_guess || b->rows[i].guess != token) break;
    }
    int32_t got = *(const int32_t *)rig_get(b->op.last_tokens + row->slot, sizeof got);
    if (got != want) rig_report("last_tokens holds %d, not %d", got, want);
    size_t bytes = b->vocab * sizeof *history;
    if (memcmp(rig_get(b->op.histories + (size_t)row->slot * b->vocab, bytes), history, bytes) != 0)
        rig_report("the history is wrong after token %d", token);
}

static void name_row(const batch *b, uint32_t index) {
    const pd_sample_row *r = &b->rows[index];
    rig_case("vocab=%u row %u of %u: masked=%d guesses=%u biases=%u penalised=%d "
             "temperature=%g min_p=%g top_k=%u top_p=%g target=%d n_top=%d",
             b->vocab, index, b->n_rows, r->masked, r->n_guesses_before, r->n_biases, r->penalised, r->temperature,
             r->min_p, r->top_k, r->top_p, r->target, r->n_top);
}

void run_and_check(batch *b, uint64_t failing_rows) {
    run_batch(b);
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
    }
    for (uint32_t i = 0; i < b->n_rows; i++) {
        name_row(b, i);
        if (!b->rows[i].n_guesses_before) expect_records(b, i);
    }
}
