#include "tests/device/reference.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Large enough to show if it is left out. */
#define EPSILON 0.125F

ref_norm ref_norm_new(pd_norm_kind kind, bool has_bias, uint32_t width) {
    ref_norm norm = {.on_device = {.kind = kind, .epsilon = EPSILON}};
    if (kind == PD_NORM_NONE) return norm;
    norm.weight = rig_random(width, 1, 0.25F, PD_F32);
    norm.on_device.weight = rig_put(norm.weight, width * sizeof(float));
    if (!has_bias) return norm;
    norm.bias = rig_random(width, 0, 0.25F, PD_F32);
    norm.on_device.bias = rig_put(norm.bias, width * sizeof(float));
    return norm;
}

void ref_normalize(const ref_norm *norm, double *row, uint32_t width) {
    if (norm->on_device.kind == PD_NORM_NONE) return;
    double mean = 0, variance = 0;
    for (uint32_t i = 0; i < width && norm->on_device.kind == PD_NORM_LAYER; i++) mean += row[i] / width;
    for (uint32_t i = 0; i < width; i++) variance += (row[i] - mean) * (row[i] - mean) / width;
    for (uint32_t i = 0; i < width; i++)
        row[i] = (row[i] - mean) / sqrt(variance + EPSILON) * norm->weight[i] + (norm->bias ? norm->bias[i] : 0);
}

/* The weights that share a scale, in a part. */
typedef struct {
    uint32_t height, width, n_columns;
    size_t count;
} scale_grid;

static scale_grid grid_of(const pd_matrix_source *source, const pd_matrix_part *part) {
    const bool blocks = source->fp8 == PD_FP8_PER_BLOCK;
    scale_grid grid = {blocks ? PD_FP8_BLOCK : 1, blocks ? PD_FP8_BLOCK : source->n_inputs, 0, 0};
    grid.n_columns = PD_DIV_UP(source->n_inputs, grid.width);
    grid.count = (size_t)PD_DIV_UP(part->n_outputs, grid.height) * grid.n_columns;
    return grid;
}

static size_t scale_index(scale_grid grid, uint32_t row, uint32_t input) {
    return (size_t)row / grid.height * grid.n_columns + input / grid.width;
}

/* Weights under different scales differ in size, so that a wrong scale shows. */
static void *store_scaled_part(const pd_matrix_source *source, pd_matrix_part *part, size_t misalignment) {
    const uint32_t n_inputs = source->n_inputs;
    const scale_grid grid = grid_of(source, part);
    const size_t row_bytes = n_inputs * pd_dtype_size(part->type);
    const bool stored = part->type == PD_FP8_E4M3;
    const float gain = PD_FP8_MAX / sqrtf(3.0F / (float)n_inputs);
    float *sizes = rig_random(grid.count, 1, 0.4F, PD_F32), *values = check_alloc(n_inputs, sizeof *values);
    void *narrow = check_alloc(row_bytes, 1);
    char *data = (char *)check_alloc(part->n_outputs * row_bytes + misalignment, 1) + misalignment;
    for (uint32_t row = 0; row < part->n_outputs; row++) {
        for (uint32_t i = 0; i < n_inputs; i++)
            values[i] = pd_dummy_weight(~part->seed, (size_t)row * n_inputs + i, n_inputs) *
                        (stored ? gain : sizes[scale_index(grid, row, i)]);
        pd_from_f32(narrow, part->type, values, n_inputs);
        memcpy(data + row * row_bytes, narrow, row_bytes);
    }
    for (size_t i = 0; i < grid.count && stored; i++) sizes[i] /= gain;
    if (stored) part->scales = sizes;
    return data;
}

