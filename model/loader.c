#include "model/loader.h"

#include "base/math.h"
#include "model/family.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

pd_tensor_name pd_loader_name(const pd_loader *load, const char *format, ...) {
    pd_tensor_name name;
    size_t length = (size_t)snprintf(name.text, sizeof name.text, "%s", load->scope);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text + length, sizeof name.text - length, format, arguments);
    va_end(arguments);
    return name;
}

bool pd_loader_has(const pd_loader *load, pd_tensor_name name) {
    return load->checkpoint && pd_checkpoint_has(load->checkpoint, name.text);
}

static pd_tensor no_tensor(const pd_loader *load) { return (pd_tensor){.fd = -1, .type = load->config->dtype}; }

static pd_tensor get_of_any_type(pd_loader *load, pd_tensor_name name, pd_shape shape) {
    pd_tensor tensor;
    bool found = load->checkpoint && !pd_loader_failed(load) &&
                 pd_checkpoint_get(load->checkpoint, name.text, shape, &tensor, &load->err) == PD_OK;
    return found ? tensor : no_tensor(load);
}

pd_tensor pd_loader_get(pd_loader *load, pd_tensor_name name, pd_shape shape) {
    pd_tensor tensor = get_of_any_type(load, name, shape);
    if (tensor.type != PD_FP8_E4M3) return tensor;
    pd_loader_fail(load, PD_UNSUPPORTED,
                   "the checkpoint's %s is in FP8, which is supported only for the products of attention and the MLP",
                   name.text);
    return no_tensor(load);
}

void pd_loader_read_floats(pd_loader *load, pd_tensor_name name, uint32_t count, float dummy_value, float *out) {
    pd_tensor tensor = pd_loader_get(load, name, (pd_shape){.n_rows = 1, .n_columns = count});
    if (tensor.data) {
        pd_to_f32(out, tensor.data, tensor.type, count);
    } else {
        for (uint32_t i = 0; i < count; i++) out[i] = dummy_value;
    }
}

/* ---------------------------------------------------------------- scales */

/* Despite its name, the second multiplies the weights as the first does. */
static pd_tensor_name find_scales(const pd_loader *load, pd_tensor_name weights) {
    static const char *const suffixes[] = {"_scale", "_scale_inv"};
    pd_tensor_name name;
    for (size_t i = 0; i < PD_COUNT(suffixes); i++) {
        snprintf(name.text, sizeof name.text, "%.*s%s", PD_MAX_TENSOR_NAME - 16, weights.text, suffixes[i]);
        if (pd_loader_has(load, name)) break;
    }
    return name;
}

/* One scale for a whole matrix counts as one for each of its outputs. */
static pd_shape stored_scales_shape(const pd_loader *load, pd_tensor_name name, pd_shape weights) {
    if (load->config->fp8 == PD_FP8_PER_BLOCK)
        return (pd_shape){PD_DIV_UP(weights.n_rows, PD_FP8_BLOCK), PD_DIV_UP(weights.n_columns, PD_FP8_BLOCK),
                          weights.n_matrices};
    pd_shape single = {1, 1, weights.n_matrices};
    pd_tensor tensor;
    pd_error other_shape;
    if (pd_checkpoint_get(load->checkpoint, name.text, single, &tensor, &other_shape) == PD_OK) return single;
    return (pd_shape){weights.n_rows, 1, weights.n_matrices};
}

static float *new_scales(pd_loader *load, size_t count) {
    float *scales = malloc(count * sizeof *scales);
    pd_buf_append(&load->scales, &scales, sizeof scales);
    if (scales && !load->scales.failed) return scales;
    free(scales);
    (void)pd_fail_no_memory(&load->err);
    return NULL;
}

static void free_scales(pd_loader *load) {
    float **scales = (float **)load->scales.data;
    for (size_t i = 0; i < load->scales.size / sizeof *scales; i++) free(scales[i]);
    pd_buf_free(&load->scales);
}

static void repeat_each(float *values, size_t count, size_t times) {
    for (size_t i = count; i-- > 0;)
        for (size_t copy = 0; copy < times; copy++) values[i * times + copy] = values[i];
}

