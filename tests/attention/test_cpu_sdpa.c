/* What only the CPU back end promises, and values at the edges. sdpa_suite/ checks the options themselves. */
#include "attention/sdpa/sdpa.h"
#include "base/math.h"
#include "base/random.h"
#include "tests/faults/inject.h"
#include "tests/support/check.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define CHECK_SDPA(call) CHECK_OK(pd_sdpa_check(call, &check_error))

static pd_sdpa_status run_on(uint32_t n_threads, const pd_sdpa_desc *desc, const pd_sdpa_args *args) {
    pd_sdpa_context *context;
    CHECK_SDPA(pd_sdpa_context_new(&(pd_sdpa_config){.threads = n_threads}, &context));
    const pd_sdpa_status status = pd_sdpa_run(context, desc, args, NULL);
    pd_sdpa_context_free(context);
    return status;
}

static float *floats(size_t count) { return check_alloc(count, sizeof(float)); }

static float *random_floats(size_t count, uint64_t seed) {
    pd_rng rng = {.seed = seed};
    float *values = floats(count);
    for (size_t i = 0; i < count; i++) values[i] = pd_rng_unit(&rng) * 2 - 1;
    return values;
}

TEST(indices_that_lead_outside_are_refused_before_anything_is_written) {
    static const struct {
        int32_t q_offsets[3], kv_lengths[2], pages[4];
        const char *cause;
    } cases[] = {
        {{0, 1, 4}, {8, 4}, {0, 1, 2, -7}, NULL},
        {{0, 0, 3}, {8, 4}, {9, 9, 2, 9}, NULL},
        {{0, 4, 5}, {8, 4}, {0}, "q_offsets gives sequence 0 a length of 4"},
        {{2, 1, 2}, {8, 4}, {0}, "a length of -1"},
        {{-1, 1, 2}, {8, 4}, {0}, "q_offsets of -1"},
        {{INT32_MIN, INT32_MAX, 0}, {8, 4}, {0}, "a length of 4294967295"},
        {{1, 4, 7}, {8, 4}, {0}, "max_total_q is 6"},
        {{0, 1, 4}, {9, 4}, {0}, "kv_lengths gives sequence 0 a length of 9"},
        {{0, 1, 4}, {8, -1}, {0}, "a length of -1"},
        {{0, 1, 4}, {8, 4}, {0, 3, 2, 0}, "k_pages[0][1] is 3"},
        {{0, 1, 4}, {8, 5}, {0, 1, 2, -7}, "k_pages[1][1] is -7"},
    };
    const pd_sdpa_desc desc = {.type = PD_SDPA_F32,
                               .batch = 2,
                               .q_heads = 1,
                               .q_len = 3,
                               .kv_len = 8,
                               .qk_dim = 1,
                               .page_tokens = 4,
                               .n_pages = 3,
                               .ragged_q = true};
    const float *values = random_floats(12, 1);
    for (size_t i = 0; i < PD_COUNT(cases); i++) {
        check_context("case %zu", i);
        float *out = floats(6);
        const pd_sdpa_args args = {values,
                                   values,
                                   values,
                                   out,
                                   .q_offsets = cases[i].q_offsets,
                                   .kv_lengths = cases[i].kv_lengths,
                                   .k_pages = cases[i].pages};
        CHECK_EQ(run_on(1, &desc, &args), cases[i].cause ? PD_SDPA_INVALID : PD_SDPA_OK);
        CHECK_EQ(out[1] == 0, cases[i].cause != NULL);
        if (cases[i].cause) CHECK_CONTAINS(pd_sdpa_last_error(), cases[i].cause);
    }
}