static void read_stored_row(const pd_matrix_source *source, const pd_matrix_part *part, uint32_t index, float *row) {
    uint32_t n_inputs = source->n_inputs;
    size_t size = pd_dtype_size(part->type), first = (size_t)index * n_inputs;
    const char *data = part->data;
    if (!data) {
        for (size_t i = 0; i < n_inputs; i++) row[i] = pd_dummy_weight(part->seed, first + i, n_inputs);
        rig_round(row, n_inputs, part->type);
    } else if (source->transposed) {
        for (size_t i = 0; i < n_inputs; i++)
            pd_to_f32(&row[i], data + (i * part->n_outputs + index) * size, part->type, 1);
    } else {
        pd_to_f32(row, data + first * size, part->type, n_inputs);
    }
}

static void find_fp8_weights(const pd_matrix_source *source, const pd_matrix_part *part, float *weights) {
    const uint32_t n_inputs = source->n_inputs;
    const scale_grid grid = grid_of(source, part);
    float *largest = check_alloc(grid.count, sizeof *largest), *weight = weights;
    for (uint32_t row = 0; row < part->n_outputs; row++) {
        read_stored_row(source, part, row, weight);
        for (uint32_t i = 0; i < n_inputs; i++, weight++)
            largest[scale_index(grid, row, i)] = PD_MAX(largest[scale_index(grid, row, i)], fabsf(*weight));
    }
    for (uint32_t row = 0; row < part->n_outputs; row++)
        for (uint32_t first = 0; first < n_inputs; first += grid.width) {
            const size_t at = scale_index(grid, row, first), count = PD_MIN(grid.width, n_inputs - first);
            const float scale = part->scales ? part->scales[at] : pd_fp8_scale(largest[at]);
            for (size_t i = 0; i < count && !part->scales; i++) weights[i] /= scale;
            rig_round(weights, count, PD_FP8_E4M3);
            for (size_t i = 0; i < count; i++) *weights++ *= scale;
        }
}

static void *store_part(const pd_matrix_part *part, uint32_t n_inputs, size_t misalignment) {
    size_t count = (size_t)part->n_outputs * n_inputs, size = pd_dtype_size(part->type);
    char *data = (char *)check_alloc(count * size + misalignment, 1) + misalignment;
    float exact[256], narrow[256];
    for (size_t done = 0; done < count; done += PD_COUNT(exact)) {
        size_t n = PD_MIN(count - done, PD_COUNT(exact));
        for (size_t i = 0; i < n; i++) exact[i] = pd_dummy_weight(~part->seed, done + i, n_inputs);
        pd_from_f32(narrow, part->type, exact, n);
        memcpy(data + done * size, narrow, n * size);
    }
    return data;
}

static void back_with_file(pd_matrix_part *part, uint32_t n_inputs) {
    size_t bytes = (size_t)part->n_outputs * n_inputs * pd_dtype_size(part->type);
    part->fd = memfd_create("weights", MFD_CLOEXEC);
    part->offset = 4099;
    CHECK_EQ(pwrite(part->fd, part->data, bytes, (off_t)part->offset), bytes);
}

ref_matrix *ref_matrix_load(const ref_matrix_spec *spec) {
    ref_matrix *m = check_alloc(1, sizeof *m);
    pd_matrix_source *source = &m->source;
    *source = (pd_matrix_source){
        .n_inputs = spec->n_inputs, .transposed = spec->transposed, .gated = spec->gated, .fp8 = spec->fp8};
    for (uint32_t i = 0; i < PD_MAX_MATRIX_PARTS && spec->part_outputs[i]; i++) {
        pd_matrix_part *part = &source->parts[source->n_parts++];
        *part = (pd_matrix_part){.fd = -1,
                                 .seed = pd_rng_next(&rig_rng),
                                 .type = spec->mixed ? (spec->type + i) % PD_FP8_E4M3 : spec->type,
                                 .n_outputs = spec->part_outputs[i]};
        const size_t misalignment = spec->origin != FROM_MEMORY;
        if (spec->origin != FROM_SEED)
            part->data = spec->fp8 ? store_scaled_part(source, part, misalignment)
                                   : store_part(part, spec->n_inputs, misalignment);
        if (spec->origin == FROM_FILE) back_with_file(part, spec->n_inputs);
        m->n_stacked += part->n_outputs;
    }
    m->n_outputs = spec->gated ? m->n_stacked / 2 : m->n_stacked;
    if (spec->fp8) m->fp8_weights = check_alloc((size_t)m->n_stacked * spec->n_inputs, sizeof(float));
    for (size_t i = 0, row = 0; i < source->n_parts && spec->fp8; row += source->parts[i++].n_outputs)
        find_fp8_weights(source, &source->parts[i], m->fp8_weights + row * spec->n_inputs);
    if (spec->has_bias) source->bias = rig_random(m->n_stacked, 0, 0.5F, PD_F32);
    if (rig_refused(rig->ops->load_matrix(rig, source, &m->on_device, &check_error))) m->on_device = NULL;
    return m;
}

