#include "tests/device/reference.h"

#include <math.h>
#include <string.h>

/* Between the last logit that is chosen and the next. A GPU's rounding could swap two that are closer. */
#define CLEAR_MARGIN 0.02

typedef struct {
    pd_experts_shape shape;
    pd_dtype type;
    pd_fp8_scaling fp8;
    ref_origin origin;
    bool renormalised;
    pd_activation activation;
    uint32_t max_rows;
    bool tied; /* every expert has the same logit */
} experts_case;

typedef struct {
    experts_case spec;
    ref_norm norm;
    ref_matrix *router, *inputs[PD_MAX_EXPERTS], *outputs[PD_MAX_EXPERTS];
    pd_experts_op op;
} layer;

static pd_matrix *load_stack(const experts_case *c, ref_matrix_spec spec, ref_matrix **matrices) {
    pd_matrix_source *sources = check_alloc(c->shape.n_experts, sizeof *sources);
    spec.type = c->type, spec.fp8 = c->fp8, spec.origin = c->origin;
    for (uint32_t i = 0; i < c->shape.n_experts; i++) sources[i] = (matrices[i] = ref_matrix_load(&spec))->source;
    pd_matrix *stack = NULL;
    CHECK_OK(rig->ops->load_stack(rig, sources, c->shape.n_experts, &stack, &check_error));
    return stack;
}

static ref_matrix *load_router(const experts_case *c) {
    ref_matrix *router = ref_matrix_load(&(ref_matrix_spec){c->shape.width, {c->shape.n_experts}, .type = PD_BF16});
    if (!c->tied) return router;
    router->source.parts[0].data = check_alloc((size_t)c->shape.n_experts * c->shape.width, pd_dtype_size(PD_BF16));
    CHECK_OK(rig->ops->load_matrix(rig, &router->source, &router->on_device, &check_error));
    return router;
}

static layer *load_layer(const experts_case *c) {
    const uint32_t width = c->shape.width, size = c->shape.expert_size;
    layer *l = check_alloc(1, sizeof *l);
    *l = (layer){.spec = *c, .norm = ref_norm_new(PD_NORM_RMS, false, width), .router = load_router(c)};
    l->op = (pd_experts_op){.norm = l->norm.on_device,
                            .router = l->router->on_device,
                            .activation = c->activation,
                            .renormalised = c->renormalised};
    l->op.input = load_stack(c, (ref_matrix_spec){width, {size, size}, .gated = true}, l->inputs);
    l->op.output = load_stack(c, (ref_matrix_spec){.n_inputs = size, .part_outputs = {width}}, l->outputs);
    return l;
}

/* Fills in a share for each expert, 0 if it is not chosen. Returns the margin. */
static double choose(const layer *l, const float *row, double *shares) {
    const pd_experts_shape shape = l->spec.shape;
    double logits[PD_MAX_EXPERTS], total = 0, last_chosen = INFINITY, best_left = -INFINITY;
    ref_linear(l->router, &l->norm, PD_ACT_NONE, ref_widen(row, shape.width), 1, logits, NULL);
    for (uint32_t i = 0; i < shape.n_experts; i++) {
        uint32_t n_better = 0;
        for (uint32_t j = 0; j < shape.n_experts; j++)
            n_better += logits[j] > logits[i] || (logits[j] == logits[i] && j < i);
        const bool chosen = n_better < shape.n_chosen;
        shares[i] = chosen ? exp(logits[i]) : 0;
        total += l->spec.renormalised ? shares[i] : exp(logits[i]);
        last_chosen = chosen ? fmin(last_chosen, logits[i]) : last_chosen;
        best_left = chosen ? best_left : fmax(best_left, logits[i]);
    }
    for (uint32_t i = 0; i < shape.n_experts; i++) shares[i] /= total;
    return last_chosen - best_left;
}

