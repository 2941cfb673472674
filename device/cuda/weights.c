/* Laying matrices out in device memory. */
#include "device/cuda/weights.h"

#include "base/math.h"
#include "device/cuda/weight_queue.h"

#include <stdlib.h>

static pd_matrix shape_of(const pd_matrix_source *source) {
    pd_matrix matrix = {.n_inputs = source->n_inputs, .gated = source->gated, .n_scale_columns = 1};
    bool whole_blocks = source->fp8 == PD_FP8_PER_BLOCK;
    for (uint32_t i = 0; i < source->n_parts; i++) {
        matrix.n_stacked += source->parts[i].n_outputs;
        whole_blocks &= source->parts[i].n_outputs % PD_FP8_BLOCK == 0;
    }
    if (source->fp8 == PD_FP8_PER_BLOCK) matrix.n_scale_columns = PD_DIV_UP(source->n_inputs, PD_FP8_BLOCK);
    if (whole_blocks) matrix.scale_shift = __builtin_ctz(PD_FP8_BLOCK);
    return matrix;
}

static size_t count_scales(const pd_matrix *matrix, size_t n_rows) {
    return (n_rows >> matrix->scale_shift) * matrix->n_scale_columns;
}

static pd_status allocate(pd_device *device, const pd_matrix_source *source, uint32_t n_sources, pd_matrix **out,
                          pd_error *err) {
    if (source->n_inputs % PD_CUDA_VECTOR)
        return pd_fail(err, PD_UNSUPPORTED, "the GPU needs layer widths that are multiples of %d, not %u",
                       PD_CUDA_VECTOR, source->n_inputs);
    pd_matrix *matrix = *out = malloc(sizeof *matrix);
    if (!matrix) return pd_fail_no_memory(err);
    PD_TRY(pd_cuda_own(pd_cuda_of(device), matrix, free, err));
    *matrix = shape_of(source);
    const size_t n_rows = (size_t)n_sources * matrix->n_stacked;
    if (source->fp8)
        PD_TRY(pd_cuda_alloc(device, count_scales(matrix, n_rows) * sizeof(float), (void **)&matrix->scales, err));
    return pd_cuda_alloc(device, PD_ROUND_UP(n_rows, PD_CUDA_ROW_GROUP) * pd_matrix_row_bytes(matrix), &matrix->weights,
                         err);
}

static pd_status load_stored_scales(pd_device *device, const pd_matrix *matrix, const pd_matrix_source *sources,
                                    uint32_t n_sources, pd_error *err) {
    const size_t row_bytes = matrix->n_scale_columns * sizeof(float);
    const uint32_t stored_height = sources->fp8 == PD_FP8_PER_BLOCK ? PD_FP8_BLOCK : 1;
    pd_buf scales = {0};
    for (const pd_matrix_source *source = sources; source < sources + n_sources; source++)
        for (const pd_matrix_part *part = source->parts; part < source->parts + source->n_parts; part++)
            for (uint32_t row = 0; row < part->n_outputs; row += 1U << matrix->scale_shift)
                pd_buf_append(&scales, (const char *)part->scales + row / stored_height * row_bytes, row_bytes);
    const bool failed = scales.failed;
    if (!failed) device->ops->write(device, matrix->scales, scales.data, scales.size);
    pd_buf_free(&scales);
    return failed ? pd_fail_no_memory(err) : PD_OK;
}

pd_status pd_cuda_load_stack(pd_device *device, const pd_matrix_source *sources, uint32_t n_sources, pd_matrix **out,
                             pd_error *err) {
    pd_cuda *cuda = pd_cuda_of(device);
    PD_TRY(allocate(device, sources, n_sources, out, err));
    if (sources->parts->type == PD_FP8_E4M3) PD_TRY(load_stored_scales(device, *out, sources, n_sources, err));
    pd_matrix rows = **out;
    for (const pd_matrix_source *source = sources; source < sources + n_sources; source++)
        for (const pd_matrix_part *part = source->parts; part < source->parts + source->n_parts; part++) {
            rows.n_stacked = part->n_outputs;
            pd_cuda_queue_part(cuda, source, part, &rows);
            rows.weights = (char *)rows.weights + rows.n_stacked * pd_matrix_row_bytes(&rows);
            if (rows.scales) rows.scales += count_scales(&rows, rows.n_stacked);
        }
    return cuda->pending_loads.failed ? pd_fail_no_memory(err) : pd_cuda_status(cuda, err);
}

static pd_status load_bias(pd_cuda *cuda, pd_matrix *matrix, const float *bias, pd_error *err) {
    size_t bytes = matrix->n_stacked * pd_dtype_size(cuda->base.activation_type);
    PD_TRY(pd_cuda_alloc(&cuda->base, bytes, &matrix->bias, err));
    void *narrow = malloc(PD_MAX(bytes, 1));
    if (!narrow) return pd_fail_no_memory(err);
    pd_from_f32(narrow, cuda->base.activation_type, bias, matrix->n_stacked);
    cuda->base.ops->write(&cuda->base, matrix->bias, narrow, bytes);
    free(narrow);
    return PD_OK;
}

pd_status pd_cuda_load_matrix(pd_device *device, const pd_matrix_source *source, pd_matrix **out, pd_error *err) {
    pd_cuda *cuda = pd_cuda_of(device);
    const pd_matrix shape = shape_of(source);
    if (device->deterministic && !pd_matrix_has_row_groups(&shape))
        return pd_fail(err, PD_UNSUPPORTED, "--deterministic needs layer widths that are multiples of %d, not %u",
                       PD_CUDA_ROW_GROUP / 2, pd_matrix_outputs(&shape));
    PD_TRY(pd_cuda_load_stack(device, source, 1, out, err));
    if (source->fp8) cuda->has_fp8 = true;
    if (source->fp8 && !pd_cuda_multiplies_fp8(cuda, *out)) {
        const size_t row_bytes = shape.n_inputs * pd_dtype_size(device->activation_type);
        const size_t n_rows = PD_ROUND_UP((size_t)shape.n_stacked, PD_CUDA_ROW_GROUP);
        cuda->widened_bytes = PD_MAX(cuda->widened_bytes, n_rows * row_bytes);
    }
    return source->bias ? load_bias(cuda, *out, source->bias, err) : PD_OK;
}
