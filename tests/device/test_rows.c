/* Embedding, add_norm and gather. */
#include "tests/device/reference.h"

enum { MAX_ROWS = 70, MAX_WIDTH = 5376 };
static const uint32_t row_counts[] = {1, 3, MAX_ROWS}, widths[] = {8, 72, 576, 1152, 4096, MAX_WIDTH};

/* With a poisoned row after the last. */
static char *new_output(uint32_t n_rows, uint32_t width) {
    size_t bytes = rig_bytes((size_t)(n_rows + 1) * width);
    char *out = rig_alloc(bytes);
    rig_poison(out, bytes);
    return out;
}

static void expect_output(const char *out, const double *want, uint32_t n_rows, uint32_t width, double tolerance) {
    rig_expect("out", out, want, n_rows, width, tolerance);
    rig_expect_poison("what follows out", out + rig_bytes((size_t)n_rows * width), rig_bytes(width));
}

static void check_embed(const ref_matrix *table, const ref_matrix *position_table, uint32_t n_rows) {
    uint32_t width = table->source.n_inputs;
    int32_t tokens[MAX_ROWS], positions[MAX_ROWS], last_tokens[] = {5, (int32_t)table->n_outputs - 1, 0};
    /* A power of two, since a device may round the scale to its type. */
    float scale = position_table ? 1 : 32, *row_weights = check_alloc(width, sizeof *row_weights);
    double *want = check_alloc((size_t)n_rows * width, sizeof *want);
    for (size_t row = 0; row < n_rows; row++) {
        int32_t slot = (int32_t)(row / 2 % PD_COUNT(last_tokens));
        int32_t token = row % 2 ? last_tokens[slot] : (int32_t)pd_rng_below(&rig_rng, table->n_outputs);
        tokens[row] = row % 2 ? -1 - slot : token;
        positions[row] = (int32_t)pd_rng_below(&rig_rng, position_table ? position_table->n_outputs : 100000);
        ref_matrix_row(table, (uint32_t)token, row_weights);
        for (size_t i = 0; i < width; i++) want[row * width + i] = (double)scale * row_weights[i];
        if (!position_table) continue;
        ref_matrix_row(position_table, (uint32_t)positions[row], row_weights);
        for (size_t i = 0; i < width; i++) want[row * width + i] += row_weights[i];
    }
    char *out = new_output(n_rows, width);
    rig->ops->embed(rig,
                    &(pd_embed_op){out, table->on_device, position_table ? position_table->on_device : NULL,
                                   rig_put(tokens, n_rows * sizeof *tokens), rig_put(last_tokens, sizeof last_tokens),
                                   rig_put(positions, n_rows * sizeof *positions), scale, n_rows});
    expect_output(out, want, n_rows, width, rig_tolerance(rig->activation_type) / 4);
}

TEST(embeds_tokens_and_positions) {
    rig_open();
    ref_matrix *tables[PD_COUNT(widths)][2];
    for (size_t w = 0; w < PD_COUNT(widths); w++) {
        rig_case("width=%u", widths[w]);
        tables[w][0] = ref_matrix_load(&(ref_matrix_spec){widths[w], {101}, w % 3, .origin = w == 2 ? FROM_SEED : 0});
        tables[w][1] = ref_matrix_load(&(ref_matrix_spec){widths[w], {40}, .type = w % 3});
        CHECK(tables[w][0]->on_device && tables[w][1]->on_device);
    }
    rig_reserve((pd_device_limits){MAX_ROWS, MAX_WIDTH, 40, 1, 101});
    for (size_t i = 0; i < PD_COUNT(widths) * PD_COUNT(row_counts) * 2; i++) {
        size_t w = i / 2 / PD_COUNT(row_counts);
        uint32_t n_rows = row_counts[i / 2 % PD_COUNT(row_counts)];
        rig_case("rows=%u width=%u %s positions=%zu", n_rows, widths[w], pd_dtype_name(w % 3), i % 2);
        check_embed(tables[w][0], i % 2 ? tables[w][1] : NULL, n_rows);
    }
    rig_close();
}

static void check_add_norm(uint32_t n_rows, uint32_t width, pd_norm_kind kind) {
    size_t count = (size_t)n_rows * width;
    ref_norm norm = ref_norm_new(kind, kind == PD_NORM_LAYER && n_rows > 1, width);
    /* A mean far from zero defeats a variance that is taken as a difference of squares in too narrow a type. */
    float *in = rig_random(count, kind == PD_NORM_LAYER ? 8 : 0, 1, rig->activation_type);
    float *before = rig_random(count, 0, 1, rig->activation_type);
    double *want = ref_widen(in, count);
    for (size_t row = 0; row < n_rows; row++) ref_normalize(&norm, want + row * width, width);
    for (size_t i = 0; i < count; i++) want[i] += before[i];
    char *out = new_output(n_rows, width);
    rig_write_activations(out, before, count);
    rig->ops->add_norm(rig, &(pd_add_norm_op){out, rig_put_activations(in, count), norm.on_device, n_rows, width});
    expect_output(out, want, n_rows, width, rig_tolerance(rig->activation_type));
}

TEST(adds_a_normalised_row) {
    rig_open();
    rig_reserve((pd_device_limits){MAX_ROWS, MAX_WIDTH, 8, 1, 8});
    for (pd_norm_kind kind = PD_NORM_RMS; kind <= PD_NORM_LAYER; kind++) {
        for (size_t i = 0; i < PD_COUNT(widths) * PD_COUNT(row_counts); i++) {
            uint32_t width = widths[i / PD_COUNT(row_counts)], n_rows = row_counts[i % PD_COUNT(row_counts)];
            rig_case("rows=%u width=%u norm=%d", n_rows, width, kind);
            check_add_norm(n_rows, width, kind);
        }
    }
    rig_close();
}

TEST(gathers_rows) {
    enum { N_SOURCE_ROWS = 20 };
    rig_open();
    rig_reserve((pd_device_limits){MAX_ROWS, MAX_WIDTH, 8, MAX_ROWS, 8});
    for (size_t i = 0; i < PD_COUNT(widths) * PD_COUNT(row_counts); i++) {
        uint32_t width = widths[i / PD_COUNT(row_counts)], n_rows = row_counts[i % PD_COUNT(row_counts)];
        rig_case("rows=%u width=%u", n_rows, width);
        size_t count = (size_t)N_SOURCE_ROWS * width;
        float *in = rig_random(count, 0, 1, rig->activation_type);
        double *want = check_alloc((size_t)n_rows * width, sizeof *want);
        int32_t rows[MAX_ROWS];
        for (size_t row = 0; row < n_rows; row++) {
            rows[row] = (int32_t)pd_rng_below(&rig_rng, N_SOURCE_ROWS);
            for (size_t j = 0; j < width; j++) want[row * width + j] = in[(size_t)rows[row] * width + j];
        }
        char *out = new_output(n_rows, width);
        rig->ops->gather(rig, &(pd_gather_op){out, rig_put_activations(in, count), rig_put(rows, n_rows * sizeof *rows),
                                              n_rows, width});
        expect_output(out, want, n_rows, width, 0);
    }
    rig_close();
}