/* Draws a row whose choice is clear, and adds what its experts give to `added`. */
static void draw_row(const layer *l, float *row, double *added) {
    const pd_experts_shape shape = l->spec.shape;
    double shares[PD_MAX_EXPERTS], *features = check_alloc(shape.expert_size, sizeof *features);
    double *suggestion = check_alloc(shape.width, sizeof *suggestion);
    do memcpy(row, rig_random(shape.width, 0, 1, rig->activation_type), shape.width * sizeof *row);
    while (choose(l, row, shares) < CLEAR_MARGIN && !l->spec.tied);
    for (uint32_t expert = 0; expert < shape.n_experts; expert++) {
        if (shares[expert] == 0) continue;
        ref_linear(l->inputs[expert], &l->norm, l->spec.activation, ref_widen(row, shape.width), 1, features, NULL);
        ref_linear(l->outputs[expert], &(ref_norm){0}, PD_ACT_NONE, features, 1, suggestion, NULL);
        for (uint32_t i = 0; i < shape.width; i++) added[i] += shares[expert] * suggestion[i];
    }
}

/* Many rows are drawn from a few, which keeps the reference quick. */
enum { N_SAMPLES = 23 };

typedef struct {
    float *rows;
    double *added;
} samples;

/* With long lists, a GPU may round the rows of both products to FP8. */
static double tolerance_of(const experts_case *c, uint32_t n_rows) {
    const bool long_lists = n_rows * c->shape.n_chosen > 8 * c->shape.n_experts;
    return rig_is_gpu() && c->fp8 && long_lists ? 3 * rig_tolerance(PD_FP8_E4M3) : rig_tolerance(rig->activation_type);
}

typedef struct {
    const float *got, *before; /* `before` is NULL for zeros */
    const double *added;
    size_t width;
} row_result;

/* The typical error has the tighter bound, since among a million there are some of six deviations. */
static void compare_row(rig_tally *elements, rig_tally *norms, size_t row, row_result r, double tolerance) {
    const double rounding = rig_tolerance(rig->activation_type);
    double squares = 0, before_squares = 0, error_squares = 0;
    for (size_t i = 0; i < r.width; i++) squares += r.added[i] * r.added[i];
    for (size_t i = 0; i < r.width; i++) {
        const double before = r.before ? r.before[i] : 0, want = before + r.added[i];
        rig_compare(elements, row, i, r.got[i], want,
                    tolerance * (3 * sqrt(squares / (double)r.width) + fabs(r.added[i])) + rounding * fabs(want));
        before_squares += before * before;
        error_squares += (r.got[i] - want) * (r.got[i] - want);
    }
    rig_compare(norms, row, 0, sqrt(error_squares), 0, tolerance * sqrt(squares) + rounding / 2 * sqrt(before_squares));
}

/* In place, every third row only pads, and holds NaN. Otherwise the sums start from zero, and so are exact. */
static void check_rows(const layer *l, samples from, uint32_t n_rows, bool in_place) {
    const size_t width = l->spec.shape.width, count = n_rows * width;
    float *in = check_alloc(count, sizeof *in);
    int32_t *pages = check_alloc(n_rows, sizeof *pages);
    size_t *starts = check_alloc(n_rows, sizeof *starts);
    for (size_t row = 0; row < n_rows; row++) {
        starts[row] = pd_rng_below(&rig_rng, N_SAMPLES) * width;
        pages[row] = in_place && row % 3 == 1 ? -1 : 0;
        for (size_t i = 0; i < width; i++) in[row * width + i] = pages[row] ? NAN : from.rows[starts[row] + i];
    }
    pd_experts_op op = l->op;
    void *rows = rig_put_activations(in, count);
    op.in = rows, op.n_rows = n_rows;
    op.out = in_place ? rows : rig_alloc(rig_bytes(count));
    op.pages = in_place ? rig_put(pages, n_rows * sizeof *pages) : NULL;
    rig->ops->experts(rig, &op);

    const float *got = rig_get_floats(op.out, rig->activation_type, count);
    rig_tally elements = {.name = "out"}, norms = {.name = "the size of the errors"};
    for (size_t row = 0; row < n_rows; row++)
        if (!pages[row])
            compare_row(
                &elements, &norms, row,
                (row_result){got + row * width, in_place ? in + row * width : NULL, from.added + starts[row], width},
                tolerance_of(&l->spec, n_rows));
    rig_conclude(&elements);
    rig_conclude(&norms);
}

