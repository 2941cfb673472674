/* A sampling operation on the rig, and what it should give, worked out with a sort and in double. */
#ifndef PD_TESTS_DEVICE_SAMPLE_BATCH_H
#define PD_TESTS_DEVICE_SAMPLE_BATCH_H

#include "tests/device/reference.h"

enum { MAX_ROWS = 64, MAX_BIASES = 1280 };

/* The host's side of one operation. Row i has mask i and, unless it follows a guess, slot n_rows - 1 - i. */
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

void open_for_sampling(uint32_t vocab);
/* Greedy rows of roughly normal logits. Rounded to `type`, they have many ties. */
batch *new_batch(uint32_t n_rows, uint32_t vocab, float deviation, pd_dtype type);

static inline float *logits_of(const batch *b, uint32_t row) { return b->logits + (size_t)row * b->vocab; }
static inline uint32_t *mask_of(const batch *b, uint32_t row) {
    return b->masks + (size_t)row * pd_mask_words(b->vocab);
}
static inline uint16_t *history_of(const batch *b, uint32_t row) {
    return b->histories + (size_t)b->rows[row].slot * b->vocab;
}

/* A row's biases must be added one after another. */
void add_bias(batch *b, uint32_t row, uint32_t token, float bias);
/* Makes the next row follow this one in its draft, under the same rules. */
void add_guess(batch *b, uint32_t row, int32_t guess);

/* Afterwards only the rows may change. */
void put_batch(batch *b);
void run_batch(batch *b);
/* `failing_rows` has a bit for each row that must give -1. */
void run_and_check(batch *b, uint64_t failing_rows);

/* Of each token, after every rule, and were the guesses before the row right. */
double *probabilities_of(const batch *b, uint32_t row);

#endif
