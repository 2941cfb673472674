#include "tests/device/sample_batch.h"

#include <math.h>
#include <string.h>

enum { MAX_VOCAB = 262144, HUGE_VOCAB = 600001 };

#define PICK(...) ((const float[]){__VA_ARGS__})[pd_rng_below(&rig_rng, PD_COUNT(((const float[]){__VA_ARGS__})))]

/* It allows token 0, which no bias bans, and may allow ids beyond the vocabulary. */
static void draw_mask(batch *b, uint32_t index) {
    uint32_t *mask = mask_of(b, index), kind = pd_rng_below(&rig_rng, 3);
    for (uint32_t i = 0; i < pd_mask_words(b->vocab); i++)
        mask[i] = kind == 0                                          ? (uint32_t)pd_rng_next(&rig_rng)
                  : (pd_rng_below(&rig_rng, 50) == 0) == (kind == 1) ? UINT32_MAX
                                                                     : 0;
    mask[0] |= 1;
}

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
    row->masked = pd_rng_below(&rig_rng, 3) == 0;
    draw_mask(b, index);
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
    enum { VOCAB = MAX_BIASES, N_KINDS = 7 };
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
        b->rows[first + 6].masked = true, b->rows[first + 6].penalised = false;
        failing |= (uint64_t)0x4f << first;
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

TEST(new_histories_replace_the_old_before_any_row) {
    enum { VOCAB = 3001, N_SEEN = 1200 };
    const pd_new_history fresh[] = {{2, 0, N_SEEN - 1}, {0, N_SEEN - 1, 1}};
    pd_seen_token seen[N_SEEN];
    open_for_sampling(VOCAB);
    batch *b = new_batch(3, VOCAB, 1, PD_F32);
    for (uint32_t i = 0; i < b->n_rows; i++) {
        draw_rules(b, i);
        b->rows[i].penalised = true, b->rows[i].presence_penalty = -20;
    }
    put_batch(b);
    for (const pd_new_history *h = fresh; h < fresh + PD_COUNT(fresh); h++) {
        uint16_t *history = memset(b->histories + (size_t)h->slot * VOCAB, 0, VOCAB * sizeof *history);
        for (uint32_t i = h->first_seen; i < h->first_seen + h->n_seen; i++) {
            seen[i] = (pd_seen_token){(int32_t)(VOCAB - 1 - 2 * i), (uint16_t)PICK(PD_HISTORY_IN_PROMPT, 1, 5)};
            history[seen[i].token] = seen[i].entry;
        }
    }
    b->op.new_histories = rig_put(fresh, sizeof fresh), b->op.n_new_histories = PD_COUNT(fresh);
    b->op.seen = rig_put(seen, sizeof seen);
    run_and_check(b, 0);
    rig_close();
}

TEST(masks_may_lie_on_the_host_and_have_any_size) {
    static const uint32_t vocabularies[] = {151937, HUGE_VOCAB};
    for (size_t v = 0; v < PD_COUNT(vocabularies); v++) {
        open_for_sampling(vocabularies[v]);
        batch *b = new_batch(2, vocabularies[v], 1, PD_F32);
        size_t bytes = sizeof *b->masks * b->n_rows * pd_mask_words(b->vocab);
        void *masks;
        CHECK_OK(rig->ops->alloc_host(rig, bytes, &masks, &check_error));
        put_batch(b);
        b->op.masks = masks;
        b->rows[0].masked = b->rows[1].masked = true;
        b->rows[1].temperature = 1;
        for (uint32_t round = 0; round < 4; round++) {
            const uint32_t allowed[] = {b->vocab - 1 - round, pd_rng_below(&rig_rng, b->vocab)};
            memset(b->masks, 0, bytes);
            for (uint32_t i = 0; i < PD_COUNT(allowed); i++) mask_of(b, i)[allowed[i] / 32] = 1U << allowed[i] % 32;
            memcpy(masks, b->masks, bytes);
            run_batch(b);
            for (uint32_t i = 0; i < PD_COUNT(allowed); i++) CHECK_EQ(b->results[i].token, allowed[i]);
        }
        rig_close();
    }
}

/* ---------------------------------------------------------------- drafts */

/* A guess changes only the rows after it, so each run can make one more of a draft's guesses right. */
static void make_guesses_right(batch *b, uint32_t percent) {
    for (uint32_t depth = 0; depth < PD_MAX_DRAFT_TOKENS; depth++) {
        put_batch(b);
        run_batch(b);
        for (uint32_t i = 0; i < b->n_rows; i++)
            if (b->rows[i].has_guess && b->rows[i].n_guesses_before == depth && pd_rng_below(&rig_rng, 100) < percent)
                b->rows[i].guess = PD_MAX(b->results[i].token, 0);
    }
}

