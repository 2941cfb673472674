/* The step table's promises, on both of its paths: deferred as on the CPU, and at once with graphs as on a GPU. */
#include "base/math.h"
#include "tests/model/fake_graphs.h"
#include "tests/model/runner_fixture.h"

#include <math.h>
#include <string.h>

/* ---------------------------------------------------------------- a seeded workload */

enum { N_STEPS = 60 };

typedef struct {
    pd_step_seq seqs[MAX_SEQS];
    pd_logit_bias biases[MAX_SEQS];
    pd_sample_result last_rows[MAX_SEQS];
    uint32_t n_seqs;
} logged_step;

/* Any number of decodes on the tokens that the device holds, and now and then new prompts with rules of their own. */
static void plan_step(const fixture *f, pd_rng *rng, uint32_t lengths[MAX_SEQS], logged_step *step) {
    uint32_t n_active = 1 + pd_rng_below(rng, MAX_SEQS), first = pd_rng_below(rng, MAX_SEQS);
    for (; step->n_seqs < n_active; step->n_seqs++) {
        uint32_t slot = (first + step->n_seqs) % MAX_SEQS;
        if (pd_rng_below(rng, 20) == 0) lengths[slot] = 0;
        pd_step_seq seq = reading(f, slot, lengths[slot], lengths[slot] ? 1 : 1 + pd_rng_below(rng, 5));
        step->biases[step->n_seqs] = (pd_logit_bias){(int32_t)pd_rng_below(rng, VOCAB), 3};
        seq.sampling = (pd_sampling){.biases = &step->biases[step->n_seqs],
                                     .n_biases = pd_rng_below(rng, 2),
                                     .repetition_penalty = slot % 2 ? 1.5F : 1,
                                     .temperature = 1,
                                     .top_p = 1,
                                     .seed = slot};
        if (lengths[slot]) {
            seq.tokens = NULL;
        } else if (slot % 2) {
            seq.history = f->text;
            seq.n_history = seq.n_history_prompt = seq.n_tokens;
        }
        lengths[slot] += seq.n_tokens;
        step->seqs[step->n_seqs] = seq;
    }
}

static logged_step *run_workload(bool with_graphs, uint32_t n_ahead) {
    fixture *f = start(with_graphs);
    logged_step *steps = check_alloc(N_STEPS, sizeof *steps);
    uint32_t lengths[MAX_SEQS] = {0};
    pd_rng rng = {.seed = 5};
    for (uint32_t i = 0; i < N_STEPS + n_ahead; i++) {
        if (i < N_STEPS) {
            plan_step(f, &rng, lengths, &steps[i]);
            logged_step scratch = steps[i];
            submit(f, (pd_step){.seqs = scratch.seqs, .n_seqs = scratch.n_seqs});
            memset(steps[i].biases, 0xff, sizeof steps[i].biases); /* the stepper keeps no pointer into a step */
        }
        if (i < n_ahead) continue;
        const pd_seq_result *results = collect(f);
        logged_step *oldest = &steps[i - n_ahead];
        for (uint32_t j = 0; j < oldest->n_seqs; j++) oldest->last_rows[j] = results[j].rows[0];
    }
    stop(f);
    return steps;
}

TEST(graphs_and_overlap_change_no_result) {
    const logged_step *want = run_workload(false, 0);
    for (int with_graphs = 0; with_graphs < 2; with_graphs++) {
        const logged_step *got = run_workload(with_graphs, 1);
        for (uint32_t i = 0; i < N_STEPS; i++)
            for (uint32_t j = 0; j < want[i].n_seqs; j++) check_same(got[i].last_rows[j], want[i].last_rows[j]);
    }
    CHECK(fake_graphs_n_replays() > N_STEPS / 2);
}

/* ---------------------------------------------------------------- single promises */

TEST(targets_are_scored_like_samples) {
    fixture *f = start(false);
    pd_sample_result want[3];
    int32_t targets[2];
    for (uint32_t i = 0; i < 3; i++) want[i] = run_one(f, reading(f, 0, 0, 30 + i));
    for (uint32_t i = 0; i < 2; i++) targets[i] = want[i].token;
    pd_step_seq seqs[] = {reading(f, 1, 0, 32), reading(f, 2, 0, 2), reading(f, 3, 0, 30)};
    seqs[0].targets = targets;
    seqs[0].n_targets = 2;
    seqs[1].samples = false;
    submit(f, (pd_step){.seqs = seqs, .n_seqs = 3});
    const pd_seq_result *results = collect(f);
    for (uint32_t i = 0; i < 3; i++) check_same(results[0].rows[i], want[i]);
    check_same(results[2].rows[0], want[0]);
    stop(f);
}