TEST(what_cannot_be_done_is_refused_with_the_reason) {
    pd_sdpa_desc desc = {
        .type = PD_SDPA_F16, .compute_type = PD_SDPA_F16, .batch = 1, .q_heads = 1, .q_len = 1, .qk_dim = 1};
    CHECK_EQ(run_on(1, &desc, &(pd_sdpa_args){0}), PD_SDPA_UNSUPPORTED);
    CHECK_CONTAINS(pd_sdpa_last_error(), "float32");
    desc = (pd_sdpa_desc){PD_SDPA_BACKWARD,
                          .type = PD_SDPA_F16,
                          .batch = 1,
                          .q_heads = 1,
                          .q_len = 1 << 23,
                          .qk_dim = 1,
                          .bias_gradient = true,
                          .bias = {{1, 1, 1 << 23, 1 << 23}}};
    CHECK_EQ(run_on(1, &desc, &(pd_sdpa_args){0}), PD_SDPA_UNSUPPORTED);
    CHECK_CONTAINS(pd_sdpa_last_error(), "workspace");
}

/* ---------------------------------------------------------------- both passes */

enum { HEADS = 3, LENGTH = 200, DIM = 24, COUNT = HEADS * LENGTH * DIM };

static const pd_sdpa_desc one_kv_head = {.type = PD_SDPA_F32,
                                         .batch = 1,
                                         .q_heads = HEADS,
                                         .kv_heads = 1,
                                         .q_len = LENGTH,
                                         .qk_dim = DIM,
                                         .causal = true,
                                         .stats = true,
                                         .bias = {{1, 1, 1, LENGTH}}};

/* The outputs follow each other, from O on. */
static pd_sdpa_args both_passes_args(void) {
    const size_t n = COUNT;
    float *out = floats(6 * n);
    return (pd_sdpa_args){random_floats(n, 1),
                          random_floats(n, 2),
                          random_floats(n, 3),
                          out,
                          out + n,
                          random_floats(n, 4),
                          out + 2 * n,
                          out + 3 * n,
                          out + 4 * n,
                          out + 5 * n,
                          .bias = random_floats(LENGTH, 5)};
}

static pd_sdpa_desc backward_of(pd_sdpa_desc desc) {
    desc.pass = PD_SDPA_BACKWARD;
    desc.bias_gradient = true;
    return desc;
}

/* More threads make smaller tiles, and the backward pass take two sweeps. */
TEST(no_bit_depends_on_the_thread_count) {
    const pd_sdpa_desc backward = backward_of(one_kv_head);
    const float *want = NULL;
    for (uint32_t n_threads = 1; n_threads < 9; n_threads += 3) {
        const pd_sdpa_args args = both_passes_args();
        CHECK_SDPA(run_on(n_threads, &one_kv_head, &args));
        CHECK_SDPA(run_on(n_threads, &backward, &args));
        if (want) CHECK_CLOSE(args.o, want, (size_t)6 * COUNT, 0);
        want = args.o;
    }
}

TEST(executing_allocates_nothing_and_a_thread_limit_shrinks_the_workspace) {
    const pd_sdpa_args args = both_passes_args();
    pd_sdpa_desc descs[] = {one_kv_head, backward_of(one_kv_head)};
    pd_sdpa_context *context;
    CHECK_SDPA(pd_sdpa_context_new(&(pd_sdpa_config){.threads = 3}, &context));
    for (pd_sdpa_desc *desc = descs; desc < descs + PD_COUNT(descs); desc++) {
        pd_sdpa_plan *plan, *limited;
        void *workspace;
        CHECK_SDPA(pd_sdpa_get_plan(context, desc, PD_SDPA_AUTO, &plan));
        CHECK_SDPA(pd_sdpa_alloc(context, pd_sdpa_workspace_bytes(plan), &workspace));
        for (fault_sweep sweep = {FAULT_MEMORY, "execute", .stride = 1}; fault_next(&sweep);) {
            fault_expose(true);
            const pd_sdpa_status status = pd_sdpa_execute(plan, &args, workspace, NULL);
            const bool allocated = fault_fired();
            void *bait; /* the sweep's one call */
            if (pd_sdpa_alloc(context, 1, &bait) == PD_SDPA_OK) pd_sdpa_free(context, bait);
            fault_expose(false);
            CHECK(status == PD_SDPA_OK && !allocated);
        }
        desc->sm_limit = 1;
        CHECK_SDPA(pd_sdpa_get_plan(context, desc, PD_SDPA_AUTO, &limited));
        CHECK(pd_sdpa_workspace_bytes(limited) < pd_sdpa_workspace_bytes(plan) / 2);
        pd_sdpa_free(context, workspace);
        pd_sdpa_release(limited);
        pd_sdpa_release(plan);
    }
    pd_sdpa_context_free(context);
}