TEST(drafts_see_their_guesses_and_record_the_accepted_ones) {
    static const uint32_t vocabularies[] = {3, 37, 1500};
    for (size_t v = 0; v < PD_COUNT(vocabularies); v++) {
        open_for_sampling(vocabularies[v]);
        for (uint32_t round = 0; round < 4; round++) {
            batch *b = new_batch(MAX_ROWS, vocabularies[v], 1, PD_F32);
            for (uint32_t i = 0; i < b->n_rows; i++) {
                draw_rules(b, i);
                if (b->rows[i].target >= 0) continue;
                b->rows[i].penalised = true;
                b->rows[i].frequency_penalty = 0.75F;
                uint32_t n_guesses = (uint32_t)PICK(0, 1, 2, 4, PD_MAX_DRAFT_TOKENS);
                for (; n_guesses && i + 1 < b->n_rows; n_guesses--) {
                    add_guess(b, i++, (int32_t)pd_rng_below(&rig_rng, b->vocab));
                    draw_mask(b, i);
                }
            }
            make_guesses_right(b, round ? 80 : 100);
            put_batch(b);
            run_and_check(b, 0);
        }
        rig_close();
    }
}

/* ---------------------------------------------------------------- distributions */

/* Chi-square passes this bound less than once in a million trials, by Wilson and Hilferty's approximation. */
static void expect_distribution(const double *counts, const double *probabilities, uint32_t vocab) {
    double total = 0, chi_square = 0, freedom = -1;
    for (uint32_t token = 0; token < vocab; token++) total += counts[token];
    for (uint32_t token = 0; token < vocab; token++) {
        double expected = probabilities[token] * total;
        CHECK(expected > 0 ? expected > 5 : counts[token] == 0);
        if (expected > 0) chi_square += pow(counts[token] - expected, 2) / expected, freedom++;
    }
    CHECK(freedom > 0);
    CHECK_NEAR(chi_square, 0, freedom * pow(1 - 2 / (9 * freedom) + 4.8 * sqrt(2 / (9 * freedom)), 3));
}

static void run_with_new_noise(batch *b) {
    for (uint32_t i = 0; i < b->n_rows; i++) b->rows[i].noise_seed = pd_rng_next(&rig_rng);
    run_batch(b);
    for (uint32_t i = 0; i < b->n_rows; i++) CHECK((uint32_t)b->results[i].token < b->vocab);
}

TEST(draws_follow_the_distribution) {
    enum { VOCAB = 300, ROUNDS = 300 };
    open_for_sampling(VOCAB);
    batch *b = new_batch(MAX_ROWS, VOCAB, 1, PD_F32);
    for (uint32_t i = 0; i < MAX_ROWS; i++) {
        memmove(logits_of(b, i), b->logits, VOCAB * sizeof *b->logits);
        b->rows[i].temperature = 0.5F;
        b->rows[i].top_k = 12;
    }
    put_batch(b);
    double counts[VOCAB] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        run_with_new_noise(b);
        for (uint32_t i = 0; i < MAX_ROWS; i++) counts[b->results[i].token]++;
    }
    expect_distribution(counts, probabilities_of(b, 0), VOCAB);
    rig_close();
}

/* Every row is a draw from its own distribution, given that it is reached: a guess makes its token no likelier. */
TEST(verified_drafts_follow_the_distribution) {
    enum { VOCAB = 16, DRAFT_ROWS = 4, GUESS = 5, ROUNDS = 1500 };
    open_for_sampling(VOCAB);
    batch *b = new_batch(MAX_ROWS, VOCAB, 0.5F, PD_F32);
    logits_of(b, 0)[GUESS] = 4;
    for (uint32_t i = 0; i < MAX_ROWS; i++) {
        memmove(logits_of(b, i), b->logits, VOCAB * sizeof *b->logits);
        *mask_of(b, i) = ~(1U << i % DRAFT_ROWS);
        if (i % DRAFT_ROWS) continue;
        pd_sample_row *row = &b->rows[i];
        row->masked = row->penalised = true;
        row->temperature = 1.25F, row->top_p = 0.9F, row->frequency_penalty = 0.5F;
        for (uint32_t j = 0; j + 1 < DRAFT_ROWS; j++) add_guess(b, i + j, GUESS);
    }
    put_batch(b);
    double counts[DRAFT_ROWS][VOCAB] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        rig->ops->write(rig, b->op.histories, b->histories, sizeof *b->histories * MAX_ROWS * VOCAB);
        run_with_new_noise(b);
        for (uint32_t first = 0; first < MAX_ROWS; first += DRAFT_ROWS)
            for (uint32_t j = 0; j < DRAFT_ROWS && (j == 0 || b->results[first + j - 1].token == GUESS); j++)
                counts[j][b->results[first + j].token]++;
    }
    for (uint32_t j = 0; j < DRAFT_ROWS; j++) expect_distribution(counts[j], probabilities_of(b, j), VOCAB);
    rig_close();
}