static void check_layer(const layer *l) {
    static const uint32_t row_counts[] = {1, 2, 3, 4, 9, 17, 40, 65, 130, 300, 700, 2500};
    const experts_case *c = &l->spec;
    const size_t width = c->shape.width;
    samples drawn = {check_alloc(N_SAMPLES * width, sizeof(float)), check_alloc(N_SAMPLES * width, sizeof(double))};
    for (size_t i = 0; i < N_SAMPLES; i++) draw_row(l, drawn.rows + i * width, drawn.added + i * width);
    for (size_t i = 0; i < 2 * PD_COUNT(row_counts) && row_counts[i / 2] <= c->max_rows; i++) {
        rig_case("%u of %u experts, %u by %zu, %s, fp8 %d, %u rows%s", c->shape.n_chosen, c->shape.n_experts,
                 c->shape.expert_size, width, pd_dtype_name(c->type), c->fp8, row_counts[i / 2],
                 i % 2 ? " in place" : "");
        check_rows(l, drawn, row_counts[i / 2], i % 2);
    }
}

static void check_cases(const experts_case *cases, size_t n_cases) {
    layer **layers = check_alloc(n_cases, sizeof *layers);
    pd_device_limits limits = {.max_outputs = PD_MAX_EXPERTS, .max_logit_rows = 256, .vocab_size = PD_MAX_EXPERTS};
    for (size_t i = 0; i < n_cases; i++) {
        experts_case c = cases[i];
        if (!c.max_rows) c.max_rows = rig_is_gpu() ? 2500 : 40;
        if (!c.activation) c.activation = PD_ACT_SILU;
        layers[i] = load_layer(&c);
        limits.max_rows = PD_MAX(limits.max_rows, c.max_rows);
        limits.max_inputs = PD_MAX(limits.max_inputs, PD_MAX(c.shape.width, c.shape.expert_size));
    }
    rig_reserve(limits);
    for (size_t i = 0; i < n_cases; i++) {
        CHECK_OK(rig->ops->reserve_experts(rig, &cases[i].shape, &layers[i]->op.scratch, &check_error));
        check_layer(layers[i]);
    }
    rig_close();
}

TEST(any_number_of_experts_and_choices) {
    static const experts_case cases[] = {
        {{1, 1, 8, 8}, .type = PD_BF16},
        {{3, 3, 72, 40}, PD_F32, .activation = PD_ACT_GELU_TANH},
        {{8, 2, 136, 264}, PD_F16, .renormalised = true},
        {{33, 5, 64, 24}, PD_BF16, .origin = FROM_SEED},
        {{128, 8, 40, 16}, PD_BF16, .renormalised = true},
        {{PD_MAX_EXPERTS, PD_MAX_CHOSEN_EXPERTS, 16, 8}, .type = PD_BF16},
    };
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(the_lowest_numbers_win_a_tie) {
    static const experts_case cases[] = {{{70, 3, 32, 16}, PD_BF16, .tied = true}};
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(fp8_stored_and_rounded_at_load) {
    static const experts_case cases[] = {
        {{5, 2, 80, 48}, PD_FP8_E4M3, .fp8 = PD_FP8_PER_OUTPUT},
        {{5, 2, 80, 48}, PD_BF16, .fp8 = PD_FP8_PER_OUTPUT},
        {{3, 2, 256, 256}, PD_FP8_E4M3, PD_FP8_PER_BLOCK, .renormalised = true},
        {{3, 2, 144, 176}, PD_FP8_E4M3, PD_FP8_PER_BLOCK, .origin = FROM_UNALIGNED_MEMORY},
        {{3, 1, 128, 144}, PD_BF16, PD_FP8_PER_BLOCK, .origin = FROM_SEED},
    };
    rig_open();
    check_cases(cases, PD_COUNT(cases));
}

TEST(widths_of_published_models) {
    static const experts_case cases[] = {
        {{9, 8, 2048, 768}, PD_BF16, .renormalised = true},
        {{9, 8, 2048, 768}, PD_FP8_E4M3, PD_FP8_PER_BLOCK, .renormalised = true},
        {{3, 2, 4096, 256}, .type = PD_BF16},
        {{3, 2, 128, 14336}, .type = PD_BF16},
        {{3, 2, 8320, 128}, PD_BF16, PD_FP8_PER_OUTPUT, .max_rows = 130},
    };
    rig_open();
    if (!rig_is_gpu()) {
        rig_close();
        check_skip("only a GPU has kernels that depend on these");
    }
    check_cases(cases, PD_COUNT(cases));
}
