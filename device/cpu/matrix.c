#include "device/cpu/matrix.h"

#include "base/math.h"
#include "device/cpu/source.h"
#include "device/cpu/state.h"

#include <math.h>
#include <stdlib.h>

enum { BATCH = 256 };

typedef struct {
    pd_cpu_reader reader;
    const pd_matrix *matrix;
    char *staging; /* for each thread, a strip as [row][input] */
} loader;

/* Among the weights that a strip has for one input. */
static size_t place_of(const pd_matrix *m, uint32_t column) {
    return m->type == PD_BF16 ? column % PD_HALF_COLUMNS * 2 + column / PD_HALF_COLUMNS : column;
}

/* The products read FP8's two NaNs as numbers, so a scale carries them instead. */
static void keep_scales(const pd_matrix *m, uint32_t strip, uint32_t column, const char *weights, const float *scales) {
    float *kept = m->scales + (size_t)strip * m->n_spans * PD_STRIP_COLUMNS + column;
    pd_copy_strided(kept, PD_STRIP_COLUMNS, scales, 1, sizeof *scales, m->n_spans);
    if (memchr(weights, 0x7f, m->n_inputs) || memchr(weights, 0xff, m->n_inputs)) *kept = NAN;
}

static void load_strip(void *context, uint32_t strip, uint32_t thread) {
    loader *l = context;
    const pd_matrix *m = l->matrix;
    const pd_matrix_source *source = l->reader.source;
    size_t size = pd_dtype_size(m->type);
    char *rows = l->staging + thread * m->strip_bytes, *packed = m->strips + strip * m->strip_bytes;
    uint32_t n_sides = m->gated ? 2 : 1, strip_outputs = PD_STRIP_COLUMNS / n_sides;
    uint32_t first = strip * strip_outputs, n_rows = PD_MIN(strip_outputs, m->n_outputs - first);
    for (uint32_t side = 0; side < n_sides; side++) {
        uint32_t stacked = side * m->n_outputs + first;
        pd_cpu_read_rows(&l->reader, stacked, n_rows, m->type, rows);
        for (uint32_t row = 0; row < n_rows; row++) {
            uint32_t column = side * PD_HALF_COLUMNS + row;
            pd_copy_strided(packed + place_of(m, column) * size, PD_STRIP_COLUMNS,
                            rows + (size_t)row * m->n_inputs * size, 1, size, m->n_inputs);
            if (m->bias) m->bias[strip * PD_STRIP_COLUMNS + column] = source->bias[stacked + row];
            if (m->scales)
                keep_scales(m, strip, column, rows + (size_t)row * m->n_inputs,
                            pd_cpu_row_scales(source, stacked + row));
        }
    }
}

/* Parts of different types meet in float, which rounds none of them. */
static pd_status describe(const pd_matrix_source *source, pd_matrix *m, pd_error *err) {
    const pd_matrix_part *parts = source->parts;
    PD_ASSERT(source->n_parts >= 1 && source->n_parts <= PD_MAX_MATRIX_PARTS);
    PD_ASSERT(!source->transposed || source->n_parts == 1);
    PD_ASSERT(!source->gated || (source->n_parts == 2 && parts[0].n_outputs == parts[1].n_outputs));
    *m = (pd_matrix){.type = parts[0].type, .gated = source->gated, .n_inputs = source->n_inputs};
    uint64_t n_columns = 0;
    for (uint32_t i = 0; i < source->n_parts; i++) {
        if (parts[i].type == PD_FP8_E4M3 && !(source->fp8 && parts[i].scales))
            return pd_fail(err, PD_INVALID, "FP8 weights need scales");
        if (parts[i].type != m->type) m->type = PD_F32;
        n_columns += parts[i].n_outputs;
    }
    if (!n_columns || !m->n_inputs || n_columns > 1U << 30 || m->n_inputs > 1U << 30)
        return pd_fail(err, PD_INVALID, "a matrix cannot be %llu by %u", (unsigned long long)n_columns, m->n_inputs);
    if (source->fp8) m->type = PD_FP8_E4M3;
    m->n_outputs = (uint32_t)(m->gated ? n_columns / 2 : n_columns);
    m->n_strips = (uint32_t)PD_DIV_UP(n_columns, PD_STRIP_COLUMNS);
    m->padded_inputs = PD_ROUND_UP(m->n_inputs, PD_RUN_INPUTS);
    m->span_inputs = source->fp8 == PD_FP8_PER_BLOCK ? PD_FP8_BLOCK : m->padded_inputs;
    m->n_spans = PD_DIV_UP(m->padded_inputs, m->span_inputs);
    m->strip_bytes = (size_t)m->padded_inputs * PD_STRIP_COLUMNS * pd_dtype_size(m->type);
    return PD_OK;
}

