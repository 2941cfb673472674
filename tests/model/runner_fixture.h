/* A runner over a small network with dummy weights, and pages for every slot. */
#ifndef PD_TESTS_MODEL_RUNNER_FIXTURE_H
#define PD_TESTS_MODEL_RUNNER_FIXTURE_H

#include "model/runner.h"
#include "tests/support/check.h"

enum { VOCAB = 97, MAX_SEQS = 11, MAX_TOKENS = 64, CONTEXT = 64, PAGE_TOKENS = 16, SEQ_PAGES = CONTEXT / PAGE_TOKENS };
enum { N_GROUPS = 3, N_PAGES = 1 + MAX_SEQS * N_GROUPS * SEQ_PAGES };

typedef struct {
    pd_network network;
    pd_runner *runner;
    pd_stepper *stepper;
    int32_t text[2 * CONTEXT];
    int32_t tables[MAX_SEQS][N_GROUPS][SEQ_PAGES];
} fixture;

/* With graphs it takes a GPU's path, on the CPU. */
fixture *start(bool with_graphs);
void stop(fixture *f);

/* The next tokens of the shared text, in the slot's own pages. */
pd_step_seq reading(const fixture *f, uint32_t slot, uint32_t n_computed, uint32_t n_tokens);
void submit(fixture *f, pd_step step);
const pd_seq_result *collect(fixture *f);
pd_sample_result run_one(fixture *f, pd_step_seq seq);
void check_same(pd_sample_result got, pd_sample_result want);

#endif