TEST(a_chunk_without_logits_fills_every_layer) {
    fixture *f = start(false);
    pd_step_seq chunk = reading(f, 1, 0, 20);
    chunk.samples = false;
    submit(f, (pd_step){.seqs = &chunk, .n_seqs = 1});
    collect(f);
    check_same(run_one(f, reading(f, 1, 20, 5)), run_one(f, reading(f, 0, 0, 25)));
    stop(f);
}

TEST(pages_are_copied_after_earlier_steps) {
    for (int with_graphs = 0; with_graphs < 2; with_graphs++) {
        fixture *f = start(with_graphs);
        pd_page_copy copies[N_GROUPS];
        for (uint32_t g = 0; g < N_GROUPS; g++) copies[g] = (pd_page_copy){f->tables[0][g][0], f->tables[1][g][0]};
        pd_step_seq parent = reading(f, 0, 0, 10), child = reading(f, 1, 10, 1);
        submit(f, (pd_step){.seqs = &parent, .n_seqs = 1});
        submit(f, (pd_step){.seqs = &child, .n_seqs = 1, .copies = copies, .n_copies = N_GROUPS});
        collect(f);
        pd_sample_result got = collect(f)->rows[0];
        check_same(got, run_one(f, reading(f, 2, 0, 11)));
        stop(f);
    }
}

TEST(pages_survive_a_trip_to_the_host) {
    fixture *f = start(false);
    const pd_stepper_ops *ops = f->stepper->ops;
    size_t page_bytes = f->stepper->layout.page_bytes;
    void *host;
    CHECK_OK(ops->alloc_host(f->stepper, page_bytes * N_GROUPS, &host, &check_error));
    run_one(f, reading(f, 0, 0, PAGE_TOKENS));
    for (pd_transfer_direction direction = PD_TO_HOST; direction <= PD_FROM_HOST; direction++) {
        for (uint32_t group = 0; group < N_GROUPS; group++)
            CHECK_OK(ops->transfer(f->stepper, direction, f->tables[direction == PD_FROM_HOST][group][0],
                                   (char *)host + group * page_bytes, &check_error));
        uint64_t count;
        CHECK_OK(ops->count_transferred(f->stepper, direction, &count, &check_error));
        CHECK_EQ(count, N_GROUPS);
    }
    check_same(run_one(f, reading(f, 1, PAGE_TOKENS, 3)), run_one(f, reading(f, 2, 0, PAGE_TOKENS + 3)));
    stop(f);
}

/* More of them than a GPU's step has pinned room for. */
TEST(each_slot_gets_its_own_history) {
    for (int with_graphs = 0; with_graphs < 2; with_graphs++) {
        fixture *f = start(with_graphs);
        int32_t histories[MAX_SEQS][VOCAB - 1];
        pd_step_seq seqs[MAX_SEQS];
        for (uint32_t slot = 0; slot < MAX_SEQS; slot++) {
            for (uint32_t i = 0; i < VOCAB - 1; i++) histories[slot][i] = (int32_t)(i + (i >= slot));
            seqs[slot] = reading(f, slot, 0, 2);
            seqs[slot].history = histories[slot];
            seqs[slot].n_history = VOCAB - 1;
            seqs[slot].sampling.presence_penalty = 100;
        }
        submit(f, (pd_step){.seqs = seqs, .n_seqs = MAX_SEQS});
        const pd_seq_result *results = collect(f);
        for (uint32_t slot = 0; slot < MAX_SEQS; slot++) CHECK_EQ(results[slot].rows->token, slot);
        stop(f);
    }
}

TEST(a_fault_names_its_sequence_and_lasts_one_step) {
    for (int with_graphs = 0; with_graphs < 2; with_graphs++) {
        fixture *f = start(with_graphs);
        run_one(f, reading(f, 0, 0, 8));
        float *poison = check_alloc(1, f->stepper->layout.page_bytes);
        for (size_t i = 0; i < f->stepper->layout.page_bytes / sizeof *poison; i++) poison[i] = NAN;
        CHECK_OK(f->stepper->ops->transfer(f->stepper, PD_FROM_HOST, f->tables[0][1][0], poison, &check_error));
        pd_step_seq seqs[] = {reading(f, 0, 8, 4), reading(f, 1, 0, 2)}; /* in the reverse of their rows' order */
        submit(f, (pd_step){.seqs = seqs, .n_seqs = 2});
        const pd_seq_result *results = collect(f);
        CHECK(results[0].faulted && !results[1].faulted);
        for (uint32_t i = 0; i < 4; i++) run_one(f, reading(f, 1, 2 + i, 1));
        stop(f);
    }
}

/* ---------------------------------------------------------------- masks and drafts */

