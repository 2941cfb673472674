#include "tests/device/linear_cases.h"

TEST(plain_products_of_every_small_shape) {
    static const uint32_t shapes[][2] = {{8, 8}, {16, 32}, {24, 40}, {64, 64}, {72, 104}, {256, 16}, {264, 136}};
    linear_case cases[PD_COUNT(shapes)];
    for (size_t i = 0; i < PD_COUNT(shapes); i++)
        cases[i] = (linear_case){.matrix = {shapes[i][0], {shapes[i][1]}, .type = PD_BF16}};
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(outputs_of_any_number) {
    static const linear_case cases[] = {
        {.matrix = {8, {1}, .type = PD_BF16}},
        {.matrix = {40, {33}, .type = PD_BF16, .has_bias = true}, .activation = PD_ACT_RELU},
        {.matrix = {64, {7}, .type = PD_BF16}, .mode = PD_OUT_ADD},
        {.matrix = {32, {19, 19}, .type = PD_BF16, .gated = true, .has_bias = true}, .activation = PD_ACT_SILU},
        {.matrix = {48, {21, 5, 5}, .type = PD_BF16, .has_bias = true}},
        {.matrix = {64, {131}, .type = PD_BF16}, .mode = PD_OUT_LOGITS},
    };
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(every_norm_with_every_mode) {
    linear_case cases[4 * 3];
    for (uint32_t i = 0; i < PD_COUNT(cases); i++) {
        pd_output_mode mode = i / 4;
        cases[i] = (linear_case){.matrix = {136, {72}, .type = PD_BF16, .has_bias = mode != PD_OUT_LOGITS && i % 2},
                                 .norm = PD_MIN(i % 4, PD_NORM_LAYER),
                                 .norm_has_bias = i % 4 == 3,
                                 .mode = mode};
    }
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(every_activation_plain_and_gated) {
    linear_case cases[5 * 4];
    for (uint32_t i = 0; i < PD_COUNT(cases); i++) {
        bool gated = i & 1, has_bias = i & 2;
        cases[i] = (linear_case){.matrix = {64, {56, gated ? 56 : 0}, PD_BF16, .gated = gated, .has_bias = has_bias},
                                 .norm = has_bias ? PD_NORM_NONE : PD_NORM_RMS,
                                 .activation = i / 4};
    }
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(every_stored_type_from_every_origin) {
    linear_case cases[3 * 4 * 3];
    for (uint32_t i = 0; i < PD_COUNT(cases); i++) {
        static const ref_matrix_spec layouts[] = {{72, {48, 8, 8}, .has_bias = true},
                                                  {40, {24, 24}, .gated = true},
                                                  {56, {88}, .transposed = true, .has_bias = true}};
        cases[i] = (linear_case){.matrix = layouts[i / 12], .max_rows = 33};
        cases[i].matrix.type = i % 3;
        cases[i].matrix.origin = i / 3 % 4;
    }
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(parts_of_different_types) {
    static const linear_case cases[] = {
        {.matrix = {64, {32, 16, 16}, .type = PD_BF16, .mixed = true}, .max_rows = 17},
        {.matrix = {64, {40, 40}, .type = PD_F16, .mixed = true, .gated = true, .origin = FROM_FILE}, .max_rows = 17},
    };
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(shapes_of_small_models) {
    static const linear_case cases[] = {
        {.matrix = {576, {576, 192, 192}, PD_BF16, .origin = FROM_FILE}, .norm = PD_NORM_RMS},
        {.matrix = {576, {1536, 1536}, PD_BF16, .gated = true}, PD_NORM_RMS, .activation = PD_ACT_SILU, .max_rows = 65},
        {.matrix = {1536, {576}, PD_BF16}, .mode = PD_OUT_ADD},
        {.matrix = {1152, {256, 64, 64}, PD_F16}, .norm = PD_NORM_RMS, .max_rows = 129},
        {.matrix = {768, {1152}, PD_F32, .transposed = true, .has_bias = true},
         .norm = PD_NORM_LAYER,
         .norm_has_bias = true,
         .activation = PD_ACT_GELU_TANH,
         .max_rows = 33},
        {.matrix = {32, {50257}, PD_F32}, PD_NORM_LAYER, true, .mode = PD_OUT_LOGITS, .max_rows = 17},
    };
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(shapes_of_large_models) {
    static const linear_case cases[] = {
        {.matrix = {4096, {4096, 1024, 1024}, PD_BF16, .origin = FROM_FILE}, .norm = PD_NORM_RMS},
        {.matrix = {4096, {4096}, PD_BF16}, .mode = PD_OUT_ADD},
        {.matrix = {4096, {14336, 14336}, PD_BF16, .gated = true, .origin = FROM_SEED},
         .norm = PD_NORM_RMS,
         .activation = PD_ACT_SILU},
        {.matrix = {14336, {4096}, PD_BF16, .origin = FROM_SEED}, .mode = PD_OUT_ADD},
        {.matrix = {1024, {3072, 3072}, PD_BF16, .gated = true},
         .norm = PD_NORM_RMS,
         .activation = PD_ACT_SILU,
         .max_rows = PROMPT_ROWS},
        {.matrix = {3072, {1024}, PD_BF16}, .mode = PD_OUT_ADD, .max_rows = PROMPT_ROWS},
        {.matrix = {200, {328, 328}, PD_BF16, .gated = true}, .activation = PD_ACT_GELU_TANH},
        {.matrix = {1152, {6912, 6912}, PD_BF16, .gated = true}, .norm = PD_NORM_RMS, .activation = PD_ACT_GELU_TANH},
        {.matrix = {3072, {768}, PD_F32, .transposed = true, .has_bias = true}, .mode = PD_OUT_ADD},
        {.matrix = {768, {50257}, PD_F32}, PD_NORM_LAYER, true, .mode = PD_OUT_LOGITS, .max_rows = 129},
        {.matrix = {1024, {151936}, PD_BF16, .origin = FROM_SEED}, PD_NORM_RMS, .mode = PD_OUT_LOGITS, .max_rows = 65},
    };
    rig_open();
    check_large_cases(cases, PD_COUNT(cases));
}

/* ---------------------------------------------------------------- FP8 */

TEST(fp8_in_every_scaling_from_every_origin) {
    static const ref_matrix_spec layouts[] = {
        {272, {128, 128}, .gated = true}, /* whole blocks of outputs */
        {256, {256, 128, 128}, .has_bias = true},
        {144, {136, 24, 24}, .gated = false}, /* parts that end within a block */
        {136, {40, 40}, .gated = true},       /* rows that are no multiple of 16 bytes */
    };
    linear_case cases[PD_COUNT(layouts) * 2 * 3];
    for (uint32_t i = 0; i < PD_COUNT(cases); i++) {
        const uint32_t way = i / 2 % 3;
        ref_matrix_spec spec = layouts[i / 6];
        spec.fp8 = i % 2 ? PD_FP8_PER_BLOCK : PD_FP8_PER_OUTPUT;
        spec.type = way ? PD_BF16 : PD_FP8_E4M3;
        spec.origin = way == 2 ? FROM_SEED : (i + i / 6) % 3;
        cases[i] = (linear_case){spec, i / 6 % 2 ? PD_NORM_RMS : PD_NORM_NONE,
                                 .activation = spec.gated ? PD_ACT_SILU : PD_ACT_NONE, .max_rows = way ? 17 : 129};
    }
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(fp8_with_every_ending) {
    static const linear_case cases[] = {
        {.matrix = {144, {7}, PD_FP8_E4M3, .fp8 = PD_FP8_PER_OUTPUT}, .mode = PD_OUT_ADD},
        {.matrix = {384, {128}, PD_FP8_E4M3, .has_bias = true, .fp8 = PD_FP8_PER_BLOCK}, .mode = PD_OUT_ADD},
        {.matrix = {64, {19, 19}, PD_F16, .gated = true, .fp8 = PD_FP8_PER_OUTPUT}, .activation = PD_ACT_SILU},
        {.matrix = {64, {56, 56}, PD_F16, .gated = true, .has_bias = true, .fp8 = PD_FP8_PER_OUTPUT},
         .activation = PD_ACT_GELU_ERF},
        {.matrix = {96, {200}, PD_F32, .transposed = true, .has_bias = true, .fp8 = PD_FP8_PER_OUTPUT},
         .norm = PD_NORM_LAYER,
         .norm_has_bias = true,
         .activation = PD_ACT_GELU_TANH},
    };
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

static void check_large_fp8(pd_fp8_scaling fp8) {
    const linear_case cases[] = {
        {.matrix = {4096, {4096, 1024, 1024}, PD_BF16, .origin = FROM_FILE, .fp8 = fp8}, .norm = PD_NORM_RMS},
        {.matrix = {25600, {1024}, PD_FP8_E4M3, .origin = FROM_FILE, .fp8 = fp8}, .mode = PD_OUT_ADD},
        {.matrix = {5120, {14336, 14336}, PD_FP8_E4M3, .gated = true, .fp8 = fp8},
         PD_NORM_RMS,
         .activation = PD_ACT_SILU},
        {.matrix = {1040, {3200, 3200}, PD_FP8_E4M3, .gated = true, .fp8 = fp8},
         .activation = PD_ACT_GELU_TANH,
         .max_rows = PROMPT_ROWS},
        {.matrix = {3072, {1024}, PD_FP8_E4M3, .fp8 = fp8}, .mode = PD_OUT_ADD, .max_rows = PROMPT_ROWS},
        {.matrix = {896, {2048, 256, 128}, PD_FP8_E4M3, .has_bias = true, .fp8 = fp8},
         PD_NORM_RMS,
         .max_rows = PROMPT_ROWS},
        {.matrix = {512, {2944}, PD_FP8_E4M3, .fp8 = fp8}, .mode = PD_OUT_ADD, .max_rows = PROMPT_ROWS},
    };
    rig_open();
    check_large_cases(cases, PD_COUNT(cases));
}

TEST(fp8_by_output_in_large_models) { check_large_fp8(PD_FP8_PER_OUTPUT); }
TEST(fp8_by_block_in_large_models) { check_large_fp8(PD_FP8_PER_BLOCK); }

/* ---------------------------------------------------------------- determinism */

TEST(deterministic_in_small_models) {
    static const linear_case cases[] = {
        {.matrix = {576, {192, 64, 64}, PD_BF16, .has_bias = true}, .norm = PD_NORM_RMS},
        {.matrix = {200, {328, 328}, PD_BF16, .gated = true}, .activation = PD_ACT_GELU_TANH},
        {.matrix = {1536, {72}, PD_BF16}, .mode = PD_OUT_ADD},
        {.matrix = {64, {131}, PD_F32}, PD_NORM_LAYER, true, .mode = PD_OUT_LOGITS},
    };
    rig_open_deterministic();
    check_cases(cases, PD_COUNT(cases));
}

TEST(deterministic_in_large_models) {
    static const linear_case cases[] = {
        {.matrix = {4096, {4096, 1024, 1024}, PD_BF16, .has_bias = true}, PD_NORM_RMS, .max_rows = PROMPT_ROWS},
        {.matrix = {1024, {14336, 14336}, PD_BF16, .gated = true}, PD_NORM_RMS, .activation = PD_ACT_SILU},
        {.matrix = {1152, {3072, 3072}, PD_BF16, .gated = true},
         .activation = PD_ACT_GELU_TANH,
         .max_rows = PROMPT_ROWS},
        {.matrix = {14336, {4096}, PD_BF16}, .mode = PD_OUT_ADD},
        {.matrix = {3072, {1024}, PD_BF16, .has_bias = true}, .mode = PD_OUT_ADD, .max_rows = PROMPT_ROWS},
        {.matrix = {768, {3072}, PD_BF16, .has_bias = true},
         PD_NORM_LAYER,
         true,
         PD_ACT_GELU_TANH,
         .max_rows = PROMPT_ROWS},
        {.matrix = {768, {50257}, PD_F32}, PD_NORM_RMS, .mode = PD_OUT_LOGITS, .max_rows = 129},
        {.matrix = {512, {32008}, PD_BF16}, PD_NORM_RMS, .mode = PD_OUT_LOGITS},
    };
    rig_open_deterministic();
    check_large_cases(cases, PD_COUNT(cases));
}