/* An FP8 matrix comes from a source that is stored in FP8. */
static pd_status fill(pd_device *device, const pd_matrix_source *source, pd_matrix *m, pd_error *err) {
    pd_cpu_memory *memory = &pd_cpu_of(device)->memory;
    size_t bytes = m->n_strips * m->strip_bytes, column_bytes = sizeof(float) * m->n_strips * PD_STRIP_COLUMNS;
    PD_TRY(pd_cpu_alloc_dense(memory, bytes, (void **)&m->strips, err));
    if (source->bias) PD_TRY(pd_cpu_alloc_dense(memory, column_bytes, (void **)&m->bias, err));
    if (source->fp8) PD_TRY(pd_cpu_alloc_dense(memory, column_bytes * m->n_spans, (void **)&m->scales, err));

    loader l = {{.source = source}, m, malloc(pd_cpu_n_threads(device) * m->strip_bytes)};
    if (!l.staging) return pd_fail_no_memory(err);
    pd_cpu_run(device, m->n_strips, bytes, load_strip, &l);
    free(l.staging);
    return pd_cpu_reader_status(&l.reader, err);
}

static pd_status load(pd_device *device, const pd_matrix_source *source, pd_matrix *m, pd_error *err) {
    PD_TRY(describe(source, m, err));
    if (!source->fp8 || source->parts[0].type == PD_FP8_E4M3) return fill(device, source, m, err);
    pd_matrix_source rounded;
    void *memory = NULL;
    pd_status status = pd_cpu_round_to_fp8(device, source, &rounded, &memory, err);
    if (status == PD_OK) status = fill(device, &rounded, m, err);
    free(memory);
    return status;
}

pd_status pd_cpu_load_stack(pd_device *device, const pd_matrix_source *sources, uint32_t n_sources, pd_matrix **out,
                            pd_error *err) {
    pd_matrix *stack;
    PD_TRY(pd_cpu_alloc_lazy(&pd_cpu_of(device)->memory, n_sources * sizeof *stack, (void **)&stack, err));
    for (uint32_t i = 0; i < n_sources; i++) PD_TRY(load(device, &sources[i], &stack[i], err));
    *out = stack;
    return PD_OK;
}

pd_status pd_cpu_load_matrix(pd_device *device, const pd_matrix_source *source, pd_matrix **out, pd_error *err) {
    return pd_cpu_load_stack(device, source, 1, out, err);
}

void pd_cpu_matrix_row(const pd_matrix *matrix, uint32_t output, float *row) {
    PD_ASSERT(output < matrix->n_outputs && !matrix->gated && !matrix->scales);
    size_t size = pd_dtype_size(matrix->type);
    const char *column = matrix->strips + output / PD_STRIP_COLUMNS * matrix->strip_bytes +
                         place_of(matrix, output % PD_STRIP_COLUMNS) * size;
    for (size_t done = 0; done < matrix->n_inputs; done += BATCH) {
        size_t n = PD_MIN(matrix->n_inputs - done, BATCH);
        char stored[BATCH * sizeof(float)];
        pd_copy_strided(stored, 1, column + done * PD_STRIP_COLUMNS * size, PD_STRIP_COLUMNS, size, n);
        pd_to_f32(row + done, stored, matrix->type, n);
    }
}
