/* Min-p, top-k and top-p each come down to a floor under the logits, which radix selection finds without a sort. */
#include "base/math.h"
#include "device/cpu/state.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { DIGIT_BITS = 11, N_DIGITS = 1 << DIGIT_BITS, OPERATIONS_PER_TOKEN = 16 };

typedef struct {
    const pd_cpu *cpu;
    const pd_sample_op *op;
} sample_job;

typedef struct {
    const pd_cpu_kernels *kernels;
    uint32_t n_tokens;
    float *adjusted, *weights;
    uint32_t *candidates;
} workspace;

static void report_top(const float *logits, uint32_t n_tokens, uint32_t n_top, pd_sample_result *result) {
    uint32_t n_kept = 0;
    for (uint32_t token = 0; token < n_tokens && n_top; token++) {
        if (n_kept == n_top && logits[token] <= result->top_logprobs[n_top - 1]) continue;
        uint32_t place = n_kept < n_top ? n_kept++ : n_top - 1;
        for (; place && result->top_logprobs[place - 1] < logits[token]; place--) {
            result->top_logprobs[place] = result->top_logprobs[place - 1];
            result->top_tokens[place] = result->top_tokens[place - 1];
        }
        result->top_logprobs[place] = logits[token];
        result->top_tokens[place] = (int32_t)token;
    }
    for (; n_kept < n_top; n_kept++) {
        result->top_logprobs[n_kept] = -INFINITY;
        result->top_tokens[n_kept] = -1;
    }
}

static void report_logprobs(const workspace *w, const float *logits, float largest, uint32_t n_top,
                            pd_sample_result *result) {
    float log_sum = (float)log(w->kernels->exponentiate(w->weights, logits, w->n_tokens, largest, 1, -INFINITY));
    result->logprob = logits[result->token] - largest - log_sum;
    report_top(logits, w->n_tokens, n_top, result);
    for (uint32_t i = 0; i < n_top; i++) result->top_logprobs[i] = result->top_logprobs[i] - largest - log_sum;
}

static void apply_mask(const workspace *w, const uint32_t *mask) {
    for (uint32_t first = 0; first < w->n_tokens; first += 32) {
        uint32_t word = mask[first / 32], count = word == UINT32_MAX ? 0 : PD_MIN(32, w->n_tokens - first);
        for (uint32_t i = 0; i < count; i++)
            w->adjusted[first + i] = word >> i & 1 ? w->adjusted[first + i] : -INFINITY;
    }
}

static float penalise(float logit, uint16_t seen, const pd_sample_row *row) {
    float y = logit > 0 ? logit / row->repetition_penalty : logit * row->repetition_penalty;
    int count = seen & PD_HISTORY_COUNT;
    if (count) y = y - row->frequency_penalty * (float)count - row->presence_penalty;
    return fminf(y, FLT_MAX);
}

static void apply_penalties(const workspace *w, const pd_sample_op *op, const pd_sample_row *row) {
    const uint16_t *history = pd_row_history(op, row);
    const pd_sample_row *guessed = row - row->n_guesses_before;
    float *x = w->adjusted, guessed_logits[PD_MAX_DRAFT_TOKENS];
    for (uint32_t i = 0; i < row->n_guesses_before; i++) {
        uint16_t seen = pd_history_with_guesses(op, (uint32_t)(row - op->rows), guessed[i].guess);
        guessed_logits[i] = penalise(x[guessed[i].guess], seen, row);
    }
    for (uint32_t token = 0; token < w->n_tokens; token++)
        if (history[token]) x[token] = penalise(x[token], history[token], row);
    for (uint32_t i = 0; i < row->n_guesses_before; i++) x[guessed[i].guess] = guessed_logits[i];
}

/* Results stop at FLT_MAX, so that an extreme rule still leaves a winner. */
static void adjust(const workspace *w, const pd_sample_op *op, const pd_sample_row *row, const float *logits) {
    float *x = memcpy(w->adjusted, logits, w->n_tokens * sizeof *logits);
    if (row->masked) apply_mask(w, pd_row_mask(op, row));
    for (uint32_t i = 0; i < row->n_biases; i++) {
        const pd_logit_bias *b = &op->biases[row->first_bias + i];
        x[b->token] = fminf(x[b->token] + b->bias, FLT_MAX);
    }
    if (row->penalised) apply_penalties(w, op, row);
}

