#include "tests/device/reference.h"

#include <math.h>
#include <string.h>

enum { MAX_ROWS = 300, PROMPT_ROWS = 2500, GUARD_ROWS = 8, MIN_PATTERNS = 5, REFERENCE_PRODUCTS = 8000000 };
static const uint32_t row_counts[] = {1,  2,  3,  4,  5,  6,  7,   8,   9,   10,       11,         12,
                                      16, 17, 32, 33, 64, 65, 128, 129, 256, MAX_ROWS, PROMPT_ROWS};

typedef struct {
    ref_matrix_spec matrix;
    pd_norm_kind norm;
    bool norm_has_bias;
    pd_activation activation;
    pd_output_mode mode;
    uint32_t max_rows; /* 0 for MAX_ROWS */
} linear_case;

/* Input rows are drawn from a few patterns, so that every output of a large product has a reference at little cost. */
typedef struct {
    const linear_case *spec;
    const ref_matrix *matrix;
    ref_norm norm;
    uint32_t max_rows, pattern_of[PROMPT_ROWS];
    double *want, *magnitudes; /* by pattern */
    float *inputs, *residual;  /* by row */
    void *in, *out;
} fixture;

static uint32_t max_rows_of(const linear_case *c) { return c->max_rows ? c->max_rows : MAX_ROWS; }
static pd_dtype output_type(const linear_case *c) { return c->mode == PD_OUT_LOGITS ? PD_F32 : rig->activation_type; }

static void name_case(const linear_case *c, uint32_t n_rows) {
    static const char *const norms[] = {"none", "rms", "layer"}, *const modes[] = {"store", "add", "logits"};
    static const char *const activations[] = {"none", "silu", "gelu_tanh", "gelu_erf", "relu"};
    static const char *const origins[] = {"memory", "unaligned memory", "file", "seed"};
    const ref_matrix_spec *m = &c->matrix;
    rig_case("rows=%u in=%u out=%u+%u+%u %s%s%s%s%s from %s, norm=%s%s act=%s mode=%s", n_rows, m->n_inputs,
             m->part_outputs[0], m->part_outputs[1], m->part_outputs[2], pd_dtype_name(m->type),
             m->mixed ? " mixed" : "", m->transposed ? " transposed" : "", m->gated ? " gated" : "",
             m->has_bias ? " bias" : "", origins[m->origin], norms[c->norm], c->norm_has_bias ? "+bias" : "",
             activations[c->activation], modes[c->mode]);
}

static fixture set_up(const linear_case *c, const ref_matrix *matrix) {
    size_t n_inputs = c->matrix.n_inputs, n_outputs = matrix->n_outputs;
    fixture f = {.spec = c, .matrix = matrix, .max_rows = max_rows_of(c)};
    f.norm = ref_norm_new(c->norm, c->norm_has_bias, c->matrix.n_inputs);
    size_t n_patterns = PD_MIN(MIN_PATTERNS + REFERENCE_PRODUCTS / (n_inputs * matrix->n_stacked), f.max_rows);
    float *patterns = rig_random(n_patterns * n_inputs, 0.25F, 1, PD_F32);
    /* Rows differ in size, so that a norm taken from the wrong row shows. */
    for (size_t i = 0; i < n_patterns * n_inputs; i++) patterns[i] *= 1 - (float)(i / n_inputs % 4 * 3) / 16;
    rig_round(patterns, n_patterns * n_inputs, rig->activation_type);

    f.want = check_alloc(n_patterns * n_outputs, sizeof *f.want);
    f.magnitudes = check_alloc(n_patterns * n_outputs, sizeof *f.magnitudes);
    ref_linear(matrix, &f.norm, c->activation, ref_widen(patterns, n_patterns * n_inputs), n_patterns, f.want,
               f.magnitudes);
    f.inputs = check_alloc(f.max_rows * n_inputs, sizeof *f.inputs);
    for (uint32_t row = 0; row < f.max_rows; row++) {
        f.pattern_of[row] = row < n_patterns ? row : pd_rng_below(&rig_rng, (uint32_t)n_patterns);
        memcpy(f.inputs + row * n_inputs, patterns + f.pattern_of[row] * n_inputs, n_inputs * sizeof *f.inputs);
    }
    if (c->mode == PD_OUT_ADD) f.residual = rig_random(f.max_rows * n_outputs, 0, 1, rig->activation_type);
    f.in = rig_alloc(rig_bytes(f.max_rows * n_inputs));
    f.out = rig_alloc((f.max_rows + GUARD_ROWS) * n_outputs * pd_dtype_size(output_type(c)));
    return f;
}