/* ---------------------------------------------------------------- values */

static const int32_t query_counts[] = {1, 40}; /* for each forward loop */

/* Models mask with the least float, not with -infinity, and PyTorch then gives a row without keys their mean. */
TEST(a_finite_bias_hides_nothing) {
    const float values[] = {1, 2, 6}, bias[] = {-FLT_MAX, -FLT_MAX, -FLT_MAX};
    for (size_t i = 0; i < PD_COUNT(query_counts); i++) {
        const pd_sdpa_desc desc = {.type = PD_SDPA_F32,
                                   .batch = 1,
                                   .q_heads = 1,
                                   .q_len = query_counts[i],
                                   .kv_len = 3,
                                   .qk_dim = 1,
                                   .bias = {{1, 1, 1, 3}}};
        float *out = floats(desc.q_len);
        CHECK_SDPA(run_on(1, &desc, &(pd_sdpa_args){random_floats(desc.q_len, 1), values, values, out, .bias = bias}));
        CHECK_NEAR(out[desc.q_len - 1], 3, 1e-6);
    }
}

TEST(a_nan_spoils_its_own_query_and_huge_scores_spoil_none) {
    const float keys[] = {1e15F, -1e15F}, values[] = {5, 7};
    for (size_t i = 0; i < PD_COUNT(query_counts); i++) {
        const pd_sdpa_desc desc = {
            .type = PD_SDPA_F32, .batch = 1, .q_heads = 1, .q_len = query_counts[i] + 2, .kv_len = 2, .qk_dim = 1};
        float *q = floats(desc.q_len), *out = floats(desc.q_len);
        q[0] = 1e15F, q[1] = NAN, q[2] = -1e15F;
        CHECK_SDPA(run_on(1, &desc, &(pd_sdpa_args){q, keys, values, .o = out}));
        CHECK(out[0] == 5 && isnan(out[1]) && out[2] == 7);
    }
}

TEST(subnormal_floats_count_as_zero_in_a_pass_and_nowhere_else) {
#ifndef __x86_64__
    check_skip("only x86 is slow on them");
#endif
    const float values[] = {0x1p-130F, FLT_MIN};
    const pd_sdpa_desc desc = {.type = PD_SDPA_F32, .batch = 1, .q_heads = 1, .q_len = 1, .qk_dim = 2};
    float out[2];
    CHECK_SDPA(run_on(1, &desc, &(pd_sdpa_args){values, values, values, .o = out}));
    CHECK(out[0] == 0 && out[1] == FLT_MIN);
    const volatile float least = FLT_MIN;
    CHECK(least / 2 > 0);
}

/* A row of one element is read on its own, and one of 16 by vectors. */
TEST(subnormals_of_narrower_types_keep_their_values) {
    static const struct {
        pd_sdpa_type type;
        float least;
    } cases[] = {{PD_SDPA_F16, 0x1p-24F}, {PD_SDPA_FP8_E4M3, 0x1p-9F}, {PD_SDPA_FP8_E5M2, 0x1p-16F}};
    const uint16_t three_of_the_least[16] = {3};
    for (size_t i = 0; i < 2 * PD_COUNT(cases); i++) {
        const pd_sdpa_desc desc = {.type = PD_SDPA_F32,
                                   .kv_type = cases[i / 2].type,
                                   .batch = 1,
                                   .q_heads = 1,
                                   .q_len = 1,
                                   .qk_dim = i % 2 ? 16 : 1};
        float out[16];
        CHECK_SDPA(run_on(1, &desc, &(pd_sdpa_args){floats(16), three_of_the_least, three_of_the_least, .o = out}));
        CHECK(out[0] == 3 * cases[i / 2].least);
    }
}

