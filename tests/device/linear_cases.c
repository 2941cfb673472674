#include "tests/device/linear_cases.h"

#include <math.h>
#include <string.h>

enum { GUARD_ROWS = 8, MIN_PATTERNS = 5, REFERENCE_PRODUCTS = 8000000 };
/* In float16. The first row of a deterministic case is so small, since hardware may flush such values to zero. */
#define SUBNORMAL 0x1p-17F

static const uint32_t row_counts[] = {1,  2,  3,  4,  5,  6,  7,   8,   9,   10,       11,  12,
                                      16, 17, 32, 33, 64, 65, 128, 129, 256, MAX_ROWS, 700, PROMPT_ROWS};

/* Input rows are drawn from a few patterns, so that every output of a large product has a reference at little cost. */
typedef struct {
    const linear_case *spec;
    const ref_matrix *matrix;
    ref_norm norm;
    uint32_t max_rows, pattern_of[PROMPT_ROWS];
    double *want, *magnitudes; /* by pattern */
    float *first_results;      /* by pattern, on a deterministic device; NaN until there are some */
    float *inputs, *residual;  /* by row */
    void *in, *out;
} fixture;

static uint32_t max_rows_of(const linear_case *c) { return c->max_rows ? c->max_rows : MAX_ROWS; }
static pd_dtype output_type(const linear_case *c) { return c->mode == PD_OUT_LOGITS ? PD_F32 : rig->activation_type; }

static void name_case(const linear_case *c, uint32_t n_rows) {
    static const char *const norms[] = {"none", "rms", "layer"}, *const modes[] = {"store", "add", "logits"};
    static const char *const activations[] = {"none", "silu", "gelu_tanh", "gelu_erf", "relu"};
    static const char *const origins[] = {"memory", "unaligned memory", "file", "seed"};
    static const char *const scalings[] = {"", " scaled by output", " scaled by block"};
    const ref_matrix_spec *m = &c->matrix;
    rig_case("rows=%u in=%u out=%u+%u+%u %s%s%s%s%s%s from %s, norm=%s%s act=%s mode=%s", n_rows, m->n_inputs,
             m->part_outputs[0], m->part_outputs[1], m->part_outputs[2], pd_dtype_name(m->type), scalings[m->fp8],
             m->mixed ? " mixed" : "", m->transposed ? " transposed" : "", m->gated ? " gated" : "",
             m->has_bias ? " bias" : "", origins[m->origin], norms[c->norm], c->norm_has_bias ? "+bias" : "",
             activations[c->activation], modes[c->mode]);
}

/* A GPU may round normed rows to FP8 as well. These lose nothing by that, so the tolerance stays that of 16 bits. */
static void make_exact_in_fp8(fixture *f, float *patterns, size_t n_patterns) {
    const size_t n_inputs = f->spec->matrix.n_inputs;
    for (size_t i = 0; i < n_patterns * n_inputs; i++) patterns[i] *= 200;
    rig_round(patterns, n_patterns * n_inputs, PD_FP8_E4M3);
    for (size_t p = 0; p < n_patterns; p++) {
        float *pattern = patterns + p * n_inputs;
        pattern[(size_t)pd_rng_below(&rig_rng, (uint32_t)n_inputs / 2) * 2] = p % 2 ? PD_FP8_MAX : -PD_FP8_MAX;
        for (size_t i = 0; i < n_inputs; i++) pattern[i] /= (float)(128 << p % 3);
    }
    if (f->spec->norm != PD_NORM_RMS) return;
    float *weight = check_alloc(n_inputs, sizeof *weight);
    for (size_t i = 0; i < n_inputs; i++) weight[i] = i % 2 && pd_rng_below(&rig_rng, 2) ? 0.75F : 1.5F;
    f->norm.weight = weight;
    f->norm.on_device.weight = rig_put(weight, n_inputs * sizeof *weight);
}