static const float *read_scales(pd_loader *load, pd_tensor_name weights_name, pd_shape weights) {
    pd_tensor_name name = find_scales(load, weights_name);
    pd_shape shape = stored_scales_shape(load, name, weights);
    pd_tensor tensor = pd_loader_get(load, name, shape);
    size_t n_stored = pd_shape_size(shape);
    size_t count =
        PD_MAX(weights.n_matrices, 1) * pd_fp8_n_scales(load->config->fp8, weights.n_rows, weights.n_columns);
    float *scales = tensor.data ? new_scales(load, count) : NULL;
    if (!scales) return NULL;
    pd_to_f32(scales, tensor.data, tensor.type, n_stored);
    for (size_t i = 0; i < n_stored; i++)
        if (!isfinite(scales[i]) || scales[i] < 0)
            pd_loader_fail(load, PD_INVALID, "the checkpoint's %s holds %g, which is not a scale", name.text,
                           scales[i]);
    if (count > n_stored) repeat_each(scales, n_stored, weights.n_rows);
    return scales;
}

/* ---------------------------------------------------------------- matrices */

static pd_matrix_part part_of(pd_tensor tensor, uint32_t n_outputs) {
    return (pd_matrix_part){
        .data = tensor.data, .fd = tensor.fd, .offset = tensor.offset, .type = tensor.type, .n_outputs = n_outputs};
}

static bool is_transposed(const pd_loader *load) { return load->checkpoint && load->config->family->transposed; }

pd_matrix *pd_loader_table(pd_loader *load, pd_tensor tensor, pd_shape shape) {
    pd_matrix_source source = {.parts = {part_of(tensor, shape.n_rows)}, .n_parts = 1, .n_inputs = shape.n_columns};
    source.parts[0].seed = pd_rng_next(&load->dummy_seeds);
    return pd_loader_submit(load, &source, 1, false);
}

pd_matrix_part pd_loader_get_part(pd_loader *load, pd_tensor_name name, pd_shape shape) {
    pd_shape stored = is_transposed(load) ? (pd_shape){shape.n_columns, shape.n_rows, shape.n_matrices} : shape;
    pd_matrix_part part = part_of(get_of_any_type(load, name, stored), shape.n_rows);
    /* Nothing says whether such weights have been multiplied by them already. */
    if (part.type != PD_FP8_E4M3 && load->config->stored_in_fp8 && pd_loader_has(load, find_scales(load, name)))
        pd_loader_fail(load, PD_INVALID, "the checkpoint's %s has scales, but is not in FP8", name.text);
    if (part.type != PD_FP8_E4M3) return part;
    load->has_met_fp8 = true;
    if (!load->config->stored_in_fp8)
        pd_loader_fail(load, PD_INVALID, "the checkpoint's %s is in FP8, but config.json has no quantization_config",
                       name.text);
    else if (is_transposed(load))
        pd_loader_fail(load, PD_UNSUPPORTED, "the checkpoint's %s is in FP8, which is not supported for %s", name.text,
                       load->config->family->model_type);
    else
        part.scales = read_scales(load, name, shape);
    return part;
}

void pd_loader_add_part(pd_loader *load, pd_matrix_source *source, pd_matrix_part part, pd_tensor_name name) {
    bool in_fp8 = part.type == PD_FP8_E4M3;
    if (source->n_parts && in_fp8 != (source->parts[0].type == PD_FP8_E4M3))
        pd_loader_fail(load, PD_UNSUPPORTED, "the checkpoint's %s is %sin FP8, unlike a matrix that it is fused with",
                       name.text, in_fp8 ? "" : "not ");
    /* What the makers of a quantized checkpoint left out, they left out for a reason. */
    bool left_out = load->checkpoint && load->config->stored_in_fp8 && !in_fp8;
    source->fp8 = left_out ? PD_FP8_OFF : load->config->fp8;
    source->transposed = is_transposed(load);
    part.seed = pd_rng_next(&load->dummy_seeds);
    source->parts[source->n_parts++] = part;
}

pd_matrix *pd_loader_submit(pd_loader *load, const pd_matrix_source *sources, uint32_t n_sources, bool stacked) {
    pd_device *device = load->device;
    pd_matrix *matrix = NULL;
    if (!pd_loader_failed(load) && stacked) device->ops->load_stack(device, sources, n_sources, &matrix, &load->err);
    if (!pd_loader_failed(load) && !stacked) device->ops->load_matrix(device, sources, &matrix, &load->err);
    free_scales(load);
    return matrix;
}