/* Orders as the floats do, with both zeros alike. */
static uint32_t sort_key(float value) {
    uint32_t bits;
    value += 0.0F;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

/* The largest logit such that it and those above it weigh at least `goal`. Without weights, each weighs 1. */
static float select_floor(const workspace *w, const float *logits, const float *weights, double goal) {
    uint32_t *candidates = w->candidates, n = 0;
    for (uint32_t token = 0; token < w->n_tokens; token++) {
        candidates[n] = token;
        n += !weights || weights[token] > 0;
    }
    for (int used = 0; used < 32 && n > 1; used += DIGIT_BITS) {
        double mass[N_DIGITS] = {0};
        for (uint32_t i = 0; i < n; i++)
            mass[sort_key(logits[candidates[i]]) << used >> (32 - DIGIT_BITS)] += weights ? weights[candidates[i]] : 1;
        /* Rounding may put the goal beyond the whole mass. The lowest digit in use is then the answer. */
        uint32_t chosen = N_DIGITS - 1;
        for (uint32_t digit = N_DIGITS - 1; digit-- > 0 && (mass[chosen] < goal || mass[chosen] == 0);) {
            if (mass[digit] == 0) continue;
            goal -= mass[chosen];
            chosen = digit;
        }
        uint32_t n_kept = 0;
        for (uint32_t i = 0; i < n; i++) {
            uint32_t token = candidates[i];
            candidates[n_kept] = token;
            n_kept += sort_key(logits[token]) << used >> (32 - DIGIT_BITS) == chosen;
        }
        n = n_kept;
    }
    return logits[candidates[0]];
}

static int32_t draw(const workspace *w, const pd_sample_row *row, const float *logits, float largest) {
    float gain = 1 / row->temperature;
    float floor = row->min_p > 0 ? fminf(largest + row->temperature * logf(row->min_p), largest) : -INFINITY;
    if (row->top_k && row->top_k < w->n_tokens) floor = fmaxf(floor, select_floor(w, logits, NULL, row->top_k));
    double total = w->kernels->exponentiate(w->weights, logits, w->n_tokens, largest, gain, floor);
    if (row->top_p < 1) floor = select_floor(w, logits, w->weights, row->top_p * total);

    /* The noise made from a uniform u is below -log(1 - u). That rules most tokens out without a logarithm. */
    int32_t winner = -1;
    float best = -INFINITY, bar = 0;
    for (uint32_t token = 0; token < w->n_tokens; token++) {
        float u = pd_random_unit(pd_random_at(row->noise_seed, token));
        if (w->weights[token] <= bar * (1 - u) || logits[token] < floor) continue;
        float score = (logits[token] - largest) * gain + pd_gumbel_noise(row->noise_seed, token);
        if (score <= best) continue;
        winner = (int32_t)token;
        best = score;
        bar = 0.99F * expf(best);
    }
    return winner;
}

static int32_t choose(const workspace *w, const pd_sample_op *op, const pd_sample_row *row, const float *logits,
                      float largest) {
    if (row->masked || row->n_biases || row->penalised) {
        adjust(w, op, row, logits);
        logits = w->adjusted;
        largest = w->kernels->largest(logits, w->n_tokens);
    }
    if (!isfinite(largest)) return -1;
    if (row->temperature >= FLT_MIN) return draw(w, row, logits, largest);
    int32_t token = 0;
    while (logits[token] != largest) token++;
    return token;
}

static void sample_row(void *context, uint32_t index, uint32_t thread) {
    const sample_job *job = context;
    const pd_sample_op *op = job->op;
    const pd_sample_row *row = &op->rows[index];
    size_t n = op->vocab_size;
    float *scratch = pd_cpu_scratch(job->cpu, thread, n * PD_SAMPLE_FLOATS_PER_TOKEN);
    workspace w = {job->cpu->kernels, op->vocab_size, scratch, scratch + n, (uint32_t *)(scratch + 2 * n)};
    const float *logits = op->logits + index * n;
    float largest = w.kernels->largest(logits, w.n_tokens);

    pd_sample_result *result = &op->results[index];
    *result = (pd_sample_result){.token = -1};
    if (isfinite(largest)) result->token = row->target >= 0 ? row->target : choose(&w, op, row, logits, largest);
    if (result->token >= 0 && row->n_top >= 0) report_logprobs(&w, logits, largest, (uint32_t)row->n_top, result);
    if (row->target < 0 && !pd_row_verifies(row)) pd_record_token(op, row, result->token);
}

static void replace_history(const pd_sample_op *op, pd_new_history fresh) {
    uint16_t *history = op->histories + (size_t)fresh.slot * op->vocab_size;
    memset(history, 0, op->vocab_size * sizeof *history);
    for (uint32_t i = fresh.first_seen; i < fresh.first_seen + fresh.n_seen; i++)
        history[op->seen[i].token] = op->seen[i].entry;
}

void pd_cpu_sample(pd_device *device, const pd_sample_op *op) {
    for (uint32_t i = 0; i < op->n_new_histories; i++) replace_history(op, op->new_histories[i]);
    sample_job job = {pd_cpu_of(device), op};
    pd_cpu_run(device, op->n_rows, (uint64_t)op->n_rows * op->vocab_size * OPERATIONS_PER_TOKEN, sample_row, &job);
    for (uint32_t row = 0; op->has_guesses && row < op->n_rows; row++) pd_record_draft(op, row);
}
