#include "device/cpu/matrix.h"

#include "base/file.h"
#include "base/math.h"
#include "device/cpu/state.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 256 };

typedef struct {
    const pd_matrix_source *source;
    const pd_matrix *matrix;
    char *staging;      /* for each thread, a strip as [row][input] */
    atomic_int failure; /* what pd_read_at returned */
} loader;

/* Among the weights that a strip has for one input. */
static size_t place_of(const pd_matrix *m, uint32_t column) {
    return m->type == PD_BF16 ? column % PD_HALF_COLUMNS * 2 + column / PD_HALF_COLUMNS : column;
}

static void copy_strided(char *to, size_t to_step, const char *from, size_t from_step, size_t size, size_t count) {
    if (size == 2)
        for (size_t i = 0; i < count; i++) memcpy(to + i * to_step * 2, from + i * from_step * 2, 2);
    else
        for (size_t i = 0; i < count; i++) memcpy(to + i * to_step * 4, from + i * from_step * 4, 4);
}

static void make_dummy_rows(const pd_matrix *m, const pd_matrix_part *part, size_t first, size_t count, char *to) {
    for (size_t done = 0; done < count; done += BATCH) {
        size_t n = PD_MIN(count - done, BATCH);
        float exact[BATCH], rounded[BATCH];
        for (size_t i = 0; i < n; i++) exact[i] = pd_dummy_weight(part->seed, first + done + i, m->n_inputs);
        pd_from_f32(rounded, part->type, exact, n);
        pd_convert(to + done * pd_dtype_size(m->type), m->type, rounded, part->type, n);
    }
}

static void fetch_part_rows(loader *l, const pd_matrix_part *part, uint32_t first_row, uint32_t n_rows, char *to) {
    const pd_matrix *m = l->matrix;
    size_t size = pd_dtype_size(part->type), first = (size_t)first_row * m->n_inputs;
    size_t count = (size_t)n_rows * m->n_inputs;
    const char *data = part->data;
    if (!data) {
        make_dummy_rows(m, part, first, count, to);
    } else if (l->source->transposed) {
        for (size_t input = 0; input < m->n_inputs; input++)
            copy_strided(to + input * size, m->n_inputs, data + (input * part->n_outputs + first_row) * size, 1, size,
                         n_rows);
    } else if (part->fd != -1 && part->type == m->type) {
        int failure = pd_read_at(part->fd, to, count * size, part->offset + first * size);
        if (failure) atomic_store(&l->failure, failure);
    } else {
        pd_convert(to, m->type, data + first * size, part->type, count);
    }
}

/* Rows are numbered through all the parts. */
static void fetch_rows(loader *l, uint32_t first, uint32_t n_rows, char *to) {
    size_t row_bytes = l->matrix->n_inputs * pd_dtype_size(l->matrix->type);
    for (const pd_matrix_part *part = l->source->parts; n_rows; part++) {
        if (first >= part->n_outputs) {
            first -= part->n_outputs;
            continue;
        }
        uint32_t n = PD_MIN(n_rows, part->n_outputs - first);
        fetch_part_rows(l, part, first, n, to);
        to += n * row_bytes;
        n_rows -= n;
        first = 0;
    }
}

static void load_strip(void *context, uint32_t strip, uint32_t thread) {
    loader *l = context;
    const pd_matrix *m = l->matrix;
    size_t size = pd_dtype_size(m->type);
    char *rows = l->staging + thread * m->strip_bytes, *packed = m->strips + strip * m->strip_bytes;
    uint32_t n_sides = m->gated ? 2 : 1, strip_outputs = PD_STRIP_COLUMNS / n_sides;
    uint32_t first = strip * strip_outputs, n_rows = PD_MIN(strip_outputs, m->n_outputs - first);
    for (uint32_t side = 0; side < n_sides; side++) {
        uint32_t stacked = side * m->n_outputs + first;
        fetch_rows(l, stacked, n_rows, rows);
        for (uint32_t row = 0; row < n_rows; row++) {
            uint32_t column = side * PD_HALF_COLUMNS + row;
            copy_strided(packed + place_of(m, column) * size, PD_STRIP_COLUMNS, rows + (size_t)row * m->n_inputs * size,
                         1, size, m->n_inputs);
            if (m->bias) m->bias[strip * PD_STRIP_COLUMNS + column] = l->source->bias[stacked + row];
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
        if (source->fp8 || parts[i].type == PD_FP8_E4M3)
            return pd_fail(err, PD_UNSUPPORTED, "the CPU cannot use FP8 weights");
        if (parts[i].type != m->type) m->type = PD_F32;
        n_columns += parts[i].n_outputs;
    }
    if (!n_columns || !m->n_inputs || n_columns > 1U << 30 || m->n_inputs > 1U << 30)
        return pd_fail(err, PD_INVALID, "a matrix cannot be %llu by %u", (unsigned long long)n_columns, m->n_inputs);
    m->n_outputs = (uint32_t)(m->gated ? n_columns / 2 : n_columns);
    m->n_strips = (uint32_t)PD_DIV_UP(n_columns, PD_STRIP_COLUMNS);
    m->padded_inputs = PD_ROUND_UP(m->n_inputs, PD_RUN_INPUTS);
    m->strip_bytes = (size_t)m->padded_inputs * PD_STRIP_COLUMNS * pd_dtype_size(m->type);
    return PD_OK;
}

pd_status pd_cpu_load_matrix(pd_device *device, const pd_matrix_source *source, pd_matrix **out, pd_error *err) {
    pd_cpu *cpu = pd_cpu_of(device);
    pd_matrix *m;
    PD_TRY(pd_cpu_alloc_lazy(&cpu->memory, sizeof *m, (void **)&m, err));
    PD_TRY(describe(source, m, err));
    size_t bytes = m->n_strips * m->strip_bytes, bias_bytes = sizeof(float) * m->n_strips * PD_STRIP_COLUMNS;
    PD_TRY(pd_cpu_alloc_dense(&cpu->memory, bytes, (void **)&m->strips, err));
    if (source->bias) PD_TRY(pd_cpu_alloc_dense(&cpu->memory, bias_bytes, (void **)&m->bias, err));

    loader l = {source, m, malloc(pd_cpu_n_threads(device) * m->strip_bytes), 0};
    if (!l.staging) return pd_fail_no_memory(err);
    pd_cpu_run(device, m->n_strips, bytes, load_strip, &l);
    free(l.staging);
    int failure = atomic_load(&l.failure);
    if (failure)
        return pd_fail(err, PD_IO, "cannot read weights: %s",
                       failure == ENODATA ? "the file ends early" : strerror(failure));
    *out = m;
    return PD_OK;
}

void pd_cpu_matrix_row(const pd_matrix *matrix, uint32_t output, float *row) {
    PD_ASSERT(output < matrix->n_outputs && !matrix->gated);
    size_t size = pd_dtype_size(matrix->type);
    const char *column = matrix->strips + output / PD_STRIP_COLUMNS * matrix->strip_bytes +
                         place_of(matrix, output % PD_STRIP_COLUMNS) * size;
    for (size_t done = 0; done < matrix->n_inputs; done += BATCH) {
        size_t n = PD_MIN(matrix->n_inputs - done, BATCH);
        char stored[BATCH * sizeof(float)];
        copy_strided(stored, 1, column + done * PD_STRIP_COLUMNS * size, PD_STRIP_COLUMNS, size, n);
        pd_to_f32(row + done, stored, matrix->type, n);
    }
}
