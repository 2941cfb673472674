#include "device/cpu/source.h"

#include "base/file.h"
#include "base/math.h"
#include "device/cpu/cpu.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

enum { BATCH = 256, OPERATIONS_PER_ROUNDING = 64 };

static void make_dummy_rows(const pd_matrix_part *part, uint32_t n_inputs, size_t first, size_t count, pd_dtype type,
                            char *to) {
    for (size_t done = 0; done < count; done += BATCH) {
        size_t n = PD_MIN(count - done, BATCH);
        float exact[BATCH], rounded[BATCH];
        for (size_t i = 0; i < n; i++) exact[i] = pd_dummy_weight(part->seed, first + done + i, n_inputs);
        pd_from_f32(rounded, part->type, exact, n);
        pd_convert(to + done * pd_dtype_size(type), type, rounded, part->type, n);
    }
}

static void read_transposed_rows(const pd_matrix_part *part, uint32_t n_inputs, uint32_t first_row, uint32_t n_rows,
                                 pd_dtype type, char *to) {
    size_t size = pd_dtype_size(type);
    for (size_t done = 0; done < n_rows; done += BATCH) {
        size_t n = PD_MIN(n_rows - done, BATCH);
        for (size_t input = 0; input < n_inputs; input++) {
            float column[BATCH];
            size_t first = input * part->n_outputs + first_row + done;
            pd_convert(column, type, (const char *)part->data + first * pd_dtype_size(part->type), part->type, n);
            pd_copy_strided(to + (done * n_inputs + input) * size, n_inputs, column, 1, size, n);
        }
    }
}

static void read_part_rows(pd_cpu_reader *reader, const pd_matrix_part *part, uint32_t first_row, uint32_t n_rows,
                           pd_dtype type, char *to) {
    uint32_t n_inputs = reader->source->n_inputs;
    size_t size = pd_dtype_size(part->type), first = (size_t)first_row * n_inputs, count = (size_t)n_rows * n_inputs;
    if (!part->data) {
        make_dummy_rows(part, n_inputs, first, count, type, to);
    } else if (reader->source->transposed) {
        read_transposed_rows(part, n_inputs, first_row, n_rows, type, to);
    } else if (part->fd != -1 && part->type == type) {
        int failure = pd_read_at(part->fd, to, count * size, part->offset + first * size);
        if (failure) atomic_store(&reader->failure, failure);
    } else {
        pd_convert(to, type, (const char *)part->data + first * size, part->type, count);
    }
}

/* Also makes `row` count from the start of that part. */
static const pd_matrix_part *part_with(const pd_matrix_source *source, uint32_t *row) {
    const pd_matrix_part *part = source->parts;
    for (; *row >= part->n_outputs; part++) *row -= part->n_outputs;
    return part;
}

void pd_cpu_read_rows(pd_cpu_reader *reader, uint32_t first, uint32_t n_rows, pd_dtype type, void *to) {
    size_t row_bytes = reader->source->n_inputs * pd_dtype_size(type);
    for (uint32_t done = 0, n; done < n_rows; done += n) {
        uint32_t row = first + done;
        const pd_matrix_part *part = part_with(reader->source, &row);
        n = PD_MIN(n_rows - done, part->n_outputs - row);
        read_part_rows(reader, part, row, n, type, (char *)to + done * row_bytes);
    }
}

pd_status pd_cpu_reader_status(pd_cpu_reader *reader, pd_error *err) {
    int failure = atomic_load(&reader->failure);
    if (!failure) return PD_OK;
    return pd_fail(err, PD_IO, "cannot read weights: %s",
                   failure == ENODATA ? "the file ends early" : strerror(failure));
}

/* ---------------------------------------------------------------- FP8 */

const float *pd_cpu_row_scales(const pd_matrix_source *source, uint32_t row) {
    const pd_matrix_part *part = part_with(source, &row);
    return part->scales + pd_fp8_scale_index(source->fp8, source->n_inputs, row, 0);
}