void ref_matrix_close_files(ref_matrix *matrix) {
    for (uint32_t i = 0; i < matrix->source.n_parts; i++)
        if (matrix->source.parts[i].fd != -1) close(matrix->source.parts[i].fd);
}

void ref_matrix_row(const ref_matrix *matrix, uint32_t stacked, float *row) {
    const uint32_t n_inputs = matrix->source.n_inputs;
    if (matrix->fp8_weights) {
        memcpy(row, matrix->fp8_weights + (size_t)stacked * n_inputs, n_inputs * sizeof *row);
        return;
    }
    const pd_matrix_part *part = matrix->source.parts;
    for (; stacked >= part->n_outputs; part++) stacked -= part->n_outputs;
    read_stored_row(&matrix->source, part, stacked, row);
    if (part->type != rig->activation_type) rig_round(row, n_inputs, rig->activation_type);
}

static double activate(double x, pd_activation activation) {
    switch (activation) {
    case PD_ACT_SILU: return x / (1 + exp(-x));
    case PD_ACT_GELU_TANH: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case PD_ACT_GELU_ERF: return x / 2 * (1 + erf(x / sqrt(2)));
    case PD_ACT_RELU: return x > 0 ? x : 0;
    default: return x;
    }
}

static double affine(const ref_matrix *m, uint32_t stacked, const float *weights, const double *in) {
    double sum = m->source.bias ? m->source.bias[stacked] : 0;
    for (uint32_t i = 0; i < m->source.n_inputs; i++) sum += weights[i] * in[i];
    return sum;
}

void ref_linear(const ref_matrix *matrix, const ref_norm *norm, pd_activation activation, double *in, size_t n_rows,
                double *out, double *magnitudes) {
    uint32_t n_inputs = matrix->source.n_inputs, n_outputs = matrix->n_outputs;
    bool gated = matrix->source.gated;
    float *weights = check_alloc(n_inputs, sizeof *weights), *up_weights = check_alloc(n_inputs, sizeof *weights);
    for (size_t row = 0; row < n_rows; row++) ref_normalize(norm, in + row * n_inputs, n_inputs);
    for (uint32_t output = 0; output < n_outputs; output++) {
        ref_matrix_row(matrix, output, weights);
        if (gated) ref_matrix_row(matrix, n_outputs + output, up_weights);
        for (size_t row = 0; row < n_rows; row++) {
            double x = affine(matrix, output, weights, in + row * n_inputs);
            double up = gated ? affine(matrix, n_outputs + output, up_weights, in + row * n_inputs) : 1;
            out[row * n_outputs + output] = activate(x, activation) * up;
            if (magnitudes) magnitudes[row * n_outputs + output] = (1 + fabs(x)) * (gated ? 1 + fabs(up) : 1);
        }
    }
}

double *ref_widen(const float *values, size_t count) {
    double *wide = check_alloc(count, sizeof *wide);
    for (size_t i = 0; i < count; i++) wide[i] = values[i];
    return wide;
}