/* A GPU's tensor cores may add up a whole row of FP8 products, with few bits. */
static double tolerance_of(const linear_case *c) {
    if (!c->matrix.fp8 || !rig_is_gpu()) return rig_tolerance(rig->activation_type);
    if (c->norm == PD_NORM_LAYER) return 3 * rig_tolerance(PD_FP8_E4M3); /* its rows are not exact in FP8 */
    return rig_tolerance(c->matrix.fp8 == PD_FP8_PER_OUTPUT ? PD_BF16 : rig->activation_type);
}

/* A row's residual follows its pattern too. */
static void expect_repeats(fixture *f, size_t n_patterns) {
    const size_t width = f->matrix->n_outputs;
    f->first_results = memset(check_alloc(n_patterns * width, sizeof(float)), 0xff, n_patterns * width * sizeof(float));
    for (size_t i = 0; i < width && f->residual; i++) f->residual[i] *= SUBNORMAL;
    if (f->residual) rig_round(f->residual, width, rig->activation_type);
    for (size_t row = n_patterns; row < f->max_rows && f->residual; row++)
        memcpy(f->residual + row * width, f->residual + f->pattern_of[row] * width, width * sizeof *f->residual);
}

static void check_repeats(const fixture *f, const float *got, uint32_t n_rows) {
    const size_t width = f->matrix->n_outputs;
    rig_tally tally = {.name = "against its first result, out"};
    for (size_t row = 0; row < n_rows; row++) {
        float *first = f->first_results + f->pattern_of[row] * width;
        if (isnan(*first)) memcpy(first, got + row * width, width * sizeof *first);
        for (size_t i = 0; i < width; i++) rig_compare(&tally, row, i, got[row * width + i], first[i], 0);
    }
    rig_conclude(&tally);
}

static fixture set_up(const linear_case *c, const ref_matrix *matrix) {
    size_t n_inputs = c->matrix.n_inputs, n_outputs = matrix->n_outputs;
    fixture f = {.spec = c, .matrix = matrix, .max_rows = max_rows_of(c)};
    f.norm = ref_norm_new(c->norm, c->norm_has_bias, c->matrix.n_inputs);
    size_t n_patterns = PD_MIN(MIN_PATTERNS + REFERENCE_PRODUCTS / (n_inputs * matrix->n_stacked), f.max_rows);
    float *patterns = rig_random(n_patterns * n_inputs, 0.25F, 1, PD_F32);
    /* Rows differ in size, so that a norm taken from the wrong row shows. */
    for (size_t i = 0; i < n_patterns * n_inputs; i++) patterns[i] *= 1 - (float)(i / n_inputs % 4 * 3) / 16;
    for (size_t i = 0; i < n_inputs && rig->deterministic; i++) patterns[i] *= SUBNORMAL;
    rig_round(patterns, n_patterns * n_inputs, rig->activation_type);
    if (c->matrix.fp8) make_exact_in_fp8(&f, patterns, n_patterns);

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
    if (rig->deterministic) expect_repeats(&f, n_patterns);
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
    double tolerance = tolerance_of(c);
    rig_tally tally = {.name = n_live < n_rows ? "beside a row of NaN, out" : "out"};
    for (size_t row = 0; row < n_live; row++) {
        for (size_t i = 0, at = f->pattern_of[row] * width; i < width; i++, at++) {
            double before = f->residual ? f->residual[row * width + i] : 0;
            rig_compare(&tally, row, i, got[row * width + i], before + f->want[at],
                        tolerance * (f->magnitudes[at] + fabs(before)));
        }
    }
    rig_conclude(&tally);
    if (f->first_results) check_repeats(f, got, n_live);
    rig_expect_poison("what follows out", (char *)f->out + n_rows * row_bytes, GUARD_ROWS * row_bytes);
}

void check_cases(const linear_case *cases, size_t n_cases) {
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

void check_large_cases(const linear_case *cases, size_t n_cases) {
    if (!rig_is_gpu()) {
        rig_close();
        check_skip("too slow for a CPU");
    }
    check_cases(cases, n_cases);
}