/* One part. A task is a band: the rows that share scales. */
typedef struct {
    pd_cpu_reader reader;
    const pd_matrix_part *part;
    uint32_t band_rows, span_inputs;
    float *staging; /* a band for each thread */
    float *scales;
    uint8_t *bytes;
} rounding;

static float largest_in(const float *corner, size_t stride, uint32_t n_rows, uint32_t width) {
    float largest = 0;
    for (size_t row = 0; row < n_rows; row++)
        for (size_t i = 0; i < width; i++) largest = PD_MAX(largest, fabsf(corner[row * stride + i]));
    return largest;
}

static void round_band(void *context, uint32_t band, uint32_t thread) {
    rounding *r = context;
    const pd_matrix_source *source = r->reader.source;
    uint32_t n_inputs = source->n_inputs, first = band * r->band_rows;
    uint32_t n_rows = PD_MIN(r->band_rows, r->part->n_outputs - first);
    float *rows = r->staging + (size_t)thread * r->band_rows * n_inputs;
    read_part_rows(&r->reader, r->part, first, n_rows, PD_F32, (char *)rows);
    for (uint32_t input = 0; input < n_inputs; input += r->span_inputs) {
        uint32_t width = PD_MIN(r->span_inputs, n_inputs - input);
        float scale = pd_fp8_scale(largest_in(rows + input, n_inputs, n_rows, width));
        r->scales[pd_fp8_scale_index(source->fp8, n_inputs, first, input)] = scale;
        for (size_t row = 0; row < n_rows; row++)
            for (size_t i = input; i < input + width; i++) rows[row * n_inputs + i] /= scale;
    }
    pd_from_f32(r->bytes + (size_t)first * n_inputs, PD_FP8_E4M3, rows, (size_t)n_rows * n_inputs);
}

pd_status pd_cpu_round_to_fp8(pd_device *device, const pd_matrix_source *source, pd_matrix_source *out, void **memory,
                              pd_error *err) {
    bool blocks = source->fp8 == PD_FP8_PER_BLOCK;
    uint32_t n_inputs = source->n_inputs;
    rounding r = {.reader = {.source = source},
                  .band_rows = blocks ? PD_FP8_BLOCK : 1,
                  .span_inputs = blocks ? PD_FP8_BLOCK : n_inputs};
    size_t n_staged = (size_t)pd_cpu_n_threads(device) * r.band_rows * n_inputs, n_scales = 0, n_weights = 0;
    for (const pd_matrix_part *part = source->parts; part < source->parts + source->n_parts; part++) {
        n_scales += pd_fp8_n_scales(source->fp8, part->n_outputs, n_inputs);
        n_weights += (size_t)part->n_outputs * n_inputs;
    }
    r.staging = *memory = malloc((n_staged + n_scales) * sizeof(float) + n_weights);
    if (!r.staging) return pd_fail_no_memory(err);
    r.scales = r.staging + n_staged;
    r.bytes = (uint8_t *)(r.scales + n_scales);

    *out = *source;
    out->transposed = false;
    for (uint32_t i = 0; i < source->n_parts; i++) {
        r.part = &source->parts[i];
        uint32_t n_outputs = r.part->n_outputs;
        size_t count = (size_t)n_outputs * n_inputs;
        pd_cpu_run(device, PD_DIV_UP(n_outputs, r.band_rows), count * OPERATIONS_PER_ROUNDING, round_band, &r);
        out->parts[i] = (pd_matrix_part){
            .data = r.bytes, .fd = -1, .type = PD_FP8_E4M3, .n_outputs = n_outputs, .scales = r.scales};
        r.scales += pd_fp8_n_scales(source->fp8, n_outputs, n_inputs);
        r.bytes += count;
    }
    return pd_cpu_reader_status(&r.reader, err);
}