/* Rows from n_live on hold NaN, as the padding of a bucket may. */
static void check_rows(const fixture *f, uint32_t n_rows, uint32_t n_live) {
    const linear_case *c = f->spec;
    size_t n_inputs = c->matrix.n_inputs, width = f->matrix->n_outputs;
    size_t row_bytes = width * pd_dtype_size(output_type(c));
    name_case(c, n_rows);
    rig_poison(f->in, rig_bytes(PD_MIN(n_rows + GUARD_ROWS, f->max_rows) * n_inputs));
    rig_write_activations(f->in, f->inputs, n_live * n_inputs);
    rig_poison(f->out, (n_rows + GUARD_ROWS) * row_bytes);
    if (f->residual) rig_write_activations(f->out, f->residual, n_rows * width);
    rig->ops->linear(
        rig, &(pd_linear_op){f->out, f->in, f->matrix->on_device, f->norm.on_device, c->activation, c->mode, n_rows});

    const float *got = rig_get_floats(f->out, output_type(c), n_live * width);
    double tolerance = rig_tolerance(rig->activation_type);
    rig_tally tally = {.name = n_live < n_rows ? "beside a row of NaN, out" : "out"};
    for (size_t row = 0; row < n_live; row++) {
        for (size_t i = 0, at = f->pattern_of[row] * width; i < width; i++, at++) {
            double before = f->residual ? f->residual[row * width + i] : 0;
            rig_compare(&tally, row, i, got[row * width + i], before + f->want[at],
                        tolerance * (f->magnitudes[at] + fabs(before)));
        }
    }
    rig_conclude(&tally);
    rig_expect_poison("what follows out", (char *)f->out + n_rows * row_bytes, GUARD_ROWS * row_bytes);
}

static void check_cases(const linear_case *cases, size_t n_cases) {
    ref_matrix **matrices = check_alloc(n_cases, sizeof *matrices);
    pd_device_limits limits = {1, 8, 8, 1, 8};
    for (size_t i = 0; i < n_cases; i++) {
        name_case(&cases[i], 0);
        matrices[i] = ref_matrix_load(&cases[i].matrix);
        bool is_head = cases[i].mode == PD_OUT_LOGITS;
        uint32_t *rows = is_head ? &limits.max_logit_rows : &limits.max_rows;
        uint32_t *outputs = is_head ? &limits.vocab_size : &limits.max_outputs;
        *rows = PD_MAX(*rows, max_rows_of(&cases[i]));
        *outputs = PD_MAX(*outputs, matrices[i]->n_stacked);
        limits.max_inputs = PD_MAX(limits.max_inputs, cases[i].matrix.n_inputs);
    }
    rig_reserve(limits);
    for (size_t i = 0; i < n_cases; i++) {
        ref_matrix_close_files(matrices[i]);
        if (!matrices[i]->on_device) continue;
        fixture f = set_up(&cases[i], matrices[i]);
        for (size_t r = 0; r < PD_COUNT(row_counts) && row_counts[r] <= f.max_rows; r++)
            check_rows(&f, row_counts[r], row_counts[r]);
        check_rows(&f, 4, 3);
        check_rows(&f, 16, 9);
    }
    rig_close();
}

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
    if (!rig_is_gpu()) {
        rig_close();
        check_skip("too slow for a CPU");
    }
    check_cases(cases, PD_COUNT(cases));
}