/* With one key, O is V in another type. */
TEST(fp8_results_round_to_even_and_saturate) {
    static const float values[] = {1.0625F, 1.1875F, 1.125F + 0x1p-20F, -1e9F, 0x1p-9F, 0x1.8p-16F, 0, NAN};
    static const uint8_t e4m3[] = {0x38, 0x3a, 0x39, 0xfe, 0x01, 0, 0},
                         e5m2[] = {0x3c, 0x3d, 0x3d, 0xfb, 0x18, 0x02, 0};
    for (pd_sdpa_type type = PD_SDPA_FP8_E4M3; type <= PD_SDPA_FP8_E5M2; type++) {
        const pd_sdpa_desc desc = {.type = PD_SDPA_F32,
                                   .out_type = type,
                                   .batch = 1,
                                   .q_heads = 1,
                                   .q_len = 1,
                                   .qk_dim = 1,
                                   .v_dim = PD_COUNT(values)};
        uint8_t out[PD_COUNT(values)];
        float amax = 1e30F;
        CHECK_SDPA(run_on(1, &desc, &(pd_sdpa_args){values, values, values, out, .fp8.amax_o = &amax}));
        for (size_t i = 0; i < sizeof e4m3; i++) CHECK_EQ(out[i], (type == PD_SDPA_FP8_E4M3 ? e4m3 : e5m2)[i]);
        CHECK((out[sizeof e4m3] & 0x7f) >= (type == PD_SDPA_FP8_E4M3 ? 0x7f : 0x7d));
        CHECK(amax == 1e9F);
    }
}

/* Training takes each scale from the last step's amax, which for S is far below 1. */
TEST(a_scale_made_from_amax_s_saturates_nothing) {
    enum { N_KEYS = 256, E4M3_ONE = 0x38 };
    const pd_sdpa_desc desc = {.type = PD_SDPA_FP8_E4M3,
                               .out_type = PD_SDPA_F32,
                               .batch = 1,
                               .q_heads = 1,
                               .q_len = 1,
                               .kv_len = N_KEYS,
                               .qk_dim = 1};
    const uint8_t *ones = memset(check_alloc(N_KEYS, 1), E4M3_ONE, N_KEYS);
    const float scale = PD_FP8_MAX * N_KEYS, descale = 1 / scale;
    float out, amax;
    const pd_sdpa_args args = {ones, ones, ones, &out,
                               .fp8 = {.scale_s = &scale, .descale_s = &descale, .amax_s = &amax}};
    CHECK_SDPA(run_on(1, &desc, &args));
    CHECK_NEAR(out, 1, 1e-6);
    CHECK_NEAR(amax, 1.0 / N_KEYS, 1e-9);
}

/* The known answer of Philox4x32-10 for a zero key and counter decides every 16th of the first 64 keys. */
TEST(dropout_draws_from_philox) {
    static const uint32_t words[] = {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8};
    const int64_t zero = 0;
    float *values = floats(64), *dump = floats(64), out;
    for (size_t i = 0; i < 2 * PD_COUNT(words); i++) {
        const bool kept = i % 2;
        const uint32_t word = words[i / 2];
        const pd_sdpa_desc desc = {.type = PD_SDPA_F32,
                                   .batch = 1,
                                   .q_heads = 1,
                                   .q_len = 1,
                                   .kv_len = 64,
                                   .qk_dim = 1,
                                   .dropout = PD_SDPA_DROPOUT_PHILOX,
                                   .dropout_probability = (float)(word * 0x1p-32 + (kept ? -1e-6 : 1e-6)),
                                   .dump_dropout = true};
        CHECK_SDPA(run_on(
            1, &desc,
            &(pd_sdpa_args){values, values, values, &out, .seed = &zero, .offset = &zero, .dropout_dump = dump}));
        CHECK_EQ(dump[i / 2 * 16], kept);
    }
}