TEST(each_sampled_row_gets_its_own_mask) {
    for (int with_graphs = 0; with_graphs < 2; with_graphs++) {
        fixture *f = start(with_graphs);
        pd_step_seq seqs[] = {reading(f, 0, 0, 9), reading(f, 1, 0, 5), reading(f, 2, 0, 3), reading(f, 3, 0, 1)};
        seqs[0].masked = seqs[2].masked = seqs[3].masked = true;
        seqs[2].n_drafts = 2;
        const int32_t allowed[] = {96, f->text[1], f->text[2], 32, 0};
        pd_step step = {.seqs = seqs, .n_seqs = PD_COUNT(seqs)};
        CHECK_OK(f->stepper->ops->forward(f->stepper, &step, &check_error));
        uint32_t *mask = f->stepper->ops->masks(f->stepper), n_words = pd_mask_words(VOCAB);
        for (size_t i = 0; i < PD_COUNT(allowed); i++, mask += n_words) {
            memset(mask, 0, n_words * sizeof *mask);
            mask[allowed[i] / 32] = 1U << allowed[i] % 32;
        }
        CHECK_OK(f->stepper->ops->sample(f->stepper, &step, &check_error));
        const pd_seq_result *results = collect(f);
        CHECK_EQ(results[0].rows[0].token, allowed[0]);
        CHECK_EQ(results[2].n_accepted, 2);
        CHECK_EQ(results[2].rows[2].token, allowed[3]);
        CHECK_EQ(results[3].rows[0].token, allowed[4]);
        pd_sample_result unmasked = results[1].rows[0];
        check_same(unmasked, run_one(f, reading(f, 4, 0, 5)));
        stop(f);
    }
}

static pd_step_seq continuing(const fixture *f, uint32_t slot, uint32_t n_computed, const int32_t *tokens) {
    pd_step_seq seq = reading(f, slot, n_computed, 1);
    seq.tokens = tokens;
    seq.sampling = (pd_sampling){.repetition_penalty = 1.3F, .frequency_penalty = 1, .temperature = 1, .top_p = 0.9F};
    seq.history = n_computed ? NULL : tokens;
    seq.n_history = seq.n_history_prompt = !n_computed;
    return seq;
}

/* Each sequence follows the one text, with drafts of any length that go wrong anywhere. */
static void verify_drafts(fixture *f, pd_rng *rng, const pd_sample_result *want, uint32_t n_seqs) {
    uint32_t lengths[MAX_SEQS] = {0}, n_right[MAX_SEQS];
    for (uint32_t longest = 0; longest + PD_MAX_DRAFT_TOKENS + 1 < CONTEXT;) {
        pd_step_seq seqs[MAX_SEQS];
        int32_t tokens[MAX_SEQS][1 + PD_MAX_DRAFT_TOKENS];
        for (uint32_t i = 0; i < n_seqs; i++) {
            seqs[i] = continuing(f, i, lengths[i], tokens[i]);
            seqs[i].n_drafts = pd_rng_below(rng, PD_MIN(MAX_TOKENS / n_seqs, 1 + PD_MAX_DRAFT_TOKENS));
            seqs[i].n_tokens += seqs[i].n_drafts;
            for (uint32_t j = 0; j < seqs[i].n_tokens; j++) tokens[i][j] = want[lengths[i] + j].token;
            n_right[i] = pd_rng_below(rng, seqs[i].n_tokens);
            if (n_right[i] < seqs[i].n_drafts) tokens[i][1 + n_right[i]] = (tokens[i][1 + n_right[i]] + 1) % VOCAB;
            if (lengths[i] && !seqs[i].n_drafts) seqs[i].tokens = NULL;
        }
        submit(f, (pd_step){.seqs = seqs, .n_seqs = n_seqs});
        const pd_seq_result *results = collect(f);
        for (uint32_t i = 0; i < n_seqs; i++) {
            CHECK_EQ(results[i].n_accepted, n_right[i]);
            for (uint32_t j = 0; j <= n_right[i]; j++) check_same(results[i].rows[j], want[++lengths[i]]);
            longest = PD_MAX(longest, lengths[i]);
        }
    }
}

TEST(drafts_give_what_single_decodes_do) {
    for (int with_graphs = 0; with_graphs < 2; with_graphs++) {
        fixture *f = start(with_graphs);
        pd_sample_result want[CONTEXT] = {{.token = 1}};
        for (uint32_t i = 0; i + 1 < CONTEXT; i++) want[i + 1] = run_one(f, continuing(f, 0, i, &want[i].token));
        pd_rng rng = {.seed = 3};
        for (uint32_t n_seqs = 1; n_seqs <= MAX_SEQS; n_seqs++) verify_drafts(f, &rng, want, n_seqs);
        stop(f);
    }
}
